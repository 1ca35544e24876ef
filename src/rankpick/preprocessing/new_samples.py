"""Application of a fitted pipeline to new samples, and their alignment with the training data by label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.io.assembly import assemble_dataset
from rankpick.io.dataset import Measurements
from rankpick.io.labels import LabelMatcher, find_name
from rankpick.preprocessing.checks import check_values
from rankpick.preprocessing.pipeline import Pipeline
from rankpick.utils.text import format_quoted

MIN_FEATURE_OVERLAP = 0.5  # the fraction of the model's features that new data must have


@dataclass(frozen=True)
class Alignment:
    """New samples on a model's axes."""

    dataset: Dataset  # transformed, with the model's labels in every mode but the samples; absent cells are NaN
    absent_features: list[str]  # the model's features that the new data lack
    ignored_labels: dict[str, list[str]]  # by mode, the times or other labels that the model lacks


def preprocess_new_samples(
    measurements: Measurements,
    pipeline: Pipeline,
    modes: Sequence[str],
    labels: Sequence[Sequence[str]],
    sample_axis: int,
) -> Alignment:
    """Apply `pipeline` to raw `measurements`, and arrange them on a model's `modes`, `labels` and `sample_axis`.

    Features that the training data lacked are ignored, in library totals too. `measurements.values` may be modified.
    """
    origin = measurements.origin
    if len(measurements.modes) != len(modes):
        raise InputError(
            f"{origin}: the data have the modes {format_quoted(measurements.modes)}, and the model has "
            f"{format_quoted(modes)}. Give data with as many modes as the model."
        )
    settings, columns = pipeline.settings, list(measurements.covariates)
    if not measurements.group and (settings.center == "group" or "group" in settings.remove):
        raise InputError(f"{origin}: the model subtracts each group's means. Give `group`.")
    names = {columns[i]: name for name in settings.remove if name != "group" for i in find_name(name, columns)[:1]}
    measurements = replace(measurements, covariates=measurements.covariates.rename(columns=names))
    indices = LabelMatcher(pipeline.features).find(measurements.features, origin)
    if measurements.data_keys.get("absent") == "zero" and (indices >= 0).mean() >= MIN_FEATURE_OVERLAP:
        unlisted = np.setdiff1d(np.arange(len(pipeline.features)), indices)
        zeros = np.where(np.isnan(measurements.values).all(axis=0), np.nan, np.zeros((len(unlisted), 1)))
        features = [*measurements.features, *(pipeline.features[index] for index in unlisted)]
        measurements = replace(measurements, features=features, values=np.vstack([measurements.values, zeros]))
        indices = np.r_[indices, unlisted]
    features = [pipeline.features[index] for index in indices[indices >= 0]]
    _find_absent_features(labels[0], features, measurements)  # fail before the transform, with the data's own ids
    if (indices < 0).any():
        measurements = measurements.select_features(indices >= 0)
    measurements = replace(measurements, features=features)
    check_values(measurements, settings)
    pipeline.transform.transform(measurements.values, indices[indices >= 0])

    model_features = set(labels[0])
    if not model_features.issuperset(features):
        measurements = measurements.select_features(np.array([feature in model_features for feature in features]))
    dataset = assemble_dataset(measurements)
    absent_features = _find_absent_features(labels[0], dataset.labels[0], measurements)
    dataset, ignored_labels = _reindex(dataset, modes, labels, sample_axis, origin)
    return Alignment(replace(dataset, pipeline=pipeline), absent_features, ignored_labels)


def _find_absent_features(model_features: Sequence[str], features: Sequence[str], data: Measurements) -> list[str]:
    """Return the `model_features` that are not in `features`. Raises InputError if there are too many."""
    present = set(features)
    absent = [feature for feature in model_features if feature not in present]
    if (shared_count := len(model_features) - len(absent)) < MIN_FEATURE_OVERLAP * len(model_features):
        raise InputError(
            f"{data.origin}: only {shared_count:,} of the model's {len(model_features):,} features have "
            f"values here, and at least {MIN_FEATURE_OVERLAP:.0%} are needed. The data lack {format_quoted(absent, 3)}"
            f", and have {format_quoted(data.features, 3)}. Use the same kind of feature id."
        )
    return absent


def pair_axes(
    first_modes: Sequence[str], first_sample_axis: int, second_modes: Sequence[str], second_sample_axis: int
) -> dict[int, int]:
    """Map the axes of one tensor to those of another, except the sample axes.

    The feature axes are paired. The other modes are paired by name, and the remaining ones in order.
    """
    unpaired = [axis for axis in range(1, len(second_modes)) if axis != second_sample_axis]
    pairs, unnamed = {0: 0}, []
    for axis, mode in enumerate(first_modes):
        if axis in (0, first_sample_axis):
            continue
        if matches := find_name(mode, [second_modes[other] for other in unpaired]):
            pairs[axis] = unpaired.pop(matches[0])
        else:
            unnamed.append(axis)
    return pairs | dict(zip(unnamed, unpaired, strict=False))


def _reindex(
    dataset: Dataset, modes: Sequence[str], labels: Sequence[Sequence[str]], sample_axis: int, origin: str
) -> tuple[Dataset, dict[str, list[str]]]:
    """Transpose and reindex `dataset` to the model's axes. Also returns the labels that were dropped, by mode."""
    pairs = pair_axes(modes, sample_axis, dataset.modes, dataset.sample_axis) | {sample_axis: dataset.sample_axis}
    axes = [pairs[axis] for axis in range(len(modes))]
    labels = [dataset.labels[dataset.sample_axis] if axis == sample_axis else own for axis, own in enumerate(labels)]
    indexers, ignored_labels = [], {}
    for mode, model_labels, axis in zip(modes, labels, axes, strict=True):
        indexer = LabelMatcher(dataset.labels[axis]).find(list(model_labels), origin)
        if (indexer < 0).all():
            raise InputError(
                f"{origin}: no {mode} label is in the model. The data have {format_quoted(dataset.labels[axis], 5)}, "
                f"and the model has {format_quoted(model_labels, 5)}. Use the model's labels."
            )
        is_ignored = ~np.isin(np.arange(len(dataset.labels[axis])), indexer)
        if is_ignored.any():
            ignored_labels[mode] = list(compress(dataset.labels[axis], is_ignored))
        indexers.append(indexer)

    library_indices = np.arange(dataset.values[0].size).reshape(dataset.values.shape[1:])
    rows = _take(library_indices.transpose([axis - 1 for axis in axes[1:]]), indexers[1:], -1).ravel()
    covariates, ids = (
        None if table is None else table.reset_index(drop=True).reindex(rows).reset_index(drop=True)
        for table in (dataset.covariates, dataset.ids)
    )
    aligned = replace(
        dataset,
        values=_take(dataset.values.transpose(axes), indexers, np.nan),
        modes=tuple(modes),
        labels=tuple(map(tuple, labels)),
        sample_axis=sample_axis,
        covariates=covariates,
        ids=ids,
        depth=None,
        annotation=None,
    )
    return aligned, ignored_labels


def _take(array: np.ndarray, indexers: Sequence[np.ndarray], fill_value: float) -> np.ndarray:
    """Index each axis of `array`, with `fill_value` where the index is -1."""
    for axis, indexer in enumerate(indexers):
        if not np.array_equal(indexer, np.arange(array.shape[axis])):
            array = array.take(indexer, axis)
            np.moveaxis(array, axis, 0)[indexer < 0] = fill_value
    return np.ascontiguousarray(array)
