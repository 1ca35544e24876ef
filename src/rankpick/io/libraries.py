"""Excluding libraries, aggregating repeated libraries and features, and pooling irregular visits into bins."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from rankpick.config.data import find_duplicates
from rankpick.exceptions import InputError
from rankpick.io.checks import AGGREGATE_REMEDY
from rankpick.io.dataset import Measurements
from rankpick.io.formats import read_frame
from rankpick.io.labels import LabelMatcher, find_name, format_unmatched, require_name
from rankpick.io.numerals import NUMBER, parse_positions, parse_quantities
from rankpick.io.sample_sheet import keep_consistent_values
from rankpick.utils.text import format_count, format_quoted, suggest_name

_FEW_CELLS = 10
_VERBS = {"sum": "summed", "mean": "averaged"}


def exclude_libraries(measurements: Measurements, exclude: Sequence[str]) -> Measurements:
    if not exclude:
        return measurements
    origin, aliases = measurements.origin, _list_aliases(measurements)
    matchers = [LabelMatcher(names) for names in aliases]
    is_excluded = np.zeros(len(measurements.design), dtype=bool)
    for name in exclude:
        exact = (matcher for matcher in matchers if name in matcher.labels)
        inexact = (matcher for matcher in matchers if matcher.find([name], f"{origin}: `exclude`")[0] >= 0)
        if matcher := next(exact, None) or next(inexact, None):
            is_excluded |= np.array(matcher.labels, dtype=object) == matcher.labels[matcher.find([name])[0]]
        elif measurements.strict:
            suggestion = suggest_name(name, dict.fromkeys(alias for names in aliases for alias in names))
            raise InputError(f"{origin}: `exclude` lists '{name}', which is no library or sample. {suggestion}")
    if is_excluded.all():
        raise InputError(f"{origin}: `exclude` leaves no library. Remove some of its entries.")
    count = format_count(int(is_excluded.sum()), "library", "libraries")
    step = f"Excluded before any other step: {format_quoted(exclude, 50)} ({count})."
    return measurements.select_libraries(~is_excluded).add_step(step)


def _list_aliases(measurements: Measurements) -> list[pd.Series]:
    """Return the ways to name libraries in order of precedence, each as a name for every library."""
    design, sample_mode = measurements.design.astype(str), str(measurements.sample_mode)
    entries = [design[sample_mode]]
    if measurements.replicate:
        entries.append(design[sample_mode] + " (" + design[measurements.replicate] + ")")
    aliases = [*entries] if measurements.names is None else [measurements.names, *entries]
    for entry in entries:
        labels = design.assign(**{sample_mode: entry})[list(measurements.modes[1:])].to_numpy().tolist()
        aliases += [pd.Series(map(separator.join, labels)) for separator in (" / ", "/", "_", "-")]
    return [*aliases, *measurements.get_id_columns()]


def encode_libraries(design: pd.DataFrame) -> np.ndarray:
    """Number the distinct rows of `design` from 0 in order of appearance. `groupby` is slower on millions of rows."""
    codes = np.zeros(len(design), dtype=np.int64)
    for _, labels in design.astype("category").items():
        codes = pd.factorize(codes * (len(labels.cat.categories) + 1) + labels.array.codes)[0]
    return codes


def pool_values(
    blocks: Iterable[tuple[slice, slice, Any]], groups: np.ndarray, feature_count: int, weights: np.ndarray | None
) -> np.ndarray:
    """Return the features × groups sums, or with `weights` the means, of the libraries. Missing values are skipped.

    `blocks` are the (library slice, feature slice, dense or sparse block) of a libraries × features matrix.
    """
    from scipy.sparse import csc_array, issparse

    library_weights = np.ones(len(groups)) if weights is None else weights.astype(float)
    indicator = csc_array((library_weights, (groups, np.arange(len(groups)))))
    totals = np.zeros((indicator.shape[0], feature_count))
    observed = np.broadcast_to(indicator.sum(axis=1)[:, None], totals.shape)
    for libraries, features, block in blocks:
        rows = np.unique(groups[libraries])
        block_indicator = indicator[:, libraries].tocsr()[rows]
        if issparse(block) and np.isnan(block.data).any():
            block = block.toarray()
        if issparse(block):
            sums = (block_indicator @ block).tocoo()
            totals[:, features][rows[sums.row], sums.col] += sums.data
            continue
        if (is_missing := np.isnan(block)).any():
            observed = observed if observed.flags.writeable else observed.copy()
            observed[rows, features] -= block_indicator @ is_missing
            block = np.where(is_missing, 0, block)
        totals[rows, features] += block_indicator @ block
    totals[observed == 0] = np.nan
    return (totals if weights is None else np.divide(totals, observed, out=totals)).T


def merge_libraries(measurements: Measurements, groups: np.ndarray, values: np.ndarray) -> Measurements:
    """Keep one library for each of `groups`, with the aggregated `values` and the covariates that are consistent."""
    counts = np.bincount(groups, measurements.cell_counts).astype(int)
    merged = measurements.select_libraries(~pd.Index(groups).duplicated())
    index = merged.design.index
    covariates = keep_consistent_values(measurements.covariates, groups).dropna(axis=1, how="all").set_axis(index)
    return replace(merged, values=values, covariates=covariates, cell_counts=pd.Series(counts, index))


def aggregate_libraries(measurements: Measurements, method: str, min_cells: int | None) -> Measurements:
    """Sum or average the runs or cells that have the same labels, and drop libraries with fewer than `min_cells`."""
    groups = encode_libraries(measurements.design)
    weights = np.ones(len(groups)) if measurements.cell_counts is None else measurements.cell_counts.to_numpy()
    counts = np.bincount(groups, weights)
    if len(counts) < len(groups):
        blocks = [(slice(None), slice(None), measurements.values.T)]
        values = pool_values(blocks, groups, len(measurements.features), weights if method == "mean" else None)
        measurements = merge_libraries(measurements, groups, values)
    if counts.max() > 1:
        libraries = format_count(len(counts), "library", "libraries")
        step = f"Cells or runs with the same labels were {_VERBS[method]}: {int(counts.sum()):,} gave {libraries}."
        measurements = replace(measurements, names=None).add_step(step)
    is_small = counts < (min_cells or _FEW_CELLS)
    small_count = format_count(int(is_small.sum()), "library", "libraries")
    if min_cells and is_small.all():
        raise InputError(f"{measurements.origin}: `min_cells` leaves no library. The largest has {counts.max():g}.")
    if min_cells and is_small.any():
        step = f"Treated as missing for having fewer than {min_cells:,} cells: {small_count}."
        return measurements.select_libraries(~is_small).add_step(step)
    if is_small.any() and np.median(counts) >= _FEW_CELLS:
        note = f"Fewer than {_FEW_CELLS} cells are in {small_count}. Hint: `min_cells` treats such ones as missing."
        return measurements.add_notes(note)
    return measurements


def aggregate_features(files: list[Measurements], method: str | None, annotation: Any) -> list[Measurements]:
    """Sum or average each file's features that share a label. Without a `method`, such features are an error."""
    sources: dict[str, str] = {}
    mode, results = files[0].modes[0], []
    frame = read_frame(annotation, [mode], sources) if method and annotation is not None else None
    for file in files:
        original_count = len(file.features)
        if method:
            file = _map_features(replace(file, sources=file.sources | sources), frame)
        if len(set(file.features)) < len(file.features):
            if not method:
                duplicates = format_quoted(find_duplicates(file.features))
                raise InputError(f"{file.origin}: the features {duplicates} repeat. {AGGREGATE_REMEDY}")
            codes, labels = pd.factorize(pd.Series(file.features))
            grouped = pd.DataFrame(file.values, copy=False).groupby(codes)
            values = grouped.mean() if method == "mean" else grouped.sum(min_count=1)
            step = (
                f"Features with the same {mode} label were {_VERBS[method]}: {original_count:,} gave {len(labels):,}."
            )
            file = replace(file, features=labels.tolist(), values=values.to_numpy()).add_step(step)
        results.append(file)
    return results


def _map_features(measurements: Measurements, annotation: pd.DataFrame | None) -> Measurements:
    """Relabel the features by the column named after their mode, if `annotation` or else the file's own has one."""
    mode = measurements.modes[0]
    if (annotation is None or not find_name(mode, list(annotation))) and measurements.annotation is not None:
        annotation = measurements.annotation.reset_index(names="")
    if annotation is None or not (columns := find_name(mode, list(annotation))):
        return measurements
    target = annotation.columns[columns[0]]
    matcher = LabelMatcher(measurements.features)
    # OrthoFinder lists all of a species' genes in one cell.
    ids = {name: cells.dropna().astype(str).str.split(r"\s*[,;]\s*").explode() for name, cells in annotation.items()}
    matches = {name: matcher.find(cells) for name, cells in ids.items()}
    source = max([target, *matches], key=lambda name: len(set(matches[name].tolist()) - {-1}))
    if (matches[source] < 0).all():
        examples = format_unmatched(matcher.labels, ids[annotation.columns[0]], "the annotation")
        raise InputError(f"{measurements.origin}: no feature has a '{target}' in the annotation. {examples}")
    if source == target:
        return measurements
    pairs = pd.DataFrame({"feature": matches[source], "label": annotation[target][ids[source].index].to_numpy()})
    pairs = pairs[pairs["feature"] >= 0].dropna().drop_duplicates()
    labels = pairs.drop_duplicates("feature", keep=False).set_index("feature")["label"]
    labels = labels.reindex(matcher.find(measurements.features))
    if labels.isna().all():
        raise InputError(f"{measurements.origin}: no feature has exactly one '{target}' in the annotation.")
    if (is_unmapped := labels.isna().to_numpy()).any():
        examples = format_quoted(compress(measurements.features, is_unmapped), 3)
        note = f"Left out because the annotation gives them no {target}, or several: {examples}."
        measurements = measurements.select_features(~is_unmapped).add_notes(note)
    return replace(measurements, features=labels.dropna().tolist(), annotation=None)


def assign_bins(measurements: Measurements, bins: Mapping[str, Sequence[float]]) -> Measurements:
    """Record each visit's bin in `measurements.bins`, and drop the visits outside all bins."""
    modes = [mode for mode in measurements.modes[1:] if mode != measurements.sample_mode]
    for name, edges in bins.items():
        mode = modes[require_name(name, modes, "bin: beside the features and the samples, there is no mode")]
        labels = _compute_bins(measurements, mode, np.array(edges))
        measurements = replace(measurements, bins=pd.concat([measurements.bins, labels], axis=1))
        numbers = ", ".join(f"{edge:.10g}" for edge in edges)
        step = f"The {mode} values were put in bins {'with the edges' if len(edges) > 1 else 'of width'} {numbers}"
        if (is_outside := labels.isna().to_numpy()).any():
            measurements = measurements.select_libraries(~is_outside)
            step += f", which left out {format_count(int(is_outside.sum()), 'visit')} beyond them"
        measurements = measurements.add_step(f"{step}.")
    return measurements


def _compute_bins(measurements: Measurements, mode: str, edges: np.ndarray) -> pd.Series:
    """Return each visit's bin label, or NaN. One edge is a width. The last of several bins includes both edges."""
    codes, labels = pd.factorize(measurements.design[mode].astype(str))
    positions = parse_positions(labels.tolist(), measurements.training_labels.get(mode, ()))
    if positions is None:
        invalid = [label for label in labels if parse_quantities([label]) is None] or labels
        raise InputError(
            f"{measurements.origin}: `bin` needs every {mode} to be a number, a duration or a date such as "
            f"2024-01-31, and the labels include {format_quoted(invalid, 3)}."
        )
    if len(edges) > 1:
        indices = np.clip(np.searchsorted(edges, positions, side="right") - 1, 0, len(edges) - 2)
        bounds = edges[np.c_[indices, indices + 1]]
    else:
        indices = np.floor((positions / edges).round(9))  # 0.3 / 0.1 is just under 3
        bounds = edges * np.c_[indices, indices + 1]
    names = pd.Series([f"{low:.10g}–{high:.10g}" for low, high in bounds], name=mode)
    if len(edges) > 1:
        names = names.where((positions >= edges[0]) & (positions <= edges[-1]))
    if names.nunique() < (2 if measurements.strict else 1):
        raise InputError(
            f"{measurements.origin}: `bin` leaves fewer than two bins of {mode} with data. Its values run from "
            f"{positions.min():g} to {positions.max():g}."
        )
    return names[codes].set_axis(measurements.design.index)


def pool_bins(measurements: Measurements) -> Measurements:
    """Label each visit by its bin, and average the visits that share one.

    This follows the transform. The logarithm of summed counts rises with the number of visits, most for rare
    features, and that pattern would be fitted as a component.
    """
    if measurements.bins is None:
        return measurements
    measurements = replace(measurements, design=measurements.design.assign(**measurements.bins), bins=None)
    groups, depth = encode_libraries(measurements.design), measurements.depth
    if groups.max() + 1 == len(groups):
        return measurements
    pooled = measurements.select_libraries(~pd.Index(groups).duplicated())
    covariates = {name: pool_covariate(column, groups) for name, column in measurements.covariates.items()}
    step = f"Visits of one {measurements.sample_mode} that shared a bin were averaged"
    step += " after the transform" if measurements.preprocess.logarithm else ""
    return replace(
        pooled.add_step(f"{step}: {len(groups):,} visits gave {len(pooled.design):,} averages."),
        values=pd.DataFrame(measurements.values.T).groupby(groups).mean().to_numpy().T,
        depth=None if depth is None else pd.Series(depth).groupby(groups).mean().to_numpy(),
        covariates=pd.DataFrame(covariates, pooled.design.index, dtype=object),
        names=None,
    )


def pool_covariate(column: pd.Series, groups: np.ndarray) -> list[str | float]:
    """Return for each group the text that its rows agree on, or else the mean of numbers, or else NaN."""
    pooled: list[str | float] = [np.nan] * (groups.max() + 1)
    for group, indices in pd.Series(groups).groupby(groups).indices.items():
        texts = [cell for cell in column.to_numpy()[indices] if isinstance(cell, str)]
        if len(set(texts)) == 1:
            pooled[group] = texts[0]
        elif texts and all(map(NUMBER.fullmatch, texts)):
            pooled[group] = f"{np.mean(np.asarray(parse_quantities(texts))):.10g}"
    return pooled
