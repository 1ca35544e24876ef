"""SIMPLS (de Jong 1993) for a batch of folds at once.

Each fold uses the cheapest algorithm first, and falls back to the next if its estimated rounding error is too large:
the Gram matrix XᵀX, which squares the condition number; the rows of X; the basis of its own singular vectors.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from rankpick.pls.folds import FoldedTable, Multiplier
from rankpick.utils.jit import kernel

_EPSILON = float(np.finfo(float).eps)
RELATIVE_ROUNDING = 4 * _EPSILON  # variation below this fraction of a value is rounding error
_TOLERANCE = 1e-9  # on the estimated rounding error of a prediction, relative to the response's SD
_BATCH_CELLS, _BATCH_FOLDS = 2**17, 64  # weights and folds per batch, sized to fit in the CPU cache
_GRAM_OVERHEAD = 2e6  # fixed cost of the Gram algorithm, in multiplications


class FoldFits(NamedTuple):
    """The mutable state of SIMPLS. Axis 0 of each field indexes the folds of a batch."""

    cross: ndarray  # × responses × p: YᵀX, centered, scaled and deflated
    means: ndarray  # × p: of X, times √rows
    scales: ndarray  # × p: the factor on each column, or 0 for a constant one
    precisions: ndarray  # × p: 1 ÷ the rounding error of each scaled column
    x_residual_shares: ndarray  # the share of X's variation that is unexplained
    y_norms: ndarray  # × responses: the scale of each response's rounding error
    basis: ndarray  # × components × p: the orthonormal X loadings
    weights: ndarray  # × components × p: centered X times each is a score of unit norm
    loadings: ndarray  # × components × responses: the fit is the sum of scores × loadings
    error_gains: ndarray  # × components: how much each amplifies the rounding error of X, or 0 once the fit is complete


def cross_validate(table: FoldedTable, components: int, scale: bool) -> ndarray:
    """Return held-out residuals, predicted minus observed: (K + 1) × responses × rows, in the table's order.

    K is `components`, or the rank of X if that is lower. With no components the prediction is the mean of
    all other rows, whatever the folds.
    """
    (n, p), fold_count = table.X.shape, len(table.sizes)
    residuals = np.empty((components + 1, table.Y.shape[1], n))
    residuals[0] = table.Y.T * (-n / (n - 1))
    gram = table.make_gram_multiplier() if _is_gram_cheaper(n, p, fold_count, components) else None
    batch_size = max(8, min(_BATCH_FOLDS, _BATCH_CELLS // (components * p)))
    scores, bounds, rank = np.empty((n, components)), table.bounds.tolist(), 0
    for start in range(0, fold_count, batch_size):
        fits = fit_folds(table, np.arange(start, min(start + batch_size, fold_count)), components, scale, gram)
        for fold, weights in enumerate(fits.weights, start):
            held_out = slice(bounds[fold], bounds[fold + 1])
            np.dot(table.X[held_out], weights.T, out=scores[held_out])
        _fill_residuals(fits, scores, table.Y, table.bounds[start:], table.moments[start:], residuals[1:])
        is_at_rank = fits.x_residual_shares.max() < _TOLERANCE
        rank = max(rank, int(fits.error_gains.any(axis=0).sum()) if is_at_rank else components)
    return residuals[: rank + 1]


def _is_gram_cheaper(n: int, p: int, folds: int, components: int) -> bool:
    """Costs are in multiplications at BLAS speed. The kernel and thin products run at about half of it."""
    gram_cost = p * p * (n / 2 + 5 * components * folds)
    row_cost = 3.5 * components * (folds - 1) * n * (p + 40)
    return n >= p and gram_cost + _GRAM_OVERHEAD < row_cost


def fit_folds(table: FoldedTable, folds: ndarray, components: int, scale: bool, gram: Multiplier | None) -> FoldFits:
    """Fit the training rows of `folds`, and refit any inaccurate fold with the next algorithm."""
    fits = _run_simpls(table, folds, components, scale, gram)
    errors = _EPSILON * fits.error_gains.sum(axis=1)
    if gram is None:
        for index in (errors > _TOLERANCE).nonzero()[0].tolist():
            _refit_in_singular_basis(fits, index, table, folds[index])
    elif (inaccurate := errors * (fits.y_norms / table.y_norms).max(axis=1) > _TOLERANCE).any():
        for field, refitted in zip(fits, fit_folds(table, folds[inaccurate], components, scale, None), strict=True):
            field[inaccurate] = refitted
    return fits


def _refit_in_singular_basis(fits: FoldFits, index: int, table: FoldedTable, fold: int) -> None:
    """Replace fit `index`. Each weak direction gets its own column, where no strong one's rounding error masks it."""
    is_training, scales = table.folds != fold, fits.scales[index]
    centered = table.X - table.X[is_training].mean(axis=0)
    axes = np.linalg.svd(centered[is_training] * scales, full_matrices=False).Vh * scales
    rotated = FoldedTable(centered @ axes.T, table.Y, table.folds)
    rank = int(np.count_nonzero(fits.error_gains[index]))  # rotated columns beyond it are rounding error
    refit = _run_simpls(rotated, np.array([fold]), rank, scale=False, gram=None)
    fits.weights[index, :rank] = refit.weights[0] @ axes
    fits.loadings[index, :rank] = refit.loadings[0]


def _run_simpls(table: FoldedTable, folds: ndarray, components: int, scale: bool, gram: Multiplier | None) -> FoldFits:
    multiply, uses_gram = gram or table.multiply, gram is not None
    moments = table.moments.take(folds, axis=0)
    fits = _initialize_fits(moments, table.origin, table.y_norms, components, scale)
    # A Gram matrix carries the rounding error of the held-out rows too.
    x_norms = np.sqrt(table.moments[[-1] * len(folds), 0] if uses_gram else moments[:, 0])
    for k in range(components):
        directions = _find_dominant_directions(fits.cross)
        if not _add_component(fits, k, directions, multiply(folds, directions * fits.scales), x_norms, uses_gram):
            break
    return fits


def _find_dominant_directions(cross: ndarray) -> ndarray:
    """Return each fold's direction of greatest covariance with the responses, as folds × p."""
    if cross.shape[1] == 1:
        return cross[:, 0]  # a view: `_add_component` reads it before deflating
    if cross.shape[1] > cross.shape[2]:
        return np.linalg.svd(cross, full_matrices=False).Vh[:, 0] * abs(cross).max(axis=(1, 2))[:, None]
    return (np.linalg.eigh(cross @ cross.mT).eigenvectors.mT[:, -1:] @ cross)[:, 0]


@kernel
def _dot(left: ndarray, right: ndarray) -> float:
    total = 0.0
    for j in range(len(left)):
        total += left[j] * right[j]
    return total


@kernel
def _compute_weighted_norm(vector: ndarray, weights: ndarray) -> float:
    total = 0.0
    for j in range(len(vector)):
        total += (vector[j] * weights[j]) ** 2
    return np.sqrt(total)


@kernel
def _project_out(basis: ndarray, vector: ndarray) -> None:
    """Remove from `vector` (p) its part in the orthonormal rows of `basis`."""
    for k in range(len(basis)):
        unit = basis[k]
        projection = _dot(unit, vector)
        for j in range(len(vector)):
            vector[j] -= projection * unit[j]


@kernel
def _initialize_fits(moments: ndarray, origin: ndarray, y_norms: ndarray, components: int, scale: bool) -> FoldFits:
    """Center and scale `moments`, those of a batch's folds in a `FoldedTable`."""
    fold_count, responses, p = len(moments), len(y_norms), len(origin)
    fits = FoldFits(
        cross=np.zeros((fold_count, responses, p)),
        means=np.zeros((fold_count, p)),
        scales=np.zeros((fold_count, p)),
        precisions=np.zeros((fold_count, p)),
        x_residual_shares=np.zeros(fold_count),
        y_norms=np.zeros((fold_count, responses)),
        basis=np.zeros((fold_count, components, p)),
        weights=np.zeros((fold_count, components, p)),
        loadings=np.zeros((fold_count, components, responses)),
        error_gains=np.zeros((fold_count, components)),
    )
    for s in range(fold_count):
        squares, sums, count = moments[s, 0], moments[s, 1], moments[s, 1, p]
        mean, factors, precision, total = fits.means[s], fits.scales[s], fits.precisions[s], 0.0
        for j in range(p):
            mean[j] = sums[j] / np.sqrt(count)
            sum_of_squares = squares[j] - mean[j] ** 2
            rounding = RELATIVE_ROUNDING**2 * (squares[j] + count * origin[j] ** 2)
            varies = sum_of_squares > max(rounding, RELATIVE_ROUNDING * count * squares[j])
            factors[j] = (1 / np.sqrt(sum_of_squares) if scale else 1.0) if varies else 0.0
            rounding *= max(1, count / 16)  # summation error grows with the row count
            precision[j] = 1 / (factors[j] * np.sqrt(rounding)) if varies else 0.0
            total += sum_of_squares * factors[j] ** 2
        if total > 0:  # a common factor leaves the fit unchanged and prevents overflow
            fits.x_residual_shares[s], size = 1.0, np.sqrt(total)
            for j in range(p):
                factors[j] /= size
                precision[j] *= size
        for r in range(responses):
            cross_row, products, y_mean = fits.cross[s, r], moments[s, 2 + r], moments[s, 2 + r, p] / count
            for j in range(p):
                cross_row[j] = (products[j] - y_mean * sums[j]) * factors[j]
            fits.y_norms[s, r] = y_norms[r]
    return fits


@kernel
def _add_component(
    fits: FoldFits, k: int, directions: ndarray, products: ndarray, x_norms: ndarray, uses_gram: bool
) -> bool:
    """Fill in component `k` of each fold, and deflate `fits.cross`. Returns whether any fold has more to explain.

    `products` (folds × p) is XᵀX, before centering and scaling, times the scaled `directions`.
    """
    fold_count, responses, p = fits.cross.shape
    has_residual = False
    for s in range(fold_count):
        direction, product, mean, scale = directions[s], products[s], fits.means[s], fits.scales[s]
        weight, unit, basis = fits.weights[s, k], fits.basis[s, k], fits.basis[s]
        for j in range(p):
            weight[j] = direction[j] * scale[j]
        offset, size = _dot(mean, weight), _compute_weighted_norm(weight, x_norms[s])
        gram_size = size if uses_gram else 0.0
        # Through a Gram matrix, a very weak score's square can round to a negative value.
        square = max(_dot(weight, product) - offset * offset, _EPSILON * gram_size**2)
        factor = 1 / np.sqrt(square) if square > 0 else 0.0
        for j in range(p):
            weight[j] *= factor
            unit[j] = (product[j] - offset * mean[j]) * factor * scale[j]
        fits.error_gains[s, k] = size * factor
        fits.x_residual_shares[s] -= _dot(unit, unit)
        # Textbook SIMPLS projects once, and loses orthogonality. With one response only the newest vector's
        # share is more than rounding, so the first pass is short.
        _project_out(basis[max(k - 1, 0) if responses == 1 else 0 : k], unit)
        _project_out(basis[:k], unit)
        length = np.sqrt(_dot(unit, unit))
        if length == 0:
            continue
        for j in range(p):
            unit[j] /= length
        for r in range(responses):
            remaining = fits.cross[s, r]
            fits.loadings[s, k, r] = _dot(remaining, direction) * factor
            _project_out(basis[k : k + 1], remaining)
            _project_out(basis[: k + 1], remaining)
            fits.y_norms[s, r] += gram_size * factor * abs(fits.loadings[s, k, r])  # the Gram matrix's own error
            if _compute_weighted_norm(remaining, fits.precisions[s]) > np.sqrt(p) * fits.y_norms[s, r]:
                has_residual = True
            else:  # the remainder is rounding error, which must not be fitted
                for j in range(p):
                    remaining[j] = 0.0
    return has_residual


@kernel
def _fill_residuals(
    fits: FoldFits, scores: ndarray, Y: ndarray, bounds: ndarray, moments: ndarray, out: ndarray
) -> None:
    """Fill `out` (components × responses × n) from uncentered `scores`. `bounds` and `moments` start at the batch."""
    fold_count, components, p = fits.weights.shape
    offsets = np.empty(components)
    for s in range(fold_count):
        sums, count = moments[s, 1], moments[s, 1, p]
        for k in range(components):
            offsets[k] = _dot(fits.weights[s, k], sums) / count
        for i in range(bounds[s], bounds[s + 1]):
            for r in range(Y.shape[1]):
                residual = moments[s, 2 + r, p] / count - Y[i, r]
                for k in range(components):
                    residual += (scores[i, k] - offsets[k]) * fits.loadings[s, k, r]
                    out[k, r, i] = residual
