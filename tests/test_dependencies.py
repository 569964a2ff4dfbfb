"""Every third-party module that the package imports belongs to a declared dependency."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
RUNTIME_EXTRAS = ("demo", "recipes", "transformers")


def find_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_imported_module_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [requirement for name in RUNTIME_EXTRAS for requirement in project["optional-dependencies"][name]]
    declared = {canonicalize_name(Requirement(text).name) for text in project["dependencies"] + extras}
    imported = {module for path in ROOT.glob("lightning_spectral/**/*.py") for module in find_imported_modules(path)}
    third_party = imported - sys.stdlib_module_names - {"lightning_spectral"}
    distributions = packages_distributions()
    assert "yaml" in third_party
    assert [name for name in third_party if declared.isdisjoint(map(canonicalize_name, distributions[name]))] == []
