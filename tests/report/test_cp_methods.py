"""The Methods say what finished_run, and only that."""

import re
from dataclasses import replace

import numpy as np
import pytest
from cp_report_helpers import (
    fit_model,
    fit_noise_model,
    fit_planted_model,
    fit_trial,
    make_tensor,
    render_methods,
)
from simulators import make_planted

import rankpick
from rankpick.config.params import CPParams
from rankpick.report.cp_facts import describe_missing_values
from rankpick.utils.text import format_number


def test_methods_describe_data_search_and_model():
    model = fit_planted_model()
    text = render_methods(model)
    for expected in (
        "a tensor of 60 genes × 12 mice × 4 time points.",
        "canonical polyadic (CP)",
        "ranks 1–3 by splitting the mice into random halves (3 repeats).",
        "At rank 2 we tried 3 values of λ, from 0 to 3.",
        "This gave rank 2.",
        f"This gave λ = {format_number(model.lam)}.",
        f"explained {model.total_explained:.1%} of",
        "Components 1 and 2 replicated",
        "false discovery rate of 5%",
        "random seed",
    ):
        assert expected in text
    for absent in (
        "hand-picked",
        "missing",
        "replicates",
        "non-negative",
        "overlapp",
        "Mann",
        "fixed effects",
        "random intercept",
        "tied with",
    ):
        assert absent not in text


def test_methods_follow_settings():
    values = make_tensor()
    values[0, 0, 0], values[1, 1, 1] = np.nan, -999
    keys = {"cv": "groups", "se": "paired", "rank_rule": "min", "nonneg_modes": "day", "fdr": 0.1, "weight_penalty": 0}
    text = render_methods(fit_model(values, keys=keys, groups=np.repeat(list("PQR"), 4), preprocess={"center": True}))
    for expected in (
        "centred per gene",
        "We treated as missing 1 value",
        "with non-negative day loadings.",
        "leaving out one group at a time (3 folds)",
        "paired differences",
        "We chose the rank with the lowest mean",
        "false discovery rate of 10%",
    ):
        assert expected in text
    assert "cancelling" not in text


@pytest.mark.parametrize(
    ("center", "keys", "has_random_intercept"),
    [(True, {}, True), (True, {"subject_effect": False}, False), ("within_sample", {}, False)],
)
def test_methods_describe_the_mixed_model_that_ran(center, keys, has_random_intercept):
    values = make_tensor() + np.random.default_rng(0).normal(0, make_tensor().std(), (60, 12, 1))
    model = fit_model(values, keys={"ranks": [2], "lambdas": [0]} | keys, preprocess={"center": center})
    text = render_methods(model)
    assert "The centring means were fixed effects" in text
    assert ("Each mouse had a random intercept" in text) == has_random_intercept
    assert (f"in all the data it was {model.subject_correlation:.2f}." in text) == has_random_intercept


def test_methods_name_the_deciding_criterion():
    at_minimum, by_score = (
        render_methods(fit_model(keys={"ranks": [1, 2, 3, 4], "lambdas": [0]})),
        render_methods(fit_planted_model()),
    )
    assert "interior minimum" in at_minimum and "Gain and reproducibility were weighed" not in at_minimum
    assert "Gain and reproducibility were weighed" in by_score and "interior minimum" not in by_score


def test_methods_omit_selection_for_fixed_rank():
    text = render_methods(fit_model(keys={"ranks": [2], "lambdas": [0]}))
    assert "The rank was fixed at 2." in text
    assert not re.search("We chose|we chose|values of λ|penalised fit", text)


def test_methods_omit_selection_and_members_for_noise():
    text = render_methods(fit_noise_model())
    assert "so none was selected" in text
    assert not re.search("We chose|we chose|Members|replicated \\(", text)


@pytest.mark.parametrize("example", [None, "covid19", "il2", "kinetic"])
def test_methods_cite_known_references_and_no_keys(root, example):
    text = render_methods(*fit_trial(), example=example)
    known = set(re.findall(r"@\w+\{(\w+),", (root / "reports" / "references.bib").read_text()))
    assert {"dai2023", "benjamini1995"} <= set(re.findall(r"@(\w+)", text)) <= known
    assert ("TensorLy" in text) == bool(example)
    assert "Mann–Whitney" in text
    assert not [key for key in CPParams.model_fields if "_" in key and key in text]


def test_methods_give_status_of_non_results():
    model = rankpick.refit(fit_planted_model().search, rank=3, lam=0)
    assert model.robust.tolist() == [True, True, False]
    for status, expected in {
        "unstable": "Component 3 had neither kind of evidence.",
        "depth": "We did not interpret component 3, which follows sequencing depth.",
    }.items():
        assert expected in render_methods(replace(model, status=np.array(["result", "result", status])))


def test_describe_missing_values_names_or_counts_libraries():
    dataset = make_planted((5, 4, 3, 2), 1).dataset
    assert not describe_missing_values(dataset)
    dataset.values[:, 0] = dataset.values[:, 1, 2] = dataset.values[:, 3, 0, 1] = dataset.values[0, 2] = np.nan
    assert describe_missing_values(dataset).endswith(": sample1, sample2 / time3 and sample4 / time1 / mode42.")
    dataset = make_planted((5, 40, 3), 1).dataset
    dataset.values[:, :, 0] = np.nan
    assert describe_missing_values(dataset).endswith(
        "Of the 120 combinations of sample and time, 40 are wholly absent."
    )
