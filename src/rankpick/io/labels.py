"""Matching, sorting and splitting labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from rankpick.exceptions import InputError
from rankpick.io.numerals import MISSING_LABELS, is_missing_text, parse_dates, parse_measures
from rankpick.utils.text import format_quoted, suggest_name

NamePredicate = Callable[[str], bool]

_DIGITS = re.compile(r"(\d+)(?:\.(\d+))?")
_INTEGER_AS_FLOAT = re.compile(r"-?\d+[.,]0")
_DECIMAL = re.compile(r"(-?)(\d+)(?:[.,](\d+))?")
_VERSIONED_ENSEMBL_ID = re.compile(r"(ens[a-z]*\d+)\.\d+")
_ORDINAL_PREFIXES = ("t", "tp", "time", "timepoint", "v", "visit", "w", "m")  # as in T-1, T0, T1
_MATCH_SAMPLE_SIZE = 5000
_ID_NAME_PATTERNS = (  # best first
    r"#?(sample|library|feature|gene|entrez(gene)?)[\W_]?(id|name)?|id",
    r".*[\W_]id|entry|#query",
)
_ACCESSION = re.compile(r"(?=[A-Za-z][\w:.-]*+$).*\d{4}")
_SOURCE_SUFFIX = re.compile(r"(?<=\d{4})\([\w-]++\)")  # InterProScan writes GO:0006955(InterPro)


def normalize_case(text: str) -> str:
    """Remove differences of case and character width."""
    return (text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold()


def normalize_label(label: str) -> str:
    """Return a key that ignores case, the formatting of a number, and the version of an Ensembl id."""
    text = normalize_case(label)
    if number := _DECIMAL.fullmatch(text):
        sign, integer, fraction = number.groups("")
        return sign + (integer.lstrip("0") or "0") + (f".{fraction}" if fraction.strip("0") else "")
    return match[1] if (match := _VERSIONED_ENSEMBL_ID.fullmatch(text)) else text


def make_r_name(label: str) -> str:
    """Return the column name that R's `make.names` derives from a label."""
    return re.sub(r"[^\w.]", ".", label if re.match(r"[^\W\d_]|\.(?!\d)", label) else f"X{label}")


class LabelMatcher:
    """Finds labels by exact text, else by `normalize_label`, else by R's name, and never chooses between two.

    A repeated label is found at its first index, and a blank one is never found.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = list(labels)
        self._indices = {label: index for index, label in reversed(list(enumerate(self.labels))) if label}

    def find(self, queries: Sequence[str] | pd.Series, origin: str | None = None) -> np.ndarray:
        """Return the index of each query in `labels`, or -1 if it is missing, unknown or ambiguous.

        With `origin`, the start of an error message, matches must be one-to-one: an inexact query cannot take a
        label that another query matches, and an ambiguous query raises `InputError`.
        """
        codes, uniques = pd.factorize(pd.Series(queries, dtype=object))
        candidates = {query: self._find_candidates(query) for query in uniques.tolist()}
        if origin:
            candidates = _require_one_to_one(candidates, origin)
        indices = [self._indices[labels[0]] if len(labels) == 1 else -1 for labels in candidates.values()]
        return np.array([*indices, -1])[codes]

    def find_sampled(self, column: pd.Series) -> np.ndarray:
        """Apply `find` to a column, or to an evenly spaced sample of a long one."""
        return self.find(column.iloc[:: len(column) // _MATCH_SAMPLE_SIZE + 1])

    def count_matches(self, column: pd.Series) -> int:
        """Count the distinct labels that `find_sampled` finds."""
        return count_distinct_matches(self.find_sampled(column))

    def _find_candidates(self, query: str) -> list[str]:
        if query in self._indices:
            return [query]
        if candidates := self._by_normalized_label.get(normalize_label(query)) or self._by_r_name.get(query):
            return candidates
        return [r_name] if query and (r_name := make_r_name(query)) in self._indices else []

    @cached_property
    def _by_normalized_label(self) -> dict[str, list[str]]:
        return group_labels(self._indices, normalize_label)

    @cached_property
    def _by_r_name(self) -> dict[str, list[str]]:
        return group_labels(self._indices, make_r_name)


def _require_one_to_one(candidates: dict[str, list[str]], origin: str) -> dict[str, list[str]]:
    exact = {query for query, labels in candidates.items() if labels == [query]}
    queries_by_label: dict[str, str] = {}
    for query, labels in candidates.items():
        if len(labels) > 1:
            raise InputError(f"{origin}: '{query}' could be any of {format_quoted(sorted(labels))}. Spell it exactly.")
        if query not in exact and exact.intersection(labels):
            labels = candidates[query] = []
        if labels and (other := queries_by_label.setdefault(labels[0], query)) != query:
            raise InputError(f"{origin}: '{labels[0]}' could be either '{other}' or '{query}'. Spell it exactly.")
    return candidates


def count_distinct_matches(indices: np.ndarray) -> int:
    """Count the distinct indices, other than -1, in a result of `LabelMatcher.find`."""
    return int(np.count_nonzero(np.bincount(indices + 1)[1:]))


def is_id_name(name: str) -> bool:
    return any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern in _ID_NAME_PATTERNS)


def choose_id_column(
    matches: Mapping[int, np.ndarray], names: Sequence[str], preferred_names: Iterable[str], origin: str
) -> int:
    """Return the column with the most distinct `matches`, which are results of `LabelMatcher.find` by column index.

    A tie between columns that match different rows goes to one of `preferred_names`, or else to a name like an id.
    Otherwise it raises `InputError`.
    """
    counts = {column: count_distinct_matches(indices) for column, indices in matches.items()}
    best_count = max(counts.values())
    tied = [column for column, count in counts.items() if count == best_count]
    patterns = [*(rf"{re.escape(name)}([\W_]?id)?" for name in preferred_names if name), *_ID_NAME_PATTERNS]
    while not all(np.array_equal(matches[column], matches[tied[0]]) for column in tied):
        if not patterns:
            quoted = format_quoted(names[column] or f"column {column + 1}" for column in tied)
            raise InputError(
                f"{origin}: the columns {quoted} match equally many ids, but in different rows. "
                "Name the one that holds the ids 'id', and rename or remove the others."
            )
        pattern = patterns.pop(0)
        tied = [column for column in tied if re.fullmatch(pattern, names[column], re.IGNORECASE)] or tied
    return tied[0]


def group_labels(labels: Iterable[str], get_key: Callable[[str], Any]) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[get_key(label)].append(label)
    return dict(groups)


def find_spelling_variants(labels: Iterable[str]) -> list[str]:
    """Return the first group of labels, if any, that differ only in case or trailing punctuation."""
    spellings = group_labels(labels, lambda label: normalize_case(label).rstrip(".,;"))
    return next((variants for variants in spellings.values() if len(variants) > 1), [])


def match_names(names: Iterable[str | None]) -> NamePredicate:
    """Return a predicate that is true for any of `names`, ignoring case."""
    normalized_names = {normalize_case(name) for name in names if name}
    return lambda name: normalize_case(name) in normalized_names


def find_name(name: str, names: Sequence[str]) -> list[int]:
    """Return the indices of a column or mode name in `names`: the exact matches, or else those ignoring case."""
    exact_indices, normalized = [index for index, other in enumerate(names) if other == name], normalize_case(name)
    return exact_indices or [index for index, other in enumerate(names) if normalize_case(other) == normalized]


def require_name(name: str, names: Sequence[str], message_prefix: str) -> int:
    """Return the index of `name` in `names`, or raise an `InputError` that starts with `message_prefix`."""
    indices = find_name(name, names)
    if not indices:
        raise InputError(f"{message_prefix} '{name}'. {suggest_name(name, filter(None, names))}")
    if len(candidates := {names[index] for index in indices}) > 1:
        raise InputError(f"{message_prefix} '{name}'. It could be any of {format_quoted(sorted(candidates))}.")
    return indices[0]


def format_unmatched(data_labels: Iterable[str], other_labels: Iterable[str], other_name: str) -> str:
    """Return a sentence with examples of the unmatched labels on both sides."""
    first, second = (format_quoted(dict.fromkeys(labels), 3) for labels in (data_labels, other_labels))
    return f"The data have {first}; {other_name} has {second or 'no others'}."


def strip_float_suffixes(labels: list[str]) -> list[str]:
    """Remove ".0" if every label is an integer that was saved as a float."""
    if not all(_INTEGER_AS_FLOAT.fullmatch(label) or label in MISSING_LABELS for label in labels):
        return labels
    stripped = [label if label in MISSING_LABELS else label[:-2] for label in labels]
    return stripped if len(set(stripped)) == len(set(labels)) else labels


def make_sort_keys(labels: Sequence[str]) -> list[str]:
    """Return natural sort keys, which compare embedded numbers by value and ignore case."""
    # One pass over the joined labels is several times faster than one per label. Case-folded text has no "A".
    parts = _DIGITS.split("A".join(map(normalize_case, labels)))
    parts[1::3] = [integer.zfill(20) for integer in parts[1::3]]
    parts[2::3] = [(fraction or "").ljust(12, "0") for fraction in parts[2::3]]
    return "".join(parts).split("A") if labels else []


def sort_naturally(labels: list[str]) -> list[str]:
    return _sort_by_keys(labels, make_sort_keys(labels))


def sort_labels(labels: Iterable[str], name: str, origin: str, order: Sequence[str] | None = None) -> list[str]:
    """Sort the labels of the mode `name` as `order` lists them, or else by quantity, date or natural order."""
    labels = sorted(labels)
    if order is not None:
        indices = LabelMatcher(order).find(labels)
        if unlisted := [label for label, index in zip(labels, indices, strict=True) if index < 0]:
            raise InputError(f"{origin}: `order` for {name} lacks {format_quoted(unlisted)}. List every label.")
        return _sort_by_keys(labels, indices)
    if (values := parse_measures(labels, _ORDINAL_PREFIXES)) is not None:
        return _sort_by_keys(labels, values)
    # Dates that start with the year are sorted correctly by their natural sort keys.
    date_orders = {tuple(_sort_by_keys(labels, days)) for days in parse_dates(labels)}
    if len(date_orders) > 1:
        raise InputError(
            f"{origin}: the {name} dates {format_quoted(labels, 3)} can be read day first or month first. "
            f"Write them as 2024-01-31, or list them under `order: {{{name}: […]}}`."
        )
    return list(date_orders.pop()) if date_orders else sort_naturally(labels)


def has_derivable_order(labels: Sequence[str]) -> bool:
    """Return whether the labels are quantities or dates, or differ only in their numbers."""
    templates = {_DIGITS.sub("0", normalize_case(label)) for label in labels}
    return len(templates) == 1 or parse_measures(labels, _ORDINAL_PREFIXES) is not None or bool(parse_dates(labels))


def _sort_by_keys(labels: list[str], keys: Any) -> list[str]:
    return [labels[index] for index in sorted(range(len(labels)), key=keys.__getitem__)]


def split_identifiers(label: str) -> list[str]:
    """Split a group of ids, such as the protein group "P1;P2". A taxonomic lineage is one id."""
    return [label] if "__" in label else [part for part in map(str.strip, label.split(";")) if part]


def split_terms(cell: str) -> list[str]:
    """Split terms in linear time, at semicolons and backticks. Commas, bars and spaces split only accessions."""
    terms: list[str] = []
    for part in map(str.strip, re.split("[;`]", " ".join(cell.split()))):
        fields = part.split("^")  # Trinotate writes accession^namespace^name
        tokens = re.findall(r"[^,| ]+", _SOURCE_SUFFIX.sub("", part))
        tokens = [token for token in tokens if not is_missing_text(token)]
        if len(fields) > 1 and _ACCESSION.match(fields[0]):
            terms.append(f"{fields[:3][-1]} [{fields[0]}]")
        else:
            terms += tokens if all(map(_ACCESSION.match, tokens)) else [part]
    return [term for term in terms if not is_missing_text(term, none_is_missing=True)]
