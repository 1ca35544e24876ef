"""The examples and links in the docs, and the names that notebooks and templates use."""

import ast
import re
from pathlib import Path
from types import ModuleType

import nbformat
import pytest

import rankpick
from rankpick.config.params import CPParams, PLSParams, parse_yaml, validate_params

pytest_plugins = ["manual_fixtures"]

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
TEMPLATES = sorted(ROOT.glob("reports/templates/**/*.md"))
# An underscore name, or an attribute that holds the internal state of a search.
PRIVATE_ATTRIBUTE = r"(?<=[\w)\]])\.(?:_\w+|plan\b|fit_context\b)"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return [
        block for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S) if "Not tested" not in block
    ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "yaml")], ids=lambda page: page.name
)
def test_docs_yaml_examples_validate(page):
    for block in extract_code_blocks(page, "yaml"):
        given = parse_yaml(block, page.name)
        if not given.keys() & {"data", "blocks"}:  # an excerpt of a params file
            given["data"] = {"path": "tensor.npy"}
        pls = "response" in given.get("data", {})
        assert isinstance(
            validate_params(given | {"model": "pls"} if pls else given, page.name), PLSParams if pls else CPParams
        )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_docs_python_examples_run(page, example_inputs):
    variables = dict(example_inputs)
    for block in extract_code_blocks(page, "python"):
        exec(block, variables)
    assert variables.keys() - {"__builtins__"} > example_inputs.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_links_resolve(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_docs_list_every_parameter():
    text = (ROOT / "docs" / "parameters.md").read_text()
    assert not [key for key in CPParams.model_fields if f"`{key}`" not in text]


def is_public(dotted_name):
    """Whether `dotted_name` is rankpick.NAME or rankpick.SUBPACKAGE.NAME, or an attribute of such an object."""
    value = rankpick
    for depth, name in enumerate(dotted_name.split(".")[1:]):
        if not isinstance(value, ModuleType):
            break
        if name not in getattr(value, "__all__", ()):
            return False
        value = getattr(value, name)
        if depth and isinstance(value, ModuleType):
            return False
    return True


def find_private_names(source):
    """List the rankpick names and attributes in `source` that are not public."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    attributes = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    dotted_names = [text.partition(".") for text in attributes if re.fullmatch(r"[\w.]+", text)]
    names = {*imports.values(), *(f"{imports[root]}.{rest}" for root, _, rest in dotted_names if root in imports)}
    private_names = [name for name in sorted(names) if name.split(".")[0] == "rankpick" and not is_public(name)]
    return private_names + re.findall(PRIVATE_ATTRIBUTE, source)


def test_find_private_names_detects_deep_imports_and_attributes():
    source = "from rankpick import report\nfrom rankpick.io.table import Table\nreport.cp_tables.x\nmodel._cache"
    assert find_private_names(source + "\nreport.cp_summary") == [
        "rankpick.io.table.Table",
        "rankpick.report.cp_tables",
        "rankpick.report.cp_tables.x",
        "._cache",
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_uses_public_names(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not find_private_names("\n".join(cell.source for cell in cells if cell.cell_type == "code"))


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_template_uses_public_names(path):
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", path.read_text(), re.S))
    assert not re.findall(PRIVATE_ATTRIBUTE, code)
    assert not [name for name in re.findall(r"\brankpick(?:\.\w+)+", code) if not is_public(name)]


def test_exported_names_exist():
    subpackages = [value for name in rankpick.__all__ if isinstance(value := getattr(rankpick, name), ModuleType)]
    assert len(subpackages) > 5
    assert not [name for module in subpackages for name in module.__all__ if not hasattr(module, name)]
