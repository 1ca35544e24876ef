"""The splitters, and the preparation of each split's data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from search_helpers import make_replicated_dataset, make_tensor, run_search

import rankpick
from rankpick import InputError
from rankpick.model_selection.fitting import PreparedSplit
from rankpick.model_selection.splitters import make_splitter, make_stability_splitter
from rankpick.model_selection.training import Candidate


def make_dataset(count, **design):
    return rankpick.load(make_tensor(shape=(10, count, 3)), **design)


@pytest.mark.parametrize(
    ("dataset", "scheme"),
    [(make_replicated_dataset(), "replicates"), (make_dataset(6), "split-half"), (make_dataset(5), "cells")],
)
def test_make_splitter_resolves_auto(dataset, scheme):
    assert make_splitter(dataset, "auto", 0).name == scheme


def test_half_splitter_is_disjoint_stratified_and_random():
    groups = np.repeat(list("PQR"), [5, 4, 3])
    splitter, seen = make_splitter(make_dataset(12, groups=groups), "split-half", 0), set()
    for repeat in range(10):
        first, second = (split.train for split in splitter.split(repeat))
        assert sorted([*first, *second]) == list(range(12))
        assert len(first) == 6
        assert all(abs((groups[first] == group).sum() - (groups[second] == group).sum()) <= 1 for group in "PQR")
        seen.add(tuple(first))
    assert len(seen) > 5


def test_half_splitter_keeps_replicates_together():
    splitter = make_splitter(make_replicated_dataset(), "split-half", 0)
    first, second = (set(splitter.samples[split.train]) for split in splitter.split(3))
    assert not first & second


def test_replicate_splitter_shuffles_within_samples_and_scores_shared_ones():
    dataset = make_dataset(11, samples=list("aaabbbcccdd"), replicates=list("12312312312"))
    splitter, firsts = make_splitter(dataset, "replicates", 0), set()
    assert splitter.split(0)[2].train.tolist() == [2, 5, 8]
    for repeat in range(6):
        splits = splitter.split(repeat)
        assert [splitter.samples[split.train].tolist() for split in splits] == [[0, 1, 2, 3]] * 2 + [[0, 1, 2]]
        assert [len(test) for test in splits[2].tests.values()] == [3, 3]
        firsts.add(tuple(splits[0].train))
    assert len(firsts) > 3


def test_replicate_splitter_numbers_library_ids_within_sample():
    dataset = make_dataset(6, samples=list("aabbcc"), replicates=[f"lib{n}" for n in range(6)])
    assert [split.train.tolist() for split in make_splitter(dataset, "auto", 0).split(0)] == [
        [0, 2, 4],
        [1, 3, 5],
    ]


@pytest.mark.parametrize(
    ("cv", "fits", "sse", "fms"),
    [("replicates", 4, 4, 2), ("split-half", 4, 2, 2), ("groups", 3, 3, 3), ("cells", 10, 10, 20)],
)
def test_splitter_gives_expected_score_counts(cv, fits, sse, fms):
    grid = run_search(make_replicated_dataset(), cv=cv, ranks=[2], lambdas=[0])
    cell, errors = grid.cells.iloc[0], grid.scores.query("metric == 'sse'").value
    assert (cell.n_successful_folds, cell.n_sse_scores, cell.n_fms_scores) == (fits, sse, fms)
    assert cell.se_cv_sse == pytest.approx(np.std(errors, ddof=1) / np.sqrt(sse))


@pytest.mark.parametrize("center", [False, True, "group", "across_samples", "within_sample"])
@pytest.mark.parametrize("cv", ["replicates", "split-half", "groups", "cells"])
def test_fit_is_independent_of_test_data(cv, center):
    plan = run_search(make_replicated_dataset(center=center, scale=bool(center)), cv=cv, ranks=[1], lambdas=[0]).plan
    context, splitter = plan.fit_context, plan.splitter
    split = splitter.split(1)[0]
    before = PreparedSplit(context, splitter, 1, 0, split)
    [block] = context.blocks
    held_out = np.ones(block.values.shape, dtype=bool)
    test_mask = splitter.get_test_mask(split, 1, block.values)
    held_out[:, split.train] = False if test_mask is None else test_mask
    after = PreparedSplit(
        replace(context, blocks=(replace(block, values=np.where(held_out, 99.0, block.values)),)), splitter, 1, 0, split
    )
    assert held_out.any()
    first, second = (next(prepared.iter_fits([Candidate(2)], {})) for prepared in (before, after))
    for old, new in zip(first.factors_, second.factors_, strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("cv", ["replicates", "groups", "cells"])
def test_stability_splitter_is_disjoint_for_every_cv(cv):
    splitter = make_stability_splitter(make_splitter(make_replicated_dataset(), cv, 0))
    first, second = (set(splitter.samples[split.train]) for split in splitter.split(0))
    assert first and second and not first & second


@pytest.mark.parametrize(
    ("dataset", "keys", "message"),
    [
        (make_dataset(8, groups=["all"] * 8), {"cv": "groups"}, "only one group, 'all'"),
        (make_dataset(8), {"cv": "replicates"}, "two or more replicates"),
        (make_dataset(3), {"cv": "split-half"}, "at least 4 samples, and there are 3"),
        (make_dataset(8), {"ranks": [13]}, "rank 13 is too high .* 10 × 4 × 3"),
        (make_dataset(8), {"sparse_modes": ["featur"]}, "Did you mean 'feature'"),
        (make_dataset(8), {"rank_rule": "joint", "search": "sequential"}, "needs `search: grid`"),
        (make_dataset(8), {"bootstraps": 10_000, "lambdas": range(100)}, "6,000,000 fits is past the limit"),
        (make_dataset(8), {"ranks": [501]}, "less than or equal to 500"),
        (np.ones((5, 8, 3)), {}, "nothing to model"),
        (make_tensor(shape=(9, 1, 8)), {}, "only one 'sample', these data are a matrix"),
        (make_tensor(shape=(9, 8, 1)), {}, "only one 'time', these data are a matrix"),
    ],
)
def test_search_rejects_impossible_request(dataset, keys, message):
    with pytest.raises(rankpick.InputError, match=message):
        run_search(dataset, **keys)


def load_nested_dataset(groups):
    dataset = make_dataset(12, groups=groups)
    individuals = pd.DataFrame({"individual": np.repeat(list("abcdef"), 6)})
    return replace(dataset, covariates=individuals, independent_unit="individual")


@pytest.mark.parametrize("cv", ["split-half", "groups"])
def test_splitter_keeps_independent_units_together(cv):
    dataset = load_nested_dataset(list("PQPQPQRSRSRS"))
    splitter, units = make_splitter(dataset, cv, 0), np.array(dataset.units)
    assert splitter.split_count == 2
    for split in (split for repeat in range(5) for split in splitter.split(repeat)):
        assert len(split.train) == 6
        assert not set(units[split.train]) & set(units[split.tests[""]])


def test_group_splitter_rejects_units_that_span_all_groups():
    with pytest.raises(InputError, match="all groups share values of 'individual'"):
        make_splitter(load_nested_dataset(list("PQ") * 6), "groups", 0)
