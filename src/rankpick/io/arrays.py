"""Tensors that are stored as arrays: NumPy, xarray, .npy, MATLAB and NetCDF."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.format import open_memmap

from rankpick.config.data import DataSpec, find_duplicates, format_label
from rankpick.exceptions import InputError
from rankpick.io.dataset import Measurements, find_sample_axis
from rankpick.io.formats import hash_file, open_input, read_table
from rankpick.io.labels import find_name, match_names, require_name, sort_labels, strip_float_suffixes
from rankpick.io.sample_sheet import SampleSheet
from rankpick.io.table import Table, convert_to_covariate
from rankpick.utils.labels import make_numbered_labels
from rankpick.utils.resources import require_tensor_memory
from rankpick.utils.text import format_quoted

_AxisLabels = tuple[int, Iterable[Any]]  # an axis, and a label for each of its indices
# NetCDF's default fill value for cells that were never written, by type. Bytes have none.
_NETCDF_FILL_VALUES = {
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
    **{"i2": -(2**15) + 1, "i4": -(2**31) + 1, "i8": -(2**63) + 2, "u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
}


def read_array_source(spec: DataSpec, sample_mode: str | None, array_keys: Mapping[str, Any]) -> Measurements:
    """Read an array file or object, and join its sample sheet. `array_keys` label an in-memory NumPy array."""
    assert spec.path
    source, group = spec.path[0], spec.group
    sheet = None if spec.samples is None else read_table(spec.samples, match_names([*(spec.modes or ()), group]))
    if sheet and group and find_name(group, sheet.names):
        spec = spec.model_copy(update={"group": None})
    if isinstance(source, np.ndarray):
        measurements = read_array(source, sample_mode, modes=spec.modes, feature_mode=spec.feature_mode, **array_keys)
    elif spec.kind == "netcdf":
        measurements = (
            _read_netcdf(source, spec) if isinstance(source, str) else _read_xarray(source, {}, spec, "array")
        )
    else:
        measurements = _read_array_file(source, spec, sample_mode, sheet)
    if sheet is None:
        return measurements
    modes, group = measurements.modes, group or measurements.group
    sample_mode = modes[find_sample_axis(modes, sample_mode or measurements.sample_mode)]
    design_names = list(dict.fromkeys([*measurements.design, *filter(None, [group])]))
    return SampleSheet(sheet, design_names).join(replace(measurements, group=group, sample_mode=sample_mode), ())


def read_array(
    values: np.ndarray,
    sample_mode: str | None = None,
    origin: str = "array",
    *,
    modes: Sequence[str] | None = None,
    labels: Sequence[Iterable[Any]] | None = None,
    samples: Iterable[Any] | None = None,
    replicates: Iterable[Any] | None = None,
    groups: Iterable[Any] | None = None,
    feature_mode: str | None = None,
) -> Measurements:
    """Convert a NumPy array. The keywords are those of `load`; `modes` and `labels` describe the axes as stored."""
    modes = modes or _make_default_modes(values.ndim)
    _validate_array(values, modes, origin)
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    if replicates is not None and samples is None and labels is None:
        raise InputError(f"{origin}: with `replicates`, give `samples`: the sample that each entry is of.")
    labels = list(map(make_numbered_labels, modes, values.shape, strict=True)) if labels is None else labels
    axis_labels = [list(entries) for entries in labels]
    if tuple(map(len, axis_labels)) != values.shape:
        raise InputError(f"{origin}: `labels` needs a sequence for each mode, of lengths {values.shape}.")
    axes = _order_axes(modes, feature_mode)
    modes, axis_labels = [modes[axis] for axis in axes], [axis_labels[axis] for axis in axes]
    sample_axis = find_sample_axis(modes, sample_mode)
    design: dict[str, _AxisLabels] = {mode: (axis, axis_labels[axis]) for axis, mode in enumerate(modes) if axis}
    for name, entries in ((modes[sample_axis], samples), ("replicates", replicates), ("groups", groups)):
        if entries is not None:
            design[name] = (sample_axis, entries)
    return replace(
        _unfold_array(values.transpose(axes), modes, axis_labels[0], design, origin),
        replicate=None if replicates is None else "replicates",
        group=None if groups is None else "groups",
        sample_mode=modes[sample_axis],
    )


def _read_xarray(array: Any, other_variables: Mapping[Any, Any], spec: DataSpec, origin: str) -> Measurements:
    """Convert a DataArray. The variables that `sample`, `replicate` and `group` do not name are covariates."""
    modes, sample, replicate, group = spec.modes, spec.sample, spec.replicate, spec.group
    dimensions = list(map(str, array.dims))
    _validate_array(array, dimensions, origin)
    variables = {str(name): item for name, item in {**other_variables, **array.coords}.items()}

    def get_labels(name: str) -> tuple[str, Iterable[Any]]:
        """Return a variable's dimension and values."""
        names = list(dict.fromkeys([*variables, *dimensions]))
        name = names[require_name(name, names, f"{origin}: there is no variable")]
        if name not in variables:
            return name, make_numbered_labels(name, array.sizes[name])
        if variables[name].ndim != 1 or variables[name].dims[0] not in dimensions:
            raise InputError(f"{origin}: '{name}' must run along one of the dimensions {format_quoted(dimensions)}.")
        return str(variables[name].dims[0]), variables[name].values

    roles = {name: get_labels(name) for name in (sample, replicate, group) if name}
    # Replicates may have a dimension of their own, which is then not a mode.
    has_extra_dimension = len(dimensions) > len(modes) if modes else len(dimensions) > 3 and replicate in dimensions
    replicate_dimensions = [roles[replicate][0]] if replicate and has_extra_dimension else []
    mode_dimensions = [dimension for dimension in dimensions if dimension not in replicate_dimensions]
    dimension_by_mode, notes = _match_dimensions(modes or mode_dimensions, mode_dimensions, origin)
    modes = [list(dimension_by_mode)[axis] for axis in _order_axes(list(dimension_by_mode), spec.feature_mode)]
    order = [*(dimension_by_mode[mode] for mode in modes), *replicate_dimensions]
    if any(dimension == order[0] for dimension, _ in roles.values()):
        raise InputError(f"{origin}: `sample`, `replicate` and `group` cannot run along the feature mode.")
    role_modes = [modes[order.index(name)] for name, _ in roles.values() if name not in replicate_dimensions]
    design = {mode: get_labels(dimension_by_mode[mode]) for mode in modes[1:]}
    if sample and roles[sample][0] not in replicate_dimensions:
        design[role_modes[0]] = roles[sample]
    design |= {name: roles[name] for name in (replicate, group) if name}
    axis_labels = {name: (order.index(dimension), labels) for name, (dimension, labels) in design.items()}
    measurements = _unfold_array(array.transpose(*order).values, modes, get_labels(order[0])[1], axis_labels, origin)
    is_replicate_on_mode = replicate and not replicate_dimensions
    if is_replicate_on_mode and measurements.design[role_modes[0]].nunique() == array.sizes[roles[str(replicate)][0]]:
        raise InputError(
            f"{origin}: no {role_modes[0]} has two replicates. Under `sample`, name the variable that says "
            "which sample each replicate is of."
        )
    sizes, covariates = {dimension: array.sizes[dimension] for dimension in order[1:]}, {}
    for name, item in variables.items():
        if item.ndim and set(item.dims) <= set(sizes) and not find_name(name, [*dimensions, *roles]):
            cells = item.variable.set_dims(sizes).values.ravel()
            covariates[name] = convert_to_covariate(pd.Categorical(list(map(format_label, cells))))
    return replace(
        measurements,
        covariates=pd.DataFrame(covariates, measurements.design.index, dtype=object),
        replicate=replicate,
        group=group,
        sample_mode=next(iter(role_modes), None),
        notes=tuple(notes),
    )


def _read_array_file(path: str, spec: DataSpec, sample_mode: str | None, sheet: Table | None) -> Measurements:
    """Read a .npy or MATLAB file. Its axes have no labels, unless `sheet` lists them."""
    with open_input(path, "a .npy array of numbers" if spec.kind == "npy" else "a MATLAB file") as file:
        # A memory map reads only the header, and never unpickles.
        values = np.asarray(open_memmap(file, mode="r")) if spec.kind == "npy" else _read_matlab(path, file, spec)
        modes = spec.modes or _make_default_modes(values.ndim)
        _validate_array(values, modes, path)  # before hashing, which reads the whole file
        sources = {path: hash_file(file)}
    labels = None if sheet is None else list(_iter_axis_labels(sheet, modes, values.shape, spec.order, path))
    measurements = read_array(values, sample_mode, path, modes=modes, labels=labels, feature_mode=spec.feature_mode)
    if sheet:
        names = format_quoted(sheet.find_columns(measurements.modes[1:]))
        measurements = measurements.add_notes(f"The array's {names} entries were labelled in order from the sheet.")
    return replace(measurements, sources=sources)


def _read_netcdf(path: str, spec: DataSpec) -> Measurements:
    import xarray

    with (
        open_input(path, "NetCDF") as file,
        xarray.open_dataset(file, decode_cf=False) as raw,
        warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning),
    ):
        name = _choose_tensor(raw.data_vars, spec, path)
        _validate_array(raw[name], list(map(str, raw[name].dims)), path)
        is_invalid = _find_invalid_cells(raw[name].load())
        try:
            decoded = xarray.decode_cf(raw, decode_timedelta=False)
        except ValueError:  # units such as "days since infection" name no date, so the numbers are kept
            decoded = xarray.decode_cf(raw, decode_timedelta=False, decode_times=False)
        tensor = decoded[name].where(~is_invalid) if is_invalid.any() else decoded[name]
        return replace(_read_xarray(tensor, decoded.data_vars, spec, path), sources={path: hash_file(file)})


def _make_default_modes(count: int) -> list[str]:
    return ["feature", "sample", "time", *make_numbered_labels("mode", count)[3:]][:count]


def _order_axes(modes: Sequence[str], feature_mode: str | None) -> list[int]:
    feature_axis = require_name(feature_mode, modes, "feature_mode: there is no mode") if feature_mode else 0
    return sorted(range(len(modes)), key=lambda axis: axis != feature_axis)


def _validate_array(values: Any, modes: Sequence[str], origin: str) -> None:
    """Validate the shape, type and size, none of which needs the cells to be read."""
    if values.ndim < 2 or 0 in values.shape:
        raise InputError(f"{origin}: the array's shape is {values.shape}. A tensor has three or more modes.")
    if len(modes) != values.ndim or find_duplicates(modes):
        raise InputError(f"{origin}: the array has {values.ndim} axes. Give each its own name under `modes`.")
    if values.dtype.kind not in "biuf":
        raise InputError(f"{origin}: the array holds {values.dtype}. Save it as real numbers.")
    require_tensor_memory(values.shape, modes, origin)


def _unfold_array(
    values: np.ndarray, modes: Sequence[str], features: Iterable[Any], design: Mapping[str, _AxisLabels], origin: str
) -> Measurements:
    indices, columns = np.indices(values.shape[1:]).reshape(values.ndim - 1, -1), {}
    for name, (axis, entries) in design.items():
        labels = pd.Categorical(list(map(format_label, entries)))
        if len(labels) != values.shape[axis]:
            raise InputError(f"{origin}: `{name}` needs {values.shape[axis]} labels, not {len(labels)}.")
        columns[name] = labels.take(indices[axis - 1])
    return Measurements(
        origin,
        modes,
        list(map(format_label, features)),
        values.reshape(len(values), -1),
        pd.DataFrame(columns),
        pd.DataFrame(index=range(indices.shape[1])),
        lambda index: f"{origin}[:, {', '.join(map(str, indices[:, index]))}]",
    )


def _match_dimensions(modes: Sequence[str], dimensions: list[str], origin: str) -> tuple[dict[str, str], list[str]]:
    """Map each mode to the dimension with its name, or else to the next unclaimed one. Also return notes."""
    matches = {mode: dimensions[indices[0]] for mode in modes if (indices := find_name(mode, dimensions))}
    renamed = [mode for mode in modes if mode not in matches]
    unclaimed = [dimension for dimension in dimensions if dimension not in matches.values()]
    if len(modes) != len(dimensions) or len(renamed) != len(unclaimed):
        raise InputError(f"{origin}: the dimensions are {format_quoted(dimensions)}. List each once under `modes`.")
    matches |= dict(zip(renamed, unclaimed, strict=True))
    notes = [f"The dimension '{matches[mode]}' was read as the mode '{mode}'." for mode in renamed]
    return {mode: matches[mode] for mode in modes}, notes


def _choose_tensor(arrays: Mapping[Any, Any], spec: DataSpec, path: str) -> str:
    names = [name for name, array in arrays.items() if array.ndim >= 3]
    if spec.min_mode_count == 2 and (spec.variable or not names):
        names += [name for name, array in arrays.items() if array.ndim == 2 and min(array.shape) > 1]
    if not names:
        raise InputError(f"{path}: no variable has three or more dimensions, as a tensor does.")
    if spec.variable:
        fields = [name for name in names if name.partition(".")[0] == spec.variable]  # of a struct
        names = fields or [names[require_name(spec.variable, names, f"{path}: there is no tensor")]]
    if len(names) > 1:
        raise InputError(f"{path}: choose one of {format_quoted(names)} with `variable`.")
    return names[0]


def _read_matlab(path: str, file: Path, spec: DataSpec) -> np.ndarray:
    import h5py
    import scipy.io

    if h5py.is_hdf5(file):  # saved with -v7.3, which reverses the axes
        with h5py.File(file) as store:
            arrays = dict(_iter_matlab_arrays(store))
            array = arrays[_choose_tensor(arrays, spec, path)]
            require_tensor_memory(array.shape[::-1], _make_default_modes(array.ndim), path)
            return array[()].T
    names = [spec.variable.partition(".")[0]] if spec.variable else None
    with suppress(TypeError):  # whosmat fails on a file that holds a MATLAB string
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(file)}
        names = names if names and names[0] in shapes else None
        for name in names or shapes:
            require_tensor_memory(shapes[name], _make_default_modes(len(shapes[name])), path)
    arrays = dict(_iter_matlab_arrays(scipy.io.loadmat(file, variable_names=names)))
    return arrays[_choose_tensor(arrays, spec, path)]


def _iter_matlab_arrays(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array with its name. The field of a struct, such as the Tensor Toolbox's, is named as "X.data"."""
    for name, item in variables.items():
        if getattr(item, "dtype", np.dtype(object)).names and item.size == 1:
            item = {field: item[field].item() for field in item.dtype.names}
        if name[0].isalpha() and isinstance(item, Mapping):
            yield from _iter_matlab_arrays(item, f"{prefix}{name}.")
        elif name[0].isalpha() and hasattr(item, "shape"):
            yield prefix + name, item


def _iter_axis_labels(
    sheet: Table, modes: Sequence[str], shape: tuple[int, ...], order: Mapping[str, Sequence[str]], path: str
) -> Iterator[Sequence[str]]:
    """Yield each axis's labels: those of the sheet's column with the mode's name, or else numbered ones."""
    columns = sheet.find_columns(modes)
    if not columns:
        raise InputError(f"{sheet.path}: no column is named after a mode. Add one of {format_quoted(modes[1:])}.")
    for mode, length in zip(modes, shape, strict=True):
        if mode not in columns:
            yield make_numbered_labels(mode, length)
            continue
        listed = strip_float_suffixes(sheet.read_labels(columns[mode]).categories.tolist())
        if len(listed) != length:
            raise InputError(
                f"{sheet.path}: there are {len(listed):,} labels of {mode}, and that axis of {path} has "
                f"{length:,} entries. Under `modes`, name the array's axes in their order."
            )
        labels = sort_labels(listed, mode, sheet.path, order.get(mode))
        if labels != listed and mode not in order:
            raise InputError(
                f"{sheet.path}: {path} has no labels, and the {mode} labels here are not sorted, so either order "
                f"may be the array's. List them as they lie in the array, under `order: {{{mode}: […]}}`."
            )
        yield labels


def _find_invalid_cells(raw: Any) -> np.ndarray:
    """Return a mask of the cells that are unwritten or out of range, which xarray does not decode as missing."""
    cells, attributes = raw.values, raw.attrs
    is_invalid = np.zeros(cells.shape, dtype=bool)
    if "_FillValue" not in attributes and (fill_value := _NETCDF_FILL_VALUES.get(cells.dtype.str[1:])):
        is_invalid |= cells == cells.dtype.type(fill_value)
    bounds = attributes.get("valid_range", (attributes.get("valid_min"), attributes.get("valid_max")))
    bounds = bounds.replace(",", " ").split() if isinstance(bounds, str) else bounds
    for bound, is_beyond in zip(bounds, (np.less, np.greater), strict=False):
        if bound is not None and "_Unsigned" not in attributes:
            # By the CF conventions, a floating-point bound on packed integers refers to the unpacked values.
            is_unpacked = cells.dtype.kind in "iu" and isinstance(bound, np.floating)
            scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
            is_invalid |= is_beyond(cells * scale + offset if is_unpacked else cells, float(bound))
    return is_invalid
