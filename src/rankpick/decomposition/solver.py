"""Block coordinate descent with momentum for sparse CP, from one initialization."""

from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from typing import NamedTuple, Self

import numpy as np

from rankpick.decomposition import kernels
from rankpick.decomposition.data import PreparedData
from rankpick.decomposition.kernels import BLOCK_L1_RATIOS, SCALE, WEIGHT, Iterate, Penalties, Schedule

_WARMUP_STEPS = 2  # a random direction explains so little that the penalty would zero it at once
_MIN_WEIGHT = 1e-9  # of an active component, in the data's RMS
_MAX_STEPS_PER_CALL = 2000  # compiled code cannot be interrupted


@dataclass(frozen=True)
class Constraints:
    """Each mode's L1 penalty and non-negativity flag, and the penalty `mu` on the component weights."""

    lambdas: tuple[float, ...]
    nonneg: tuple[bool, ...]
    mu: float = 0.0


class Start(NamedTuple):
    """The short factors (rank, Σ short mode lengths), and the weights if they are those of an optimum."""

    short_factors: np.ndarray
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class FitResult:
    """`factors` carry the weights, in the data's units and mode order."""

    factors: list[np.ndarray]
    short_factors: np.ndarray
    weights: np.ndarray
    losses: list[float]
    converged: bool
    active_count: int
    mu: float
    noise_sd: float
    starts_agreeing: int = 1


class HALSSolver:
    """The state of one descent, in the units and mode order of `data`."""

    def __init__(self, data: PreparedData, constraints: Constraints, start: Start) -> None:
        self.data, self.constraints, rank = data, constraints, len(start.short_factors)
        penalized_count = sum(value > 0 for value in constraints.lambdas)
        lambda_scale = data.unit ** (1 / penalized_count - 2) if penalized_count else 0.0
        lambdas = np.array([constraints.lambdas[mode] * lambda_scale for mode in data.order])
        nonneg = np.array([constraints.nonneg[mode] for mode in data.order])
        self.penalties = Penalties(lambdas, float(constraints.mu / data.unit), nonneg)
        self._is_compressed = not (lambdas[0] or nonneg[0]) and any(block.is_compressible for block in data.blocks)
        self.tiled = tiled = data.get_tiled(self._is_compressed, np.float32)
        # Inner passes over the long mode and the short ones: as many as are cheap relative to reading the data.
        self._sweep_count = min(max(data.layout.column_count // (4 * rank), 3), 8)
        row_count, group_count = len(tiled.tiles) * tiled.values.shape[1], len(data.row_groups.row_offsets) - 1
        self._round_count = min(max(min(tiled.values.size // (8000 * group_count), row_count // 256), 1), 10)
        long_factor = np.zeros((len(tiled.tiles), rank, tiled.values.shape[1]), np.float32)
        norms, short_factors = (
            np.zeros((BLOCK_L1_RATIOS + len(data.blocks), rank)),
            start.short_factors * data.row_has_data,
        )
        iterate = Iterate(short_factors, norms, long_factor, tiled.values, tiled.sum_of_squares)
        if start.weights is None:
            self._restart(iterate, _WARMUP_STEPS)
        else:  # one exact update under μ restores the optimum's long factor
            norms[WEIGHT] = start.weights / data.unit
            self._restart(iterate, _WARMUP_STEPS if nonneg[0] or len(tiled.missing_mask) else 1, self.penalties.mu)

    def _restart(self, iterate: Iterate, warmup_count: int = 0, warmup_mu: float = 0.0) -> Self:
        self.current, self._warmup_count, self._warmup_mu, self.converged = iterate, warmup_count, warmup_mu, False
        self.losses: list[float] = []
        return self

    def add_components(self, directions: np.ndarray) -> Self:
        """Return a new solver with extra components, which start at zero weight in these short-mode `directions`."""
        short_factors, norms, long_factor, values, squares = self.current
        zeros = np.zeros((len(long_factor), len(directions), long_factor.shape[2]), long_factor.dtype)
        norms = np.concatenate([norms, np.zeros((len(norms), len(directions)))], axis=1)
        long_factor = np.concatenate([long_factor, zeros], axis=1)
        iterate = Iterate(np.concatenate([short_factors, directions]), norms, long_factor, values, squares)
        # The majorizers of these penalties are infinitely steep at zero.
        return copy(self)._restart(iterate, int(self.penalties.mu > 0 or self.penalties.lambdas[1:].any()))

    def select_components(self, indices: np.ndarray) -> Self:
        """Return a new solver that starts from a subset of the components."""
        short_factors, norms, long_factor, values, squares = self.current
        iterate = Iterate(short_factors[indices], norms.take(indices, 1), long_factor.take(indices, 1), values, squares)
        return copy(self)._restart(iterate)

    def replace_mu(self, mu: float) -> Self:
        """Return a new solver that starts from the current model with another penalty on the weights."""
        solver = copy(self)._restart(self.current)
        solver.penalties = self.penalties._replace(mu=float(mu))
        return solver

    def _switch_to_double_precision(self) -> None:
        data, designs = self.data, self.compute_designs()[0]
        predictions = {
            index: self._untile_long_factor(index) @ designs[index, :, : len(block.rows)]
            for index, block in enumerate(data.blocks)
            if block.missing_mask is not None
        }
        self.tiled = data.get_tiled(self._is_compressed, np.float64)
        imputed = data.make_tiled(self._is_compressed, np.float64, predictions) if predictions else self.tiled
        short_factors, norms, long_factor, *_ = self.current
        self.current = Iterate(short_factors, norms, long_factor.astype(float), imputed.values, imputed.sum_of_squares)

    def run(self, tol: float, max_iter: int, is_precise: bool = False) -> Self:
        """Continue until convergence to `tol`, or until `losses` has `max_iter` entries."""
        data, status = self.data, kernels.RUNNING
        # Compressed steps are cheap, and plateaus are longest without constraints.
        window = 5 if is_precise else 2, 5 if is_precise or self._is_compressed else 50
        penalties = self.penalties, Penalties(np.zeros(len(data.order)), self._warmup_mu, self.penalties.nonneg)
        while (count := len(self.losses)) < max_iter and status != kernels.CONVERGED:
            losses = np.empty(min(max_iter, count + _MAX_STEPS_PER_CALL))
            losses[:count] = self.losses
            schedule = Schedule(self._warmup_count, self._sweep_count, self._round_count, float(tol), *window)
            problem = self.tiled, data.layout, data.row_groups, data.precision_terms, *penalties
            state = kernels.run_descent(*problem, self.current, schedule, losses, count)
            self.current, self.long_grams, count, status = state
            self.losses, self._warmup_count = losses[:count].tolist(), 0 if count else self._warmup_count
            if status == kernels.NEEDS_DOUBLE_PRECISION:
                self._switch_to_double_precision()
        self.converged = status == kernels.CONVERGED
        return self

    def compute_designs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return D and DW, each of shape (blocks, rank, columns), and the long mode's ridge."""
        data, (short_factors, norms, *_) = self.data, self.current
        return kernels.compute_designs(short_factors, norms, data.layout, data.precision_terms, self.penalties)

    def estimate_noise_sd(self, squared_error: float | None = None) -> float:
        """Return the residual SD, corrected for the fitted parameters. The default `squared_error` needs λ = 0."""
        if squared_error is None:
            squared_error = max(self.losses[-1] - self.penalties.mu * self.current.norms[WEIGHT].sum(), 0.0)
        freedom, parameter_count = self.data.degrees_of_freedom, len(self.current.short_factors) * sum(self.data.shape)
        return sqrt(squared_error / max(freedom - parameter_count, freedom / 4))

    def _untile_long_factor(self, block: int) -> np.ndarray:
        """Return an uncompressed block's long factor (rows, rank), with the weights, in the data's units."""
        norms = self.current.norms
        scales = norms[SCALE] * (norms[WEIGHT] > _MIN_WEIGHT) * self.data.unit
        tiles = self.current.long_factor[self.tiled.tiles[:, 0] == block] * scales[:, None]
        # Contiguous columns make the reductions over the rows several times faster.
        return tiles.swapaxes(0, 1).reshape(len(scales), -1)[:, : len(self.data.blocks[block].data.weighted)].T

    def make_result(self, is_precise: bool) -> FitResult:
        """Return the model in the data's units and mode order. `is_precise` recomputes its objective in float64."""
        data, short_factors, offsets = self.data, self.current.short_factors, self.data.layout.mode_offsets
        weights, (designs, weighted_designs, ridge) = self.current.norms[WEIGHT], self.compute_designs()
        active = weights > _MIN_WEIGHT
        long_factors, squared_error = [], 0.0
        for b, block in enumerate(data.blocks):
            if self._is_compressed and block.is_compressible:
                gram = weighted_designs[b] @ designs[b].T + np.diag(ridge + 1e-12)
                solution_operator = np.linalg.solve(gram, designs[b, :, : len(block.rows)])
                long_factors.append((solution_operator * active[:, None] @ block.data.weighted.T).T)
            else:
                long_factors.append(self._untile_long_factor(b))
            if is_precise:
                squared_error += block.data.compute_squared_error(long_factors[b], designs[b, :, : len(block.rows)])
        factors = [np.concatenate(long_factors) if len(long_factors) > 1 else long_factors[0]]
        factors += [short_factors[:, start:stop].T * active for start, stop in pairwise(offsets)]
        mu = self.penalties.mu * data.unit
        penalty = mu * float(np.sqrt(np.einsum("ir,ir->r", factors[0], factors[0])).sum()) if mu else 0.0
        multipliers = kernels.compute_profile_norms(short_factors, data.layout, self.penalties.lambdas)
        l1_norms = [b.penalty_weight * np.abs(f).sum(axis=0) for b, f in zip(data.blocks, long_factors, strict=True)]
        lambdas = [self.constraints.lambdas[mode] for mode in data.order]
        penalty += _balance_factors(factors, lambdas, (multipliers * l1_norms).sum(axis=0))
        losses = [loss * data.unit**2 for loss in self.losses]
        if not is_precise:
            squared_error = max(losses[-1] - penalty, 0.0)
        losses[-1] = float(squared_error + penalty)
        factors = [factors[data.order.index(mode)] for mode in range(len(factors))]
        noise_sd = self.estimate_noise_sd(squared_error)
        return FitResult(
            factors, short_factors, weights * data.unit, losses, bool(self.converged), int(active.sum()), mu, noise_sd
        )


def _balance_factors(factors: list[np.ndarray], lambdas: list[float], long_l1_norms: np.ndarray) -> float:
    """Move the weights in place from the first factor to where their L1 penalty is least, and return that penalty."""
    penalized_modes = [mode for mode, value in enumerate(lambdas) if value > 0]
    if not penalized_modes:
        return 0.0
    penalties = [
        lambdas[mode] * (np.abs(factors[mode]).sum(axis=0) if mode else long_l1_norms) for mode in penalized_modes
    ]
    if penalized_modes == [0]:
        return float(penalties[0].sum())
    weights = 1.0
    if not lambdas[0]:
        weights = np.linalg.norm(factors[0], axis=0)
        factors[0] /= np.where(weights > 0, weights, 1.0)
    balanced = (weights * np.prod(penalties, axis=0)) ** (1 / len(penalized_modes))
    for mode, penalty in zip(penalized_modes, penalties, strict=True):
        factors[mode] *= balanced / np.where(penalty > 0, penalty, 1.0)
    return float(len(penalized_modes) * balanced.sum())
