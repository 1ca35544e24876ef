"""Findings about the reported model: its components, its members and its data."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE, compute_congruence
from rankpick.diagnostics.components import MAX_DEPTH_CORRELATION
from rankpick.diagnostics.result import RefitResult
from rankpick.diagnostics.search_findings import check_fits, collect_selection_findings
from rankpick.model_selection.screening import GROSS_GAP
from rankpick.utils.findings import Finding
from rankpick.utils.labels import find_connected_components
from rankpick.utils.text import format_count, format_list, format_number

_PARTIAL_DEPTH_CORRELATION = 0.7  # the totals explain half of the variance of a result's scores
_MIN_NON_MEMBERS = 20  # fewer cannot resolve a false discovery rate of 1 in 20
_MAX_PROFILE_COSINE = 0.99  # two components with profiles this alike are a matrix model
_MAX_NEGATIVE_SHARE = 0.05  # of the sum of squares
_OVERRIDDEN_CODES = {"rank": {"rank_at_edge", "tied_ranks", "all_within_1se"}, "lambda": {"lambda_at_edge"}}


def format_components(mask: np.ndarray) -> str:
    """Name the components that a boolean `mask` of shape (rank,) selects.

    >>> format_components(np.array([True, False, True]))
    'components 1 and 3'
    """
    numbers = [str(number) for number in np.flatnonzero(mask) + 1]
    return f"{'components' if len(numbers) > 1 else 'component'} {format_list(numbers, max_items=15)}"


def _format_subject(mask: np.ndarray, singular_verb: str, plural_verb: str) -> str:
    return f"{format_components(mask).capitalize()} {plural_verb if mask.sum() > 1 else singular_verb}"


def _format_correlation(value: float) -> str:
    return f"{value:z.2f}".replace("-", "−")


def _check_blocks(model: RefitResult, *checks: Callable[[RefitResult], Iterator[Finding]]) -> Iterator[Finding]:
    """Apply `checks` to the model of each block, and start each message with the block's name if it has one."""
    for name, view in model.blocks.items():
        for finding in (finding for check in checks for finding in check(view)):
            yield replace(finding, message=f"Block {name}: {finding.message}") if name else finding


def _check_artifacts(model: RefitResult) -> Iterator[Finding]:
    preprocess = model.dataset.preprocess
    correlations = np.abs(model.depth_correlations)
    is_artifact = (model.status == "depth") & (correlations > MAX_DEPTH_CORRELATION)
    for mask, verbs, consequence in (
        (is_artifact, ("follows", "follow"), "cannot be read as"),
        (model.robust & (correlations > _PARTIAL_DEPTH_CORRELATION), ("partly follows", "partly follow"), "may not be"),
    ):
        if mask.any():
            bounds = dict.fromkeys(f"{value:.2f}" for value in np.sort(correlations[mask])[[0, -1]])
            yield Finding(
                "depth_component",
                f"{_format_subject(mask, *verbs)} sequencing depth or the amount of material (correlation "
                f"{' to '.join(bounds)} between the features' weighted mean and the log of each library's total), "
                f"and so {consequence} biology.",
                "Exclude the shallowest libraries or the rarest features, or test depth against your groups."
                if preprocess.is_relative
                else "Correct for depth: under preprocess, set transform to log2cpm, vst or clr.",
                "caution",
            )
    if (mask := model.mean_profile).any():
        yield Finding(
            "mean_profile",
            f"{_format_subject(mask, 'mostly restates', 'mostly restate')} the mean of each {model.modes[0]}, "
            "which says nothing about the samples.",
            "" if preprocess.center else "Set center to true, under preprocess, to model variation around the means.",
            "caution",
        )


def _check_degeneracy(model: RefitResult) -> Iterator[Finding]:
    if (mask := model.status == "cancelling").any():
        yield Finding(
            "degenerate",
            f"{_format_subject(mask, 'largely cancels', 'largely cancel')} each other (product of cosines "
            f"{_format_correlation(model.degeneracy)}), so none of them can be interpreted alone.",
            "Use a lower final_rank." if model.search.settings.weight_penalty else "Remove weight_penalty: 0.",
            "caution",
        )
    if (mask := model.status == "vanished").any():
        keys = [f"final_{name}" for name in sorted(model.picked)]
        yield Finding(
            "dead_components",
            f"{mask.sum()} of {format_count(model.rank, 'component')} vanished at λ = {format_number(model.lam)}.",
            f"Lower {format_list(keys)}." if keys else "",
            "caution",
        )


def _check_reproducibility(model: RefitResult) -> Iterator[Finding]:
    if (mask := model.status == "one_sample").any():
        indices = np.abs(model.factors[model.sample_axis][:, mask]).argmax(axis=0)
        samples = format_list([model.labels[model.sample_axis][index] for index in indices])
        yield Finding(
            "one_sample",
            f"{_format_subject(mask, 'belongs', 'each belong')} to one sample ({samples}). "
            "Such a component absorbs variation specific to that sample, and is not a result.",
            severity="note",
        )
    if (mask := model.status == "unstable").any():
        yield Finding(
            "unstable",
            f"{_format_subject(mask, 'does', 'do')} not reproduce in other samples (match of "
            f"{MIN_ROBUST_CONGRUENCE} or less), and the design gives no confirmation.",
            f"Interpret only {format_components(model.robust)}." if model.recommended else "",
            "note",
        )
    if not model.recommended:
        has_no_artifact = np.isin(model.status, ["unstable", "one_sample"]).all()  # an artifact has its own advice
        yield Finding(
            "nothing_reproduces",
            "The data hold some structure, but neither other samples nor the design confirm a component of this model.",
            "Unless another finding names a cause, add samples." if has_no_artifact else "",
            "unusable",
        )


def _check_rotation(model: RefitResult) -> Iterator[Finding]:
    """Report results that share their profile, so that only the penalty decides how they are rotated."""
    axes = [axis for axis in range(1, len(model.modes)) if axis != model.sample_axis]
    if not axes:
        return
    profiles = [model.factors[axis] * model.robust for axis in axes]
    mask = (compute_congruence(profiles, profiles) > _MAX_PROFILE_COSINE).sum(axis=0) > 1
    if mask.any():
        yield Finding(
            "free_rotation",
            f"{format_components(mask).capitalize()} have the same {format_list([model.modes[axis] for axis in axes])} "
            "profile. The data determine what they describe together, but other mixtures of them fit equally well, "
            "and the one shown is only the sparsest.",
            "Interpret them as a set.",
            "note",
        )


def _check_matrix_rotation(model: RefitResult) -> Iterator[Finding]:
    """Report results that are present only in blocks with two modes, which do not identify them."""
    mask = model.robust & ~np.any([view.robust for view in model.blocks.values() if len(view.modes) > 2], axis=0)
    if mask.sum() > 1:
        yield Finding(
            "free_rotation",
            f"{format_components(mask).capitalize()} are present only in blocks with two modes. Other mixtures of "
            "them fit equally well, and the one shown is only the sparsest.",
            "Interpret them as a set.",
            "note",
        )


def _check_selection(model: RefitResult) -> list[Finding]:
    """Collect the selection's findings, except those about a value that the user overrode."""
    findings = collect_selection_findings(replace(model.selection, by_lambda=model.by_lambda), model.search)
    overridden_codes = {code for name in model.picked for code in _OVERRIDDEN_CODES[name]}
    return [finding for finding in findings if finding.code not in overridden_codes]


def _check_members(model: RefitResult) -> Iterator[Finding]:
    if (mask := model.robust & ((~model.members).sum(axis=0) < _MIN_NON_MEMBERS)).any():
        yield Finding(
            "few_non_members",
            f"Too few features lie outside {format_components(mask)} to estimate a false discovery rate, so the size "
            "of a loading says more than membership does.",
            severity="note",
        )


def _check_connectivity(model: RefitResult) -> Iterator[Finding]:
    """Report the first pair of modes whose bipartite graph of observed label pairs is disconnected."""
    observed = ~np.isnan(model.dataset.values)
    for first, second in combinations(range(observed.ndim), 2):
        adjacency = observed.any(axis=tuple(set(range(observed.ndim)) - {first, second}))
        adjacency = adjacency[adjacency.any(axis=1)][:, adjacency.any(axis=0)]
        if adjacency.all(axis=0).any() or adjacency.all(axis=1).any():
            continue
        if (block_count := find_connected_components(*np.nonzero(adjacency)).max() + 1) > 1:
            yield Finding(
                "unconnected_blocks",
                f"The data fall into {block_count} unconnected blocks: no {model.modes[first]} of one was measured "
                f"with any {model.modes[second]} of another. Loadings cannot be compared between blocks, and a "
                "component may only mark which block a value is in.",
                "Put the blocks on common labels, by binning or interpolating, or analyse each alone.",
                "caution",
            )
            return


def _check_values(model: RefitResult) -> Iterator[Finding]:
    if all(model.search.plan.fit_context.nonneg):
        values = model.values[~np.isnan(model.values)]
        negatives = values[values < 0]
        if (negative_share := negatives @ negatives / (values @ values)) > _MAX_NEGATIVE_SHARE:
            cause = "center" if model.dataset.preprocess.center else "the negative values' cause"
            yield Finding(
                "negative_values",
                f"{len(negatives) / len(values):.0%} of the values are negative, but every mode is constrained to be "
                f"non-negative, so the model cannot fit {negative_share:.0%} of the sum of squares.",
                f"Take a mode out of nonneg_modes, or remove {cause}.",
                "caution",
            )
    if len(cells := model.gross_cells):
        names = [f"{' / '.join(labels)} ({value:g})" for *labels, value in cells.itertuples(index=False)]
        yield Finding(
            "gross_values",
            f"{format_count(len(cells), 'value')} lay over {GROSS_GAP} times further out than any other, and "
            f"{'was' if len(cells) == 1 else 'were'} treated as missing: {format_list(names, max_items=5)}.",
            "Correct the file if these are mistakes or codes. If they are real, set keep_gross_values: true.",
            "caution",
        )
    if model.block_name in model.search.plan.offset_blocks:
        yield Finding(
            "large_offset",
            f"The values lie over 100 times further from zero than they vary, so each {model.modes[0]} was centred.",
            severity="note",
        )


def _check_libraries(model: RefitResult) -> Iterator[Finding]:
    outliers, names = model.odd_libraries, model.dataset.library_names
    advice = "Check your records, and list any library that is wrong under data.exclude."
    if len(rows := outliers[outliers.unlike_sample]):
        yield Finding(
            "odd_libraries",
            f"{format_list(names[rows.index].tolist())} may be mislabelled. Most libraries resemble the others of "
            f"the same {model.modes[model.sample_axis]}, but {'this one does' if len(rows) == 1 else 'these do'} "
            f"not (correlation {format_list([_format_correlation(value) for value in rows.own_correlation])}).",
            advice,
            "caution",
        )
    if len(rows := outliers[~outliers.unlike_sample].sort_values("misfit", ascending=False)):
        yield Finding(
            "poorly_fitted_libraries",
            f"The model fits {format_count(len(rows), 'library', 'libraries')} far worse than the rest, with up to "
            f"{rows.misfit.max():.1f} times the usual squared error: "
            f"{format_list(names[rows.index].tolist(), max_items=5)}.",
            advice,
            "caution",
        )


def collect_findings(model: RefitResult) -> list[Finding]:
    """Collect the findings about a model, its data and its search. `refit` stores them in `model.findings`."""
    data_findings = list(_check_blocks(model, _check_connectivity, _check_values, _check_libraries))
    if not model.has_structure:
        no_structure = Finding(
            "no_structure",
            f"None of the {format_count(len(model.search.cells), 'model')} tried predicts how each {model.modes[0]} "
            "varies in held-out data better than chance does.",
            "Check the sample labels and the transform, or add samples.",
            "unusable",
        )
        return [no_structure, *data_findings, *check_fits(model)]
    return [
        *_check_blocks(model, _check_artifacts),
        *_check_degeneracy(model),
        *data_findings,
        *_check_reproducibility(model),
        *_check_blocks(model, _check_rotation),
        *_check_matrix_rotation(model),
        *_check_selection(model),
        *_check_blocks(model, _check_members),
        *check_fits(model),
    ]
