"""PLS cross-validation folds: the assignment of rows, and the moments and products of each training set."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from rankpick.config.settings import PLSSettings
from rankpick.exceptions import InputError
from rankpick.utils.jit import kernel
from rankpick.utils.labels import encode_labels, find_connected_components

type Multiplier = Callable[[ndarray, ndarray], ndarray]  # (folds, a vector for each) -> training XᵀX times each vector


def encode_rows(row_count: int, ids: ArrayLike | None, groups: ArrayLike | None) -> tuple[ndarray, ndarray]:
    """Return each row's sample and unit code. A unit is a set of rows connected by a shared id or group."""
    samples = np.arange(row_count) if ids is None else _encode_row_labels(ids, row_count, "ids")
    if groups is None:
        return samples, samples
    group_codes = _encode_row_labels(groups, row_count, "groups")
    return samples, find_connected_components(samples.tolist(), group_codes.tolist())


def _encode_row_labels(row_labels: ArrayLike, row_count: int, name: str) -> ndarray:
    labels = np.asarray(row_labels, dtype=object)
    if labels.shape != (row_count,):
        raise InputError(f"{name} has shape {labels.shape}. Give one label for each of the {row_count} rows.")
    for row, label in enumerate(labels):
        # NaN and pandas' NA are the labels that do not equal themselves.
        if label is None or str(label == label) != "True":
            raise InputError(f"{name} has no label for row {row + 1}. Give every row one.")
    return encode_labels(labels)


def assign_folds(units: ndarray, settings: PLSSettings) -> ndarray:
    """Return each row's zero-based fold. Units are assigned whole, in order of first appearance."""
    unit_count = int(units.max()) + 1
    folds = settings.n_folds or unit_count
    noun = "rows" if unit_count == len(units) else "groups of rows that share an id or a group"
    if unit_count < 2:
        raise InputError(f"Cross-validation needs two or more {noun}, and the data have {unit_count}.")
    if folds > unit_count:
        raise InputError(
            f"n_folds is {folds}, but the data have only {unit_count} {noun}. Use {unit_count} or fewer, or 'loo' to "
            "leave out one at a time."
        )
    unit_folds = np.arange(unit_count) % folds
    if settings.fold_type == "consecutive":
        unit_folds = np.arange(folds).repeat(np.bincount(unit_folds))
    elif settings.fold_type == "random" and folds < unit_count:
        unit_folds = np.random.default_rng(settings.seed).permutation(unit_folds)
    return unit_folds[units]


def get_max_components(folds: ndarray, predictor_count: int, settings: PLSSettings) -> int:
    """Return `max_components`, capped by the predictor count and the smallest training set."""
    training_row_count = len(folds) - int(np.bincount(folds).max())
    if training_row_count < 2:
        raise InputError(
            f"The largest fold leaves {training_row_count} of {len(folds)} rows to train on, and one component "
            "needs 2. Use more folds or more rows."
        )
    return min(settings.max_components, training_row_count - 1, predictor_count)


class FoldedTable:
    """X (n × p) and Y (n × responses), roughly centered and sorted so that fold f holds out `bounds[f]:bounds[f + 1]`.

    `moments` is (folds + 1) × (2 + responses) × (p + 1): Σx², Σx and each Σyx over a fold's training rows. Its last
    column is for an x of 1, so it holds the row count and each Σy. Its last fold trains on all rows.
    """

    def __init__(self, X: ndarray, Y: ndarray, folds: ndarray) -> None:
        self.order, self.sizes = folds.argsort(kind="stable"), np.bincount(folds)
        self.folds, self.bounds = folds[self.order], np.array([0, *accumulate(self.sizes.tolist())])
        # Each fold subtracts its own mean later. Shifting by a typical row prevents cancellation there. Unlike the
        # mean it is cheap to find, is robust to outliers, and makes a constant column exactly 0.
        sample = X[:: max(1, len(X) // 8)]
        self.origin = sample[np.einsum("ij,ij->i", sample, sample).argsort()[len(sample) // 2]].copy()
        self.y_origin = Y.sum(axis=0) / len(Y)
        self.X, self.Y = np.empty(X.shape), (Y - self.y_origin).take(self.order, axis=0)
        self.moments = _sort_and_sum(X, self.origin, self.order, self.bounds, self.Y, self.X)
        self.y_norms = np.sqrt(np.einsum("ij,ij->j", self.Y, self.Y))

    def multiply(self, folds: ndarray, vectors: ndarray) -> ndarray:
        """The `Multiplier` that makes one pass over the rows."""
        return _multiply_rows(self.X, self.folds, False, folds, vectors)

    def make_gram_multiplier(self) -> Multiplier:
        """Return a `Multiplier` of consecutive `folds` that subtracts the held-out part from the Gram matrix XᵀX."""
        X, bounds = self.X, self.bounds.tolist()
        if len(self.sizes) * X.shape[1] <= len(X):
            grams = np.array([X[start:stop].T @ X[start:stop] for start, stop in pairwise(bounds)])
            np.subtract(grams.sum(axis=0), grams, out=grams)
            return lambda folds, vectors: (vectors[:, None] @ grams[folds[0] : folds[-1] + 1])[:, 0]

        total = X.T @ X  # a Gram matrix for each fold would be larger than X

        def multiply(folds: ndarray, vectors: ndarray) -> ndarray:
            held_out = slice(bounds[folds[0]], bounds[folds[-1] + 1])
            return vectors @ total - _multiply_rows(X[held_out], self.folds[held_out], True, folds, vectors)

        return multiply


@kernel
def _sort_and_sum(X: ndarray, origin: ndarray, order: ndarray, bounds: ndarray, Y: ndarray, rows: ndarray) -> ndarray:
    """Fill `rows` (n × p) with `X[order] - origin`, and return `FoldedTable.moments`. `Y` is already sorted."""
    blocks, p = len(bounds) - 1, X.shape[1]
    block_moments = np.zeros((blocks + 1, 2 + Y.shape[1], p + 1))
    moments = np.zeros(block_moments.shape)
    for block in range(blocks):
        squares, sums = block_moments[block, 0], block_moments[block, 1]
        for i in range(bounds[block], bounds[block + 1]):
            source, row = X[order[i]], rows[i]
            for j in range(p):
                value = source[j] - origin[j]
                row[j] = value
                squares[j] += value * value
                sums[j] += value
            sums[p] += 1
            for r in range(Y.shape[1]):
                cross, y = block_moments[block, 2 + r], Y[i, r]
                for j in range(p):
                    cross[j] += y * row[j]
                cross[p] += y
    # Add the blocks before a fold to those after it: subtracting from the total would lose digits to an outlier.
    for m in range(block_moments.shape[1]):
        for block in range(blocks):
            for j in range(p + 1):
                moments[block + 1, m, j] = moments[block, m, j] + block_moments[block, m, j]
        for block in range(blocks - 1, -1, -1):
            for j in range(p + 1):
                moments[block, m, j] += block_moments[block + 1, m, j]
                block_moments[block, m, j] += block_moments[block + 1, m, j]
    return moments


@kernel
def _multiply_rows(X: ndarray, row_folds: ndarray, held_out: bool, folds: ndarray, vectors: ndarray) -> ndarray:
    """XᵀX over each fold's training rows, or else its `held_out` rows, times its row of `vectors` (folds × p).

    `row_folds` (n) is the fold that holds out each row. The loop is unrolled over four rows and two vectors to
    fill the FMA units. It is over twice as fast as BLAS, whose packing dominates so thin a product.
    """
    n, padding_index = len(X), len(folds)  # an unpaired fold is paired with a padding row of the result
    products, active_folds = np.zeros((padding_index + 1, X.shape[1])), np.empty(padding_index + 1, np.int64)
    row_masks = np.zeros((padding_index + 1, 4))  # 1 for each of the four rows that an active fold includes
    for i in range(0, n, 4):
        rows = i, min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
        x0, x1, x2, x3 = X[rows[0]], X[rows[1]], X[rows[2]], X[rows[3]]
        active_count = 0
        for s in range(len(folds)):
            active_folds[active_count], used = s, False
            for r in range(4):
                included = i + r < n and (row_folds[rows[r]] == folds[s]) == held_out
                row_masks[active_count, r] = included
                used |= included
            active_count += used
        active_folds[active_count] = padding_index
        for pair in range(0, active_count, 2):
            u, v = vectors[active_folds[pair]], vectors[min(active_folds[pair + 1], padding_index - 1)]
            u0 = u1 = u2 = u3 = v0 = v1 = v2 = v3 = 0.0
            for j in range(len(u)):
                u0, u1, u2, u3 = u0 + x0[j] * u[j], u1 + x1[j] * u[j], u2 + x2[j] * u[j], u3 + x3[j] * u[j]
                v0, v1, v2, v3 = v0 + x0[j] * v[j], v1 + x1[j] * v[j], v2 + x2[j] * v[j], v3 + x3[j] * v[j]
            in_u, in_v = row_masks[pair], row_masks[pair + 1]
            u0, u1, u2, u3 = u0 * in_u[0], u1 * in_u[1], u2 * in_u[2], u3 * in_u[3]
            v0, v1, v2, v3 = v0 * in_v[0], v1 * in_v[1], v2 * in_v[2], v3 * in_v[3]
            first, second = products[active_folds[pair]], products[active_folds[pair + 1]]
            for j in range(len(first)):
                a, b, c, d = x0[j], x1[j], x2[j], x3[j]
                first[j] += u0 * a + u1 * b + u2 * c + u3 * d
                second[j] += v0 * a + v1 * b + v2 * c + v3 * d
    return products[:padding_index]
