"""Data blocks, and the precision operator W that weights a block's libraries."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rankpick.decomposition.factors import khatri_rao
from rankpick.utils.jit import kernel

_NULL_EIGENVALUE = 1e-9  # of a matrix whose eigenvalues lie in [0, 1]


@kernel
def _multiply_inverse_covariance(
    matrices: np.ndarray, observed: np.ndarray, subjects: np.ndarray, rho: float, result: np.ndarray
) -> None:
    """Write `matrices` (n, rows or 1, libraries) times the V⁻¹ of each row of `observed` (rows, libraries)."""
    bounds, run_count, subject_count = np.zeros(len(subjects) + 1, np.uint64), 0, 0  # of runs of one subject
    for c in range(len(subjects)):
        run_count += c == 0 or subjects[c] != subjects[c - 1]
        bounds[run_count], subject_count = c + 1, max(subject_count, subjects[c] + 1)
    shrinkage, levels = np.empty(subject_count), np.empty(subject_count)
    for row in range(len(observed)):
        source = min(row, matrices.shape[1] - 1)
        for n in range(-1, len(matrices)):  # pass −1 counts each subject's libraries
            for s in range(subject_count):
                levels[s] = 0.0
            for run in range(run_count if rho else 0):
                total = 0.0
                for c in range(bounds[run], bounds[run + 1]):
                    value = matrices[n, source, c] if n >= 0 else 1.0
                    total += value if observed[row, c] else 0.0
                levels[subjects[bounds[run]]] += total
            for s in range(subject_count if n < 0 else 0):
                shrinkage[s] = rho / (1 - rho + max(levels[s], 1.0) * rho)
            for run in range(run_count if n >= 0 else 0):
                level = shrinkage[subjects[bounds[run]]] * levels[subjects[bounds[run]]]
                for c in range(bounds[run], bounds[run + 1]):
                    value = matrices[n, source, c] - level
                    result[n, row, c] = value if observed[row, c] else 0.0


def _to_kernel_array(array: np.ndarray, dtype: type) -> np.ndarray:
    """Return it C-contiguous and writable, since Numba compiles a kernel again for any other flags."""
    return array if array.dtype == dtype and array.flags.carray else np.array(array, dtype, order="C")


class Precision:
    """The operator W = V⁻¹ − V⁻¹Z (ZᵀV⁻¹Z)⁺ ZᵀV⁻¹ over a block's libraries, which is never formed.

    V⁻¹ has the diagonal block I − 11ᵀ ρ / (1 − ρ + nρ) for a subject with n observed libraries. W is zero at
    unobserved libraries. Libraries are in C order of the block's non-feature axes.

    `fixed_effects` is Z (n_libraries, n_effects), which may be rank-deficient. `subjects` has a code per library, and
    `correlation` is ρ. If `observed` (..., n_libraries) has leading axes, each row has the W of its own cells.

    Examples
    --------
    >>> Precision(subjects=[0, 0, 1, 1], correlation=1).apply(np.array([1.0, 3, 10, 20]))
    array([-1.,  1., -5.,  5.])
    """

    def __init__(
        self,
        fixed_effects: ArrayLike | None = None,
        subjects: ArrayLike | None = None,
        correlation: float = 0.0,
        observed: ArrayLike | None = None,
    ) -> None:
        by_library: Any = subjects if fixed_effects is None else fixed_effects
        count = len(by_library) if observed is None else np.shape(observed)[-1]
        self.fixed_effects = np.zeros((count, 0)) if fixed_effects is None else np.asarray(fixed_effects, dtype=float)
        self.subjects = np.asarray(subjects) if correlation else np.zeros(count, dtype=int)
        self.correlation = float(correlation)
        self.observed = np.ones(count, dtype=bool) if observed is None else _to_kernel_array(np.asarray(observed), bool)

    @property
    def is_diagonal(self) -> bool:
        """Whether W is the identity on the observed libraries."""
        return not self.correlation and not self.fixed_effects.shape[1]

    def restrict(self, observed: np.ndarray) -> Precision:
        """Return the W of the cells that are also in the mask `observed`, of shape (..., n_libraries)."""
        observed = self.observed & observed
        if observed.shape == self.observed.shape and np.count_nonzero(observed) == np.count_nonzero(self.observed):
            return self
        return Precision(self.fixed_effects, self.subjects, self.correlation, observed)

    def take(self, libraries: np.ndarray) -> Precision:
        """Return the W of the libraries with these distinct indices, in that order."""
        effects, subjects = self.fixed_effects[libraries], self.subjects[libraries]
        precision = Precision(effects, subjects, self.correlation, self.observed[..., libraries])
        if self.fixed_effects.shape[1] and np.count_nonzero(precision.observed) == np.count_nonzero(self.observed):
            basis, root = self._effect_factorization  # only the order of the observed libraries changes
            precision._effect_factorization = basis[libraries], root
        return precision

    def _apply_inverse_covariance(self, matrix: np.ndarray) -> np.ndarray:
        shape, observed = np.broadcast(matrix, self.observed).shape, self.observed.reshape(-1, len(self.subjects))
        if not (result := np.empty(shape)).size:
            return result
        # The kernel broadcasts only a matrix that has length 1 on all leading axes of `observed`.
        source_count = 1 if prod(matrix.shape[-self.observed.ndim : -1]) == 1 else len(observed)
        if matrix.size * len(observed) != result.size * source_count:
            matrix = np.broadcast_to(matrix, shape)
        matrices = _to_kernel_array(matrix, float).reshape(-1, source_count, len(self.subjects))
        rows = result.reshape(-1, *observed.shape)
        _multiply_inverse_covariance(matrices, observed, self.subjects, self.correlation, rows)
        return result

    def _compute_grams(self, design: np.ndarray, operator: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        if self.observed.ndim == 1:
            return operator(design.T) @ design
        grams = np.empty((*self.observed.shape[:-1], design.shape[1], design.shape[1]))
        for index, column in enumerate(design.T):  # one at a time, to limit memory
            grams[..., index] = operator(column) @ design
        return grams

    def compute_grams(self, design: np.ndarray) -> np.ndarray:
        """Return DᵀWD, of shape (*observed.shape[:-1], k, k), for a `design` D of shape (n_libraries, k)."""
        return self._compute_grams(design, self.apply)

    @property
    def _observed_effects(self) -> np.ndarray:
        return self.fixed_effects * self.observed.reshape(-1, len(self.subjects)).any(axis=0)[:, None]

    @cached_property
    def _effect_factorization(self) -> tuple[np.ndarray, np.ndarray]:
        """An orthonormal basis Q (libraries, k) of Z, and a root S (..., k, k) of (QᵀV⁻¹Q)⁺ = SSᵀ."""
        effects = self._observed_effects
        norms = np.sqrt(np.einsum("ck,ck->k", effects, effects))
        vectors, singular_values, _ = np.linalg.svd(effects / np.where(norms > 0, norms, 1), full_matrices=False)
        basis = vectors[:, singular_values > _NULL_EIGENVALUE]
        if self.observed.ndim == 1 and not self.correlation:
            return basis, np.eye(basis.shape[1])
        eigenvalues, vectors = np.linalg.eigh(self._compute_grams(basis, self._apply_inverse_covariance))
        return basis, vectors / np.sqrt(np.where(eigenvalues > _NULL_EIGENVALUE, eigenvalues, np.inf))[..., None, :]

    @cached_property
    def _estimator(self) -> np.ndarray:
        """(QᵀV⁻¹Q)⁺QᵀV⁻¹, of shape (k, libraries). `observed` must be 1-D."""
        return self._effect_factorization[1] @ self.complement[1]

    def _fit_basis_coefficients(self, matrix: np.ndarray) -> np.ndarray:
        basis, root = self._effect_factorization
        if root.ndim == 2 and not np.isnan(matrix).any():  # one small operator serves all rows
            return matrix @ self._estimator.T
        return np.matvec(root, np.vecmat(self._apply_inverse_covariance(matrix) @ basis, root))

    @cached_property
    def _basis_to_effects(self) -> np.ndarray:
        return np.linalg.pinv(self._observed_effects.T @ self._effect_factorization[0], rtol=0)

    def fit_fixed_effects(self, matrix: np.ndarray) -> np.ndarray:
        """Return the minimum-norm GLS coefficients (n_rows, n_effects) of `matrix`, in which NaN is unobserved."""
        precision, missing = self, np.isnan(matrix)
        if missing.any():
            libraries = ~missing.all(axis=0)
            precision = self.restrict(~missing if (missing.any(axis=0) & libraries).any() else libraries)
            matrix = np.where(missing, 0.0, matrix)
        return precision._fit_basis_coefficients(matrix) @ precision._basis_to_effects

    def remove_fixed_effects(self, matrix: np.ndarray) -> np.ndarray:
        """Return the generalized least-squares residuals of `matrix` (..., n_libraries) on the fixed effects."""
        if not self.fixed_effects.shape[1]:
            return matrix
        return matrix - self._fit_basis_coefficients(matrix) @ self._effect_factorization[0].T

    def apply(self, matrix: np.ndarray) -> np.ndarray:
        """Return `matrix` @ W, of shape (..., n_libraries). Unobserved cells are ignored and are 0 in the result."""
        return self._apply_inverse_covariance(self.remove_fixed_effects(matrix))

    @cached_property
    def degrees_of_freedom(self) -> np.ndarray:
        """The rank of W, of shape `observed.shape[:-1]`."""
        rank = np.count_nonzero(self.observed, axis=-1)
        if self.correlation == 1:
            in_order = np.argsort(self.subjects, kind="stable")
            starts = np.flatnonzero(np.diff(self.subjects[in_order], prepend=-1))
            rank = rank - np.logical_or.reduceat(self.observed[..., in_order], starts, axis=-1).sum(axis=-1)
        if self.fixed_effects.shape[1]:
            rank = rank - self._effect_factorization[1].any(axis=-2).sum(axis=-1)
        return np.asarray(rank)

    @cached_property
    def complement(self) -> tuple[np.ndarray, np.ndarray]:
        """γ (n_subjects,) and U (k, n_libraries) in I − W = Σ_s γ_s 1_s 1_sᵀ + UᵀU. `observed` must be 1-D."""
        counts, rho = np.bincount(self.subjects, self.observed), self.correlation
        basis = np.matmul(*self._effect_factorization) if self.fixed_effects.shape[1] else self.fixed_effects
        return rho / (1 - rho + np.maximum(counts, 1) * rho), self._apply_inverse_covariance(basis.T)


class DataBlock:
    """One data type's tensor, with the rows that its samples and times have in the shared factors.

    `values` is (n_features, n_samples, ...), with NaN for missing cells. All blocks have the same number of axes, and
    factor 0 stacks their features. `indices` has the factor rows of each later axis, by default 0, 1, 2, ….
    `penalty_weight` multiplies the feature mode's λ.
    """

    def __init__(
        self,
        values: ArrayLike,
        indices: Sequence[ArrayLike] | None = None,
        precision: Precision | None = None,
        penalty_weight: float = 1.0,
    ) -> None:
        self.values, self.penalty_weight = np.asarray(values, dtype=float), float(penalty_weight)
        shape = self.values.shape[1:]
        self.indices = [np.arange(length) for length in shape] if indices is None else [*map(np.asarray, indices)]
        self.precision = precision or Precision(observed=np.ones(prod(shape), dtype=bool))

    @property
    def matrix(self) -> np.ndarray:
        """The values as (n_features, n_libraries)."""
        return self.values.reshape(len(self.values), len(self.precision.subjects))

    def compute_design(self, factors: Sequence[np.ndarray]) -> np.ndarray:
        """Return the Khatri–Rao product (n_libraries, rank) of the block's rows of `factors[1:]`."""
        return khatri_rao([factor.take(rows, axis=-2) for factor, rows in zip(factors[1:], self.indices, strict=True)])


type TensorOrBlocks = np.ndarray | Sequence[DataBlock]


def to_blocks(data: TensorOrBlocks) -> list[DataBlock]:
    """Wrap a single tensor as one block."""
    return [DataBlock(data)] if isinstance(data, np.ndarray) else list(data)


def compute_factor_lengths(blocks: Sequence[DataBlock]) -> tuple[int, ...]:
    """Return the row count of each factor."""
    rows_by_mode = zip(*(block.indices for block in blocks), strict=True)
    lengths = [int(np.concatenate(rows).max(initial=-1)) + 1 for rows in rows_by_mode]
    return sum(len(block.values) for block in blocks), *lengths


def split_feature_factor(factor: np.ndarray, blocks: Sequence[DataBlock]) -> list[np.ndarray]:
    """Return each block's rows of factor 0."""
    stops = np.cumsum([len(block.values) for block in blocks]).tolist()
    return [factor[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


class WeightedMatrix:
    """X of shape (..., n_features, n_libraries) with its product XW, where each feature has the W of its own cells.

    Features share one W, which is much faster, if no cell is missing outside of empty features and empty libraries.
    """

    def __init__(self, matrix: np.ndarray, precision: Precision) -> None:
        observed = matrix == matrix
        observed &= precision.observed
        self.has_data = observed.any(axis=-1)
        libraries = observed.reshape(-1, observed.shape[-1]).any(axis=0)
        observed_count = np.count_nonzero(observed)
        self._all_rows_have_data = self.has_data.all() and self.has_data.ndim == 1
        self.shares_precision = observed_count == np.count_nonzero(self.has_data) * np.count_nonzero(libraries)
        self.precision = precision.restrict(libraries if self.shares_precision else observed)
        residuals = self.precision.remove_fixed_effects(
            matrix if observed_count == matrix.size else np.where(observed, matrix, 0.0)
        )
        self.weighted = residuals if precision.is_diagonal else self.precision.apply(residuals)
        self.squares = np.vecdot(residuals, self.weighted)

    def compute_gram(self, loadings: np.ndarray) -> np.ndarray:
        """Return AᵀA, (..., rank, rank), over the features that have data."""
        return (loadings if self._all_rows_have_data else loadings * self.has_data[..., None]).mT @ loadings

    def multiply_prediction(self, loadings: np.ndarray, design: np.ndarray) -> np.ndarray:
        """Return Aᵀ(AD)W, (..., rank, n_libraries), for `loadings` A and `design` D (..., rank, n_libraries)."""
        if self.shares_precision:
            return self.compute_gram(loadings) @ self.precision.apply(design)
        return loadings.mT @ self.precision.apply(loadings @ design)

    def compute_squared_error(self, loadings: np.ndarray, design: np.ndarray) -> float:
        """Return the sum of the last row of `compute_moments`, which is cheaper alone. X must be 2-D."""
        difference = self.multiply_prediction(loadings, design) - 2 * (loadings.T @ self.weighted)
        return max(float(self.squares.sum() + np.vdot(difference, design)), 0.0)

    @cached_property
    def _data_moments(self) -> np.ndarray:
        counts = self.precision.apply(np.ones(self.weighted.shape[-1])).sum(axis=-1) * self.has_data
        freedom = self.precision.degrees_of_freedom * self.has_data
        return np.array([counts, freedom, np.einsum("...c->...", self.weighted), self.squares])

    def compute_moments(self, loadings: np.ndarray, design: np.ndarray) -> np.ndarray:
        """Return the fields of `ResidualMoments`, (7, ..., n_features), for the prediction `loadings @ design`."""
        cross = np.einsum("...r,...r->...", loadings, self.weighted @ design.mT)
        if self.shares_precision:
            weighted = self.precision.apply(design)
            squares = np.einsum("...r,...r->...", loadings, loadings @ (weighted @ design.mT)) * self.has_data
            sums = (loadings @ weighted.sum(axis=-1, keepdims=True))[..., 0] * self.has_data
        else:
            prediction = loadings @ design
            weighted = self.precision.apply(prediction)
            squares, sums = np.vecdot(prediction, weighted), np.einsum("...c->...", weighted)
        moments = np.empty((7, *cross.shape))
        for field, value in zip(moments, self._data_moments, strict=False):
            field[...] = value
        moments[4], moments[5] = moments[2] - sums, self.squares - cross
        moments[6] = np.maximum(moments[5] - cross + squares, 0)
        return moments
