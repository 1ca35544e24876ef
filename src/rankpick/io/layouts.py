"""The layouts of a table: tidy, features × samples, samples × features, one sample, or predictors and responses."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from rankpick.config.data import DataSpec, RegressionSpec, find_duplicates
from rankpick.exceptions import InputError
from rankpick.io import checks
from rankpick.io.dataset import Measurements, ReadOptions, Regression
from rankpick.io.formats import TOTAL_LABEL, read_table
from rankpick.io.labels import find_name, is_id_name, match_names
from rankpick.io.libraries import encode_libraries
from rankpick.io.numerals import NUMBER
from rankpick.io.sample_sheet import SampleSheet, parse_name
from rankpick.io.table import Table, encode_column, find_ignored, require_ignored
from rankpick.utils.labels import find_connected_components, make_numbered_labels
from rankpick.utils.resources import require_tensor_memory
from rankpick.utils.text import format_quoted

_MAXQUANT_FLAGS = ("Reverse", "Potential contaminant", "Contaminant", "Only identified by site")
_FEATURE_NAME_KINDS = re.compile(
    r"(?P<lineage>.*(?:\b[a-z]__|;__).*)|(?P<sequence>[ACGTN]{30,})|(?P<hash>[0-9a-f]{32})"
)
_DIGITS = re.compile(r"\d[\d.]*")
_ANNOTATION_NAME = re.compile(r"symbol|gene.?name|descr|product|taxonomy|lineage", re.IGNORECASE)
_UNASSIGNED = re.compile(r"unassigned|unclassified|unknown|others?\b", re.IGNORECASE)


@dataclass
class TableReader:
    """Reads the tables of one `DataSpec`. Labels that only the sample sheet has are left for `SampleSheet.join`."""

    spec: DataSpec
    modes: Sequence[str]
    sample_mode: str
    sheet: SampleSheet | None
    options: ReadOptions
    sheet_labels: dict[str, list[str]]  # by file id, the design columns in which the sheet gives the file one label
    column_names: dict[str, None] = field(default_factory=dict)  # of all files, for validating `ignore`
    _feature_cache: tuple[pa.ChunkedArray, list[str]] | None = None

    def read(self, source: Any, path_tail: str, file_id: str | None) -> Measurements:
        """Read one table. `path_tail` is its path from the first wildcard on, and `file_id` its name in the sheet."""
        spec, sheet, path_labels = self.spec, self.sheet, {}
        if spec.columns and spec.has_many_files and isinstance(source, str):
            path_labels = parse_name(spec.columns, path_tail) or parse_name(spec.columns, Path(source).as_posix())
            if not path_labels and spec.kind != "matrix":
                raise InputError(f"{source}: `columns` does not match this path. Correct the pattern or the wildcard.")
        file_labels = {*path_labels, *self.sheet_labels.get(file_id or "", ())}
        other_modes = [mode for mode in self.modes[1:] if mode not in file_labels]
        is_identified = bool(path_labels or file_id)
        sheet_names = sheet.table.names if sheet and spec.kind != "matrix" else []
        is_key = match_names([*self.modes, *spec.design_names, *spec.ignore, *sheet_names])
        is_value, is_covariate = match_names([spec.value]), match_names(self._list_covariates())

        def is_library(name: str) -> bool:
            if spec.columns:  # a permissive pattern also matches 1.5, and a row of values is not the header
                return not NUMBER.fullmatch(name) and bool(parse_name(spec.columns, name))
            return bool(sheet and sheet.is_id(name))

        def is_expected(name: str) -> bool:
            if is_identified and NUMBER.fullmatch(name):
                return False
            return is_key(name) or is_value(name) or (spec.kind == "matrix" and is_library(name))

        def is_numeric(name: str) -> bool:
            if spec.kind == "matrix":
                return not is_key(name) and (is_library(name) or (is_identified and name == "2"))
            return is_value(name) if spec.value else not is_key(name) and not is_covariate(name)

        header_optional = is_identified and not other_modes and spec.kind != "samples"
        table = read_table(
            source, is_expected, is_numeric, spec.sheet, spec.decimal, header_optional, keep_index=spec.kind == "matrix"
        )
        self.column_names |= dict.fromkeys(table.names)
        has_libraries = spec.kind == "matrix" and any(map(is_library, table.names))
        if spec.kind != "matrix":
            external_names = {*path_labels, *(sheet.design_columns if sheet else ())}
            columns = {name: table.find_column(name) for name in spec.design_names if name not in external_names}
            columns |= table.find_columns(spec.design_names)
            measurements = (self._read_tidy if spec.value else self._read_samples)(table, columns)
        elif not (spec.columns or sheet) or (is_identified and (table.names[0] == "1" or not has_libraries)):
            measurements = self._read_matrix(table, other_modes)
        elif spec.has_many_files and not has_libraries:
            problem = "matches `columns`" if spec.columns else "is in the sample sheet"
            raise InputError(f"{table.path}: neither this path nor a column name {problem}. Check the wildcard.")
        else:
            measurements, path_labels, file_id = self._read_matrix(table, None), {}, None
        design, names = measurements.design, measurements.names
        path_labels = {name: label for name, label in path_labels.items() if name not in design}
        if file_id and (names is None or not (sheet and sheet.count_ids(names))):
            names = pd.Series(file_id, design.index)
        return replace(
            measurements,
            design=pd.DataFrame({**dict(design.items()), **path_labels}, design.index),
            names=names,
            label_origins=dict.fromkeys(path_labels, "path"),
            category_orders=table.category_orders,
            notes=(*table.notes, *measurements.notes),
            sources=table.sources,
        )

    def _list_covariates(self) -> list[str | None]:
        """Return the names of the numeric columns that are not features."""
        listed = self.options.covariates or []
        listed = [listed] if isinstance(listed, str) else listed
        return [*listed, *self.options.preprocess.remove, self.spec.independent_unit]

    def _read_values(self, table: Table, columns: Sequence[int]) -> np.ndarray:
        return table.read_numbers(columns, self.options.preprocess.logarithm, self.spec.missing_values)

    def _read_features(self, table: Table, column: int) -> list[str]:
        """Return a column of feature labels. Per-sample files usually share one, which is then parsed once."""
        if self._feature_cache and self._feature_cache[0].equals(table.columns[column]):
            return self._feature_cache[1]
        labels = table.read_labels(column)
        features = labels.tolist()
        if len(labels.categories) < len(features) and not self.spec.aggregate:
            duplicates = find_duplicates(features)
            first, second = map(table.locate_row, np.flatnonzero(labels == duplicates[0])[:2])
            raise InputError(
                f"{table.path}: more than one row has the {self.modes[0]} {format_quoted(duplicates)} (the first at "
                f"{first} and {second}). {checks.AGGREGATE_REMEDY}"
            )
        self._feature_cache = table.columns[column], features
        return features

    def _read_tidy(self, table: Table, design_columns: dict[str, int]) -> Measurements:
        spec, feature_mode = self.spec, self.modes[0]
        value_column = table.find_column(str(spec.value))
        used = [*design_columns.values(), value_column]
        is_mapped = spec.aggregate and self.options.annotation is not None  # then the ids have another name
        if find_name(feature_mode, table.names) or (design_columns and not is_mapped) or len(used) == len(table.names):
            feature_column = table.find_column(feature_mode)
        else:
            feature_column = next(c for c in range(len(table.names)) if c not in used and not table.is_row_counter(c))
        id_column = self.sheet.find_data_column(table, [*used, feature_column]) if self.sheet else None
        numbers = self._read_values(table, [value_column])[0]
        if not design_columns and id_column is None:  # the file is one library
            if self.sheet and not spec.has_many_files:
                path = self.sheet.table.path
                raise InputError(f"{table.path}: no column has the sample ids of {path}. Spell them alike in both.")
            features, path, empty = self._read_features(table, feature_column), table.path, pd.DataFrame(index=[0])
            return Measurements(path, self.modes, features, numbers[:, None], empty, empty, lambda index: path)

        features = table.read_labels(feature_column)
        key_columns = design_columns | ({} if id_column is None else {table.names[id_column] or "id": id_column})
        keys = table.read_design(key_columns)
        cells = pd.concat([pd.Series(features, name=feature_mode), keys], axis=1)
        libraries = encode_libraries(keys)
        if spec.bin and not spec.aggregate:  # a feature's second row on one day belongs to that day's second visit
            visits = pd.Series(libraries).groupby([features.codes, libraries], sort=False).cumcount()
            libraries = encode_libraries(keys.assign(_visit=visits))
        elif not spec.bin and set(self.modes) <= set(cells):
            lengths = [len(cells[mode].cat.categories) for mode in self.modes]
            if self.options.strict and max(lengths) == len(cells):
                checks.reject_unique_ids(cells[list(self.modes)], table.path)
            require_tensor_memory(lengths, self.modes, table.path)

        shape = (len(features.categories), int(libraries.max()) + 1)
        require_tensor_memory(shape, [feature_mode, "samples"], table.path)
        first_rows = np.empty(shape[1], dtype=int)
        first_rows[libraries[::-1]] = np.arange(len(table))[::-1]
        keys = keys.iloc[first_rows].reset_index(drop=True)
        others = table.find_named_columns([*used, feature_column])
        constant = [column for column in others if table.is_constant_within(column, first_rows[libraries])]
        measurements = Measurements(
            table.path,
            self.modes,
            features.categories.tolist(),
            np.full(shape, 0.0 if spec.absent == "zero" else np.nan),
            keys[list(design_columns)],
            table.to_frame(constant, first_rows),
            table.make_locator(first_rows),
            names=None if id_column is None else keys.iloc[:, -1].astype(str),
        )
        positions = features.codes.astype(np.int64) * shape[1] + libraries
        if spec.aggregate:
            grouped = pd.Series(numbers).groupby(positions)
            pooled = grouped.mean() if spec.aggregate == "mean" else grouped.sum(min_count=1)
            positions, numbers = pooled.index.to_numpy(), pooled.to_numpy()
            measurements = replace(measurements, cell_counts=grouped.size().groupby(positions % shape[1]).max())
        elif pairs := checks.find_repeated_positions(positions):
            checks.require_labels(measurements)  # two missing labels look like a repeated cell
            locations = [f"{table.path}, {' and '.join(map(table.locate_row, pair))}" for pair in pairs]
            repeated_cells = cells.iloc[[first for first, _ in pairs]]
            raise checks.make_repeat_error(repeated_cells, locations, measurements.design, self.sample_mode)
        measurements.values.ravel()[positions] = numbers
        file_name, notes = Path(table.path).name, []
        if (absent_count := measurements.values.size - len(positions)) and not spec.absent:
            notes.append(
                f"{file_name} has no row for {absent_count:,} cells of measured samples. They are missing, not zero. "
                "Hint: `absent: zero` reads them as zeros."
            )
        if varying := [table.names[column] for column in others if column not in constant]:
            notes.append(f"Not read from {file_name}, since they vary within a library: {format_quoted(varying)}.")
        return measurements.add_notes(*notes)

    def _read_samples(self, table: Table, design_columns: dict[str, int]) -> Measurements:
        covariate_names = self._list_covariates()
        is_covariate = match_names([*covariate_names, *(self.sheet.table.names if self.sheet else ())])
        id_column = self.sheet.find_data_column(table, design_columns.values()) if self.sheet else None
        if id_column is None and not table.names[0] and table.is_all_text(0):
            id_column = 0
        declared = {*find_ignored(self.spec.ignore, table.names), id_column}
        others = table.find_named_columns(design_columns.values())
        listed = {column for column in others if column in declared or is_covariate(table.names[column])}
        undeclared = [column for column in sorted(listed - declared) if table.names[column] not in covariate_names]
        differing = self.sheet.find_differing_columns(table, undeclared, id_column) if self.sheet else []
        listed -= set(differing)
        texts = [column for column in others if column not in listed and table.is_all_text(column)]
        columns, notes = table.find_value_columns([*design_columns.values(), *listed, *texts]), []
        if len(columns) > 1 and TOTAL_LABEL.fullmatch(table.names[columns[-1]]):
            name = table.names[columns.pop()]
            notes.append(f"The last column of {Path(table.path).name}, '{name}', was left out as a total.")
        atypical = [columns[index] for index in _find_atypical_names([table.names[column] for column in columns])]
        columns = [column for column in columns if column not in atypical]
        for reason, group in (("they hold no numbers", texts), ("their names are unlike the features'", atypical)):
            if group:
                notes.append(f"Read as covariates, since {reason}: {format_quoted(table.names[c] for c in group)}.")
        if names := format_quoted(table.names[column] for column in differing if column in columns):
            notes.append(
                f"Read as features, since the sample sheet has other values under the same name: {names}. "
                "Hint: `ignore` leaves a column out."
            )
        return Measurements(
            table.path,
            self.modes,
            [table.names[column] for column in columns],
            self._read_values(table, columns),
            table.read_design(design_columns),
            table.to_frame(sorted([*listed, *texts, *atypical])),
            table.make_locator(range(len(table))),
            names=None if id_column is None else table.read_ids(id_column),
            notes=tuple(notes),
        )

    def _read_matrix(self, table: Table, column_modes: list[str] | None) -> Measurements:
        """Read a row per feature. The column names are libraries, or, with `column_modes`, labels of that mode."""
        spec, mode, path = self.spec, self.modes[0], table.path
        labels = [parse_name(spec.columns, name) for name in table.names] if spec.columns else None
        libraries = set(range(1, len(table.names)))
        if column_modes is None and labels:
            libraries = {column for column, parts in enumerate(labels) if parts}
        elif column_modes is None and self.sheet:
            libraries = self.sheet.find_listed(table.names)
        flags = list(table.find_columns(_MAXQUANT_FLAGS).values())
        ignored, all_columns = find_ignored(spec.ignore, table.names), set(range(len(table.names)))
        id_column = _find_feature_column(table, mode, sorted(all_columns - ignored or all_columns), libraries)
        if ignored == all_columns:  # `ignore: '*'` stands for all other columns
            ignored -= libraries
        columns = table.find_value_columns([id_column, *ignored, *flags])
        texts = [column for column in columns if column not in libraries and table.is_mostly_text(column)]
        # Beside a column of text, numbers that were taken for the ids may be a misnamed library.
        is_id = find_name(mode, table.names) or not table.names[id_column] or is_id_name(table.names[id_column])
        if texts and texts != columns and (is_id or table.is_mostly_text(id_column)):
            columns = [column for column in columns if column not in texts]
        names = [table.names[column] for column in columns]
        if unknown := [table.names[column] for column in columns if column not in libraries]:
            problem = f"`columns` does not match {format_quoted(unknown, 12)}. Correct the name or the pattern"
            if self.sheet and not spec.columns:
                problem = self.sheet.describe_unlisted(unknown, table.names)
            raise InputError(
                f"{path}: {problem}, or list columns that are not samples under `ignore`, which takes wildcards such "
                f"as '*_frac'. The {mode} labels are read from column {table.format_column(id_column)}; to use "
                "another, name it first under `modes`."
            )
        if column_modes is None:
            design = pd.DataFrame([labels[column] for column in columns] if labels else None, range(len(names)))
        elif len(column_modes) > 1 or (not column_modes and len(columns) > 1):
            raise InputError(
                f"{path}: the columns are {format_quoted(names, 5)}. Name the one to read as `value`, or let them be "
                "the labels of the one mode that `columns` or `samples` does not give."
            )
        else:
            design = pd.DataFrame(dict.fromkeys(column_modes, names), range(len(names)))
        measurements = Measurements(
            path,
            self.modes,
            self._read_features(table, id_column),
            self._read_values(table, columns).T,
            design,
            pd.DataFrame(index=design.index),
            lambda index: f"{path}, column '{names[index]}'",
            names=pd.Series(names) if column_modes is None else None,
        )
        if texts:
            note = f"Read as annotation, since they hold text: {format_quoted(table.names[c] for c in texts)}."
            annotation = table.to_frame(texts).set_axis(measurements.features)
            measurements = replace(measurements, annotation=annotation).add_notes(note)
        if (texts or id_column) and not find_name(mode, table.names) and _classify_row_names(table) == "ids":
            measurements = measurements.add_notes(
                f"The unnamed first column of {Path(path).name} may hold ids or row numbers. The {mode} labels were "
                f"read from column {table.format_column(id_column)}. Hint: to use another, name it '{mode}'."
            )
        is_flagged = np.any([encode_column(table.columns[column]) == "+" for column in flags], axis=0)
        if not is_flagged.any():
            return measurements
        flag_names = format_quoted(table.names[column] for column in flags)
        note = f"Left out of {Path(path).name}: {is_flagged.sum():,} rows with a + under {flag_names}."
        return measurements.select_features(~is_flagged).add_notes(note)


def _classify_row_names(table: Table) -> Literal["ids", "row numbers"] | None:
    """Classify an unnamed first column of integers. Row numbers, even filtered or shuffled, include 0 or are dense."""
    if table.names[0] or not all(map(str.isdecimal, labels := encode_column(table.columns[0]).categories)):
        return None
    return "row numbers" if "0" in labels or max(map(int, labels)) <= 2 * len(table) else "ids"


def _find_feature_column(table: Table, mode: str, columns: list[int], libraries: set[int]) -> int:
    """Return the column named after the mode, or else the first of `columns` that is no library or row number."""
    if find_name(mode, table.names):
        return table.find_column(mode)
    if columns[:1] == [0] and (kind := _classify_row_names(table)):
        others = [column for column in columns[1:] if column == 1 or column not in libraries]
        others = [c for c in others if table.is_mostly_text(c) or (c not in libraries and is_id_name(table.names[c]))]
        # Heavily filtered row numbers look like ids, so a column that is no annotation takes precedence.
        distinct = [c for c in others if len(encode_column(table.columns[c]).categories) > len(table) / 2]
        if others and (kind == "row numbers" or not all(_ANNOTATION_NAME.search(table.names[c]) for c in distinct)):
            return others[0]
    if columns and (columns[0] not in libraries or table.is_mostly_text(columns[0])):
        return columns[0]
    for column in columns:
        # After the first column, an unmatched column of numbers is a misnamed library.
        if column not in libraries and table.is_mostly_text(column):
            return column
    raise InputError(f"{table.path}: no column holds the {mode} labels. Add one, and name it '{mode}'.")


def _find_atypical_names(names: list[str]) -> list[int]:
    """Return the indices of names before or after one block of similar feature names, such as lineages or OTU1…"""
    matches = [_FEATURE_NAME_KINDS.fullmatch(name) for name in names]
    kinds = [match.lastgroup if match else _DIGITS.sub("0", name) for match, name in zip(matches, names, strict=True)]
    kind, count = Counter(kinds).most_common(1)[0]
    start, stop = kinds.index(kind), len(kinds) - kinds[::-1].index(kind)
    outside = [index for index in (*range(start), *range(stop, len(names))) if not _UNASSIGNED.match(names[index])]
    if matches[start]:
        return outside if count >= 3 else []
    # A shared prefix is weaker evidence: it must cover nearly all columns, and the others must not be numbered ids.
    is_block = count >= max(10, 0.8 * len(names), 0.95 * (stop - start))
    return [index for index in outside if is_block and not re.search(r"\d\d", names[index])]


def read_regression(spec: RegressionSpec) -> Regression:
    """Read a table with a row per sample. Every column that `spec` does not name is a predictor."""
    assert spec.response
    label_names = [spec.id, spec.group, *spec.ignore]
    is_expected, is_label = match_names([*spec.response, *label_names]), match_names(label_names)
    table = read_table(spec.path, is_expected, lambda name: not is_label(name), spec.sheet, spec.decimal)
    require_ignored(spec.ignore, table.names, table.path)
    responses = [table.find_column(name) for name in spec.response]
    label_columns = {name: table.find_column(name) for name in (spec.id, spec.group) if name}
    predictors = table.find_value_columns(
        [*responses, *label_columns.values(), *find_ignored(spec.ignore, table.names)]
    )
    columns = [*responses, *predictors]
    values = table.read_numbers(columns)
    if (is_missing := np.isnan(values)).any():
        table.reject_cells(columns, is_missing, "is missing, and PLS needs every value. Fill it in, or remove the row.")
    for column, response in zip(responses, values, strict=False):
        if np.ptp(response) == 0:
            raise InputError(
                f"{table.path}, column '{table.names[column]}': the response is {response[0]:g} in every "
                "row, so there is nothing to predict. Check `response`."
            )
    notes = table.notes
    if values[len(responses), 0] in (0, 1) and (np.diff(values[len(responses)]) == 1).all():
        name = table.format_column(predictors[0])
        notes += (f"The predictor {name} counts the rows. If it is an id, name it under `id`.",)
    if spec.id:
        ids = tuple(table.read_labels(label_columns[spec.id]))
    else:
        ids = make_numbered_labels("", len(table)) if table.names[0] else tuple(table.read_labels(0))
    groups = tuple(table.read_labels(label_columns[spec.group])) if spec.group else None
    if groups and (component_count := find_connected_components(ids, groups).max() + 1) < len(set(groups)):
        if component_count == 1:
            raise InputError(
                f"{table.path}: the same ids occur in different groups, which links all rows, and rows that share "
                "either must share a fold. If those rows are one sample, remove `group` and list its column under "
                "`ignore`. If they are different samples, give them different ids."
            )
        notes += ("Groups that share a sample id were kept in the same fold.",)
    if not groups and len(set(ids)) < len(ids):
        groups = ids
    return Regression(
        np.array(values[len(responses) :].T, order="C"),
        np.array(values[: len(responses)].T, order="C"),
        tuple(table.names[column] for column in predictors),
        tuple(table.names[column] for column in responses),
        ids,
        groups,
        notes,
        sources=table.sources,
        units=tuple(spec.unit * len(responses) if len(spec.unit) == 1 else spec.unit),
    )
