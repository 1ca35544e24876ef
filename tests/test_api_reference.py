"""docs/api.md lists every public name, and every attribute that the notebooks and templates read."""

import re
from pathlib import Path
from types import ModuleType

import nbformat
import pytest

import rankpick

ROOT = Path(__file__).parents[1]
SUBPACKAGES = [value for name in rankpick.__all__ if isinstance(value := getattr(rankpick, name), ModuleType)]
REMEDY = "Document them in docstrings, and run scripts/write_api_reference.py."
SHARED_VARIABLES = {"run": ["Run"], "page": ["Page"], "summary": ["Summary"]}
VARIABLE_CLASSES = {
    "cp": {
        "dataset": ["Dataset"],
        "context": ["Context"],
        "grid": ["SearchResult"],
        "selection": ["Selection"],
        "model": ["FittedModel", "RefitResult"],
    },
    "pls": {"data": ["Regression"], "cv": ["PLSCrossValidation"], "model": ["PLSModel"]},
}


def list_documented_names(heading):
    """List the names under `heading`: those in its table's first column, and on its line of constants."""
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", text, re.M | re.S)[1]
    return re.findall(r"`(\w+)", " ".join(re.findall(r"^\| `[^|]*|^(?:Constants|Subpackages):.*", section, re.M)))


@pytest.mark.parametrize("module", [rankpick, *SUBPACKAGES], ids=lambda module: module.__name__)
def test_api_reference_lists_exactly_the_exported_names(module):
    assert sorted(list_documented_names(module.__name__)) == sorted(module.__all__), REMEDY


@pytest.mark.parametrize("model", VARIABLE_CLASSES)
def test_api_reference_lists_attributes_used_by_notebook_and_templates(model):
    cells = nbformat.read(ROOT / "notebooks" / f"{model}.ipynb", as_version=4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    for path in ROOT.glob(f"reports/templates/{model}/*.md"):
        sources += re.findall(r"\{[{%].*?[%}]\}", path.read_text(encoding="utf-8"), re.S)
    classes = SHARED_VARIABLES | VARIABLE_CLASSES[model]
    used = set(re.findall(rf"""(?<![\w./"'])({"|".join(classes)})\.([a-z]\w*)""", "\n".join(sources)))
    documented = {
        (variable, name) for variable in classes for cls in classes[variable] for name in list_documented_names(cls)
    }
    assert len(used) > 10
    assert sorted(used - documented) == [], REMEDY
