"""The search for a good local optimum: initializations, a race between them, and component swaps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import sqrt

import numpy as np

from rankpick.decomposition import kernels
from rankpick.decomposition.data import PreparedData
from rankpick.decomposition.kernels import WEIGHT
from rankpick.decomposition.solver import Constraints, FitResult, HALSSolver, Start

_AGREEMENT_TOLERANCE = 1e-3  # starts whose objectives are relatively this close found the same optimum
_RACE_STEPS, _SHORT_RACE_STEPS, _TRIAL_STEPS, _PILOT_STEPS = 50, 15, 10, 4
_MAX_MU_UPDATES, _MU_TOLERANCE = 20, 0.1
_EXTRA_COMPONENTS = 2  # of each of two kinds, in a swap


def draw_random_start(data: PreparedData, rank: int, constraints: Constraints, rng: np.random.Generator) -> np.ndarray:
    """Draw the short factors. The first update computes the long factor from them."""
    start = rng.standard_normal((rank, sum(data.short_shape)))
    nonneg = [constraints.nonneg[mode] or constraints.nonneg[data.order[0]] for mode in data.order[1:]]
    return np.where(np.repeat(nonneg, data.short_shape), np.abs(start), start) if any(nonneg) else start


def compute_svd_start(data: PreparedData, constraints: Constraints, random_start: np.ndarray) -> np.ndarray:
    """Return each short mode's leading singular vectors, and the rows of `random_start` beyond their number."""
    start = random_start.copy()
    for mode, (first, stop) in enumerate(pairwise(data.layout.mode_offsets)):
        gram = np.zeros((stop - first, stop - first))
        for block in data.blocks:
            fibers = np.unique(np.delete(block.rows, mode, axis=1), axis=0, return_inverse=True)[1]
            unfolded = np.zeros((stop - first, fibers.max() + 1, len(block.data.weighted)))
            unfolded[block.rows[:, mode] - first, fibers] = block.data.weighted.T
            unfolded = unfolded.reshape(stop - first, -1)
            gram += unfolded @ unfolded.T
        vectors = np.linalg.eigh(gram)[1].T[::-1][: len(start)]
        vectors *= np.where(vectors.sum(axis=1, keepdims=True) < 0, -1, 1)
        start[: len(vectors), first:stop] = np.abs(vectors) if constraints.nonneg[data.order[mode + 1]] else vectors
    return start


def _propose_directions(solver: HALSSolver, rng: np.random.Generator) -> np.ndarray:
    """Return starts for sparse components, from the rows with the largest residuals, and random ones for dense ones.

    A row is approximated by the fibers through its peak. Factor rows that its block lacks get small random values.
    """
    data, nonneg = solver.data, solver.penalties.nonneg
    residuals, blocks = kernels.find_largest_residuals(
        solver.tiled, solver.current, solver.compute_designs()[1], nonneg.all(), _EXTRA_COMPONENTS
    )
    random = draw_random_start(data, _EXTRA_COMPONENTS, solver.constraints, rng) * data.row_has_data
    directions = np.concatenate([0.1 * random * ~data.layout.block_has_row[blocks], random])
    for direction, residual, block, peak in zip(directions, residuals, blocks, abs(residuals).argmax(1), strict=False):
        rows = data.blocks[block].rows
        differs = rows != rows[peak]
        columns, modes = np.nonzero(differs.sum(axis=1, keepdims=True) == differs)
        direction[rows[columns, modes]] = residual[columns] / (residual[peak] or 1.0)
        if residual[peak] < 0 and nonneg[0]:
            mode = nonneg[1:].argmin()
            direction[slice(*data.layout.mode_offsets[mode : mode + 2])] *= -1
    return directions


def _select_useful_components(solver: HALSSolver, count: int) -> np.ndarray:
    (designs, weighted_designs, _), weights = solver.compute_designs(), solver.current.norms[WEIGHT]
    inverses = np.linalg.inv(weighted_designs @ designs.mT + 1e-9 * np.eye(len(weights)))
    return kernels.eliminate_components(solver.long_grams, weights, inverses, count).nonzero()[0]


def _swap_components(solver: HALSSolver, tol: float, max_iter: int) -> HALSSolver:
    """Add a few components and keep the most useful, for as long as the objective decreases.

    A poor local optimum typically has two components for one pattern and none for another, or a zero component.
    """
    rank, rng = len(solver.current.short_factors), np.random.default_rng(0)
    for _ in range(rank):
        history = solver.losses
        if len(history) + 2 * _TRIAL_STEPS > max_iter:
            break
        enlarged = solver.add_components(_propose_directions(solver, rng)).run(tol, _TRIAL_STEPS)
        kept = _select_useful_components(enlarged, rank)
        if kept[-1] < rank:
            break
        trial = enlarged.select_components(kept).run(tol, min(_RACE_STEPS, max_iter - len(history)))
        if not trial.losses[-1] < history[-1] * (1 - tol):
            break
        trial.losses = history + [min(loss, history[-1]) for loss in trial.losses]
        solver = trial
    return solver


def _calibrate_mu(solver: HALSSolver, mu_per_noise_sd: float, tol: float, max_iter: int) -> HALSSolver:
    """Alternate between fitting and setting μ from the residual SD, until μ is stable."""
    for _ in range(_MAX_MU_UPDATES):
        mu = mu_per_noise_sd * solver.estimate_noise_sd()
        if abs(mu - solver.penalties.mu) <= _MU_TOLERANCE * mu:
            break
        solver = solver.replace_mu(mu).run(tol, min(_RACE_STEPS, max_iter))
    return solver


def fit_best_start(
    data: PreparedData,
    constraints: Constraints,
    starts: Sequence[Start],
    tol: float,
    max_iter: int,
    is_precise: bool,
    weight_penalty: float,
    swap_threshold: float,
) -> FitResult:
    """Run every start to a coarse tolerance, then improve the best by swaps and run it to `tol`.

    `weight_penalty` needs λ = 0. It sets μ to that fraction of the weight of a component fitted to noise, which is
    the residual SD times Σ√(mode length).
    """
    # This resolves a component with a twentieth of the gain of one fitted to noise.
    coarse_tol = max(tol, min(1e-3, 0.05 * sum(data.shape) / data.cell_count))
    mu_per_noise_sd = weight_penalty * sum(map(sqrt, data.shape))
    if weight_penalty:  # all starts use one μ, so that their objectives are comparable
        pilot = HALSSolver(data, constraints, starts[0]).run(coarse_tol, min(_PILOT_STEPS, max_iter))
        constraints = replace(constraints, mu=mu_per_noise_sd * pilot.estimate_noise_sd() * data.unit)
    objectives: list[float] = []
    race_steps = min(_RACE_STEPS if is_precise or len(starts) == 1 else _SHORT_RACE_STEPS, max_iter)
    for start in starts:
        solver = HALSSolver(data, constraints, start).run(coarse_tol, race_steps, is_precise)
        if not objectives or solver.losses[-1] < min(objectives):
            best = solver
        objectives.append(solver.losses[-1])
    if not best.converged:
        best.run(coarse_tol, min(_RACE_STEPS, max_iter), is_precise)
    weights, warm_weights = best.current.norms[WEIGHT] * data.unit, starts[-1].weights
    if warm_weights is None or (weights <= swap_threshold * warm_weights).any():
        best = _swap_components(best, coarse_tol, max_iter)
    if weight_penalty:
        best = _calibrate_mu(best, mu_per_noise_sd, coarse_tol, max_iter)
    result = best.run(tol, max_iter, is_precise).make_result(is_precise)
    limit = min(objectives) + _AGREEMENT_TOLERANCE * max(min(objectives), 1e-6 * data.sum_of_squares)
    return replace(result, starts_agreeing=sum(objective <= limit for objective in objectives))
