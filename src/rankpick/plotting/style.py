"""Colors, figure layout, legends and axis formatting that all figures share."""

import re
import warnings
from collections.abc import Sequence
from math import ceil
from string import ascii_lowercase
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike

# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7"
GREY = "#6B6B6B"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, "#000000")
MARKERS = "osD^v"  # coprime with len(PALETTE), so that 35 series are distinct
FIGURE_WIDTH = 8.0  # inches
SMALL_FONT_SIZE = 8  # points; for legends and categorical tick labels
MAX_TICK_LABELS = 30
_MAX_VECTOR_POINTS = 300
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.068, 0.13  # inches at SMALL_FONT_SIZE


def format_label(text: object, max_length: int = 40) -> str:
    """Escape `text` for matplotlib, legends included, and elide its middle if it exceeds `max_length`."""
    line = " ".join(str(text).split())
    if len(line) > max_length:
        line = f"{line[: max_length // 2]}…{line[1 - max_length // 2 :]}"
    return re.sub("^_", " _", line.replace("$", r"\$"))


def create_figure(
    row_count: int = 1, column_count: int = 1, height: float = 3.2, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a page-wide figure and a flat list of its axes. `options` go to `Figure.subplots`."""
    figure = Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def create_panels(
    titles: Sequence[str], row_height: float, row_count: int = 1, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a panel for each title, lettered if there are several. Call `arrange_panels` after drawing them."""
    figure, axes = create_figure(row_count, ceil(len(titles) / row_count), row_height * row_count, **options)
    figure.set_layout_engine(None)
    for unused in axes[len(titles) :]:
        unused.remove()
    for ax, letter, title in zip(axes, ascii_lowercase, titles, strict=False):
        # Ticks and automatic title positioning dominate the drawing time.
        ax.locator_params(nbins=4, min_n_ticks=3)
        ax.set_title(f"({letter}) {title}" if len(titles) > 1 else title, loc="left", y=1, fontsize=10)
    return figure, axes[: len(titles)]


def _measure_tick_labels(axis: Axis) -> float:
    """Return the width in inches of the longest major tick labels of `axis`."""
    texts = sorted(axis.get_major_formatter().format_ticks(axis.get_majorticklocs().tolist()), key=len)[-3:]
    font = axis.get_major_ticks(1)[0].label1.get_fontproperties()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs are reported when drawn
        return max((text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts), default=0) / 72


def arrange_panels(figure: Figure, right_margin: float = 0.15) -> Figure:
    """Position the panels and their axis labels, and increase the height for rotated labels and a figure legend.

    This replaces constrained layout, which lays out every artist twice. All lengths are in inches.
    """
    grid = figure.axes[0].get_gridspec()
    assert grid is not None
    lefts, bottoms, rotated_height, offsets = np.zeros(grid.ncols), np.zeros(grid.nrows), np.zeros(grid.nrows), []
    for index, ax in enumerate(figure.axes):
        row, column = divmod(index, grid.ncols)
        label = ax.xaxis.get_major_ticks(1)[0].label1
        x_offset = _measure_tick_labels(ax.xaxis) if label.get_rotation() else 0.0
        y_offset = _measure_tick_labels(ax.yaxis)
        rotated_height[row] = max(rotated_height[row], x_offset)
        x_offset = 0.15 + max(x_offset, _LINE_HEIGHT * (label.get_visible() and len(ax.get_xticks()) > 0))
        bottoms[row] = max(bottoms[row], x_offset + 0.18 * len(ax.get_xlabel().splitlines()))
        lefts[column] = max(lefts[column], y_offset + 0.24 + 0.2 * len(ax.get_ylabel().splitlines()))
        offsets.append((x_offset, y_offset + 0.16))
    top = 0.27 if figure.axes[0].get_title("left") else 0.1
    heights = figure.get_figheight() / grid.nrows + rotated_height
    legend_height = sum(legend.get_window_extent().height / figure.dpi + 0.05 for legend in figure.legends)
    figure.set_figheight(heights.sum() + legend_height)
    ratios = np.array(grid.get_width_ratios())
    widths = (FIGURE_WIDTH - lefts.sum() - right_margin) * ratios / ratios.sum()
    for index, (ax, (x_offset, y_offset)) in enumerate(zip(figure.axes, offsets, strict=True)):
        row, column = divmod(index, grid.ncols)
        left, bottom = lefts[: column + 1].sum() + widths[:column].sum(), heights[row + 1 :].sum() + bottoms[row]
        width, height = widths[column], heights[row] - bottoms[row] - top
        ax.set_position(np.array([left, bottom, width, height]) / np.tile(figure.get_size_inches(), 2))
        ax.xaxis.set_label_coords(0.5, -x_offset / height)
        ax.yaxis.set_label_coords(-y_offset / width, 0.5)
    return figure


def draw_curve(ax: Axes, candidates: ArrayLike, means: ArrayLike, errors: ArrayLike) -> None:
    """Draw mean scores with error bars against the candidates of a selection."""
    ax.errorbar(candidates, means, errors, color=BLUE, marker="o", markersize=3.5, linewidth=1.2, capsize=2)


def draw_points(ax: Axes, x: ArrayLike, y: ArrayLike, colors: list[str] | str, alpha: float = 0.7) -> None:
    """Draw a scatter plot, with smaller and paler points if they are many."""
    size, alpha = (14, alpha) if np.size(x) <= 120 else (5, 0.45 * alpha)
    ax.scatter(x, y, size, colors, alpha=alpha, linewidths=0, rasterized=np.size(x) > _MAX_VECTOR_POINTS)


def add_legend(parent: Axes | Figure, **options: Any) -> None:
    """Add a compact legend. `options` go to `parent.legend`."""
    parent.legend(fontsize=SMALL_FONT_SIZE, framealpha=0.85, edgecolor="none", handlelength=1.5, **options)


def add_figure_legend(figure: Figure, handles: Sequence[Any], title: str = "") -> None:
    """Add one legend above all panels, in as few rows as fit."""
    if title:
        handles = [Patch(visible=False, label=f"{format_label(title, 24)}:"), *handles]
    widths = [_CHARACTER_WIDTH * len(handle.get_label()) + 0.55 for handle in handles]
    column_count = len(handles) if sum(widths) <= FIGURE_WIDTH else max(1, int(FIGURE_WIDTH / max(widths)))
    add_legend(figure, handles=handles, ncols=column_count, loc="upper left", borderaxespad=0.2, columnspacing=1.2)


def assign_colors(levels: Sequence[Any]) -> dict[Any, str]:
    """Map each level to a palette color, cyclically."""
    return {level: PALETTE[index % len(PALETTE)] for index, level in enumerate(levels)}


def fits_horizontally(labels: Sequence[Any], width: float) -> bool:
    """Return whether unrotated tick labels fit in `width` inches."""
    return (max(len(str(label)) for label in labels) + 1) * _CHARACTER_WIDTH * len(labels) <= width


def set_categorical_y_axis(ax: Axes, labels: Sequence[Any], max_length: int = 20) -> None:
    """Label the y positions 0, 1, 2, … from the top down."""
    ax.set_yticks(range(len(labels)), [format_label(label, max_length) for label in labels], fontsize=SMALL_FONT_SIZE)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=3, min_n_ticks=2)
    ax.axvline(0, color=GREY, linewidth=0.5, zorder=0)


def set_categorical_x_axis(ax: Axes, labels: Sequence[Any], width: float) -> None:
    """Label the x positions 0, 1, 2, … of an axis `width` inches wide, rotating and thinning labels as needed."""
    texts = [format_label(label, 20) for label in labels]
    if fits_horizontally(texts, width):
        ax.set_xticks(range(len(texts)), texts, fontsize=SMALL_FONT_SIZE)
    else:
        scale = np.clip(width / (len(texts) * _LINE_HEIGHT), 0.75, 1)
        step = ceil(0.999 * len(texts) * _LINE_HEIGHT * scale / width)
        ax.set_xticks(range(0, len(texts), step), texts[::step], fontsize=scale * SMALL_FONT_SIZE, rotation=90)
    ax.set_xlim(-0.6, len(texts) - 0.4)


def set_numeric_x_axis(ax: Axes, positions: np.ndarray) -> None:
    """Use a log scale if `positions` form a dilution series, and tick at them if they are few."""
    ordered = np.sort(positions)
    if ordered[0] > 0 and ordered[-1] > 100 * ordered[0] and np.median(ordered) < ordered[-1] / 10:
        ax.set_xscale("log")
        ax.xaxis.set_minor_locator(NullLocator())
        ax.xaxis.set_major_locator(LogLocator(numticks=4))
        ax.xaxis.set_major_formatter("{x:g}")
    elif len(ordered) <= 5 and np.diff(ordered).min(initial=np.inf) > np.ptp(ordered) / 8:
        ax.set_xticks(ordered, [f"{position:g}" for position in ordered])


def set_integer_x_axis(ax: Axes, label: str = "Rank (number of components)") -> None:
    """Restrict the x ticks to integers."""
    ax.set_xlabel(label)
    ax.xaxis.set_major_locator(MaxNLocator(10, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
