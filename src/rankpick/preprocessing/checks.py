"""Validation of raw values against the transform, and of `center` and `remove` against the study design."""

from typing import NoReturn

import numpy as np

from rankpick.config.data import Preprocess
from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.io.checks import find_spelling_variants
from rankpick.io.dataset import Measurements
from rankpick.io.labels import find_name, require_name
from rankpick.io.table import format_negative_error
from rankpick.preprocessing.nuisance import is_numeric_effect
from rankpick.preprocessing.transforms import compute_library_totals, iter_row_chunks, make_transform
from rankpick.utils.text import format_quoted

_MIN_COUNT_SKEWNESS = 1.0
# Multi-mapping reads make many counts fractional, so only some values need be integers.
_MIN_INTEGER_FRACTION, _MIN_INTEGER_COUNT = 0.25, 1000


def check_values(measurements: Measurements, settings: Preprocess) -> list[str]:
    """Raise InputError for raw values that the transform cannot take. Returns notes on all-zero slices."""
    values, origin, modes = measurements.values, measurements.origin, measurements.modes
    minima, maxima = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    minimum, maximum = np.fmin.reduce(minima), np.fmax.reduce(maxima)
    if np.isnan(minimum):
        raise InputError(f"{origin}: every value is missing. Check that the file was saved whole.")
    for extreme in (minimum, maximum):
        if np.isinf(extreme):
            _raise_for_value(measurements, extreme, "is not finite. Correct it, or use NaN for a missing value.")
    if settings.logarithm and minimum < 0:
        _raise_for_value(measurements, minimum, format_negative_error(settings.logarithm))
    if minimum == maximum == 0:
        raise InputError(f"{origin}: every value is zero, so there is nothing to fit. Check the file.")

    notes = []
    if (empty := (minima == 0) & (maxima == 0)).any():
        columns = [*modes[1:], *filter(None, [measurements.replicate])]
        labels = map(" / ".join, measurements.design.loc[empty, columns].to_numpy())
        libraries = f"{' / '.join(columns)} {format_quoted(labels)}"
        if make_transform(settings).normalizes_libraries:
            raise InputError(
                f"{origin}: every value is zero for {libraries}, so `transform: {settings.transform}` "
                "has no total to divide by. Remove such samples, or list them under `exclude`."
            )
        notes.append(f"Every value is zero for {libraries}. They count as measured zeros, not as missing.")
    if (rows := np.flatnonzero((np.fmin.reduce(values, axis=1) == 0) & (np.fmax.reduce(values, axis=1) == 0))).size:
        notes.append(f"Zero in every sample: {modes[0]} {format_quoted(measurements.features[row] for row in rows)}.")
    return notes


def _raise_for_value(measurements: Measurements, value: float, problem: str) -> NoReturn:
    feature, library = np.unravel_index(np.argmax(measurements.values == value), measurements.values.shape)
    labels = [measurements.features[feature], *measurements.design[list(measurements.modes[1:])].iloc[library]]
    location = ", ".join(f"{mode} '{label}'" for mode, label in zip(measurements.modes, labels, strict=True))
    raise InputError(f"{measurements.origin}, {location}: {value:g} {problem}")


def check_transform_choice(values: np.ndarray, transform: str | None, origin: str) -> None:
    """Raise InputError if abundances have no `transform`, or proportions have `vst`."""
    if transform is None and is_count_like(values):
        raise InputError(
            f"{origin}: these look like raw counts, whose few largest features would dominate the fit. "
            "Under `preprocess`, set `transform` to log2cpm or vst (sequencing counts), clr (compositions), "
            "log1p, or none to fit them as they are."
        )
    if transform is None and _is_relative_abundance_like(values):
        raise InputError(
            f"{origin}: these look like relative abundances, whose few largest features would dominate the fit. "
            "Under `preprocess`, set `transform` to clr, log2cpm, or none to fit them as they are."
        )
    if transform == "vst" and _is_proportion_like(values):
        raise InputError(
            f"{origin}: every library has the same total, so these are proportions, and `transform: vst` "
            "models raw counts. Give the counts, or use `transform: clr`."
        )


def _is_proportion_like(values: np.ndarray) -> bool:
    """Return whether all libraries have the same total, with fractional values."""
    totals = compute_library_totals(values)
    totals = totals[totals > 0]
    return len(totals) > 1 and np.ptp(totals) < 1e-3 * totals.max() and bool((values % 1 > 0).any())


def _is_relative_abundance_like(values: np.ndarray) -> bool:
    """Return whether `values` are non-negative and right-skewed, with totals that are constant or near 1 or 100.

    Totals fall below 1 or 100 when unclassified or rare features were removed after normalization.
    """
    if not 0 <= np.fmin.reduce(values, axis=None) < np.fmax.reduce(values, axis=None):
        return False
    totals = compute_library_totals(values)
    median, maximum = np.quantile(totals[totals > 0], [0.5, 1])
    is_closed = any(median > 0.9 * total and maximum < 1.01 * total for total in (1, 100))
    return (is_closed or _is_proportion_like(values)) and _compute_skewness(values) > _MIN_COUNT_SKEWNESS


def is_count_like(values: np.ndarray) -> bool:
    """Return whether `values` are non-negative, right-skewed, and integers far more often than by chance."""
    if not 0 <= np.fmin.reduce(values, axis=None) < np.fmax.reduce(values, axis=None):
        return False
    integer_count = sum(np.count_nonzero((np.floor(rows) == rows) & (rows > 0)) for rows in iter_row_chunks(values))
    positive_count = int(np.count_nonzero(values > 0))
    if int(integer_count) < min(positive_count, max(_MIN_INTEGER_FRACTION * positive_count, _MIN_INTEGER_COUNT)):
        return False
    return _compute_skewness(values) > _MIN_COUNT_SKEWNESS


def _compute_skewness(values: np.ndarray) -> float:
    count = sum(np.count_nonzero(~np.isnan(rows)) for rows in iter_row_chunks(values))
    mean = compute_library_totals(values).sum() / count
    second_moment = third_moment = 0.0
    for rows in iter_row_chunks(values):
        deviations = np.nan_to_num(rows - mean).ravel()
        second_moment += deviations @ deviations / count
        third_moment += deviations**2 @ deviations / count
    return third_moment / second_moment**1.5


def resolve_adjustments(dataset: Dataset, origin: str) -> Preprocess:
    """Validate `center` and `remove`, and return the settings with `remove` spelled as the data's columns."""
    settings, measured = dataset.preprocess, ~np.isnan(np.fmax.reduce(dataset.values, axis=0))
    by_sample = np.moveaxis(measured, dataset.sample_axis - 1, 0).reshape(len(dataset.samples), -1)
    if settings.center == "group" and dataset.groups is None:
        raise InputError(f"{origin}: `center: group` needs groups. Give `group` under `data`.")
    if settings.center == "within_sample" and by_sample.sum(axis=1).max() < 2:
        raise InputError(
            f"{origin}: each {dataset.modes[dataset.sample_axis]} was measured once, so `center: within_sample` would "
            "leave only zeros. Use `center: true`."
        )
    if settings.center == "across_samples" and by_sample.sum(axis=0).max() < 2:
        raise InputError(
            f"{origin}: no two samples were measured at the same point, so `center: across_samples` would leave "
            "only zeros. Use `center: true`, or pool nearby visits with `bin`."
        )
    names = dict.fromkeys(_resolve_covariate(dataset, name, measured.ravel(), origin) for name in settings.remove)
    return settings.model_copy(update={"remove": list(names)})


def _resolve_covariate(dataset: Dataset, name: str, measured: np.ndarray, origin: str) -> str:
    """Return the column of `dataset.libraries` that `name` matches, or "group"."""
    libraries = dataset.libraries[measured]
    columns = list(libraries.columns)
    if dataset.groups and find_name(name, ["group", dataset.group_name]) and name not in columns:
        return "group"
    if find_name(name, dataset.modes):
        raise InputError(
            f"{origin}: `remove` takes covariates, and '{name}' is a mode. `center: within_sample` removes each "
            "sample's own level, and `center: across_samples` each time's."
        )
    if dataset.groups:
        columns.append(dataset.group_name)
    if not columns:
        raise InputError(f"{origin}: `remove` names '{name}', but the data have no covariates. Give a sample sheet.")
    name = columns[require_name(name, columns, f"{origin}: `remove`: the data and their sample sheet have no column")]
    batches = libraries[name]
    if batches.isna().any():
        unlabeled = format_quoted(" / ".join(labels) for labels in batches.index[batches.isna()])
        raise InputError(
            f"{origin}: `remove` needs a {name} for {unlabeled}. Fill it in, or list them under `exclude`."
        )
    if is_numeric_effect(batches):
        return name
    if variants := find_spelling_variants(batches):
        raise InputError(
            f"{origin}: the {name} values {format_quoted(variants)} look like one batch. Spell it one way."
        )
    if batches.nunique() == 1:
        raise InputError(f"{origin}: '{name}' is the same for every library. Take it out of `remove`.")
    if batches.nunique() > len(batches) / 2:
        raise InputError(
            f"{origin}: `remove` fits a mean for each batch, and '{name}' has {batches.nunique():,} values for "
            f"{len(batches):,} libraries, so little would be left. Group its values into a few batches."
        )
    return name
