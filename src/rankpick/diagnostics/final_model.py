"""Fit the selected rank and λ to all the data, and assess the components."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rankpick.config.settings import CPSettings
from rankpick.context import Context
from rankpick.context.comparisons import CovariateTester
from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE, khatri_rao, normalize_columns
from rankpick.decomposition.nuisance import center_values
from rankpick.decomposition.scoring import mask_unmeasured_scores, score_samples
from rankpick.diagnostics.components import (
    classify_components,
    compute_depth_correlations,
    compute_reproducibility,
    find_artifacts,
)
from rankpick.diagnostics.full_fit import compute_explained, fit_full_data, refit_weights
from rankpick.diagnostics.membership import find_members
from rankpick.diagnostics.model_findings import collect_findings
from rankpick.diagnostics.presence import find_presence
from rankpick.diagnostics.result import RefitResult, detect_structure
from rankpick.diagnostics.time_profiles import find_time_profiles
from rankpick.exceptions import InputError
from rankpick.io import Dataset, get_blocks
from rankpick.io.blocks import get_factor_axes
from rankpick.model_selection import SearchResult, Selection, select
from rankpick.model_selection.evidence import center_columns, collect_design_evidence, compute_component_scores
from rankpick.model_selection.grid_search import (
    extend_search,
    fit_stability_splits,
    get_stability_repeat_count,
    resume_search,
)
from rankpick.model_selection.plan import SearchPlan
from rankpick.model_selection.reproducibility import MAX_EXTRA_COMPONENTS, UnitFactors
from rankpick.model_selection.training import Candidate, TrainingSet

_LOADING_FIELDS = ("median", "low", "high")
_SPLIT_FIELDS = ("reproducibility", "frequency", *_LOADING_FIELDS)
_SCALAR_FIELDS = ("total_explained", "noise_sd", "n_fits", "objective", "converged", "starts_agreeing")


def _load_or_fit(search: SearchResult, rank: int, lam: float) -> dict[str, Any]:
    """Get the full-data fit and its reproducibility from a checkpoint, or compute and store them."""
    plan, start_count = search.plan, search.settings.final_starts
    split_ranks = [rank, *(other for other in search.ranks if rank < other <= rank + MAX_EXTRA_COMPONENTS)]
    repeats = "_".join(f"{other}x{get_stability_repeat_count(search, other)}" for other in split_ranks)
    name = f"final_rank{rank}_lambda{lam!r}_starts{start_count}_repeats{repeats}"
    if (arrays := search.checkpoints.load_arrays(name)) is not None:
        return arrays
    with resume_search(search) as evaluator:
        task = fit_full_data, Candidate(rank, lam), start_count, plan.splitter
        [(_, (factors, arrays))] = evaluator.runner.run([task])
    arrays |= compute_reproducibility(
        plan.fit_context, plan.stability_splitter, factors, fit_stability_splits(search, rank, lam)
    )
    for other in split_ranks[1:]:
        if (is_missed := arrays["reproducibility"] <= MIN_ROBUST_CONGRUENCE).any():
            retry = compute_reproducibility(
                plan.fit_context, plan.stability_splitter, factors, fit_stability_splits(search, other, lam)
            )
            is_better = is_missed & (retry["reproducibility"] > arrays["reproducibility"])
            arrays |= {key: np.where(is_better, retry[key], arrays[key]) for key in _SPLIT_FIELDS}
    arrays |= {f"factor{axis}": factor for axis, factor in enumerate(factors)}
    search.checkpoints.save_arrays(name, arrays)
    return arrays


def _get_contrasts(context: Context | None, dataset: Dataset) -> np.ndarray:
    """Return the centered, tested covariates of the samples, as (n_entries, n_columns) with 0 for a missing value."""
    if context is None:
        return np.zeros((len(dataset.samples), 0))
    by_sample = context.covariates.by_sample
    design = CovariateTester(context).encode([name for name in context.covariates.tested if name in by_sample])[:, 0]
    return center_columns(design)[by_sample.index.get_indexer(dataset.samples)]


class _BlockAssessment(NamedTuple):
    fields: dict[str, Any]  # of the block's `RefitResult`, apart from those in `by_component`
    by_component: dict[str, np.ndarray]  # the fields that have the components on their last axis
    factors: UnitFactors  # in the order of the block's modes
    score_scales: np.ndarray  # (rank,): converts joint sample scores to the block's units
    artifacts: np.ndarray  # from `find_artifacts`
    test_block: DataBlock  # the weighted values less the final fixed effects


def _assess_block(plan: SearchPlan, index: int, factors: UnitFactors, weights: np.ndarray) -> _BlockAssessment:
    """Express the joint `factors` and `weights` in the units of block `index`, and find its members."""
    training = plan.fit_context.full_set
    block, source = training.blocks[index], plan.fit_context.blocks[index]
    name, dataset = list(get_blocks(plan.dataset).items())[index]
    axes, own = get_factor_axes(dataset), plan.fit_context.split_factors(factors)[index]
    own.insert(1, factors[1][source.indices[0]])
    explained, total_explained = compute_explained([block], [own[0], *factors[1:]], weights)
    own, norms = map(list, zip(*map(normalize_columns, own), strict=True))
    own[2:] = [profile * (norms[0] > 0) for profile in own[2:]]  # an absent component has no profile here
    for padding in own[len(axes) :]:  # a mode that the block lacks has one loading, of ±1
        own[0] = own[0] * padding + 0.0
    own, weights = own[: len(axes)], weights * np.prod(norms, axis=0)
    loadings, design = own[0], khatri_rao(own[1:])
    fitted, entries = (loadings * weights) @ design.T, np.arange(source.values.shape[1])
    nuisance = training.nuisances[index].absorb(block.matrix - fitted, source.design, entries)
    adjusted = nuisance.adjust(source.design, source.values, entries)
    values, shape = adjusted.values, source.values.shape[: len(axes)]
    if nuisance.correlation == 1:  # the samples' levels are fixed effects too
        residuals = DataBlock(values - fitted.reshape(values.shape), precision=block.precision)
        values = (fitted + center_values(residuals)).reshape(values.shape)
    depth = None if dataset.depth is None else np.moveaxis(dataset.depth, dataset.sample_axis - 1, 0)
    depth_correlations = compute_depth_correlations(block, loadings, depth, nuisance.scales)
    has_time_profile = np.zeros(len(weights), dtype=bool)
    if len(axes) > 2:
        time_axis = 2 if dataset.time_axis is None else axes.index(dataset.time_axis)
        contrasts, courses = _get_contrasts(plan.context, dataset), DataBlock(values, block.indices, block.precision)
        has_time_profile = find_time_profiles(courses, loadings, design, time_axis, contrasts)
    unweighted = DataBlock(adjusted.values.reshape(shape) / source.weight, precision=adjusted.precision)
    fields = {
        **{key: getattr(dataset, key) for key in ("modes", "labels", "sample_axis", "pipeline")},
        "block_name": name,
        "block_weight": source.weight,
        "nuisance": replace(nuisance, scales=nuisance.scales * source.weight),
        "values": np.moveaxis(values.reshape(shape) / source.weight, 1, dataset.sample_axis),
        "total_explained": total_explained,
        "sample_residual_rms": score_samples([unweighted], own).residual_rms,
    }
    by_component = {
        "weights": weights / source.weight,
        "explained": explained,
        "members": find_members(plan, index, loadings, design),
        "has_time_profile": has_time_profile,
        "depth_correlations": depth_correlations,
    }
    return _BlockAssessment(
        fields,
        by_component,
        [own[axis] for axis in np.argsort(axes)],
        np.prod([norms[0], *norms[2:]], axis=0) / source.weight,
        find_artifacts(block, loadings, design, depth_correlations),
        DataBlock(adjusted.values, block.indices, adjusted.precision),
    )


def _find_evidence(search: SearchResult, factors: UnitFactors, arrays: dict[str, Any]) -> np.ndarray:
    """Return the `evidence` of each component, whatever its status."""
    weighted, units = [factors[0] * arrays["weights"], *factors[1:]], search.plan.splitter.units
    scores = compute_component_scores(search.plan.fit_context.full_set, weighted, float(arrays["noise_sd"]), units)
    searched = [reference.scores for rank in search.ranks if (reference := search.references[rank])]
    is_confirmed = collect_design_evidence([scores, *searched], search.plan.context)[0].confirmed
    is_replicated = (arrays["reproducibility"] > MIN_ROBUST_CONGRUENCE) & detect_structure(search.cells)
    return np.array(["", "replication", "design", "replication, design"])[is_replicated + 2 * is_confirmed]


def _remove_absent_loadings(search: SearchResult, training: TrainingSet, arrays: dict[str, Any]) -> dict[str, Any]:
    """Return `arrays` with `presence_p` (n_blocks, rank), and with no loadings in a block that lacks a component."""
    if len(training.blocks) == 1:
        return arrays | {"presence_p": np.full((1, len(arrays["weights"])), np.nan)}
    factors = [arrays[f"factor{axis}"].copy() for axis in range(len(search.dataset.modes))]
    is_present, p_values = find_presence(training, factors, search.plan.splitter.units)
    for loadings, mask in zip(training.context.split_features(factors[0]), is_present, strict=True):
        loadings[:, ~mask] = 0
    factors, weights = refit_weights(training, factors)
    explained, total_explained = compute_explained(training.blocks, factors, weights)
    updates = {"weights": weights, "explained": explained, "total_explained": total_explained, "presence_p": p_values}
    return arrays | updates | {f"factor{axis}": factor for axis, factor in enumerate(factors)}


def _assess_components(search: SearchResult, arrays: dict[str, Any], search_fields: dict[str, Any]) -> RefitResult:
    """Classify and sort the components, and build the model of each block. These are never checkpointed."""
    plan, context, training = search.plan, search.plan.fit_context, search.plan.fit_context.full_set
    arrays = _remove_absent_loadings(search, training, arrays)
    factors, weights = [arrays[f"factor{axis}"] for axis in range(len(search.dataset.modes))], arrays["weights"]
    blocks = [_assess_block(plan, index, factors, weights) for index in range(len(context.blocks))]
    strengths = [block.by_component["weights"] * block.fields["block_weight"] for block in blocks]
    is_main = np.argmax(strengths, axis=0) == np.arange(len(blocks))[:, None]
    artifacts = np.any([block.artifacts & mask for block, mask in zip(blocks, is_main, strict=True)], axis=0)
    evidence = _find_evidence(search, factors, arrays)
    status = classify_components(context.merge_profiles(factors), plan.splitter.samples, artifacts, evidence != "")
    samples = score_samples([block.test_block for block in blocks], factors)
    shares = (
        normalize_columns(np.array([block.score_scales * block.fields["block_weight"] for block in blocks]))[0] ** 2
    )
    scores = mask_unmeasured_scores(samples.scores, training.blocks, shares)
    variances = np.where(np.isnan(scores), np.nan, samples.unit_variances * arrays["noise_sd"] ** 2)
    order, views = np.lexsort((-arrays["explained"], status != "result")), {}
    common_fields = search_fields | {key: np.asarray(arrays[key]).item() for key in _SCALAR_FIELDS}
    for index, (block, source) in enumerate(zip(blocks, context.blocks, strict=True)):
        rows = source.indices[0]
        own_status = np.where(is_main[index] | (strengths[index] > 0), status, "absent")
        by_component = block.by_component | {
            "status": own_status,
            "evidence": np.where(own_status == "result", evidence, ""),
            "presence_p": arrays["presence_p"][index],
            "reproducibility": arrays["reproducibility"],
            "sample_scores": scores[rows] * block.score_scales,
            "sample_score_variances": variances[rows] * block.score_scales**2,
            **{key: context.split_features(arrays[key])[index] for key in ("frequency", *_LOADING_FIELDS)},
        }
        fields: dict[str, Any] = (
            common_fields | block.fields | {key: array[..., order] for key, array in by_component.items()}
        )
        fields["noise_sd"] *= source.penalty_weight / source.weight
        views[fields["block_name"]] = RefitResult(factors=[factor[:, order] for factor in block.factors], **fields)
    if "" in views:
        return views[""]
    by_component = {"status": status, "explained": arrays["explained"], "weights": weights}
    by_component |= {"evidence": np.where(status == "result", evidence, ""), "sample_scores": scores}
    fields = common_fields | {key: array[..., order] for key, array in by_component.items()}
    fields |= {"sample_score_variances": variances[:, order], "sample_residual_rms": samples.residual_rms}
    return _join_blocks(views, factors[1][:, order], fields)


def _join_blocks(views: dict[str, RefitResult], sample_factor: np.ndarray, fields: dict[str, Any]) -> RefitResult:
    """Build the joint model, which stacks the rows of `views` in every mode but the samples."""
    dataset, models = fields["search"].dataset, list(views.values())
    own_factors = [[model.factors[axis] for axis in get_factor_axes(model.dataset)] for model in models]
    sample_norms = [np.linalg.norm(sample_factor[rows], axis=0) for rows in dataset.entries.values()]
    # Each block's profiles have unit norm, so its feature loadings carry its share of a component.
    strengths = np.array([model.weights * model.block_weight for model in models]) / np.maximum(sample_norms, 1e-300)
    shares, weights = normalize_columns(strengths)
    score_scales = weights / np.where(weights > 0, fields["weights"], 1)

    def stack(arrays: list[np.ndarray]) -> np.ndarray:
        return np.vstack([array * share for array, share in zip(arrays, shares, strict=True)])

    profiles = [
        np.vstack([own[position] for own in own_factors if position < len(own)])
        for position in range(2, len(dataset.modes))
    ]
    fields = fields | {
        "weights": weights,
        "sample_scores": fields["sample_scores"] * score_scales,
        "sample_score_variances": fields["sample_score_variances"] * score_scales**2,
        **{key: stack([getattr(model, key) for model in models]) for key in _LOADING_FIELDS},
        **{key: np.vstack([getattr(model, key) for model in models]) for key in ("members", "frequency")},
    }
    return RefitResult(
        modes=dataset.modes,
        labels=dataset.labels,
        sample_axis=dataset.sample_axis,
        factors=[stack([own[0] for own in own_factors]), sample_factor, *profiles],
        reproducibility=models[0].reproducibility,
        has_time_profile=np.any([model.has_time_profile & (model.status != "absent") for model in models], axis=0),
        depth_correlations=np.choose(shares.argmax(axis=0), [model.depth_correlations for model in models]),
        pipeline=None,
        values=np.empty(0),
        block_models=views,
        **fields,
    )


def refit(
    grid: SearchResult, selection: Selection | None = None, *, rank: int | None = None, lam: float | None = None
) -> RefitResult:
    """Fit the selected model to all the data, and assess it.

    Parameters
    ----------
    grid : SearchResult
        The result of `search`.
    selection : Selection, optional
        The result of `select`. By default, the search's own rule selects.
    rank : int, optional
        Overrides the selected rank, and the search's `final_rank`. Without `lam`, λ is selected at this rank.
    lam : float, optional
        Overrides the selected λ, and the search's `final_lambda`.

    Returns
    -------
    RefitResult

    Examples
    --------
    >>> from rankpick import search
    >>> from rankpick.datasets import make_coral_like
    >>> grid = search(make_coral_like(60, 4, rank=2).dataset, ranks=[1, 2, 3], lambdas=[1], jobs=1, progress=False)
    >>> model = refit(grid)
    >>> model.loadings["time"].shape, model.robust.tolist()
    ((4, 2), [True, True])
    """
    if not isinstance(selection, Selection | None):
        raise InputError(f"selection must be a result of select(), not {selection!r:.40}. To set the rank, use rank=.")
    selection, overrides = selection or select(grid), CPSettings.parse({"final_rank": rank, "final_lambda": lam})
    rank = overrides.final_rank or grid.settings.final_rank
    lam = grid.settings.final_lambda if overrides.final_lambda is None else overrides.final_lambda
    picked = frozenset(name for name, value in (("rank", rank), ("lambda", lam)) if value is not None)
    rank = rank or selection.rank
    grid.plan.require_rank(rank, "rank")
    if lam and not grid.sparse_modes:
        raise InputError(f"sparse_modes is empty, so λ = {lam:g} would penalise nothing.")
    search, by_lambda = extend_search(grid, selection, rank, lam)
    lam = float(by_lambda.rule.choice if lam is None else lam)
    search_fields = {"lam": lam, "search": search, "selection": selection, "picked": picked, "by_lambda": by_lambda}
    model = _assess_components(search, _load_or_fit(search, rank, lam), search_fields)
    model.findings.extend(collect_findings(model))
    search.plan.fit_context.cache.clear()
    return model
