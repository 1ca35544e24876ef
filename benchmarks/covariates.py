"""False-positive rates and cost of the covariate and gene-set tests.

python benchmarks/covariates.py [--trials 200]

Each scenario fits one model, and then draws new covariates or gene sets in every trial.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

import rankpick
from rankpick.diagnostics import RefitResult
from rankpick.interpretation import SIGNIFICANCE_LEVEL, design_effects

PROFILE = np.array([0.0, 1.0, 1.5, 0.5])


def fit_study(responses: np.ndarray, rng: np.random.Generator) -> RefitResult:
    """Fit 1,000 genes, of which a random 300 respond. A response is weaker near the detection limit."""
    levels = np.linspace(2, 12, 1000)
    genes = np.where(rng.random(1000) < 0.3, rng.choice([-1, 1], 1000) * rng.uniform(0.5, 1.5, 1000), 0)
    genes *= np.linspace(0, 1, 1000) ** 2
    values = levels[:, None, None] + np.einsum("g,s,t->gst", genes, responses, PROFILE)
    values += rng.normal(size=values.shape) * 0.5
    dataset = rankpick.load(values, modes=["gene", "subject", "day"], preprocess={"center": True})
    model = rankpick.refit(rankpick.search(dataset, ranks=[1], lambdas=[0], bootstraps=3, jobs=1, progress=False))
    if not model.recommended:
        raise RuntimeError("The planted component is not a result, so no test would run.")
    return model


def make_context(model: RefitResult, columns: dict[str, np.ndarray], unit: str | None = None):
    table = pd.DataFrame(columns).astype(str)
    covariates = table.loc[table.index.repeat(len(PROFILE))]
    return rankpick.load_context(replace(model.dataset, covariates=covariates, independent_unit=unit))


def measure_confounded(trial_count: int, rng: np.random.Generator) -> Iterator[dict[str, bool]]:
    for size in (20, 40):
        arm = np.repeat(["control", "treated"], size // 2)
        model = fit_study((arm == "treated") + rng.normal(0, 0.25, size), rng)
        for _ in range(trial_count):
            is_minority = np.concatenate([rng.permutation(size // 2) < size // 10 for _ in range(2)])
            sex = np.where((arm == "treated") ^ is_minority, "M", "F")
            table = rankpick.associate(model, make_context(model, {"arm": arm, "sex": sex}))
            rows = table[table.variable == "sex"]
            yield {
                f"{size} subjects, sex split 80:20: significant alone": (rows.q < SIGNIFICANCE_LEVEL).any(),
                f"{size} subjects, sex split 80:20: reported": rows.reported.any(),
                f"{size} subjects, the real arm effect: reported": table.reported[table.variable == "arm"].any(),
            }


def measure_clones(trial_count: int, rng: np.random.Generator) -> Iterator[dict[str, bool]]:
    donors = np.repeat(np.arange(12), rng.integers(1, 5, 12))
    model = fit_study(rng.normal(size=12)[donors] + rng.normal(0, 0.2, len(donors)), rng)
    for _ in range(trial_count):
        columns = {"arm": rng.permutation(["control", "treated"] * 6)[donors], "donor_id": donors}
        yield {
            f"arm of 12 cloned donors, independent_unit: {unit}": rankpick.associate(
                model, make_context(model, columns, unit)
            ).reported.any()
            for unit in (None, "donor_id")
        }


def measure_unrelated(trial_count: int, rng: np.random.Generator) -> Iterator[dict[str, bool]]:
    for size in (10, 24, 100):
        model = fit_study(rng.normal(1, 0.5, size), rng)
        for _ in range(trial_count):
            arm, site = (rng.permutation(np.resize(list(labels), size)) for labels in ("ab", "xyz"))
            table = rankpick.associate(model, make_context(model, {"arm": arm, "site": site, "age": rng.random(size)}))
            yield {f"{size} subjects, three unrelated covariates": (table.q < SIGNIFICANCE_LEVEL).any()}


def measure_gene_sets(trial_count: int, rng: np.random.Generator) -> Iterator[dict[str, bool]]:
    model = fit_study(rng.normal(1, 0.5, 20), rng)
    genes = np.array(model.labels[0])
    member_counts = rankpick.member_table(model, make_context(model, {"id": np.arange(20)})).direction.value_counts()
    for _ in range(trial_count):
        for name, pool in {"random": genes, "highly expressed": genes[-200:]}.items():
            sets = {"tested": rng.choice(pool, 100, replace=False), "background": genes}
            table = rankpick.enrich(model, rankpick.load_context(model.dataset, gene_sets=sets))
            drawn = table.direction.map(member_counts)
            unmatched = stats.hypergeom.sf(table.overlap - 1, len(genes), table["size"], drawn)
            yield {
                f"a set of 100 {name} genes": (table.q < SIGNIFICANCE_LEVEL).any(),
                f"a set of 100 {name} genes, without matching": stats.false_discovery_control(unmatched).min()
                < SIGNIFICANCE_LEVEL,
            }


def measure_cost(rng: np.random.Generator) -> None:
    model = fit_study(rng.normal(1, 0.5, 40), rng)
    for count in (20, 200):
        start = time.process_time()
        context = make_context(model, {f"x{index}": rng.random(40) for index in range(count)})
        rankpick.associate(model, context)
        design_effects(model, context)
        print(f"{time.process_time() - start:5.1f} s  {count} covariates: reading, tests and design effects (CPU)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trial_count = parser.parse_args().trials
    for seed, measure in enumerate([measure_confounded, measure_clones, measure_unrelated, measure_gene_sets]):
        outcomes = pd.DataFrame(measure(trial_count, np.random.default_rng(seed)), dtype=float)
        for name, share in outcomes.mean().items():
            print(f"{share:7.1%}  {name}", flush=True)
    measure_cost(np.random.default_rng(0))


if __name__ == "__main__":
    main()
