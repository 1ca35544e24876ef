"""The labels and covariates of libraries, from a pattern in their names or from a sample sheet."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from rankpick.exceptions import InputError
from rankpick.io.dataset import Measurements
from rankpick.io.labels import (
    LabelMatcher,
    choose_id_column,
    count_distinct_matches,
    find_name,
    make_r_name,
    match_names,
    normalize_case,
    normalize_label,
)
from rankpick.io.table import Table, encode_column
from rankpick.utils.text import format_quoted

_Keys = Mapping[int, Sequence[str]]  # for each key column of the sheet, the label of every library


def parse_name(pattern: str, name: str) -> dict[str, str]:
    """Return the named groups of `pattern` in a column name or path, or {} unless all are filled."""
    match = re.search(pattern, name) or re.search(pattern, name, re.IGNORECASE)
    labels = {part: text.strip() for part, text in match.groupdict("").items()} if match else {}
    return labels if all(labels.values()) else {}


def keep_consistent_values(frame: pd.DataFrame, groups: np.ndarray) -> pd.DataFrame:
    """Return a row for each group, with the value that its rows agree on, or else NaN."""
    grouped = frame.groupby(groups)
    return grouped.first().where(grouped.nunique() == 1, np.nan).astype(object)


class SampleSheet:
    """A table that describes libraries. Unused rows are not validated, since they are often blanks or controls."""

    def __init__(self, table: Table, design_names: Sequence[str]) -> None:
        self.table = table
        self.design_names = design_names
        self.design_columns = table.find_columns(design_names)
        self._matchers = [LabelMatcher(encode_column(column).tolist()) for column in table.columns]
        first_column = int(table.is_row_counter(0))
        self._id_columns = [
            column
            for column in range(first_column, len(table.names))
            if column == first_column or _is_mostly_unique(self._matchers[column].labels) or table.is_all_text(column)
        ]
        ids = {label for column in self._id_columns for label in self._matchers[column].labels}
        self.is_id = match_names([*ids, *map(normalize_label, ids), *map(make_r_name, filter(None, ids))])

    def count_ids(self, names: Iterable[str]) -> int:
        """Return the largest number of `names` that one column contains."""
        return max(map(count_distinct_matches, self._match_ids(names).values()))

    def find_id_column(self, names: Iterable[str], data_column_name: str = "") -> int:
        """Return the column that contains the most of `names`, which the data have under `data_column_name`."""
        preferred_names = [data_column_name, *self.design_names]
        return choose_id_column(self._match_ids(names), self.table.names, preferred_names, self.table.path)

    def find_data_column(self, table: Table, excluded: Iterable[int]) -> int | None:
        """Return the column of a data `table`, other than `excluded`, that has the most ids of the sheet, or None."""
        # Numbers match by chance, so a numeric column must be named as in the sheet, or be the only way to join.
        is_sheet_name = match_names(self.table.names)
        needs_id = len(table.find_columns(self.design_columns)) < len(self.design_columns)
        ids, counts = {}, {}
        for column in sorted(set(range(len(table.names))).difference(excluded)):
            is_text = table.is_all_text(column)
            if is_sheet_name(table.names[column]) or is_text or (column == 0 and needs_id):
                ids[column] = encode_column(table.columns[column])
                count = self.count_ids(ids[column].categories)
                counts[column] = count if is_text or needs_id or count > len(ids[column].categories) / 2 else 0
        if not (best_count := max(counts.values(), default=0)):
            return None
        matches = {
            column: self._matchers[self.find_id_column(labels.categories, table.names[column])].find(labels.categories)[
                labels.codes
            ]
            for column, labels in ids.items()
            if counts[column] == best_count
        }
        return choose_id_column(matches, table.names, (), table.path)

    def find_differing_columns(self, table: Table, columns: Iterable[int], id_column: int | None) -> list[int]:
        """Return the `columns` of a data `table` that have the name of a column of the sheet, but other numbers."""
        is_sheet_name = match_names(self.table.names)
        columns = [c for c in columns if is_sheet_name(table.names[c]) and not table.is_all_text(c)]
        if not columns:
            return []
        key_columns = {self.design_columns[name]: c for name, c in table.find_columns(self.design_columns).items()}
        if id_column is not None:
            ids = encode_column(table.columns[id_column]).categories
            key_columns[self.find_id_column(ids, table.names[id_column])] = id_column
        keys = {key: encode_column(table.columns[column]).tolist() for key, column in key_columns.items()}
        rows, first_rows = self._match_rows(keys, None) if keys else (np.zeros(len(table)), np.zeros(len(self.table)))

        def is_copy(column: int) -> bool:
            own = _read_cells(table, column, rows)
            listed = _read_cells(self.table, find_name(table.names[column], self.table.names)[0], first_rows)
            comparable = own[own.index.isin(listed.index)]
            return own.empty or (not comparable.empty and set(comparable.items()) <= set(listed.items()))

        return [column for column in columns if not is_copy(column)]

    def find_listed(self, names: Sequence[str]) -> set[int]:
        """Return the indices of the `names` that the sheet lists."""
        rows = self._matchers[self.find_id_column(names)].find(names, self.table.path)
        return set(np.flatnonzero(rows >= 0).tolist())

    def find_constant_labels(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Return, for each id in `names`, the design columns that have one value in all its rows."""
        ids = self._matchers[self.find_id_column(names)]
        design = self.table.read_design(self.design_columns)
        is_constant = design.groupby(np.array(ids.labels)).nunique() == 1
        rows = zip(names, ids.find(names), strict=True)
        return {name: list(design.columns[is_constant.loc[ids.labels[row]]]) for name, row in rows}

    def describe_unlisted(self, names: Iterable[str], all_names: Iterable[str]) -> str:
        """Return the start of an error message for those of `all_names` that the sheet lacks."""
        column = self.table.format_column(self.find_id_column(all_names))
        return f"column {column} of {self.table.path} lacks {format_quoted(names, 12)}. Add a row there"

    def join(self, measurements: Measurements, exclude: Sequence[str], *, note_unused: bool = True) -> Measurements:
        """Add the sheet's labels and covariates to each library. Rows that agree on the design are one library."""
        table, design = self.table, measurements.design
        required = {name: table.find_column(name) for name in self.design_names if name not in design}
        keys, is_by_name = self._choose_keys(measurements)
        rows, first_rows = self._match_rows(keys, table.path)
        key_labels = pd.Series(map(" / ".join, zip(*keys.values(), strict=True)), design.index)
        is_unlisted = (rows < 0) & ~key_labels.map(match_names(exclude)).to_numpy(dtype=bool)

        labels = {}
        for name in self.design_columns if is_by_name else required:
            name_rows, name_first_rows = rows, first_rows
            sample_column = self.design_columns.get(str(measurements.sample_mode), -1)
            if name == measurements.group and sample_column in keys:  # one row gives the group at every time
                name_rows, name_first_rows = self._match_rows({sample_column: keys[sample_column]}, table.path)
            if name in required and (is_absent := is_unlisted & (name_rows < 0)).any():
                unlisted = format_quoted(key_labels[is_absent].unique(), 12)
                raise InputError(f"{table.path} has no row for {unlisted}. Add one, or list them under `exclude`.")
            if name in required or not is_unlisted.any():
                labels[name] = self._read_labels(name, name_rows, name_first_rows, keys, design)

        columns = table.find_named_columns(self.design_columns.values())
        covariates, notes = table.to_frame(columns), list(table.notes)
        if len(np.unique(first_rows)) < len(table):
            consistent = keep_consistent_values(covariates, first_rows).reindex(first_rows).reset_index(drop=True)
            is_lost = (covariates.notna() & consistent.isna())[np.isin(first_rows, rows)].any()
            if is_lost.any():
                names = format_quoted(covariates.columns[is_lost])
                notes.append(f"Rows of the sample sheet for one library were merged. They differ in {names}.")
            covariates = consistent.drop(columns=consistent.columns[is_lost & consistent.isna().all()])
        covariates = covariates.reindex(rows).set_axis(design.index)
        is_in_sheet = match_names(covariates.columns)
        own_covariates = measurements.covariates[[name for name in measurements.covariates if not is_in_sheet(name)]]

        if is_unlisted.any():
            notes.append(f"The sample sheet has no row for {format_quoted(key_labels[is_unlisted].unique())}.")
        if is_by_name:
            notes += self._describe_matches(keys, rows, [*exclude] if note_unused else None)
        return replace(
            measurements.add_notes(*notes),
            design=design.assign(**labels),
            covariates=covariates.join(own_covariates),
            sheet_rows=pd.Series(rows, design.index),
            locate_sheet_row=table.make_locator(range(len(table))),
            label_origins=measurements.label_origins | dict.fromkeys(labels, "sheet"),
            category_orders=measurements.category_orders | table.category_orders,
            sources=measurements.sources | table.sources,
        )

    def _match_ids(self, names: Iterable[str]) -> dict[int, np.ndarray]:
        names = list(dict.fromkeys(names))
        return {column: self._matchers[column].find(names) for column in self._id_columns}

    def _choose_keys(self, measurements: Measurements) -> tuple[_Keys, bool]:
        """Return the join keys that match the most rows, and whether they are the libraries' names."""
        design, names = measurements.design, measurements.names
        shared = [name for name in self.design_columns if name in design and name != measurements.group]
        candidates: list[tuple[_Keys, bool]] = []
        if shared:
            candidates.append(({self.design_columns[name]: design[name].tolist() for name in shared}, False))
        if names is not None:
            candidates.insert(0, ({self.find_id_column(names, str(names.name or "")): names.tolist()}, True))
        counts = [len(set(self._match_rows(keys, None)[0].tolist()) - {-1}) for keys, _ in candidates]
        if not any(counts):
            examples = "".join(f", such as '{next(iter(keys.values()))[0]}'" for keys, _ in candidates[:1])
            raise InputError(
                f"{self.table.path}: no row describes a sample of {measurements.origin}{examples}. "
                "Give both tables a column with the same sample ids."
            )
        return candidates[int(np.argmax(counts))]

    def _match_rows(self, keys: _Keys, origin: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the first matching row for each library, or -1, and for each row of the sheet."""
        matchers = [self._matchers[column] for column in keys]
        sheet_keys = list(zip(*(matcher.find(matcher.labels).tolist() for matcher in matchers), strict=True))
        first_rows = {key: row for row, key in reversed(list(enumerate(sheet_keys))) if -1 not in key}
        codes = (matcher.find(labels, origin).tolist() for matcher, labels in zip(matchers, keys.values(), strict=True))
        rows = [first_rows.get(key, -1) for key in zip(*codes, strict=True)]
        return np.array(rows), np.array([first_rows.get(key, row) for row, key in enumerate(sheet_keys)])

    def _read_labels(
        self, name: str, rows: np.ndarray, first_rows: np.ndarray, keys: _Keys, design: pd.DataFrame
    ) -> np.ndarray:
        """Return each library's label in a design column, unless rows or the data contradict it."""
        table, column = self.table, self.design_columns[name]
        cells = np.array([*self._matchers[column].labels, ""], dtype=object)
        if (is_conflict := (cells[:-1] != cells[first_rows]) & np.isin(first_rows, rows)).any():
            if name in design:
                return design[name].to_numpy()
            row = int(is_conflict.argmax())
            key = " / ".join(self._matchers[key_column].labels[row] for key_column in keys)
            raise InputError(
                f"{table.path}: more than one row has the sample name '{key}', with another {name} "
                f"({table.locate_row(first_rows[row])} and {table.locate_row(row)}). Keep one {name} for each."
            )
        if name in design:
            data_rows = self._matchers[column].find(design[name])
            if (is_conflict := (data_rows >= 0) & (rows >= 0) & (cells[data_rows] != cells[rows])).any():
                index = int(is_conflict.argmax())
                raise InputError(
                    f"{table.locate_cell(rows[index], column)}: the sheet has '{cells[rows[index]]}' where the data "
                    f"have '{design[name].iloc[index]}'. Correct one of them."
                )
        return cells[rows]

    def _describe_matches(self, keys: _Keys, rows: np.ndarray, exclude: list[str] | None) -> list[str]:
        """Return notes on names that matched inexactly, and, unless `exclude` is None, on unused rows."""
        ((column, names),) = keys.items()
        ids, notes = self._matchers[column].labels, []
        pairs = {name: ids[row] for name, row in zip(names, rows.tolist(), strict=True) if row >= 0}
        if inexact := [(name, other) for name, other in pairs.items() if name != other]:
            notes.append(
                f"{len(inexact):,} of the names in the data are spelled differently in the sample sheet, and were "
                f"matched: '{inexact[0][0]}' to '{inexact[0][1]}', for example."
            )
        if exclude is not None:
            known = {normalize_case(name) for name in [*pairs.values(), *exclude, ""]}
            if unused := [name for name in dict.fromkeys(ids) if normalize_case(name) not in known and name[0] != "#"]:
                notes.append(f"The sample sheet lists {format_quoted(unused)}, which the data lack.")
        return notes


def _read_cells(table: Table, column: int, index: np.ndarray) -> pd.Series:
    """Return the non-missing cells of a column under `index`, as text in which a number has six significant digits."""
    cells = table.to_frame([column]).iloc[:, 0].set_axis(index).dropna()
    numbers = pd.to_numeric(cells, errors="coerce")
    return cells.where(numbers.isna().to_numpy(), numbers.map("{:.6g}".format).to_numpy())


def _is_mostly_unique(labels: list[str]) -> bool:
    filled = list(filter(None, labels))
    return len(set(filled)) == len(filled) > len(labels) / 2
