"""Conversion of a DataFrame to a Markdown table, and to data for reports/assets/report.js."""

import gzip
import json
import re
from base64 import b64encode
from collections.abc import Iterable
from math import isfinite
from typing import Any

import numpy as np
import pandas as pd

from rankpick.report.files import format_csv, format_csv_cell
from rankpick.report.text import escape_markdown
from rankpick.utils.text import format_significant

_MAX_COLUMN_WIDTH = 45
_FORMATTED_NUMBER = re.compile(r"([-−–+<>≥≤±%.,\d ]|(?<=\d)e|of)+")  # 13.5%, 8e-05, 0.9 ± 0.01, 6 of 16
_NUMBER = r"[-−+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[-−+]?\d+)?"
_MINUS_SIGN = re.compile(r"−(?=\d)")
_PLAIN_DIGITS = str.maketrans("−", "-", ",–")
# The suffix of each numeric column's heading, by the pattern of the formatted column.
_NUMBER_FORMATS = {
    re.compile(f"({_NUMBER})"): [""],
    re.compile(f"({_NUMBER})%"): [" (%)"],
    re.compile(f"({_NUMBER}) ± ({_NUMBER}|–)"): ["", " (±)"],
    re.compile(f"({_NUMBER}) of ({_NUMBER})"): ["", " (out of)"],
}


def flatten_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with one header row, and with its index as columns if the index is named or not integer."""
    if any(table.index.names):
        table = table.reset_index(allow_duplicates=True)
    elif table.index.dtype.kind not in "iu":
        table = table.reset_index(names=[""] * table.index.nlevels, allow_duplicates=True)
    headings = [" ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name) for name in table.columns]
    return table.set_axis(headings, axis=1)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, bool | np.bool_):
        return "yes" if cell else "no"
    if isinstance(cell, int | np.integer):
        return f"{cell:,}".replace("-", "−")
    if isinstance(cell, float | np.floating):
        return format_significant(float(cell)).replace("-", "−")
    return "–" if pd.isna(cell) is True or not str(cell).strip() else str(cell)


def format_markdown_table(table: pd.DataFrame) -> str:
    """Format a flattened `table` with its text escaped. The dashes give Pandoc the relative column widths.

    >>> print(format_markdown_table(pd.DataFrame({"Gene": ["a|b"], "q": [0.01234]})))
    | Gene | q |
    |:-------|---------:|
    | a&#124;b | 0.0123 |
    """
    columns, separators = [], []
    for heading, column in table.items():
        cells = [_format_cell(cell) for cell in column]
        width = max(map(len, [*str(heading).split(), *cells]), default=0)
        dashes = "-" * (min(width, _MAX_COLUMN_WIDTH) + 3)
        is_numeric = column.dtype.kind in "iuf" or all(map(_FORMATTED_NUMBER.fullmatch, cells))
        separators.append(f"{dashes}:" if is_numeric else f":{dashes}")
        columns.append([escape_markdown(text) for text in (heading, *cells)])
    header, *body = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n".join([header, f"|{'|'.join(separators)}|", *body])


def _unformat_column(heading: str, column: pd.Series) -> list[pd.Series]:
    """Remove the display format from a text column of numbers. Other text changes only in its minus signs."""
    if not pd.api.types.is_string_dtype(column.dropna()):
        return [column.rename(heading)]
    texts = ["" if text == "–" else text for text in column.astype("str").fillna("").tolist()]
    for pattern, suffixes in _NUMBER_FORMATS.items():
        if all(pattern.fullmatch(text) for text in texts if text):
            return [
                pd.Series([pattern.sub(group, text).translate(_PLAIN_DIGITS) for text in texts], name=heading + suffix)
                for group, suffix in zip((r"\1", r"\2"), suffixes, strict=False)
            ]
    return [pd.Series([_MINUS_SIGN.sub("-", text) for text in texts], name=heading)]


def unformat_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Convert the formatted numbers of a flattened `table` to text that a CSV reader parses as numbers.

    >>> table = pd.DataFrame({"r": ["−0.24", "1,137"], "Gain": ["13.5%", "–"], "Label": ["007", "1.10"]})
    >>> print(unformat_numbers(table).to_csv(index=False), end="")
    r,Gain (%),Label
    -0.24,13.5,007
    1137,,1.10
    """
    table = table.reset_index(drop=True)
    return pd.concat([part for heading, column in table.items() for part in _unformat_column(heading, column)], axis=1)


def _round_value(value: float) -> float | None:
    """Round to six significant digits, which keeps a long table small. Integers stay exact."""
    if not isfinite(value):
        return None
    return int(value) if value.is_integer() else float(f"{value:.6g}")


def _encode_column(heading: str, column: pd.Series) -> dict[str, Any]:
    if column.dtype.kind in "iuf":
        values = column.to_numpy(float, na_value=np.nan).tolist()
        return {"heading": heading, "values": [_round_value(value) for value in values]}
    codes, unique_values = column.factorize(use_na_sentinel=False)
    levels = ["" if pd.isna(value) is True else str(value) for value in unique_values]
    csv_cells = {code: cell for code, level in enumerate(levels) if (cell := format_csv_cell(level)) != level}
    return {"heading": heading, "values": codes.tolist(), "levels": levels, "csv": csv_cells}


def make_table_script(
    table: pd.DataFrame, key: str, known: Iterable[object] = (), filtered: Iterable[object] = ()
) -> str:
    """Return JavaScript that registers a flattened `table` under `key`, as gzipped JSON.

    A text column is stored as codes into its `levels`. `csv` holds the levels whose CSV form differs.
    """
    content = {
        "header": format_csv([table.columns]),
        "columns": [_encode_column(str(heading), column) for heading, column in table.items()],
        "known": [str(label) for label in known],
        "filtered": [str(label) for label in filtered],
    }
    compressed = gzip.compress(json.dumps(content, separators=(",", ":")).encode(), compresslevel=3, mtime=0)
    return f'(window.rankpickTables ??= {{}})[{json.dumps(key)}] = "{b64encode(compressed).decode()}";\n'
