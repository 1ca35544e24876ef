"""Write the simulated tables of params/multiomics_sim.yml."""

from pathlib import Path

import numpy as np
import pandas as pd

DIRECTORY = Path(__file__).parents[1] / "params" / "multiomics_sim"
SUBJECT_COUNT, DAYS = 24, [0, 1, 3, 7]
# Components: a response to treatment, a level that follows body mass index, and a late change in metabolites.
PROFILES = np.array([[0, 1, 0], [0.6, 1, 0.1], [1.4, 1, 0.6], [0.7, 1, 1.6]])


def make_loadings(rng: np.random.Generator, feature_count: int, member_counts: list[int]) -> np.ndarray:
    """Return (feature_count, 3) loadings, with each component's members in consecutive rows."""
    components = np.repeat([0, 1, 2, -1], [*member_counts, feature_count - sum(member_counts)])
    sizes = rng.uniform(0.7, 1.3, feature_count) * rng.choice([-1, 1], feature_count, p=[0.3, 0.7])
    return sizes[:, None] * (components[:, None] == np.arange(3))


def write_example(directory: Path, seed: int = 0) -> None:
    """Write gene counts, metabolite intensities that lack four subjects, a protein matrix, and the covariates."""
    rng = np.random.default_rng(seed)
    subjects = pd.Index([f"S{number:02}" for number in range(1, SUBJECT_COUNT + 1)], name="subject")
    is_treated, bmi = np.arange(SUBJECT_COUNT) % 2, rng.normal(26, 4, SUBJECT_COUNT).round(1)
    scores = np.c_[is_treated, (bmi - 26) / 6, np.zeros(SUBJECT_COUNT)]
    scores += rng.normal(0, [0.2, 0.3, 0.7], scores.shape)
    libraries = pd.MultiIndex.from_product([subjects, DAYS], names=["subject", "day"])
    design = (scores[:, None] * PROFILES).reshape(len(libraries), 3)

    def simulate(prefix: str, design: np.ndarray, loadings: np.ndarray, level: float) -> pd.DataFrame:
        log_values = design @ loadings.T + rng.normal(level, 1, len(loadings))
        names = [f"{prefix}{number:03}" for number in range(1, len(loadings) + 1)]
        return pd.DataFrame(2 ** rng.normal(log_values, 0.35), columns=names)

    depths = rng.lognormal(0, 0.3, (len(libraries), 1))
    genes = simulate("gene", design, make_loadings(rng, 300, [30, 30, 0]), 7) * depths
    genes = genes.apply(rng.poisson).set_axis(libraries)
    metabolites = simulate("met", design, make_loadings(rng, 60, [10, 0, 12]), 14).set_axis(libraries)
    proteins = simulate("protein", scores, make_loadings(rng, 40, [0, 8, 0]), 5).set_axis(subjects)
    directory.mkdir(exist_ok=True)
    genes.to_csv(directory / "genes.csv")
    metabolites.drop(subjects[-4:]).round().astype(int).to_csv(directory / "metabolites.csv")
    proteins.to_csv(directory / "proteins.csv", float_format="%.2f")
    covariates = {"arm": np.where(is_treated, "treated", "placebo"), "bmi": bmi}
    pd.DataFrame(covariates, subjects).to_csv(directory / "subjects.csv")


if __name__ == "__main__":
    write_example(DIRECTORY)
