"""Public entry points that read a source or a built-in example, and preprocess it."""

import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rankpick.config.data import BlockDataSpec, DataSpec, Preprocess, RegressionSpec
from rankpick.config.params import BlockSpec
from rankpick.datasets import make_spectra, read_example
from rankpick.exceptions import InputError
from rankpick.io import BlockDataset, Dataset, Regression, checks
from rankpick.io.arrays import read_array_source
from rankpick.io.blocks import combine_blocks
from rankpick.io.dataset import Measurements, ReadOptions, find_sample_axis
from rankpick.io.labels import require_name, sort_labels, strip_float_suffixes
from rankpick.io.layouts import read_regression
from rankpick.io.libraries import aggregate_features, aggregate_libraries, assign_bins, exclude_libraries
from rankpick.io.numerals import mask_missing_values
from rankpick.io.reading import read_tables
from rankpick.preprocessing import Pipeline
from rankpick.preprocessing.new_samples import Alignment, pair_axes, preprocess_new_samples
from rankpick.preprocessing.pipeline import preprocess_measurements
from rankpick.utils.labels import make_numbered_labels

_ARRAY_KINDS = ("npy", "matlab", "netcdf")
# New samples inherit these keys from any source, and the next ones if their `DataSpec.kind` is listed.
_VALUE_KEYS = {"bin", "aggregate", "min_cells", "missing_values"}
_KINDS_BY_KEY = {"absent": ("tidy", "matrix", "samples"), "feature_mode": _ARRAY_KINDS, "modes": ("npy", "matlab")}


def load(
    source: Any = None,
    *,
    preprocess: Preprocess | Mapping[str, Any] | None = None,
    sample_mode: str | None = None,
    covariates: Sequence[str] | None = None,
    annotation: Any = None,
    **keys: Any,
) -> Dataset:
    """Read a tensor, and transform and filter it.

    Parameters
    ----------
    source : path, list of paths, dict, DataSpec, ndarray, DataArray, DataFrame or AnnData
        A dict or `DataSpec` holds the keys of a params file's `data`. An ndarray has its features on axis 0.
    preprocess : dict or Preprocess, optional
        The keys of a params file's `preprocess`. `center`, `remove` and `scale` are validated and recorded but not
        applied, because they are estimated within each training set.
    sample_mode : str, optional
        The mode whose entries are independent samples. By default the second mode.
    covariates : sequence of str, optional
        Numeric columns of a samples × features table that are not features.
    annotation : path or DataFrame, optional
        Maps features to the ids over which `aggregate` pools them.
    **keys
        Other keys of `data`. An ndarray takes `modes`; `labels`, a sequence per mode; and `samples`, `replicates`
        and `groups`, each with a label per entry of the sample mode. A DataArray takes `modes`, and the coordinate
        names `sample`, `replicate` and `group`. Every source takes `order`, `exclude` and `bin`.

    Returns
    -------
    Dataset
        `values` has shape (n_features, ...), and is transformed and filtered but not yet centered or scaled.

    Raises
    ------
    InputError
        If the keys or the data are invalid.

    Examples
    --------
    >>> import numpy as np
    >>> data = load(np.ones((5, 3, 4)), modes=["gene", "mouse", "day"], exclude=["mouse2"])
    >>> data.values.shape, data.samples
    ((5, 2, 4), ('mouse1', 'mouse3'))
    """
    options = ReadOptions(Preprocess.parse(preprocess or {}, "preprocess"), sample_mode, covariates, annotation)
    return _load_dataset(_merge_keys(source, keys), options)


def load_blocks(
    blocks: Mapping[str, Any], *, sample_mode: str | None = None, covariates: Sequence[str] | None = None
) -> Dataset | BlockDataset:
    """Read several data types that were measured on the same subjects.

    Parameters
    ----------
    blocks : mapping of str to dict, BlockSpec or Dataset
        By block name, the keys `data`, `preprocess`, `weight` and `annotation` of a params file's `blocks`. A block
        may be a features × samples matrix.
    sample_mode, covariates
        As for `load`.

    Returns
    -------
    BlockDataset or Dataset
        A `Dataset` if the only name is "", as `CPParams.get_blocks` gives for a params file without `blocks`.
    """
    datasets, weights = {}, {}
    for name, block in blocks.items():
        if isinstance(block, Dataset):
            datasets[name] = block
            continue
        spec = block if isinstance(block, BlockSpec) else BlockSpec.parse(block, f"blocks.{name}")
        annotation, weights[name] = spec.annotation and spec.annotation.path, spec.weight
        options = ReadOptions(spec.preprocess, sample_mode, covariates, annotation, as_block=bool(name))
        try:
            datasets[name] = _load_dataset(dict(spec.data), options)
        except InputError as error:
            raise InputError(f"blocks.{name}: {error}" if name else str(error)) from None
    return datasets[""] if list(datasets) == [""] else combine_blocks(datasets, weights)


def load_regression(source: Any = None, **keys: Any) -> Regression:
    """Read a table of predictors and responses, with a row per sample.

    Parameters
    ----------
    source : path, dict or RegressionSpec
    **keys
        `response`, and optionally `id`, `group`, `unit` and `ignore`; or `example`. Other columns are predictors.

    Returns
    -------
    Regression
        `X` has shape (n_rows, n_predictors), and `Y` (n_rows, n_responses).

    Examples
    --------
    >>> data = load_regression(example="spectra")
    >>> data.X.shape, data.responses
    ((80, 351), ('constituent A (%)',))
    """
    spec = RegressionSpec.parse(_merge_keys(source, keys), "data")
    return make_spectra() if spec.example else read_regression(spec)


def read_new_samples(
    source: Any,
    keys: Mapping[str, Any],
    pipeline: Pipeline,
    modes: Sequence[str],
    labels: Sequence[Sequence[str]],
    sample_axis: int,
) -> Alignment:
    """Read raw data with the training data's keys as defaults, and apply `preprocess_new_samples`."""
    keys, sample_mode = _merge_keys(source, keys), modes[sample_axis]
    options = ReadOptions(
        pipeline.settings,
        keys.pop("sample_mode", None if sample_axis == 1 else sample_mode),
        keys.pop("covariates", None),
        keys.pop("annotation", None),
        as_block=len(modes) == 2,
        strict=False,
        training_labels={modes[0]: pipeline.features, sample_mode: (), **pipeline.training_labels},
    )
    defaults = {key: value for key, value in pipeline.data_keys.items() if key in _VALUE_KEYS}
    if "example" not in keys and not hasattr(keys.get("path"), "coords"):  # these name their own modes
        defaults["modes"] = list(modes)
    spec = _parse_keys(defaults | keys, options)[0]
    defaults |= {key: value for key, value in pipeline.data_keys.items() if spec.kind in _KINDS_BY_KEY.get(key, ())}
    return preprocess_new_samples(read_measurements(defaults | keys, options), pipeline, modes, labels, sample_axis)


def read_measurements(keys: Mapping[str, Any], options: ReadOptions) -> Measurements:
    """Read a source and apply all `keys` of `data`, except for the averaging within bins. The values are a copy."""
    spec, array_keys = _parse_keys(keys, options)
    data_keys = spec.model_dump(include={*_VALUE_KEYS, "absent", "feature_mode"}, exclude_defaults=True)
    if spec.feature_mode and spec.kind in _KINDS_BY_KEY["modes"]:
        data_keys["modes"] = spec.modes  # in the order of the array's axes
    measurements = _read_source(spec, options, array_keys)
    modes, origin = measurements.modes, measurements.origin
    if len(modes) < spec.min_mode_count:
        raise InputError(f"{origin}: the array has {len(modes)} axes. A tensor has three or more modes.")
    names = [*modes, *filter(None, [measurements.replicate])]
    measurements = replace(
        measurements,
        features=strip_float_suffixes(measurements.features),
        design=pd.DataFrame({name: _strip_suffixes(labels) for name, labels in measurements.design.items()}),
        sample_mode=modes[find_sample_axis(modes, options.sample_mode or measurements.sample_mode)],
        order={names[require_name(name, names, "order: there is no mode")]: spec.order[name] for name in spec.order},
        independent_unit=spec.independent_unit,
        data_keys=data_keys,
        preprocess=options.preprocess,
        strict=options.strict,
    )
    measurements = exclude_libraries(measurements, spec.exclude)
    checks.require_labels(measurements)
    if spec.aggregate:
        measurements = aggregate_libraries(measurements, spec.aggregate, spec.min_cells)
    measurements = replace(measurements, training_labels=_get_training_labels(measurements, options))
    if spec.kind in _ARRAY_KINDS and "labels" not in array_keys:
        _require_training_lengths(measurements, getattr(keys["path"], "coords", ()))
    measurements = assign_bins(measurements, spec.bin)
    order = measurements.get_order(modes[0], measurements.features)
    features = sort_labels(measurements.features, modes[0], origin, order)
    values = np.ascontiguousarray(measurements.values[pd.Index(measurements.features).get_indexer(features)], float)
    checked_values = values[:, :: values.size // checks.MAX_CHECKED_CELLS + 1]
    if spec.missing_values is None and not spec.absent and options.strict:
        checks.reject_placeholder_zeros(checked_values, origin)
    notes = checks.check_logged_values(checked_values, options.preprocess.logarithm, origin)
    return replace(measurements, features=features, values=values).add_notes(*notes)


def _parse_keys(keys: Mapping[str, Any], options: ReadOptions) -> tuple[DataSpec, dict[str, Any]]:
    """Return the validated keys of `data`, and the keys that label a NumPy array."""
    array_keys = _select_array_keys(keys) if isinstance(keys.get("path"), np.ndarray) else {}
    schema = BlockDataSpec if options.as_block else DataSpec
    return schema.parse({key: value for key, value in keys.items() if key not in array_keys}, "data"), array_keys


def _get_training_labels(measurements: Measurements, options: ReadOptions) -> dict[str, Sequence[str]]:
    """Return the training labels by mode of `measurements`, which are their own unless they are new samples."""
    modes, sample_mode, training = measurements.modes, str(measurements.sample_mode), options.training_labels
    if not training:
        return {mode: sorted(measurements.design[mode].unique()) for mode in modes[1:] if mode != sample_mode}
    pairs = pair_axes(list(training), 1, modes, modes.index(sample_mode))
    return {modes[pairs[axis]]: labels for axis, labels in enumerate(training.values()) if axis in pairs}


def _require_training_lengths(measurements: Measurements, labelled_modes: Container[str]) -> None:
    """Reject an unlabelled axis whose length differs from training, since it can only be matched by index."""
    for mode, training in measurements.training_labels.items():
        labels = set(measurements.features if mode == measurements.modes[0] else measurements.design[mode].unique())
        is_numbered = mode not in labelled_modes and labels == set(make_numbered_labels(mode, len(labels)))
        if is_numbered and len(labels) != len(training):
            raise InputError(
                f"{measurements.origin}: the {mode} axis has no labels and length {len(labels):,}, and in the training "
                f"data it had length {len(training):,}. Give its labels, or fill the absent entries with NaN."
            )


def _load_dataset(keys: Mapping[str, Any], options: ReadOptions) -> Dataset:
    return preprocess_measurements(read_measurements(keys, options), options.preprocess)


def _merge_keys(source: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that are set in `keys`, or else in `source`, which is a spec, a mapping or a `path`."""
    if isinstance(source, DataSpec | RegressionSpec):
        source = {key: getattr(source, key) for key in source.model_fields_set}
    merged = {**(source if isinstance(source, Mapping) else {"path": source}), **keys}
    return {key: value for key, value in merged.items() if value is not None}


def _select_array_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that give the labels of a NumPy array. `samples` may name a sheet, and `group` its column."""
    has_sheet = isinstance(keys.get("samples"), pd.DataFrame | str | os.PathLike)
    if invalid := keys.keys() & {"sample", "replicate", None if has_sheet else "group"}:
        raise InputError(f"data: an array takes no keyword '{min(invalid)}'. Did you mean '{min(invalid)}s'?")
    names = ("labels", "replicates", "groups", None if has_sheet else "samples")
    return {key: value for key, value in keys.items() if key in names}


def _read_source(spec: DataSpec, options: ReadOptions, array_keys: dict[str, Any]) -> Measurements:
    if spec.example:
        measurements = read_example(spec.example, options.sample_mode)
        # The order in which an example stores its labels has no meaning.
        orders = {mode: sort_labels(labels.unique(), str(mode), "") for mode, labels in measurements.design.items()}
        measurements = replace(measurements, category_orders=orders)
    elif spec.kind in _ARRAY_KINDS:
        measurements = read_array_source(spec, options.sample_mode, array_keys)
    else:
        return read_tables(spec, options)
    measurements = replace(measurements, values=mask_missing_values(measurements.values, spec.missing_values))
    return aggregate_features([measurements], spec.aggregate, options.annotation)[0]


def _strip_suffixes(labels: pd.Series) -> pd.Series:
    labels = labels.astype("category")
    return labels.cat.rename_categories(strip_float_suffixes(labels.cat.categories.tolist()))
