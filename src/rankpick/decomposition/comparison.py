"""Comparison of two fitted models, with their features and times aligned by label."""

from collections.abc import Mapping, Sequence
from itertools import chain, product
from math import prod
from pathlib import Path

import numpy as np
import pandas as pd

from rankpick.decomposition.factors import (
    MIN_ROBUST_CONGRUENCE,
    align_labels,
    match_components,
    normalize_columns,
)
from rankpick.decomposition.model import FittedModel
from rankpick.decomposition.model_io import load_model
from rankpick.exceptions import InputError
from rankpick.preprocessing.new_samples import pair_axes
from rankpick.utils.text import format_count, format_list, format_quoted

type ModelSource = FittedModel | str | Path

_MIN_SHARED_FEATURES = 3  # with fewer, every cosine is near 1


def compare_models(first: ModelSource, second: ModelSource) -> pd.DataFrame:
    """Match the components of two models by their loadings on shared features and times.

    The sample mode is ignored, so the models may come from different cohorts. So is any other mode in which they
    share fewer than two labels. Blocks are paired by name, and count by their share of each component.
    A block that is inverted relative to the others lowers the match.

    Parameters
    ----------
    first, second : FittedModel, str or Path
        A model, a run's directory or a model.nc of any format version.

    Returns
    -------
    DataFrame
        A row per pair of components, numbered from 1 in `first` and `second`. `match` is the absolute product of
        cosines over the compared modes, which `attrs["modes"]` lists. `shared_feature_count` is the number of
        features in both models, and `member_overlap` the Jaccard index of the members among those. `relation` is
        "same", "split" (one of `first` matches several of `second`), "merged" (the reverse), or "different" if
        `match` is at most 0.5.

    Raises
    ------
    InputError
        If the models share fewer than three features.
    """
    first, second = _resolve_model(first), _resolve_model(second)
    first_names, second_names = _pair_blocks(first, second)
    parts = [
        _compare_tensors(first.blocks[first_name], second.blocks[second_name])
        for first_name, second_name in zip(first_names, second_names, strict=True)
    ]
    cosines, first_members, second_members, modes = zip(*parts, strict=True)
    shares = _compute_block_shares(first, first_names), _compute_block_shares(second, second_names)
    terms = np.einsum("bi,bj,bij->bij", *shares, cosines)
    # A mode that is not compared leaves the sign of its block undetermined.
    mode_counts = [len(first.blocks[name].modes) - 1 for name in first_names]
    is_signed = np.equal(list(map(len, modes)), mode_counts)
    congruence = (abs(terms[is_signed].sum(axis=0)) + abs(terms[~is_signed]).sum(axis=0)).clip(max=1)

    rows, columns = np.nonzero(_select_pairs(congruence))
    in_first, in_second = np.vstack(first_members)[:, rows], np.vstack(second_members)[:, columns]
    union_sizes = (in_first | in_second).sum(axis=0)
    matches = congruence[rows, columns]
    conditions = [matches <= MIN_ROBUST_CONGRUENCE, np.bincount(rows)[rows] > 1, np.bincount(columns)[columns] > 1]
    table = pd.DataFrame(
        {
            "first": rows + 1,
            "second": columns + 1,
            "match": matches,
            "shared_feature_count": len(in_first),
            "member_overlap": (in_first & in_second).sum(axis=0) / np.where(union_sizes, union_sizes, np.nan),
            "relation": np.select(conditions, ["different", "split", "merged"], "same"),
        }
    )
    table.attrs["modes"] = list(dict.fromkeys(chain(*modes)))
    return table


def _resolve_model(source: ModelSource) -> FittedModel:
    return source if isinstance(source, FittedModel) else load_model(source)


def _pair_blocks(first: FittedModel, second: FittedModel) -> tuple[list[str], list[str]]:
    """Return the block names that both models have, or else those of the two blocks that share the most features."""
    if shared := [name for name in first.blocks if name in second.blocks]:
        return shared, shared

    def count_shared_features(names: tuple[str, str]) -> int:
        return len(align_labels(first.blocks[names[0]].labels[0], second.blocks[names[1]].labels[0], "compare")[0])

    first_name, second_name = max(product(first.blocks, second.blocks), key=count_shared_features)
    return [first_name], [second_name]


def _compute_block_shares(model: FittedModel, names: Sequence[str]) -> np.ndarray:
    """Return the norms (n_names, rank) of each component's feature loadings in the named blocks, at unit total."""
    loadings = model.loadings[model.modes[0]]
    norms = [np.linalg.norm(loadings.loc[name] if name else loadings, axis=0) for name in names]
    return normalize_columns(np.array(norms))[0]


def _compare_tensors(first: FittedModel, second: FittedModel) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Return two one-tensor models' signed cosine products, their members among the shared features, and the modes."""
    axes = pair_axes(first.modes, first.sample_axis, second.modes, second.sample_axis)
    indices = {axis: align_labels(first.labels[axis], second.labels[other], "compare") for axis, other in axes.items()}
    first_rows, second_rows = indices[0]
    if len(first_rows) < min(_MIN_SHARED_FEATURES, len(first.labels[0])):
        raise InputError(
            f"The models share {format_count(len(first_rows), 'feature')}, too few to compare. The first has "
            f"{format_quoted(first.labels[0], 3)}, and the second {format_quoted(second.labels[0], 3)}."
        )
    compared = [axis for axis in axes if axis == 0 or len(indices[axis][0]) > 1]
    cosines = prod(
        normalize_columns(first.factors[axis][indices[axis][0]])[0].T
        @ normalize_columns(second.factors[axes[axis]][indices[axis][1]])[0]
        for axis in compared
    )
    modes = [first.modes[axis] for axis in compared]
    return np.asarray(cosines), first.members[first_rows], second.members[second_rows], modes


def _select_pairs(congruence: np.ndarray) -> np.ndarray:
    """Return a mask of the optimal assignment, with each unmatched component paired with its best match above 0.5."""
    assigned = np.zeros(congruence.shape, dtype=bool)
    assigned[match_components(congruence)] = True
    similar = congruence > MIN_ROBUST_CONGRUENCE
    matched = assigned & similar
    pairs = matched.copy()
    for axis in (0, 1):
        is_best = congruence == congruence.max(axis, keepdims=True)
        pairs |= is_best & similar & ~matched.any(axis, keepdims=True)
    return pairs | (assigned & ~pairs.any(axis=0) & ~pairs.any(axis=1, keepdims=True))


def describe_comparison(first: ModelSource, second: ModelSource) -> str:
    """Return the text of `rankpick compare`: the table of `compare_models`, and sentences on what differs."""
    first, second = _resolve_model(first), _resolve_model(second)
    table = compare_models(first, second)
    lines = [
        table.to_string(index=False, float_format="{:.2f}".format, na_rep="–"),
        "",
        f"Components were matched on {format_list(table.attrs['modes'])}, by label.",
    ]
    for model, side, other, relation in ((first, "first", "second", "split"), (second, "second", "first", "merged")):
        for component, parts in table[table.relation == relation].groupby(side)[other]:
            numbers = format_list(map(str, parts))
            lines.append(f"Component {component} of the {side} model is split into {numbers} of the {other}.")
        if unmatched := sorted(set(range(1, model.rank + 1)) - set(table[side][table.relation != "different"])):
            lines.append(f"Only in the {side} model: component {format_list(map(str, unmatched), model.rank)}.")
    return "\n".join(lines)


def find_shared_components(models: Mapping[str, ModelSource]) -> pd.DataFrame:
    """Return a row per distinct result and a column per model. A cell lists the matching components, as "2, 5"."""
    loaded = {name: _resolve_model(model) for name, model in models.items()}
    rows, listed = [], set()
    for name, model in loaded.items():
        new_results = [number for number in np.flatnonzero(model.robust) + 1 if (name, number) not in listed]
        if not new_results:
            continue
        pairs = {other: _find_matching_pairs(model, loaded[other]) for other in loaded if other != name}
        for number in new_results:
            row = {name: [number]} | {other: [b for a, b in pairs[other] if a == number] for other in pairs}
            listed |= {(other, part) for other, parts in row.items() for part in parts}
            rows.append({other: ", ".join(map(str, parts)) for other, parts in row.items()})
    return pd.DataFrame(rows, columns=list(loaded))


def _find_matching_pairs(first: FittedModel, second: FittedModel) -> list[tuple[int, int]]:
    try:
        table = compare_models(first, second)
    except InputError:  # the models share too few features
        return []
    matching = table[table.relation != "different"]
    return list(zip(matching["first"], matching["second"], strict=True))
