"""False positive rates of the covariate tests, gene set tests and preprocessing steps, and the tests' run time.

python benchmarks/biology.py [covariates] [sets] [noise] [time] [--trials 200]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import print_table

import rankpick

# Samples, times, replicates, the share of missing libraries, and the number of batches removed.
DESIGNS = {
    "10 samples × 4 times": (10, 4, 1, 0.0, 0),
    "24 × 6, 20% missing": (24, 6, 1, 0.2, 0),
    "12 × 4, in 3 replicates": (12, 4, 3, 0.0, 0),
    "24 × 4, 4 batches removed": (24, 4, 1, 0.0, 4),
    "40 × 12, 70% missing": (40, 12, 1, 0.7, 0),
    "150 × 4, 50% missing": (150, 4, 1, 0.5, 0),
}
# Keys under `preprocess` and under `data`.
STEPS = {
    "vst": ({"transform": "vst"}, {}),
    "clr, pseudocount, min_prevalence": ({"transform": "clr", "pseudocount": 1, "min_prevalence": 0.5}, {}),
    "across_samples, scale": ({"center": "across_samples", "scale": True}, {}),
    "within_sample": ({"center": "within_sample"}, {}),
    "remove, of samples": ({"remove": ["site"]}, {}),
    "remove, of libraries": ({"remove": ["plate"]}, {}),
    "exclude": ({}, {"exclude": ["S0", "S1 / 0"]}),
    "bin": ({}, {"bin": {"day": [0, 1, 3, 6]}}),
}


def fit_planted_study(genes, rank, samples, times, replicates=1, missing_share=0.0, batches=0):
    """A dataset with planted components that drift over time, and its model."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(genes, rank)) * (rng.random((genes, rank)) < 0.1) * 2
    subjects = np.repeat(rng.normal(0.5, 1, (samples, rank)), replicates, axis=0)
    values = np.einsum("gr,sr,tr->gst", loadings, subjects, rng.normal(size=(times, rank)).cumsum(axis=0))
    values += rng.normal(0, 0.5, values.shape)
    is_missing = rng.random(values.shape[1:]) < missing_share
    is_missing[np.arange(len(is_missing)), np.arange(len(is_missing)) % times] = False
    values[:, is_missing] = np.nan
    design = {}
    if replicates > 1:
        design = {"samples": np.repeat(range(samples), replicates), "replicates": np.tile(range(replicates), samples)}
    if batches:
        design = {"groups": np.arange(samples) % batches, "preprocess": {"remove": ["group"]}}
    dataset = rankpick.load(values, **design)
    grid = rankpick.search(dataset, ranks=[rank], lambdas=[0], bootstraps=3, jobs=1, progress=False)
    return dataset, rankpick.refit(grid)


def draw_unrelated_covariates(dataset, rng):
    """Covariates of each sample, and those that vary with time: with a shared trend, and a level for each sample."""
    sample_codes = pd.factorize(np.array(dataset.samples))[0]
    samples, times = sample_codes.max() + 1, dataset.values.shape[2]
    constant = {
        "arm": rng.permutation(np.resize(["control", "treated"], samples)),
        "site": rng.permutation(np.resize(list("xyz"), samples)),
        "age": np.where(rng.random(samples) < 0.1, np.nan, rng.lognormal(size=samples)),
    }

    def draw_random_walks():
        return rng.normal(0, 2, (samples, 1)) + rng.normal(1, 1, (samples, times)).cumsum(axis=1)

    varying = {"weight": draw_random_walks(), "plate": np.array(list("abc"))[np.digitize(draw_random_walks(), [1, 4])]}
    return (
        pd.DataFrame({name: np.repeat(values[sample_codes], times) for name, values in constant.items()}).astype(str),
        pd.DataFrame({name: values[sample_codes].ravel() for name, values in varying.items()}).astype(str),
    )


def write_random_sets(file, dataset, count, rng):
    genes, sizes = np.array(dataset.labels[0]), np.geomspace(10, min(500, len(dataset.values) // 2), count)
    sets = [rng.choice(genes, int(size), replace=False) for size in sizes]
    file.write_text(
        "".join("\t".join([f"set {index}", "random", *members]) + "\n" for index, members in enumerate(sets))
    )


def iter_covariate_rows(trials):
    for name, design in DESIGNS.items():
        dataset, model = fit_planted_study(100, 3, *design)
        rng, false_positives, p = np.random.default_rng(1), np.zeros(2), []
        for _ in range(trials):
            for kind, covariates in enumerate(draw_unrelated_covariates(dataset, rng)):
                table = rankpick.associate(model, rankpick.load_context(replace(dataset, covariates=covariates)))
                false_positives[kind] += (table.q < 0.05).any()
                p += table.p.tolist()
        shares = [*false_positives / trials, np.mean(np.less(p, 0.05))]
        yield name, model.robust.sum(), *(f"{share:.1%}" for share in shares)


def iter_set_rows(trials, file):
    for genes, rank, count in ((500, 1, 100), (3000, 3, 500), (3000, 8, 500)):
        dataset, model = fit_planted_study(genes, rank, 24, 10)
        rng, false_positives = np.random.default_rng(1), []
        for _ in range(trials):
            write_random_sets(file, dataset, count, rng)
            table = rankpick.enrich(model, rankpick.load_context(dataset, gene_sets=file))
            false_positives.append(table.groupby("component").q.min() < 0.05)
        yield (
            f"{genes:,}",
            count,
            model.robust.sum(),
            f"{np.mean(false_positives):.1%}",
            f"{np.any(false_positives, axis=1).mean():.1%}",
        )


def iter_noise_rows(trials, file):
    """Overdispersed counts with uneven depths and no structure, searched with the defaults."""
    libraries = pd.MultiIndex.from_product([[f"S{n}" for n in range(16)], range(6)], names=["subject", "day"])
    for name, (steps, keys) in STEPS.items():
        verdicts = []
        for seed in range(trials):
            rng = np.random.default_rng(seed)
            means = np.exp(rng.normal(4, 1.3, 200) + rng.normal(0, 0.4, (len(libraries), 1)))
            table = pd.DataFrame(rng.poisson(means * rng.gamma(10, 0.1, means.shape)), libraries).add_prefix("g")
            table["site"], table["plate"] = np.repeat(list("wxyz"), 24), rng.choice(list("abcd"), len(libraries))
            table.to_csv(file)
            data = {"path": file, "layout": "samples", "modes": ["gene", "subject", "day"], **keys}
            dataset = rankpick.load(data, preprocess={"transform": "log2cpm", "center": True} | steps)
            model = rankpick.refit(rankpick.search(dataset, jobs=1, progress=False))
            verdicts.append(("no_structure" in [finding.code for finding in model.findings], model.recommended))
        yield name, *(f"{count} of {trials}" for count in np.sum(verdicts, axis=0))


def iter_time_rows(file):
    dataset, model = fit_planted_study(15900, 5, 10, 4)
    rng = np.random.default_rng(1)
    dataset = replace(dataset, covariates=pd.concat(draw_unrelated_covariates(dataset, rng), axis=1))
    write_random_sets(file, dataset, 2500, rng)
    timestamps = [time.process_time()]
    context = rankpick.load_context(dataset, gene_sets=file)
    timestamps.append(time.process_time())
    associations = rankpick.associate(model, context)
    timestamps.append(time.process_time())
    enrichment = rankpick.enrich(model, context)
    timestamps.append(time.process_time())
    rankpick.summarise(model, context, associations, enrichment)
    for step in (rankpick.sample_table, rankpick.member_table, rankpick.library_scores, rankpick.time_courses):
        step(model, context)
    timestamps.append(time.process_time())
    yield model.robust.sum(), *(f"{seconds:.2f}" for seconds in (*np.diff(timestamps), timestamps[-1] - timestamps[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "covariates", "sets", "noise"])
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        file = Path(directory) / "random.gmt"
        if "time" in options.parts:
            steps = ["Results", "Reading", "Covariates", "Gene sets", "The other tables", "All, CPU seconds"]
            print_table(steps, iter_time_rows(file))
        if "covariates" in options.parts:
            headings = ["Design", "Components", "Any q < 0.05: of the sample", "Time-varying", "Tests with p < 0.05"]
            print_table(headings, iter_covariate_rows(options.trials))
        if "sets" in options.parts:
            headings = ["Genes", "Sets", "Components", "Any q < 0.05: in a component", "In the table"]
            print_table(headings, iter_set_rows(options.trials, file))
        if "noise" in options.parts:
            rows = iter_noise_rows(max(options.trials // 40, 1), file.with_name("noise.csv"))
            print_table(["Step", "no_structure", "A model is recommended"], rows)


if __name__ == "__main__":
    main()
