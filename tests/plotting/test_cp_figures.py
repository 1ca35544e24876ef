"""The figures show the model's numbers, on data of any kind."""

import io
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import scipy.stats
from cp_report_helpers import (
    fit_model,
    fit_noise_model,
    fit_planted_model,
    fit_trial,
    make_tensor,
    render_text,
)
from simulators import make_planted

import rankpick
from rankpick import plotting, report

ONE_FIT = {"ranks": [2], "lambdas": [0], "bootstraps": 2}


def plot_card(model, context=None, by=None, component=1):
    study = model, context or rankpick.load_context(model.dataset)
    results = rankpick.associate(*study), rankpick.library_scores(*study), rankpick.time_courses(*study, by=by)
    return rankpick.plot_component(model, component, study[1], *results)


def test_plot_component_course_matches_up_members():
    model, context = fit_trial()
    tests = rankpick.associate(model, context)
    component = tests.component[tests.q[tests.covariate == "arm"].idxmin()]
    course, samples, *_ = plot_card(model, context, "arm", component).axes
    control, treated = (line for line in course.lines if line.get_marker() == "o")
    assert ((control.get_xdata() + treated.get_xdata()) / 2).tolist() == pytest.approx([0, 1, 3, 7])
    up = model.members[:, component - 1] & (model.factors[0][:, component - 1] > 0)
    arms = context.covariates.by_sample.arm.to_numpy()
    raw = [model.values[up][:, arms == arm].mean(axis=(0, 1)) for arm in ("control", "treated")]
    assert np.corrcoef([*control.get_ydata(), *treated.get_ydata()], np.concatenate(raw))[0, 1] > 0.8
    assert len(course.collections[1].get_offsets()) == 24 * 4
    assert [label.get_text() for label in samples.get_xticklabels()] == ["control", "treated"]


@pytest.mark.parametrize(
    ("shape", "modes", "titles"),
    [
        ((8, 12, 4, 5), ["cell", "ligand", "time", "dose"], ["Time course at", "By ligand", "By dose", "By cell"]),
        ((60, 200, 4), ["gene", "serum", "antigen"], ["By antigen", "By serum"]),
        ((60, 200, 4), ["gene", "infant", "day"], ["Time course", "By infant"]),
        ((40, 200, 20), ["gene", "infant", "week"], ["Time course", "By infant"]),
        ((60, 6, 40), ["emission", "sample", "excitation"], ["By excitation", "By sample", "By emission"]),
    ],
)
def test_plot_component_has_panel_per_mode(shape, modes, titles):
    labels = [
        [f"{'x' if mode == 'antigen' else ''}{n + 1}" for n in range(size)]
        for mode, size in zip(modes, shape, strict=True)
    ]
    figure = plot_card(fit_model(make_planted(shape, 2, density=0.5).dataset.values, labels, modes, ONE_FIT))
    assert [ax.get_title("left")[4 : 4 + len(title)] for ax, title in zip(figure.axes, titles, strict=True)] == titles
    figure.savefig(io.BytesIO(), format="svg")


@pytest.mark.parametrize(("groups", "second"), [(None, "(b) The mouse loadings."), (list("PQ") * 6, "against group")])
def test_plot_component_caption_names_every_panel(groups, second):
    model = fit_model(make_planted((20, 12, 4), 2, density=0.5).dataset.values, keys=ONE_FIT, groups=groups)
    caption = render_text("cp/component_figure", component=1, figure=plot_card(model))
    assert caption.startswith("Component 1. (a) ")
    assert second in caption
    assert caption.endswith("(c) The gene loadings.")
    assert ("bars are means" in caption) == bool(groups)


@pytest.mark.parametrize("fit", [fit_planted_model, fit_noise_model])
def test_selection_overview_legend_does_not_overlap_axes(fit):
    figure = plotting.plot_selection_overview(fit())
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert not any(ax.get_legend() or ax.get_tightbbox().overlaps(legend.get_window_extent()) for ax in figure.axes)
    assert legend.get_window_extent().x1 < figure.bbox.x1


@pytest.mark.parametrize("top", np.geomspace(0.002, 0.2, 12))
def test_error_rules_tick_labels_are_exact(top):
    model = fit_planted_model()
    cells = model.search.cells
    errors = 1 + top * (3 - cells["rank"]) / 2
    grid = replace(model.search, cells=cells.assign(mean_cv_sse=errors, se_cv_sse=top / 20))
    (ax,) = plotting.plot_error_rules(replace(model, search=grid)).axes
    printed = [float(label.get_text().replace("−", "-").rstrip("%")) for label in ax.get_yticklabels()]
    np.testing.assert_allclose(printed, 100 * ax.get_yticks(), atol=1e-9)


def test_plot_components_uses_numeric_axis_and_scale():
    model = fit_model(labels=[range(60), range(12), [3, 7, 14, 42]], keys=ONE_FIT)
    days = rankpick.plot_components(model).axes[2]
    x, y = days.lines[0].get_data()
    low, high = (float(label.get_text().replace("−", "-")) for label in days.get_yticklabels())
    assert x.tolist() == [3, 7, 14, 42]
    np.testing.assert_allclose(np.interp(y, days.get_yticks(), [low, high]), model.factors[2][:, 0], atol=0.01)


def test_grid_heatmap_is_complete_in_sequential_search():
    model = fit_model(keys={"search": "sequential", "lambdas": "auto"})
    for metric in ("sse", "fms"):
        assert not np.ma.is_masked(plotting.plot_grid_heatmap(model, metric).axes[0].collections[0].get_array())


def test_diagnostics_are_empty_unless_outliers_exist():
    model = fit_planted_model()
    assert plotting.plot_library_misfit(model) is plotting.plot_outlying_samples(model) is None
    assert report.make_outlier_library_table(model).empty
    assert report.make_gross_value_table(model).empty

    names = [[f"g{n}" for n in range(60)], [f"m{n}" for n in range(12)], list("abcd")]
    values = make_tensor()
    values[:, 5, 1] = np.random.default_rng(0).normal(0, 2 * values.std(), 60)
    values[2, 0, 0] = -999
    model = fit_model(values, names, keys=ONE_FIT)
    assert report.make_gross_value_table(model).to_numpy().tolist() == [["g2", "m0", "a", "-999"]]
    assert "m5 / b" in report.make_outlier_library_table(model).Library.tolist()
    misfit = plotting.plot_library_misfit(model).axes[0].images[0].get_array()
    assert misfit[1, 5] == model.library_misfit["m5", "b"]

    values = make_tensor()
    values[:, 3] *= 20
    figure = plotting.plot_outlying_samples(fit_model(values, names, keys=ONE_FIT))
    assert [text.get_text().strip() for text in figure.axes[0].texts] == ["m3"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fit", [fit_noise_model, lambda: rankpick.refit(fit_model(keys=ONE_FIT).search, lam=1e6)])
def test_figures_draw_model_without_results(fit):
    model = fit()
    assert not model.recommended
    for plot in (
        plotting.plot_selection_overview,
        plotting.plot_error_rules,
        plotting.plot_reproducibility_by_rank,
        plotting.plot_penalty_effects,
        plotting.plot_components,
        plotting.plot_component_reproducibility,
        plotting.plot_sample_diagnostics,
    ):
        plot(model).draw_without_rendering()


@pytest.mark.parametrize("shape", [(60, 12, 4), (8, 20, 16, 3)])
def test_arrange_panels_keeps_long_labels_inside_and_apart(shape):
    modes = ["gene", "mouse", "tissue", "dose"][: len(shape)]
    labels = [
        [f"{mode.upper()} WITH A LONG NAME {n}" for n in range(size)] for mode, size in zip(modes, shape, strict=True)
    ]
    values = 1e4 * make_planted(shape, 2, density=0.5).dataset.values
    model = fit_model(values, labels, modes, ONE_FIT, groups=["wild type mice", "knock-out mice"] * (shape[1] // 2))
    plots = [plotting.plot_components, plotting.plot_selection_overview, plotting.plot_sample_diagnostics]
    for plot in (plot_card, *plots, plotting.plot_penalty_effects, plotting.plot_convergence):
        figure = plot(model)
        figure.draw_without_rendering()
        boxes = [artist.get_tightbbox() for artist in (*figure.axes, *figure.legends)]
        assert all(figure.bbox.padded(1).contains(*corner) for box in boxes for corner in box.corners()), plot
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2)), plot


def test_plot_component_draws_no_course_without_time_profile():
    model = replace(fit_planted_model(), has_time_profile=np.zeros(2, bool))
    figure = plot_card(model)
    (means,) = (line for line in figure.axes[0].lines if len(line.get_xdata()) == 4)
    assert means.get_linestyle() == "None"
    assert figure.axes[0].get_title("left") == "(a) By day"
    assert "model" not in figure.get_label()


def fit_responder_model(center):
    """Return a rank-1 model of equal baselines, in which only treated mice respond, and the data and arms."""
    rng, arms = np.random.default_rng(1), np.array(["control", "treated"] * 8)
    genes = np.r_[np.ones(20), np.zeros(40)]
    values = 5 + np.einsum("g,s,t->gst", genes, arms == "treated", [0, 3, 1]) + rng.normal(0, 0.3, (60, 16, 3))
    keys = ONE_FIT | {"ranks": [1]}
    return fit_model(values, keys=keys, groups=arms, preprocess={"center": center}), values, arms


@pytest.mark.parametrize("center", [True, "within_sample", "across_samples"])
def test_plot_component_draws_observed_group_means(center):
    model, values, arms = fit_responder_model(center)
    course, contrast = plot_card(model).axes
    drawn = np.array([line.get_ydata() for line in course.lines if line.get_marker() == "o"])
    scores = np.einsum("g,gst->st", model.factors[0][:, 0], values)
    scores -= scores[arms == "control", 0].mean() - drawn[0, 0]  # zero is the fitted intercept, which is a convention
    expected = np.array([scores[arms == arm].mean(axis=0) for arm in ("control", "treated")])
    np.testing.assert_allclose(drawn, expected, atol=1e-6)
    low, high = course.collections[-1].get_segments()[1][:, 1]
    assert (low, high) == pytest.approx(scipy.stats.ttest_1samp(scores[arms == "treated", 1], 0).confidence_interval())
    control, treated = (segment[0, 1] for segment in contrast.collections[1].get_segments())
    assert np.sign(treated - control) == np.sign(expected[1, 1] - expected[0, 1])
