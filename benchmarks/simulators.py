"""Simulated data with a known model, for tests and benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd

from rankpick.datasets import Simulation, add_noise, draw_sparse_loadings, reconstruct_tensor
from rankpick.io import Dataset
from rankpick.utils.labels import make_numbered_labels

_MODES = ("feature", "sample", "time")
_GENES, _SUBJECTS, _DAYS, _MODULE = 400, 24, (0, 1, 3, 7), 40  # of the simulated trial; genes per module
_MODULES = ("Simulated drug response", "Simulated early stress", "Simulated recovery")


def _scale_to_unit_rms(factor: np.ndarray) -> np.ndarray:
    return factor / np.sqrt((factor**2).mean(axis=0))


def make_planted(
    shape: tuple[int, ...],
    rank: int,
    *,
    density: float = 0.2,
    noise: float = 0.5,
    missing: float = 0.0,
    even: bool = True,
    seed: int = 0,
) -> Simulation:
    """Simulate sparse signed feature loadings of magnitude 0.5 to 1.5, and Gaussian loadings in the other modes.

    Parameters
    ----------
    shape : tuple of int
        (n_features, n_samples, n_times, ...).
    rank : int
    density : float
        The fraction of features in each component, which has at least two.
    noise : float
        The ratio of the noise norm to the signal norm.
    missing : float
        The fraction of libraries that are NaN.
    even : bool
        Give the components similar norms. Otherwise the weakest may be far below the noise.
    seed : int
    """
    rng = np.random.default_rng(seed)
    factors = [draw_sparse_loadings(shape[0], rank, density, rng) * rng.choice([-1, 1], (shape[0], rank))]
    factors += [rng.standard_normal((length, rank)) for length in shape[1:]]
    if even:
        factors[1:] = [_scale_to_unit_rms(factor) for factor in factors[1:]]
    values = add_noise(reconstruct_tensor(factors), noise, rng)
    columns = values.reshape(shape[0], -1)
    columns[:, rng.choice(columns.shape[1], round(missing * columns.shape[1]), replace=False)] = np.nan
    modes = (*_MODES, *make_numbered_labels("mode", len(shape))[3:])
    labels = tuple(make_numbered_labels(mode, length) for mode, length in zip(modes, shape, strict=True))
    return Simulation(Dataset(values, modes, labels, 1, labels[1]), factors)


def make_replicated(seed: int) -> Simulation:
    """Simulate a tensor in three noisy replicates, drawn as in the simulation of Blaskowski et al. 2025."""
    rng = np.random.default_rng(seed)
    shape, rank = rng.integers([10, 10, 10], [1001, 101, 101]), rng.integers(2, 11)
    factors = []
    for mode, length in enumerate(shape):
        factor = np.zeros((length, rank))
        while np.linalg.matrix_rank(factor) < rank:
            present = rng.random(factor.shape) < rng.random()
            factor = rng.uniform(-1 if mode == 0 else 0, 1, factor.shape) * present
        factors.append(factor)
    signal, ratio = reconstruct_tensor(factors), 10 ** rng.uniform(-1, 1)
    copies = np.zeros((3, *signal.shape))
    for copy in copies:
        copy[signal != 0] = add_noise(signal[signal != 0], ratio, rng)
    values = np.concatenate(copies, axis=1)
    labels = tuple(make_numbered_labels(mode, length) for mode, length in zip(_MODES, values.shape, strict=True))
    replicates = tuple(np.repeat(["A", "B", "C"], shape[1]).tolist())
    return Simulation(Dataset(values, _MODES, labels, 1, labels[1][: shape[1]] * 3, replicates), factors)


def make_realistic(seed: int) -> Simulation:
    """Simulate counts of genes × subjects × times with 2 to 5 planted components and realistic nuisance variation.

    Each gene has its own level in each subject, 20 dense factors vary from library to library, depths differ, the
    counts are negative binomial, and 5% of the libraries are missing. `factors` are on the log₂ scale.
    """
    rng = np.random.default_rng([seed, 3])
    genes = round(np.exp(rng.uniform(np.log(200), np.log(2000))))
    subjects, times, rank = rng.integers([12, 4, 2], [41, 11, 6])
    loadings = np.hstack([draw_sparse_loadings(genes, 1, rng.uniform(0.05, 0.2), rng) for _ in range(rank)])
    loadings *= rng.choice([-1, 1], loadings.shape) * rng.uniform(0.5, 1, rank)
    scores = rng.normal(rng.uniform(0, 1, rank), 1, (subjects, rank))
    periods, phases = rng.uniform(0.25, 1.25, rank), rng.random(rank)
    profiles = np.cos(2 * np.pi * (np.linspace(0, 1, times)[:, None] * periods + phases))
    factors = [loadings, *(_scale_to_unit_rms(factor) for factor in (scores, profiles))]
    levels = rng.normal(0, rng.uniform(0.1, 0.5), (genes, subjects, 1))
    background = rng.standard_normal((genes, 20)) * rng.uniform(0.1, 0.25) / np.sqrt(np.arange(1, 21))
    shifts = (
        reconstruct_tensor(factors) + levels + np.tensordot(background, rng.standard_normal((20, subjects, times)), 1)
    )
    means = rng.lognormal(4, 1.3, (genes, 1, 1)) * rng.lognormal(0, 0.4, (subjects, times)) * 2**shifts
    dispersion = 0.1
    counts = rng.poisson(means * rng.gamma(1 / dispersion, dispersion, means.shape)).astype(float)
    missing_indices = rng.choice(subjects * times, round(0.05 * subjects * times), replace=False)
    counts.reshape(genes, -1)[:, missing_indices] = np.nan
    labels = tuple(make_numbered_labels(mode, length) for mode, length in zip(_MODES, counts.shape, strict=True))
    return Simulation(Dataset(counts, _MODES, labels, 1, labels[1]), factors)


def write_trial(directory: str | Path, seed: int = 0) -> None:
    """Write counts, a sample sheet, gene names and gene sets, with three planted modules of genes.

    The first rises by day 3 in the treated arm, the second by day 1, more so in older subjects, and the third by
    day 7 in everyone. Sex and RNA integrity affect nothing.
    """
    rng = np.random.default_rng(seed)
    treated, age = np.arange(_SUBJECTS) % 2 == 1, rng.integers(20, 70, _SUBJECTS)
    subjects = np.column_stack([treated, age / 45, np.ones(_SUBJECTS)]) + rng.normal(0, 0.2, (_SUBJECTS, 3))
    days = np.array([[0, 0.6, 1.6, 0.4], [0, 1.3, 0.3, 0], [-0.6, -0.4, 0.1, 0.9]]).T
    modules = rng.permutation(_GENES)[: 3 * _MODULE].reshape(3, _MODULE)
    genes = np.zeros((_GENES, 3))
    for column, module in zip(genes.T, modules, strict=True):
        column[module] = rng.uniform(0.7, 1.3, _MODULE) * np.where(np.arange(_MODULE) < 0.7 * _MODULE, 1, -1)
    change = np.einsum("gr,sr,tr->gst", genes, subjects, days).reshape(_GENES, -1)
    means = np.exp(rng.normal(4, 0.6, (_GENES, 1)) + rng.normal(0, 0.2, change.shape[1])) * 2**change
    counts = rng.poisson(means * rng.gamma(20, 1 / 20, means.shape))

    subject_ids = {"subject": [f"S{number + 1:02}" for number in range(_SUBJECTS)]}
    sheet = pd.DataFrame(subject_ids).assign(
        arm=np.where(treated, "treated", "control"), sex=rng.choice(["female", "male"], _SUBJECTS), age=age
    )
    sheet = sheet.merge(pd.DataFrame({"day": _DAYS}), how="cross")
    sheet.insert(0, "library", sheet.subject + "_d" + sheet.day.astype(str))
    sheet["rin"] = rng.uniform(6, 10, len(sheet)).round(1)
    ids = pd.Index([f"g{number + 1:03}" for number in range(_GENES)], name="gene")
    symbols = np.array([f"SIM{number + 1}" for number in range(_GENES)])
    sets = {name: [*module[:24], *rng.choice(_GENES, 8)] for name, module in zip(_MODULES, modules, strict=True)}
    sets[f"{_MODULES[0]}, core"] = list(modules[0, :12])
    sets |= {f"Random set {number + 1}": list(rng.choice(_GENES, rng.integers(12, 60))) for number in range(30)}

    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    sheet.to_csv(directory / "samples.csv", index=False)
    pd.DataFrame(counts, ids, sheet.library).to_csv(directory / "counts.csv")
    pd.DataFrame({"symbol": symbols}, ids).to_csv(directory / "genes.csv")
    lines = ["\t".join([name, "simulated", *symbols[np.unique(members)]]) for name, members in sets.items()]
    (directory / "pathways.gmt").write_text("\n".join(lines) + "\n")
