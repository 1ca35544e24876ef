import numpy as np
import pytest
import tlviz
from diagnostics_helpers import fit_model, get_messages, make_tensor
from simulators import make_planted

import rankpick
from rankpick.diagnostics.outliers import compute_core_consistency, compute_leverage, compute_leverage_threshold


@pytest.mark.parametrize("count", [1, 20])
def test_gross_values_are_reported_and_treated_as_missing(count):
    values, indices = make_tensor(), np.random.default_rng(0).choice(60 * 12 * 4, count, replace=False)
    with_code, with_nan = values.copy(), values.copy()
    with_code.flat[indices], with_nan.flat[indices] = -999, np.nan
    model, expected = fit_model(with_code), fit_model(with_nan)
    np.testing.assert_array_equal(model.factors[0], expected.factors[0])
    np.testing.assert_array_equal(model.members, expected.members)
    assert model.gross_cells.value.tolist() == [-999] * count
    assert "(-999)" in get_messages(model)["gross_values"]
    assert fit_model(with_code, keep_gross_values=True).gross_cells.empty


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_odd_libraries_include_swapped_libraries_for_any_sample_axis(axes):
    values = make_tensor(shape=(300, 10, 5)) + np.random.default_rng(0).standard_normal((300, 10, 1))
    modes = [("feature", "sample", "time")[axis] for axis in axes]

    def collect_messages():
        dataset = rankpick.load(values.transpose(axes), modes=modes, sample_mode="sample")
        return get_messages(fit_model(dataset, ranks=[2]))

    assert "odd_libraries" not in collect_messages()
    values[:, [2, 5], 1] = values[:, [5, 2], 1]
    names = [" / ".join((None, sample, "time2")[axis] for axis in axes[1:]) for sample in ("sample3", "sample6")]
    assert collect_messages()["odd_libraries"].startswith(f"{names[0]} and {names[1]} may be mislabelled")


def test_odd_libraries_include_noise_library_and_components_are_unaffected():
    simulation = make_planted((300, 16, 6), 2, seed=1)
    values = simulation.dataset.values
    values[:, 4, 2] = 2 * np.random.default_rng(0).standard_normal(300)
    model = fit_model(values, ranks=[1, 2, 3, 4], bootstraps=4)
    assert model.odd_libraries.index.tolist() == [("sample5", "time3")]
    assert model.robust.sum() == 2
    results = [factor[:, model.robust] for factor in model.factors]
    assert rankpick.factor_match_score((None, simulation.factors), (None, results)) > 0.97


def test_diagnostics_are_defined_for_rank_above_sample_count():
    model = fit_model(make_tensor(shape=(30, 4, 10)), ranks=[7], lambdas=[0], bootstraps=1)
    np.testing.assert_allclose(model.leverage, 1)
    assert model.influential_samples.empty
    assert np.isnan(model.core_consistency)
    assert model.findings


def test_core_consistency_and_leverage_equal_tlviz():
    values = make_tensor(rank=3)
    model = fit_model(values, final_rank=3, final_lambda=0)
    weighted_factors = [model.factors[0] * model.weights, *model.factors[1:]]
    expected = tlviz.model_evaluation.core_consistency((None, weighted_factors), values)
    assert model.core_consistency == pytest.approx(expected, abs=0.5)
    np.testing.assert_allclose(model.leverage, tlviz.outliers.compute_leverage(model.factors[1]))


def test_core_consistency_is_nan_for_collinear_factor():
    simulation = make_planted((60, 12, 4), 3)
    *factors, times = simulation.factors
    collinear = [*factors, times[:, :1] + 0.01 * times]
    assert np.isnan(compute_core_consistency(simulation.dataset.values, np.ones(3), collinear))


def test_leverage_threshold_is_exceeded_in_five_percent_of_normal_samples():
    leverages = [compute_leverage(loadings) for loadings in np.random.default_rng(0).standard_normal((2000, 20, 3))]
    exceeded = np.max(leverages, axis=1) > compute_leverage_threshold(leverages[0])
    assert exceeded.mean() == pytest.approx(0.05, abs=0.015)
