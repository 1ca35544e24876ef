"""Write model.nc, and read it in every format version up to `FORMAT_VERSION`."""

import io
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from rankpick.decomposition.model import FittedModel
from rankpick.decomposition.nuisance import FittedNuisance
from rankpick.exceptions import InputError
from rankpick.preprocessing import Pipeline
from rankpick.utils.storage import FORMAT_VERSION, check_format_version, sanitize_file_name, write_atomically

_SAMPLE_VARIABLES = ("sample_scores", "sample_score_variances", "sample_residual_rms")
_SAME_NAME_VARIABLES = ("reproducibility", "frequency", "status", "evidence", "has_time_profile", "presence_p")
# Variables by the field of FittedModel or FittedNuisance that they hold.
_FIELD_VARIABLES = {name: name for name in (*_SAMPLE_VARIABLES, *_SAME_NAME_VARIABLES)} | {
    "weights": "weight",
    "explained": "variation_explained",
    "members": "member",
    "median": "median_loading",
    "low": "interval_low",
    "high": "interval_high",
}
_NUISANCE_VARIABLES = {
    "effect_means": "fixed_effect_means",
    "coefficients": "fixed_effect_coefficients",
    "scales": "feature_scales",
}


def make_stored_mode_names(model: FittedModel) -> list[str]:
    """Make a name for each mode that is valid in file names and NetCDF, and unique among the stored variables."""
    reserved = {*model.component_table, *_FIELD_VARIABLES.values(), *_NUISANCE_VARIABLES.values()}
    reserved |= {"fixed_effect", "preprocessing"}
    names = []
    for mode in model.modes:
        name = sanitize_file_name(mode) or "mode"
        while reserved & (variables := {name.casefold(), f"{name.casefold()}_factors"}):
            name += "_"
        reserved |= variables
        names.append(name)
    return names


def write_model(model: FittedModel, path: str | Path) -> None:
    """Write a model to a NetCDF file, atomically."""
    stored = _encode_model(model)
    stored.attrs["blocks"] = json.dumps(list(model.block_models))
    for number, view in enumerate(model.block_models.values(), start=1):
        # NetCDF groups would inherit the root's dimensions, so a prefix that no mode name can have separates blocks.
        block, prefix = _encode_model(view), f"block{number}:"
        stored.update(block.rename({name: f"{prefix}{name}" for name in {*block.variables, *block.dims}}))
        stored.attrs |= {prefix + key: value for key, value in block.attrs.items()}
    # Serialize in memory: HDF5 crashes the process when the disk is full.
    # `to_netcdf` would also import Dask to choose a lock, which takes longer than the rest of this function.
    with xarray.backends.H5NetCDFStore.open(buffer := io.BytesIO(), mode="w", lock=False) as store:
        stored.dump_to_store(store)
    write_atomically(Path(path), buffer.getvalue())


def _encode_model(model: FittedModel) -> xarray.Dataset:
    names = make_stored_mode_names(model)
    variables: dict[Any, Any] = {key: ("component", column.to_numpy()) for key, column in model.component_table.items()}
    for name, labels, factor in zip(names, model.labels, model.factors, strict=True):
        variables[name] = name, np.array(labels, dtype=object)
        variables[f"{name}_factors"] = (name, "component"), factor
    variables |= {key: ((names[0], "component"), array) for key, array in model.feature_statistics.items()}
    variables["presence_p"] = "component", np.full(model.rank, model.presence_p)
    for key in _SAMPLE_VARIABLES:
        array = getattr(model, key)
        variables[key] = (names[model.sample_axis], "component")[: array.ndim], array
    if model.nuisance is not None:
        nuisance = {field.name: getattr(model.nuisance, field.name) for field in fields(model.nuisance)}
        dimensions = {"effect_means": "fixed_effect", "coefficients": (names[0], "fixed_effect"), "scales": names[0]}
        variables |= {key: (dimensions[name], nuisance.pop(name)) for name, key in _NUISANCE_VARIABLES.items()}
        state = {"nuisance": nuisance, "pipeline": model.pipeline and model.pipeline.to_state()}
        variables["preprocessing"] = (), np.array(json.dumps(state), dtype=object)
    attributes = {
        "format_version": FORMAT_VERSION,
        "rank": model.rank,
        "lambda": model.lam,
        "sample_axis": model.sample_axis,
        "noise_sd": model.noise_sd,
        "block_weight": model.block_weight,
        "modes": json.dumps(dict(zip(names, model.modes, strict=True))),
    }
    return xarray.Dataset(variables, attrs=attributes)


def read_model(path: str | Path, labels: bool = True) -> tuple[np.ndarray, list[Any]]:
    """Read the weights and factors in a model.nc.

    Parameters
    ----------
    path : str or Path
        The file, or a run's directory.
    labels : bool, default True
        Whether the factors are labelled DataFrames, as in TLViz, or arrays, as in TensorLy.

    Returns
    -------
    weights : ndarray of shape (rank,)
    factors : list of DataFrame or ndarray of shape (n_labels, rank)
        One for each mode. The columns of a DataFrame are the component numbers, from 1.
    """
    model = load_model(path)
    return model.weights, list(model.loadings.values()) if labels else model.factors


def load_model(path: str | Path) -> FittedModel:
    """Load a stored model.

    Parameters
    ----------
    path : str or Path
        A run's directory, or its model.nc.

    Returns
    -------
    FittedModel
        With `loadings`, `members`, `robust` and `transform`. A model of format version 1 cannot `transform`.

    Raises
    ------
    InputError
        If the file is not a complete model, or its `format_version` is newer than this release's.
    """
    path = Path(path).expanduser()
    path = next((file for file in (path / "model" / "model.nc", path / "model.nc") if file.is_file()), path)
    if not path.is_file():
        raise InputError(f"{path} is not a file. A run stores its model in model/model.nc.")
    try:
        stored = xarray.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a readable NetCDF file: {error}") from error
    if "format_version" in stored.attrs:
        check_format_version(int(stored.attrs["format_version"]), path)
    if missing := {"format_version", "modes"} - stored.attrs.keys():
        raise InputError(f"{path} is not a rankpick model: it has no attribute '{min(missing)}'.")
    try:
        return _decode_model(stored)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path}: the stored model is incomplete or damaged. Rerun its params file.") from error


def _extract_block(stored: xarray.Dataset, prefix: str) -> xarray.Dataset:
    """Return the variables and attributes whose names start with `prefix`, without it."""
    names = {name: str(name).removeprefix(prefix) for name in stored.variables if str(name).startswith(prefix)}
    block = stored[list(names)].rename(names)
    block.attrs = {key.removeprefix(prefix): value for key, value in stored.attrs.items() if key.startswith(prefix)}
    return block


def _make_default_fields(stored: xarray.Dataset, sample_factor: np.ndarray) -> dict[str, np.ndarray]:
    """Return neutral values for the fields that format version 1 lacks. Release 0.1.0 also lacks `status`."""
    robust, mean_profile, weights = (stored[key].to_numpy() for key in ("robust", "mean_profile", "weight"))
    return {
        "status": np.select([robust, mean_profile], ["result", "mean_profile"], "unstable"),
        "evidence": np.where(robust, "replication", ""),
        "has_time_profile": np.ones(len(weights), dtype=bool),
        "presence_p": np.full(len(weights), np.nan),
        "sample_scores": sample_factor * weights,
        "sample_score_variances": np.full(sample_factor.shape, np.nan),
        "sample_residual_rms": np.full(len(sample_factor), np.nan),
    }


def _decode_model(stored: xarray.Dataset) -> FittedModel:
    modes = json.loads(stored.attrs["modes"])
    sample_axis = int(stored.attrs.get("sample_axis", 1))  # format version 1 does not record it
    factors = [stored[f"{name}_factors"].to_numpy() for name in modes]
    arrays: dict[str, Any] = _make_default_fields(stored, factors[sample_axis])
    arrays |= {name: stored[key].to_numpy() for name, key in _FIELD_VARIABLES.items() if key in stored.data_vars}
    pipeline = nuisance = None
    if "preprocessing" in stored.data_vars:
        state = json.loads(stored["preprocessing"].item())
        pipeline = state["pipeline"] and Pipeline.from_state(state["pipeline"])
        settings: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in state["nuisance"].items()
        }
        settings |= {name: stored[key].to_numpy() for name, key in _NUISANCE_VARIABLES.items()}
        nuisance = FittedNuisance(**settings)
    return FittedModel(
        modes=tuple(modes.values()),
        labels=tuple(tuple(stored[name].to_numpy().tolist()) for name in modes),
        sample_axis=sample_axis,
        factors=factors,
        lam=float(stored.attrs["lambda"]),
        noise_sd=float(stored.attrs.get("noise_sd", np.nan)),
        pipeline=pipeline,
        nuisance=nuisance,
        block_weight=float(stored.attrs.get("block_weight", 1)),
        block_models={
            name: _decode_model(_extract_block(stored, f"block{number}:"))
            for number, name in enumerate(json.loads(stored.attrs.get("blocks", "[]")), start=1)
        },
        **arrays,
    )
