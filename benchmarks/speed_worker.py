"""One measurement for speed.py, in a new process: reads a JSON request from its argument, and prints a JSON reply.

It uses only `rankpick.NAME`, so that it also runs against the checkout that `--baseline` names.
"""

import json
import resource
import sys
import time

import numpy as np
import pandas as pd
from common import fit_model, load_params, measure_cpu, measure_median_seconds

import rankpick


def warm_up():
    """Load the compiled kernels in both precisions, and the modules that are imported on first use."""
    for feature_count in (30, 3000):
        values = np.random.default_rng(0).normal(size=(feature_count, 10, 4))
        fit_model(values, ranks=[1], lambdas=[1], bootstraps=1)


def measure_search(params, jobs=1):
    """Time `search` and `refit`. With several jobs the wall time includes starting the workers."""
    warm_up()
    dataset, settings = load_params(params)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    model = fit_model(dataset, **settings | {"jobs": jobs})
    return {"wall": time.perf_counter() - wall_start, "cpu": time.process_time() - cpu_start, "rank": model.rank}


def measure_steps(params):
    """Time each step of an analysis, and report the peak memory."""
    warm_up()
    measurements = {}

    def run_step(function, *arguments, **keywords):
        start = time.process_time()
        result = function(*arguments, **keywords)
        measurements[function.__name__] = time.process_time() - start
        return result

    dataset = run_step(rankpick.load, params["data"], preprocess=params["preprocess"])
    context = run_step(rankpick.load_context, dataset, metadata=params["metadata"], gene_sets=params["gene_sets"])
    grid = run_step(rankpick.search, dataset, context=context, jobs=1, progress=False)
    model = run_step(rankpick.refit, grid)
    for function in (rankpick.associate, rankpick.design_effects, rankpick.enrich, rankpick.member_table):
        run_step(function, model, context)
    run_step(model.transform, params["data"])
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return measurements | {"all steps": sum(measurements.values()), "peak MB": peak_megabytes}


def measure_blocks(block_count):
    """Time a fixed grid on two shared components. A block has 30 common subjects, 10 of its own, and its own days."""
    warm_up()
    rng, blocks = np.random.default_rng(0), {}
    scores = rng.normal(size=(30 + 10 * block_count, 2))
    for index in range(block_count):
        subjects = np.r_[:30, 30 + 10 * index : 40 + 10 * index]
        loadings = rng.normal(size=(500, 2)) * (rng.random((500, 2)) < 0.1)
        signal = np.einsum("ir,jr,kr->jki", loadings, scores[subjects], rng.normal(size=(4, 2))).reshape(-1, 500)
        libraries = pd.MultiIndex.from_product([subjects, 4 * index + np.arange(4)], names=["subject", "day"])
        table = pd.DataFrame(rng.normal(signal, 0.5), libraries).add_prefix("f").reset_index()
        data = {"path": table, "layout": "samples", "modes": ["feature", "subject", "day"]}
        blocks[f"block{index}"] = {"data": data, "preprocess": {"center": True}}
    dataset, base_kilobytes = rankpick.load_blocks(blocks), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model, seconds = measure_cpu(lambda: fit_model(dataset, ranks=[1, 2, 3], final_rank=2))
    return {
        "Blocks": block_count,
        "Observed cells": block_count * signal.size,
        "Cells of the union": block_count * 500 * len(scores) * 4 * block_count,
        "Results": int(model.robust.sum()),
        "CPU s": seconds,
        "Added MB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - base_kilobytes) / 1024,
    }


def measure_single_fits():
    """Time `SparseCP.fit` and `pls_cv`, in seconds by problem."""
    rng, durations = np.random.default_rng(0), {}
    for shape, rank in (((100, 20, 10), 4), ((5000, 3, 74), 15), ((110, 110, 110), 10), ((400, 1000, 5), 7)):
        tensor = np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(length, rank)) for length in shape))
        tensor += rng.normal(0, 0.5 * tensor.std(), shape)
        estimator = rankpick.SparseCP(rank, [1, 0, 0], random_state=0)
        for label, values in (("", tensor), (", 10% missing", np.where(rng.random(shape) < 0.1, np.nan, tensor))):
            durations[f"SparseCP {shape}{label}"] = measure_median_seconds(estimator.fit, values)
    for shape in ((200, 30), (60, 401), (2000, 1000)):
        predictors = rng.normal(size=shape)
        durations[f"pls_cv {shape}"] = measure_median_seconds(
            rankpick.pls_cv, predictors, predictors[:, :5].sum(axis=1)
        )
    return durations


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    print(json.dumps(globals()[request.pop("function")](**request)))
