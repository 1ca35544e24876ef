"""Helpers that the benchmarks share: loading params, timing, and printing tables."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import rankpick

CHECKOUT = Path(__file__).resolve().parents[1]
SERIAL = {"jobs": 1, "progress": False}
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}


def load_params(params):
    """Return the dataset and the search settings of a params dict."""
    settings = {
        key: value for key, value in params.items() if key not in ("data", "preprocess", "sample_mode", "title")
    }
    dataset = rankpick.load(params["data"], preprocess=params.get("preprocess"), sample_mode=params.get("sample_mode"))
    return dataset, settings


def fit_model(dataset, **settings):
    """Return the model that a run reports, computed in this process."""
    return rankpick.refit(rankpick.search(dataset, **SERIAL | settings))


def measure_cpu(function, *arguments, **keywords):
    """Return a call's result and its CPU seconds."""
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def measure_median_seconds(function, *arguments, min_repeats=3):
    """Return the median wall time of at least `min_repeats` calls, and of at least 0.2 s of calls."""
    durations = []
    while len(durations) < min_repeats or sum(durations) < 0.2:
        start = time.perf_counter()
        function(*arguments)
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))


def measure_command(command, **options):
    """Return a command's wall time, and the peak resident memory in MB of its largest process."""
    start, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    while True:
        try:
            status = process.wait(0.25)
            break
        except psutil.TimeoutExpired:
            with suppress(psutil.NoSuchProcess):
                processes = process, *process.children(recursive=True)
                peak_bytes = max(peak_bytes, *(each.memory_info().rss for each in processes))
    if status:
        sys.exit(f"{command} exited with status {status}.")
    return time.perf_counter() - start, peak_bytes / 1e6


def format_shape(shape):
    return " × ".join(f"{length:,}" for length in shape)


def print_table(headings, rows):
    """Print a Markdown table, one row at a time."""
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
