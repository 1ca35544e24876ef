"""The steps that are fitted once on all the data, the transform and the feature filters, and their Methods text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from rankpick.config.data import Preprocess
from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.io.assembly import assemble_dataset
from rankpick.io.dataset import Measurements
from rankpick.preprocessing.checks import check_transform_choice, check_values, is_count_like, resolve_adjustments
from rankpick.preprocessing.transforms import Transform, compute_library_totals, iter_row_chunks, make_transform
from rankpick.utils.text import format_list


@dataclass(frozen=True)
class Pipeline:
    """The fitted preprocessing of a dataset. The features that passed the filters are the dataset's `labels[0]`.

    Attributes
    ----------
    settings : Preprocess
    features : tuple of str
        The features before filtering, over which library totals and size factors were computed.
    transform : Transform
        Fitted on `features`.
    data_keys : dict
        The keys of `data`, such as `bin`, that changed the values and so apply to new samples too.
    training_labels : dict
        The labels before binning, for each mode but the features and the samples.
    replicate : str or None
        The name of the column of replicates.
    """

    settings: Preprocess
    features: tuple[str, ...] = field(repr=False)
    transform: Transform
    data_keys: dict[str, Any]
    training_labels: dict[str, Sequence[str]] = field(default_factory=dict, repr=False)
    replicate: str | None = None

    def to_state(self) -> dict[str, Any]:
        """Return a JSON-serializable dict. NaN in `reference` becomes None."""
        reference = [None if np.isnan(value) else value for value in self.transform.reference.tolist()]
        return vars(self) | {
            "settings": self.settings.model_dump(),
            "features": list(self.features),
            "transform": vars(self.transform) | {"reference": reference},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild the pipeline from the result of `to_state`."""
        settings = Preprocess.parse(state["settings"], "stored preprocessing")
        fields = state["transform"] | {"reference": np.array(state["transform"]["reference"], dtype=float)}
        transform = replace(make_transform(settings), **fields)
        return replace(cls(**state), settings=settings, features=tuple(state["features"]), transform=transform)


def preprocess_measurements(measurements: Measurements, settings: Preprocess) -> Dataset:
    """Fit and apply the transform, in place, and the feature filters, and assemble the tensor."""
    values, transform = measurements.values, make_transform(settings)
    notes = check_values(measurements, settings)
    check_transform_choice(values, settings.transform, measurements.origin)
    if transform.is_count_transform or (settings.transform == "none" and is_count_like(values)):
        depth = np.where(np.isnan(values).all(axis=0), np.nan, compute_library_totals(values))
        measurements = replace(measurements, depth=depth)
    abundant = _filter_by_abundance(measurements, settings, notes)

    transform.fit_transform(values)
    settings = settings.model_copy(update={"pseudocount": transform.pseudocount})
    features = tuple(measurements.features)
    measurements = replace(measurements, preprocess=settings, transform_details=transform.details).add_notes(*notes)
    if not abundant.all():
        measurements = measurements.select_features(abundant)
    dataset = _filter_by_variance(assemble_dataset(measurements), settings.top_features)
    settings = resolve_adjustments(dataset, measurements.origin)
    pipeline = Pipeline(
        settings, features, transform, measurements.data_keys, measurements.training_labels, measurements.replicate
    )
    return replace(dataset, preprocess=settings, pipeline=pipeline)


def resolve_center(settings: Preprocess, nonneg_modes: Sequence[str]) -> Preprocess:
    """Return `settings` with an unset `center` replaced by its default.

    A count transform gets an intercept, unless there are `nonneg_modes`, which need uncentered values.
    """
    if settings.center is not None:
        return settings
    return settings.model_copy(update={"center": make_transform(settings).is_count_transform and not nonneg_modes})


def _filter_by_abundance(measurements: Measurements, settings: Preprocess, notes: list[str]) -> np.ndarray:
    """Return the mask of features that pass `min_count` and `min_prevalence`. Appends to `notes`."""
    mask, filters = np.ones(len(measurements.values), dtype=bool), []
    if settings.min_count:
        totals = np.concatenate([np.nansum(rows, axis=1) for rows in iter_row_chunks(measurements.values)])
        filters.append(("min_count", "total", settings.min_count, totals))
    if settings.min_prevalence:
        filters.append(("min_prevalence", "prevalence", settings.min_prevalence, _compute_prevalence(measurements)))
    for key, statistic, threshold, scores in filters:
        previous_count, maximum = np.count_nonzero(mask), scores[mask].max()
        mask &= scores >= threshold
        if not mask.any():
            raise InputError(
                f"{measurements.origin}: `{key}` leaves no features. The highest {statistic} is {maximum:g}."
            )
        if dropped_count := previous_count - np.count_nonzero(mask):
            notes.append(
                f"Left out for a {statistic} below {threshold:g}: {dropped_count:,} of {previous_count:,} features."
            )
    return mask


def _compute_prevalence(measurements: Measurements) -> np.ndarray:
    """Return each feature's fraction of nonzero measured libraries, maximized over groups."""
    design = measurements.design
    groups = pd.factorize(design[measurements.group])[0] if measurements.group else np.zeros(len(design))
    measured = ~np.isnan(measurements.values)
    present = measured & (measurements.values != 0)
    fractions = [
        present[:, groups == group].sum(axis=1) / np.maximum(measured[:, groups == group].sum(axis=1), 1)
        for group in np.unique(groups)
    ]
    return np.max(fractions, axis=0)


def _filter_by_variance(dataset: Dataset, feature_count: int | None) -> Dataset:
    """Keep the `feature_count` features of highest variance."""
    if not feature_count or feature_count >= len(dataset.values):
        return dataset

    def compute_variances(rows: np.ndarray) -> np.ndarray:
        squares = np.nansum((rows - np.nanmean(rows, axis=1, keepdims=True)) ** 2, axis=1)
        return squares / np.maximum(np.count_nonzero(~np.isnan(rows), axis=1) - 1, 1)

    variances = np.concatenate([compute_variances(rows) for rows in iter_row_chunks(dataset.values)])
    mask = np.zeros(len(variances), dtype=bool)
    mask[np.argsort(-variances, kind="stable")[:feature_count]] = True
    note = f"The {feature_count:,} most variable of {len(mask):,} features were kept."
    return dataset.select(0, mask, note).drop_empty_slices()


def describe_preprocessing(dataset: Dataset) -> str:
    """Return the preprocessing steps of `dataset` in order, as a phrase that follows "Values were"."""
    settings, feature_mode, sample_mode = dataset.preprocess, dataset.modes[0], dataset.modes[dataset.sample_axis]
    phrases = [make_transform(settings).describe()]
    if settings.min_count:
        phrases.append(f"filtered to a raw total of at least {settings.min_count:g} per {feature_mode}")
    if settings.min_prevalence:
        scope = "the libraries of any one group" if dataset.groups else "the libraries"
        phrases.append(f"filtered to the features present in at least {100 * settings.min_prevalence:g}% of {scope}")
    if settings.top_features:
        phrases.append(f"filtered to the {settings.top_features:,} features of highest variance")
    if settings.center:
        other_modes = format_list(mode.replace("_", " ") for mode in dataset.modes[1:] if mode != sample_mode)
        scopes = {
            "group": " within each group",
            "across_samples": f" across samples at each {other_modes}",
            "within_sample": f" within each {sample_mode}",
        }
        phrases.append(f"centred per {feature_mode}{scopes.get(str(settings.center), '')}")
    if settings.remove:
        names = [dataset.group_name if name == "group" else name for name in settings.remove]
        phrases.append(f"adjusted per {feature_mode} for {format_list(names)}")
    if settings.scale:
        phrases.append(f"scaled to unit SD per {feature_mode}")
    return format_list(filter(None, phrases)) or "used as given"


def describe_preprocessing_methods(dataset: Dataset) -> list[str]:
    """Return Methods sentences on the exclusions, bins, transform, filters, centering and scaling of `dataset`."""
    settings = dataset.preprocess
    sentences = [*dataset.steps, f"Values were {describe_preprocessing(dataset)}."]
    if dataset.transform_details:
        sentences.append(dataset.transform_details)
    is_estimated = {
        "means": settings.center and settings.center != "within_sample",
        "adjustments": settings.remove,
        "SDs": settings.scale,
    }
    if statistics := [name for name, estimated in is_estimated.items() if estimated]:
        sentences.append(f"The {format_list(statistics)} were learned within each training set.")
    return sentences


def get_dataset_facts(dataset: Dataset) -> list[str]:
    """Return `dataset.notes` without their hints to the author, for a supplement."""
    return [note.partition(" Hint: ")[0] for note in dataset.notes]
