"""Permutation tests on arrays whose rows are exchangeable within strata, and their large-sample limits.

Distributions come from `scipy.special`, because importing `scipy.stats` takes longer than a report's tests.
"""

from functools import lru_cache
from itertools import permutations

import numpy as np
import pandas as pd
from scipy import sparse, special

PERMUTATION_COUNT = 9999
MAX_PERMUTED_ROWS = 50  # with more rows, p-values come from large-sample approximations
_MAX_ENUMERATED_ROWS = 7  # 7! < PERMUTATION_COUNT


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, giving 0 where the denominator is numerically zero."""
    return numerator / np.where(denominator > 1e-12, denominator, np.inf)


def compute_means(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return `numpy.nanmean`, without its warning for a slice that has no value."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.count_nonzero(~np.isnan(values), axis)


def average_rows(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Average the rows of `values` that share a code, ignoring NaN. A code without values gives NaN."""
    rows, counts = values.reshape(len(codes), -1), np.bincount(codes)[:, None]
    indicators = sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (len(counts), len(codes)))
    if (is_missing := np.isnan(rows)).any():
        rows, counts = np.where(is_missing, 0, rows), indicators @ ~is_missing
    with np.errstate(invalid="ignore"):
        return (indicators @ rows / counts).reshape(len(counts), *values.shape[1:])


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank all cells together. Ties get their mean rank, and NaN stays NaN."""
    return pd.Series(values.ravel()).rank().to_numpy().reshape(values.shape)


def compute_q_values(p_values: pd.Series | list[float]) -> np.ndarray:
    """Correct p-values for multiple testing, after Benjamini and Hochberg."""
    descending = np.argsort(np.asarray(p_values))[::-1]
    scaled = np.asarray(p_values)[descending] * (len(p_values) / np.arange(len(p_values), 0, -1))
    return np.minimum.accumulate(scaled)[np.argsort(descending)]


def compute_basis(design: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the columns of `design`, without directions that are rounding error."""
    vectors, singular_values, _ = np.linalg.svd(design, full_matrices=False)
    return vectors[:, singular_values > 1e-9 * max(singular_values.max(initial=0), 1)]


def residualize(
    values: np.ndarray, nuisance: np.ndarray, strata: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, int]:
    """Regress rows × columns on `nuisance` and stratum means. Return the residuals and their degrees of freedom."""
    column = np.ones((len(values), 1)) if weights is None else weights[:, None]
    both = np.hstack([values, nuisance])
    means = average_rows(column * both, strata) / average_rows(column, strata)
    values, nuisance = np.hsplit(np.sqrt(column) * (both - means[strata]), [values.shape[1]])
    basis = compute_basis(nuisance)
    residuals = (values - basis @ (basis.T @ values)) / np.sqrt(column)
    return residuals, len(values) - len(np.unique(strata)) - basis.shape[1]


@lru_cache(maxsize=8)
def make_permutations(strata: tuple[int, ...], count: int = PERMUTATION_COUNT) -> np.ndarray:
    """Return permutations × rows that keep each row in its stratum. The first is the identity."""
    codes = np.array(strata)
    if len(codes) <= _MAX_ENUMERATED_ROWS:
        orders = np.array(list(permutations(range(len(codes)))))
        return orders[(codes[orders] == codes).all(axis=1)]
    rng = np.random.default_rng(0)
    orders = np.tile(np.arange(len(codes)), (count + 1, 1))
    for stratum in np.unique(codes):
        orders[1:, codes == stratum] = rng.permuted(orders[1:, codes == stratum], axis=1)
    return orders


@lru_cache(maxsize=8)
def _make_pairings(strata: tuple[int, ...]) -> sparse.csr_array:
    """Return permutations × rows², with a 1 for each pair of rows that a permutation matches."""
    orders, row_count = make_permutations(strata), len(strata)
    columns = (orders + row_count * np.arange(row_count)).ravel()
    offsets = np.arange(0, orders.size + 1, row_count)
    return sparse.csr_array((np.ones(orders.size), columns, offsets), shape=(len(orders), row_count**2))


def compute_tail_share(statistics: np.ndarray, factor: float = 1.0) -> float:
    """Return the share of `statistics` that reach `factor` times the first, which is the observed one."""
    return float(np.mean(statistics >= factor * statistics[0] - 1e-9 * np.abs(statistics).max()))


def run_rank_sum_test(scores: np.ndarray, is_second: np.ndarray) -> float:
    """Return the two-sided Mann-Whitney p-value: exact, ties included, up to `MAX_PERMUTED_ROWS` rows.

    >>> run_rank_sum_test(np.arange(6.0), np.arange(6) > 2)
    0.1
    """
    row_count, size = len(scores), int(is_second.sum())
    ranks = np.rint(2 * compute_ranks(scores)).astype(int)  # doubled, since ties give halves
    expected_sum = size * (row_count + 1)
    distance = abs(ranks[is_second].sum() - expected_sum)
    if row_count > MAX_PERMUTED_ROWS:  # the normal approximation, with a continuity correction
        sd = np.sqrt(size * (row_count - size) / row_count * ranks.var(ddof=1))
        return min(2 * float(special.ndtr((1 - distance) / sd)), 1.0)
    subset_counts = np.zeros((size + 1, ranks.sum() + 1))  # by subset size and rank sum
    subset_counts[0, 0] = 1
    for rank in ranks:
        subset_counts[1:, rank:] += subset_counts[:-1, :-rank].copy()
    is_extreme = np.abs(np.arange(subset_counts.shape[1]) - expected_sum) >= distance
    return float(subset_counts[size, is_extreme].sum() / subset_counts[size].sum())


def run_score_test(
    response: np.ndarray, design: np.ndarray, strata: np.ndarray, df_share: float, *, studentize: bool
) -> float:
    """Return the p-value for an association of `response` (rows × times) with `design` (rows × times × columns).

    Both are residuals, with 0 for a missing cell, and a row's times are permuted together. `df_share` is the
    design's residual degrees of freedom per observed cell. Without `studentize` the statistic is the partial R²,
    which needs one time and equal variances.
    """
    row_count = len(response)
    response = divide_or_zero(response, np.abs(response).max())
    if not studentize:
        design = compute_basis(design[:, 0])[:, None]
    if row_count > MAX_PERMUTED_ROWS:
        contributions = np.einsum("it,itk->ik", response, design)
        if studentize:
            basis = compute_basis(contributions)
            return float(special.chdtrc(max(basis.shape[1], 1), df_share * (basis.sum(axis=0) ** 2).sum()))
        r2 = min(divide_or_zero((contributions.sum(axis=0) ** 2).sum(), (response**2).sum()), 1)
        model_df = design.shape[2]
        return float(special.betaincc(model_df / 2, max(df_share * row_count - model_df, 1e-9) / 2, r2))
    products = np.tensordot(response, design, (1, 1)).reshape(row_count**2, -1)
    pairings = _make_pairings(tuple(strata.tolist()))
    statistics = (pairings @ products) ** 2
    if studentize:
        statistics = divide_or_zero(statistics, pairings @ products**2)
    # Permuted residuals spread over more dimensions than the observed ones, which the nuisance confines.
    confinement = df_share * row_count / (row_count - len(np.unique(strata)))
    return compute_tail_share(statistics.sum(axis=1), min(confinement, 1))
