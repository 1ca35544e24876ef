import numpy as np
import pandas as pd
from simulators import make_planted

import rankpick

SMALL_SEARCH = {"ranks": [1, 2, 3], "lambdas": [1, 3], "bootstraps": 2, "jobs": 1, "progress": False}


def make_tensor(seed=0, shape=(60, 12, 4), rank=2):
    return make_planted(shape, rank, seed=seed).dataset.values


def make_replicated_dataset(values=None, **preprocess):
    """Six samples in two replicates and three groups, which suits every scheme."""
    return rankpick.load(
        make_tensor() if values is None else values,
        samples=np.repeat(list("abcdef"), 2),
        replicates=np.tile(["x", "y"], 6),
        groups=np.repeat(list("PQR"), 4),
        preprocess=preprocess,
    )


def run_search(data=None, **keys):
    return rankpick.search(make_tensor() if data is None else data, **SMALL_SEARCH | keys)


def get_findings(grid, **overrides):
    return {finding.code: finding.message for finding in rankpick.refit(grid, **overrides).findings}


def assert_same_tables(first, second):
    for table in ("cells", "scores", "fits"):
        pd.testing.assert_frame_equal(getattr(first, table), getattr(second, table), check_exact=True)
