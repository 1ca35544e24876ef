"""Recovery of planted ranks and members, beside core consistency and the elbow rule (`pip install kneed`)."""

import warnings

import numpy as np
import pandas as pd
import tensorly
import yaml
from common import CHECKOUT, SERIAL, fit_model, load_params
from null_studies import draw_shape
from simulators import make_planted, make_realistic, make_replicated

import rankpick
from rankpick.datasets import make_coral_like
from rankpick.decomposition.factors import compute_congruence, match_components, normalize_columns

MAX_SMALL_CELLS = 2_000_000  # the larger tensors of `paper` take over nine tenths of its time
PAPER_SETTINGS = {
    "ranks": list(range(1, 13)),
    "lambdas": [0.0, *(0.05 * 2**step for step in range(9))],
    "nonneg_modes": ["sample", "time"],
    "bootstraps": 1,
    "starts": 5,
    "search": "sequential",
    "rank_rule": "1se",
}


def match_factors(true_factors, factors):
    """Return the indices of the matched true and fitted components."""
    models = [[normalize_columns(factor)[0] for factor in model] for model in (true_factors, factors)]
    return match_components(compute_congruence(*models))


def score_members(true_members, members, matching):
    """Score (feature, component) memberships. Those of a missed or spurious component count as errors."""
    hit_count = np.count_nonzero(true_members[:, matching[0]] & members[:, matching[1]])
    true_count, listed_count = np.count_nonzero(true_members), np.count_nonzero(members)
    return {
        "false_share": (listed_count - hit_count) / max(listed_count, 1),
        "recall": hit_count / true_count,
        "f1": 2 * hit_count / (true_count + listed_count),
    }


def compute_pair_f1(true_members, members):
    """The F1 of Blaskowski et al. (after Saelens et al. 2018), which counts the components that two features share."""
    true, fitted = (np.triu(m.astype(np.float32) @ m.T.astype(np.float32), 1) for m in (true_members, members))
    if not (shared := np.minimum(true, fitted)).any():
        return 0.0
    precision, recall = (np.mean(shared[counts > 0] / counts[counts > 0], dtype=float) for counts in (fitted, true))
    return 2 * precision * recall / (precision + recall)


def apply_peer_rules(tensor, nonneg_modes=()):
    """Return the highest rank up to 12 with a core consistency of 50 or more, and the training error's elbow."""
    from kneed import KneeLocator
    from tlviz.model_evaluation import core_consistency

    ranks, errors, consistent_ranks = range(1, 13), [], [1]
    with warnings.catch_warnings(action="ignore"):
        for rank in ranks:
            estimator = rankpick.SparseCP(
                rank, [0] * tensor.ndim, nonneg_modes, tol=1e-4, n_iter_max=200, random_state=0
            )
            cp = estimator.fit_transform(tensor)
            errors.append(estimator.loss_[-1])
            if core_consistency(cp, np.where(np.isnan(tensor), tensorly.cp_to_tensor(cp), tensor)) >= 50:
                consistent_ranks.append(rank)
        elbow = KneeLocator(list(ranks), errors, curve="convex", direction="decreasing").elbow
    return {"core": max(consistent_ranks), "elbow": int(elbow or 0)}


def get_rank_by_rule(grid):
    return {choice["rank_rule"]: choice["rank"] for choice in grid.alternatives if choice["se"] == "best"}


def score_run(dataset, true_factors, options, **settings):
    """Run with defaults, and score the components that are reported as results."""
    model = fit_model(dataset, **settings)
    matching = match_factors(true_factors, [factor[:, model.robust] for factor in model.factors])
    return {
        "shape": model.values.shape,
        "true": true_factors[0].shape[1],
        "rank": model.rank,
        "results": int(model.robust.sum()),
        "1se": get_rank_by_rule(model.search)["1se"],
        **(apply_peer_rules(model.values) if options.peers else {}),
        **score_members(true_factors[0] != 0, model.members[:, model.robust], matching),
    }


def summarize_recovery(trials):
    for rule in trials.filter(items=["results", "rank", "1se", "core", "elbow"]):
        is_exact = trials[rule] == trials.true
        yield f"{rule}: exact in {is_exact.sum()} of {len(trials)} (SE {is_exact.sem() * len(trials):.1f})"
    yield f"More results than were planted: {(trials.results > trials.true).sum()}"
    yield (
        f"Members: mean false share {trials.false_share.mean():.3f} (SE {trials.false_share.sem():.3f}, "
        f"worst {trials.false_share.max():.2f}), median F1 {trials.f1.median():.3f}, "
        f"mean recall {trials.recall.mean():.3f} (SE {trials.recall.sem():.3f})"
    )


def run_realistic_trial(case, seed, options):
    simulation = make_realistic(seed)
    dataset = rankpick.load(simulation.dataset.values, preprocess={"transform": "log2cpm", "center": True})
    return score_run(dataset, simulation.factors, options)


def run_planted_trial(case, seed, options, even=True):
    """Sparse components in white noise. Every third tensor lacks a tenth of its libraries."""
    rng = np.random.default_rng([seed, 1])
    shape, rank = draw_shape(rng), int(rng.integers(2, 9))
    density, noise, missing = rng.uniform(0.05, 0.4), rng.uniform(0.3, 2), 0.1 if seed % 3 == 0 else 0.0
    simulation = make_planted(shape, rank, density=density, noise=noise, missing=missing, even=even, seed=seed)
    return score_run(simulation.dataset.values, simulation.factors, options)


def run_few_samples_trial(case, seed, options):
    simulation = make_planted((500, 4 + seed % 2, 8), 2 + seed // 2 % 2, noise=0.7, seed=seed)
    return score_run(simulation.dataset.values, simulation.factors, options)


def run_gross_value_trial(case, seed, options):
    simulation = make_planted((500, 16, 6), 3, noise=0.7, seed=seed)
    values = simulation.dataset.values
    values.flat[np.random.default_rng(seed).integers(values.size)] = -999
    return score_run(values, simulation.factors, options)


def run_coral_example_trial(case, seed, options):
    dataset, settings = load_params(yaml.safe_load((CHECKOUT / "params" / "coral_sim.yml").read_text()))
    return score_run(dataset, make_coral_like().factors, options, **settings | {"seed": seed})


def run_paper_trial(case, seed, options):
    """The simulation of Blaskowski et al. 2025, with its grid and five starts. F1 is the mean over the replicates."""
    simulation = make_replicated(seed)
    if (simulation.dataset.values.size <= MAX_SMALL_CELLS) != (case == "small"):
        return []
    grid = rankpick.search(simulation.dataset, **PAPER_SETTINGS | SERIAL)
    selection, replicates = rankpick.select(grid), np.split(simulation.dataset.values, 3, axis=1)
    f1 = pd.Series(0.0, PAPER_SETTINGS["lambdas"])
    for values in replicates:
        estimator = rankpick.SparseCP(selection.rank, [0, 0, 0], [1, 2], random_state=seed, n_initializations=5)
        estimator.set_params(weight_penalty=grid.settings.weight_penalty, race_starts=True).fit(values)
        estimator.set_params(init=estimator.warm_start_, n_initializations=1)
        for lam in f1.index:
            members = estimator.set_params(lambdas=[lam, 0, 0]).fit(values).factors_[0] != 0
            f1[lam] += compute_pair_f1(simulation.factors[0] != 0, members) / len(replicates)
    return {
        "true": simulation.factors[0].shape[1],
        **get_rank_by_rule(grid),
        **(apply_peer_rules(np.mean(replicates, axis=0), [1, 2]) if options.peers else {}),
        "within_twofold": any(best / 2 <= selection.lam <= best * 2 for best in f1.index[f1 == f1.max()]),
        "f1": f1[selection.lam],
        "best_f1": f1.max(),
    }


def summarize_paper(trials):
    for rule in trials.filter(items=["stable", "1se", "min", "core", "elbow"]):
        errors = (trials[rule] - trials.true).abs()
        yield f"{rule}: rank exact in {(errors == 0).sum()} of {len(trials)}, within one in {(errors <= 1).sum()}"
    yield f"λ within twofold of the best-F1 value in {trials.within_twofold.sum()} of {len(trials)}"
    yield f"Median F1 {trials.f1.median():.3f}; at the best λ {trials.best_f1.median():.3f}"
