"""The figure of one component: its course, its scores against covariates, and its other loadings."""

import re
from collections.abc import Callable
from functools import partial
from math import ceil
from string import ascii_lowercase
from textwrap import wrap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rankpick.context import Context
from rankpick.context.covariates import get_course_mode, get_other_modes, is_categorical
from rankpick.diagnostics import RefitResult
from rankpick.interpretation.associations import get_tested_scores, significant_associations
from rankpick.interpretation.wording import SIGNIFICANCE_LEVEL, format_q_value
from rankpick.io import Dataset
from rankpick.plotting.style import (
    BLUE,
    FIGURE_WIDTH,
    GREY,
    MARKERS,
    MAX_TICK_LABELS,
    PALETTE,
    add_figure_legend,
    arrange_panels,
    assign_colors,
    create_panels,
    draw_points,
    fits_horizontally,
    format_label,
    set_categorical_x_axis,
    set_categorical_y_axis,
    set_numeric_x_axis,
)
from rankpick.utils.text import format_list

_MAX_COVARIATE_PANELS = 2
_MAX_HORIZONTAL_BARS = 14
_MIN_INTERVAL_COUNT = 3  # the t interval of two values is ±12.7 SE, and would set the axis limits
_MAX_POINTS = 3000
_SPECTRAL_MODE = re.compile(
    r"emission|excitation|wave|frequency|shift|channel|energy|retention|\b(nm|ppm|m/?z)\b", re.I
)


class _Panel(NamedTuple):
    """`draw` takes the axes and their width in inches."""

    title: str
    caption: str
    draw: Callable[[Axes, float], None]


def get_axis_positions(dataset: Dataset, mode: str) -> np.ndarray | None:
    """Return a mode's numeric coordinates, or None. Numbered samples and features are ids, except in a spectrum."""
    axis = dataset.modes.index(mode)
    if axis == dataset.sample_axis or (axis == 0 and not _SPECTRAL_MODE.search(mode)):
        return None
    return dataset.positions(mode)


def _make_jitter(count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.5, 0.5, count)


def _get_group_style(colors: dict[str, str], group: str, size: float = 4.5) -> dict[str, Any]:
    """Colors repeat after the end of the palette, so markers vary from there on."""
    index = list(colors).index(group)
    marker = MARKERS[index % len(MARKERS)] if index >= len(PALETTE) else "o"
    return {"color": colors[group], "marker": marker, "markersize": size, "linewidth": 1.8}


def _is_ordered(dataset: Dataset) -> bool:
    return dataset.time_axis is not None or dataset.positions(get_course_mode(dataset)) is not None


def _draw_course(
    dataset: Dataset,
    points: pd.DataFrame,
    course: pd.DataFrame,
    colors: dict[str, str],
    has_profile: bool,
    ax: Axes,
    width: float,
) -> None:
    """Draw one component's library scores (`points`, with `group`) and its rows of `time_courses`."""
    mode, groups, times = get_course_mode(dataset), course.group.unique(), np.unique(course.position)
    is_ordered, is_dense = _is_ordered(dataset), len(times) > MAX_TICK_LABELS
    # Groups are offset within a slot at each time, so that their intervals do not overlap.
    slot = min(0.7 * np.diff(times).min(initial=np.inf), np.ptp(times) / 12) if is_ordered else 0.7
    offsets = {group: slot * ((index + 0.5) / len(groups) - 0.5) for index, group in enumerate(groups)}
    points = points.assign(
        color=points.group.map(colors).fillna(GREY),
        x=points.position + points.group.map(offsets).fillna(0) + 0.7 * slot / len(groups) * _make_jitter(len(points)),
    )
    if is_ordered and len(dataset.samples) <= MAX_TICK_LABELS:
        by_entry = points.sort_values("position").groupby("entry")
        lines = [rows[["x", "observed"]].to_numpy() for _, rows in by_entry]
        ax.add_collection(LineCollection(lines, colors=by_entry.color.first().tolist(), linewidths=0.5, alpha=0.25))
    if len(points) <= _MAX_POINTS:
        draw_points(ax, points.x, points.observed, points.color.tolist(), alpha=0.35)
    for group, rows in course.groupby("group", sort=False):
        x, style = rows.position + offsets[group], _get_group_style(colors, group, 0 if is_dense else 4.5)
        ax.plot(x, rows.observed, linestyle="-" if is_ordered and (has_profile or is_dense) else "", zorder=4, **style)
        low, high = (rows[key].where(rows.n >= _MIN_INTERVAL_COUNT) for key in ("low", "high"))
        ax.vlines(x, low, high, style["color"], linewidth=0.5 if is_dense else 1.3, zorder=3)
        if has_profile:
            shade = [0.6 * channel for channel in to_rgb(style["color"])]
            ax.plot(x, rows.fitted, "--" if is_ordered else "_", color=shade, lw=1, ms=10, zorder=5)
    if (positions := dataset.positions(mode)) is None:
        set_categorical_x_axis(ax, dataset.labels[dataset.modes.index(mode)], width)
    else:
        set_numeric_x_axis(ax, positions)
    ax.axhline(0, color=GREY, linewidth=0.5, zorder=0)
    ax.set(xlabel=format_label(mode.replace("_", " ")), ylabel="Score")


def _make_course_panel(
    block: str, dataset: Dataset, points: pd.DataFrame, course: pd.DataFrame, colors: dict[str, str], has_profile: bool
) -> _Panel:
    mode = get_course_mode(dataset).replace("_", " ")
    title = block or ("Time course" if has_profile and dataset.time_axis is not None else f"By {mode}")
    if condition := course.condition.iloc[0]:
        title += f" at {condition}"
    grouping = f" by {course.by.iloc[0]}" if course.group.nunique() > 1 else ""
    caption = f"Observed mean scores{grouping}, with 95% confidence intervals"
    caption += "." if course.n.min() >= _MIN_INTERVAL_COUNT else f" where n ≥ {_MIN_INTERVAL_COUNT}."
    if len(points) <= _MAX_POINTS:
        caption += " Pale points are the individual scores."
    if has_profile:
        caption += f" The darker {'dashed lines' if _is_ordered(dataset) else 'dashes'} show the model's means."
    return _Panel(title, caption, partial(_draw_course, dataset, points, course, colors, has_profile))


def _draw_covariate(table: pd.DataFrame, name: str, colors: dict[str, str], ax: Axes, width: float) -> None:
    """Draw the result of `get_tested_scores`, with a bar at each category's mean."""
    covariate, y, name = table.covariate, table.score, format_label(name, 28)
    label = "\n".join(map(format_label, wrap(table.attrs["label"], 26)))
    if not is_categorical(covariate):
        draw_points(ax, covariate, y, GREY)
    else:
        levels, codes = list(covariate.cat.categories), covariate.cat.codes.to_numpy()
        point_colors = [colors.get(str(level), GREY) for level in covariate]
        x, means = codes + 0.4 * _make_jitter(len(y)), y.groupby(codes).mean()
        bars = means, means.index - 0.32, means.index + 0.32
        if not fits_horizontally(levels, width) and len(levels) <= _MAX_HORIZONTAL_BARS:
            draw_points(ax, y, x, point_colors)
            ax.vlines(*bars, color="black", linewidth=1.5)
            set_categorical_y_axis(ax, levels)
            ax.set_xlabel(label)
            return
        draw_points(ax, x, y, point_colors)
        ax.hlines(*bars, color="black", linewidth=1.5)
        set_categorical_x_axis(ax, levels, width)
    ax.axhline(0, color=GREY, linewidth=0.5, zorder=0)
    ax.set(xlabel=name, ylabel=label)


def _draw_loadings(loadings: pd.Series, positions: np.ndarray | None, mode: str, ax: Axes, width: float) -> None:
    """Draw one mode's loadings: a curve on a numeric axis, bars for few labels, or a sorted curve for many."""
    if positions is None and len(loadings) <= _MAX_HORIZONTAL_BARS:
        ax.barh(range(len(loadings)), loadings, color=BLUE)
        set_categorical_y_axis(ax, list(loadings.index))
        ax.set_xlabel("Loading")
        return
    ax.set(xlabel=format_label(mode, 28), ylabel="Loading")
    if positions is not None:
        order = positions.argsort()
        marker = "o" if len(order) <= MAX_TICK_LABELS else ""
        ax.plot(positions[order], loadings.iloc[order], color=BLUE, marker=marker, markersize=3)
        set_numeric_x_axis(ax, positions)
    elif len(loadings) <= MAX_TICK_LABELS:
        ax.vlines(range(len(loadings)), 0, loadings, BLUE, linewidth=min(14, 45 * width / len(loadings)))
        set_categorical_x_axis(ax, list(loadings.index), width)
    else:
        ax.plot(np.sort(loadings)[::-1], color=BLUE)
        ax.set_xlabel(f"{format_label(mode, 20)}, sorted")
    ax.axhline(0, color=GREY, linewidth=0.5, zorder=0)


def _make_covariate_panels(
    context: Context, tests: pd.DataFrame, scores: pd.DataFrame, grouping: str, colors: dict[str, str]
) -> list[_Panel]:
    """Make a panel for each of the strongest significant covariates, or else for `grouping`."""
    panels = []
    if (shown := significant_associations(tests)).empty:
        shown = tests[tests.variable == grouping]
    for name in shown.variable.unique()[:_MAX_COVARIATE_PANELS]:
        test = shown[shown.variable == name].sort_values("term").iloc[-1]  # "level" in preference to "interaction"
        table = get_tested_scores(scores, context, test)
        caption = f"{table.attrs['label']}{test.block and f' in {test.block}'}, against {name}"
        caption += "; bars are means." if is_categorical(table.covariate) else "."
        # A covariate that is reported as confounded is significant only without the adjustment.
        is_adjusted = bool(test.adjusted_for) and not (test.reported and test.q_adjusted >= SIGNIFICANCE_LEVEL)
        if test.term == "interaction" or is_adjusted:
            caption += f" The test is of {test.covariate}"
            caption += f", adjusted for {format_list(test.adjusted_for.split('; '), 3)}." if is_adjusted else "."
        title = f"q = {format_q_value(test.q_adjusted if is_adjusted else test.q)}"
        panels.append(_Panel(title, caption, partial(_draw_covariate, table, name, colors if name == grouping else {})))
    return panels


def plot_component(
    model: RefitResult,
    component: int,
    context: Context,
    associations: pd.DataFrame,
    scores: pd.DataFrame,
    courses: pd.DataFrame,
) -> Figure:
    """Plot one component's course by group, and its scores against the covariates that it is associated with.

    Each further mode gets a panel of loadings, as do features that number at most 30 or form a spectrum. With
    blocks, each block that has the component gets a course, and the other panels show the strongest block.

    Parameters
    ----------
    model : RefitResult
    component : int
        The component's number, from 1.
    context : Context
    associations, scores, courses : pandas.DataFrame
        The results of `associate`, `library_scores` and `time_courses`.

    Returns
    -------
    matplotlib.figure.Figure
        Its `get_label()` is a plain-text caption of the panels.
    """
    index, main_block = component - 1, model.main_blocks[component - 1]
    scores, courses, tests = (table[table.component == component] for table in (scores, courses, associations))
    groups, panels = context.get_groups(next(iter(courses.by), None) or None), []
    colors = assign_colors([str(group) for group in groups.cat.categories])
    scores = scores.assign(group=scores["sample"].map(groups.astype(str)))
    for name in sorted(model.blocks, key=lambda name: name != main_block):
        view = model.blocks[name]
        if (name == main_block or view.robust[index]) and get_course_mode(view.dataset):
            points, course = (table[table.block == name] for table in (scores[scores.on_course], courses))
            panels.append(_make_course_panel(name, view.dataset, points, course, colors, view.has_time_profile[index]))
    has_legend = len(colors) > 1 and bool(panels)
    view, view_context = model.blocks[main_block], context.blocks[main_block]
    covariate_panels = _make_covariate_panels(context, tests, scores, groups.name, colors)
    panels += covariate_panels
    dataset = view.dataset
    modes = [] if covariate_panels else [dataset.modes[dataset.sample_axis]]
    modes += [mode for mode in get_other_modes(dataset) if mode != get_course_mode(dataset)]
    if len(dataset.labels[0]) <= MAX_TICK_LABELS or get_axis_positions(dataset, dataset.modes[0]) is not None:
        modes.append(dataset.modes[0])
    for mode in modes:
        loadings = view.loadings[mode][component].rename(view_context.names if mode == dataset.modes[0] else {})
        draw = partial(_draw_loadings, loadings, get_axis_positions(dataset, mode), mode)
        panels.append(_Panel(f"By {mode}", f"The {mode} loadings.", draw))

    row_count = 1 if len(panels) <= 3 else 2
    ratios = np.ones(ceil(len(panels) / row_count))
    ratios[0] = 1.5 if row_count == 1 and not model.has_blocks else 1
    widths = np.minimum((FIGURE_WIDTH - 0.7 * len(ratios)) * ratios / ratios.sum(), 4.3)
    widths = np.resize(widths, len(panels))
    titles = [format_label(panel.title, int(11 * width) - 4) for panel, width in zip(panels, widths, strict=True)]
    figure, axes = create_panels(titles, 2.6 if row_count == 1 else 2.4, row_count, width_ratios=ratios)
    for ax, panel, width in zip(axes, panels, widths, strict=True):
        panel.draw(ax, width)
    if has_legend:
        handles = [Line2D([], [], label=format_label(name, 24), **_get_group_style(colors, name)) for name in colors]
        add_figure_legend(figure, handles[:MAX_TICK_LABELS], groups.name)
    letters = pd.Series(list(ascii_lowercase[: len(panels)])).groupby(np.array([p.caption for p in panels]), sort=False)
    caption = " ".join(f"({', '.join(group)}) {text}" for text, group in letters)
    figure.set_label(caption if len(panels) > 1 else panels[0].caption)
    return arrange_panels(figure, right_margin=0.15 if len(panels) > 1 else 3)
