"""A table in memory, independent of its file format, whose columns are read as labels or as numbers."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rankpick.config.data import find_duplicates, format_label
from rankpick.exceptions import InputError
from rankpick.io import numerals
from rankpick.io.labels import find_name, normalize_case, require_name, strip_float_suffixes
from rankpick.io.numerals import MISSING_LABELS, MISSING_NUMBERS, NOT_A_NUMBER, NumberFormatError
from rankpick.utils.text import format_quoted

# A number in any style, optionally with a detection limit or a percent sign.
_NUMBER_LIKE = re.compile(r"[<>≤≥]?\s*[-+−]?([\d.,'’\s]*\d[.,]?([eE][-+]?\d+)?|inf)\s*%?", re.IGNORECASE)
_MARKED_NUMBER = re.compile(r"\d\.\d{3}|\d,\d")


def encode_column(column: pa.ChunkedArray) -> pd.Categorical:
    """Convert a column to trimmed NFC text, with "" for null. Categories are in order of appearance."""
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = pa.chunked_array([["" if cell is None else str(cell) for cell in column.to_pylist()]], pa.string())
    encoded = column.dictionary_encode(null_encoding="encode").combine_chunks()
    if pa.types.is_string(column.type):
        levels = pc.utf8_trim_whitespace(encoded.dictionary).fill_null("").to_pylist()
    else:
        levels = ["" if cell is None or cell != cell else format_label(cell) for cell in encoded.dictionary.to_pylist()]
    level_codes, categories = pd.factorize(np.array([unicodedata.normalize("NFC", level) for level in levels], object))
    codes = encoded.indices.to_numpy()
    codes = codes if len(categories) == len(levels) else level_codes[codes]
    return pd.Categorical.from_codes(codes, categories, validate=False)


def convert_to_covariate(labels: pd.Categorical) -> np.ndarray:
    """Convert labels to an object array of text, with NaN for a missing-value token."""
    levels = strip_float_suffixes(labels.categories.tolist())
    return np.array([np.nan if level in MISSING_LABELS else level for level in levels], dtype=object)[labels.codes]


def format_negative_error(transform: str) -> str:
    """Return the predicate of the error message for a negative value under a logarithmic transform."""
    return f"is negative, which `transform: {transform}` cannot take. Correct it, or use `transform: none`."


def find_ignored(patterns: Iterable[str], names: Sequence[str]) -> set[int]:
    """Return the indices of the names that the entries of `ignore` match, literally or else as wildcards."""
    indices: set[int] = set()
    for pattern in patterns:
        wildcard = normalize_case(pattern)
        matches = (index for index, name in enumerate(names) if fnmatchcase(normalize_case(name), wildcard))
        indices.update(find_name(pattern, names) or matches)
    return indices


def require_ignored(patterns: Iterable[str], names: Sequence[str], origin: str) -> None:
    """Reject an entry of `ignore` that matches no column, since a misspelt one would leave its column in the data."""
    for pattern in patterns:
        if not find_ignored([pattern], names):
            require_name(pattern, names, f"{origin}: `ignore` lists a column that is not there,")


@dataclass(frozen=True, repr=False)
class Table:
    """Arrow columns, addressed by index because a name may be blank or repeated."""

    path: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    locate_row: Callable[[int], str]  # for example "line 7"
    delimiter: str | None = None  # None unless the file is text
    decimal: str | None = None
    sources: dict[str, str] = field(default_factory=dict)  # the file's SHA-256 digest by path
    notes: tuple[str, ...] = ()
    category_orders: dict[str, list[str]] = field(default_factory=dict)  # of categorical columns, by name

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def find_column(self, name: str) -> int:
        """Return the index of the one column with this name."""
        self.require_distinct_names(find_name(name, self.names))
        return require_name(name, self.names, f"{self.path}: there is no column")

    def find_columns(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.find_column(name) for name in names if find_name(name, self.names)}

    def find_named_columns(self, excluded: Iterable[int] = ()) -> list[int]:
        excluded = set(excluded)
        return [column for column, name in enumerate(self.names) if name and column not in excluded]

    def find_value_columns(self, excluded: Iterable[int]) -> list[int]:
        """Return the columns other than `excluded` and any leading unnamed ones, which hold row names."""
        excluded, first_named = set(excluded), next(iter(self.find_named_columns()), 0)
        columns = [column for column in range(first_named, len(self.names)) if column not in excluded]
        if not columns:
            raise InputError(f"{self.path}: no column of measurements is left. Check the keys under `data`.")
        self.require_distinct_names(columns)
        return columns

    def require_distinct_names(self, columns: Sequence[int]) -> None:
        names = [self.names[column] for column in columns]
        if "" in names:
            raise InputError(f"{self.path}: column {columns[names.index('')] + 1} has no name. Give it one.")
        if duplicates := find_duplicates(names):
            quoted = format_quoted(duplicates)
            raise InputError(f"{self.path}: more than one column is named {quoted}. Keep one of each.")

    def is_row_counter(self, column: int) -> bool:
        """Return whether this is the unnamed 1, 2, 3… that R and pandas write first."""
        if self.names[column] or format_label(self.columns[column][0].as_py()).strip() not in ("0", "1"):
            return False
        labels = encode_column(self.columns[column]).categories.tolist()
        return any(labels == list(map(str, range(start, start + len(self)))) for start in (0, 1))

    def is_mostly_text(self, column: int) -> bool:
        try:
            numerals.parse_numbers(_convert_to_strings(self.columns[column]), self.decimal, trust_points=True)
        except NumberFormatError as error:
            return error.problem == NOT_A_NUMBER and error.mask.mean() > 0.5
        return False

    def is_all_text(self, column: int) -> bool:
        """Return whether a column has text and nothing like a number, so that it cannot be a measurement."""
        cells = self.columns[column]
        if _is_numeric(cells) or pa.types.is_nested(cells.type) or _NUMBER_LIKE.fullmatch(str(cells[0])):
            return False
        texts = set(encode_column(cells).categories) - MISSING_LABELS - set(MISSING_NUMBERS)
        return bool(texts) and not any(map(_NUMBER_LIKE.fullmatch, texts))

    def is_constant_within(self, column: int, first_rows: np.ndarray) -> bool:
        """Return whether each row `i` has the same cell as the row `first_rows[i]`, which is not after it."""
        prefixes = (self.columns[column][:10_000], self.columns[column])  # the prefix rejects most columns cheaply
        all_codes = (encode_column(cells).codes for cells in prefixes)
        return all((codes == codes[first_rows[: len(codes)]]).all() for codes in all_codes)

    def to_frame(self, columns: Sequence[int] | None = None, rows: np.ndarray | None = None) -> pd.DataFrame:
        """Return columns as text, with NaN for a missing cell. Of two columns with one name, the first is kept."""
        texts: dict[str, np.ndarray] = {}
        for column in range(len(self.names)) if columns is None else columns:
            labels = encode_column(self.columns[column] if rows is None else self.columns[column].take(rows))
            texts.setdefault(self.names[column] or f"column {column + 1}", self._convert_numbers(labels))
        return pd.DataFrame(texts, range(len(self if rows is None else rows)), dtype=object)

    def read_labels(self, column: int) -> pd.Categorical:
        """Return a column as text. A blank cell is an error."""
        labels = encode_column(self.columns[column])
        if "" in labels.categories:
            location = self.locate_cell(int(np.argmax(labels == "")), column)
            raise InputError(f"{location}: the label is blank. Fill it in, or remove the row.")
        return labels

    def read_ids(self, column: int) -> pd.Series:
        """Return a column as text, under its name."""
        return pd.Series(encode_column(self.columns[column]), name=self.names[column] or None).astype(str)

    def read_numbers(
        self, columns: Sequence[int], transform: str | None = None, missing_values: Sequence[float] | None = None
    ) -> np.ndarray:
        """Return an array of shape (len(columns), row_count). A logarithmic `transform` rejects negative values."""
        is_numeric = np.array([_is_numeric(self.columns[column]) for column in columns])
        if is_numeric.all() or not is_numeric.any():
            values = (self._cast_columns if is_numeric[0] else self._parse_columns)(columns)
        else:
            values = np.empty((len(columns), len(self)))
            for convert, mask in ((self._cast_columns, is_numeric), (self._parse_columns, ~is_numeric)):
                values[mask] = convert(np.compress(mask, columns).tolist())
        values = numerals.mask_missing_values(values, missing_values)
        if (is_infinite := np.isinf(values)).any():
            self.reject_cells(columns, is_infinite, "is not finite. Correct it, or write NA for a missing value.")
        if transform and (is_negative := values < 0).any():
            self.reject_cells(columns, is_negative, format_negative_error(transform))
        return values

    def format_column(self, column: int) -> str:
        return f"'{self.names[column]}'" if self.names[column] else str(column + 1)

    def locate_cell(self, row: int, column: int) -> str:
        return f"{self.path}, {self.locate_row(row)}, column {self.format_column(column)}"

    def make_locator(self, rows: np.ndarray | range) -> Callable[[int], str]:
        """Return a function from `i` to the location of `rows[i]`. It holds no reference to the columns."""
        path, locate_row = self.path, self.locate_row
        return lambda index: f"{path}, {locate_row(rows[index])}"

    def read_design(self, columns: dict[str, int]) -> pd.DataFrame:
        """Return a categorical column of labels under each key of `columns`."""
        labels = {name: encode_column(self.columns[column]) for name, column in columns.items()}
        return pd.DataFrame(labels, range(len(self)))

    def reject_cells(self, columns: Sequence[int], mask: np.ndarray, problem: str) -> NoReturn:
        """Raise `InputError` for the first cell in `mask`, of shape (len(columns), row_count)."""
        row = int(mask.any(axis=0).argmax())
        column = columns[int(mask[:, row].argmax())]
        cell = self.columns[column][row].as_py()
        subject = "the value" if cell in (None, "") else f"'{format_label(cell):.40}'"
        total = f" There are {count:,} such cells." if (count := np.count_nonzero(mask)) > 1 else ""
        raise InputError(f"{self.locate_cell(row, column)}: {subject} {problem}{total}")

    @cached_property
    def _inferred_decimal(self) -> str | None:
        """The decimal mark, if some column of numbers admits only that one and none admits only the other."""
        if self.decimal or self.delimiter is None:
            return self.decimal
        text_columns = (column[:10_000] for column in self.columns if pa.types.is_string(column.type))
        marks = [_find_decimal_marks(encode_column(column)) for column in text_columns]
        required_marks = {candidates for candidates in marks if len(candidates) == 1}
        # In a comma-separated file, a quoted "1,2" is as likely to be a list as a decimal comma.
        return required_marks.pop() if len(required_marks) == 1 and self.delimiter not in required_marks else None

    def _convert_numbers(self, labels: pd.Categorical) -> np.ndarray:
        """Convert labels to a covariate. A column of numbers in the file's style is rewritten with decimal points."""
        texts = convert_to_covariate(labels)
        decimal = any(map(_MARKED_NUMBER.search, labels.categories)) and self._inferred_decimal
        if decimal and decimal in _find_decimal_marks(labels):
            is_number = [isinstance(text, str) and bool(re.search(r"\d", text)) for text in texts]
            texts[is_number] = numerals.normalize_numbers(pa.array(texts[is_number].tolist()), decimal).to_pylist()
        return texts

    def _cast_columns(self, columns: Sequence[int]) -> np.ndarray:
        chunks = [chunk for column in columns for chunk in self.columns[column].chunks]
        floats = [chunk if pa.types.is_float64(chunk.type) else chunk.cast("float64", safe=False) for chunk in chunks]
        return pa.chunked_array(floats).to_numpy().reshape(len(columns), -1)

    def _parse_columns(self, columns: Sequence[int]) -> np.ndarray:
        chunks = [chunk for column in columns for chunk in _convert_to_strings(self.columns[column]).chunks]
        try:
            # Semicolon-separated files come from locales that write a thousand as 1.000.
            values = numerals.parse_numbers(pa.chunked_array(chunks), self.decimal, trust_points=self.delimiter != ";")
        except NumberFormatError as error:
            mask, problem = error.mask.reshape(len(columns), -1), error.problem
            text_columns = np.compress(mask.mean(axis=1) > 0.5, columns)
            if problem == NOT_A_NUMBER and len(columns) > 1 and text_columns.size:
                names = format_quoted(self.names[column] for column in text_columns)
                problem = f"is not a number. List columns that hold no measurements under `ignore`: {names}."
            self.reject_cells(columns, mask, problem)
        return values.reshape(len(columns), -1)


def _find_decimal_marks(labels: pd.Categorical) -> str:
    """Return the decimal marks under which every label that contains a digit is a number."""
    numbers = [level for level in labels.categories if re.search(r"\d", level) and level not in MISSING_LABELS]
    return "".join(mark for mark in ".," if not numerals.find_invalid_numbers(pa.array(numbers, "str"), mark).any())


def _is_numeric(column: pa.ChunkedArray) -> bool:
    return pa.types.is_floating(column.type) or pa.types.is_integer(column.type)


def _convert_to_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_string(column.type) and not column.null_count:
        return column
    return pa.chunked_array([encode_column(column).tolist()], pa.string())
