"""Noise is not recommended, whatever its shape and however its rows repeat, and signal is."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import connected_components

from rankpick import InputError, load_regression, pls_cv
from rankpick.config.settings import PLSSettings
from rankpick.pls import PLS_RULES
from rankpick.pls.permutation_test import _decompose_responses, _permute_effects
from rankpick.utils.labels import encode_labels, find_connected_components


@pytest.mark.parametrize(("n", "p", "responses", "tables"), [(20, 100, 1, 100), (20, 30, 20, 40)])
def test_permutation_test_controls_false_positives(n, p, responses, tables):
    rng = np.random.default_rng(1)
    result = sum(pls_cv(rng.normal(size=(n, p)), rng.normal(size=(n, responses)), 4).recommended for _ in range(tables))
    assert result <= tables / 20


def test_permutation_test_detects_one_response_among_noise():
    rng = np.random.default_rng(2)
    X, Y = rng.normal(size=(40, 5)), rng.normal(size=(40, 10))
    Y[:, 0] = X[:, 0] + X[:, 1] + 0.3 * Y[:, 0]
    cv = pls_cv(X, Y)
    assert (cv.recommended, cv.chance.p) == (True, 0.005)


def test_permutation_test_detects_signal_within_groups():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(30, 4))
    assert pls_cv(
        X, X[:, 0] + 0.3 * rng.normal(size=30), n_folds="loo", groups=[0] * 7 + [1] * 10 + [2] * 13
    ).recommended


def test_permutation_test_skips_shuffles_for_clear_gain():
    rng = np.random.default_rng(4)
    X, noise = rng.normal(size=(600, 4)), rng.normal(size=600)
    cv = pls_cv(X, X[:, 0] + 0.3 * noise)
    assert (cv.recommended, cv.chance.shuffles) == (True, 0)
    assert not pls_cv(X, noise).chance.passed


def test_permutation_preserves_nested_variances():
    rng = np.random.default_rng(5)
    groups, samples, Y = np.arange(24) // 6, np.arange(24) // 2, rng.normal(size=(24, 2))
    shuffled = _permute_effects(_decompose_responses(Y, [groups, samples]), rng)
    assert abs(shuffled - Y).max() > 1
    for size in (1, 2, 6):
        assert_allclose(*(np.cov(table.reshape(-1, size, 2).sum(axis=1).T) for table in (shuffled, Y)))


@pytest.fixture
def scans(tmp_path):
    """Twenty samples with a random response, each scanned once on each of three days."""
    rng = np.random.default_rng(6)
    table = pd.DataFrame(np.tile(rng.normal(size=(20, 50)), (3, 1)) + 0.05 * rng.normal(size=(60, 50)))
    rows = np.arange(60)
    table = table.assign(y=np.tile(rng.normal(size=20), 3), sample=rows % 20, day=rows // 20, tray=rows // 2 % 10)
    table.assign(pair=rows // 2).to_csv(tmp_path / "scans.csv", index=False)

    def load(group=None):
        ignore = [name for name in ("day", "tray", "pair") if name != group]
        return load_regression(tmp_path / "scans.csv", response="y", id="sample", group=group, ignore=ignore)

    return load


@pytest.mark.parametrize("group", [None, "tray", "pair"])
def test_folds_keep_ids_together(scans, group):
    data = scans(group)
    cv = pls_cv(data.X, data.Y, ids=data.ids, groups=data.groups)
    for labels in (data.ids, data.groups):
        assert len(set(zip(labels, cv.folds, strict=True))) == len(set(labels))
    assert not cv.recommended
    assert any("share a sample id" in note for note in data.notes) == (group == "pair")


def test_load_regression_rejects_fully_connected_groups(scans):
    with pytest.raises(InputError, match="same ids occur in different groups"):
        scans("day")


@pytest.mark.parametrize("seed", range(5))
def test_find_connected_components_matches_scipy(seed):
    first, second = np.random.default_rng(seed).integers(30, size=(2, 40))
    expected = connected_components((first[:, None] == first) | (second[:, None] == second))[1]
    assert find_connected_components(first, second).tolist() == encode_labels(expected).tolist()


def test_settings_list_all_pls_rules():
    assert set(get_args(PLSSettings.model_fields["rule"].annotation)) == set(PLS_RULES)


@pytest.mark.parametrize(("file", "responses", "folds"), [("gasoline.csv", 1, 5), ("oliveoil.csv", 6, "loo")])
def test_permutation_test_detects_real_signal(shared_data, file, responses, folds):
    values = pd.read_csv(shared_data / "pls" / file, index_col="sample").to_numpy()
    assert pls_cv(values[:, responses:], values[:, :responses], n_folds=folds).recommended
