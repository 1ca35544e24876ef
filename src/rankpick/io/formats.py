"""Opening files, and reading text, Excel, Parquet or a DataFrame as a `Table`."""

import codecs
import csv
import gzip
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rankpick.config.data import describe_unsupported_format, format_label
from rankpick.exceptions import InputError
from rankpick.io.labels import NamePredicate, match_names, require_name, sort_naturally
from rankpick.io.numerals import MISSING_NUMBERS, NUMBER
from rankpick.io.table import Table
from rankpick.utils.resources import require_memory
from rankpick.utils.text import suggest_name

TOTAL_LABEL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
_UNNAMED_COLUMN = re.compile(r"Unnamed: \d+|\.\.\.\d+|__index_level_\d+__")
_NO_NAMES = match_names([])
_MAX_PREAMBLE_ROWS = 200
_MAX_PREAMBLE_CHARACTERS = 50_000
_GEO_BEGIN, _GEO_END = b"!series_matrix_table_begin", b"!series_matrix_table_end"
_MEMORY_PER_TEXT_BYTE = 6  # the text, its cells with their offsets, and their numbers
_UNCHECKED_BYTES = 1 << 21  # for a smaller file, querying the free memory costs as much as parsing


@contextmanager
def open_input(path: str, description: str) -> Iterator[Path]:
    """Yield a file's `Path`, and convert a library's exceptions to "cannot be read as `description`"."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for a name such as ~old.csv)
    try:
        if not file.exists():
            suggestion = suggest_name(file.name, [other.name for other in file.parent.glob("*")])
            remedy = suggestion if suggestion.endswith("?") else f"Relative paths start from {Path.cwd()}."
            raise InputError(f"{path}: there is no such file. {remedy}")
        if not file.is_file():
            raise InputError(f"{path}: this is a directory or a stream. Give the path of a file.")
        if problem := describe_unsupported_format(path):
            raise InputError(problem)
        yield file
    except InputError, MemoryError, ImportError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    except PermissionError:
        raise InputError(f"{path}: permission denied. Make the file readable.") from None
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise InputError(f"{path}: cannot be read as {description} ({reason}). Save or copy it again.") from error


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_source_name(source: Any) -> str:
    """Return a path as a string, or the type name of an in-memory object, for messages."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def read_table(
    source: Any,
    is_expected: NamePredicate = _NO_NAMES,
    is_numeric: NamePredicate = _NO_NAMES,
    sheet: str | None = None,
    decimal: str | None = None,
    header_optional: bool = False,
    keep_index: bool = False,
) -> Table:
    """Read a path or a DataFrame. The header is the row with the most `is_expected` names.

    `is_numeric` columns are never read as labels, which saves time. With `header_optional`, the columns of a text
    file with no header are named 1, 2, 3… `keep_index` is passed to `convert_frame`.
    """
    path = get_source_name(source)
    if isinstance(source, pd.DataFrame):
        return _trim_table(replace(convert_frame(source, path, keep_index), decimal=decimal))
    with open_input(path, "a table") as file, ThreadPoolExecutor(1) as executor:
        digest = executor.submit(hash_file, file)
        if file.suffix.lower() in (".xlsx", ".xlsm", ".xls"):
            table = _read_workbook(path, file, is_expected, sheet, decimal or ".")
        elif file.suffix.lower() in (".parquet", ".pq"):
            table = _read_parquet(path, file)
        else:
            table = _read_text(path, file, is_expected, _NO_NAMES if decimal == "," else is_numeric, header_optional)
        return _trim_table(replace(table, decimal=decimal, sources={path: digest.result()}))


def read_frame(source: Any, likely_names: Iterable[str | None], sources: dict[str, str]) -> pd.DataFrame:
    """Read a table as text, with NaN for a missing cell, and add its digest to `sources`."""
    table = read_table(source, match_names(likely_names))
    table.require_distinct_names(table.find_named_columns())
    sources.update(table.sources)
    frame = table.to_frame()
    return frame.iloc[:, 1:] if len(table.names) > 2 and table.is_row_counter(0) else frame


def convert_frame(frame: pd.DataFrame, path: str, keep_index: bool = False) -> Table:
    """Convert a DataFrame. Its index becomes the first columns, unless it is unnamed and only numbers the rows."""
    if frame.columns.nlevels > 1:
        raise InputError(f"{path}: the columns have several levels. Join them into one, or use a row per sample.")
    index = frame.index
    # Filtering rows leaves an unnamed integer index. Without `keep_index`, it is dropped beside a column of text.
    has_text = not keep_index and any(dtype.kind == "O" for dtype in frame.dtypes)
    is_counter = index.name is None and (isinstance(index, pd.RangeIndex) or (index.dtype.kind == "i" and has_text))
    levels = [] if is_counter else list(map(index.get_level_values, range(index.nlevels)))
    items = [*((None if level.name in frame else level.name, level) for level in levels), *frame.items()]
    names = ["" if name is None else format_label(name).strip() for name, _ in items]
    return _make_typed_table(path, names, [_convert_series(series) for _, series in items])


def _convert_series(series: pd.Series | pd.Index) -> pa.ChunkedArray:
    cells = series.array
    if isinstance(getattr(cells, "categories", cells).dtype, pd.IntervalDtype | pd.PeriodDtype):
        series = pd.Series(cells.rename_categories(str) if isinstance(cells, pd.Categorical) else cells.astype(str))
        series = series.mask(cells.isna())
    try:
        array = pa.array(series, from_pandas=True)
    except pa.ArrowException:  # mixed types
        array = pa.array([None if pd.isna(cell) is True else format_label(cell) for cell in series], pa.string())
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _make_typed_table(path: str, names: list[str], columns: list[pa.ChunkedArray]) -> Table:
    """Decode categorical columns, recording the orders that they declare, and give all text one type."""
    orders = {}
    for index, column in enumerate(columns):
        if isinstance(column.type, pa.ExtensionType):  # periods or intervals that pandas wrote to Parquet
            column = _convert_series(column.to_pandas())
        if pa.types.is_dictionary(column.type):
            levels = [format_label(level).strip() for level in column.combine_chunks().dictionary.to_pylist()]
            # pandas sorts unordered categories alphabetically by default, and AnnData naturally.
            if column.type.ordered or levels not in (sorted(levels), sort_naturally(levels)):
                orders[names[index]] = levels
            column = column.cast(column.type.value_type)
        is_text = pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type)
        columns[index] = column.cast(pa.string()) if is_text else column
    return Table(path, names, columns, lambda row: f"row {row + 1}", category_orders=orders)


def _read_parquet(path: str, file: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file) as parquet:
        require_memory(parquet.metadata.num_rows * parquet.metadata.num_columns * 24, f"{path}: reading this file")
        content = parquet.read()
    # pandas stores its index last in Parquet, and first in every other format.
    index_names = (content.schema.pandas_metadata or {}).get("index_columns", [])
    is_data = [name not in index_names for name in content.column_names]
    content = content.select(np.argsort(is_data, kind="stable").tolist())
    return _make_typed_table(path, [name.strip() for name in content.column_names], content.columns)


def _read_workbook(path: str, file: Path, is_expected: NamePredicate, sheet: str | None, decimal: str) -> Table:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    require_memory(file.stat().st_size * 50, f"{path}: reading this workbook")
    with CalamineWorkbook.from_path(file) as book:
        titles = [item.name for item in book.sheets_metadata if item.visible == SheetVisibleEnum.Visible]
        if sheet:
            titles = [book.sheet_names[require_name(sheet, book.sheet_names, f"{path}: there is no sheet")]]
        sheets = {title: _iter_sheet_rows(book, title, decimal) for title in titles}
        heads = {title: list(islice(rows, _MAX_PREAMBLE_ROWS)) for title, rows in sheets.items()}
    headers = {title: _find_header(head, is_expected) for title, head in heads.items()}
    title = max(headers, key=lambda title: headers[title].match_count)
    header = headers[title]
    rows = {row: cells for row, cells in [*heads[title], *sheets[title]][header.row :] if not _is_blank_row(cells)}
    columns, numbers = [pa.chunked_array([cells]) for cells in zip(*rows.values(), strict=True)], list(rows)
    notes = (f"Sheet '{title}' of {file.name} was read. Hint: `sheet` chooses another.",) if len(titles) > 1 else ()
    return Table(path, list(header.names), columns, lambda row: f"sheet '{title}', row {numbers[row]}", notes=notes)


def _iter_sheet_rows(book: Any, title: str, decimal: str) -> Iterator[tuple[int, list[str]]]:
    """Yield a sheet's numbered rows as text. A label that is merged down several rows is copied to each."""
    sheet = book.get_sheet_by_name(title, load_merged_cells=True)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    first_data_row = next((row for row, cells in enumerate(rows) if float in map(type, cells)), 0)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        if top >= first_data_row:
            for cells in rows[top + 1 : bottom + 1]:
                cells[column] = rows[top][column]
    # Numeric cells get the decimal mark of any numbers that were typed as text, so that one parser reads both.
    for row, cells in enumerate(rows, start=1):
        yield row, [format_label(c).replace(".", decimal) if type(c) is float else format_label(c) for c in cells]


def _trim_table(table: Table) -> Table:
    """Drop QIIME 2's row of column types, unnamed empty columns, and a last row of totals."""
    if len(table) and str(table.columns[0][0]).strip().lower() == "#q2:types":
        columns, locate_row = [cells[1:] for cells in table.columns], table.locate_row
        table = replace(table, columns=columns, locate_row=lambda row: locate_row(row + 1))
    if not len(table):
        raise InputError(f"{table.path}: there are no rows of data. Check that the file was saved whole.")
    names = ["" if _UNNAMED_COLUMN.fullmatch(name) else name for name in table.names]
    kept = [index for index, name in enumerate(names) if name or not _find_blank_cells(table.columns[index]).all()]
    table = replace(table, names=[names[index] for index in kept], columns=[table.columns[index] for index in kept])
    for column in table.columns[:3]:
        label = column[-1].as_py()
        is_total = isinstance(label, str) and TOTAL_LABEL.fullmatch(label.strip())
        if is_total and 0 < pc.index(column, label).as_py() == len(table) - 1:
            note = f"The last row of {Path(table.path).name}, '{label.strip()}', was left out as a total."
            return replace(table, columns=[cells[:-1] for cells in table.columns], notes=(*table.notes, note))
    return table


class _Header(NamedTuple):
    match_count: int = -1  # of the expected names
    fits_rows: bool = False  # whether the next row has as many fields
    name_count: int = 0
    row: int = 0  # from 1; in a text file, the header's last line
    names: tuple[str, ...] = ()


def _is_blank_row(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def _find_blank_cells(column: pa.ChunkedArray) -> np.ndarray:
    if not pa.types.is_string(column.type):
        return column.is_null().to_numpy()
    return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()


def _find_header(rows: Iterable[tuple[int, list[str]]], is_expected: NamePredicate) -> _Header:
    """Return the first of the numbered `rows` with the most expected names."""
    best = _Header()
    candidates = [(row, cells) for row, cells in rows if not _is_skipped_row(cells)]
    for index, (row, cells) in enumerate(candidates):
        is_data_row = len(cells) == len(best.names) and NUMBER.fullmatch(cells[-1])
        if best.match_count > 0 and best.fits_rows and is_data_row:
            continue
        next_rows = [cells for _, cells in candidates[index + 1 : index + 21]]
        names, width = [cell.strip() for cell in cells], len(next_rows[0] if next_rows else cells)
        if len(names) == width - 1 and len(next_rows[:2][-1]) == width:
            # Either the rows end with a delimiter, or R's write.table left the row names unnamed.
            names = [*names, ""] if _is_blank_row(cells[-1] for cells in next_rows) else ["", *names]
        elif _is_blank_row(names[width:]):
            names = names[:width]
        fits_rows = bool(next_rows) and len(names) == width > 1
        header = _Header(sum(map(is_expected, names)), fits_rows, sum(map(bool, names[1:])), row, tuple(names))
        # featureCounts' comment repeats every column name, while QIIME's header starts with #.
        if header[:3] > best[:3] and (fits_rows or not cells[0].startswith("#")):
            best = header
    return best


def _read_text(
    path: str, file: Path, is_expected: NamePredicate, is_numeric: NamePredicate, header_optional: bool
) -> Table:
    """Detect the header row and the delimiter, and let Arrow parse the rows."""
    content, skipped_lines = _extract_geo_table(_read_bytes(path, file).removeprefix(codecs.BOM_UTF8), path)
    head = _read_head(content)
    delimiter, header = _detect_format(head, is_expected, path)
    names, header_line = list(header.names), header.row
    if header_optional and all(map(NUMBER.fullmatch, names[1:])):
        names, header_line = [str(number) for number in range(1, len(names) + 1)], header_line - 1

    def iter_rows() -> Iterator[tuple[int, list[str]]]:
        """Parse the rows again with their line numbers, for error messages only."""
        for line, cells in _iter_records(_iter_lines(content), delimiter):
            if line > header_line and not _is_skipped_row(cells):
                yield skipped_lines + line, cells

    body = pa.py_buffer(content)[len("".join(head[:header_line]).encode()) :]
    has_quotes = b'"' in content
    if has_quotes and any(f'{delimiter} "' in line for line in head[header_line:]):
        # Arrow treats a quote that follows a space as part of the text.
        body = pa.py_buffer(re.sub(b"(" + re.escape(delimiter.encode()) + b') +"', rb'\1"', bytes(body)))
    is_float = [name != "" and is_numeric(name) and not _UNNAMED_COLUMN.fullmatch(name) for name in names]
    try:
        columns = _parse_body(body, delimiter, has_quotes, is_float) if body.size else []
    except pa.ArrowInvalid:
        for line, cells in iter_rows():
            if len(cells) != len(names):
                raise InputError(
                    f"{path}, line {line}: this row has {len(cells):,} fields, and the header on line "
                    f"{skipped_lines + header_line} has {len(names):,}. Look for a stray or missing {delimiter!r} "
                    "or quote."
                ) from None
        raise
    table = Table(path, names, columns, lambda row: f"line {next(islice(iter_rows(), row, None))[0]}", delimiter)
    # With an unclosed quote in the last column, Arrow reads the rest of the file as one cell.
    if has_quotes and len(table) and delimiter in str(columns[-1][-1]).partition("\n")[2]:
        line = next(islice(iter_rows(), len(table) - 2, None))[0] if len(table) > 1 else skipped_lines + header_line
        raise InputError(f"{path}, line {line + 1}: a quote is opened and never closed. Remove it.")
    return table


def _is_skipped_row(cells: list[str]) -> bool:
    """Return whether a row is empty, a comment or a code fence."""
    return _is_blank_row(cells) or (len(cells) == 1 and cells[0].startswith(("#", "```")))


def _read_bytes(path: str, file: Path) -> bytes:
    subject = f"{path}: reading this file"
    if file.suffix.lower() != ".gz":
        if (size := file.stat().st_size) > _UNCHECKED_BYTES:
            require_memory(size * _MEMORY_PER_TEXT_BYTE, subject)
        return file.read_bytes()
    # The size in a gzip trailer overflows at 4 GB, so the size is measured during decompression.
    buffer = io.BytesIO()
    with gzip.open(file) as stream:
        while buffer.write(stream.read(1 << 24)):
            if buffer.tell() > _UNCHECKED_BYTES:
                require_memory(buffer.tell() * (_MEMORY_PER_TEXT_BYTE - 1), subject)
    return buffer.getvalue()


def _extract_geo_table(content: bytes, path: str) -> tuple[bytes, int]:
    """Return the table of a GEO series matrix, or else all the content, and the number of lines before it."""
    if not content.startswith((b"!", b'"!')) or (start := content.find(_GEO_BEGIN)) < 0:
        return content, 0
    start = content.find(b"\n", start) + 1
    if (stop := content.find(_GEO_END, start)) < 0:
        raise EOFError("the line that ends GEO's table is missing")
    table = content[start : content.rfind(b"\n", 0, stop) + 1]
    if b"\n" not in table.strip():
        raise InputError(
            f"{path}: the table of this GEO series matrix is empty, as is usual for sequencing studies. "
            "Download the counts from the series' supplementary files."
        )
    return table, content.count(b"\n", 0, start)


def _iter_lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")


def _iter_records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the number of its last line."""
    csv.field_size_limit(2**31 - 1)  # under the wrong delimiter a whole line is one field
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    return ((reader.line_num, cells) for cells in reader)


def _read_head(content: bytes) -> list[str]:
    """Return enough lines to include any preamble and the header, but few lines of a very wide table."""
    head: list[str] = []
    lines, size = _iter_lines(content), 0
    while size < _MAX_PREAMBLE_CHARACTERS and len(head) < _MAX_PREAMBLE_ROWS and (line := next(lines, "")):
        head.append(line)
        size += len(line)
    head += islice(lines, 4)
    if any("\0" in line for line in head):
        raise UnicodeDecodeError("utf-8", b"", 0, 0, "not text")
    return head


def _detect_format(head: list[str], is_expected: NamePredicate, path: str) -> tuple[str, _Header]:
    """Return the delimiter and the header."""
    delimiters = filter("".join(head).__contains__, ",\t;| ")
    headers = {delimiter: _find_header(_iter_records(head, delimiter), is_expected) for delimiter in delimiters}
    headers = {delimiter: header for delimiter, header in headers.items() if header.names}
    if not headers:
        raise InputError(f"{path}: there is no table in this file. Save it as CSV, with a row of names.")
    # Names such as "Subject ID" contain spaces, so a space is the delimiter only where no other one explains the file.
    space = headers.pop(" ", None)
    rows = [header.row for mark, header in headers.items() if header.fits_rows and mark in head[header.row - 1]]
    if space and (not rows or (space.fits_rows and space.row < min(rows))):
        headers[" "] = space

    def score_delimiter(delimiter: str) -> tuple[int, ...]:
        header = headers[delimiter]
        width = 0 if header.match_count > 0 else header.name_count
        return header.match_count, header.fits_rows, header.fits_rows and delimiter != " ", -header.row, width

    delimiter = max(headers, key=score_delimiter)
    return delimiter, headers[delimiter]


def _parse_body(body: pa.Buffer, delimiter: str, has_quotes: bool, is_float: list[bool]) -> list[pa.ChunkedArray]:
    """Parse the `is_float` columns as numbers if Arrow can, and otherwise every column as text."""

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        return "skip" if _is_skipped_row(row.text.split(delimiter)) else "error"

    def parse_columns(types: list[pa.DataType]) -> list[pa.ChunkedArray]:
        schema = {str(column): column_type for column, column_type in enumerate(types)}
        # Each block has an overhead per column, so a wide table gets large blocks.
        block_size = min(max(1 << 20, len(types) << 13), 1 << 28)
        return pyarrow.csv.read_csv(
            body,
            pyarrow.csv.ReadOptions(column_names=list(schema), block_size=block_size),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=has_quotes, invalid_row_handler=handle_invalid_row
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, null_values=MISSING_NUMBERS),
        ).columns

    if any(is_float) and delimiter != ";":
        with suppress(pa.ArrowInvalid):
            columns = parse_columns([pa.float64() if flag else pa.string() for flag in is_float])
            if _drop_blank_rows(columns) is columns:  # after parsing, a row of NA also looks blank
                return columns
    return _drop_blank_rows(parse_columns([pa.string()] * len(is_float)))


def _drop_blank_rows(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    is_blank = np.array(True)
    for column in reversed(columns):  # numeric columns, which are faster to check, tend to be last
        if not (is_blank := is_blank & _find_blank_cells(column)).any():
            return columns
    return [column.filter(pa.array(~np.atleast_1d(is_blank))) for column in columns]
