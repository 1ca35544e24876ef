"""Recovery of shared and block-specific components from several data types, beside MOFA2."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from common import fit_model, measure_cpu
from mofa import MIN_VARIANCE_SHARE, fit_mofa
from scipy.optimize import linear_sum_assignment
from simulation_studies import score_members

import rankpick

FEATURE_COUNTS = {"large": 2000, "medium": 200, "small": 20}
_MIN_MATCH = 0.8  # the cosine of the subject loadings above which a planted component counts as found


class BlockSimulation(NamedTuple):
    """Planted blocks. `values` are features × subjects (× times), with NaN for absent subjects."""

    values: dict[str, np.ndarray]
    members: dict[str, np.ndarray]  # features × components
    subject_loadings: np.ndarray
    is_active: np.ndarray  # blocks × components


def make_blocks(seed):
    """Plant one component in all three blocks, one in a pair, and one of its own in each of one to three blocks.

    The blocks' units are 1, 30 and 1,000 in random order. One block lacks a fifth of the subjects, and in every
    second study the medium block has no time mode.
    """
    rng = np.random.default_rng([seed, 20])
    subject_count, time_count = rng.integers([30, 4], [51, 7])
    single = np.eye(3, dtype=bool)
    is_active = np.column_stack(
        [np.ones(3, bool), ~single[rng.integers(3)], *rng.permutation(single)[: rng.integers(1, 4)]]
    )
    rank = is_active.shape[1]
    subjects, times = rng.normal(size=(subject_count, rank)), rng.normal(size=(time_count, rank)).cumsum(axis=0)
    times /= np.sqrt((times**2).mean(axis=0))
    units, incomplete_index = rng.permutation([1, 30, 1000]), rng.integers(3)
    values, members = {}, {}
    for index, (name, feature_count) in enumerate(FEATURE_COUNTS.items()):
        shape, member_count = (feature_count, rank), max(6, feature_count // 10)
        members[name] = rng.permuted(np.indices(shape)[0] < member_count, axis=0) & is_active[index]
        loadings = members[name] * rng.uniform(0.7, 1.5, shape) * rng.choice([-1, 1], shape)
        is_matrix = name == "medium" and seed % 2
        signal = loadings @ subjects.T if is_matrix else np.einsum("ir,jr,kr->ijk", loadings, subjects, times)
        baselines = rng.normal(8, 1, (feature_count, *[1] * (signal.ndim - 1)))
        values[name] = units[index] * (baselines + signal + rng.normal(0, rng.uniform(0.5, 1), signal.shape))
        if index == incomplete_index:
            values[name][:, rng.choice(subject_count, subject_count // 5, replace=False)] = np.nan
    return BlockSimulation(values, members, subjects, is_active)


def load_simulation(simulation):
    """Load each block from a table with a row per library."""
    blocks = {}
    for name, values in simulation.values.items():
        modes = ["feature", "subject", "day"][: values.ndim]
        labels = [[f"S{index}" for index in range(values.shape[1])], *map(range, values.shape[2:])]
        table = pd.DataFrame(values.reshape(len(values), -1).T, pd.MultiIndex.from_product(labels, names=modes[1:]))
        data = {"path": table.add_prefix(f"{name}_").dropna().reset_index(), "layout": "samples", "modes": modes}
        blocks[name] = {"data": data, "preprocess": {"transform": "none", "center": True}}
    return rankpick.load_blocks(blocks)


def score_assignment(simulation, subject_loadings, is_active):
    """Match components by their subject loadings. Return the matching, and how many have exactly the right blocks."""
    centered = [loadings - loadings.mean(axis=0) for loadings in (simulation.subject_loadings, subject_loadings)]
    true, fitted = (loadings / np.linalg.norm(loadings, axis=0) for loadings in centered)
    cosines = np.abs(true.T @ fitted)
    rows, columns = linear_sum_assignment(cosines, maximize=True)
    is_correct = (simulation.is_active[:, rows] == is_active[:, columns]).all(axis=0)
    return (rows, columns), int((is_correct & (cosines[rows, columns] > _MIN_MATCH)).sum())


def score_model(simulation, model):
    """Score the results of `model`. As for MOFA2, a component is active in a block if it explains 2% of it."""
    subjects = [f"S{index}" for index in range(len(simulation.subject_loadings))]
    loadings = model.loadings["subject"].loc[subjects].to_numpy()[:, model.robust]
    is_active = np.array([model.blocks[name].explained[model.robust] >= MIN_VARIANCE_SHARE for name in FEATURE_COUNTS])
    matching, assigned_count = score_assignment(simulation, loadings, is_active)
    row = {"results": int(model.robust.sum()), "assigned": assigned_count}
    for name, true_members in simulation.members.items():
        view = model.blocks[name]
        features = [int(label.rpartition("_")[2]) for label in view.labels[0]]
        scores = score_members(true_members[features], view.members[:, model.robust], matching)
        row |= {f"false_share_{name}": scores["false_share"], f"recall_{name}": scores["recall"]}
    return row


def score_mofa(simulation, seed):
    """MOFA2 has no time mode, so each view is subjects × (features × times), which keeps the planted rank."""
    views = [np.moveaxis(values, 1, 0).reshape(values.shape[1], -1) for values in simulation.values.values()]
    scores, _, is_active, seconds = fit_mofa([view - np.nanmean(view, axis=0) for view in views], seed)
    is_kept = is_active.any(axis=0)
    assigned_count = score_assignment(simulation, scores[:, is_kept], is_active[:, is_kept])[1]
    return {"mofa_results": int(is_kept.sum()), "mofa_assigned": assigned_count, "mofa_seconds": seconds}


def run_block_trial(case, seed, options):
    simulation = make_blocks(seed)
    model, seconds = measure_cpu(fit_model, load_simulation(simulation))
    row = score_model(simulation, model)
    mofa_row = score_mofa(simulation, seed) if options.peers else {}
    return {"true": simulation.is_active.shape[1], **row, "seconds": seconds, **mofa_row}


def summarize_blocks(trials):
    for method, prefix in (("rankpick", ""), ("MOFA2", "mofa_")):
        if f"{prefix}results" in trials:
            yield (
                f"{method}: count exact in {(trials[f'{prefix}results'] == trials.true).sum()} of {len(trials)}; "
                f"{trials[f'{prefix}assigned'].sum() / trials.true.sum():.1%} of planted components found in exactly "
                f"their blocks; median {trials[f'{prefix}seconds'].median():.1f} s"
            )
    for name in FEATURE_COUNTS:
        false_share, recall = trials[f"false_share_{name}"].mean(), trials[f"recall_{name}"].mean()
        yield f"Members of the {name} block: mean false share {false_share:.3f}, mean recall {recall:.3f}"
