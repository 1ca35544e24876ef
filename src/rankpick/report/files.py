"""CSV and JSON writers. No CSV cell can run as a spreadsheet formula, and JSON is strict."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

if TYPE_CHECKING:  # the index uses this module, and must load no numerical library
    from pandas import DataFrame

_FORMULA_START = re.compile(r"\s*[-=+@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NEEDS_QUOTES = re.compile('[,"\r\n]')


def escape_csv_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would run as a formula. Numbers are unchanged.

    >>> escape_csv_formula("=1+1"), escape_csv_formula("-1e-3")
    ("'=1+1", '-1e-3')
    """
    if isinstance(cell, str) and _FORMULA_START.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Format `rows` as CSV, with formulas escaped."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_csv_formula, row) for row in rows)
    return buffer.getvalue()


def format_csv_cell(text: str) -> str:
    """Format `text` as one CSV field, quoted if necessary."""
    return format_csv([[text]]).removesuffix("\n") if _NEEDS_QUOTES.search(text) else escape_csv_formula(text)


def write_csv(table: DataFrame, path: Path) -> None:
    """Write `table` without its index. Arrow writes numbers ten times faster than pandas does."""
    import pyarrow
    import pyarrow.csv

    columns, needs_quotes = [], False
    for _, column in table.items():
        if column.dtype.kind in "Ob":
            codes, levels = column.factorize(use_na_sentinel=False)
            texts = [escape_csv_formula(str(level)) for level in levels.astype(object).fillna("")]
            needs_quotes |= bool(_NEEDS_QUOTES.search("".join(texts)))
            columns.append(pyarrow.array(texts, pyarrow.string()).take(codes))
        else:
            columns.append(pyarrow.array(column))
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if needs_quotes else "none")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(format_csv([table.columns]).encode())
        pyarrow.csv.write_csv(pyarrow.table(columns, names=[""] * len(columns)), file, options)


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def format_json(content: Any) -> str:
    """Format `content` as strict JSON: dataclasses and NumPy values become built-in types, and NaN becomes null."""
    return (
        TypeAdapter(Any).dump_json(content, indent=2, ensure_ascii=True, fallback=_convert_to_builtin).decode() + "\n"
    )


def write_json(content: Any, path: Path) -> None:
    """Write `format_json(content)` to `path`."""
    path.write_text(format_json(content), encoding="utf-8")
