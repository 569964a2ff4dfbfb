"""``audit --device cuda`` against the same audit on the CPU. All skip where there is no GPU."""

import pytest
import torch
from torch import nn

from lightning_spectral import KroneckerLinear, audit
from tests.test_checkpoint_formats import SAVERS
from tests.test_cli_audit import run_audit
from tests.test_comparison import assert_matches_svd, perturb

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(600, 700), nn.Linear(9, 9), nn.Linear(9, 9), nn.Conv2d(3, 4, 3), KroneckerLinear(16, 36)
    )


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_command_computes_on_gpu(save, base):
    model = perturb(base)
    save(model.state_dict())
    torch.save(base.state_dict(), "base.pt")
    options = "model", "--reference", "base.pt", "--max-norm", 100
    expected = run_audit(*options)[1]["layers"]
    allocated_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    status, report = run_audit(*options, "--device", "cuda")
    assert status == 0
    assert torch.cuda.max_memory_allocated() - allocated_bytes >= model[0].weight.nbytes
    assert_matches_svd(report["layers"]["0"], model[0].weight, base[0].weight)
    for name, record in expected.items():
        for key in ("spectral_norm", "reference_norm", "update_norm", "update_stable_rank"):
            assert report["layers"][name][key] == pytest.approx(record[key], rel=1e-3)


def test_model_on_gpu_is_compared_with_state_dict_on_cpu(base):
    model = perturb(base).cuda()
    assert_matches_svd(audit(model, reference=base.state_dict()).records()[0], model[0].weight.cpu(), base[0].weight)
