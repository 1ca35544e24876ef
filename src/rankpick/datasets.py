"""The built-in examples: three real tensors that ship with TensorLy, a simulated study and simulated spectra."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rankpick.io import Dataset, Regression
from rankpick.io.arrays import read_array
from rankpick.io.dataset import Measurements, find_sample_axis
from rankpick.utils.labels import make_numbered_labels

__all__ = ["Simulation", "make_coral_like", "make_spectra", "read_example"]

_CONSTITUENTS, _BANDS = 5, 4  # of simulated spectra; bands per constituent

# Values, each mode with its labels (features first, samples second), groups, and credit.
_Example = tuple[np.ndarray, dict[str, Sequence[Any]], Sequence[str] | None, str]


@dataclass(frozen=True)
class Simulation:
    """A `dataset` and its true `factors`, one (mode length, rank) matrix per mode."""

    dataset: Dataset
    factors: list[np.ndarray]


def reconstruct_tensor(factors: list[np.ndarray]) -> np.ndarray:
    operands = [operand for axis, factor in enumerate(factors, start=1) for operand in (factor, [axis, 0])]
    return np.ascontiguousarray(np.einsum(*operands, range(1, len(factors) + 1), optimize=True))


def add_noise(signal: np.ndarray, ratio: float, rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal(signal.shape)
    return signal + noise * (ratio * np.linalg.norm(signal) / np.linalg.norm(noise))


def draw_sparse_loadings(features: int, rank: int, density: float, rng: np.random.Generator) -> np.ndarray:
    loadings = np.zeros((features, rank))
    members = max(2, round(density * features))
    for column in loadings.T:
        column[rng.choice(features, members, replace=False)] = rng.uniform(0.5, 1.5, members)
    return loadings


def make_coral_like(
    genes: int = 1500, colonies: int = 10, rank: int = 5, *, baselines: float = 0.0, seed: int = 0
) -> Simulation:
    """Simulate three species of `colonies` colonies each at four time points, with 4% of the libraries missing.

    Each component is a set of genes that rise together, at their own season, by an amount that differs
    between species and colonies. `baselines` is the size of an added level for each gene in each species.
    """
    rng = np.random.default_rng(seed)
    species = np.repeat(np.arange(3), colonies)
    seasons = rng.uniform(0.3, 1.0, (4, rank)) * (rng.random((4, rank)) < 0.5)
    seasons[np.arange(rank) % 4, np.arange(rank)] = 1.0
    responses = rng.uniform(0.6, 1.4, (3, rank))[species] * rng.gamma(3.0, 1 / 3, (len(species), rank))
    factors = [draw_sparse_loadings(genes, rank, 0.1, rng), responses, seasons]
    values = add_noise(reconstruct_tensor(factors), 0.7, rng)
    levels = rng.gamma(4.0, 0.25, (genes, 1)) * rng.gamma(16.0, 1 / 16, (genes, 3))
    values += baselines * levels[:, species, None]
    missing_indices = rng.choice(len(species), round(0.16 * len(species)), replace=False)
    values[:, missing_indices, rng.integers(4, size=len(missing_indices))] = np.nan
    names = tuple(name for letter in "ABC" for name in make_numbered_labels(letter, colonies))
    dataset = Dataset(
        values,
        ("gene", "colony", "time"),
        (make_numbered_labels("gene", genes), names, make_numbered_labels("TP", 4)),
        sample_axis=1,
        samples=names,
        groups=tuple(f"species {name[0]}" for name in names),
        credit=f"Simulated, with {rank} planted components.",
    )
    return Simulation(dataset, factors)


def make_spectra(samples: int = 80, wavelengths: int = 351, responses: int = 1, seed: int = 0) -> Regression:
    """Simulate near-infrared spectra of five constituents and a varying baseline: six sources of variation.

    The responses are the first constituents' concentrations, with the error of a reference assay.
    """
    rng = np.random.default_rng(seed)
    nanometers = np.linspace(1100, 2500, wavelengths)
    centers, widths, heights = (
        rng.uniform(low, high, (_CONSTITUENTS, _BANDS, 1)) for low, high in ((1200, 2400), (30, 120), (0.2, 1))
    )
    pure = (heights * np.exp(-0.5 * ((nanometers - centers) / widths) ** 2)).sum(axis=1)
    percent = rng.uniform(5, 20, (samples, _CONSTITUENTS))
    baseline = rng.normal(0.3, 0.03, (samples, 1))
    absorbance = percent / 100 @ pure + baseline + rng.normal(0, 0.002, (samples, wavelengths))
    assayed = (percent + rng.normal(0, 0.3, percent.shape))[:, :responses]
    return Regression(
        absorbance,
        np.ascontiguousarray(assayed),
        tuple(f"{wavelength:g} nm" for wavelength in nanometers),
        tuple(f"constituent {letter} (%)" for letter in "ABCDE"[:responses]),
        tuple(f"mixture {row + 1}" for row in range(samples)),
        units=("%",) * responses,
        credit="The spectra are simulated from five constituents and a baseline.",
    )


def _format_ticks(ticks: Iterable[float]) -> list[str]:
    return [f"{tick:.4g}" for tick in ticks]


def _load_covid19() -> _Example:
    from tensorly.datasets import load_covid19_serology

    study = load_covid19_serology()
    states, antigens, receptors = study.ticks
    return (
        np.transpose(study.tensor, (2, 0, 1)),
        {"receptor": receptors, "sample": make_numbered_labels("sample", len(states)), "antigen": antigens},
        states,
        "COVID-19 systems serology from Zohar et al. 2020 (Cell 183, 1508–1519), as arranged by Tan et al. "
        "2021 (Molecular Systems Biology 17, e10243) and distributed with TensorLy.",
    )


def _load_il2() -> _Example:
    from tensorly.datasets import load_IL2data

    study = load_IL2data()
    ligands, times, doses, cells = study.ticks
    return (
        np.transpose(study.tensor, (3, 0, 1, 2)),
        {"cell": cells, "ligand": ligands, "time": _format_ticks(times), "dose": _format_ticks(doses)},
        None,
        "Responses to IL-2 muteins from Orcutt-Jahns et al. 2021 (bioRxiv), distributed with TensorLy.",
    )


def _load_kinetic() -> _Example:
    from tensorly.datasets import load_kinetic

    study = load_kinetic()
    samples, emissions, excitations, times = study.ticks
    return (
        np.where(study.missing_values_position, np.nan, study.tensor).swapaxes(0, 1),
        {"emission": emissions, "sample": samples, "excitation": excitations, "time": _format_ticks(times)},
        None,
        "Fluorescence kinetics of catecholamines from Nikolajsen et al. 2003 (Analytica Chimica Acta 475, "
        "137–150), distributed with TensorLy.",
    )


def _load_coral_sim() -> _Example:
    study = make_coral_like().dataset
    return study.values, dict(zip(study.modes, study.labels, strict=True)), study.groups, study.credit


_EXAMPLES = {"covid19": _load_covid19, "il2": _load_il2, "kinetic": _load_kinetic, "coral_sim": _load_coral_sim}


def read_example(name: str, sample_mode: str | None) -> Measurements:
    """Return the raw measurements of the built-in example `name`."""
    values, axes, groups, credit = _EXAMPLES[name]()
    modes, labels = list(axes), list(axes.values())
    if find_sample_axis(modes, sample_mode) != 1:
        groups = None  # they describe the second mode
    measurements = read_array(values, sample_mode, f"example {name}", modes=modes, labels=labels, groups=groups)
    return replace(measurements, credit=credit)
