"""The sparse CP estimator, with barnacle's parameters and scikit-learn's conventions."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from rankpick.decomposition.data import PreparedData
from rankpick.decomposition.factors import SparseCPTensor
from rankpick.decomposition.initialization import compute_svd_start, draw_random_start, fit_best_start
from rankpick.decomposition.projection import SampleProjector
from rankpick.decomposition.solver import Constraints, FitResult, Start
from rankpick.exceptions import InputError

type WarmStart = dict[str, Any]  # opaque and JSON-serializable


class ConvergenceWarning(UserWarning):
    """A fit reached `n_iter_max` before it met `tol`."""


def _to_float_array(tensor: ArrayLike) -> np.ndarray:
    return np.ma.filled(np.asanyarray(tensor, dtype=float), np.nan)


def _to_cp_tensor(fit: FitResult) -> SparseCPTensor:
    return SparseCPTensor((np.ones(fit.factors[0].shape[1]), fit.factors))


@dataclass(eq=False)
class SparseCP:
    """Sparse CP decomposition: minimizes ‖X − ⟦F₀, F₁, …⟧‖² + Σₘ λₘ‖Fₘ‖₁ over the cells of X that are not NaN.

    Parameters
    ----------
    rank : int
        The number of components.
    lambdas : sequence of float
        The L1 penalty of each mode.
    nonneg_modes : sequence of int, optional
        The modes whose loadings must not be negative.
    norm_constraint : bool
        If any λ is positive, limit the columns of the unpenalized modes to a norm of 1.
    init : "random", "svd", a CP tensor, or another fit's `warm_start_`
        The first initialization. The others are random.
    tol : float
        The relative decrease of the objective below which a fit has converged.
    n_iter_max : int
        The iteration limit of each initialization.
    random_state : int, RandomState or Generator, optional
        The seed of the random initializations.
    n_initializations : int
        The number of initializations. The one with the lowest objective is kept.
    weight_penalty : float
        Adds μ Σᵣ wᵣ to the objective, where wᵣ is a component's weight and μ is `weight_penalty` × the residual SD ×
        Σₘ √(length of mode m). It is estimated at λ = 0. A warm start supplies its own μ instead.
    race_starts : bool
        Run every initialization to a coarse tolerance, and only the best one to `tol`.
    precise : bool
        If false, convergence is tested over fewer iterations, a race is shorter, and `loss_` is only as exact as `tol`.
    relative_lambdas : bool
        `lambdas` are multiples of the residual SD of the warm start in `init`.
    swap_threshold : float
        A lone warm start tries to replace components only if one keeps at most this fraction of its weight.

    Attributes
    ----------
    decomposition_ : SparseCPTensor
        The best model, with weights of 1.
    factors_ : list of ndarray of shape (mode length, rank)
        Its factors.
    loss_ : list of float
        Its objective at each iteration.
    converged_ : bool
        Whether it met the optimality conditions, to `tol`, within `n_iter_max`.
    candidates_, candidate_losses_ : list
        `decomposition_` and `loss_` of every initialization that ran to `tol`.
    noise_sd_, mu_ : float
        The residual SD, and the penalty on the weights.
    active_count_, starts_agreeing_ : int
        The number of non-zero components, and of raced initializations within 0.1% of the best objective.
    warm_start_ : dict
        A JSON-serializable value for the `init` of another fit to the same data.

    Examples
    --------
    >>> tensor = np.einsum("i,j,k->ijk", [3.0, 0, 2, 0], [1, 2, 3], [2, 1])
    >>> model = SparseCP(rank=1, lambdas=[0.1, 0, 0], random_state=0).fit_transform(tensor)
    >>> model.get_clusters(mode=0)
    [array([0, 2])]
    """

    rank: int
    lambdas: Sequence[float]
    nonneg_modes: Sequence[int] | None = None
    norm_constraint: bool = True
    init: Any = "random"
    tol: float = 1e-5
    n_iter_max: int = 10_000
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    n_initializations: int = 1
    _: KW_ONLY
    weight_penalty: float = 0.0
    race_starts: bool = False
    precise: bool = True
    relative_lambdas: bool = False
    swap_threshold: float = 0.7

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters by name. `deep` has no effect, as there are no nested estimators."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Set constructor parameters by name, and return the estimator."""
        if unknown := sorted(params.keys() - self.get_params().keys()):
            raise InputError(f"SparseCP has no parameter {unknown[0]!r}. It has {', '.join(self.get_params())}.")
        vars(self).update(params)
        return self

    def _make_constraints(self, mode_count: int) -> Constraints:
        """Validate the parameters."""
        if mode_count < 3:
            raise InputError(f"A CP model needs three or more modes; this tensor has {mode_count}.")
        for name in ("rank", "n_iter_max", "n_initializations"):
            if not isinstance(value := getattr(self, name), int | np.integer) or value < 1:
                raise InputError(f"{name} must be an integer of at least 1, not {value!r}.")
        lambdas = tuple(map(float, self.lambdas)) if np.iterable(self.lambdas) else ()
        if len(lambdas) != mode_count or not all(0 <= value < np.inf for value in lambdas):
            raise InputError(
                f"lambdas needs a penalty of 0 or more for each of {mode_count} modes, not {self.lambdas}."
            )
        nonneg_modes = [] if self.nonneg_modes is None else list(self.nonneg_modes)
        if not all(mode in range(-mode_count, mode_count) for mode in nonneg_modes):
            raise InputError(f"nonneg_modes must be integers from 0 to {mode_count - 1}, not {self.nonneg_modes}.")
        if not 0 <= self.weight_penalty < np.inf:
            raise InputError(f"weight_penalty must be 0 or more, not {self.weight_penalty!r}.")
        if not self.norm_constraint and any(lambdas) and not all(lambdas):
            warnings.warn(
                "With norm_constraint=False the scale moves to the unpenalized modes and the penalty tends to 0. "
                "This is the fit at that limit, which is not sparse.",
                stacklevel=3,
            )
            lambdas = (0.0,) * mode_count
        nonneg = tuple(mode in nonneg_modes or mode - mode_count in nonneg_modes for mode in range(mode_count))
        if isinstance(self.init, dict):
            if self.init.keys() != {"short_factors", "weights", "mu", "noise_sd"}:
                raise InputError(f"A dict in init must be another fit's warm_start_; its keys are {list(self.init)}.")
            unit = self.init["noise_sd"] if self.relative_lambdas else 1.0
            return Constraints(tuple(value * unit for value in lambdas), nonneg, self.init["mu"])
        if self.relative_lambdas or (self.weight_penalty and any(lambdas)):
            raise InputError(
                "relative_lambdas, and weight_penalty with a positive λ, need the residual SD at λ = 0. "
                "Fit with lambdas of 0 first, and pass that fit's warm_start_ as init."
            )
        return Constraints(lambdas, nonneg)

    def _make_starts(self, data: PreparedData, constraints: Constraints) -> list[Start]:
        starts = []
        if isinstance(self.init, dict):
            starts.append(Start(np.array(self.init["short_factors"]), np.array(self.init["weights"])))
            if starts[0].short_factors.shape != (self.rank, sum(data.short_shape)):
                raise InputError(f"init must be the warm_start_ of a rank-{self.rank} fit to shape {data.shape}.")
        if random_count := self.n_initializations - len(starts):
            seed = self.random_state
            rng = np.random.default_rng(seed.randint(2**31) if isinstance(seed, np.random.RandomState) else seed)
            starts += [Start(draw_random_start(data, self.rank, constraints, rng)) for _ in range(random_count)]
        if isinstance(self.init, str):
            if self.init not in ("random", "svd"):
                raise InputError(f"init must be 'random', 'svd' or a CP tensor, not {self.init!r}.")
            if self.init == "svd":
                starts[0] = Start(compute_svd_start(data, constraints, starts[0].short_factors))
        elif not isinstance(self.init, dict):
            factors = [np.asarray(factor, dtype=float) for factor in self.init[1]]
            if [factor.shape for factor in factors] != [(length, self.rank) for length in data.shape]:
                raise InputError(f"init must be a rank-{self.rank} model of a tensor of shape {data.shape}.")
            starts[0] = Start(np.ascontiguousarray(np.vstack([factors[mode] for mode in data.order[1:]]).T))
        return starts

    def fit(self, tensor: ArrayLike | PreparedData, y: None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        tensor : array_like or PreparedData
            One mode for each λ, with NaN for missing cells. Fits can share one `PreparedData`.
        y : None
            Ignored, as in scikit-learn's unsupervised estimators.

        Returns
        -------
        SparseCP
            This estimator.
        """
        values = tensor if isinstance(tensor, PreparedData) else _to_float_array(tensor)
        constraints = self._make_constraints(len(values.shape))
        data = values if isinstance(values, PreparedData) else PreparedData(values)
        starts = self._make_starts(data, constraints)
        weight_penalty = 0.0 if isinstance(self.init, dict) else self.weight_penalty
        options = self.tol, self.n_iter_max, self.precise, weight_penalty, self.swap_threshold
        self._fits = [
            fit_best_start(data, constraints, group, *options)
            for group in ([starts] if self.race_starts else [[start] for start in starts])
        ]
        self._best_fit = best = min(self._fits, key=lambda fit: fit.losses[-1])
        if not np.isfinite(best.losses[-1]):
            raise FloatingPointError("the objective is not finite")
        self._nonneg_samples = constraints.nonneg[1]
        self.factors_, self.loss_, self.converged_ = best.factors, best.losses, best.converged
        self.noise_sd_, self.mu_ = best.noise_sd, best.mu
        self.active_count_, self.starts_agreeing_ = best.active_count, best.starts_agreeing
        if not self.converged_:
            message = f"The fit did not converge within n_iter_max={self.n_iter_max} iterations."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    @property
    def decomposition_(self) -> SparseCPTensor:
        return _to_cp_tensor(self._best_fit)

    @property
    def candidates_(self) -> list[SparseCPTensor]:
        return [_to_cp_tensor(fit) for fit in self._fits]

    @property
    def candidate_losses_(self) -> list[list[float]]:
        return [fit.losses for fit in self._fits]

    @property
    def warm_start_(self) -> WarmStart:
        short_factors, weights = self._best_fit.short_factors.tolist(), self._best_fit.weights.tolist()
        return {"short_factors": short_factors, "weights": weights, "mu": self.mu_, "noise_sd": self.noise_sd_}

    def fit_transform(
        self, tensor: ArrayLike, threads: int | None = None, verbose: int = 0, return_losses: bool = False
    ) -> Any:
        """Fit the model and return it, as barnacle does. This differs from `fit` followed by `transform`.

        Parameters
        ----------
        tensor : array_like
            One mode for each λ, with NaN for missing cells.
        threads : int, optional
            The limit on BLAS threads.
        verbose : int
            If positive, print each initialization's iteration count and objective.
        return_losses : bool
            Also return `loss_`.

        Returns
        -------
        SparseCPTensor or tuple of (SparseCPTensor, list of float)
        """
        with threadpool_limits(threads, "blas") if threads else nullcontext():
            self.fit(tensor)
        if verbose:
            for number, losses in enumerate(self.candidate_losses_, 1):
                print(f"Start {number}: {len(losses)} iterations, objective {losses[-1]:g}")
        return (self.decomposition_, self.loss_) if return_losses else self.decomposition_

    def transform(self, tensor: ArrayLike) -> np.ndarray:
        """Compute the least-squares loadings of new samples, with the other modes' factors fixed.

        Parameters
        ----------
        tensor : array_like of shape (n_features, n_samples, ...)
            Samples lie along axis 1. The other axes are those of the fitted tensor. NaN marks missing cells.

        Returns
        -------
        ndarray of shape (n_samples, rank)
            On the scale of `factors_[1]`, and NaN where a sample's cells do not identify a loading.
        """
        if not hasattr(self, "factors_"):
            raise InputError("This SparseCP is not fitted. Call fit before transform.")
        values, lengths = _to_float_array(tensor), [len(factor) for factor in self.factors_]
        if values.ndim != len(lengths) or [len(values), lengths[1], *values.shape[2:]] != lengths:
            raise InputError(f"tensor has shape {values.shape}, but must match {tuple(lengths)} except on axis 1.")
        if np.isinf(values).any():
            raise InputError("tensor has infinite values. Mark missing cells with NaN.")
        return SampleProjector(values).project(self.factors_, nonneg=self._nonneg_samples)[0]
