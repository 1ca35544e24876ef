"""The covariate tests, against SciPy's and under null hypotheses."""

import numpy as np
import pytest
from context_helpers import add_covariates, make_dataset
from scipy import stats

from rankpick import load_context
from rankpick.context.comparisons import CovariateTester
from rankpick.context.permutation import MAX_PERMUTED_ROWS, run_rank_sum_test, run_score_test


def make_context(covariate):
    return load_context(add_covariates(make_dataset(values=np.ones((2, len(covariate), 3))), x=covariate))


def compare(scores, covariate):
    return CovariateTester(make_context(covariate)).compare_levels("x", scores)


def compute_exact_p(data, statistic, kind):
    return stats.permutation_test(
        data, statistic, permutation_type=kind, n_resamples=np.inf, alternative="greater", vectorized=True
    ).pvalue


@pytest.mark.parametrize(("count", "method"), [(7, "exact"), (17, "exact"), (50, "exact"), (200, "asymptotic")])
@pytest.mark.parametrize("shift", [0, 1, -3])
def test_mann_whitney_equals_scipy(count, method, shift):
    second = np.arange(count) % 3 == 0
    scores = np.random.default_rng(count).normal(size=count) + shift * second
    scores = scores.round() if method == "asymptotic" else scores
    expected = stats.mannwhitneyu(scores[second], scores[~second], method=method)
    result = compare(scores, np.where(second, "b", "a"))
    assert result.p == pytest.approx(expected.pvalue, rel=1e-9, abs=0)
    assert result.effect == pytest.approx(2 * expected.statistic / (second.sum() * (~second).sum()) - 1)


def test_mann_whitney_counts_ties_exactly():
    scores, second = np.array([0, 0, 0, 1, 0, 2, 2, 5, 1.0]), np.arange(9) > 4
    ranks = stats.rankdata(scores) - 5
    expected = compute_exact_p([ranks[second], ranks[~second]], lambda a, b, axis: abs(a.sum(axis)), "independent")
    assert run_rank_sum_test(scores, second) == pytest.approx(expected)


@pytest.mark.parametrize("count", [7, 9, 120])
def test_kruskal_wallis_equals_scipy(count):
    groups = np.arange(count) % 3
    scores = (np.random.default_rng(1).normal(size=count) + groups).round(1)
    parts = [scores[groups == group] for group in range(3)]
    expected, result = stats.kruskal(*parts), compare(scores, np.array(list("abc"))[groups])
    assert result.effect == pytest.approx(expected.statistic / (count - 1))
    if count > MAX_PERMUTED_ROWS:
        assert result.p == pytest.approx(expected.pvalue, rel=1e-9, abs=0)
    else:
        exact = compute_exact_p(parts, lambda *parts, axis: stats.kruskal(*parts, axis=axis).statistic, "independent")
        assert result.p == pytest.approx(exact, abs=1e-12 if count == 7 else 0.01)


@pytest.mark.parametrize("count", [6, 120])
def test_spearman_equals_scipy(count):
    rng = np.random.default_rng(2)
    numbers = rng.integers(5, size=count).astype(float)
    scores = rng.normal(size=count) - numbers / 2
    expected, result = stats.spearmanr(scores, numbers), compare(scores, numbers)
    assert result.effect == pytest.approx(expected.statistic)
    ranks, others = (stats.rankdata(values) - (count + 1) / 2 for values in (scores, numbers))
    p = expected.pvalue if count > 6 else compute_exact_p([ranks], lambda a, axis: abs(a @ others), "pairings")
    assert result.p == pytest.approx(p, rel=1e-9, abs=0)


def test_score_test_permutes_whole_rows():
    scores, design = np.random.default_rng(3).normal(size=(2, 6, 4))
    scores, design = scores - scores.mean(axis=0), design - design.mean(axis=0)

    def compute_statistic(order, axis):
        contributions = (scores * design[order]).sum(axis=-1)
        return contributions.sum(axis) ** 2 / (contributions**2).sum(axis)

    p = run_score_test(scores, design[..., None], np.zeros(6, int), 5 / 6, studentize=True)
    assert p == pytest.approx(compute_exact_p([np.arange(6)], compute_statistic, "pairings"))


@pytest.mark.parametrize("count", [20, 80])
def test_constant_scores_are_no_evidence(count):
    groups = np.arange(count) % 3
    for covariate in (groups == 1, np.array(list("abc"))[groups], groups):
        result = compare(np.zeros(count), covariate)
        assert (result.effect, result.p) == (pytest.approx(0), 1)


@pytest.mark.parametrize("count", [24, 90])
def test_weighted_test_holds_its_level_when_the_smaller_group_is_noisier(count):
    is_noisy = np.arange(count) < count / 3
    variances, tester = np.where(is_noisy, 25.0, 1.0), CovariateTester(make_context(is_noisy))
    trials = np.random.default_rng(0).normal(0, np.sqrt(variances), (300, count))
    assert np.mean([tester.compare_levels("x", scores).p < 0.05 for scores in trials]) > 0.08
    assert np.mean([tester.compare_levels("x", scores, variances).p < 0.05 for scores in trials]) <= 0.06
    assert all(tester.compare_levels("x", scores + 15 * is_noisy, variances).p < 0.05 for scores in trials[:20])
