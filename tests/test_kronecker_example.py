import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "kronecker_transformer.py"


def test_transformer_example_learns_with_fewer_parameters_and_lower_norms(capsys):
    results = runpy.run_path(str(EXAMPLE))["main"](epochs=2)
    dense, plain, penalised = results.values()
    assert (dense["parameters"], penalised["parameters"]) == ("101,834", "11,722")
    assert float(penalised["test accuracy"].rstrip("%")) > 50
    assert float(penalised["largest true Ky Fan 8"]) < float(plain["largest true Ky Fan 8"])
    assert "Kronecker, penalised" in capsys.readouterr().out
