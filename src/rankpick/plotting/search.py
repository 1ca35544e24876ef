"""Figures of the search: the selection of the rank and of λ, and the whole grid."""

from math import ceil
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE
from rankpick.diagnostics import RefitResult
from rankpick.model_selection import Selection, SelectionCurve
from rankpick.model_selection.grid_search import get_rule_curve
from rankpick.model_selection.stable_rule import CLEAR_MATCH
from rankpick.plotting.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SMALL_FONT_SIZE,
    VERMILION,
    add_figure_legend,
    add_legend,
    arrange_panels,
    create_panels,
    draw_curve,
    set_integer_x_axis,
)
from rankpick.utils.text import format_number

_ERROR_LABEL, _AGREEMENT_LABEL = "Held-out error", "Agreement between fits"
_HEATMAP_WIDTH = 700  # characters at a font size of 1 point
_MAX_ANNOTATED_CELLS = 120
_MAX_RELATIVE_ERROR_SHOWN = 0.2


def _get_current_axes() -> Axes:
    from matplotlib import pyplot  # slow to import

    return pyplot.gca()


def _set_lambda_axis(ax: Axes, lambdas: pd.Series) -> None:
    """Use a log scale with 0 at its left end."""
    positive = lambdas[lambdas > 0].to_numpy()
    ax.set_xlabel("Sparsity penalty λ")
    if not len(positive):
        ax.set_xticks([0])
        return
    low, decades = positive[0], np.log10(positive[-1] / positive[0])
    ax.set_xscale("symlog", linthresh=low, linscale=max(0.3, decades / 5))
    targets = np.geomspace(low, positive[-1], 4)
    ticks = [0, *np.unique(positive[np.abs(np.log(positive / targets[:, None])).argmin(axis=1)])]
    ax.set_xticks(ticks, [format_number(tick) for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xlim(-0.3 * low, positive[-1] * 10 ** (0.05 * max(decades, 1)))


def _draw_choice(ax: Axes, x: float, label: str = "Chosen") -> None:
    ax.axvline(x, color=VERMILION, alpha=0.8, label=label, zorder=1)


def _draw_selection_curve(ax: Axes, curve: SelectionCurve, key: str, metric: str) -> None:
    draw_curve(ax, curve.cells[key], curve.cells[f"mean_cv_{metric}"], curve.cells.error)
    if curve.rule.se:
        ax.axhline(curve.rule.threshold, color=GREY, linestyle="--", linewidth=1, label="1 SE from the best", zorder=1)
    ax.ticklabel_format(axis="y", useOffset=False)


def _draw_error_by_rank(ax: Axes, selection: Selection) -> None:
    cells = selection.by_rank.cells
    _draw_selection_curve(ax, selection.by_rank, "rank", "sse")
    if selection.rank_rule == "stable":
        style: dict[str, Any] = {"color": GREEN, "fontsize": SMALL_FONT_SIZE, "weight": "bold", "in_layout": False}
        for row in cells.dropna(subset="n_matched").fillna({"error": 0}).itertuples():
            top = (row.rank, row.mean_cv_sse + row.error)
            ax.annotate(f"{row.n_matched:.0f}", top, (2, 3), textcoords="offset points", **style)
        ax.plot([], [], linestyle="none", label="Green: number of results")
        ax.margins(x=0.08, y=0.12)
    ax.set_ylabel(_ERROR_LABEL)
    if cells.mean_cv_sse.max() > 10 * cells.mean_cv_sse.min():  # a linear scale would hide the decisive differences
        ax.set_yscale("log")
        ax.minorticks_off()
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        ax.yaxis.set_major_formatter("{x:g}")
    set_integer_x_axis(ax)


def _draw_agreement_by_lambda(ax: Axes, curve: SelectionCurve) -> None:
    cells = curve.cells
    _draw_selection_curve(ax, curve, "lambda", "fms")
    if len(excluded := cells[cells.too_costly]):
        ax.plot(excluded["lambda"], excluded.mean_cv_fms, "x", color="black", label="Error too high", zorder=3)
    ax.set_ylabel(_AGREEMENT_LABEL)
    if len(cells) == 1:
        ax.set_ylim(0, 1.05)
    _set_lambda_axis(ax, cells["lambda"])


def plot_rank_selection(selection: Selection, ax: Axes | None = None) -> Axes:
    """Plot held-out error against rank, with the one-standard-error threshold and the selected rank.

    `ax` defaults to pyplot's current axes, and is returned.

    Examples
    --------
    >>> import rankpick
    >>> grid = rankpick.search(rankpick.load({"example": "il2"}), ranks=[1, 2], lambdas=[0], jobs=1, progress=False)
    >>> plot_rank_selection(rankpick.select(grid), Figure().add_subplot()).get_ylabel()
    'Held-out error'
    """
    ax = ax or _get_current_axes()
    _draw_error_by_rank(ax, selection)
    _draw_choice(ax, selection.rank)
    add_legend(ax)
    return ax


def plot_lambda_selection(selection: Selection, ax: Axes | None = None) -> Axes:
    """Plot agreement between fits against λ at the selected rank, with the threshold and the selected λ.

    `ax` defaults to pyplot's current axes, and is returned.
    """
    ax = ax or _get_current_axes()
    _draw_agreement_by_lambda(ax, selection.by_lambda)
    _draw_choice(ax, selection.lam)
    add_legend(ax)
    return ax


def _zoom_to_lambda(ax: Axes, cells: pd.DataFrame, lam: float) -> None:
    """Crop the penalties that empty the model, whose agreement of 0 would flatten the rest of the curve."""
    decisive = cells.iloc[: np.count_nonzero(cells["lambda"] <= lam) + 1]
    low = (decisive.mean_cv_fms - decisive.error.fillna(0)).min()
    high = (cells.mean_cv_fms + cells.error.fillna(0)).max()
    span = max(1.8 * (high - low), 0.01)
    if (bottom := high - span) > cells.mean_cv_fms.min():
        ax.set_ylim(bottom, high + 0.08 * span)
        cropped = cells["lambda"][(cells["lambda"] > lam) & (cells.mean_cv_fms < bottom)]
        visible = cells[~(cells["lambda"] > cropped.min())]
        _set_lambda_axis(ax, visible["lambda"])
        if not (visible.too_costly & (visible.mean_cv_fms > bottom)).any():
            for line in [line for line in ax.lines if line.get_marker() == "x"]:
                line.remove()  # removes its legend entry too


def plot_selection_overview(model: RefitResult) -> Figure:
    """Plot the selections of rank and λ side by side, and mark the reported model if it is recommended."""
    selection = model.selection
    titles = [f"Rank {model.rank}", f"λ = {format_number(model.lam)}"] if model.recommended else ["Rank", "Sparsity"]
    figure, (left, right) = create_panels(titles, 2.55)
    _draw_error_by_rank(left, selection)
    _draw_agreement_by_lambda(right, model.by_lambda)
    if model.recommended:
        _zoom_to_lambda(right, model.by_lambda.cells, model.lam)
        for ax, key, reported, selected in (
            (left, "rank", model.rank, selection.rank),
            (right, "lambda", model.lam, selection.lam if model.rank == selection.rank else model.lam),
        ):
            _draw_choice(ax, reported, "Hand-picked" if key in model.picked else "Chosen")
            if reported != selected:
                ax.axvline(selected, color=GREY, linestyle=":", label="The rule's choice", zorder=1)
    else:
        baseline = min(selection.by_rank.cells.baseline_sse.iloc[0], 1)  # of the feature means, or of predicting zero
        left.axhline(baseline, color="black", linewidth=0.8, label="Without a model")
        right.set_ylim(0, 1)
    # A legend inside a panel would cover part of the curve.
    if handles := {line.get_label(): line for ax in (left, right) for line in ax.get_legend_handles_labels()[0]}:
        add_figure_legend(figure, list(handles.values()))
    return arrange_panels(figure)


def plot_error_rules(model: RefitResult) -> Figure:
    """Plot held-out error near its minimum, with the ranks that the rules `min`, `1se` and `joint` select."""
    search = model.search
    one_se, joint = (get_rule_curve(search, rule, model.selection.se) for rule in ("1se", "joint"))
    figure, (ax,) = create_panels([""], 2.4)
    minimum, overview = one_se.rule.best_score, search.overview.cells
    excess = one_se.cells.set_index("rank").mean_cv_sse / minimum - 1
    # `joint` may use fewer repeats, so its errors are relative to the unpenalized minimum on those repeats.
    joint_excess = joint.cells.set_index("rank").mean_cv_sse / overview.mean_cv_sse[overview["lambda"] == 0].min() - 1
    errors = one_se.cells.error.to_numpy() / minimum
    bars = ax.errorbar(
        excess.index, excess, errors, fmt="o-", color=BLUE, ms=3.5, lw=1.2, capsize=2, label="No penalty"
    )
    choices = [
        ("Lowest error", one_se.rule.best, one_se, excess, "D", ORANGE, 6),
        ("One standard error", one_se.rule.choice, one_se, excess, "o", GREEN, 11),
    ]
    if overview["lambda"].any():
        ax.plot(joint_excess, ".-", color=PURPLE, lw=1, label="Each rank at its best λ")
        choices.append(("Joint", joint.rule.choice, joint, joint_excess, "s", PURPLE, 13))
    for name, rank, curve, values, marker, color, size in choices:
        is_lower_bound = curve.rule.best == search.ranks[-1] and rank in search.ranks[-2:]
        label = f"{name}: rank {rank}{' or more' if is_lower_bound else ''}"
        ax.plot(rank, values[rank], marker, color=color, mfc="none", mew=1.5, ms=size, label=label, zorder=4)
    ax.axhline(one_se.rule.threshold / minimum - 1, color=GREY, linestyle="--", linewidth=1, zorder=1)
    # The view starts two ranks before the smallest choice, and crops errors that would flatten the rest.
    smallest = excess.index.get_loc(min(choice[1] for choice in choices))
    first_rank, relative_se = excess.index[max(smallest - 2, 0)], one_se.rule.se / minimum
    top = max(min(excess.loc[first_rank:].max(), _MAX_RELATIVE_ERROR_SHOWN), excess.iloc[smallest], 4 * relative_se)
    bottom = min(joint_excess.min(), -relative_se)
    if top > bottom:
        ax.set_ylim(bottom - 0.12 * (top - bottom), top + 0.25 * (top - bottom))
    ax.set(xlim=(first_rank - 0.5, excess.index[-1] + 0.5), ylabel="Error above the lowest")
    ax.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))  # a step of 2.5 would need another decimal
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=max(0, ceil(-np.log10(20 * (top - bottom) or 1)))))
    set_integer_x_axis(ax)
    handles = [bars, *ax.get_legend_handles_labels()[0][:-1]]  # matplotlib lists error bars last
    add_legend(ax, handles=handles, loc="center left", bbox_to_anchor=(1, 0.5), markerscale=0.7)
    return arrange_panels(figure, right_margin=2.7)


def plot_reproducibility_by_rank(model: RefitResult) -> Figure:
    """Plot the median match between fits to disjoint samples, for each component of each rank."""
    comparisons = model.search.comparisons
    figure, (ax,) = create_panels([""], 2.3)
    ranks = np.concatenate([np.full(rank, rank) for rank in comparisons])
    matches = np.concatenate([comparison.reproducibility for comparison in comparisons.values()])
    is_confirmed = np.concatenate([comparison.confirmed for comparison in comparisons.values()])
    # A rank's components are offset from left to right by decreasing match, so that equal values stay visible.
    x = ranks + 0.5 * ((pd.Series(-matches).groupby(ranks).rank("first") - 0.5) / ranks - 0.5)
    colors = np.select([matches > MIN_ROBUST_CONGRUENCE, is_confirmed], [BLUE, ORANGE], "white")
    ax.scatter(x, matches, 24, colors, edgecolors=np.where(colors == ORANGE, ORANGE, BLUE).tolist(), linewidths=0.8)
    ax.axhline(MIN_ROBUST_CONGRUENCE, color=GREY, linestyle="--", linewidth=1, zorder=0)
    ax.axhline(CLEAR_MATCH, color=GREY, linestyle=":", linewidth=1, zorder=0)
    if model.recommended:
        ax.axvspan(model.rank - 0.4, model.rank + 0.4, color=VERMILION, alpha=0.13, linewidth=0, zorder=0)
    ax.set(ylabel="Match between fits", ylim=(-0.04, 1.04), yticks=[0, MIN_ROBUST_CONGRUENCE, CLEAR_MATCH, 1])
    set_integer_x_axis(ax)
    return arrange_panels(figure)


def plot_penalty_effects(model: RefitResult) -> Figure:
    """Plot agreement, the share of non-zero loadings and held-out error against λ at the reported rank."""
    cells = model.by_lambda.cells
    figure, (ax,) = create_panels([""], 2.4)
    for label, values, style, color in (
        (_AGREEMENT_LABEL, cells.mean_cv_fms, "o-", BLUE),
        ("Share of non-zero loadings", cells.features_per_component / len(model.members), "s-", GREEN),
        (_ERROR_LABEL, cells.mean_cv_sse, "^-", ORANGE),
    ):
        ax.plot(cells["lambda"], values, style, color=color, ms=3.5, lw=1.2, label=label)
    if model.recommended:
        _draw_choice(ax, model.lam, f"Reported: λ = {format_number(model.lam)}")
    ax.set(ylabel="Fraction", ylim=(-0.03, 1.06 * np.clip(cells.mean_cv_sse.max(), 1, 1.5)))
    _set_lambda_axis(ax, cells["lambda"])
    add_legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
    return arrange_panels(figure, right_margin=2.3)


def plot_grid_heatmap(model: RefitResult, metric: Literal["sse", "fms"]) -> Figure:
    """Plot a mean score for each rank at the penalties that all ranks share. Lighter is better.

    `metric` is "sse" for held-out error, or "fms" for agreement between fits (factor match score).
    """
    cells = model.search.overview.cells
    table = cells[~cells.refined].pivot(index="lambda", columns="rank", values=f"mean_cv_{metric}")
    figure, (ax,) = create_panels([""], min(0.7 + 0.24 * len(table), 6))
    if metric == "sse":
        # Without `vmax`, nearly empty or overfitted models would take up the whole color scale.
        mesh = ax.pcolormesh(table, cmap="cividis_r", vmax=table.loc[0.0].max() if table.shape[1] > 1 else None)
    else:
        mesh = ax.pcolormesh(table, cmap="cividis")
    digits = 3 if np.nanmax(table) > 1.02 * np.nanmin(table) else 5
    labels = table.map(lambda value: f"{value:#.{digits}g}" if value else "0", na_action="ignore")
    size = min(SMALL_FONT_SIZE, _HEATMAP_WIDTH / (table.shape[1] * (1 + max(map(len, labels.stack().dropna())))))
    if is_annotated := size >= 6 and table.count().sum() <= _MAX_ANNOTATED_CELLS:
        for row, column in np.argwhere(table.notna()):
            _, green, _, _ = mesh.to_rgba(table.iat[row, column])  # green approximates luminance
            color = "black" if green > 0.5 else "white"
            ax.text(column + 0.5, row + 0.5, labels.iat[row, column], c=color, size=size, ha="center", va="center")
    else:
        figure.colorbar(mesh, ax.inset_axes((1.02, 0, 0.02, 1)), label=_ERROR_LABEL if metric == "sse" else "Agreement")
    step = ceil(table.shape[1] / 25)
    ax.set_xticks(np.arange(0, table.shape[1], step) + 0.5, table.columns[::step])
    ax.set_yticks(np.arange(len(table)) + 0.5, map(format_number, table.index))
    if model.recommended and model.rank in table.columns:
        corner = (table.columns.get_loc(model.rank), 0)
        ax.add_patch(Rectangle(corner, 1, len(table), fill=False, edgecolor=VERMILION, linewidth=2, clip_on=False))
    ax.set(xlabel="Rank (number of components)", ylabel="Penalty λ")
    return arrange_panels(figure, right_margin=0.15 if is_annotated else 1.2)
