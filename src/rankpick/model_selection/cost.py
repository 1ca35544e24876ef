"""An estimate of a search's fit count and run time, from a few timed fits."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np

from rankpick.model_selection.fitting import PreparedSplit
from rankpick.model_selection.grid_search import RANK_RULES
from rankpick.model_selection.parallel import get_worker_count, run_task
from rankpick.model_selection.plan import SearchPlan
from rankpick.model_selection.stable_rule import get_max_doublings
from rankpick.model_selection.training import Candidate, FitContext

_TYPICAL_LAMBDA_COUNT = 7  # of an automatic grid, that are evaluated at the selected rank
_TYPICAL_MAX_STABLE_RANK = 11
_TIMING_BUDGET = 10  # seconds; the times of higher ranks are then extrapolated
_TIMING_ERROR = 1.5  # the factor by which one split may differ from the mean


@dataclass(frozen=True)
class CostEstimate:
    """Lower and upper estimates of `fits` and `seconds` on `workers` workers. Adaptive grids make them differ."""

    fits: tuple[int, int]
    seconds: tuple[float, float]
    workers: int


def _time_fits(context: FitContext, plan: SearchPlan, rank: int) -> tuple[float, float]:
    """Return the seconds per fit of the first split at λ = 0, and the mean at a few other penalties."""
    lambdas = [0.0, *plan.lambdas[1 + len(plan.lambdas) // 6 :: max(1, len(plan.lambdas) // 3)]]
    prepared = PreparedSplit(context, plan.splitter, 0, 0, plan.splitter.split(0)[0])
    timestamps = [perf_counter()]
    for fit in prepared.iter_fits([Candidate(rank, lam) for lam in lambdas], {}):
        if not isinstance(fit, str):
            for test_name in prepared.split.tests:
                prepared.score(fit, test_name)
        timestamps.append(perf_counter())
    durations = np.diff(timestamps).tolist()
    return durations[0], float(np.mean(durations[1:] or durations))


def _count_fits(plan: SearchPlan, ranks: list[int], selected_rank: int, doubling_count: int) -> np.ndarray:
    """Return the unpenalized and the penalized fit counts, with shape (2, len(ranks))."""
    keys = [
        *plan.make_rank_keys(ranks),
        *plan.make_stability_keys([r for r in ranks if r <= selected_rank], plan.settings.bootstraps << doubling_count),
        *plan.make_cv_keys([selected_rank], plan.lambdas[: None if plan.has_fixed_lambdas else _TYPICAL_LAMBDA_COUNT]),
        *plan.make_cv_keys(ranks, *plan.overview_grid),
    ]
    split_counts = {splitter.name: splitter.split_count for splitter in (plan.splitter, plan.stability_splitter)}
    counts = np.zeros((2, len(ranks)), dtype=int)
    for key in {*keys, *(key.unpenalized for key in keys)}:
        counts[int(key.candidate.lam > 0), ranks.index(key.candidate.rank)] += split_counts[key.cv]
    return counts


def estimate_cost(plan: SearchPlan) -> CostEstimate:
    """Estimate the cost of a search without checkpoints. This fits for up to about ten seconds."""
    settings, context = plan.settings, plan.fit_context
    uses_stability = RANK_RULES[settings.rank_rule].uses_stability
    ranks = settings.ranks or [
        rank for rank in plan.rank_grid if rank <= _TYPICAL_MAX_STABLE_RANK or not uses_stability
    ]
    run_task(0, (_time_fits, plan, 1), context)  # loads the compiled kernels
    deadline = perf_counter() + _TIMING_BUDGET
    timings: dict[int, tuple[float, float]] = {}
    for rank in sorted({ranks[0], ranks[len(ranks) // 3], ranks[2 * len(ranks) // 3], ranks[-1]}):
        if perf_counter() < deadline:
            timings[rank] = run_task(0, (_time_fits, plan, rank), context)[1]
    worker_count = get_worker_count(8 * context.cell_count, settings.jobs)

    def sum_seconds(ranks: list[int], counts: np.ndarray) -> float:
        extrapolation = np.maximum(np.array(ranks) / max(timings), 1) ** 2
        per_fit = [np.interp(ranks, list(timings), column) for column in zip(*timings.values(), strict=True)]
        return float((counts * per_fit * extrapolation).sum()) / worker_count

    low = _count_fits(plan, plan.initial_ranks, ranks[0], 0)
    high = _count_fits(plan, ranks, ranks[3 * len(ranks) // 4], get_max_doublings(plan) if uses_stability else 0)
    seconds = sum_seconds(plan.initial_ranks, low) / _TIMING_ERROR, sum_seconds(ranks, high) * _TIMING_ERROR
    return CostEstimate((int(low.sum()), int(high.sum())), seconds, worker_count)
