"""The figures of a PLS report."""

import re
from collections.abc import Sequence
from itertools import cycle
from math import ceil
from string import ascii_lowercase

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from rankpick.io import Regression
from rankpick.plotting.style import (
    BLUE,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    PALETTE,
    VERMILION,
    add_legend,
    create_figure,
    draw_curve,
    draw_points,
    format_label,
    set_categorical_y_axis,
    set_integer_x_axis,
)
from rankpick.pls import PLS_RULES, PLSCrossValidation, PLSModel, format_q2, is_spectrum
from rankpick.utils.text import format_significant

_MAX_PANELS = 9  # responses drawn; the result files hold them all
_MAX_BARS = 25
_LOG_TICKS = {20: (1, 1.5, 2, 3, 5, 7), 1e3: (1, 3), np.inf: (1,)}  # by the largest ratio of maximum to minimum


def plot_pls_selection(data: Regression, cv: PLSCrossValidation) -> Figure:
    """Plot each rule's error curve from `cv`, the active rule first, and a panel comparing multiple responses."""
    has_multiple_responses = len(data.responses) > 1
    figure, axes = create_figure(1, len(cv.choices) + has_multiple_responses, height=3.2)
    titles = []
    for ax, name in zip(axes, cv.choices, strict=False):
        _draw_rule(ax, data, cv, name)
        titles.append(PLS_RULES[name].title.capitalize() + ("" if name == cv.settings.rule else ", for comparison"))
    if has_multiple_responses:
        _draw_responses(axes[-1], data, cv)
    for ax, letter, title in zip(axes, ascii_lowercase, [*titles, "Each response"], strict=False):
        ax.set_title(f"({letter}) {title}", loc="left", y=1, fontsize=10)
    return figure


def _draw_rule(ax: Axes, data: Regression, cv: PLSCrossValidation, name: str) -> None:
    rule, choice = PLS_RULES[name], cv.choices[name]
    means, errors = rule.get_curve(cv)
    unit = f" ({format_label(data.units[0], 20)})" if len(set(data.units)) == 1 and data.units[0] else ""
    draw_curve(ax, np.arange(len(means)), means, errors)
    threshold = choice.best_score if rule.own_error else choice.threshold
    ax.axhline(threshold, color=GREY, linestyle="--", linewidth=1, label="Threshold", zorder=1)
    eligible = np.array(choice.eligible)
    ax.scatter(eligible, means[eligible], 90, facecolor="none", edgecolor=GREEN, label="Eligible", zorder=3)
    ax.scatter(choice.best, choice.best_score, 30, ORANGE, marker="D", label="Lowest", zorder=4)
    line = ax.axvline(choice.choice, color=VERMILION, linewidth=1.5, alpha=0.8, zorder=1)
    if name == cv.settings.rule and cv.recommended:
        line.set(label=f"Chosen: {choice.choice}")
    else:
        line.set(label=f"This rule takes {choice.choice}", color=GREY, linestyle=":")
    ax.set_ylabel(rule.error + unit)
    set_integer_x_axis(ax, "Components")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.margins(y=0.08)
    if 0 < 4 * means.min() < means.max():  # a log scale resolves the minimum of a steep curve
        ax.set(yscale="log", ylabel=f"{ax.get_ylabel()}, log scale")
        span = means.max() / means.min()
        subs = next(subs for max_span, subs in _LOG_TICKS.items() if span < max_span)
        ax.yaxis.set_major_locator(LogLocator(subs=subs))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    add_legend(ax)


def _draw_responses(ax: Axes, data: Regression, cv: PLSCrossValidation) -> None:
    ax.locator_params(axis="x", integer=True)
    for name, rmsep, color, marker in zip(data.responses[:_MAX_PANELS], cv.rmsep.T, cycle(PALETTE), cycle(MARKERS)):
        ax.plot(rmsep / rmsep[0], color=color, marker=marker, ms=3.5, lw=1.2, label=format_label(name, 18))
    ax.axhline(1, color=GREY, linewidth=0.8, zorder=1)
    if cv.recommended:
        ax.axvline(cv.n_components, color=VERMILION, linewidth=1.5, zorder=1)
    ax.set(xlabel="Components", ylabel="RMSEP ÷ RMSEP of the mean")
    add_legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))


def _create_response_panels(
    names: Sequence[str], columns: int, row_height: float, **options: bool
) -> tuple[Figure, list[Axes]]:
    shown = names[:_MAX_PANELS]
    columns = min(columns, len(shown))
    rows = ceil(len(shown) / columns)
    figure, axes = create_figure(rows, columns, height=min(9.0, 0.6 + rows * row_height), **options)
    for ax, name in zip(axes, shown, strict=False):
        ax.set_title(format_label(name, 90 // columns), y=1.02, fontsize=10)
    for ax in axes[len(shown) :]:
        ax.remove()
    return figure, axes[: len(shown)]


def plot_pls_predictions(data: Regression, cv: PLSCrossValidation) -> Figure:
    """Plot the held-out predictions of `cv` against `data.Y`, with residuals if there is one response."""
    k, single = cv.n_components, len(data.responses) == 1
    figure, axes = create_figure(1, 2, height=3.5) if single else _create_response_panels(data.titles, 3, 2.3)
    for r, ax in enumerate(axes[: len(data.responses)]):
        observed = data.Y[:, r]
        predicted = observed + cv.residuals[k, :, r]
        low, high = min(observed.min(), predicted.min()), max(observed.max(), predicted.max())
        limits = (low - 0.06 * (high - low), high + 0.06 * (high - low))
        ax.plot(limits, limits, color=GREY, linewidth=0.8, zorder=1)
        draw_points(ax, observed, predicted, BLUE, alpha=0.95)
        ax.locator_params(nbins=5)
        ax.set(xlim=limits, ylim=limits, xlabel="Observed", ylabel="Predicted")
        scores = f"Q² {format_q2(cv.q2[k, r])}\nRMSEP {format_significant(cv.rmsep[k, r])}"
        ax.text(0.04, 0.97, scores, transform=ax.transAxes, va="top", fontsize=8)
    if single:
        name, residuals = format_label(data.titles[0], 30), cv.residuals[k, :, 0]
        axes[0].set(xlabel=f"Observed {name}", ylabel=f"Predicted {name}")
        axes[1].axhline(0, color=GREY, linewidth=0.8, zorder=1)
        draw_points(axes[1], np.arange(1, len(residuals) + 1), residuals, BLUE, alpha=0.95)
        axes[1].set(xlabel="Row of the table", ylabel="Predicted − observed")
        axes[1].locator_params(nbins=5)
        axes[1].locator_params(axis="x", integer=True)
    return figure


def plot_pls_coefficients(data: Regression, model: PLSModel) -> Figure | None:
    """Plot `model.coefficients` along the predictors, or as standardized bars if few. None for 0 components."""
    if not model.components:
        return None
    count = len(data.predictors)
    if count <= _MAX_BARS:
        figure, axes = _create_response_panels(data.titles, 3, 0.7 + 0.2 * count, sharey=True)
        for ax, effects in zip(axes, model.coefficients.T * data.X.std(axis=0, ddof=1), strict=False):
            ax.barh(range(count), effects, color=BLUE)
            set_categorical_y_axis(ax, data.predictors, max_length=24)
        figure.supxlabel("Coefficient × SD of the predictor", fontsize=10)
        return figure
    single = len(data.responses) == 1
    figure, axes = _create_response_panels(data.titles, 1 if len(data.responses) < 4 else 2, 2.2 if single else 1.6)
    (positions, label), smooth = _make_predictor_axis(data.predictors), is_spectrum(data.X)
    for ax, coefficients in zip(axes, model.coefficients.T, strict=False):
        ax.axhline(0, color=GREY, linewidth=0.8)
        if smooth:
            ax.plot(positions, coefficients, color=BLUE, linewidth=1)
        else:
            ax.vlines(positions, 0, coefficients, color=BLUE, linewidth=1, rasterized=count > 2000)
        ax.set_ylabel("Coefficient")
    figure.supxlabel(label, fontsize=10)
    return figure


def _make_predictor_axis(names: Sequence[str]) -> tuple[np.ndarray, str]:
    """Return x positions and an axis label. Monotonic numeric names, such as "900 nm", give the positions."""
    parts = [re.fullmatch(r"(\D*)(\d+(?:\.\d+)?)(.*)", name) for name in names]
    matched = [part for part in parts if part]
    if len(matched) == len(names) and len({(part[1], part[3]) for part in matched}) == 1:
        positions = np.array([float(part[2]) for part in matched])
        if abs(np.sign(np.diff(positions)).sum()) == len(names) - 1:
            return positions, f"Predictor ({format_label(names[0], 20)} to {format_label(names[-1], 20)})"
    return np.arange(1, len(names) + 1), "Predictor, in the order of the table"
