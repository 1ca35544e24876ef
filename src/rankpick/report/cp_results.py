"""The verdict, result files and `rankpick check` text of a CP run."""

from pathlib import Path
from textwrap import indent

import numpy as np
import pandas as pd

from rankpick.config.params import CPParams
from rankpick.context import load_context
from rankpick.decomposition.model_io import make_stored_mode_names, write_model
from rankpick.diagnostics import RefitResult
from rankpick.interpretation.effects import design_effects
from rankpick.interpretation.validation import get_validation_keys
from rankpick.io import BlockDataset, get_blocks
from rankpick.io.blocks import get_subjects
from rankpick.loading import load_blocks
from rankpick.model_selection.cost import estimate_cost
from rankpick.model_selection.grid_search import plan_search
from rankpick.preprocessing.pipeline import describe_preprocessing
from rankpick.report.cp_facts import describe_missing_values, describe_shape, describe_splits, format_ranges
from rankpick.report.cp_tables import make_design_effect_table
from rankpick.report.files import write_csv, write_json
from rankpick.report.index import Summary, Verdict
from rankpick.report.text import format_duration
from rankpick.utils.findings import Finding
from rankpick.utils.storage import FORMAT_VERSION
from rankpick.utils.text import format_count, format_list, format_number


def _format_choice(model: RefitResult) -> str:
    return f"Rank {model.rank}, λ = {format_number(model.lam)}"


def _describe_results(model: RefitResult) -> str:
    count = int(model.robust.sum())
    if count < model.rank:
        return f"{count} of its {model.rank} components can be interpreted"
    if not all("replication" in evidence for evidence in model.evidence):
        return {1: "its component", 2: "both components"}.get(count, f"all {count} components") + " can be interpreted"
    phrases = {1: "its component reproduces", 2: "both components reproduce"}
    return phrases.get(count, f"all {count} components reproduce")


def _explain_rank(model: RefitResult) -> str:
    selection = model.selection
    if "rank" in model.picked:
        outcome = f"would take {format_count(selection.rank, 'component')}"
        return f"The rank was hand-picked; the selection rule {'agrees' if selection.rank == model.rank else outcome}."
    if selection.tied:
        ranks = format_list([str(rank) for rank in sorted((selection.rank, *selection.tied))])
        return f"Ranks {ranks} are tied, and {selection.rank} is reported. {selection.reason}"
    return selection.reason


def _explain_lambda(model: RefitResult) -> str:
    if "lambda" in model.picked:
        return "The sparsity penalty λ was hand-picked."
    if len(model.by_lambda.cells) == 1:
        return "No sparsity penalty (λ) was tried."
    if not model.lam:
        return "No sparsity penalty (λ) is used, since each one tried agreed less or predicted worse."
    return "λ is the strongest sparsity penalty that keeps the fits in agreement at little cost in prediction."


def _make_verdict(model: RefitResult, findings: list[Finding]) -> Verdict:
    """State which model to publish and why. The severities of `findings` determine the level."""
    missed = [finding.message for finding in findings if finding.code == "missed_effect"]
    if not model.has_structure:
        reason = "No model predicted how held-out data vary any better than chance."
        return Verdict("unusable", "No structure found: no model is recommended", " ".join([reason, *missed]))
    if not model.recommended:
        subject = f"the hand-picked model ({_format_choice(model).lower()})" if model.picked else "the best model"
        reason = f"The data hold some structure, but no component of {subject} can be interpreted."
        return Verdict("unusable", "No component can be trusted: no model is recommended", " ".join([reason, *missed]))
    reasons = [_explain_rank(model), _explain_lambda(model)]
    if not model.robust.all() and set(model.status[~model.robust]) <= {"unstable", "one_sample"}:
        reasons.insert(0, "The rest of the model only absorbs variation that does not recur in other samples.")
    cautions = [finding for finding in findings if finding.severity != "note"]
    if len(cautions) > len(missed):
        reasons.append("The findings qualify this result.")
    is_ready = not cautions and 2 * model.robust.sum() >= model.rank
    headline = f"{_format_choice(model)}: {_describe_results(model)}"
    return Verdict("good" if is_ready else "caution", headline, " ".join([*missed, *reasons]))


def cp_summary(model: RefitResult, findings: list[Finding]) -> Summary:
    """Summarize the reported model for the report's first screen, the console and the index.

    Parameters
    ----------
    model : RefitResult
    findings : list of Finding
        Usually `model.findings + context.findings`.

    Returns
    -------
    Summary
        With the `verdict`, and the selection curve that the index draws.
    """
    cells, recommended = model.selection.by_rank.cells, model.recommended
    accuracy = f"Explains {model.total_explained:.0%} of the variation"
    if not model.robust.all():
        accuracy += f" ({model.explained[model.robust].sum():.0%} in trusted components)"
    return Summary(
        shape=describe_shape(model.dataset),
        choice=_format_choice(model) if recommended else "No model",
        chosen={"rank": model.rank, "lambda": model.lam} if recommended else {},
        findings=findings,
        curve=list(zip(cells["rank"], cells.mean_cv_sse, strict=True)),
        marked=model.rank if recommended else None,
        reproducible=f"{model.robust.sum()} of {model.rank}" if recommended else "",
        accuracy=accuracy if recommended else "",
        axes=("Rank", "Held-out error"),
        verdict=_make_verdict(model, findings),
    )


def _make_membership_table(model: RefitResult) -> pd.DataFrame:
    labels = model.loadings[model.modes[0]].index.to_frame(index=False).astype("category")
    labels = labels.take(np.tile(np.arange(len(labels)), model.rank)).reset_index(drop=True)
    columns = {"loading": model.factors[0], **model.feature_statistics}
    return pd.DataFrame(
        {
            "feature": labels.iloc[:, -1],
            "component": np.repeat(np.arange(1, model.rank + 1), len(model.members)),
            **{name: values.T.ravel() for name, values in columns.items()},
            **({"block": labels.iloc[:, 0]} if model.has_blocks else {}),
        }
    )


def write_results(directory: str | Path, model: RefitResult, findings: list[Finding], **tables: pd.DataFrame) -> None:
    """Write the selection, the search's tables and the model.

    Parameters
    ----------
    directory : str or Path
        Created if it does not exist.
    model : RefitResult
    findings : list of Finding
    **tables : pandas.DataFrame
        Each is written to `model/NAME.csv`, without its index.
    """
    directory, search = Path(directory), model.search
    for name, table in {"full_grid_results": search.cells, "scores": search.scores, "fits": search.fits}.items():
        write_csv(table, directory / f"{name}.csv")
    model_tables = {"components": model.component_table, "membership": _make_membership_table(model)}
    model_tables["block_variance"] = model.block_variance
    for name, loadings in zip(make_stored_mode_names(model), model.loadings.values(), strict=True):
        model_tables[f"{name}_factors"] = loadings.add_prefix("component_").reset_index(allow_duplicates=True)
    for name, table in (model_tables | tables).items():
        write_csv(table, directory / "model" / f"{name}.csv")
    write_model(model, directory / "model" / "model.nc")
    record = {
        **model.selection.as_json(),
        "recommended": model.recommended,
        "verdict": _make_verdict(model, findings),
        "final_model": {
            "rank": model.rank,
            "lambda": model.lam,
            "n_reproducible": model.robust.sum(),
            "hand_picked": sorted(model.picked),
            "fdr": model.fdr,
        },
        "alternatives": search.alternatives,
        "findings": findings,
        "format_version": FORMAT_VERSION,
    }
    write_json(record, directory / "optimal_parameters.json")


def _format_interval(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def describe_cp_run(params: CPParams) -> str:
    """Describe the inputs, the planned fits and their estimated duration, without running the search."""
    dataset = load_blocks(params.get_blocks(), sample_mode=params.sample_mode, covariates=params.covariates)
    context = load_context(dataset, params)
    if params.validation:
        get_validation_keys(params, dataset)
    plan = plan_search(dataset, params)
    cost = estimate_cost(plan)
    ranks = format_ranges(params.ranks or plan.rank_grid)
    lambdas = format_list([format_number(lam) for lam in plan.lambdas], 60)
    lines = []
    for name, block in get_blocks(plan.dataset).items():
        lines += [
            f"Data{name and f' ({name})'}: {describe_shape(block)}, {describe_preprocessing(block)}",
            f"Modes: {', '.join(block.modes)}",
            *block.steps,
            *block.notes,
            describe_missing_values(block) or "No value is missing.",
        ]
        if gross_count := len(plan.gross_indices[name][0]):
            lines.append(f"Far from all the rest, and so treated as missing: {format_count(gross_count, 'value')}.")
    if isinstance(dataset, BlockDataset):
        overlap = dataset.overlap.astype(str).replace({"True": "yes", "False": "no"})
        lines += ["Subjects by the blocks that they have:", indent(overlap.to_string(index=False), "  ")]
    lines += [*context.notes, *(f"{finding.message} {finding.advice}".strip() for finding in context.findings)]
    if not (effects := make_design_effect_table(design_effects(plan.dataset, context))).empty:
        lines += ["Variation by design, before any fit:", indent(effects.to_string(index=False), "  ")]
    lines += [
        f"Splits: {plan.cv}, {describe_splits(get_subjects(dataset), plan.cv, plan.repeat_count, plan.split_count)}",
        f"Ranks: {ranks}" if params.ranks else f"Ranks: {ranks}, only as far as the choice needs (automatic)",
        f"λ: {lambdas}, then refined (automatic)" if not plan.has_fixed_lambdas else f"λ: {lambdas}",
        f"Fits: {_format_interval(*(f'{count:,}' for count in cost.fits))}",
        f"Time: about {_format_interval(*map(format_duration, cost.seconds))} of fitting on "
        f"{format_count(cost.workers, 'worker')}, without checkpoints, plus the report",
    ]
    return "\n".join(lines)
