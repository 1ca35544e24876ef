"""The types of a selection, the rank rules that use only the held-out error, and the rule for λ."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankpick.exceptions import InputError
from rankpick.model_selection.plan import CandidateKey, SearchPlan
from rankpick.utils.one_se import OneSEResult, select_within_one_se
from rankpick.utils.text import format_number

MAX_RELATIVE_ERROR_INCREASE = 0.25  # of the λ = 0 error, or of its gain over the feature means if that is smaller
_MIN_TIED_SUPPORT = 0.2
PLATEAU_GAIN = 0.001  # a relative gain in prediction that counts as none


class Comparisons(NamedTuple):
    """The evidence for the components of one rank's model of all the data."""

    matches: list[np.ndarray]  # (n_comparisons, rank) of pairs of disjoint fits, at this rank and the next two tried
    gains: np.ndarray  # (n_comparisons,) the fraction of the feature means' test error that the fits remove
    confirmed: np.ndarray  # (rank,) whether the design confirms each component
    design_share: float  # of the variation, that the confirming covariates explain through the components

    @property
    def reproducibility(self) -> np.ndarray:
        """Each component's best median match, of shape (rank,)."""
        return np.max([np.median(matches, axis=0) for matches in self.matches], axis=0)


@dataclass(frozen=True, eq=False)
class CVResults:
    """The tables that rules read, as in `SearchResult`. A summary table from a file has only `cells`."""

    cells: pd.DataFrame
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    fits: pd.DataFrame = field(default_factory=pd.DataFrame)
    comparisons: dict[int, Comparisons] = field(default_factory=dict)
    se: str = "best"  # the standard error that rules use


@dataclass(frozen=True)
class SelectionCurve:
    """The rows of `cells` that were compared, with their SE in the column `error`, and the 1SE outcome `rule`."""

    cells: pd.DataFrame
    rule: OneSEResult


@dataclass(frozen=True)
class RankChoice:
    """A rank rule's output. `support` is the fraction of resamples that choose each rank, if the rule measures it."""

    rank: int
    curve: SelectionCurve
    reason: str
    support: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Selection:
    """The rank and λ that a rule selected.

    Attributes
    ----------
    rank_rule, se : str
        The rule, and its standard error method.
    rank : int
    by_rank, by_lambda : SelectionCurve
        The two one-standard-error stages.
    reason : str
        A sentence that explains the rank.
    support : dict of int to float
        The fraction of resampled repeats that select each rank. Rank 0 stands for none.
    uses_stability : bool
        Whether the choice of `by_rank` is only a ceiling on `rank`.
    """

    rank_rule: str
    se: str
    rank: int
    by_rank: SelectionCurve
    by_lambda: SelectionCurve
    reason: str
    support: dict[int, float]
    uses_stability: bool = False

    @property
    def lam(self) -> float:
        """The selected penalty."""
        return float(self.by_lambda.rule.choice)

    @property
    def tied(self) -> tuple[int, ...]:
        """The other ranks that the data do not distinguish from `rank`."""
        others = {rank: share for rank, share in self.support.items() if rank not in (0, self.rank)}
        return tuple(rank for rank, share in others.items() if share >= _MIN_TIED_SUPPORT)

    def as_json(self) -> dict[str, Any]:
        """Return the selection's keys of optimal_parameters.json."""
        by_rank = {"rule": self.rank_rule, "se_method": self.se, **asdict(self.by_rank.rule), "reason": self.reason}
        if self.uses_stability:
            score = self.by_rank.cells.set_index("rank").mean_cv_sse[self.rank]
            by_rank |= {"ceiling": by_rank["choice"], "choice": self.rank, "choice_score": float(score)}
            by_rank |= {"tied": self.tied, "support": self.support}
        return {
            "optimal_rank": self.rank,
            "optimal_lambda": self.lam,
            "rank_selection": by_rank,
            "lambda_selection": {"rule": "1se", "se_method": self.se, **asdict(self.by_lambda.rule)},
        }

    def __str__(self) -> str:
        return f"The rule '{self.rank_rule}' chooses rank {self.rank} and λ = {format_number(self.lam)}. {self.reason}"


def _has_no_empty_fit(cells: pd.DataFrame) -> pd.Series:
    return (cells["lambda"] == 0) | (cells.get("n_empty", 0) == 0)


def _exceeds_error_limit(cells: pd.DataFrame) -> pd.Series:
    """Flag the rows of one rank whose penalty predicts badly. Such fits still agree well with one another."""
    unpenalized = cells[cells["lambda"] == 0]
    if unpenalized.empty or "baseline_sse" not in cells:
        return pd.Series(False, cells.index)
    error, baseline = unpenalized.mean_cv_sse.iloc[0], unpenalized.baseline_sse.iloc[0]
    margin = MAX_RELATIVE_ERROR_INCREASE * (min(error, baseline - error) if baseline > error else error)
    return cells.mean_cv_sse > error + margin


def _make_curve(results: CVResults, cells: pd.DataFrame, metric: str, column: str) -> SelectionCurve:
    """Apply the one-standard-error rule to `metric` over the candidates in `column` of `cells`."""
    cells = cells.sort_values(column)
    is_eligible = _has_no_empty_fit(cells) & (cells.get("too_costly", 0) == 0)
    means, errors = cells[f"mean_cv_{metric}"].where(is_eligible), cells[f"se_cv_{metric}"].to_numpy()
    direction = {"maximize": metric == "fms", "prefer_larger": metric == "fms"}
    rule = select_within_one_se(cells[column], means, errors, **direction)
    if results.se == "paired":
        scores = results.scores[results.scores.metric == metric].merge(cells[["rank", "lambda"]])
        by_split = scores.pivot(index=["repeat", "split"], columns=column, values="value")
        errors = by_split.sub(by_split[rule.best], axis=0).sem()[cells[column]].to_numpy()
        rule = select_within_one_se(cells[column], means, errors, own_error=True, **direction)
    return SelectionCurve(cells.assign(error=errors), rule)


def select_lambda(results: CVResults, rank: int) -> SelectionCurve:
    """Select the largest λ within one SE of the best FMS, among those that empty no fit and add little error."""
    cells = results.cells[results.cells["rank"] == rank]
    return _make_curve(results, cells.assign(too_costly=_exceeds_error_limit(cells)), "fms", "lambda")


def _get_unpenalized_cells(results: CVResults) -> pd.DataFrame:
    if (cells := results.cells[results.cells["lambda"] == 0]).empty:
        raise InputError("The rank is chosen among the rows with λ = 0, and there are none. Add them, or use `joint`.")
    return cells


def _explain_choice(curve: SelectionCurve, qualifier: str = "") -> RankChoice:
    rule = curve.rule
    if len(curve.cells) == 1:
        reason = "No other rank was tried."
    elif rule.best == rule.choice:
        reason = f"This rank had the lowest held-out error{qualifier}."
    else:
        reason = (
            f"Rank {rule.best} had the lowest held-out error{qualifier}; "
            f"{rule.choice} is the smallest within one standard error."
        )
    return RankChoice(int(rule.choice), curve, reason)


def select_one_se_rank(results: CVResults) -> RankChoice:
    """Select the smallest rank within one SE of the lowest error at λ = 0."""
    return _explain_choice(_make_curve(results, _get_unpenalized_cells(results), "sse", "rank"))


def _select_minimum_rank(results: CVResults) -> RankChoice:
    cells = _get_unpenalized_cells(results).sort_values("rank")
    rule = select_within_one_se(cells["rank"], cells.mean_cv_sse, np.zeros(len(cells)))
    return _explain_choice(SelectionCurve(cells.assign(error=cells.se_cv_sse), rule))


def _select_joint_rank(results: CVResults) -> RankChoice:
    cells = results.cells
    unrefined = cells[~cells.refined]
    is_ragged = (unrefined.groupby("lambda")["rank"].nunique() < cells["rank"].nunique()).any()
    penalized_rank_count = unrefined["rank"][unrefined["lambda"] > 0].nunique()
    if is_ragged and ("cv" in cells or penalized_rank_count == 1):  # another program's table may lack a few rows
        raise InputError(
            "`joint` compares every rank at every λ, and this table has penalties at only some ranks. "
            "Run the search with `rank_rule: joint`."
        )
    eligible = unrefined[_has_no_empty_fit(unrefined)].dropna(subset="mean_cv_sse")
    best = eligible.sort_values(["mean_cv_sse", "lambda"], ascending=[True, False]).drop_duplicates("rank")
    return _explain_choice(_make_curve(results, best, "sse", "rank"), ", each rank at its best λ")


def get_neighbors(values: Sequence[float], value: float) -> tuple[float, float]:
    """Return the entries of sorted `values` before and after `value`, or `value` itself at either end."""
    index = values.index(value)
    return values[max(index - 1, 0)], values[min(index + 1, len(values) - 1)]


def _find_open_intervals(values: Sequence[float], rule: OneSEResult, simpler_side: int) -> set[tuple[float, float]]:
    """Return the intervals in which a new candidate could change the choice."""
    neighbors = get_neighbors(values, rule.choice)
    intervals = {(rule.choice, neighbors[simpler_side])}
    if rule.best in (rule.choice, *neighbors):
        intervals |= {(rule.best, other) for other in get_neighbors(values, rule.best)}
    return intervals


def has_plateaued(cells: pd.DataFrame) -> bool:
    """Return whether doubling the rank added under 0.1% to the error reduction. `cells` has one row per rank."""
    minimum, at_half = cells.mean_cv_sse.min(), cells.mean_cv_sse[2 * cells["rank"] <= cells["rank"].max()].min()
    return bool(at_half - minimum < PLATEAU_GAIN * (cells.baseline_sse.iloc[0] - minimum))


def find_next_ranks(rank_grid: list[int], curves: Sequence[SelectionCurve]) -> list[int]:
    """Extend the grid to two steps above every curve's choice, then bisect it to within a tenth of the rank."""
    tried = curves[0].cells["rank"].tolist()
    highest = max((curve.rule.choice for curve in curves if not has_plateaued(curve.cells)), default=0)
    if untried := [rank for rank in [rank for rank in rank_grid if rank > highest][:2] if rank not in tried]:
        return untried[:1]
    intervals = {interval for curve in curves for interval in _find_open_intervals(tried, curve.rule, 0)}
    return sorted({int(a + b) // 2 for a, b in intervals if abs(a - b) > max(1, min(a, b) / 10)})


def find_untried_lambdas(plan: SearchPlan, curve: SelectionCurve | None) -> list[float]:
    """Return the next penalties of the grid that could change the choice, given those in `curve`.

    An automatic grid is extended from its middle: upward until a penalty predicts badly or empties a fit, and downward
    while the smallest one tried is the best, or is not below the choice.
    """
    grid, tried = plan.lambdas, [] if curve is None else curve.cells["lambda"].tolist()
    if plan.has_fixed_lambdas or len(grid) == 1:
        return [lam for lam in grid if lam not in tried]
    low = high = 1 + (len(grid) - 1) // 3
    if curve is None or not {0.0, *grid[low : low + 2]} <= set(tried):
        return [0.0, *grid[low : low + 2]]
    cells, rule = curve.cells, curve.rule
    excluded = cells["lambda"][cells.too_costly | ~_has_no_empty_fit(cells)].tolist()
    while high < len(grid) and grid[high] in tried and grid[high] not in excluded:
        high += 1
    while low and grid[low] in tried and (grid[low] >= rule.choice or grid[low] == rule.best):
        low -= 1
    return [lam for lam in (grid[low], *grid[high : high + 1]) if lam not in tried]


def refine_lambdas(plan: SearchPlan, curve: SelectionCurve) -> list[float]:
    """Bisect the intervals that could change the choice, until neighbors differ by a factor of at most 1.5."""
    intervals = [sorted(pair) for pair in _find_open_intervals(curve.cells["lambda"].tolist(), curve.rule, 1)]
    intervals = [pair for pair in intervals if not set(pair) <= set(curve.rule.eligible)]  # a plateau has no peak
    return sorted({plan.round_lambda(sqrt(a * b)) for a, b in intervals if a > 0 and b > 1.5 * a})


def propose_by_error(plan: SearchPlan, results: CVResults, choice: RankChoice) -> Iterator[list[CandidateKey]]:
    """Yield the keys of the ranks that could change a choice by error, if the ranks are automatic."""
    if plan.settings.ranks is None:
        curves = [select_one_se_rank(results).curve]  # always, so that the error rules share their ranks
        if choice.curve.cells["lambda"].any():
            curves.append(choice.curve)
        yield plan.make_rank_keys(find_next_ranks(plan.rank_grid, curves))


@dataclass(frozen=True)
class RankRule:
    """The complete definition of a rank rule. Add one to `RANK_RULES` to make it a value of `rank_rule`.

    `propose` yields lists of candidate keys, by priority. The search evaluates the first list with a new key and asks
    again, until there is none.
    """

    title: str  # this and `meaning` fill the report's table of rules
    meaning: str
    method: str  # completes "We chose …" in the report's Methods
    select: Callable[[CVResults], RankChoice]
    propose: Callable[[SearchPlan, CVResults, RankChoice], Iterator[list[CandidateKey]]] = propose_by_error
    needs_full_grid: bool = False  # every rank at every λ
    uses_stability: bool = False  # selects by reproducibility, with the choice of its curve as a ceiling
    uses_se: bool = True
    initial_rank_count: int = 6


ERROR_RULES = {
    "1se": RankRule(
        "One standard error",
        "Smallest rank within 1 SE, at λ = 0",
        "the smallest rank whose mean SSE at λ = 0 was within one SE of the lowest",
        select_one_se_rank,
    ),
    "min": RankRule(
        "Lowest error",
        "Lowest error, at λ = 0",
        "the rank with the lowest mean SSE at λ = 0",
        _select_minimum_rank,
        uses_se=False,
    ),
    "joint": RankRule(
        "Joint",
        "Smallest rank within 1 SE, each at its best λ",
        "the smallest rank whose mean SSE, at its best λ, was within one SE of the lowest",
        _select_joint_rank,
        needs_full_grid=True,
    ),
}
