"""Arranging `Measurements` as a `Dataset`, with each mode's labels in order."""

from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import groupby, pairwise

import numpy as np
import pandas as pd

from rankpick.exceptions import InputError
from rankpick.io import checks
from rankpick.io.dataset import Dataset, Measurements
from rankpick.io.labels import (
    LabelMatcher,
    find_name,
    find_spelling_variants,
    has_derivable_order,
    require_name,
    sort_labels,
)
from rankpick.io.libraries import pool_bins
from rankpick.io.numerals import is_time_mode
from rankpick.utils.resources import require_tensor_memory
from rankpick.utils.text import format_quoted, suggest_name


def assemble_dataset(measurements: Measurements) -> Dataset:
    """Pool the visits in each bin, and arrange the libraries as a tensor in which each cell is given once."""
    measurements = pool_bins(measurements)
    modes, origin, design = tuple(measurements.modes), measurements.origin, measurements.design
    sample_mode, group = str(measurements.sample_mode), measurements.group
    if measurements.strict:
        checks.reject_unique_ids(design[list(modes[1:])], origin)
    checks.require_one_group_per_sample(measurements, sample_mode)

    axes, notes = {}, list(measurements.notes)
    for name in [*modes[1:], *filter(None, [measurements.replicate])]:
        axes[name] = design[name].astype("category").cat.set_categories(_order_labels(measurements, name, notes)).array
    samples = axes[sample_mode]
    replicates = axes.pop(measurements.replicate) if measurements.replicate else None
    axes[sample_mode], first_libraries = _encode_entries(samples, replicates)

    shape = tuple(len(labels.categories) for labels in axes.values())
    require_tensor_memory((len(measurements.features), *shape), modes, origin)
    positions = np.ravel_multi_index([labels.codes for labels in axes.values()], shape)
    if pairs := checks.find_repeated_positions(positions):
        locations = [" and ".join(measurements.locate(design.index[index]) for index in pair) for pair in pairs]
        raise checks.make_repeat_error(design.iloc[[first for first, _ in pairs]], locations, design, sample_mode)
    id_columns, all_positions = measurements.get_id_columns(), range(np.prod(shape))
    annotation, depth = measurements.annotation, measurements.depth
    if annotation is not None:
        annotation = annotation.groupby(level=0).first().reindex(pd.Index(measurements.features, name=modes[0]))
    dataset = Dataset(
        _scatter_columns(measurements.values, positions, shape),
        modes,
        (tuple(measurements.features), *(tuple(labels.categories.tolist()) for labels in axes.values())),
        modes.index(sample_mode),
        samples=tuple(samples[first_libraries]),
        replicates=None if replicates is None else tuple(replicates[first_libraries]),
        groups=tuple(design[group].iloc[first_libraries]) if group else None,
        notes=tuple(notes),
        credit=measurements.credit,
        sources=measurements.sources,
        preprocess=measurements.preprocess,
        covariates=measurements.covariates.set_axis(positions).reindex(all_positions),
        depth=None if depth is None else _scatter_columns(depth[None], positions, shape)[0],
        ids=id_columns[0].set_axis(positions).reindex(all_positions) if id_columns else None,
        group_name="group" if group in (None, "groups") else str(group),
        steps=measurements.steps,
        transform_details=measurements.transform_details,
        annotation=annotation,
    ).drop_empty_slices()
    checks.reject_spelling_variants(dataset, origin)
    notes = [*dataset.notes, *checks.describe_design(dataset), *checks.describe_sparse_labels(dataset)]
    notes += checks.describe_irregular_visits(design[list(modes[1:])], sample_mode)
    return replace(dataset, notes=tuple(notes), independent_unit=_resolve_independent_unit(dataset, measurements))


def _order_labels(measurements: Measurements, mode: str, notes: list[str]) -> Sequence[str]:
    """Order a mode's labels by `order`, else by their values, else as the input has them. May append to `notes`."""
    labels, origin = measurements.design[mode].unique().tolist(), measurements.origin
    is_nominal = mode in (measurements.sample_mode, measurements.replicate)
    if mode in measurements.order or is_nominal or has_derivable_order(labels):
        return sort_labels(labels, mode, origin, measurements.get_order(mode, labels))
    for name, categories in measurements.category_orders.items():
        if find_name(mode, [name]) and (LabelMatcher(categories).find(labels) >= 0).all():
            return sort_labels(labels, mode, origin, categories)
    listed = None if measurements.label_origins.get(mode) == "path" else _find_listed_order(measurements, mode)
    if not is_time_mode(mode):
        return listed or sort_labels(labels, mode, origin)
    if listed is None and measurements.strict:
        raise InputError(
            f"{origin}: the order of the {mode} labels {format_quoted(labels)} cannot be derived from them, and the "
            f"samples do not list them in one order. List them under `order: {{{mode}: […]}}`."
        )
    listed = listed or labels
    alphabetical = ", which may only have been sorted" if listed == sort_labels(labels, mode, origin) else ""
    notes.append(
        f"The {mode} labels are in the order of the input{alphabetical}: {format_quoted(listed, 12)}. "
        "Hint: `order`, under `data`, sets another."
    )
    return listed


def _find_listed_order(measurements: Measurements, mode: str) -> list[str] | None:
    """Return the one order of a mode's labels that agrees with every sample's rows, or None."""
    design = measurements.design.astype(str)
    if measurements.sheet_rows is not None and measurements.label_origins.get(mode) == "sheet":
        design = design.iloc[np.argsort(measurements.sheet_rows.to_numpy(), kind="stable")]
    runs = [label for label, _ in groupby(design[mode])]
    if len(runs) == len(set(runs)):
        return runs
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(runs, ()))
    sequences = design.groupby([name for name in design if name != mode], sort=False)[mode].agg(tuple)
    edges = {edge for sequence in set(sequences) for edge in pairwise(dict.fromkeys(sequence))}
    for earlier, later in edges:
        sorter.add(later, earlier)
    try:
        order = list(sorter.static_order())
    except CycleError:
        return None
    return order if edges.issuperset(pairwise(order)) else None  # otherwise several orders are possible


def _resolve_independent_unit(dataset: Dataset, measurements: Measurements) -> str | None:
    """Return the covariate that `independent_unit` names, after checking that each sample has one value."""
    name, origin, mode = measurements.independent_unit, measurements.origin, dataset.modes[dataset.sample_axis]
    names = [*dataset.libraries.columns, *([dataset.group_name] if dataset.groups else [])]
    if name is None or find_name(name, [mode]) or not (measurements.strict or find_name(name, names)):
        return None
    if not find_name(name, names):
        raise InputError(
            f"{origin}: `independent_unit` must name a covariate of each {mode} in the data or their sample sheet, and "
            f"'{name}' is not one. {suggest_name(name, [*names, mode])} If it is a column of `metadata`, give that "
            "file as `samples` under `data`, or add the column to the sample sheet."
        )
    name = names[require_name(name, names, f"{origin}: `independent_unit`: there is no column")]
    if name in dataset.libraries:
        entries = dataset.libraries.index.get_level_values(mode)
        samples = pd.Series(dataset.samples, dataset.labels[dataset.sample_axis])
        counts = dataset.libraries[name].groupby(samples[entries].to_numpy()).nunique()
        for problem, mask in (("no", counts == 0), ("more than one", counts > 1)):
            if quoted := format_quoted(counts.index[mask]):
                raise InputError(f"{origin}: `independent_unit`: {mode} {quoted} has {problem} {name}. Give each one.")
    units = replace(dataset, independent_unit=name).units
    if variants := find_spelling_variants(units):
        raise InputError(f"{origin}: the {name} values {format_quoted(variants)} look like one unit. Spell it one way.")
    if measurements.strict and len(set(units)) < 2:
        raise InputError(f"{origin}: `independent_unit`: every {mode} has the same {name}, so none can be held out.")
    return name


def _encode_entries(samples: pd.Categorical, replicates: pd.Categorical | None) -> tuple[pd.Categorical, np.ndarray]:
    """Return each library's entry on the sample axis, and the first library of each entry."""
    if replicates is None:
        return samples, np.unique(samples.codes, return_index=True)[1]
    pairs = samples.codes.astype(np.int64) * len(replicates.categories) + replicates.codes
    _, first_libraries, codes = np.unique(pairs, return_index=True, return_inverse=True)
    labels = [f"{samples[index]} ({replicates[index]})" for index in first_libraries]
    return pd.Categorical.from_codes(codes, labels), first_libraries


def _scatter_columns(columns: np.ndarray, positions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Reshape rows × libraries to rows × `shape`, with each library at its flat position and NaN elsewhere."""
    indices = np.full(np.prod(shape), -1)
    indices[positions] = np.arange(len(positions))
    scattered = columns.take(indices, axis=1)
    scattered[:, indices < 0] = np.nan
    return scattered.reshape(len(columns), *shape)
