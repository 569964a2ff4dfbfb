"""Every Python example of the manual runs, every link target exists, and the API reference is up to date."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
API_PATH = ROOT / "docs/api.md"


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for source in extract_examples(page):
        exec(compile(source, page.name, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_reference_matches_docstrings():
    expected = runpy.run_path(str(ROOT / "docs/write_api.py"))["render_page"]()
    assert API_PATH.read_text(encoding="utf-8") == expected, "docs/api.md is stale: run `python docs/write_api.py`."


def test_api_reference_lists_every_name_imported_in_docs():
    sources = "\n".join(source for page in PAGES for source in extract_examples(page))
    imported = re.findall(r"\w+", " ".join(re.findall(r"from lightning_spectral\S* import (.*)", sources)))
    listed = re.findall(r"^(?:###|\|) `(\w+)`", API_PATH.read_text(encoding="utf-8"), re.MULTILINE)
    assert imported
    assert set(imported) <= set(listed), "Add the name to a package's `__all__`, or the package to docs/write_api.py."
