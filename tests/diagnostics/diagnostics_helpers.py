"""Small tensors and searches for the diagnostics tests."""

from simulators import make_planted

import rankpick

SMALL_SEARCH = {"ranks": [1, 2, 3], "lambdas": [1, 3], "bootstraps": 2, "jobs": 1, "progress": False}


def make_tensor(shape=(60, 12, 4), rank=2):
    return make_planted(shape, rank, seed=0).dataset.values


def run_search(data=None, **keys):
    return rankpick.search(make_tensor() if data is None else data, **SMALL_SEARCH | keys)


def fit_model(data=None, **keys):
    return rankpick.refit(run_search(data, **keys))


def get_messages(model):
    return {finding.code: finding.message for finding in model.findings}
