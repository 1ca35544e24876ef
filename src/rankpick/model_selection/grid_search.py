"""The cross-validated search over rank and λ, and the selection that a rule makes from it."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import pandas as pd

from rankpick.config.settings import MAX_FITS, CPSettings
from rankpick.context import Context, load_context
from rankpick.exceptions import InputError, RunError
from rankpick.io import BlockDataset, Dataset, get_blocks
from rankpick.loading import load
from rankpick.model_selection.checkpoints import Checkpoints
from rankpick.model_selection.evaluator import Evaluator, estimate_fit_work
from rankpick.model_selection.fitting import Reference, fit_unit_factors
from rankpick.model_selection.parallel import COPIES_PER_WORKER, Task
from rankpick.model_selection.plan import CandidateKey, SearchPlan, make_plan
from rankpick.model_selection.reproducibility import UnitFactors
from rankpick.model_selection.rules import (
    ERROR_RULES,
    CVResults,
    RankRule,
    Selection,
    SelectionCurve,
    find_untried_lambdas,
    refine_lambdas,
    select_lambda,
)
from rankpick.model_selection.stable_rule import STABLE_RULE
from rankpick.model_selection.tables import Records, get_complete_cv_keys, read_cells, tabulate_records, validate_cells
from rankpick.model_selection.training import Candidate
from rankpick.utils.resources import require_memory
from rankpick.utils.text import format_quoted

RANK_RULES: dict[str, RankRule] = {"stable": STABLE_RULE, **ERROR_RULES}
_BYTES_PER_LOADING, _BYTES_PER_SCORE = 16, 600
_TYPICAL_RANK = 3  # for the progress bar, until the rank is known


def get_rank_rule(name: str, search_mode: str = "auto") -> RankRule:
    """Return `RANK_RULES[name]`. Raises InputError if it is unknown, or incompatible with the key `search`."""
    if name not in RANK_RULES:
        raise InputError(f"rank_rule: should be one of {format_quoted(RANK_RULES, len(RANK_RULES))}, not {name!r:.60}.")
    if RANK_RULES[name].needs_full_grid and search_mode == "sequential":
        raise InputError(f"`rank_rule: {name}` compares every rank at every λ, so it needs `search: grid`.")
    return RANK_RULES[name]


def _delegate_to_plan(name: str) -> Any:
    return property(attrgetter(f"plan.{name}"))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SearchResult(CVResults):
    """A finished search. It can be pickled, and holds no workers.

    Attributes
    ----------
    cells, scores, fits : DataFrame
        One row per rank and λ, per score, and per fit.
    comparisons : dict of int to Comparisons
        By rank, how fits to disjoint samples matched.
    ranks : list of int
        The ranks that the rule compared. The tables also include a rank that was picked by hand.
    lambdas : list of float
        The λ grid. Of an automatic one, the selected rank has the part that bears on the choice, refined.
    overview : CVResults
        Every rank at the same penalties and repeats: all of them, or a few of each.
    alternatives : list of dict
        What each `rank_rule` and `se` selects from these fits, as in optimal_parameters.json.
    dataset, settings, cv, repeat_count, split_count, sparse_modes, nonneg_modes, max_identifiable_rank
        The data and the settings as the search resolved them; so is `compares_penalized_fits`.
    stability_cv : str
        The scheme that measures reproducibility.
    rotates_cells : bool
        Whether test samples were scored by cell instead of by feature.
    resolved_settings : dict
        The settings whose defaults depend on the data.
    fits_computed, fits_reused : int
        The rows of `fits` that were computed, and that were read from checkpoints.
    """

    plan: SearchPlan
    records: Records
    references: dict[int, Reference | None]
    checkpoints: Checkpoints
    ranks: list[int]
    fits_computed: int

    dataset = _delegate_to_plan("dataset")
    settings = _delegate_to_plan("settings")
    lambdas = _delegate_to_plan("lambdas")
    cv = _delegate_to_plan("cv")
    stability_cv = _delegate_to_plan("stability_splitter.name")
    repeat_count = _delegate_to_plan("repeat_count")
    split_count = _delegate_to_plan("split_count")
    sparse_modes = _delegate_to_plan("sparse_modes")
    nonneg_modes = _delegate_to_plan("nonneg_modes")
    max_identifiable_rank = _delegate_to_plan("max_identifiable_rank")
    compares_penalized_fits = _delegate_to_plan("compares_penalized_fits")
    context = _delegate_to_plan("context")

    @property
    def rotates_cells(self) -> bool:
        return any(self.plan.fit_context.rotates_cells)

    @property
    def fits_reused(self) -> int:
        return len(self.fits) - self.fits_computed

    @property
    def resolved_settings(self) -> dict[str, Any]:
        sample_mode = self.dataset.modes[self.dataset.sample_axis]
        return {"sample_mode": sample_mode, "sparse_modes": self.sparse_modes, "cv": self.cv}

    @cached_property
    def overview(self) -> CVResults:
        lambdas, repeat_count = self.plan.overview_grid
        if (lambdas, repeat_count) == (self.lambdas, self.repeat_count):
            return _get_searched_results(self, self.se)
        keys = self.plan.make_cv_keys(self.ranks, lambdas, repeat_count)
        return tabulate_records({key: self.records[key] for key in keys}, self.plan, repeat_count, self.se, {})

    @cached_property
    def alternatives(self) -> list[dict[str, Any]]:
        return _list_alternatives(self)

    def __repr__(self) -> str:
        return f"SearchResult(cv={self.cv!r}, ranks={self.ranks}, lambdas={self.lambdas})"

    def _repr_html_(self) -> str:
        return pd.DataFrame.to_html(self.cells, max_rows=20)


def _get_searched_results(result: SearchResult, se: str) -> CVResults:
    """Return the tables of `result` without a rank that was picked by hand."""
    tables = [table[table["rank"].isin(result.ranks)] for table in (result.cells, result.scores, result.fits)]
    comparisons = {rank: each for rank, each in result.comparisons.items() if rank in result.ranks}
    return CVResults(tables[0], tables[1], tables[2], comparisons, se)


def resume_search(result: SearchResult) -> closing[Evaluator]:
    return closing(Evaluator(result.plan, result.checkpoints, result.records, result.references))


def _tabulate(evaluator: Evaluator, se: str) -> CVResults:
    results = tabulate_records(
        evaluator.records, evaluator.plan, evaluator.plan.repeat_count, se, evaluator.get_design_evidence()
    )
    if results.cells[["mean_cv_sse", "mean_cv_fms"]].isna().all().any():
        cause = next(filter(None, results.fits.error), "the held-out data are all zero or missing")
        raise RunError(f"No rank and λ of the grid could be scored: {cause}")
    return results


def _search_ranks(evaluator: Evaluator, rule: RankRule, se: str) -> int:
    """Evaluate the candidates that `rule` proposes until it has none, and return its rank."""
    plan = evaluator.plan
    lambda_fit_count = plan.repeat_count * plan.split_count * len(plan.lambdas)
    evaluator.stage = "Choosing the rank"
    evaluator.future_work = 0.5 * lambda_fit_count * estimate_fit_work(_TYPICAL_RANK)
    keys: Iterable[CandidateKey] = plan.make_rank_keys(evaluator.ranks or plan.initial_ranks)
    while keys:
        evaluator.evaluate(keys)
        if rule.needs_full_grid:
            evaluator.evaluate(plan.make_cv_keys(evaluator.ranks, plan.lambdas))
        results = _tabulate(evaluator, se)
        choice = rule.select(results)
        new_keys = (set(proposal) - evaluator.records.keys() for proposal in rule.propose(plan, results, choice))
        keys = next(filter(None, new_keys), [])
    return choice.rank


def _search_lambdas(evaluator: Evaluator, rank: int, se: str) -> SelectionCurve:
    """Evaluate the λ grid at `rank`, and refine it if it is automatic."""
    plan = evaluator.plan
    lambdas = plan.lambdas if plan.is_full_grid else find_untried_lambdas(plan, None)
    evaluator.stage, evaluator.future_work = "Choosing the penalty", 0.0
    while lambdas:
        evaluator.evaluate(plan.make_cv_keys([rank], lambdas))
        curve = select_lambda(_tabulate(evaluator, se), rank)
        lambdas = [] if plan.has_fixed_lambdas else find_untried_lambdas(plan, curve) or refine_lambdas(plan, curve)
    return curve


def _make_result(evaluator: Evaluator, ranks: list[int], previous_fit_count: int = 0) -> SearchResult:
    plan = evaluator.plan
    computed_keys = evaluator.computed_keys & {*get_complete_cv_keys(evaluator.records, plan, plan.repeat_count)}
    return SearchResult(
        **vars(_tabulate(evaluator, plan.settings.se)),
        plan=plan,
        records=evaluator.records,
        references=evaluator.references,
        checkpoints=evaluator.checkpoints,
        ranks=ranks,
        fits_computed=previous_fit_count + plan.split_count * len(computed_keys),
    )


def plan_search(dataset: Dataset | BlockDataset, settings: CPSettings, context: Context | None = None) -> SearchPlan:
    """Validate a search, including its limits on fits and memory, without fitting anything."""
    rule = get_rank_rule(settings.rank_rule, settings.search)
    byte_count = sum(block.values.nbytes for block in get_blocks(dataset).values())
    require_memory((1 if settings.scheduler else COPIES_PER_WORKER) * byte_count, "Fitting this tensor")
    is_full_grid = settings.search == "grid"
    if settings.search == "auto":
        is_full_grid = settings.lambdas is not None or rule.needs_full_grid
    plan = make_plan(dataset, settings, context, is_full_grid, rule.initial_rank_count)
    ranks, fit_count = settings.ranks or plan.rank_grid, plan.repeat_count * plan.split_count
    candidate_count = len(ranks) * len(plan.lambdas) if is_full_grid else len(ranks) + len(plan.lambdas) - 1
    if candidate_count * fit_count > MAX_FITS:
        raise InputError(
            f"{candidate_count * fit_count:,} fits is past the limit of {MAX_FITS:,}. "
            "Use fewer ranks, lambdas or bootstraps."
        )
    loading_count, pairs_per_fit = ranks[-1] * sum(plan.fit_context.shape), (plan.split_count - 1) / 2
    require_memory(
        fit_count * (_BYTES_PER_LOADING * loading_count + _BYTES_PER_SCORE * candidate_count * pairs_per_fit),
        f"Comparing {fit_count:,} fits at each rank up to {ranks[-1]}",
    )
    return plan


def search(
    data: Any,
    settings: CPSettings | None = None,
    *,
    context: Context | None = None,
    checkpoints: str | Path | None = None,
    progress: bool = True,
    **keys: Any,
) -> SearchResult:
    """Cross-validate the ranks and penalties that the rank rule and the λ rule need.

    Parameters
    ----------
    data : Dataset, BlockDataset or array-like of shape (n_features, n_samples, ...)
        The result of `load` or `load_blocks`, or an array with NaN for missing cells.
    settings : CPSettings, optional
    context : Context, optional
        The result of `load_context`, whose covariates can confirm components. By default, the dataset's own.
    checkpoints : str or Path, optional
        A directory in which finished fits are stored and reused.
    progress : bool
        Show a progress bar on stderr.
    **keys
        Keys of a params file, such as `ranks=range(1, 9)` or `cv="groups"`. They override `settings`.

    Returns
    -------
    SearchResult

    Examples
    --------
    >>> from rankpick.datasets import make_coral_like
    >>> grid = search(make_coral_like(60, 4, rank=2).dataset, ranks=[1, 2, 3], lambdas=[1], jobs=1, progress=False)
    >>> len(grid.cells), select(grid).rank
    (6, 2)
    """
    settings = CPSettings.parse((settings.model_dump(include=set(CPSettings.model_fields)) if settings else {}) | keys)
    dataset = data if isinstance(data, Dataset | BlockDataset) else load(data)
    plan = plan_search(dataset, settings, context or load_context(dataset))
    store = Checkpoints(checkpoints, plan.fit_context.compute_hash(plan.splitter))
    with closing(Evaluator(plan, store, {}, {}, progress)) as evaluator:
        _search_lambdas(evaluator, _search_ranks(evaluator, RANK_RULES[settings.rank_rule], settings.se), settings.se)
        ranks, evaluator.stage = evaluator.ranks, "Mapping the grid"
        evaluator.evaluate(plan.make_cv_keys(ranks, *plan.overview_grid))
    return _make_result(evaluator, ranks)


def _apply_rule(results: CVResults, rank_rule: str) -> Selection:
    rule = get_rank_rule(rank_rule)
    choice = rule.select(results)
    by_lambda = select_lambda(results, choice.rank)
    return Selection(
        rank_rule, results.se, choice.rank, choice.curve, by_lambda, choice.reason, choice.support, rule.uses_stability
    )


def select(grid: SearchResult | pd.DataFrame, rank_rule: str | None = None, se: str | None = None) -> Selection:
    """Select a rank and a λ. If a search lacks fits that another rule needs, they are computed.

    Parameters
    ----------
    grid : SearchResult or DataFrame
        A search, or a table like full_grid_results.csv with one row per rank and λ.
    rank_rule : str, optional
        A key of `RANK_RULES`. The default is the search's own rule, or "1se" for a table.
    se : {"best", "paired"}, optional
        The default is the search's own method, or "best" for a table.

    Returns
    -------
    Selection

    Examples
    --------
    >>> errors = {"mean_cv_sse": [0.9, 0.52, 0.5], "se_cv_sse": 0.03, "mean_cv_fms": 0.9, "se_cv_fms": 0.01}
    >>> select(pd.DataFrame({"rank": [1, 2, 3], "lambda": 0.0, **errors})).rank
    2
    """
    if isinstance(grid, pd.DataFrame):
        requested = CPSettings.parse({"rank_rule": rank_rule or "1se", "se": se})
        if requested.se == "paired":
            raise InputError("se: paired needs every score, and a summary table does not hold them.")
        return _apply_rule(CVResults(validate_cells(grid)), requested.rank_rule)
    requested = CPSettings.parse({"rank_rule": rank_rule or grid.settings.rank_rule, "se": se or grid.se})
    rank_rule, se = requested.rank_rule, requested.se
    if (rank_rule, se) == (grid.settings.rank_rule, grid.se):
        return _apply_rule(_get_searched_results(grid, se), rank_rule)
    with resume_search(grid) as evaluator:
        _search_lambdas(evaluator, _search_ranks(evaluator, get_rank_rule(rank_rule), se), se)
    return _apply_rule(_tabulate(evaluator, se), rank_rule)


def select_from_file(path: str | Path, rank_rule: str) -> Selection:
    """Apply `rank_rule` to a file like full_grid_results.csv. Errors give the path and the line."""
    cells, locate_row = read_cells(path)
    try:
        return select(validate_cells(cells, locate_row), rank_rule)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def extend_search(
    result: SearchResult, selection: Selection, rank: int, lam: float | None = None
) -> tuple[SearchResult, SelectionCurve]:
    """Return a copy of `result` with the fits of a hand-picked `rank`, at `lam` if it is given, and its λ curve."""
    if rank == selection.rank:
        return result, selection.by_lambda
    with resume_search(result) as evaluator:
        if lam is None:
            _search_lambdas(evaluator, rank, selection.se)
        else:
            evaluator.evaluate(result.plan.make_cv_keys([rank], [0.0, float(lam)]))
    extended = _make_result(evaluator, result.ranks, result.fits_computed)
    return extended, select_lambda(replace(extended, se=selection.se), rank)


def get_stability_repeat_count(result: SearchResult, rank: int) -> int:
    """Return `bootstraps`, doubled if the search added repeats at `rank` because a component was borderline."""
    repeat_count = result.settings.bootstraps
    is_doubled = result.plan.make_stability_keys([rank], 2 * repeat_count)[-1] in result.records
    return 2 * repeat_count if is_doubled else repeat_count


def fit_stability_splits(result: SearchResult, rank: int, lam: float) -> list[list[UnitFactors | None]]:
    """Fit the stability splits at one rank and λ. Returns their factors by repeat and split, or None for a failure."""
    splitter, candidate = result.plan.stability_splitter, Candidate(rank, lam)
    keys = [
        CandidateKey(splitter.name, repeat, candidate) for repeat in range(get_stability_repeat_count(result, rank))
    ]
    with resume_search(result) as evaluator:
        evaluator.evaluate(key.unpenalized for key in keys if lam)
        tasks: list[Task] = [
            (fit_unit_factors, splitter, key.repeat, candidate, evaluator.get_warm_starts([key])) for key in keys
        ]
        return [factors for _, factors in sorted(evaluator.runner.run(tasks), key=itemgetter(0))]


def _get_rule_inputs(result: SearchResult, rule: RankRule, se: str) -> CVResults:
    return replace(result.overview, se=se) if rule.needs_full_grid else _get_searched_results(result, se)


def get_rule_curve(result: SearchResult, rank_rule: str, se: str) -> SelectionCurve:
    """Return the curve of `rank_rule` on the existing fits. A rule that needs the full grid reads the overview."""
    rule = get_rank_rule(rank_rule)
    return rule.select(_get_rule_inputs(result, rule, se)).curve


def _list_alternatives(result: SearchResult) -> list[dict[str, Any]]:
    """List the `rank` and `lambda` that each `rank_rule` and `se` would select from the existing fits.

    `lambda` is None if the penalties were not evaluated at that rank. `at_least` is true if the error was still
    decreasing at the highest rank, and `coarse` if the rule saw only a few penalties and repeats.
    """
    is_coarse = result.plan.overview_grid != (result.lambdas, result.repeat_count)
    alternatives = []
    for name, rule in RANK_RULES.items():
        se_methods = ["best", "paired"] if rule.uses_se else ["best"]
        if rule.uses_stability or (name == result.settings.rank_rule and not rule.uses_se):
            se_methods = [result.se]
        for se in se_methods:
            choice = rule.select(_get_rule_inputs(result, rule, se))
            by_lambda = select_lambda(replace(result, se=se), choice.rank)
            is_decreasing = bool(choice.curve.rule.best == result.ranks[-1])
            alternatives.append(
                {
                    "rank_rule": name,
                    "se": se,
                    "rank": choice.rank,
                    "lambda": None if find_untried_lambdas(result.plan, by_lambda) else by_lambda.rule.choice,
                    "at_least": not rule.uses_stability and is_decreasing and choice.rank in result.ranks[-2:],
                    "coarse": rule.needs_full_grid and is_coarse,
                }
            )
    return alternatives
