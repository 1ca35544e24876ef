"""BIOM and AnnData: a matrix with its own tables of samples and features. Single cells are summed in blocks."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from itertools import compress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankpick.config.data import DataSpec
from rankpick.exceptions import InputError
from rankpick.io import checks
from rankpick.io.dataset import Measurements, ReadOptions
from rankpick.io.formats import convert_frame, get_source_name, hash_file, open_input
from rankpick.io.labels import match_names, require_name
from rankpick.io.libraries import encode_libraries, merge_libraries, pool_values
from rankpick.io.numerals import mask_missing_values
from rankpick.io.sample_sheet import SampleSheet, parse_name
from rankpick.io.table import Table, encode_column, find_ignored, require_ignored
from rankpick.utils.resources import require_tensor_memory
from rankpick.utils.text import format_count, format_quoted

_BLOCK_CELLS = 1 << 24
_COUNT_LAYERS = ("counts", "raw_counts", "raw")


class _Layer(NamedTuple):
    matrix: Any  # libraries × features: dense, sparse or on disk
    features: pd.DataFrame


def read_annotated(
    source: Any, spec: DataSpec, sample_mode: str, sheet: SampleSheet | None, options: ReadOptions
) -> Measurements:
    """Read a BIOM file, an .h5ad file or an AnnData object, joined to `sheet` and aggregated as `spec` says."""
    path = get_source_name(source)
    with ExitStack() as stack:
        if isinstance(source, str):
            file = stack.enter_context(open_input(path, "a BIOM or AnnData file"))
            is_biom = file.suffix.lower() == ".biom"
            observations, layers = _open_biom(path, file) if is_biom else _open_h5ad(path, file, stack)
        else:
            observations, layers = source.obs, _get_layers(source)
        layer, notes = _choose_layer(layers, spec, options.preprocess.logarithm, path)
        index_name = observations.index.name
        index_name = index_name if index_name and index_name not in observations else "library_name"
        table = convert_frame(observations.rename_axis(index_name), path)
        if options.strict:
            require_ignored(spec.ignore, encode_column(table.columns[0]).tolist(), path)
        measurements = _describe_libraries(table, spec, sample_mode, sheet).add_notes(*notes)
        measurements = _read_values(measurements, layer, table, spec)
        sources = {path: hash_file(file)} if isinstance(source, str) else {}
    return replace(measurements, sources=sources | measurements.sources)


def _import_optional(module: str, package: str, path: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{path}: reading this file needs another package. Run: pip install {package}") from None


def _open_biom(path: str, file: Path) -> tuple[pd.DataFrame, dict[str, _Layer]]:
    table = _import_optional("biom", "biom-format", path).load_table(str(file))
    samples, features = (
        pd.DataFrame(list(map(dict, table.metadata(axis=axis) or [])), table.ids(axis))
        for axis in ("sample", "observation")
    )
    features = features.map(lambda cell: "; ".join(map(str, cell)) if isinstance(cell, list | tuple) else cell)
    return samples, {"X": _Layer(table.matrix_data.T, features)}


def _open_h5ad(path: str, file: Path, stack: ExitStack) -> tuple[pd.DataFrame, dict[str, _Layer]]:
    """Open the matrices lazily. `read_h5ad(backed="r")` would load every layer."""
    import h5py

    reader = _import_optional("anndata", "anndata", path).io
    store = stack.enter_context(h5py.File(file))

    def open_layer(item: Any, features: pd.DataFrame) -> _Layer:
        return _Layer(item if isinstance(item, h5py.Dataset) else reader.sparse_dataset(item), features)

    features = reader.read_elem(store["var"])
    items = {"X": store.get("X"), **store.get("layers", {})}
    layers = {name: open_layer(item, features) for name, item in items.items() if item is not None}
    if "raw/X" in store:
        layers.setdefault("raw", open_layer(store["raw/X"], reader.read_elem(store["raw/var"])))
    return reader.read_elem(store["obs"]), layers


def _get_layers(annotated: Any) -> dict[str, _Layer]:
    matrices = {"X": annotated.X, **annotated.layers}
    layers = {name: _Layer(matrix, annotated.var) for name, matrix in matrices.items() if name and matrix is not None}
    if annotated.raw is not None:
        layers.setdefault("raw", _Layer(annotated.raw.X, annotated.raw.var))
    return layers


def _choose_layer(
    layers: dict[str, _Layer], spec: DataSpec, transform: str | None, path: str
) -> tuple[_Layer, list[str]]:
    """Return the layer `variable`, or else X, unless counts are needed and only another layer has them."""

    def read_first_block(name: str) -> np.ndarray:
        return _densify(next(_iter_blocks(layers[name].matrix, 1 << 20))[2]).T

    def has_counts(name: str) -> bool:
        values = read_first_block(name)
        return not ((values < 0) | (values % 1 > 0)).any()

    names, name, reason = list(layers), spec.variable or "X", ""
    if not spec.variable and (transform or spec.aggregate == "sum") and not ("X" in layers and has_counts("X")):
        name = next((name for name in _COUNT_LAYERS if name in layers and has_counts(name)), "X")
        reason = "" if name == "X" else ", since X does not hold counts"
    name = names[require_name(name, names, f"{path}: `variable` names a layer, and there is no")]
    checks.check_logged_values(read_first_block(name), transform, path)  # a sum of logarithms is not recognizable
    note = f"The matrix '{name}' of {Path(path).name} was read{reason}. Hint: `variable` chooses another layer."
    return layers[name], [note] if len(names) > 1 else []


def _iter_blocks(matrix: Any, cell_count: int) -> Iterator[tuple[slice, slice, Any]]:
    """Yield blocks of about `cell_count` cells along the axis in which the matrix is stored."""
    axis = int(getattr(matrix, "format", None) == "csc")
    step = max(1, cell_count // max(1, matrix.shape[1 - axis]))
    for start in range(0, matrix.shape[axis], step):
        block = slice(start, min(start + step, matrix.shape[axis]))
        rows, columns = (slice(None), block) if axis else (block, slice(None))
        yield rows, columns, matrix[rows, columns]


def _densify(block: Any) -> np.ndarray:
    return block.toarray() if hasattr(block, "toarray") else np.asarray(block)


def _describe_libraries(table: Table, spec: DataSpec, sample_mode: str, sheet: SampleSheet | None) -> Measurements:
    """Return the labels of each row of `table`, whose first column has the library names, with no features yet."""
    path, names = table.path, encode_column(table.columns[0]).tolist()
    is_kept = np.ones(len(names), dtype=bool)
    is_kept[list(find_ignored(spec.ignore, names))] = False
    if spec.columns:
        design = pd.DataFrame([parse_name(spec.columns, name) for name in names])
        if unmatched := list(compress(names, is_kept & design.isna().all(axis=1))):
            quoted = format_quoted(unmatched)
            raise InputError(f"{path}: `columns` does not match {quoted}. Correct it, or list them under `ignore`.")
    elif len(table.names) < 2 and sheet is None:
        raise InputError(f"{path}: the file does not describe its samples. Give `samples` or `columns`.")
    else:
        own_names = table.find_columns(spec.design_names) if sheet else spec.design_names
        design = table.read_design({name: table.find_column(name) for name in own_names})
    id_column = sheet.find_data_column(table, table.find_columns(design.columns).values()) if sheet else None
    measurements = Measurements(
        path,
        spec.modes or (),
        [],
        np.empty((0, len(names))),
        design,
        pd.DataFrame(index=design.index),
        lambda index: f"{path}, sample '{names[index]}'",
        names=table.read_ids(id_column or 0),
        category_orders=table.category_orders,
        group=spec.get_role_column("group"),
        sample_mode=sample_mode,
    ).select_libraries(is_kept)
    return sheet.join(measurements, spec.exclude, note_unused=not spec.has_many_files) if sheet else measurements


def _read_values(measurements: Measurements, layer: _Layer, table: Table, spec: DataSpec) -> Measurements:
    """Read the matrix, aggregating repeated libraries block by block, and add the covariates in `table`."""
    path, design = table.path, measurements.design
    names = pd.Series(measurements.names)
    is_excluded = names.map(match_names(spec.exclude)).astype(bool)
    if spec.aggregate:
        if (is_blank := (design == "").any(axis=1) & ~is_excluded).any() and not is_blank.all():
            note = f"Left out for a blank label: {format_count(int(is_blank.sum()), 'cell')}."
            measurements = measurements.select_libraries(~is_blank.to_numpy()).add_notes(note)
        groups = encode_libraries(measurements.design.assign(_excluded=names.where(is_excluded, "")))
    else:
        groups = np.arange(len(design))
        if len(design) > 2 * len(design.drop_duplicates()) and not spec.bin:
            raise InputError(
                f"{path}: the {len(design):,} observations have only {len(design.drop_duplicates()):,} combinations of "
                f"{format_quoted(design.columns)}. If they are single cells, set `aggregate: sum` under `data` for "
                "pseudobulk. If they are replicates, say which is which with `replicate`."
            )
    features = [str(name).strip() for name in layer.features.index]
    group_count, rows = int(groups.max()) + 1, measurements.design.index.to_numpy()
    require_tensor_memory((len(features), group_count), [measurements.modes[0], "samples"], path)

    row_groups = np.full(len(table), group_count)  # rows that were left out form a last group, which is dropped
    row_groups[rows] = groups
    blocks = _iter_blocks(layer.matrix, _BLOCK_CELLS)
    if spec.missing_values:
        blocks = ((*block[:2], mask_missing_values(_densify(block[2]), spec.missing_values)) for block in blocks)
    weights = np.ones(len(table)) if spec.aggregate == "mean" else None
    values = pool_values(blocks, row_groups, len(features), weights)[:, :group_count]
    merged = merge_libraries(measurements, groups, values)

    kept_rows = merged.design.index.to_numpy()
    first_rows = np.arange(len(table))
    first_rows[rows] = kept_rows[groups]
    is_known = match_names([*merged.covariates, *spec.design_names])
    columns = [column for column in table.find_named_columns() if not is_known(table.names[column])]
    columns = [column for column in columns if table.is_constant_within(column, first_rows)]
    annotation = convert_frame(layer.features.reset_index(drop=True), path).to_frame()
    return replace(
        merged,
        features=features,
        covariates=merged.covariates.join(table.to_frame(columns, kept_rows).set_axis(kept_rows)),
        annotation=annotation.set_axis(features) if len(annotation.columns) else None,
    )
