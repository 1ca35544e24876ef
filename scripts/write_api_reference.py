"""Write docs/api.md from the docstrings of the public names."""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType

import rankpick
from rankpick.cli.notebook_run import Run
from rankpick.utils.findings import Finding
from rankpick.utils.one_se import OneSEResult

INTRODUCTION = """\
# API reference

Public names are `rankpick.NAME` and `rankpick.SUBPACKAGE.NAME`. Deeper paths, and attributes that are not listed here,
may change in any release. `help(NAME)` gives parameters, shapes and return values, and [Python API](python.md) and
[New samples](new-samples.md) have examples. `scripts/write_api_reference.py` writes this page from the
docstrings.
"""
# The types that users' scripts, notebooks and templates receive.
DOCUMENTED_CLASSES = [
    rankpick.io.Dataset,
    rankpick.context.Context,
    rankpick.context.Covariates,
    rankpick.model_selection.SearchResult,
    rankpick.model_selection.Selection,
    rankpick.model_selection.SelectionCurve,
    OneSEResult,
    rankpick.decomposition.FittedModel,
    rankpick.diagnostics.RefitResult,
    rankpick.SparseCP,
    rankpick.io.Regression,
    rankpick.pls.PLSCrossValidation,
    rankpick.pls.PLSModel,
    Finding,
    rankpick.report.Summary,
    rankpick.report.Verdict,
    Run,
    rankpick.report.Page,
]


def get_summary(value: object) -> str:
    """Return the first paragraph of the docstring of `value`."""
    if isinstance(value, property) and not inspect.isfunction(value.fget):
        return ""  # an `operator.attrgetter`, whose docstring is the standard library's
    return (inspect.getdoc(value) or "").split("\n\n")[0]


def format_name(name: str, value: object) -> str:
    """Format `name` as code, with the parameter names if `value` is a function."""
    if not inspect.isfunction(value):
        return f"`{name}`"
    parameters = inspect.signature(value, annotation_format=Format.STRING).parameters.values()
    signature = inspect.Signature(
        [item.replace(annotation=item.empty, default=item.empty) for item in parameters if item.name != "self"]
    )
    return f"`{name}{signature}`"


def format_table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"| {name} | {' '.join(text.split()).replace('|', r'\|')} |" for name, text in rows]
    return "\n".join([f"| {heading} | Description |", "|---|---|", *lines, ""])


def format_module(module: ModuleType) -> list[str]:
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    definitions = {name: value for name, value in values.items() if inspect.isfunction(value) or inspect.isclass(value)}
    rows = [(format_name(name, value), get_summary(value)) for name, value in definitions.items()]
    parts = [f"## {module.__name__}\n", f"{get_summary(module)}\n", format_table("Name", rows)]
    if others := [f"`{name}`" for name in values if name not in definitions]:
        parts.append(f"{'Subpackages' if module is rankpick else 'Constants'}: {', '.join(others)}.\n")
    return parts


def format_class(cls: type) -> list[str]:
    """Tabulate the numpydoc Attributes section of `cls`, or else its fields, then its public properties and methods."""
    section = re.search(r"^Attributes\n-+\n(.*?)(?=\n\n\w[\w ]*\n-+\n|\Z)", inspect.getdoc(cls) or "", re.M | re.S)
    entries = re.findall(r"^(\w+(?:, \w+)*)(?: : (.*))?((?:\n +.*)*)", section[1] if section else "", re.M)
    rows = [
        (re.sub(r"\w+", r"`\g<0>`", names), f"{f'*{kind}.* ' if kind else ''}{text}") for names, kind, text in entries
    ]
    listed_names = {name for names, _, _ in entries for name in names.split(", ")}
    if not entries and is_dataclass(cls):
        rows.append((", ".join(f"`{field.name}`" for field in fields(cls)), "Fields."))
    rows += [
        (format_name(name, value), get_summary(value))
        for name, value in vars(cls).items()
        if not name.startswith("_") and name not in listed_names
        if inspect.isfunction(value) or isinstance(value, property | cached_property)
    ]
    return [f"### {cls.__name__}\n", f"{get_summary(cls)}\n", format_table("Attribute", rows)]


def main() -> None:
    subpackages = [value for name in rankpick.__all__ if isinstance(value := getattr(rankpick, name), ModuleType)]
    parts = [INTRODUCTION, *format_module(rankpick), "## Attributes\n"]
    parts += [part for cls in DOCUMENTED_CLASSES for part in format_class(cls)]
    parts += [part for module in subpackages for part in format_module(module)]
    (Path(__file__).parents[1] / "docs" / "api.md").write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
