"""Measure how often rankpick is right, with its defaults: python benchmarks/accuracy.py STUDY.

Each study's seeds are fixed here; use --first-seed to develop on others. The studies `effects`, `e5`, `ranks` and
`seeds` read the directory --data. The peers need `pip install mofapy2 kneed`.
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import block_study
import null_studies as null
import pandas as pd
import real_studies as real
import simulation_studies as simulated
from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits


class Study(NamedTuple):
    """`run_trial(case, seed, options)` returns a row or a list of rows, and `summarize(table)` yields lines."""

    run_trial: Callable
    summarize: Callable | None
    trial_count: int
    cases: Iterable[str] = ("",)
    first_seed: int = 2000


REAL_DATA_STUDIES = ("effects", "e5", "ranks", "seeds")
STUDIES = {
    "effects": Study(real.run_effects_trial, real.summarize_effects, 1, real.EFFECTS, 42),
    "e5": Study(real.run_e5_trial, None, 1, real.E5_VARIANTS, 42),
    "ranks": Study(real.run_rank_trial, real.summarize_ranks, 1, real.PUBLISHED_RANKS, 42),
    "seeds": Study(real.run_rank_trial, real.summarize_ranks, 5, real.PUBLISHED_RANKS),
    "dropout": Study(null.run_dropout_trial, null.summarize_false_positives, 200),
    "batches": Study(null.run_batch_trial, null.summarize_false_positives, 200),
    "covariates": Study(null.run_covariate_trial, null.summarize_false_positives, 200),
    "noise": Study(null.run_noise_trial, null.summarize_false_positives, 20, ("plain", "baseline")),
    "noise_covariates": Study(null.run_noise_covariate_trial, null.summarize_false_positives, 200),
    "time_profile": Study(null.run_time_profile_trial, null.summarize_false_positives, 100, ("2", "3", "4")),
    "realistic": Study(simulated.run_realistic_trial, simulated.summarize_recovery, 60),
    "planted": Study(simulated.run_planted_trial, simulated.summarize_recovery, 60),
    "uneven": Study(partial(simulated.run_planted_trial, even=False), simulated.summarize_recovery, 60),
    "few": Study(simulated.run_few_samples_trial, simulated.summarize_recovery, 20),
    "gross": Study(simulated.run_gross_value_trial, simulated.summarize_recovery, 20),
    "coral_sim": Study(simulated.run_coral_example_trial, simulated.summarize_recovery, 1, first_seed=42),
    "paper": Study(simulated.run_paper_trial, simulated.summarize_paper, 100, ("small", "large"), 1000),
    "blocks": Study(block_study.run_block_trial, block_study.summarize_blocks, 40),
}


def run_trial(case, seed, options):
    with threadpool_limits(1):
        rows = STUDIES[options.study].run_trial(case, seed, options)
    return [{"case": case, "seed": seed} | row for row in (rows if isinstance(rows, list) else [rows])]


def format_row(row):
    values = {key: f"{value:.3g}" if isinstance(value, float) else str(value) for key, value in row.items()}
    return "  ".join(f"{key}={text}" for key, text in values.items() if text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", type=Path, help="the directory of the real data")
    parser.add_argument("--cases", nargs="+", help="run only these datasets or variants")
    parser.add_argument("--trials", type=int, help="the number of seeds per case")
    parser.add_argument("--first-seed", type=int)
    parser.add_argument("--jobs", type=int, default=-1, help="the number of trials that run at once")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    study = STUDIES[options.study]
    if options.data is None and options.study in REAL_DATA_STUDIES:
        parser.error(f"{options.study} needs --data")
    if unknown := set(options.cases or []) - set(study.cases):
        parser.error(f"--cases: {sorted(unknown)} are not among {list(study.cases)}")
    first_seed = study.first_seed if options.first_seed is None else options.first_seed
    trials = product(
        range(first_seed, first_seed + (options.trials or study.trial_count)), options.cases or study.cases
    )
    parallel, rows = Parallel(options.jobs, return_as="generator_unordered"), []
    for trial_rows in parallel(delayed(run_trial)(case, seed, options) for seed, case in trials):
        for row in trial_rows:
            print(format_row(row), flush=True)
        rows += trial_rows
    if study.summarize:
        print("", *study.summarize(pd.DataFrame(rows)), sep="\n")


if __name__ == "__main__":
    main()
