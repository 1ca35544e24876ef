"""The fixed effects that `center` and `remove` describe, as a design matrix over the libraries."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from rankpick.config.data import Preprocess
from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.io.labels import LabelMatcher
from rankpick.io.numerals import NumberFormatError, parse_numbers

INTERCEPT = "intercept"
_BATCH_NAME = re.compile(
    r"(?<![a-z])(batch|plate|lane|run|flowcell|chip|slide|pool|cage|tank|block|site|group|arm|cohort|date|id)s?(?![a-z])"
)


def compute_feature_means(values: np.ndarray) -> np.ndarray:
    """Return the mean of each feature's observed cells, or NaN if it has none. `values` is (n_features, ...)."""
    rows = values.reshape(len(values), -1)
    means = np.einsum("ij->i", rows) / rows.shape[1]
    if np.isnan(means).any():
        observed = ~np.isnan(rows)
        with np.errstate(invalid="ignore"):
            return np.einsum("ij->i", np.where(observed, rows, 0.0)) / np.count_nonzero(observed, axis=1)
    return means


def parse_numeric_column(column: pd.Series) -> np.ndarray | None:
    """Return a text column as numbers, with NaN for gaps, or None if it holds anything else."""
    known, numbers = column.notna().to_numpy(), np.full(len(column), np.nan)
    try:
        texts = pa.chunked_array([column[known].astype(str).tolist()], pa.string())
        numbers[known] = parse_numbers(texts, None, trust_points=True)
    except NumberFormatError:
        return None
    return numbers if np.isfinite(numbers[known]).all() else None


def is_numeric_effect(column: pd.Series) -> bool:
    """Return whether a column of `remove` is a quantity, and not a set of batch labels.

    Numbers are labels if they count up from 0 or 1, or if the column is named like a batch.

    >>> is_numeric_effect(pd.Series(["31", "45", "52"], name="age")), is_numeric_effect(pd.Series(["1", "2", "3"]))
    (True, False)
    """
    numbers = parse_numeric_column(column.dropna())
    if numbers is None or len(distinct := np.unique(numbers)) < 3:
        return False
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", str(column.name)).lower()
    is_enumeration = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    return not (is_enumeration or _BATCH_NAME.search(words))


def find_numeric_effects(dataset: Dataset) -> list[str]:
    """Return the names in `dataset.preprocess.remove` that get a slope, and not a mean for each value."""
    libraries = dataset.libraries
    return [name for name in dataset.preprocess.remove if name in libraries and is_numeric_effect(libraries[name])]


@dataclass(frozen=True, eq=False)
class NuisanceDesign:
    """What is fitted beside the components of one tensor."""

    effects: np.ndarray  # the design matrix Z, as (n_entries, n_libraries_per_entry, n_effects)
    keys: tuple[str, ...]  # a label per effect, by which the effects of two datasets are matched
    numeric: tuple[str, ...]  # the keys that are slopes, and not indicators
    center: bool | str | None  # this and the next two are as in `Preprocess`
    remove: tuple[str, ...]
    scale: bool
    correlation: float | None  # ρ, within subjects, or None if it is estimated
    is_relative: bool  # as in `Preprocess`


def _iter_terms(dataset: Dataset, settings: Preprocess) -> Iterator[tuple[str, pd.Series]]:
    """Yield the name of each term of `settings`, and its value in each library of `dataset`."""
    libraries = dataset.libraries
    index, sample_level = libraries.index, dataset.sample_axis - 1
    unknown = pd.Series("", index)  # new data without the column are one new batch
    groups = unknown
    if dataset.groups:
        by_entry = dict(zip(dataset.labels[dataset.sample_axis], dataset.groups, strict=True))
        groups = pd.Series(index.get_level_values(sample_level).map(by_entry), index)
    if settings.center == "group":
        yield "group", groups
    if settings.center == "across_samples":
        yield "occasion", pd.Series([repr(labels) for labels in index.droplevel(sample_level)], index)
    for name in settings.remove:
        yield name, libraries[name] if name in libraries else groups if name == "group" else unknown


def make_nuisance_design(
    dataset: Dataset,
    settings: Preprocess,
    *,
    subject_effect: bool = True,
    numeric: Sequence[str] | None = None,
    training_keys: Sequence[str] = (),
) -> NuisanceDesign:
    """Build the design of `settings`. `numeric` names the slopes, which are by default found in `dataset`.

    A level that matches one in `training_keys` takes its spelling.
    """
    numeric = tuple(find_numeric_effects(dataset) if numeric is None else numeric)
    shape = dataset.values.shape[1:]
    columns = {INTERCEPT: np.ones(shape).ravel()} if settings.center else {}
    for name, values in _iter_terms(dataset, settings):
        if name in numeric:
            numbers = parse_numeric_column(values.replace("", None))
            columns[name] = np.full(len(values), np.nan) if numbers is None else numbers
            if not np.isnan(dataset.values[:, np.isnan(columns[name]).reshape(shape)]).all():
                raise InputError(f"The model removes '{name}', so every library needs a number in that column.")
        else:
            known = [key.removeprefix(f"{name}=") for key in training_keys if key.startswith(f"{name}=")]
            indices = LabelMatcher(known).find(values)
            codes, levels = values.fillna("").where(indices < 0, np.array([*known, ""])[indices]).factorize(sort=True)
            columns |= {f"{name}={level}": codes == code for code, level in enumerate(levels)}
    effects = np.array(list(columns.values()), dtype=float).T.reshape(*shape, len(columns))
    effects = np.moveaxis(effects, dataset.sample_axis - 1, 0)
    correlation = None if settings.center and subject_effect else 0.0
    return NuisanceDesign(
        np.ascontiguousarray(effects.reshape(len(effects), dataset.values[0].size // len(effects), len(columns))),
        tuple(columns),
        numeric,
        settings.center,
        tuple(settings.remove),
        settings.scale,
        1.0 if settings.center == "within_sample" else correlation,
        settings.is_relative,
    )
