"""The tables of a CP report, as DataFrames with display headings."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, log10

import numpy as np
import pandas as pd

from rankpick.context import Context
from rankpick.diagnostics import RefitResult
from rankpick.diagnostics.components import STATUS_DESCRIPTIONS
from rankpick.interpretation.enrichment import leading_sets
from rankpick.interpretation.validation import Validation
from rankpick.interpretation.wording import SIGNIFICANCE_LEVEL, format_q_value
from rankpick.model_selection import SelectionCurve
from rankpick.model_selection.grid_search import RANK_RULES
from rankpick.utils.text import format_number

_MAX_SAMPLE_COVARIATES = 3
_EFFECT_SYMBOLS = {
    "rank-biserial r": "r",
    "rank correlation": "ρ",
    "epsilon squared": "ε²",
    "partial eta squared": "η²",
}


def _format_covariate(value: str | float) -> str:
    return value if isinstance(value, str) else _format_signed(value, "g")


def _format_with_errors(means: pd.Series, errors: pd.Series) -> list[str]:
    """Format "mean ± error" with as many decimals as the median error warrants."""
    median_error = errors[errors > 0].median()
    decimals = min(max(1 + ceil(-log10(median_error)), 2), 6) if median_error > 0 else 4
    pairs = zip(means, errors.where(means.notna()), strict=True)
    return [" ± ".join(f"{value:.{decimals}f}" for value in pair if np.isfinite(value)) or "–" for pair in pairs]


def _format_signed(value: float, spec: str = ".2f") -> str:
    return f"{value:z{spec}}".replace("-", "−") if np.isfinite(value) else "–"


def _format_notes(candidates: pd.Series, notes: Mapping[str, Sequence[float]]) -> list[str]:
    """For each candidate, join the keys of `notes` that list it."""
    return [", ".join(note for note, values in notes.items() if candidate in values) for candidate in candidates]


def _get_choice_notes(model: RefitResult, key: str, reported: float, chosen: float) -> dict[str, list[float]]:
    if not model.recommended:
        return {}
    return {"hand-picked": [reported], "the rule's choice": [chosen]} if key in model.picked else {"chosen": [reported]}


def _get_rule_notes(curve: SelectionCurve, best_note: str) -> dict[str, list[float]]:
    rule = curve.rule
    return {best_note: [rule.best], "within 1 SE": [value for value in rule.eligible if value != rule.best]}


def make_rank_table(model: RefitResult) -> pd.DataFrame:
    """Tabulate held-out error and reproducibility, with a row for each rank that the rule compared."""
    selection, cells = model.selection, model.selection.by_rank.cells
    notes = _get_choice_notes(model, "rank", model.rank, selection.rank) | {"tied": list(selection.tied)}
    table = pd.DataFrame(
        {
            "Rank": cells["rank"],
            "Error ± SE": _format_with_errors(cells.mean_cv_sse, cells.error),
            "Gain": [_format_signed(gain, ".1%") for gain in cells.held_out_gain],
            "Results": cells.n_matched.astype("Int64"),
            "Mismatch": [_format_signed(mismatch, ".3f") for mismatch in cells.mismatch],
            "Note": _format_notes(cells["rank"], notes | _get_rule_notes(selection.by_rank, "lowest error")),
        }
    )
    if selection.rank_rule == "joint":
        table.insert(1, "Best λ", cells["lambda"].map(format_number))
    return table


def make_lambda_table(model: RefitResult) -> pd.DataFrame:
    """Tabulate agreement, held-out error and sparsity, with a row for each λ tried at the reported rank."""
    curve, cells = model.by_lambda, model.by_lambda.cells
    # If the rank differs from the selected one, a hand-picked λ was compared with λ = 0 only.
    chosen = model.selection.lam if model.rank == model.selection.rank else np.nan
    best_note = f"highest {'' if curve.rule.best_score >= cells.mean_cv_fms.max() else 'eligible '}agreement"
    notes = _get_choice_notes(model, "lambda", model.lam, chosen) | _get_rule_notes(curve, best_note)
    notes["error too high"] = cells["lambda"][cells.too_costly].tolist()
    notes["empties a fit"] = cells["lambda"][cells.n_empty > 0].tolist()
    return pd.DataFrame(
        {
            "λ": cells["lambda"].map(format_number),
            "Agreement ± SE": _format_with_errors(cells.mean_cv_fms, cells.error),
            "Error": cells.mean_cv_sse,
            "Non-zero loadings": cells.features_per_component.round().astype("Int64"),
            "Note": _format_notes(cells["lambda"], notes),
        }
    )


def make_rule_table(model: RefitResult) -> pd.DataFrame:
    """Tabulate the rank and λ that each selection rule takes from the same scores."""
    used = (model.selection.rank_rule, model.selection.se) if model.recommended else None
    return pd.DataFrame(
        {
            "Rule": RANK_RULES[choice["rank_rule"]].title + (", paired SE" if choice["se"] == "paired" else ""),
            "Takes": RANK_RULES[choice["rank_rule"]].meaning,
            "Rank": f"{choice['rank']} or more" if choice["at_least"] else str(choice["rank"]),
            "λ": "not tried" if choice["lambda"] is None else format_number(choice["lambda"]),
            "Used": "yes" if (choice["rank_rule"], choice["se"]) == used else "",
        }
        for choice in model.search.alternatives
    )


def make_component_table(model: RefitResult) -> pd.DataFrame:
    """Tabulate each component's variation explained, reproducibility, member count (results only) and status."""
    return pd.DataFrame(
        {
            "Component": np.arange(1, model.rank + 1),
            "Variation explained": [_format_signed(share, ".1%") for share in model.explained],
            "Reproducibility": [f"{match:.2f}" for match in model.reproducibility],
            "Members": pd.Series(model.members.sum(axis=0), dtype="Int64").where(model.robust),
            "Status": [
                f"result ({evidence})" if status == "result" else STATUS_DESCRIPTIONS[status]
                for status, evidence in zip(model.status, model.evidence, strict=True)
            ],
        }
    )


def make_block_variance_table(model: RefitResult) -> pd.DataFrame:
    """Tabulate the share of each block's variation that each result explains. Empty without blocks."""
    results = np.flatnonzero(model.robust & model.has_blocks)
    shares = {
        name: [_format_signed(view.explained[index], ".1%") if view.robust[index] else "" for index in results]
        for name, view in model.blocks.items()
    }
    return pd.DataFrame(shares, pd.Index(results + 1, name="Component"))


def make_top_member_table(members: pd.DataFrame, count: int = 8) -> pd.DataFrame:
    """Put the first `count` up and down members side by side. `members` is one component's `member_table` rows."""
    sides = []
    for direction in ("up", "down"):
        if len(rows := members[members.direction == direction].reset_index()):
            headings = [f"{direction.capitalize()} ({len(rows):,})", "Loading", "Effect"]
            sides.append(rows.head(count)[["name", "loading", "effect_size"]].set_axis(headings, axis=1))
    return pd.concat(sides, axis=1) if sides else pd.DataFrame()


def make_member_search_table(model: RefitResult, members: pd.DataFrame) -> pd.DataFrame:
    """Select the rows of `member_table` that belong to results, for `page.searchable`."""
    table = members[members.component.isin(np.flatnonzero(model.robust) + 1)].rename(columns={"effect_size": "effect"})
    name = ["name"] if (table.name != table.feature).any() else []
    name += ["block"] if model.has_blocks else []
    return table[["feature", *name, "component", "loading", "effect", "direction"]].rename(columns=str.capitalize)


def make_gene_set_table(enrichment: pd.DataFrame, count: int = 5) -> pd.DataFrame:
    """Tabulate up to `count` leading sets for each direction. `enrichment` is one component's rows of `enrich`."""
    sets = leading_sets(enrichment).groupby("direction").head(count)
    sets = sets.sort_values("direction", ascending=False, kind="stable")
    return pd.DataFrame(
        {
            "Set": sets["set"],
            "Members": sets.direction,
            "Found": [f"{overlap:,} of {size:,}" for overlap, size in zip(sets.overlap, sets["size"], strict=True)],
            "Fold": sets.fold,
            "q": sets.q.map(format_q_value),
            "Similar sets": sets.similar,
        }
    )


def make_association_table(associations: pd.DataFrame, max_rows: int = 20) -> pd.DataFrame:
    """Tabulate the result of `associate`. Beyond `max_rows`, keep significant tests and each component's best."""
    is_shown = (associations.q < SIGNIFICANCE_LEVEL) | associations.reported | (len(associations) <= max_rows)
    tests = associations[is_shown | ~associations.component.duplicated()]
    symbols = tests.effect_measure.replace(_EFFECT_SYMBOLS)
    table = pd.DataFrame(
        {
            "Component": tests.component,
            "Covariate": tests.covariate,
            "Score": tests.direction.where(tests.reported, ""),
            "n": tests.n,
            "Effect": [
                f"{symbol} {abs(effect):.2f}, {magnitude}"
                for symbol, effect, magnitude in zip(symbols, tests.effect, tests.effect_magnitude, strict=True)
            ],
            "p": tests.p.map(format_q_value),
            "q": tests.q.map(format_q_value),
        }
    )
    if (is_adjusted := tests.adjusted_for != "").any():
        adjusted = tests.q_adjusted.map(format_q_value) + " (" + tests.adjusted_for.str.replace("; ", ", ") + ")"
        table["Adjusted q"] = adjusted.where(is_adjusted, "")
    return table


def make_design_effect_table(effects: pd.DataFrame, max_rows: int = 20) -> pd.DataFrame:
    """Tabulate the result of `design_effects`. Of more than `max_rows` terms, only the significant ones are kept."""
    is_significant = effects.q < SIGNIFICANCE_LEVEL
    table = pd.DataFrame(
        {
            "Term": effects.term,
            "Variation": [_format_signed(share, ".1%") for share in effects.variance_share],
            "By chance": [_format_signed(share, ".1%") for share in effects.chance_share],
            "p": effects.p.map(format_q_value),
            "q": effects.q.map(format_q_value),
        }
    )
    if (effects.block != "").any():
        table.insert(0, "Block", effects.block)
    if effects.captured_share.notna().any():
        table["Captured"] = [_format_signed(share, ".0%") for share in effects.captured_share.where(is_significant)]
    return table[is_significant | (len(effects) <= max_rows)]


def make_sample_table(
    model: RefitResult, context: Context, samples: pd.DataFrame, associations: pd.DataFrame
) -> pd.DataFrame:
    """Select from `sample_table` the label, group, significant covariates, loadings on the results, and misfit."""
    names = [context.get_groups().name, *associations.variable[associations.reported]]
    headings = {f"component_{number}": f"Component {number}" for number in np.flatnonzero(model.robust) + 1}
    covariates = [name for name in dict.fromkeys(names) if name in samples][:_MAX_SAMPLE_COVARIATES]
    table = pd.concat([samples.iloc[:, 0], samples[covariates].map(_format_covariate, na_action="ignore")], axis=1)
    numbers = samples[[*headings, "misfit"]].rename(columns=headings | {"misfit": "Misfit"})
    return pd.concat([table, numbers.map(_format_signed)], axis=1)


def _concatenate_blocks(model: RefitResult, tabulate: Callable[[RefitResult], pd.DataFrame]) -> pd.DataFrame:
    if not model.has_blocks:
        return tabulate(model)
    return pd.concat({name: tabulate(view) for name, view in model.blocks.items()}, names=["Block"]).droplevel(1)


def make_outlier_library_table(model: RefitResult, count: int = 20) -> pd.DataFrame:
    """Tabulate each block's `count` most extreme libraries that are unlike their sample or poorly fitted."""

    def tabulate(view: RefitResult) -> pd.DataFrame:
        outliers = view.odd_libraries.sort_values(["unlike_sample", "misfit"], ascending=False).head(count)
        return pd.DataFrame(
            {
                "Library": view.dataset.library_names.reindex(outliers.index).to_numpy(),
                "Correlation with its sample": [_format_signed(value) for value in outliers.own_correlation],
                "Misfit": outliers.misfit.to_numpy(),
                "Status": np.where(outliers.unlike_sample, "may be mislabelled", "poorly fitted"),
            }
        )

    return _concatenate_blocks(model, tabulate)


def make_gross_value_table(model: RefitResult, count: int = 20) -> pd.DataFrame:
    """Tabulate each block's first `count` extreme values that were treated as missing."""

    def tabulate(view: RefitResult) -> pd.DataFrame:
        cells = view.gross_cells.head(count)
        values = pd.Series([f"{value:g}" for value in cells.iloc[:, -1]], cells.index, name="Value")
        return pd.concat([cells.iloc[:, :-1].rename(columns={view.modes[0]: model.modes[0]}), values], axis=1)

    return _concatenate_blocks(model, tabulate)


def _format_components_with_blocks(table: pd.DataFrame) -> pd.Series:
    return table.component.astype(str) + " (" + table.block + ")" if "block" in table else table.component


def _format_verdicts(holds: pd.Series, missing: str) -> pd.Series:
    return holds.map({True: "yes", False: "no"}).fillna(missing)


def make_validation_table(validation: Validation) -> pd.DataFrame:
    """Return a row per result: whether its members and its course hold in the validation cohort."""
    components = validation.components
    return pd.DataFrame(
        {
            "Component": _format_components_with_blocks(components),
            "Members hold": _format_verdicts(components.members_hold, ""),
            "Member match": components.member_match,
            "Members confirmed": components.members_confirmed.map("{:.0%}".format),
            "Course holds": _format_verdicts(components.course_holds, "no course to test"),
            "Course match": components.course_match,
        }
    )


def make_validation_test_table(validation: Validation) -> pd.DataFrame:
    """Return a row per covariate effect of the training data: whether it holds in the validation cohort."""
    tests = validation.tests[validation.tests.training_reported]
    return pd.DataFrame(
        {
            "Component": _format_components_with_blocks(tests),
            "Covariate": tests.covariate,
            "Training q": tests.training_q.map(format_q_value),
            "Holds": _format_verdicts(tests.effect_holds, "not testable"),
            "Validation p": tests.p.map(format_q_value, na_action="ignore").fillna("–"),
            "Score in validation": tests.direction.fillna(""),
        }
    )
