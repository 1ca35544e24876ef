"""Findings about the search: grid boundaries, ties, and failed or unconverged fits."""

from collections.abc import Iterator

import pandas as pd

from rankpick.diagnostics.result import RefitResult
from rankpick.model_selection import SearchResult, Selection
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_count, format_list, format_number


def _check_grid_boundaries(selection: Selection, search: SearchResult | None) -> Iterator[Finding]:
    ranks, lambdas = selection.by_rank.cells["rank"], selection.by_lambda.cells["lambda"]
    if selection.rank_rule == "stable":
        at_maximum, advice = selection.rank == ranks.max(), ""
        message = f"Rank {ranks.max()} is the highest tried, and more may reproduce."
    else:
        at_maximum = selection.by_rank.rule.best == ranks.max()
        message = f"The error is lowest at rank {ranks.max()}, the highest tried."
        advice = "Use rank_rule: stable for a model that can be interpreted."
    if search and ranks.max() >= search.max_identifiable_rank:
        message, advice = f"{message} The training sets can identify no more.", ""
    elif search is None or search.settings.ranks is not None:
        advice = "Add higher ranks, or use ranks: auto."
    if at_maximum:
        yield Finding("rank_at_edge", message, advice, "caution")
    elif selection.rank == ranks.min() > 1:
        message = f"Rank {selection.rank} is the smallest tried, and a lower rank may suffice."
        yield Finding("rank_at_edge", message, "Add lower ranks.", "caution")
    is_capped = search and search.settings.lambdas is None and search.plan.has_fixed_lambdas
    if selection.lam == lambdas.max() > 0 and not is_capped:
        message = f"λ = {format_number(selection.lam)} is the largest tried, and a sparser model may suffice."
        yield Finding("lambda_at_edge", message, "List larger lambdas.", "note")


def _check_ties(selection: Selection) -> Iterator[Finding]:
    if selection.tied:
        ranks = (selection.rank, *selection.tied)
        shares = [f"rank {rank} in {selection.support.get(rank, 0):.0%}" for rank in ranks]
        yield Finding(
            "tied_ranks",
            f"Ranks {format_list([str(rank) for rank in sorted(ranks)])} are tied: a component is at the "
            f"reproducibility threshold. Resampling the repeats chose {format_list(shares)}.",
            "Base your conclusions on the components that these ranks share. final_rank shows another.",
            "caution",
        )


def _check_standard_errors(selection: Selection, search: SearchResult | None) -> Iterator[Finding]:
    has_one_repeat = search is not None and search.cv == "groups"
    standard_errors = {"rank": selection.by_rank.cells.se_cv_sse, "λ": selection.by_lambda.cells.se_cv_fms}
    if names := [name for name, errors in standard_errors.items() if errors.isna().all()]:
        yield Finding(
            "single_score",
            f"Each {format_list(names)} has a single score, so there is no standard error and the best was taken.",
            "Use cv: split-half." if has_one_repeat else "Use more bootstraps.",
            "caution",
        )
    ranks = selection.by_rank.cells["rank"]
    if 1 < len(ranks) == len(selection.by_rank.rule.eligible):
        remedies = ["cv: split-half" if has_one_repeat else "more bootstraps"]
        if selection.se != "paired":
            remedies.append("se: paired")
        if search and not all(block.design.center for block in search.plan.fit_context.blocks):
            remedies.append("centring")
        yield Finding(
            "all_within_1se",
            f"All {len(ranks)} ranks, {ranks.min()} to {ranks.max()}, are within one standard error, so the "
            "held-out error does not distinguish them.",
            f"Try {' or '.join(remedies)}.",
            "caution",
        )


def collect_selection_findings(selection: Selection, search: SearchResult | None = None) -> list[Finding]:
    """Collect the findings that need only a table of mean scores and standard errors."""
    return [
        *_check_grid_boundaries(selection, search),
        *_check_ties(selection),
        *_check_standard_errors(selection, search),
    ]


def _format_fit_counts(cells: pd.DataFrame, counts: pd.Series) -> str:
    """List the candidates with the highest `counts`."""
    ordered = cells.assign(count=counts)[counts > 0].sort_values("count", ascending=False, kind="stable")
    rows = ordered[["rank", "lambda", "count"]].itertuples(index=False)
    return format_list([f"{count} at rank {rank}, λ = {format_number(lam)}" for rank, lam, count in rows], max_items=3)


def check_fits(model: RefitResult) -> Iterator[Finding]:
    """Yield findings on an unidentifiable rank, and on failed or unconverged fits."""
    search, cells, fits = model.search, model.search.cells, model.search.fits
    if model.rank > search.max_identifiable_rank:
        yield Finding(
            "unidentifiable",
            f"The training sets can identify {format_count(search.max_identifiable_rank, 'component')} at most, so "
            f"other rank-{model.rank} models may fit them as well.",
            "Use a lower rank, or a cv with larger training sets.",
            "caution",
        )
    if failed_count := cells.n_failed.sum():
        yield Finding(
            "failed_fits",
            f"{failed_count:,} of {len(fits):,} fits failed ({_format_fit_counts(cells, cells.n_failed)}), so those "
            f"means rest on fewer scores. The first cause: {fits.error[fits.error != ''].iloc[0]}.",
            "See fits.csv. A rerun tries them again.",
            "caution",
        )
    counts, unconverged = cells.n_successful_folds - cells.n_converged, []
    if counts.any():
        unconverged.append(f"{counts.sum():,} of {len(fits):,} fits ({_format_fit_counts(cells, counts)})")
    if not model.converged:
        unconverged.append("the final fit" if unconverged else "The final fit")
    if unconverged:
        yield Finding(
            "not_converged",
            f"{format_list(unconverged)} stopped at {search.settings.max_iter:,} iterations.",
            "Raise max_iter if these lie near the chosen model.",
            "caution",
        )
