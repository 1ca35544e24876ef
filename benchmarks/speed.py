"""Speed, as ratios within one run: python benchmarks/speed.py PART [--baseline CHECKOUT] [--data DIRECTORY].

search    `search` and `refit` on one core, beside the baseline and, on the designed studies, one mofapy2 fit
command   `rankpick run` to HTML on the designed studies, beside the baseline
fits      single fits by `SparseCP` and `pls_cv`, beside the baseline
cores     one long search on one core and on two
scaling   each step, from 2,000 features, 30 subjects and 20 covariates to ten times each of them
blocks    2 to 16 blocks, each with its own times and partly its own subjects
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import yaml
from biology import write_random_sets
from common import CHECKOUT, ONE_THREAD, load_params, measure_command, print_table
from mofa import fit_mofa
from real_studies import DESIGNED_STUDIES, PUBLISHED_RANKS, get_library_matrix, get_params
from scipy.stats import gmean
from simulators import make_planted
from threadpoolctl import threadpool_limits

from rankpick.report.project import find_project_file

RANKPICK = [sys.executable, "-m", "rankpick"]
# Features, subjects and covariates.
SCALING_SIZES = [(2000, 30, 20), (20_000, 30, 20), (2000, 300, 20), (2000, 30, 200)]


def make_environment(checkout, base=ONE_THREAD):
    """Import rankpick from `checkout`, with cached bytecode as in an installed package."""
    return {**base, "PYTHONPATH": str(checkout.resolve() / "src"), "PYTHONDONTWRITEBYTECODE": ""}


def run_worker(checkout, function, **keywords):
    """Call a function of speed_worker.py in a new process that imports rankpick from `checkout`."""
    request = json.dumps({"function": function, **keywords})
    command = [sys.executable, Path(__file__).with_name("speed_worker.py"), request]
    output = subprocess.run(command, env=make_environment(checkout), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def print_speedups(label, speedups):
    if speedups:
        print(f"\n{label}: geometric mean {gmean(speedups):.2f}×, minimum {min(speedups):.2f}×")


def compare_search(options):
    speedups, mofa_speedups = [], []

    def iter_rows():
        for name in options.cases or [*DESIGNED_STUDIES, *PUBLISHED_RANKS]:
            params, mofa_columns = get_params(name, options.data), ["", ""]
            new, old = (run_worker(each, "measure_search", params=params) for each in (CHECKOUT, options.baseline))
            speedups.append(old["cpu"] / new["cpu"])
            if name in DESIGNED_STUDIES:
                with threadpool_limits(1):
                    seconds = fit_mofa([get_library_matrix(load_params(params)[0])[0]])[-1]
                mofa_speedups.append(seconds / new["cpu"])
                mofa_columns = [f"{seconds:.1f}", f"{mofa_speedups[-1]:.2f}×"]
            yield name, new["rank"], f"{new['cpu']:.1f}", f"{old['cpu']:.1f}", f"{speedups[-1]:.2f}×", *mofa_columns

    print_table(["Data", "Rank", "CPU s", "Baseline, s", "Speedup", "mofapy2, s", "Speedup"], iter_rows())
    print_speedups("Over the baseline", speedups)
    print_speedups("Over one mofapy2 fit", mofa_speedups)


def compare_command(options):
    speedups = []

    def measure_run(checkout, name, directory):
        """Run outside any checkout, so that each uses its own notebook."""
        command = [*RANKPICK, "run", f"{name}.yml", "--jobs", 2, "--output", checkout.resolve().name + "_reports"]
        return measure_command(command, cwd=directory, env=make_environment(checkout, os.environ))

    def iter_rows(directory):
        for name in options.cases or DESIGNED_STUDIES:
            (directory / f"{name}.yml").write_text(yaml.safe_dump(get_params(name, options.data)))
            (new, megabytes), (rerun, _), (old, _) = (
                measure_run(checkout, name, directory) for checkout in (CHECKOUT, CHECKOUT, options.baseline)
            )
            speedups.append(old / new)
            yield name, f"{new:.1f}", f"{old:.1f}", f"{old / new:.2f}×", f"{rerun:.1f}", f"{megabytes:.0f}"

    for checkout in (CHECKOUT, options.baseline):
        run_worker(checkout, "warm_up")  # fills the cache of compiled kernels
    with TemporaryDirectory() as directory:
        headings = ["Data", "Wall s", "Baseline, s", "Speedup", "From checkpoints, s", "Largest process, MB"]
        print_table(headings, iter_rows(Path(directory)))
    print_speedups("Over the baseline", speedups)


def compare_fits(options):
    new, old = (run_worker(checkout, "measure_single_fits") for checkout in (CHECKOUT, options.baseline))
    rows = [
        (name, f"{1000 * new[name]:.3g}", f"{1000 * old[name]:.3g}", f"{old[name] / new[name]:.2f}×") for name in new
    ]
    print_table(["Problem", "ms", "Baseline, ms", "Speedup"], rows)
    print_speedups("Over the baseline", [old[name] / new[name] for name in new])


def write_study(directory, feature_count, subject_count, covariate_count):
    """Write four planted components at four times, unrelated covariates and 1,000 gene sets. Return the params."""
    dataset, rng = make_planted((feature_count, subject_count, 4), 4).dataset, np.random.default_rng(0)
    features, subjects, times = dataset.labels
    libraries = [f"{subject}-{time}" for subject in subjects for time in times]
    matrix = pd.DataFrame(dataset.values.reshape(feature_count, -1), features, libraries)
    matrix.to_csv(directory / "values.csv", float_format="%.5g")
    covariates = {
        f"covariate{index}": rng.choice(["a", "b"], subject_count) if index % 2 else rng.normal(size=subject_count)
        for index in range(covariate_count)
    }
    pd.DataFrame({"subject": subjects, **covariates}).to_csv(directory / "subjects.csv", index=False)
    write_random_sets(directory / "sets.gmt", dataset, 1000, rng)
    data = {"modes": ["gene", "subject", "time"], "columns": r"(?P<subject>\w+)-(?P<time>\w+)"}
    return {
        "data": data | {"path": str(directory / "values.csv")},
        "preprocess": {"center": True},
        "metadata": str(directory / "subjects.csv"),
        "gene_sets": str(directory / "sets.gmt"),
    }


def compare_cores(options):
    with TemporaryDirectory() as directory:
        params = write_study(Path(directory), 10_000, 40, 0)
        params = {"data": params["data"], "preprocess": params["preprocess"], "bootstraps": options.bootstraps}
        one, two = (run_worker(CHECKOUT, "measure_search", params=params, jobs=jobs)["wall"] for jobs in (1, 2))
    print(
        f"10,000 × 40 × 4, {options.bootstraps} repeats: {one:.1f} s on one core, {two:.1f} s on two: {one / two:.2f}×"
    )


def compare_block_counts(options):
    rows = [run_worker(CHECKOUT, "measure_blocks", block_count=count) for count in (2, 4, 8, 16)]
    print_table(list(rows[0]), [[f"{value:,.1f}".removesuffix(".0") for value in row.values()] for row in rows])


def measure_entry_points(directory, params):
    """Return the wall times of the command line and of plain papermill."""
    (directory / "study.yml").write_text(yaml.safe_dump(params))
    notebook = find_project_file("notebooks/cp.ipynb").resolve()
    commands = {
        "rankpick check": [*RANKPICK, "check", "study.yml"],
        "rankpick run": [*RANKPICK, "run", "study.yml"],
        "papermill": [
            sys.executable,
            "-m",
            "papermill",
            notebook,
            "o.ipynb",
            "-f",
            "study.yml",
            "-p",
            "output_dir",
            "o",
        ],
    }
    return {name: measure_command(command, cwd=directory)[0] for name, command in commands.items()}


def compare_sizes(options):
    columns = []
    for size in SCALING_SIZES:
        with TemporaryDirectory() as name:
            params = write_study(Path(name), *size)
            columns.append(run_worker(CHECKOUT, "measure_steps", params=params))
            if options.entry_points:
                columns[-1] |= measure_entry_points(Path(name), params)
        print(size, columns[-1], file=sys.stderr)
    rows = [
        [step, f"{base:.3g}", *(f"{column[step] / base:.1f}×" for column in columns[1:])]
        for step, base in columns[0].items()
    ]
    print_table(["Step", "Base, s", "10 × features", "10 × subjects", "10 × covariates"], rows)


# Each part's function, and the options that it requires.
PARTS = {
    "search": (compare_search, ["baseline", "data"]),
    "command": (compare_command, ["baseline", "data"]),
    "fits": (compare_fits, ["baseline"]),
    "cores": (compare_cores, []),
    "scaling": (compare_sizes, []),
    "blocks": (compare_block_counts, []),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit")
    parser.add_argument("--data", type=Path, help="the directory of the real data")
    parser.add_argument("--cases", nargs="+", choices=[*DESIGNED_STUDIES, *PUBLISHED_RANKS], metavar="NAME")
    parser.add_argument("--bootstraps", type=int, default=45, help="for `cores`: enough for a minute on one core")
    parser.add_argument(
        "--entry-points", action="store_true", help="for `scaling`: also time the command and papermill"
    )
    options = parser.parse_args()
    function, required_options = PARTS[options.part]
    for name in required_options:
        if getattr(options, name) is None:
            parser.error(f"{options.part} needs --{name}")
    if options.baseline and not (options.baseline / "src" / "rankpick").is_dir():
        parser.error(f"--baseline: {options.baseline} has no src/rankpick")
    function(options)


if __name__ == "__main__":
    main()
