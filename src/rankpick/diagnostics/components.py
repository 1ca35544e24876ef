"""The reproducibility and the status of each component. Tensors and factors have the samples on axis 1."""

from typing import Any

import numpy as np

from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.factors import find_degenerate_components, normalize_columns
from rankpick.decomposition.nuisance import center_values
from rankpick.exceptions import RunError
from rankpick.model_selection.reproducibility import UnitFactors, compute_pair_congruences, match_to_reference
from rankpick.model_selection.splitters import Splitter
from rankpick.model_selection.training import FitContext
from rankpick.preprocessing.nuisance import compute_feature_means

STATUS_DESCRIPTIONS = {
    "result": "is a result",
    "vanished": "removed by the penalty",
    "cancelling": "cancels another component",
    "depth": "follows sequencing depth",
    "mean_profile": "restates the features' means",
    "one_sample": "belongs to one sample",
    "unstable": "does not reproduce",
    "absent": "is a result of other blocks only",
}
MAX_DEPTH_CORRELATION = 0.9
_MIN_MINOR_CORRELATION = 0.5
_SLOPE_TOLERANCE = 0.2
_MAX_FEATURE_COSINE = 0.9
_MAX_SAMPLE_SHARE = 2 / 3  # of a component's squared sample loadings
_INTERVAL_TAIL = 0.025


def _summarize_loadings(loadings: list[np.ndarray]) -> dict[str, Any]:
    """Compute order statistics of the feature loadings over the fits."""
    ordered = np.stack(loadings, axis=-1)
    ordered.sort()  # one full sort is faster than the partial sorts of np.quantile
    last = len(loadings) - 1
    tail = round(_INTERVAL_TAIL * last)
    # Take the middle value nearer zero: a loading that one sample drives is nonzero in exactly half of the fits.
    median = np.clip(0, ordered[..., last // 2], ordered[..., (last + 1) // 2])
    return {
        "frequency": np.count_nonzero(ordered, axis=-1) / len(loadings),
        "median": median + 0.0,  # + 0.0 converts -0.0 to 0.0
        "low": ordered[..., tail] + 0.0,
        "high": ordered[..., last - tail] + 0.0,
        "n_fits": len(loadings),
    }


def compute_reproducibility(
    context: FitContext, splitter: Splitter, reference: UnitFactors, split_factors: list[list[UnitFactors | None]]
) -> dict[str, Any]:
    """Compute the fields `reproducibility`, `frequency`, `median`, `low`, `high` and `n_fits` of a `RefitResult`.

    `split_factors[repeat][split]` is None where a fit failed. Each repeat's list is cleared to release memory.
    The loadings have unit norm within each block.
    """
    loadings, congruences = [], []
    for repeat, fits in enumerate(split_factors):
        merged = [fit and context.merge_profiles(fit) for fit in fits]
        splits = splitter.split(repeat)
        between = compute_pair_congruences(splitter, splits, merged)
        matches, orders = match_to_reference(splits, merged, between, context.merge_profiles(reference))
        congruences += matches
        for features in (fit[0][:, orders[index]] for index, fit in enumerate(fits) if fit):
            aligned = [
                normalize_columns(own)[0] * np.where(np.vecdot(own.T, target.T) < 0, -1.0, 1.0)
                for own, target in zip(*map(context.split_features, (features, reference[0])), strict=True)
            ]
            loadings.append(np.vstack(aligned, dtype=np.float32))
        fits.clear()
    if not congruences:
        raise RunError("Reproducibility is undefined at this rank and λ: no repeat has two successful fits.")
    return {"reproducibility": np.median(congruences, axis=0), **_summarize_loadings(loadings)}


def _find_mean_profiles(matrix: np.ndarray, loadings: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Flag the components that are nearly constant over libraries, or parallel to dominant feature means."""
    constant_share = normalize_columns(design)[0].sum(axis=0) ** 2 / len(design)
    means = np.nan_to_num(compute_feature_means(matrix))
    mean_share = (means**2).sum() / (np.nansum(compute_feature_means(matrix**2)) or 1.0)
    cosines = normalize_columns(means[:, None])[0][:, 0] @ normalize_columns(loadings)[0]
    return (constant_share > 0.9) | ((np.abs(cosines) > _MAX_FEATURE_COSINE) & (mean_share > 0.8))


def compute_depth_correlations(
    block: DataBlock, loadings: np.ndarray, depth: np.ndarray | None, scales: np.ndarray
) -> np.ndarray:
    """Correlate each component's library scores with log `depth` (n_entries, ...), centered as the data are.

    `scales` (n_features,) are the divisors of the block's values.
    """
    if depth is None:
        return np.zeros(loadings.shape[1])
    log_depth = np.log2(np.where(depth > 0, depth, np.nan))
    log_depth = center_values(DataBlock(log_depth[None], precision=block.precision))[0]
    observed = ~np.isnan(log_depth) & block.precision.observed
    values, strengths = np.nan_to_num(center_values(block)), np.abs(loadings).max(axis=1)
    minor_sums = values[strengths <= np.median(strengths)].sum(axis=0)
    columns = np.column_stack([log_depth, values.sum(axis=0), minor_sums, *(loadings.T @ values)])[observed]
    columns = normalize_columns(columns - columns.mean(axis=0))[0]
    overall, of_minor, by_component = np.split(columns[:, 0] @ columns[:, 1:], [1, 2])
    # Totals also rise with a few abundant members, but then the features outside all components do not follow them.
    is_from_members = (overall > MAX_DEPTH_CORRELATION) & (of_minor < _MIN_MINOR_CORRELATION)
    # Under log2cpm the share of such a feature falls as the total rises, with a slope of −1.
    slopes = np.linalg.lstsq(log_depth[observed, None], values[:, observed].T)[0][0] * scales
    is_from_members |= abs(np.median(slopes) + 1) < _SLOPE_TOLERANCE
    is_partial = (np.abs(by_component) <= MAX_DEPTH_CORRELATION) & (np.abs(of_minor) < _MIN_MINOR_CORRELATION)
    return np.where(is_from_members | is_partial, 0.0, by_component)


def find_artifacts(
    block: DataBlock, loadings: np.ndarray, design: np.ndarray, depth_correlations: np.ndarray
) -> np.ndarray:
    """Return (2, rank) flags of the components of one block that follow depth, and that restate the feature means."""
    return np.array(
        [
            np.abs(depth_correlations) > MAX_DEPTH_CORRELATION,
            _find_mean_profiles(center_values(block), loadings, design),
        ]
    )


def classify_components(
    factors: UnitFactors, samples: np.ndarray, artifacts: np.ndarray, has_evidence: np.ndarray
) -> np.ndarray:
    """Assign each component the first key of `STATUS_DESCRIPTIONS` whose condition holds, or else "result".

    `samples` is the code of each entry's sample, and `artifacts` the result of `find_artifacts`.
    """
    sample_shares = np.zeros((samples.max() + 1, len(has_evidence)))
    np.add.at(sample_shares, samples, factors[1] ** 2)
    conditions = {
        "vanished": ~factors[0].any(axis=0),
        "cancelling": find_degenerate_components(factors),
        "depth": artifacts[0],
        "mean_profile": artifacts[1],
        "one_sample": ~has_evidence & (sample_shares.max(axis=0) > _MAX_SAMPLE_SHARE),
        "unstable": ~has_evidence,
    }
    return np.select(list(conditions.values()), list(conditions), "result")
