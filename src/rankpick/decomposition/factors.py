"""Factor matrices: their products, their similarity between models, and barnacle's CP tensor classes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from tensorly.cp_tensor import CPTensor

from rankpick.exceptions import InputError
from rankpick.io.labels import LabelMatcher

MIN_ROBUST_CONGRUENCE = 0.5  # a component whose congruence exceeds this counts as reproduced
DEGENERACY_THRESHOLD = -0.85  # two components with a lower product of cosines mostly cancel each other

type Interval = tuple[float, float] | None


def normalize_columns(factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `factor` (n, rank) with unit-norm columns, and the norms (rank,). Zero columns stay zero."""
    norms = np.sqrt(np.einsum("ir,ir->r", factor, factor))
    return factor / np.where(norms > 0, norms, 1.0), norms


def khatri_rao(factors: Sequence[np.ndarray]) -> np.ndarray:
    """Return the column-wise Kronecker product, (..., product of the lengths, rank), in C order of the modes."""
    product = factors[-1]
    for factor in factors[-2::-1]:
        product = factor[..., None, :] * product[..., None, :, :]
        product = product.reshape(*product.shape[:-3], -1, product.shape[-1])
    return product


def compute_congruence(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    """Return the absolute products of cosines, (first rank, second rank), of two models with unit-norm columns."""
    return np.minimum(np.abs(prod(a.T @ b for a, b in zip(first, second, strict=True))), 1.0)


def compute_cosine_products(factors: Sequence[np.ndarray]) -> np.ndarray:
    """Return the signed products of cosines, (rank, rank), within one model with unit-norm columns."""
    return np.asarray(prod(factor.T @ factor for factor in factors))


def find_degenerate_components(factors: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask (rank,) of the components that another one mostly cancels. Columns must have unit norm."""
    return compute_cosine_products(factors).min(axis=0) < DEGENERACY_THRESHOLD


def match_components(similarity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of the one-to-one matching that maximizes the total `similarity`."""
    return linear_sum_assignment(similarity, maximize=True)


def align_labels(first: Sequence[str], second: Sequence[str], origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the shared labels in `first` and in `second`."""
    indices = LabelMatcher(second).find(first, origin)
    return np.flatnonzero(indices >= 0), indices[indices >= 0]


def factor_match_score(first: Any, second: Any, skip_mode: int | None = None) -> float:
    """Compute the mean congruence of the optimally matched components of two CP models.

    Parameters
    ----------
    first, second : tuple of (weights, factors), or FittedModel
        Each factor has shape (mode length, rank). The weights are ignored. Where both factors of a mode have labels,
        as those of `read_model` do, their rows are aligned by label and only the shared ones are compared.
    skip_mode : int, optional
        A mode to exclude, such as samples that the models do not share.

    Returns
    -------
    float
        Between 0 and 1. A zero component contributes 0.

    Examples
    --------
    >>> factors = [np.eye(3)[:, :2]] * 3
    >>> factor_match_score((None, factors), (None, [-factor[:, ::-1] for factor in factors]))
    1.0
    """
    first, second = (
        list(model.loadings.values() if hasattr(model, "loadings") else model[1]) for model in (first, second)
    )
    if len(first) != len(second):
        raise InputError(f"The models have {len(first)} and {len(second)} modes, so they cannot be compared.")
    modes = list(range(len(first)))
    if skip_mode is not None:
        del modes[skip_mode]
    aligned = [_align_factors(first[mode], second[mode], mode) for mode in modes]
    similarity = compute_congruence(*zip(*aligned, strict=True))
    return float(similarity[match_components(similarity)].mean())


def _align_factors(first: Any, second: Any, mode: int) -> list[np.ndarray]:
    """Return two factors of one mode with corresponding rows and unit-norm columns."""
    if hasattr(first, "loc") and hasattr(second, "loc") and not first.index.equals(second.index):
        rows, other_rows = align_labels(list(map(str, first.index)), list(map(str, second.index)), f"mode {mode}")
        first, second = first.iloc[rows], second.iloc[other_rows]
        if len(first) < 2:
            raise InputError(f"The models share fewer than two labels in mode {mode}. Set skip_mode={mode}.")
    if len(first) != len(second):
        raise InputError(f"Mode {mode} has {len(first)} and {len(second)} rows, and no labels by which to align them.")
    return [normalize_columns(np.asarray(factor, dtype=float))[0] for factor in (first, second)]


class Component(CPTensor):
    """One component, as a CP tensor of rank 1. Each factor has shape (mode length, 1)."""

    @property
    def n_modes(self) -> int:
        return len(self.shape)

    def support(self, modes: int | Sequence[int] | None = None, boolean: bool = False, thold: Interval = None) -> Any:
        """Return the indices of the loadings outside the closed interval `thold`, by default the non-zero ones.

        With `boolean`, return masks of shape (mode length, 1), as barnacle does. The result is one array if `modes` is
        an integer, and otherwise a list in the tensor's order of modes.
        """
        low, high = thold if thold is not None else (0, 0)
        if low > high:
            raise InputError(f"thold must be (low, high), not {thold}.")
        requested = list(range(self.n_modes)) if modes is None else np.atleast_1d(modes).tolist()
        if not set(requested) <= set(range(self.n_modes)):
            raise InputError(f"modes must be integers from 0 to {self.n_modes - 1}, not {modes}.")
        masks = [(self.factors[mode] < low) | (self.factors[mode] > high) for mode in sorted(set(requested))]
        supports = masks if boolean else [np.flatnonzero(mask) for mask in masks]
        return supports[0] if isinstance(modes, int | np.integer) else supports


class SparseCPTensor(CPTensor):
    """A TensorLy CP tensor whose components can be read as clusters.

    Examples
    --------
    >>> genes = np.array([[0.9, 0.0], [0.0, -0.7], [0.1, 0.6]])
    >>> model = SparseCPTensor((np.ones(2), [genes, np.ones((4, 2)), np.ones((5, 2))]))
    >>> model.get_clusters(0, thold=(-0.2, 0.2))
    [array([0]), array([1, 2])]
    """

    def get_components(self) -> list[Component]:
        """Return each component as a CP tensor of rank 1."""
        return [
            Component((self.weights[[index]], [factor[:, [index]] for factor in self.factors]))
            for index in range(self.rank)
        ]

    def get_clusters(self, mode: int, boolean: bool = False, thold: Interval = None) -> list[np.ndarray]:
        """Return each component's `support` in one mode."""
        return [component.support(mode, boolean, thold) for component in self.get_components()]
