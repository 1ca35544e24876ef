"""The `stable` rank rule: the model that predicts best after a discount for components that reproduce poorly."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import log, log2
from typing import NamedTuple

import numpy as np
import pandas as pd

from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE
from rankpick.exceptions import InputError
from rankpick.model_selection.plan import CandidateKey, SearchPlan
from rankpick.model_selection.reproducibility import MAX_EXTRA_COMPONENTS
from rankpick.model_selection.rules import (
    PLATEAU_GAIN,
    Comparisons,
    CVResults,
    RankChoice,
    RankRule,
    SelectionCurve,
    find_next_ranks,
    has_plateaued,
    propose_by_error,
    select_one_se_rank,
)
from rankpick.model_selection.splitters import ReplicateSplitter
from rankpick.utils.one_se import OneSEResult
from rankpick.utils.text import format_count, format_list

CLEAR_MATCH = 0.7  # about half of a component's variance is shared; the least that a confirmed component is credited
MISMATCH_WEIGHT = 0.9  # a component that barely reproduces must raise the held-out gain by a quarter
MIN_NEW_DESIGN_SHARE = 0.25  # of what the covariates explain through a model, that the lower ranks must lack
_RESAMPLE_COUNT = 200
_DECISIVE_SUPPORT = 0.95
_LOOKAHEAD_RANKS = 1 + MAX_EXTRA_COMPONENTS
_REFERENCE_CELL_COUNT = 1_000_000


class StabilityStats(NamedTuple):
    """The evidence for the model of all the data at one rank. The fields are columns of `cells`."""

    n_matched: int  # components that reproduce, or that the design confirms
    n_clear: int  # components that reach CLEAR_MATCH, or that the design confirms
    weakest_match: float
    held_out_gain: float
    n_comparisons: int
    mismatch: float  # the sum over components of (1 − reproducibility)², which is capped where they stop counting
    design_share: float

    @property
    def score(self) -> float:
        return log(max(self.held_out_gain, PLATEAU_GAIN)) - MISMATCH_WEIGHT * self.mismatch


def _draw_comparisons(count: int, resample_count: int) -> np.ndarray:
    """Return rows of indices: bootstrap resamples, or one row of all. One seed pairs the ranks."""
    if not resample_count:
        return np.arange(count)[None]
    return np.random.default_rng(0).integers(count, size=(resample_count, count))


def summarize_comparisons(comparisons: Comparisons, resample_count: int = 0) -> list[StabilityStats]:
    """Return the statistics of each of `resample_count` resamples of the repeats, or of the repeats themselves."""
    medians = [np.median(each[_draw_comparisons(len(each), resample_count)], axis=1) for each in comparisons.matches]
    matches, count = np.max(medians, axis=0), len(comparisons.gains)
    credited = np.maximum(matches, CLEAR_MATCH * comparisons.confirmed)
    columns = [
        (credited > MIN_ROBUST_CONGRUENCE).sum(axis=1),
        (credited >= CLEAR_MATCH).sum(axis=1),
        matches.min(axis=1),
        comparisons.gains[_draw_comparisons(count, resample_count)].mean(axis=1),
        np.full(len(matches), count),
        np.clip((1 - credited) ** 2, PLATEAU_GAIN, (1 - MIN_ROBUST_CONGRUENCE) ** 2).sum(axis=1),
        np.full(len(matches), comparisons.design_share),
    ]
    return list(map(StabilityStats._make, zip(*(column.tolist() for column in columns), strict=True)))


def has_real_minimum(cells: pd.DataFrame, rule: OneSEResult) -> bool:
    """Return whether the error, with one row per rank in `cells`, has its minimum well inside the ranks tried."""
    return bool(rule.best < cells["rank"].max() and (cells["rank"] > rule.choice).sum() >= 2)


def _get_max_spares(curve: SelectionCurve) -> int | None:
    """Return how many unmatched components the 1SE rank may have, or None if the error has no interior minimum."""
    if not has_real_minimum(curve.cells, curve.rule):
        return None
    # A component that predicts other replicates is real even if few samples have it, unless each sample has its own.
    row = curve.cells.iloc[0]
    return int(row.n_samples - 1) // 2 if row.cv == ReplicateSplitter.name else 0


def find_stable_rank(by_rank: Mapping[int, StabilityStats], ceiling: int, max_spares: int | None) -> int | None:
    """Return `ceiling` if it has at most `max_spares` unmatched components, or else the last rank that improves.

    A rank improves on a lower one if it has more or clearer results, and a higher score or a new covariate effect.
    """
    if max_spares is not None and ceiling in by_rank and ceiling - by_rank[ceiling].n_matched <= max_spares:
        return ceiling
    accepted, design_share = None, 0.0
    for rank in sorted(rank for rank in by_rank if rank <= ceiling and by_rank[rank].n_matched):
        new, old = by_rank[rank], by_rank[accepted or rank]
        has_new_effect = design_share < (1 - MIN_NEW_DESIGN_SHARE) * new.design_share
        has_more_results = (new.n_matched, new.n_clear) > (old.n_matched, old.n_clear)
        if not accepted or (has_more_results and (new.score > old.score or has_new_effect)):
            accepted, design_share = rank, max(design_share, new.design_share)
    return accepted


def compute_support(by_rank: Mapping[int, Comparisons], ceiling: int, max_spares: int | None) -> dict[int, float]:
    """Return the fraction of bootstrap resamples that select each rank. Rank 0 stands for none."""
    resampled = [summarize_comparisons(comparisons, _RESAMPLE_COUNT) for comparisons in by_rank.values()]
    counts = Counter(
        find_stable_rank(dict(zip(by_rank, stats, strict=True)), ceiling, max_spares) or 0
        for stats in zip(*resampled, strict=True)
    )
    return {rank: count / _RESAMPLE_COUNT for rank, count in sorted(counts.items())}


def _explain_rank(rank: int | None, by_rank: dict[int, StabilityStats], curve: SelectionCurve) -> str:
    if rank is None:
        return "No higher rank had a component that was found again in other samples."
    if len(curve.cells) == 1:
        return "No other rank was tried."
    if rank == max(by_rank):
        return "It is the highest rank tried, and it still improved on the lower ones."
    if rank == curve.rule.choice:
        return f"Models with more than {format_count(rank, 'component')} predicted held-out data no better."
    eligible = [other for other in sorted(by_rank) if rank < other <= curve.rule.choice]
    if ranks := [str(other) for other in eligible if by_rank[other].n_matched > by_rank[rank].n_matched]:
        return (
            f"Rank{'s' * (len(ranks) > 1)} {format_list(ranks)} had more results, but gained too little in "
            "prediction for how well the components were found again in other samples."
        )
    return "Higher ranks that predicted better added no result."


def _select_rank(results: CVResults) -> RankChoice:
    if not {*StabilityStats._fields, "cv", "n_samples"} <= set(results.cells):
        raise InputError(
            "`stable` needs to know how each rank's components matched, which only the full_grid_results.csv of a "
            "rankpick run holds. Use `1se`, `min` or `joint`."
        )
    curve = select_one_se_rank(results).curve
    rows = curve.cells.dropna(subset="n_matched")[["rank", *StabilityStats._fields]].itertuples(index=False)
    by_rank = {int(rank): StabilityStats(*values) for rank, *values in rows}
    ceiling, max_spares = int(curve.rule.choice), _get_max_spares(curve)
    rank = find_stable_rank(by_rank, ceiling, max_spares)
    support = compute_support(results.comparisons, ceiling, max_spares) if results.comparisons else {}
    return RankChoice(rank or int(curve.cells["rank"].min()), curve, _explain_rank(rank, by_rank, curve), support)


def _is_before_elbow(cells: pd.DataFrame) -> bool:
    """Return whether the last step in rank gained over half as much per component as the average."""
    if len(cells) < 2 or has_plateaued(cells):
        return False
    previous, last = cells.iloc[-2], cells.iloc[-1]
    slope = (last.held_out_gain - previous.held_out_gain) / (last["rank"] - previous["rank"])
    return bool(slope > 0.5 * last.held_out_gain / last["rank"] > 0)


def _find_next_ranks(rank_grid: list[int], choice: RankChoice) -> list[int]:
    """The error may decrease indefinitely, so extend the grid only while components may still reproduce."""
    cells, rule = choice.curve.cells, choice.curve.rule
    tried = cells["rank"].tolist()
    is_decreasing = rule.best == tried[-1]
    if is_decreasing and _is_before_elbow(cells):
        return [rank for rank in rank_grid if rank > tried[-1]][:1]
    mostly_matches = cells.n_matched[cells["rank"] == rule.choice].item() >= 2 / 3 * rule.choice
    if mostly_matches and not is_decreasing and (ranks := find_next_ranks(rank_grid, [choice.curve])):
        return ranks
    highest = min(choice.rank + _LOOKAHEAD_RANKS, rank_grid[-1])
    if not is_decreasing:
        highest = min(highest, int(rule.choice) + MAX_EXTRA_COMPONENTS)
    return [rank for rank in range(max(choice.rank - 1, 1), highest + 1) if rank not in tried]


def get_max_doublings(plan: SearchPlan) -> int:
    """Return how often a close decision may double the repeats: three times on small tensors, once on large ones."""
    return min(max(int(log2(_REFERENCE_CELL_COUNT / plan.fit_context.cell_count)), 1), 3)


def _propose_candidates(plan: SearchPlan, results: CVResults, choice: RankChoice) -> Iterator[list[CandidateKey]]:
    """Yield new ranks, and then more repeats of the ranks that bear on the decision if it is close."""
    if not (support := choice.support):
        yield from propose_by_error(plan, results, choice)
        return
    if plan.settings.ranks is None:
        yield plan.make_rank_keys(_find_next_ranks(plan.rank_grid, choice))
    if max(support.values()) < _DECISIVE_SUPPORT:
        contenders = [rank for rank, share in support.items() if share >= (1 - _DECISIVE_SUPPORT) / len(support)]
        relevant = range(min(contenders), max(contenders) + MAX_EXTRA_COMPONENTS + 1)
        ranks = [rank for rank in choice.curve.cells["rank"].tolist() if rank in relevant]
        for doubling in range(1, get_max_doublings(plan) + 1):
            yield plan.make_stability_keys(ranks, plan.settings.bootstraps * 2**doubling)


STABLE_RULE = RankRule(
    "Stability",
    "Best prediction, discounted for poor reproducibility",
    "the highest rank, up to the smallest whose mean SSE at λ = 0 was within one SE of the lowest, that gave more or "
    "clearer results than the lower ones, and either predicted held-out data better after a discount for poorly "
    "reproduced components, or held a new effect of the covariates",
    _select_rank,
    _propose_candidates,
    uses_stability=True,
    initial_rank_count=1 + _LOOKAHEAD_RANKS,
)
