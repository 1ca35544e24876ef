"""A permutation test of whether each component's time profile is more than chance."""

import numpy as np

from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.factors import normalize_columns

TIME_PROFILE_ALPHA = 0.05
_PERMUTATION_COUNT = 399
_MAX_LIBRARY_COUNT = 5000  # the test uses evenly spaced samples beyond this
_MIN_RELATIVE_EIGENVALUE = 0.05  # components whose features are more alike than this share their scores


def _compute_library_scores(block: DataBlock, loadings: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Score each library on feature loadings that are fitted without its sample. Returns (rank, n_libraries)."""
    values = np.nan_to_num(block.values).reshape(*block.values.shape[:2], -1)
    weighted = block.precision.apply(design.T)
    regressors = (np.linalg.pinv(weighted @ design, hermitian=True) @ weighted).reshape(-1, *values.shape[1:])
    scores, slopes = np.zeros_like(regressors), np.zeros_like(loadings)
    for index, support in enumerate(loadings.T != 0):
        by_sample = np.vecdot(members := values[support], regressors[index])
        slopes[support, index] = by_sample.sum(axis=1)
        scores[index] = np.einsum("fs,fst->st", slopes[support, index, None] - by_sample, members)
    slopes, norms = normalize_columns(slopes)
    scores = scores.reshape(len(scores), -1) / np.where(norms > 0, norms, 1)[:, None]
    return np.linalg.pinv(slopes.T @ slopes, rtol=_MIN_RELATIVE_EIGENVALUE, hermitian=True) @ scores


def _draw_time_orders(observed: np.ndarray) -> np.ndarray:
    """Return (permutations, rows, times) indices that shuffle each row's observed times. The first is the identity."""
    keys = np.random.default_rng(0).random((_PERMUTATION_COUNT + 1, *observed.shape), dtype=np.float32)
    keys[0] = np.linspace(0, 1, observed.shape[1], endpoint=False)
    shuffled = (keys + ~observed).argsort(axis=2, kind="stable")
    return np.take_along_axis(shuffled, shuffled[:1].argsort(axis=2), axis=2)


def _compute_statistics(
    scores: np.ndarray, observed: np.ndarray, orders: np.ndarray, contrasts: np.ndarray
) -> np.ndarray:
    """Return, for each permutation of (rows, times) `scores`, the largest z-score of three kinds of course.

    The kinds are a shared course, one that scales by row, and one that follows a contrast.
    """
    scores = np.where(observed, scores - scores[observed].mean(), 0)
    changes = scores - observed * (scores.sum(axis=1) / np.maximum(observed.sum(axis=1), 1))[:, None]
    scores, changes = (np.take_along_axis(array[None], orders, axis=2) for array in (scores, changes))
    grams = scores.mT @ scores if len(observed) > observed.shape[1] else scores @ scores.mT
    by_contrast = ((contrasts.T @ changes) ** 2).sum(axis=2)
    statistics = np.c_[(changes.sum(axis=1) ** 2).sum(axis=1), (grams**2).sum(axis=(1, 2))]
    statistics = np.c_[statistics, by_contrast.max(axis=1, initial=0)]
    sds = statistics.std(axis=0)
    sds[sds <= 1e-9 * statistics.mean(axis=0)] = np.inf
    return ((statistics - statistics.mean(axis=0)) / sds)[:, np.isfinite(sds)].max(axis=1, initial=-np.inf)


def find_time_profiles(
    block: DataBlock, loadings: np.ndarray, design: np.ndarray, time_axis: int, contrasts: np.ndarray
) -> np.ndarray:
    """Flag the components whose library scores depend on time, by shuffling times within each sample.

    `design` (n_libraries, rank) has the fitted library scores. `contrasts` (n_entries, n_contrasts) are centered
    covariates of the samples: a course that differs along one counts, even if it averages out.
    """
    step = -(-block.values[0].size // _MAX_LIBRARY_COUNT)

    def arrange(libraries: np.ndarray) -> np.ndarray:
        by_sample = np.moveaxis(libraries.reshape(block.values.shape[1:]), time_axis - 1, -1)[::step]
        return by_sample.reshape(-1, by_sample.shape[-1])

    observed = arrange(block.precision.observed)
    contrasts = normalize_columns(contrasts[::step].repeat(len(observed) // len(contrasts[::step]), axis=0))[0]
    orders, scores = _draw_time_orders(observed), _compute_library_scores(block, loadings, design)
    statistics = np.array([_compute_statistics(arrange(row), observed, orders, contrasts) for row in scores])
    # The largest statistic of any component is the null, so the error rate is that of the whole model.
    return (statistics.max(axis=0) >= statistics[:, :1] - 1e-9).mean(axis=1) <= TIME_PROFILE_ALPHA
