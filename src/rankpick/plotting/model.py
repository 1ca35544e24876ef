"""Figures of a fitted model as a whole, and its diagnostics."""

from collections.abc import Sequence
from itertools import product
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rankpick.context import load_context
from rankpick.context.covariates import get_course_mode
from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE
from rankpick.diagnostics import RefitResult
from rankpick.io import Dataset
from rankpick.io.blocks import get_subjects
from rankpick.plotting.component import get_axis_positions
from rankpick.plotting.style import (
    BLUE,
    FIGURE_WIDTH,
    GREY,
    MAX_TICK_LABELS,
    ORANGE,
    SMALL_FONT_SIZE,
    add_figure_legend,
    add_legend,
    arrange_panels,
    assign_colors,
    create_panels,
    draw_points,
    format_label,
    set_categorical_x_axis,
    set_integer_x_axis,
    set_numeric_x_axis,
)

_MAX_PROFILE_POINTS = 200
_NON_RESULT_ALPHA = 0.35
_POINT_LABEL_STYLE: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "fontsize": SMALL_FONT_SIZE}


def _sort_samples_by_group(dataset: Dataset) -> tuple[np.ndarray, list[str], list[Patch]]:
    """Return the sample mode's indices sorted by group, their colors, and the legend handles."""
    # The context orders the groups, so that they have the same colors as in `plot_component`.
    groups = load_context(dataset, covariates=[]).get_groups().loc[list(dataset.samples)].array
    colors, order = assign_colors(groups.categories), np.argsort(groups.codes, kind="stable")
    handles = [Patch(color=color, label=format_label(group, 20)) for group, color in colors.items()]
    return order, [colors.get(groups[index], GREY) for index in order], handles * (1 < len(handles) <= MAX_TICK_LABELS)


def _stack_components(ax: Axes, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each column of `loadings` a row of `ax`, on one scale. Return the y of each zero and of each loading."""
    rank = loadings.shape[1]
    low, high = min(loadings.min(), 0), max(loadings.max(), 0)
    scale = 0.8 / (high - low or 1)
    zeros = -np.arange(rank) - 0.4 - low * scale
    ax.hlines(zeros, 0, 1, color=GREY, linewidth=0.4, transform=ax.get_yaxis_transform())
    ax.hlines(-np.arange(rank - 1) - 0.5, 0, 1, color="#d5dae0", linewidth=0.6, transform=ax.get_yaxis_transform())
    ax.set_yticks([-0.4, 0.4], [f"{value:z.2f}".replace("-", "−") for value in (low, high)], fontsize=7)
    ax.set_ylim(0.5 - rank, 0.5)
    return zeros, zeros + scale * loadings


def _draw_bars(ax: Axes, loadings: np.ndarray, colors: Sequence[str], alphas: np.ndarray, width: float) -> None:
    zeros, tops = _stack_components(ax, loadings)
    x, linewidth = np.arange(len(loadings)), 55 * width / len(loadings)
    for zero, y, alpha in zip(zeros, tops.T, alphas, strict=True):
        ax.vlines(x, zero, y, colors, alpha=alpha, linewidth=linewidth, rasterized=loadings.size > 2000)
    ax.set_xlim(-0.6, len(loadings) - 0.4)


def _draw_curves(ax: Axes, positions: np.ndarray, loadings: np.ndarray, alphas: np.ndarray) -> None:
    order, marker = np.argsort(positions), "o" if len(positions) <= MAX_TICK_LABELS else ""
    for y, alpha in zip(_stack_components(ax, loadings[order])[1].T, alphas, strict=True):
        ax.plot(positions[order], y, color=BLUE, alpha=alpha, linewidth=1.3, marker=marker, markersize=2)


def plot_components(model: RefitResult) -> Figure:
    """Plot all loadings, with a row for each component and a panel for each mode.

    Numeric labels such as days lie on a numeric axis, samples are colored by group, and components that are not
    results are pale, as is a time profile that is no more consistent than chance. With blocks, `model` is one of
    the `blocks`.

    Examples
    --------
    >>> import rankpick
    >>> grid = rankpick.search(rankpick.load({"example": "il2"}), ranks=[2], lambdas=[0], jobs=1, progress=False)
    >>> [ax.get_title("left") for ax in plot_components(rankpick.refit(grid)).axes]
    ['(a) cell', '(b) ligand', '(c) time', '(d) dose']
    """
    dataset = model.dataset
    positions = [get_axis_positions(dataset, mode) for mode in dataset.modes]
    sizes = np.array(dataset.values.shape)
    is_labeled = (sizes <= MAX_TICK_LABELS) & [values is None for values in positions]
    ratios = np.where(is_labeled, np.maximum(sizes, 7), 10)
    ratios[dataset.sample_axis] = np.clip(len(dataset.samples), 10, 22)
    widths = (FIGURE_WIDTH - 0.45 * len(ratios) - 0.5) * ratios / ratios.sum()
    titles = [format_label(mode, 12) for mode in dataset.modes]
    figure, axes = create_panels(titles, min(0.8 + 0.6 * model.rank, 8), width_ratios=ratios)
    for axis, (ax, loadings, labels) in enumerate(zip(axes, model.factors, dataset.labels, strict=True)):
        colors = [BLUE] * len(labels)
        is_course = dataset.modes[axis] == get_course_mode(dataset)
        alphas = np.where(model.robust & model.has_time_profile if is_course else model.robust, 1, _NON_RESULT_ALPHA)
        if axis == dataset.sample_axis:
            order, colors, handles = _sort_samples_by_group(dataset)
            loadings, labels = loadings[order], tuple(labels[index] for index in order)
            if handles:
                add_figure_legend(figure, handles, dataset.group_name)
        if (x := positions[axis]) is not None:
            _draw_curves(ax, x, loadings, alphas)
            set_numeric_x_axis(ax, x)
        elif axis == 0 and not is_labeled[axis]:
            x = np.linspace(0, len(labels) - 1, min(len(labels), _MAX_PROFILE_POINTS)).astype(int)
            _draw_curves(ax, x, np.sort(loadings, axis=0)[::-1][x], alphas)
            ax.set(xticks=[], xlabel="Sorted by loading")
        else:
            _draw_bars(ax, loadings, colors, alphas, widths[axis])
            if is_labeled[axis]:
                set_categorical_x_axis(ax, labels, widths[axis])
            else:
                ax.set_xticks([])
    for index, is_result in enumerate(model.robust):
        style: dict[str, Any] = {"weight": "bold"} if is_result else {"color": GREY}
        transform = axes[-1].get_yaxis_transform()
        axes[-1].annotate(str(index + 1), (1, -index), (5, 0), transform, "offset points", va="center", size=9, **style)
    axes[0].set_ylabel("Loading")
    return arrange_panels(figure, right_margin=0.35)


def plot_component_reproducibility(model: RefitResult) -> Figure:
    """Plot each component's reproducibility against the threshold for replication."""
    figure, (ax,) = create_panels([""], 1.8)
    colors = [(BLUE, 1.0 if is_result else _NON_RESULT_ALPHA) for is_result in model.robust]
    ax.vlines(np.arange(1, model.rank + 1), 0, model.reproducibility, colors, linewidth=min(24, 350 / model.rank))
    ax.axhline(MIN_ROBUST_CONGRUENCE, color="black", linestyle="--", linewidth=1)
    ax.set(ylabel="Reproducibility", xlim=(0.4, model.rank + 0.6), ylim=(0, 1), yticks=[0, MIN_ROBUST_CONGRUENCE, 1])
    set_integer_x_axis(ax, "Component")
    return arrange_panels(figure)


def _pivot_misfit(model: RefitResult) -> pd.DataFrame:
    """Reshape `library_misfit` to a row for each entry of the sample mode and a column for each of its libraries."""
    tables = []
    for name, view in model.blocks.items():
        dataset, axis = view.dataset, view.sample_axis
        misfit = np.moveaxis(view.library_misfit.to_numpy().reshape(dataset.values.shape[1:]), axis - 1, 0)
        levels = [*[[name]] * model.has_blocks, *dataset.labels[1:axis], *dataset.labels[axis + 1 :]]
        columns = [" / ".join(labels) for labels in product(*levels)]
        tables.append(pd.DataFrame(misfit.reshape(len(misfit), -1), dataset.labels[axis], columns))
    return pd.concat(tables, axis=1).reindex(model.labels[model.sample_axis])


def plot_library_misfit(model: RefitResult) -> Figure | None:
    """Plot a heat map of each library's misfit, for up to 30 samples with the highest misfit.

    Returns None if no library is poorly fitted.
    """
    if not any(view.odd_libraries.badly_fitted.any() for view in model.blocks.values()):
        return None
    dataset, misfit = model.dataset, _pivot_misfit(model)
    misfit = misfit.loc[misfit.index.isin(misfit.max(axis=1).nlargest(MAX_TICK_LABELS).index)].T
    figure, (ax,) = create_panels([""], min(0.9 + 0.2 * len(misfit), 5))
    mesh = ax.imshow(misfit, cmap="magma_r", vmin=0, aspect="auto", interpolation="nearest")
    figure.colorbar(mesh, ax.inset_axes((1.02, 0, 0.02, 1)), label="Misfit")
    set_categorical_x_axis(ax, list(misfit.columns), FIGURE_WIDTH - 2)
    step = ceil(len(misfit) / MAX_TICK_LABELS)
    labels = [format_label(name, 20) for name in misfit.index[::step]]
    ax.set_yticks(range(0, len(misfit), step), labels, fontsize=SMALL_FONT_SIZE)
    other_modes = [mode for axis, mode in enumerate(dataset.modes) if axis not in (0, dataset.sample_axis)]
    ax.set(xlabel=format_label(dataset.modes[dataset.sample_axis]), ylabel=format_label(" / ".join(other_modes)))
    ax.set(xlim=(-0.5, misfit.shape[1] - 0.5), facecolor="#c9ced4")
    return arrange_panels(figure, right_margin=0.9)


def plot_outlying_samples(model: RefitResult) -> Figure | None:
    """Plot each sample's residual against its leverage, and label the influential samples.

    With blocks, `model` is one of the `blocks`. Returns None if no sample is influential.
    """
    if model.influential_samples.empty:
        return None
    figure, (ax,) = create_panels([""], 2.8)
    draw_points(ax, model.leverage, model.sample_residual_rms, BLUE)
    influential = model.influential_samples.index[:MAX_TICK_LABELS]
    for name, x, y in zip(model.labels[model.sample_axis], model.leverage, model.sample_residual_rms, strict=True):
        if name in influential:
            ax.annotate(format_label(name, 20), (x, y), (0, 4), **_POINT_LABEL_STYLE)
    ax.axvline(model.leverage_threshold, color="black", linestyle="--", linewidth=1)
    ax.margins(0.1)
    ax.set(xlabel="Leverage", ylabel="Residual RMS")
    return arrange_panels(figure)


def plot_sample_diagnostics(model: RefitResult) -> Figure:
    """Plot each sample's highest library misfit, and its leverage if the samples outnumber the components."""
    dataset = get_subjects(model.dataset)
    order, colors, handles = _sort_samples_by_group(dataset)
    panels = {"Worst misfit": _pivot_misfit(model).max(axis=1).to_numpy()}
    if np.isfinite(model.leverage_threshold):
        panels["Leverage"] = model.leverage
    figure, axes = create_panels([""] * len(panels), 1.1 + 0.7 / len(panels), len(panels), sharex=True)
    for ax, (label, values) in zip(axes, panels.items(), strict=True):
        ax.vlines(np.arange(len(order)), 0, values[order], colors, linewidth=min(14, 350 / len(order)))
        ax.set(ylabel=label, ylim=(0, None))
        ax.locator_params(axis="y", nbins=3)
    if len(order) <= 2 * MAX_TICK_LABELS:
        labels = dataset.labels[dataset.sample_axis]
        set_categorical_x_axis(axes[-1], [labels[index] for index in order], FIGURE_WIDTH - 0.8)
    else:
        axes[-1].set_xticks([])  # numeric ticks would be misread as sample labels
    axes[-1].set_xlabel(format_label(dataset.modes[dataset.sample_axis]))
    if handles:
        add_figure_legend(figure, handles, dataset.group_name)
    return arrange_panels(figure)


def plot_convergence(model: RefitResult) -> Figure:
    """Plot the median and maximum iteration count of the cross-validation fits at each rank."""
    figure, (ax,) = create_panels([""], 1.8)
    iterations = model.search.fits.groupby("rank").iterations
    ax.plot(iterations.max(), "^", color=ORANGE, markersize=4, label="Maximum")
    ax.plot(iterations.median(), "o-", color=BLUE, markersize=3.5, linewidth=1.2, label="Median")
    ax.set(ylabel="Iterations", ylim=(0, None))
    set_integer_x_axis(ax)
    add_legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
    return arrange_panels(figure, right_margin=1.1)
