"""Speed beside barnacle and TensorLy, on one thread each: python benchmarks/solver.py PART.

barnacle, tensorly   single fits
grid                 the coral study's 144-fit search, from command to report, beside one rank-30 fit by barnacle
scan                 ranks 1 to 6 on pairs of halves, beside a script on TensorLy and TLViz
"""

import argparse
import json
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import yaml
from common import (
    ONE_THREAD,
    SERIAL,
    format_shape,
    load_params,
    measure_command,
    measure_cpu,
    measure_median_seconds,
    print_table,
)
from scipy.stats import gmean
from tensorly.decomposition import parafac
from threadpoolctl import threadpool_limits
from tlviz.factor_tools import factor_match_score

import rankpick
from rankpick.datasets import make_coral_like
from rankpick.decomposition.factors import khatri_rao

GRID_SETTINGS = {
    "ranks": [5, 10, 15, 20, 25, 30],
    "lambdas": [0, 0.01, 0.05, 0.1, 0.5, 1, 2, 5],
    "sparse_modes": ["gene", "time"],
    "nonneg_modes": ["gene"],
    "cv": "groups",
    "starts": 1,
}
SCAN_SETTINGS = {
    "ranks": range(1, 7),
    "lambdas": [0],
    "cv": "split-half",
    "rank_rule": "1se",
    "starts": 3,
    "bootstraps": 5,
}


def run_peer(python, peer, tensor, rank, lambdas, nonneg, seed, timeout):
    """Return the reply of peer.py for one fit. The iteration count is capped to take about `timeout` seconds."""
    with TemporaryDirectory() as directory:
        np.save(path := f"{directory}/tensor.npy", tensor)
        request = {"peer": peer, "tensor": path, "rank": rank, "lambdas": lambdas, "nonneg": nonneg, "seed": seed}
        command = [python, Path(__file__).with_name("peer.py"), json.dumps(request | {"timeout": timeout})]
        output = subprocess.run(command, env=ONE_THREAD, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def make_coral_tensor():
    """Return a 9,800 × 30 × 4 dataset, and its values with colony means for missing libraries, as barnacle needs."""
    dataset = make_coral_like(genes=9800, rank=20, baselines=3.0).dataset
    return dataset, np.where(
        np.isnan(dataset.values), np.nanmean(dataset.values, axis=2, keepdims=True), dataset.values
    )


def simulate_tensor(shape, rank):
    """A fifth of the features in each component, non-negative other modes, and noise half the signal."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((shape[0], rank)) * (rng.random((shape[0], rank)) < 0.2)
    signal = (features @ khatri_rao([rng.random((length, rank)) for length in shape[1:]]).T).reshape(shape)
    return signal + 0.5 * signal.std() * rng.standard_normal(shape)


def load_coral(path):
    counts = pd.read_csv(path, index_col=0).to_numpy().reshape(-1, 10, 4)
    return rankpick.load(counts, preprocess={"transform": "log2cpm"}).values


def mask_random_cells(tensor):
    return np.where(np.random.default_rng(0).random(tensor.shape) < 0.1, np.nan, tensor)


def iter_barnacle_problems(coral_path):
    yield "simulated", simulate_tensor((100, 20, 10), 4), 4, [0.5, 0, 0], [1, 2], ["barnacle"]
    yield "simulated", simulate_tensor((5000, 3, 74), 15), 15, [10, 0, 0], [1, 2], ["barnacle"]
    if coral_path:
        yield "coral", load_coral(coral_path), 10, [1, 0, 0], [0], ["barnacle"]
        yield "coral", load_coral(coral_path), 5, [0.1, 0, 0.1], [0], ["barnacle"]
    yield "coral-like", make_coral_tensor()[1][:, :20].copy(), 30, [1, 0, 1], [0], ["barnacle"]
    # The five above guided the solver's design; these did not. barnacle fails on four modes.
    yield "cube", simulate_tensor((110, 110, 110), 10), 10, [1, 0, 0], [1, 2], ["barnacle"]
    yield "long sample mode", simulate_tensor((400, 1000, 5), 7), 7, [2, 0, 0], [1, 2], ["barnacle"]
    yield "two sparse modes", simulate_tensor((3000, 18, 10), 10), 10, [1, 0, 1], [1], ["barnacle"]


def iter_tensorly_problems(coral_path):
    nonneg_peers = ["non_negative_parafac_hals", "constrained_parafac", "ncp_hals"]
    if coral_path:
        yield "coral", load_coral(coral_path), 10, [0] * 3, [], ["parafac"]
        yield "coral", load_coral(coral_path), 10, [0] * 3, [0, 1, 2], nonneg_peers
    yield "simulated", simulate_tensor((100, 20, 10), 4), 4, [0] * 3, [1, 2], nonneg_peers
    yield "cube", simulate_tensor((90, 90, 90), 8), 8, [0] * 3, [], ["parafac"]
    yield "four modes", simulate_tensor((400, 12, 8, 6), 6), 6, [0] * 4, [1, 2, 3], nonneg_peers
    yield "long sample mode", simulate_tensor((300, 1200, 6), 6), 6, [0] * 3, [], ["parafac"]
    yield "10% missing", mask_random_cells(simulate_tensor((2000, 24, 12), 8)), 8, [0] * 3, [], ["parafac"]


def measure_sparse_cp(tensor, rank, lambdas, nonneg, seed, target):
    """Return the seconds to come within 0.1% of the objective `target`, the seconds to converge, and the objective."""

    def fit(iterations=10_000):
        return rankpick.SparseCP(rank, lambdas, nonneg, n_iter_max=iterations, random_state=seed).fit(tensor)

    losses, threshold, total_seconds = np.array(fit().loss_), 1.001 * target, measure_median_seconds(fit)
    if losses[-1] > threshold:
        return np.inf, total_seconds, losses[-1]
    iterations = 1 + int(np.argmax(losses <= threshold))
    while fit(iterations).loss_[-1] > threshold:
        iterations += 1
    return min(total_seconds, measure_median_seconds(fit, iterations, min_repeats=5)), total_seconds, losses[-1]


def compare_fits(problems, python, options):
    medians = []

    def iter_rows():
        for name, tensor, rank, lambdas, nonneg, peers in problems:
            for peer in peers:
                runs = []
                for seed in range(options.seeds):
                    problem = tensor, rank, lambdas, nonneg, seed
                    reply = run_peer(python, peer, *problem, options.timeout)
                    target_seconds, total_seconds, objective = measure_sparse_cp(*problem, reply["objective"])
                    speedups = {
                        "to_target": reply["seconds"] / target_seconds,
                        "total": reply["seconds"] / total_seconds,
                    }
                    runs.append(reply | speedups | {"own_objective": objective, "own_seconds": total_seconds})
                median, stopped_count = pd.DataFrame(runs).median(), sum(run["stopped"] for run in runs)
                medians.append((median.to_target, median.total))
                yield (
                    f"{name}, {format_shape(tensor.shape)}",
                    f"{rank}, {lambdas if any(lambdas) else 0}, {nonneg or 'none'}",
                    f"{peer} {median.seconds:.3g} s"
                    + f" ({stopped_count} of {options.seeds} stopped early)" * bool(stopped_count),
                    f"{median.to_target:,.0f}×",
                    f"{median.total:,.0f}× ({1000 * median.own_seconds:,.1f} ms)",
                    f"{100 * (median.own_objective / median.objective - 1):+.3f}%",
                )

    headings = ["Tensor", "Rank, λ, non-negative", "Peer", "To the peer's objective", "To convergence", "Objective"]
    print_table(headings, iter_rows())
    print("\nGeometric means: {:,.0f}× to the peer's objective, {:,.0f}× to convergence".format(*gmean(medians)))


def compare_grid(options):
    dataset, filled = make_coral_tensor()
    with TemporaryDirectory() as name:
        variables = dataset.tensor.to_dataset(name="x").assign(species=("colony", list(dataset.groups)))
        variables.to_netcdf(Path(name, "coral.nc"), engine="h5netcdf")
        data = {"path": "coral.nc", "modes": list(dataset.modes), "variable": "x", "group": "species"}
        Path(name, "coral.yml").write_text(yaml.safe_dump({"data": data, **GRID_SETTINGS}))
        seconds, megabytes = measure_command([sys.executable, "-m", "rankpick", "run", "coral.yml"], cwd=name)
    print(f"From command to report on all cores: {seconds:.1f} s; largest process {megabytes:.0f} MB", flush=True)
    if options.barnacle:
        reply = run_peer(options.barnacle, "barnacle", filled[:, 10:], 30, [1, 0, 1], [0], 0, 10 * seconds)
        print(f"One fit by barnacle: {reply['seconds']:.0f} s{', stopped before convergence' * reply['stopped']}")


def scan_with_tensorly(dataset):
    """Use `parafac` with its defaults, and its mask if cells are missing. It scores no held-out error."""
    rng, scores = np.random.RandomState(0), []

    def fit_best(tensor, rank):
        keywords = {
            "init": "random",
            "return_errors": True,
            "mask": ~np.isnan(tensor) if np.isnan(tensor).any() else None,
        }
        seeds = rng.randint(2**31, size=SCAN_SETTINGS["starts"]).tolist()
        fits = [parafac(np.nan_to_num(tensor), rank, random_state=seed, **keywords) for seed in seeds]
        return min(fits, key=lambda fit: fit[1][-1])[0]

    for _ in range(SCAN_SETTINGS["bootstraps"]):
        halves = [dataset.values[:, part] for part in np.array_split(rng.permutation(dataset.values.shape[1]), 2)]
        if dataset.preprocess.center:
            halves = [half - np.nanmean(half, axis=(1, 2), keepdims=True) for half in halves]
        for rank in SCAN_SETTINGS["ranks"]:
            models = [fit_best(half, rank) for half in halves]
            scores.append(factor_match_score(*models, consider_weights=False, skip_mode=1))
    return scores


def iter_scan_rows(paths):
    for path in paths:
        dataset, _ = load_params(yaml.safe_load(path.read_text()))
        rankpick.search(dataset, **SCAN_SETTINGS | SERIAL | {"bootstraps": 1})  # loads the compiled kernels
        seconds = measure_cpu(rankpick.search, dataset, **SCAN_SETTINGS | SERIAL)[1]
        peer_seconds = measure_cpu(scan_with_tensorly, dataset)[1]
        label = f"{path.stem}, {format_shape(dataset.values.shape)}"
        yield label, f"{seconds:.2f}", f"{peer_seconds:.1f}", f"{peer_seconds / seconds:.0f}×"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["barnacle", "tensorly", "grid", "scan"])
    parser.add_argument("params", type=Path, nargs="*", help="the params files for `scan`")
    parser.add_argument("--barnacle", metavar="PYTHON", help="a Python 3.11 that has barnacle==0.1.0")
    parser.add_argument("--coral", metavar="CSV", help="the E5 project's A. pulchra lncRNA counts; else skipped")
    parser.add_argument("--timeout", type=float, default=60, help="the approximate limit of a peer's fit, in seconds")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The fit did not converge")
    with threadpool_limits(1):
        match options.part:
            case "barnacle":
                python = options.barnacle or parser.error("barnacle needs --barnacle")
                compare_fits(iter_barnacle_problems(options.coral), python, options)
            case "tensorly":
                compare_fits(iter_tensorly_problems(options.coral), sys.executable, options)
            case "grid":
                compare_grid(options)
            case "scan":
                print_table(["Data", "rankpick, CPU s", "Script, CPU s", "Speedup"], iter_scan_rows(options.params))


if __name__ == "__main__":
    main()
