"""The parameters that a notebook declares, including those that a project adds to rankpick's."""

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankpick.config.params import PARAMS_CLASSES, get_model_name
from rankpick.exceptions import InputError
from rankpick.report.project import find_notebook
from rankpick.utils.text import suggest_name

_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)")
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "false": False}
_YAML_BOOLEANS = _BOOLEANS | {"yes": True, "no": False, "on": True, "off": False}
_INJECTED_CELL_PREFIX = "# Parameters\n"
_PAPERMILL_PATHS = {"PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH"}  # from --inject-paths
_MISSING_TAG = (
    "the cell that assigns the defaults is not tagged `parameters`, so its defaults would replace the values "
    "passed to the notebook. Add the tag to that cell in Jupyter (Property Inspector, Add Tag)."
)


def _parse_assignments(source: str) -> dict[str, Any]:
    """Map each name that `source` assigns at top level to its value if that is a constant, else to None."""
    assignments: dict[str, Any] = {}
    for statement in ast.parse(re.sub(r"(?m)^[%!].*", "", source)).body:  # without IPython magics
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            value = statement.value.value if isinstance(statement.value, ast.Constant) else None
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            assignments |= {name.id: value for name in names if isinstance(name.ctx, ast.Store)}
    return assignments


def read_declared_parameters(notebook_path: Path) -> dict[str, Any]:
    """Read the names and constant defaults that the cells tagged `parameters` assign."""
    try:
        cells = json.loads(notebook_path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
        declared = _parse_assignments("\n".join(sources))
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(f"{notebook_path} is not a valid notebook ({error}). Repair it, or copy it again.") from None
    if not sources:
        raise InputError(f"{notebook_path}: {_MISSING_TAG}")
    return declared


def parse_cell_history(history: Sequence[str], source: str) -> tuple[set[str], set[str]]:
    """Return the names that the parameters cell declared, and those that papermill injected.

    A kernel sees no cell tags, only `history`: the source of the cells that it has run.
    """
    assigned: list[set[str]] = []
    for cell in history:
        try:
            assigned.append(set(_parse_assignments(cell)))
        except SyntaxError:  # a cell that failed in Jupyter
            assigned.append(set())
    declaring_indices = [index for index, names in enumerate(assigned) if {"data", "model"} <= names]
    injected_indices = [index for index, cell in enumerate(history) if cell.startswith(_INJECTED_CELL_PREFIX)]
    for index in reversed(injected_indices):
        if index and "data" in assigned[index - 1]:
            return assigned[index - 1], assigned[index] - _PAPERMILL_PATHS
        if any("data" in names and names & assigned[index] for names in assigned[index + 1 :]):
            raise InputError(f"{source}: {_MISSING_TAG}")
    return assigned[declaring_indices[-1]] if declaring_indices else set(), set()


def reject_unknown_keys(keys: Collection[str], valid_keys: Collection[str], source: str) -> None:
    """Raise InputError for the first of `keys` that is not in `valid_keys`. papermill itself only warns."""
    for key in keys:
        if key not in valid_keys:
            raise InputError(f"{source}: unknown key '{key}'. {suggest_name(str(key), sorted(valid_keys))}")


def _convert_scalars(value: Any, default: Any) -> Any:
    """Convert strings to numbers and booleans, unless `default` is a string. `007` and `NO` stay strings."""
    if isinstance(value, dict):
        return {key: _convert_scalars(item, default) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_scalars(item, default) for item in value]
    if not isinstance(value, str) or isinstance(default, str):
        return value
    if _INTEGER.fullmatch(value):
        return int(value)
    if _DECIMAL.fullmatch(value):
        return float(value)
    return (_YAML_BOOLEANS if isinstance(default, bool) else _BOOLEANS).get(value.lower(), value)


def extract_custom_parameters(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the items of `values` that only the notebook declares. Raises InputError for any other unknown key."""
    model_name = get_model_name(values, source)
    fields = PARAMS_CLASSES[model_name].model_fields
    declared = read_declared_parameters(find_notebook(model_name))
    reject_unknown_keys(values, {*fields, *declared}, source)
    return {key: _convert_scalars(value, declared[key]) for key, value in values.items() if key not in fields}
