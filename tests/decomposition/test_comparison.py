"""Comparison of models by label."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rankpick import InputError, compare_models, factor_match_score, read_model
from rankpick.decomposition import FittedModel
from rankpick.decomposition.comparison import describe_comparison, find_shared_components
from rankpick.decomposition.model_io import write_model

GENES = np.array([f"g{number}" for number in range(30)])
LOADINGS = np.kron(np.eye(3), np.ones((10, 1)))  # three modules of ten genes


def make_model(loadings, genes=GENES, prefix="S", day_order=(0, 1, 2)):
    rank, day_order = loadings.shape[1], list(day_order)
    factors = [loadings, np.ones((4, rank)), np.tile([[1.0], [2], [-3]], rank)[day_order]]
    return FittedModel(
        modes=("gene", "subject", "day"),
        labels=(tuple(genes.tolist()), tuple(f"{prefix}{number}" for number in range(4)), tuple(map(str, day_order))),
        sample_axis=1,
        factors=[factor / np.linalg.norm(factor, axis=0) for factor in factors],
        status=np.full(rank, "result"),
        evidence=np.full(rank, "replication"),
        sample_residual_rms=np.ones(4),
        members=loadings != 0,
        lam=0.0,
        noise_sd=1.0,
        pipeline=None,
        **dict.fromkeys(["weights", "explained", "reproducibility", "has_time_profile"], np.ones(rank)),
        **dict.fromkeys(["sample_scores", "sample_score_variances"], factors[1]),
        **dict.fromkeys(["frequency", "median", "low", "high"], loadings),
    )


@pytest.mark.parametrize("seed", range(3))
def test_compare_models_aligns_features_and_times_by_label(seed):
    rows = np.random.default_rng(seed).permutation(30)[:24]
    table = compare_models(make_model(LOADINGS), make_model(-LOADINGS[rows, ::-1], GENES[rows], "T", (2, 0, 1)))
    assert table[["first", "second", "shared_feature_count"]].to_numpy().tolist() == [
        [1, 3, 24],
        [2, 2, 24],
        [3, 1, 24],
    ]
    assert_allclose(table[["match", "member_overlap"]], 1)


def test_compare_models_reports_split_component():
    whole, parts = make_model(np.c_[LOADINGS[:, :2].sum(axis=1), LOADINGS[:, 2]]), make_model(LOADINGS)
    table = compare_models(whole, parts)
    assert table[["first", "second", "relation"]].to_numpy().tolist() == [
        [1, 1, "split"],
        [1, 2, "split"],
        [2, 3, "same"],
    ]
    assert_allclose(table[["match", "member_overlap"]], [[0.5**0.5, 0.5], [0.5**0.5, 0.5], [1, 1]])
    assert compare_models(parts, whole).relation.tolist() == ["merged", "merged", "same"]
    assert "Component 1 of the first model is split into 1 and 2 of the second." in describe_comparison(whole, parts)


def test_compare_models_marks_unrelated_components():
    first, second = make_model(LOADINGS[:, :2]), make_model(LOADINGS[:, 1:])
    assert compare_models(first, second).relation.tolist() == ["different", "same"]
    assert "Only in the second model: component 2." in describe_comparison(first, second)
    assert find_shared_components({"a": first, "b": second}).to_numpy().tolist() == [["1", ""], ["2", "1"], ["", "2"]]


def test_compare_models_rejects_disjoint_features():
    with pytest.raises(InputError, match="share 0 features"):
        compare_models(make_model(LOADINGS), make_model(LOADINGS, np.char.add("other", GENES)))


def test_factor_match_score_aligns_stored_models_by_label(tmp_path):
    rows = np.random.default_rng(0).permutation(30)
    models = make_model(LOADINGS), make_model(LOADINGS[rows], GENES[rows], "T", (2, 0, 1))
    for name, model in zip("ab", models, strict=True):
        write_model(model, tmp_path / name)
    stored = [read_model(tmp_path / name) for name in "ab"]
    assert factor_match_score(*stored, skip_mode=1) == factor_match_score(*models, skip_mode=1) == pytest.approx(1)
    with pytest.raises(InputError, match="skip_mode=1"):
        factor_match_score(*stored)
