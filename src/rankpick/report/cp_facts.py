"""Phrases and constants that the CP templates, the index and `rankpick check` quote."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from rankpick.context import Context
from rankpick.context.covariates import get_course_mode
from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE
from rankpick.diagnostics import RefitResult
from rankpick.diagnostics.components import STATUS_DESCRIPTIONS
from rankpick.diagnostics.membership import MEMBER_REPEATS, MEMBER_VOTES
from rankpick.diagnostics.presence import PRESENCE_ALPHA
from rankpick.diagnostics.time_profiles import TIME_PROFILE_ALPHA
from rankpick.interpretation.wording import describe_test_methods, format_plural
from rankpick.io import BlockDataset, Dataset
from rankpick.io.blocks import get_subjects
from rankpick.io.numerals import is_time_mode
from rankpick.model_selection.evidence import DESIGN_ALPHA
from rankpick.model_selection.grid_search import RANK_RULES
from rankpick.model_selection.reproducibility import MAX_EXTRA_COMPONENTS
from rankpick.model_selection.rules import MAX_RELATIVE_ERROR_INCREASE
from rankpick.model_selection.stable_rule import CLEAR_MATCH, MIN_NEW_DESIGN_SHARE, MISMATCH_WEIGHT, has_real_minimum
from rankpick.preprocessing import Pipeline
from rankpick.preprocessing.nuisance import find_numeric_effects
from rankpick.preprocessing.pipeline import describe_preprocessing, describe_preprocessing_methods, get_dataset_facts
from rankpick.utils.storage import sanitize_file_name
from rankpick.utils.text import format_count, format_list

_MAX_LISTED_LIBRARIES = 12
_SEARCH_KEYS = ("known_features", "filtered_features")


def get_plural(mode: str, default: str = "features") -> str:
    """Return the plural noun for a mode's levels.

    >>> get_plural("taxon"), get_plural("emission"), get_plural("unit", "samples")
    ('taxa', 'features', 'samples')
    """
    plural = format_plural(mode)
    return default if plural.startswith("levels of ") else plural


def _format_level_count(mode: str, count: int) -> str:
    if is_time_mode(mode):
        return format_count(count, "time point")
    return format_count(count, mode.replace("_", " "), format_plural(mode))


def describe_shape(dataset: Dataset | BlockDataset) -> str:
    """Format the shape, such as "900 genes × 12 subjects × 5 time points". Replicates do not count as samples."""
    if isinstance(dataset, BlockDataset):
        return "; ".join(f"{name}: {describe_shape(block)}" for name, block in dataset.blocks.items())
    sizes = [_format_level_count(mode, len(labels)) for mode, labels in zip(dataset.modes, dataset.labels, strict=True)]
    if dataset.replicates:
        samples = _format_level_count(dataset.modes[dataset.sample_axis], len(set(dataset.samples)))
        sizes[dataset.sample_axis] = f"{samples} ({len(dataset.samples):,} with replicates)"
    return " × ".join(sizes)


def describe_splits(dataset: Dataset, cv: str, repeat_count: int, split_count: int) -> str:
    """Describe a cross-validation scheme, to follow "cross-validated by"."""
    mode, repeats = dataset.modes[dataset.sample_axis], format_count(repeat_count, "repeat")
    return {
        "replicates": f"fitting each of {split_count} replicates alone ({repeats})",
        "split-half": f"splitting the {get_plural(mode, 'samples')} into random halves ({repeats})",
        "groups": f"leaving out one {dataset.group_name if dataset.groups else mode} at a time ({split_count} folds)",
        "cells": f"holding out a random fifth of the values ({repeats} of {split_count} folds)",
    }[cv]


def _iter_missing_libraries(dataset: Dataset, is_missing: np.ndarray) -> Iterator[str]:
    """Yield each missing library's labels, or a prefix of them if all libraries with that prefix are missing."""
    for depth in range(1, is_missing.ndim + 1):
        is_slice_missing = is_missing.reshape(*is_missing.shape[:depth], -1).all(axis=-1)
        is_missing[is_slice_missing] = False
        yield from map(dataset.format_library, np.argwhere(is_slice_missing))


def describe_missing_values(dataset: Dataset) -> str:
    """Count the missing values, and name the missing libraries if they are few. Empty if no value is missing."""
    is_missing = np.isnan(dataset.values)
    if not (count := np.count_nonzero(is_missing)):
        return ""
    share = f"{100 * count / is_missing.size:.2g}%"
    text = f"{count:,} of {is_missing.size:,} values ({share}) are missing, and took no part in fitting or scoring."
    is_empty, modes = np.all(is_missing, axis=0), list(dataset.modes[1:])
    names = list(_iter_missing_libraries(dataset, is_empty.copy()))
    if len(names) > _MAX_LISTED_LIBRARIES:
        combinations = f"{is_empty.size:,} combinations of {format_list(modes)}"
        return f"{text} Of the {combinations}, {is_empty.sum():,} are wholly absent."
    return f"{text} Wholly absent ({' / '.join(modes)}): {format_list(names, len(names))}." if names else text


def format_ranges(numbers: Sequence[int]) -> str:
    """Format increasing integers, and collapse runs of three or more.

    >>> format_ranges([1, 2, 3, 4, 6, 7, 11])
    '1–4, 6, 7 and 11'
    """
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    parts = [[f"{run[0]}–{run[-1]}"] if len(run) > 2 else map(str, run) for run in runs]
    return format_list([text for part in parts for text in part], len(numbers))


def _format_components(numbers: Sequence[int]) -> str:
    return f"{'components' if len(numbers) > 1 else 'component'} {format_ranges(numbers)}" if len(numbers) else ""


def _describe_effect_units(dataset: Dataset) -> str:
    return {
        "log2cpm": "a log₂ fold change",
        "vst": "approximately a log₂ fold change",
        "clr": "in centred log-ratios (natural logarithm)",
        "log1p": "on the natural log scale",
    }.get(dataset.preprocess.logarithm or "", "in the data's own units")


def _make_block_facts(name: str, view: RefitResult, context: Context) -> dict[str, Any]:
    dataset = view.dataset
    features = dataset.pipeline.features if isinstance(dataset.pipeline, Pipeline) else ()
    return {
        "suffix": name and f"_{sanitize_file_name(name)}",
        "shape": describe_shape(dataset),
        "feature": dataset.modes[0],
        "features": get_plural(dataset.modes[0]),
        "course_mode": get_course_mode(dataset).replace("_", " "),
        "effect_units": _describe_effect_units(dataset),
        "known_features": [*dataset.labels[0], *context.names],
        "filtered_features": sorted(set(features) - set(dataset.labels[0])),
        "preprocessing": describe_preprocessing(dataset),
        "numeric_effects": list(find_numeric_effects(dataset)),
        "data_methods": describe_preprocessing_methods(dataset),
        "data_notes": get_dataset_facts(dataset),
        "missing_values": describe_missing_values(dataset),
    }


def make_report_facts(
    model: RefitResult, context: Context, associations: pd.DataFrame, enrichment: pd.DataFrame
) -> dict[str, Any]:
    """Collect the phrases and constants that the templates use as `facts.ranks`, `facts.results` and so on.

    Parameters
    ----------
    model : RefitResult
    context : Context
    associations, enrichment : pandas.DataFrame
        The results of `associate` and `enrich`.

    Returns
    -------
    dict
        Plain text and numbers. `blocks` holds those of each block's data, under "" if there are no blocks.
    """
    dataset, search, selection = get_subjects(model.dataset), model.search, model.selection
    by_status = {key: (np.flatnonzero(model.status == key) + 1).tolist() for key in dict.fromkeys(model.status)}
    results, unstable = by_status.pop("result", []), by_status.pop("unstable", [])
    replicated, confirmed = (
        [number for number in results if kind in model.evidence[number - 1]] for kind in ("replication", "design")
    )
    blocks = {name: _make_block_facts(name, view, context.blocks[name]) for name, view in model.blocks.items()}
    by_blocks = defaultdict(list)
    for number in results:
        by_blocks[tuple(name for name, view in model.blocks.items() if view.robust[number - 1])].append(number)
    by_covariate = associations[associations.reported].groupby("covariate", sort=False)
    rule = selection.by_rank.rule
    is_lower_bound = rule.best == search.ranks[-1] and rule.choice in search.ranks[-2:]
    is_at_minimum = (
        selection.rank_rule == "stable"
        and model.robust.all()
        and selection.rank == rule.choice
        and has_real_minimum(selection.by_rank.cells, rule)
    )
    return {
        # Data
        "blocks": blocks,
        "feature": model.modes[0],
        "features": get_plural(model.modes[0]),
        "sample": dataset.modes[dataset.sample_axis].replace("_", " "),
        "samples": get_plural(dataset.modes[dataset.sample_axis], "samples"),
        "course_mode": next((block["course_mode"] for block in blocks.values() if block["course_mode"]), ""),
        **{key: [label for block in blocks.values() for label in block[key]] for key in _SEARCH_KEYS},
        # Search
        "splits": describe_splits(dataset, search.cv, search.repeat_count, search.split_count),
        "ranks": format_ranges(search.ranks),
        "rotates_cells": search.rotates_cells,
        "rule": RANK_RULES["1se" if is_at_minimum else selection.rank_rule].method,
        "one_se_rank": f"{rule.choice}{' or more' if is_lower_bound else ''}",
        "is_at_minimum": is_at_minimum,
        "comparison_counts": (int(search.cells.n_comparisons.min()), int(search.cells.n_comparisons.max())),
        # Model
        "results": _format_components(results),
        "replicated": _format_components(replicated),
        "confirmed": _format_components(confirmed),
        "sharing": [(_format_components(rows), len(rows), names) for names, rows in by_blocks.items()],
        "unstable": _format_components(unstable),
        "artifacts": [
            (_format_components(rows), len(rows), STATUS_DESCRIPTIONS[key]) for key, rows in by_status.items()
        ],
        "fdr_is_nominal": any(finding.code == "few_non_members" for finding in model.findings),
        "associated": [(name, _format_components(sorted(set(rows.component)))) for name, rows in by_covariate],
        "test_methods": describe_test_methods(context, associations, enrichment),
        # Constants of the method
        "version": version("rankpick"),
        "min_match": MIN_ROBUST_CONGRUENCE,
        "min_clear_match": CLEAR_MATCH,
        "max_extra_components": MAX_EXTRA_COMPONENTS,
        "mismatch_weight": MISMATCH_WEIGHT,
        "design_alpha": DESIGN_ALPHA,
        "min_new_design_share": MIN_NEW_DESIGN_SHARE,
        "max_error_increase": MAX_RELATIVE_ERROR_INCREASE,
        "time_profile_alpha": TIME_PROFILE_ALPHA,
        "presence_alpha": PRESENCE_ALPHA,
        "member_votes": MEMBER_VOTES,
        "member_repeats": MEMBER_REPEATS,
    }
