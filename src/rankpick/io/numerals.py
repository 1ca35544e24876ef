"""Parsing text as missing values, numbers, durations, dates or bins, and recognizing a time mode."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import product, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_NUMBERS = ("", "NA", "na", "NaN", "nan", "NAN", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None")
_SPREADSHEET_ERRORS = {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
# In a column of labels, "None", "null" and "na" may be real levels.
MISSING_LABELS = frozenset(MISSING_NUMBERS) - {"None", "null", "na"} | _SPREADSHEET_ERRORS
_MISSING_TEXTS = {
    *(token.casefold() for token in (*MISSING_NUMBERS, *_SPREADSHEET_ERRORS)),
    *("-", "–", ".", "?", "missing", "not collected", "not provided"),
}
_GROUP_SEPARATORS = " \u00a0\u202f\u2009'’"
_THOUSANDS_MARKS = {".": ",", ",": "."}  # by decimal mark
NOT_A_NUMBER = "is not a number. Correct it, or write NA for a missing value."
_AMBIGUOUS_MARK = "may hold a decimal mark or a thousands mark. Set `decimal: ','` or `decimal: '.'`."
_MIXED_MARKS = "has another decimal mark than the rest, or than `decimal`. Use one throughout."


NUMBER = re.compile(r"[-+−]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_MEASURE = re.compile(rf"(?P<prefix>[a-z]*)[ _]?(?P<number>{NUMBER.pattern})[ _]?(?P<unit>[a-zμ%°/]*)")
_BIN = re.compile(rf"({NUMBER.pattern})–({NUMBER.pattern})")
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d))?")

_SECONDS_PER_DAY = 86_400
_SECONDS_PER_UNIT = {
    spelling: seconds
    for spellings, seconds in {
        "s sec secs second seconds": 1,
        "min mins minute minutes": 60,
        "h hr hrs hour hours hpi hpf": 3600,
        "d day days dpi dpf": _SECONDS_PER_DAY,
        "wk wks week weeks": 7 * _SECONDS_PER_DAY,
        "mo month months": 30.4375 * _SECONDS_PER_DAY,
        "yr yrs year years": 365.25 * _SECONDS_PER_DAY,
    }.items()
    for spelling in spellings.split()
}
_ID_PREFIXES = ("s", "h")  # S1 and H1 are a subject and a well far more often than a time

_DATE_LIKE = re.compile(r"(\d+|[A-Za-z]{3,9})([-/., ].*)?")
_DAY_MONTH_FORMATS = ("%d %m", "%m %d", "%d %b", "%d %B", "%b %d", "%B %d")
_DATE_FORMATS = (
    *map("".join, product(_DAY_MONTH_FORMATS, (" %Y", " %y"), ("", " %H:%M", " %H:%M:%S"))),
    *map("".join, product(("%b", "%B"), ("", " %Y", " %y"))),
)
_YEAR_FIRST_FORMATS = ("%Y %m %d", "%Y %m %d %H:%M", "%Y %m %d %H:%M:%S", "%Y %m %dT%H:%M:%S", "%Y %m")

# By priority. "age" or "stage" may describe a subject, so an explicit time takes precedence.
_TIME_NAMES = (
    re.compile(r"time|hour|day|week|month|year|visit|(?<![a-z])(tp|t|h|hr|hpi|dpi|min|minute|date)s?(?![a-z])"),
    re.compile(r"(?<![a-z])(age|season|stage|phase)s?(?![a-z])"),
)


class NumberFormatError(ValueError):
    """The cells in `mask` cannot be parsed. `problem` is the predicate of an error message about one of them."""

    def __init__(self, mask: np.ndarray, problem: str) -> None:
        self.mask, self.problem = mask, problem


def is_missing_text(text: str, *, none_is_missing: bool = False) -> bool:
    """Return whether a cell is a missing-value token, or a bare rank such as "g__". "None" may be a treatment."""
    token = re.sub("^[a-z]__", "", text).casefold()
    return none_is_missing if token == "none" else token in _MISSING_TEXTS


def mask_missing_values(values: np.ndarray, missing_values: Sequence[float] | None) -> np.ndarray:
    """Return `values` with NaN in place of each of `missing_values`, compared at the precision of `values`."""
    if not missing_values:
        return values
    dtype = values.dtype if values.dtype.kind == "f" else float
    return np.where(np.isin(values, np.array(missing_values, dtype)), np.nan, values)


def parse_numbers(cells: pa.ChunkedArray, decimal: str | None, *, trust_points: bool) -> np.ndarray:
    """Parse text cells that share one `decimal` mark, which None infers. A missing-value token gives NaN.

    With `trust_points`, "1.234" is a fraction if nothing else determines the mark. Raises `NumberFormatError`.
    """
    if decimal == "." or (decimal is None and trust_points):
        with suppress(pa.ArrowInvalid):
            return _cast_to_float(cells)
        with suppress(pa.ArrowInvalid):
            return _cast_to_float(_trim_cells(cells))
    # Counts repeat, so the regular expressions run on the distinct cells only.
    encoded = cells.dictionary_encode().combine_chunks()
    codes, texts = encoded.indices.to_numpy(), _trim_cells(encoded.dictionary)
    invalid = {mark: find_invalid_numbers(texts, mark) for mark in decimal or _THOUSANDS_MARKS}
    mark = min(invalid, key=lambda mark: np.count_nonzero(invalid[mark][codes]))
    if invalid[mark].any():
        if (is_word := invalid[mark] & find_invalid_numbers(texts, _THOUSANDS_MARKS[mark])).any():
            raise NumberFormatError(is_word[codes], NOT_A_NUMBER)
        raise NumberFormatError(invalid[mark][codes], _MIXED_MARKS)
    if decimal is None and not invalid[_THOUSANDS_MARKS[mark]].any():
        is_ambiguous = _match_pattern(texts, "," if trust_points else "[.,]", null_result=False)
        if is_ambiguous.any():
            raise NumberFormatError(is_ambiguous[codes], _AMBIGUOUS_MARK)
    return _cast_to_float(normalize_numbers(texts, mark))[codes]


def find_invalid_numbers(texts: pa.Array, decimal: str) -> np.ndarray:
    """Return a mask of the texts that are not numbers with this decimal mark."""
    grouped = rf"[1-9]\d{{0,2}}([{_THOUSANDS_MARKS[decimal]}{_GROUP_SEPARATORS}]\d{{3}})+([{decimal}]\d*)?"
    ungrouped = rf"(\d+([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
    return ~_match_pattern(texts, f"^[-+−]?({grouped}|{ungrouped})$", null_result=True)


def normalize_numbers(texts: pa.Array, decimal: str) -> pa.Array:
    """Rewrite numbers with a decimal point, an ASCII minus sign and no thousands marks."""
    ungrouped = pc.replace_substring_regex(texts, f"[{_THOUSANDS_MARKS[decimal]}{_GROUP_SEPARATORS}]", "")
    return pc.replace_substring(pc.replace_substring(ungrouped, decimal, "."), "−", "-")


def _cast_to_float(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _trim_cells(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Strip whitespace, and replace missing-value tokens with null."""
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(trimmed, pa.array(MISSING_NUMBERS)), None, trimmed)


def _match_pattern(texts: pa.Array, pattern: str, *, null_result: bool) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).fill_null(null_result).to_numpy(zero_copy_only=False)


def find_time_mode(modes: Iterable[str]) -> str | None:
    """Return the mode whose name denotes time, or None."""
    words = {mode: re.sub(r"(?<=[a-z])(?=[A-Z])", " ", mode).casefold() for mode in modes}
    return next((mode for pattern in _TIME_NAMES for mode in words if pattern.search(words[mode])), None)


def is_time_mode(mode: str) -> bool:
    return find_time_mode([mode]) is not None


def parse_quantities(labels: Sequence[str]) -> np.ndarray | None:
    """Return each label's position on a numeric axis, or None unless every label has one.

    Durations are in the smallest unit that the labels use, dates in days from the first, and bins at their centers.
    """
    if (values := parse_measures(labels)) is not None:
        return values
    candidates = parse_dates(labels, _YEAR_FIRST_FORMATS) or parse_dates(labels)
    return np.array(candidates.pop()) if len(candidates) == 1 else None


def parse_measures(labels: Sequence[str], ordinal_prefixes: Sequence[str] = ()) -> np.ndarray | None:
    """Like `parse_quantities`, without dates. `ordinal_prefixes` may precede a number, as units may."""
    if all(map(NUMBER.fullmatch, labels)):
        return np.array([_parse_number(label) for label in labels])
    if bins := _match_all(_BIN, labels):
        return np.array([(_parse_number(match[1]) + _parse_number(match[2])) / 2 for match in bins])
    if clocks := _match_all(_CLOCK, labels):
        return np.array([int(match[1]) + int(match[2]) / 60 + int(match[3] or 0) / 3600 for match in clocks])
    if matches := _match_all(_MEASURE, labels):
        return _convert_units(matches, ordinal_prefixes)
    return None


def parse_positions(labels: list[str], training_labels: Sequence[str]) -> np.ndarray | None:
    """Apply `parse_quantities` in the unit of `training_labels`, and from their first date.

    Dates count from their own first one if any is outside the range of `training_labels`.
    """
    training = parse_quantities(training_labels) if training_labels else None
    if training is None or not np.ptp(training) or (joint := parse_quantities([*training_labels, *labels])) is None:
        return parse_quantities(labels)
    known, positions = np.split(joint, [len(training)])
    if parse_measures(training_labels) is None and np.ptp(joint) > np.ptp(known):
        return positions - positions.min()
    return positions / round(np.ptp(known) / np.ptp(training), 9)  # `labels` may have a smaller unit


def find_bins(labels: Sequence[str], bins: Sequence[str], binned_labels: Sequence[str] = ()) -> list[str | None]:
    """Return the bin of each number or duration, or None. A bin includes its lower edge, and the last both edges.

    The edges are in the unit of `binned_labels`.
    """
    edges = {match.string: (_parse_number(match[1]), _parse_number(match[2])) for match in _match_all(_BIN, bins)}
    last_edge = max((high for _, high in edges.values()), default=None)
    measures = [label for label in dict.fromkeys(labels) if parse_measures([label]) is not None]
    positions = parse_positions(measures, binned_labels) if measures else None
    by_label = {} if positions is None else dict(zip(measures, positions, strict=True))
    values = [by_label.get(label, np.nan) for label in labels]
    return [
        next((name for name, (low, high) in edges.items() if low <= value < high or value == high == last_edge), None)
        for value in values
    ]


def _parse_number(text: str) -> float:
    return float(text.replace(",", ".").replace("−", "-"))


def _match_all(pattern: re.Pattern[str], labels: Sequence[str]) -> list[Any]:
    """Return a match for every label, or an empty list if any label does not match."""
    matches = list(takewhile(bool, (pattern.fullmatch(label.casefold()) for label in labels)))
    return matches if len(matches) == len(labels) else []


def _convert_units(matches: list[re.Match[str]], ordinal_prefixes: Sequence[str]) -> np.ndarray | None:
    prefixes = {match["prefix"] for match in matches} - {""}
    if not prefixes <= {*_SECONDS_PER_UNIT, *ordinal_prefixes} - {*_ID_PREFIXES}:
        return None
    values = np.array([_parse_number(match["number"]) for match in matches])
    # In Day-1, Day-7 the hyphen is a separator. It is a minus sign if some label, such as Day0, has none.
    if all(match.string.startswith(match["prefix"] + "-") for match in matches if match["prefix"]) and prefixes:
        values = np.abs(values)
    units = [match["unit"] or match["prefix"] for match in matches]
    distinct_units = {unit for unit, value in zip(units, values, strict=True) if unit or value}  # zero needs no unit
    if distinct_units <= _SECONDS_PER_UNIT.keys():
        smallest = min(_SECONDS_PER_UNIT[unit] for unit in distinct_units)
        return values * [_SECONDS_PER_UNIT.get(unit, 0) / smallest for unit in units]
    # Any other unit must be common to all, so 5 mM and 5 nM are never confused. 1A and 2A are wells.
    if len(distinct_units) == 1 and (prefixes or not re.fullmatch("[a-z]", distinct_units.pop())):
        return values
    return None


def parse_dates(labels: Sequence[str], formats: Sequence[str] = _DATE_FORMATS) -> set[tuple[float, ...]]:
    """Return the days since the earliest label, for each format that parses every label."""
    candidates: set[tuple[float, ...]] = set()
    if not _DATE_LIKE.fullmatch(labels[0]):
        return candidates  # trying each format is slow
    for date_format in formats:
        with suppress(ValueError):
            dates = [datetime.strptime(re.sub(r"[-/., ]+", " ", label), date_format) for label in labels]
            first = min(dates)
            candidates.add(tuple((date - first) / timedelta(days=1) for date in dates))
    return candidates
