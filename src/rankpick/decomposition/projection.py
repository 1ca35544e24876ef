"""Generalized least-squares projection of data on fixed loadings."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rankpick.decomposition.blocks import (
    DataBlock,
    Precision,
    TensorOrBlocks,
    WeightedMatrix,
    compute_factor_lengths,
    split_feature_factor,
    to_blocks,
)
from rankpick.decomposition.factors import khatri_rao
from rankpick.utils.jit import kernel
from rankpick.utils.labels import find_connected_components

type Offsets = Sequence[np.ndarray | None] | None  # each block's O (n_libraries, rank) in the prediction A (D − O)ᵀ

_NULL_EIGENVALUE = 1e-10  # of a Gram matrix that is scaled to a diagonal of at most 1
_MAX_CHUNK_CELLS = 2**21


@kernel
def _refine_nonnegative(grams: np.ndarray, targets: np.ndarray, solutions: np.ndarray) -> None:
    """Run non-negative coordinate descent on `solutions` in place. Shapes: (n, R, R), (n, R) and (n, R)."""
    for problem in range(len(grams)):
        gram, target, solution = grams[problem], targets[problem], solutions[problem]
        for _ in range(1000):
            squared_step = squared_norm = 0.0
            for r in range(len(solution)):
                gradient = -target[r]
                for s in range(len(solution)):
                    gradient += gram[r, s] * solution[s]
                new = max(solution[r] - gradient / gram[r, r], 0.0) if gram[r, r] > 0 else 0.0
                squared_step += (new - solution[r]) ** 2
                squared_norm += new**2
                solution[r] = new
            if squared_step <= 1e-16 * squared_norm:
                break


def _solve_nonnegative(grams: np.ndarray, targets: np.ndarray, unconstrained: np.ndarray) -> np.ndarray:
    size, solutions = targets.shape[-1], unconstrained.copy()
    grams, targets = grams.reshape(-1, size, size).copy(), targets.reshape(-1, size).copy()
    _refine_nonnegative(grams, targets, solutions.reshape(-1, size))
    return solutions


def _solve_definite(grams: np.ndarray, targets: np.ndarray, nonneg: bool) -> np.ndarray:
    solutions = np.linalg.solve(grams, targets[..., None])[..., 0]
    return _solve_nonnegative(grams, targets, solutions) if nonneg else solutions


def _sum_by_sample(by_library: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """Contract (..., rank, n_libraries) with `profiles` (libraries per sample, rank), to (..., n_samples, rank)."""
    return (by_library.reshape(*by_library.shape[:-1], -1, len(profiles)) @ profiles.T[..., None])[..., 0].mT


def _compute_sample_grams(
    data: WeightedMatrix, loadings: np.ndarray, design: np.ndarray, profiles: np.ndarray
) -> np.ndarray:
    """Return Σᵢ a_ir a_is (d_s Wᵢ) over the features i, summed by sample, of shape (..., n_samples, rank r, rank s)."""
    rank = len(design)
    if data.shares_precision:
        weighted = data.precision.apply(design).reshape(rank, -1, len(profiles))
        return data.compute_gram(loadings)[..., None, :, :] * (weighted @ profiles).transpose(1, 2, 0)
    loadings = loadings.reshape((1,) * (data.weighted.ndim - loadings.ndim) + loadings.shape)
    design = design.reshape(rank, *[1] * (loadings.ndim - 1), -1)
    step, grams = max(_MAX_CHUNK_CELLS // data.weighted.size, 1), []
    for start in range(0, rank, step):
        products = np.moveaxis(loadings[..., start : start + step], -1, 0)[..., None, :] * loadings.mT
        grams.append(_sum_by_sample(products @ data.precision.apply(design[start : start + step]), profiles))
    return np.moveaxis(np.concatenate(grams), 0, -1)


def _find_sample_clusters(blocks: Sequence[DataBlock], sample_count: int) -> np.ndarray:
    """Label sets of samples such that no subject or fixed effect links two sets in any block's W."""
    samples, links = [np.arange(sample_count)], [-1 - np.arange(sample_count)]
    link_count = 0
    for block in blocks:
        precision = block.precision
        library_samples = np.repeat(block.indices[0], len(precision.subjects) // len(block.indices[0]))
        libraries, effects = np.nonzero(precision.fixed_effects)
        samples.append(library_samples[libraries])
        links.append(link_count + effects)
        link_count += precision.fixed_effects.shape[1]
        if precision.correlation:
            samples.append(library_samples)
            links.append(link_count + precision.subjects)
            link_count += precision.subjects.max() + 1
    if not link_count:
        return samples[0]
    linked = find_connected_components(np.concatenate(samples).tolist(), np.concatenate(links).tolist())[:sample_count]
    # Clusters are padded to the largest, so merge the small ones up to that size (next-fit bin packing).
    sizes, bins, bin_index, bin_size = np.bincount(linked).tolist(), [], 0, 0
    capacity = max(sizes)
    for size in sizes:
        bin_index, bin_size = (bin_index, bin_size + size) if bin_size + size <= capacity else (bin_index + 1, size)
        bins.append(bin_index)
    return np.array(bins)[linked]


class SampleProjector:
    """Generalized least squares for the sample loadings, with the factors of the other modes fixed.

    The normal equations are summed over the blocks. Samples that share a subject or a fixed effect form a cluster and
    are solved jointly, at a cost per sample that is quadratic in the size of the largest cluster.
    """

    def __init__(self, data: TensorOrBlocks) -> None:
        self.blocks = to_blocks(data)
        self._clusters = _find_sample_clusters(self.blocks, compute_factor_lengths(self.blocks)[1])
        order, sizes = np.argsort(self._clusters, kind="stable"), np.bincount(self._clusters)
        self._slots = order.argsort() - (sizes.cumsum() - sizes)[self._clusters]  # indices within the clusters
        self._cluster_count, self._slot_count = len(sizes), int(sizes.max())

    @cached_property
    def _matrices(self) -> list[WeightedMatrix]:
        return [WeightedMatrix(block.matrix, block.precision) for block in self.blocks]

    def compute_block_equations(
        self,
        block: DataBlock,
        data: WeightedMatrix,
        loadings: np.ndarray,
        factors: Sequence[np.ndarray],
        offset: np.ndarray | None,
    ) -> np.ndarray:
        """Return the augmented normal equations (..., n_clusters, n, n + 1), with n = largest cluster size × rank.

        `data` is `block` or a batch of its subsets, and `loadings` (..., n_features, rank) are those of its features.
        """
        rank, rows = loadings.shape[-1], block.indices[0]
        profiles = _compute_profiles(block, factors, rank)
        clusters, slots = self._clusters[rows], self._slots[rows]
        targets = loadings.mT @ data.weighted
        if offset is not None:
            targets += data.multiply_prediction(loadings, offset.T)
        equations = np.zeros(
            (*targets.shape[:-2], self._cluster_count, self._slot_count, rank, self._slot_count * rank + 1)
        )
        equations[..., -1][..., clusters, slots, :] = _sum_by_sample(targets, profiles)
        # W is block diagonal over the clusters, so one product with it gives one column of every cluster's matrix.
        for slot in range(self._slot_count):
            design = ((slots == slot)[:, None] * profiles.T[:, None]).reshape(rank, -1)
            grams = _compute_sample_grams(data, loadings, design, profiles)
            equations[..., clusters, slots, :, slot * rank : (slot + 1) * rank] = grams
        return equations.reshape(*equations.shape[:-3], -1, equations.shape[-1])

    def _add_ridge(self, equations: np.ndarray, ridge: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        diagonal = np.full((self._slot_count, equations.shape[-2] // self._slot_count), ridge).ravel()
        return equations[..., :-1] + np.diag(diagonal), equations[..., -1]

    def _gather_samples(self, solutions: np.ndarray) -> np.ndarray:
        return solutions.reshape(*solutions.shape[:-1], self._slot_count, -1)[..., self._clusters, self._slots, :]

    def solve_equations(self, equations: np.ndarray, ridge: np.ndarray, nonneg: bool) -> np.ndarray:
        """Return the loadings (..., n_samples, rank) for a strictly positive `ridge` (rank,)."""
        return self._gather_samples(_solve_definite(*self._add_ridge(equations, ridge), nonneg))

    def project(
        self,
        factors: Sequence[np.ndarray],
        ridge: float | np.ndarray = 0.0,
        nonneg: bool = False,
        offsets: Offsets = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples' loadings and their variances per unit of residual variance, both (n_samples, rank).

        Both are NaN where a loading is not identified, and `nonneg` does not change the variances. `factors[1]` is
        ignored. `ridge` is added to the diagonal of each sample's Gram matrix.
        """
        rank, feature_factors = factors[0].shape[1], split_feature_factor(factors[0], self.blocks)
        parts = zip(self.blocks, self._matrices, feature_factors, offsets or [None] * len(self.blocks), strict=True)
        equations = sum(
            self.compute_block_equations(block, data, a, factors, offset) for block, data, a, offset in parts
        )
        grams, targets = self._add_ridge(np.asarray(equations), ridge)
        # Scale by the diagonal that complete, unweighted data would give, so that rounding residue counts as zero.
        diagonal = ridge + sum(
            (loadings**2).sum(axis=0) * (_compute_profiles(block, factors, rank) ** 2).sum(axis=0)
            for block, loadings in zip(self.blocks, feature_factors, strict=True)
        )
        scales = np.tile(np.where(diagonal > 0, diagonal, np.inf) ** -0.5, self._slot_count)
        eigenvalues, vectors = np.linalg.eigh(grams * np.outer(scales, scales))
        is_null = eigenvalues[:, None] < _NULL_EIGENVALUE
        roots = scales[:, None] * vectors / np.sqrt(np.where(is_null, np.inf, eigenvalues[:, None]))
        solutions = np.matvec(roots, np.vecmat(targets, roots))
        if nonneg:
            solutions = _solve_nonnegative(grams, targets, solutions)
        undefined = np.where((vectors**2 * is_null).sum(axis=2) < 1e-8, 0.0, np.nan)
        return self._gather_samples(solutions + undefined), self._gather_samples((roots**2).sum(axis=2) + undefined)


def _compute_profiles(block: DataBlock, factors: Sequence[np.ndarray], rank: int) -> np.ndarray:
    """Return the Khatri–Rao product (libraries per sample, rank) of the block's rows of `factors[2:]`."""
    own_rows = [factor[rows] for factor, rows in zip(factors[2:], block.indices[1:], strict=True)]
    return khatri_rao(own_rows or [np.ones((1, rank))])


def compute_normal_equations(
    matrix: np.ndarray, design: np.ndarray, precision: Precision | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrices (n_columns, rank, rank) and targets of each column's regression on `design`.

    `matrix` is (n_rows, n_columns), with NaN for missing cells, and `precision` is W over the rows.
    """
    data = WeightedMatrix(matrix.T, precision or Precision(observed=np.ones(len(matrix), dtype=bool)))
    return data.precision.compute_grams(design) * data.has_data[:, None, None], data.weighted @ design


def fit_component_weights(data: TensorOrBlocks, factors: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares non-negative weights of unit-norm `factors`, and the components' squared W-norms."""
    blocks, rank = to_blocks(data), factors[0].shape[1]
    gram, target = 1e-12 * np.eye(rank), np.zeros(rank)
    for block, loadings in zip(blocks, split_feature_factor(factors[0], blocks), strict=True):
        grams, targets = compute_normal_equations(block.matrix.T, block.compute_design(factors), block.precision)
        gram += np.einsum("ir,irs,is->rs", loadings, grams, loadings)
        target += np.einsum("ir,ir->r", loadings, targets)
    return _solve_definite(gram, target, nonneg=True), gram.diagonal()
