"""Checks for faults in values and labels that would otherwise give a plausible but wrong tensor."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
import pandas as pd

from rankpick.exceptions import InputError
from rankpick.io.dataset import Dataset, Measurements
from rankpick.io.labels import find_spelling_variants, group_labels, has_derivable_order, make_sort_keys, normalize_case
from rankpick.io.numerals import MISSING_LABELS, MISSING_NUMBERS, is_time_mode, parse_quantities
from rankpick.utils.text import format_number, format_quoted

AGGREGATE_REMEDY = "Combine them with `aggregate: sum` or `aggregate: mean` under `data`, or rename them."
MAX_CHECKED_CELLS = 1 << 22
_NEARLY_EMPTY_FRACTION = 0.1  # of the cells that the median label has
_MIN_VALUE_COUNT = 200  # fewer positive values say too little about their distribution


def check_logged_values(values: np.ndarray, transform: str | None, origin: str) -> list[str]:
    """Reject a count `transform` of values that are fractional, small and in a narrow range. log1p gives a note."""
    positive = values[values > 0]
    if not transform or positive.size < _MIN_VALUE_COUNT or not 2 < positive.max() < 32 or _has_constant_totals(values):
        return []
    if np.mean(positive % 1 > 0) < 0.3 or np.quantile(positive, 0.99) > 30 * np.median(positive):
        return []
    problem = f"values look like logarithms (fractional, and at most {positive.max():.3g})"
    if transform == "log1p":  # it also suits concentrations, which may have such a range
        return [f"The {problem}, and were transformed again. Hint: if they are, use `transform: none`."]
    raise InputError(
        f"{origin}: the {problem}, and `transform: {transform}` needs counts. Give the raw counts, or use "
        "`transform: none`."
    )


def reject_placeholder_zeros(values: np.ndarray, origin: str) -> None:
    """Reject zeros far below all other `values`, which is how proteomics software marks what it did not measure."""
    positive = values[values > 0]
    is_zero_in_measured_feature = (values == 0).any(axis=1) & (values > 0).any(axis=1)
    if positive.size < _MIN_VALUE_COUNT or not is_zero_in_measured_feature.any() or (values < 0).any():
        return
    minimum, maximum = positive.min(), positive.max()
    is_log_scale_gap = maximum < 50 and minimum > max(5, (maximum - minimum) / 2) and (positive % 1 > 0).any()
    if (minimum >= 100 or is_log_scale_gap) and not _has_constant_totals(values):
        raise InputError(
            f"{origin}: there are zeros, and the next smallest value is {minimum:,.6g}, so zero probably means "
            "'not measured'. Under `data`, set `missing_values: [0]`, or `missing_values: []` if the zeros are real."
        )


def _has_constant_totals(values: np.ndarray) -> bool:
    """Return whether the libraries are scaled to one total, as proportions or counts per million are."""
    totals = np.nansum(values, axis=0)
    totals = totals[totals > 0]
    return bool(len(totals) > 1 and (np.ptp(totals) < 1e-3 * totals.max() or np.abs(totals - 100).max() < 2))


def require_labels(measurements: Measurements) -> None:
    """Reject a label that is blank or a missing-value token, unless `order` lists it."""
    declared = {label for labels in measurements.order.values() for label in labels}
    for name in measurements.design:
        labels = measurements.design[name].unique().tolist()
        others = [label for label in labels if label not in MISSING_NUMBERS and label not in MISSING_LABELS]
        for token in (label for label in labels if label in MISSING_LABELS and label not in declared):
            # NA is also a region and an antigen, but not among times or among S1, S2, S3.
            if token[:1] in ("", "#") or is_time_mode(name) or (len(others) > 1 and has_derivable_order(others)):
                location = measurements.locate_label(name, (measurements.design[name] == token).idxmax())
                problem = f"'{token}' stands for a missing label" if token else "the label is blank"
                remedy = "Fill it in, or leave that library out: remove it, or list it under `exclude`."
                if token[:1].isalpha() and name != measurements.group:
                    remedy += " If it is a real label, list it with the others under `order`."
                raise InputError(f"{location}, column '{name}': {problem}. {remedy}")


def reject_unique_ids(modes: pd.DataFrame, origin: str) -> None:
    """Reject a mode in which no label recurs: it is an id, which only inflates the tensor."""
    counts = {name: labels.nunique() for name, labels in modes.items()}
    if sum(count > 1 for count in counts.values()) < 2:
        return
    for name, count in counts.items():
        if count == len(modes):
            raise InputError(
                f"{origin}: each of the {count:,} labels of '{name}' occurs once ({format_quoted(modes[name], 3)}), "
                "so it is a unique id and not a mode. Under `modes`, name what is measured repeatedly, such as "
                "the subject. If these are the times of irregular visits, pool them with `bin`."
            )


def find_repeated_positions(positions: np.ndarray) -> list[tuple[int, int]]:
    """Return the first few pairs of indices that have the same position."""
    is_used = np.zeros(positions.max() + 1, dtype=bool)  # much faster than hashing millions of rows
    is_used[positions] = True
    if np.count_nonzero(is_used) == len(positions):
        return []
    duplicates = np.flatnonzero(pd.Index(positions).duplicated())[:3]
    return [(int(np.argmax(positions == positions[second])), int(second)) for second in duplicates]


def make_repeat_error(cells: pd.DataFrame, locations: list[str], design: pd.DataFrame, sample_mode: str) -> InputError:
    """Return the error for repeated cells, from the labels and `locations` of a few of them."""
    lines = ["The same cell is given twice:"]
    for (_, labels), location in zip(cells.iterrows(), locations, strict=True):
        lines.append("  " + ", ".join(f"{name} '{label}'" for name, label in labels.items()) + f": {location}")
    lines.append(
        "If they are replicates, say which is which with `replicate`. If they are runs of one library, single cells "
        "or repeated features, combine them with `aggregate: sum` or `aggregate: mean`. Otherwise remove the repeats."
    )
    return InputError("\n".join([*lines, *describe_irregular_visits(design, sample_mode)]))


def require_one_group_per_sample(measurements: Measurements, mode: str) -> None:
    if not measurements.group:
        return
    samples, groups = measurements.design[mode].astype(str), measurements.design[measurements.group].astype(str)
    if (is_conflict := groups != groups.groupby(samples).transform("first")).any():
        second = is_conflict.idxmax()
        first = (samples == samples[second]).idxmax()
        raise InputError(
            f"{measurements.locate(second)}: {mode} '{samples[second]}' is in group '{groups[second]}' here, and in "
            f"'{groups[first]}' at {measurements.locate(first)}. Give each {mode} one group, and a name of its own."
        )


def describe_irregular_visits(design: pd.DataFrame, sample_mode: str) -> list[str]:
    """Return a note for each numeric mode that has far more labels than any one sample was measured at."""
    notes = []
    for mode, column in design.items():
        if (count := column.nunique()) < 8 or mode == sample_mode or sample_mode not in design:
            continue
        visits = column.groupby(design[sample_mode], observed=True).nunique()
        if count > 2 * visits.max() and (positions := parse_quantities(column.unique().tolist())) is not None:
            width = float(f"{np.ptp(positions) / max(visits.median() - 1, 2):.1g}")
            notes.append(
                f"The visits are irregular: {mode} has {count:,} values, and the median {sample_mode} was measured "
                f"at {visits.median():g} of them. Hint: pool nearby visits with "
                f"`bin: {{{mode}: {format_number(width)}}}` under `data`, or give the bins' edges as a list."
            )
    return notes


def _find_equivalent_labels(labels: Sequence[str], *, by_number: bool = True) -> list[list[str]]:
    keys = dict(zip(labels, make_sort_keys(labels) if by_number else map(normalize_case, labels), strict=True))
    return [variants for variants in group_labels(labels, keys.get).values() if len(variants) > 1]


def _get_axis_labels(dataset: Dataset, axis: int) -> tuple[str, ...]:
    return dataset.samples if axis == dataset.sample_axis else dataset.labels[axis]


def _have_common_cell(dataset: Dataset, axis: int, labels: Sequence[str]) -> bool:
    entries, slices = np.array(_get_axis_labels(dataset, axis)), np.moveaxis(dataset.values, axis, 0)
    measured = [~np.isnan(slices[entries == label]).all(axis=0) for label in labels]
    return bool(np.sum(measured, axis=0).max() > 1)


def reject_spelling_variants(dataset: Dataset, origin: str) -> None:
    """Reject labels such as TP1 and tp1, or 3 and 3.0, unless some cell was measured under both."""
    for axis, mode in enumerate(dataset.modes):
        for variants in _find_equivalent_labels(_get_axis_labels(dataset, axis), by_number=axis > 0):
            if not _have_common_cell(dataset, axis, variants):
                raise InputError(
                    f"{origin}: the {mode} labels {format_quoted(variants)} look like one label spelled in "
                    "different ways. Spell it one way, or rename them so that they differ."
                )


def describe_sparse_labels(dataset: Dataset) -> list[str]:
    """Return notes on nearly empty labels, and on typos such as `Alpha.` that hold the cells that `Alpha` lacks."""
    cells = np.count_nonzero(~np.isnan(dataset.values), axis=0)
    notes = []
    for axis, mode in enumerate(dataset.modes[1:], start=1):
        per_entry = np.moveaxis(cells, axis - 1, 0).reshape(cells.shape[axis - 1], -1).sum(axis=1)
        counts = pd.Series(per_entry).groupby(np.array(_get_axis_labels(dataset, axis))).sum()
        median_count = counts.quantile(0.5, interpolation="higher")
        labels_by_digits = group_labels(counts.index, lambda label: tuple(re.findall(r"\d+", label)))  # S11 is not S12
        nearly_empty = []
        for label, count in counts[counts <= median_count / 2].items():
            candidates = [other for other in labels_by_digits[tuple(re.findall(r"\d+", str(label)))] if other != label]
            substrings = [other for other in candidates if len(other) > 2 and other in str(label)]
            similar = get_close_matches(str(label), candidates, n=1, cutoff=0.65) or substrings[:1]
            if similar and not _have_common_cell(dataset, axis, [str(label), *similar]):
                notes.append(
                    f"The {mode} '{label}' has only {count:,} of the usual {median_count:,} values, and '{similar[0]}' "
                    "lacks them. Hint: if this is one label spelled two ways, correct it."
                )
            elif count < _NEARLY_EMPTY_FRACTION * median_count:
                nearly_empty.append(str(label))
        if nearly_empty:
            notes.append(
                f"Nearly empty, with under a tenth of the usual number of values: {mode} {format_quoted(nearly_empty)}."
            )
    return notes


def describe_design(dataset: Dataset) -> list[str]:
    """Return notes on spelling variants among covariates, groups and replicates, and on absent replicates."""
    notes = []
    for name, column in dataset.libraries.items():
        if variants := find_spelling_variants(column.dropna().unique()):
            notes.append(
                f"The {name} values {format_quoted(variants)} look alike. Hint: if they are one, spell it one way."
            )
    for role, labels in (("groups", dataset.groups), ("replicates", dataset.replicates)):
        notes += [
            f"The {role} {format_quoted(variants)} look alike, and were kept apart."
            for variants in _find_equivalent_labels(labels or ())
        ]
        if tokens := MISSING_LABELS.intersection(labels or ()):
            notes.append(f"Among the {role}, {format_quoted(sorted(tokens))} was read as a name, not as missing.")
    table = dataset.sample_table
    for replicate, samples in table.groupby("replicate", sort=False)["sample"]:
        if len(absent := pd.Index(dataset.samples).difference(samples, sort=False)):
            notes.append(f"Missing from replicate '{replicate}': {table.index.name} {format_quoted(absent, 20)}.")
    return notes
