import numpy as np
import pytest

from rankpick.decomposition.blocks import DataBlock
from rankpick.diagnostics.time_profiles import find_time_profiles

IS_TREATED = np.arange(16) < 8


def has_time_profile(scores, rng, missing_share=0.0):
    """Test the best rank-1 model of a module with these subjects × times `scores`."""
    loadings = (np.arange(40) < 10) * 1.0
    values = loadings[:, None, None] * scores + 0.5 * rng.standard_normal((40, *scores.shape))
    values[:, rng.random(scores.shape) < missing_share] = np.nan
    left, _, right = np.linalg.svd(np.tensordot(loadings, np.nan_to_num(values), 1))
    block = DataBlock(values)
    block.precision = block.precision.restrict(~np.isnan(block.matrix[0]))
    design = np.outer(left[:, 0], right[0]).reshape(-1, 1)
    return find_time_profiles(block, loadings[:, None], design, 2, IS_TREATED[:, None] - 0.5).item()


@pytest.mark.parametrize("time_count", [2, 3, 4])
@pytest.mark.parametrize("missing_share", [0, 0.2])
def test_independent_library_scores_rarely_have_time_profile(time_count, missing_share):
    rng = np.random.default_rng(time_count)
    trials = [has_time_profile(rng.standard_normal((16, time_count)), rng, missing_share) for _ in range(100)]
    assert np.mean(trials) <= 0.1


@pytest.mark.parametrize(
    "scores",
    [
        np.outer(np.ones(16), [-1, 1]),  # a shared rise
        np.outer(np.where(IS_TREATED, 1, -1), [-1, 1]),  # a crossing that averages out
        np.outer(np.resize([2, -2], 16), [0, 1, 0]),  # a transient that no covariate explains
    ],
)
def test_real_courses_have_time_profile(scores):
    assert has_time_profile(scores, np.random.default_rng(0))


def test_flat_component_rarely_has_time_profile():
    rng = np.random.default_rng(0)
    assert np.mean([has_time_profile(np.outer(np.linspace(-2, 2, 16), np.ones(4)), rng) for _ in range(100)]) <= 0.1


def test_error_rate_holds_over_all_components():
    rng, loadings = np.random.default_rng(0), np.eye(6).repeat(5, axis=0)
    trials = []
    for _ in range(60):
        scores = rng.standard_normal((16 * 3, 6))
        values = (loadings @ scores.T + 0.5 * rng.standard_normal((30, 48))).reshape(30, 16, 3)
        trials.append(find_time_profiles(DataBlock(values), loadings, scores, 2, np.zeros((16, 0))).any())
    assert np.mean(trials) <= 0.15
