"""The partition of the data's variation among the terms of the study design, as in ASCA.

Each p-value comes from a quadratic form in a Gram matrix between samples. The matrices are U-centered (Székely and
Rizzo), which cancels each sample's own noise, so that unequal variances and dropout do not pass for an effect.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from rankpick.context import Context
from rankpick.context.comparisons import MAX_INTERACTION_COLUMNS, CovariateTester, average_visits
from rankpick.context.covariates import MIN_SAMPLE_COUNT, encode_covariate, get_course_mode, get_other_modes
from rankpick.context.permutation import (
    PERMUTATION_COUNT,
    average_rows,
    compute_basis,
    compute_q_values,
    compute_tail_share,
    make_permutations,
    residualize,
)
from rankpick.diagnostics import RefitResult
from rankpick.interpretation.scores import compute_score_arrays
from rankpick.interpretation.wording import SIGNIFICANCE_LEVEL, format_mode, format_q_value
from rankpick.io import BlockDataset, Dataset
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_list

_MIN_VARIANCE_SHARE, _MIN_CAPTURED_SHARE = 0.01, 0.5
_COLUMNS = {
    **{"term": str, "variance_share": float, "p": float, "q": float, "captured_share": float},
    **{"chance_share": float, "residual_p": float, "kind": str},
}


def design_effects(source: Dataset | BlockDataset | RefitResult, context: Context) -> pd.DataFrame:
    """Split the variation of the transformed data among time, samples, each covariate and each covariate × time.

    Parameters
    ----------
    source : Dataset, BlockDataset or RefitResult
        A dataset needs no fit, and gives no `captured_share`.
    context : Context

    Returns
    -------
    DataFrame with a row per term
        `variance_share` is of the variation about each feature's mean, after `remove` and `center: group`. Covariates
        are taken one at a time, so the shares of correlated ones overlap. `p` permutes independent units, and `q` is
        corrected over the table. `captured_share` is the part of the term's noise-free effect that the results
        reproduce, and NaN where centering removes the term or no effect is estimated. `chance_share` is the part
        of `variance_share` that noise alone would give. `residual_p` tests a significant term again in the data minus
        the results. `kind` is "time", "sample", "covariate" or "interaction". Each `block` has its own rows.
    """
    context.require_dataset(source if isinstance(source, Dataset | BlockDataset) else source.dataset)
    models = {} if isinstance(source, Dataset | BlockDataset) else source.blocks
    tables = [_make_effect_table(models.get(name), view).assign(block=name) for name, view in context.blocks.items()]
    return pd.concat(tables, ignore_index=True)


def _make_effect_table(model: RefitResult | None, context: Context) -> pd.DataFrame:
    dataset, covariates, mode = context.dataset, context.covariates, get_course_mode(context.dataset)
    data = dataset.values.reshape(len(dataset.values), -1).T
    fitted = np.zeros_like(data)
    if model:
        scores = compute_score_arrays(model, context, restore_centering=False)[1]
        fitted = np.nan_to_num(scores) * model.robust @ model.factors[0].T * model.feature_scales
    tests = [(format_mode(mode), "time", mode)]
    for name in [*covariates.tested, *covariates.removed]:
        if name not in covariates.removed:  # removing a covariate's levels leaves its differences in course
            tests.append((name, "covariate", name))
        if name in covariates.by_sample:
            tests.append((f"{name} × {format_mode(mode)}", "interaction", name))
    partition = _Partition(data, fitted, context)
    rows: list[dict[str, Any]] = [
        {"term": term, "kind": kind, "name": name, **partition.test(kind, name)} for term, kind, name in tests
    ]
    levels = {row["name"]: row["p"] for row in rows if row["kind"] == "covariate" and "p" in row}
    levels = {name: p for name, p in levels.items() if name in covariates.by_sample}
    sample_term = format_mode(dataset.modes[dataset.sample_axis])
    rows.insert(1, {"term": sample_term, "kind": "sample", **partition.test_samples(levels)})
    rows = [row for row in rows if "p" in row]
    table = pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
    table["q"] = compute_q_values(table.p)
    if model and len(significant := table.index[(table.q < SIGNIFICANCE_LEVEL) & (table.kind != "sample")]):
        partition = _Partition(data, fitted, context, subtract=True)
        for index in significant:
            table.loc[index, "residual_p"] = partition.test(rows[index]["kind"], rows[index]["name"]).get("p", 1.0)
    center = dataset.preprocess.center
    is_centered = (table.kind == "time") & (center == "across_samples")
    is_centered |= ((table.kind == "sample") | table.term.isin(levels)) & (center == "within_sample")
    table["captured_share"] = table.captured_share.mask(is_centered | (model is None))
    return table


def find_missed_effects(effects: pd.DataFrame) -> list[Finding]:
    """Return a finding if the results capture less than half of a significant term of `design_effects`.

    Terms with less than 1% of the variation are ignored, as are those that are no longer
    significant once the results are subtracted, and each sample's own level.
    """
    missed = effects[
        (effects.q < SIGNIFICANCE_LEVEL)
        & (effects.variance_share >= _MIN_VARIANCE_SHARE)
        & (effects.captured_share < _MIN_CAPTURED_SHARE)
        & (effects.residual_p < SIGNIFICANCE_LEVEL)
    ]
    if missed.empty:
        return []
    terms = [
        f"{row.term}{row.block and f' in {row.block}'} ({row.variance_share:.0%} of the variation, "
        f"q = {format_q_value(row.q)}; {row.captured_share:.0%} captured)"
        for row in missed.sort_values("variance_share", ascending=False).itertuples()
    ]
    message = f"The data hold effects that the results miss, wholly or mostly: {format_list(terms, max_items=4)}."
    advice = (
        "Do not read their absence from the results as no effect. Try a smaller `final_lambda`, which shrinks weak "
        "components less, or a higher `final_rank`, or test them feature by feature."
    )
    return [Finding("missed_effect", message, advice, "caution")]


def _center_gram(gram: np.ndarray) -> np.ndarray:
    """U-center a Gram matrix: remove its diagonal, and additive row and column effects from the rest."""
    size, gram = len(gram), gram - np.diag(np.diag(gram))
    if size < MIN_SAMPLE_COUNT:
        return np.zeros_like(gram)
    sums = gram.sum(axis=0) / (size - 2)
    gram += sums.sum() / (size - 1) - sums - sums[:, None]
    return gram - np.diag(np.diag(gram))


def _fill_missing(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Replace NaN by the column's mean over the rows with the same code, or else over all rows."""
    for groups in (codes, np.zeros_like(codes)):
        if np.isnan(values).any():
            values = np.where(np.isnan(values), average_rows(values, groups)[groups], values)
    return np.nan_to_num(values)


class _Partition:
    """Residuals of the data and the results, side by side in each matrix, with a row per observed sample and time.

    A test returns its columns of `design_effects`, or an empty dict if the term cannot be tested.
    """

    def __init__(self, data: np.ndarray, fitted: np.ndarray, context: Context, *, subtract: bool = False) -> None:
        """`data` and `fitted` are libraries × features. With `subtract`, their difference is partitioned."""
        self.context, self.tester, dataset = context, CovariateTester(context), context.dataset
        data, fitted = self._arrange(data), self._arrange(fitted + 0 * data)
        self.observed = ~np.isnan(data).all(axis=2)
        self.samples, self.times = np.nonzero(self.observed)
        data, fitted = (_fill_missing(values[self.observed], self.times) for values in (data, fitted))
        if dataset.preprocess.scale:
            scales = np.where((spreads := data.std(axis=0)) > 1e-12 * np.abs(data).max(axis=0), spreads, np.inf)
            data, fitted = data / scales, fitted / scales
        data -= data.mean(axis=0) + subtract * (fitted - fitted.mean(axis=0))
        if data.shape[1] > len(data):  # rotate to the row space of the data, which keeps all inner products with them
            eigenvalues, vectors = np.linalg.eigh(data @ data.T)
            kept = eigenvalues > 1e-12 * eigenvalues[-1]
            roots, vectors = np.sqrt(eigenvalues[kept]), vectors[:, kept]
            data, fitted = vectors * roots, fitted @ data.T @ vectors / roots
        self.width, both = data.shape[1], np.c_[data, fitted]
        self.removed = np.hstack([data[:, :0], *map(self._encode, context.covariates.removed)])
        self.time_design = np.eye(self.observed.shape[1])[self.times]
        self.total = (residualize(data, self.removed, np.zeros_like(self.times))[0] ** 2).sum()
        self.given_sample, self.given_sample_df = residualize(both, self.removed, self.samples)
        self.given_time, time_df = residualize(both, self.removed, self.times)
        self.given_both, self.given_both_df = residualize(both, np.c_[self.removed, self.time_design], self.samples)
        within_squares, total_squares = (
            (part[:, : self.width] ** 2).sum() for part in (self.given_both, self.given_time)
        )
        self.within_error = within_squares, self.given_both_df
        self.between_error = total_squares - within_squares, time_df - self.given_both_df
        self.permutation_count = PERMUTATION_COUNT if len(self.observed) <= 100 else PERMUTATION_COUNT // 10

    def _arrange(self, values: np.ndarray) -> np.ndarray:
        """Convert libraries × columns to samples × times × columns. Further modes join the columns."""
        dataset, visits = self.context.dataset, average_visits(values, self.context)
        if not (modes := get_other_modes(dataset)):
            return visits
        visits = visits.reshape(len(visits), *(len(dataset.labels[dataset.modes.index(mode)]) for mode in modes), -1)
        visits = np.moveaxis(visits, 1 + modes.index(get_course_mode(dataset)), 1)
        return visits.reshape(*visits.shape[:2], -1)

    def _encode(self, name: str) -> np.ndarray:
        """Return a covariate's design for each row, with missing values at the mean."""
        design = encode_covariate(self.context.get_library_covariate(name), ranked=False)
        cells = self._arrange(design)[self.observed].reshape(-1, design.shape[1])
        rows = average_rows(cells, np.arange(len(cells)) // (len(cells) // len(self.times)))
        return _fill_missing(rows, np.zeros_like(self.times))

    def _pad(self, rows: np.ndarray) -> np.ndarray:
        """Convert a matrix with a row per observed sample and time to samples × times × columns, with zeros."""
        padded = np.zeros((*self.observed.shape, rows.shape[1]))
        padded[self.observed] = rows
        return padded

    @cached_property
    def level_gram(self) -> np.ndarray:
        means = self._pad(self.given_time[:, : self.width]).sum(axis=1) / self.observed.sum(axis=1)[:, None].clip(1)
        return means @ means.T

    @cached_property
    def change_grams(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each time, the indices of its rows and the U-centered Gram matrix of their within-sample residuals."""
        rows = [np.flatnonzero(self.times == time) for time in np.unique(self.times)]
        residuals = self.given_both[:, : self.width]
        return [(indices, _center_gram(residuals[indices] @ residuals[indices].T)) for indices in rows]

    @cached_property
    def change_gram(self) -> np.ndarray:
        return self._sum_change_grams(np.ones((len(self.times), 1)))

    def _sum_change_grams(self, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((len(self.observed), len(self.observed)))
        for rows, gram in self.change_grams:
            total[np.ix_(self.samples[rows], self.samples[rows])] += gram * (weights[rows] @ weights[rows].T)
        return total

    def _summarize(self, effect: np.ndarray, df: int, p: float | None, error: tuple[float, int]) -> dict[str, float]:
        """Summarize a term from the projection `effect`, and the sum of squares and df of its `error` stratum."""
        if p is None or df < 1 or error[1] < 1 or self.total <= 0:
            return {}
        data, fitted = effect[:, : self.width], effect[:, self.width :]
        squares = (data**2).sum()
        noise_free = squares - df * error[0] / error[1]
        captured = np.clip((data * fitted).sum() / noise_free, 0, 1) if noise_free > 1e-12 * self.total else np.nan
        chance_share = (squares - noise_free) / self.total
        return {
            "variance_share": squares / self.total,
            "p": p,
            "captured_share": captured,
            "chance_share": chance_share,
        }

    def _summarize_projection(
        self, effect: np.ndarray, p: float | None, stratum: tuple[float, int]
    ) -> dict[str, float]:
        """Summarize a term from its coordinates in an orthonormal basis. Its error is the rest of `stratum`."""
        error = stratum[0] - (effect[:, : self.width] ** 2).sum(), stratum[1] - len(effect)
        return self._summarize(effect, len(effect), p, error)

    def _flip_units(self, gram: np.ndarray) -> float:
        """Return the p-value of the sum of a Gram matrix of samples, by flipping the signs of independent units."""
        units = self.context.covariates.units
        gram = average_rows(average_rows(gram, units).T, units)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (self.permutation_count + 1, len(gram)))
        signs[0] = 1
        return compute_tail_share(np.vecdot(signs @ gram, signs))

    def _permute_units(self, name: str, gram: np.ndarray) -> float | None:
        """Return the p-value of a covariate's quadratic form in a Gram matrix of samples."""
        design = encode_covariate(self.context.covariates.by_sample[name], ranked=False)
        tester = CovariateTester(self.context, name) if name in self.context.covariates.removed else self.tester
        rows, strata = tester.assign_rows(design[:, None])
        known = ~np.isnan(design[:, 0]) & self.observed.any(axis=1)
        kept, rows = np.unique(rows[known], return_inverse=True)
        if len(kept) < MIN_SAMPLE_COUNT:
            return None
        gram = _center_gram(average_rows(average_rows(gram[np.ix_(known, known)], rows).T, rows))
        design = average_rows(design[known], rows)
        orders = make_permutations(tuple(strata[kept].tolist()), self.permutation_count)
        basis = compute_basis(residualize(design, design[:, :0], strata[kept])[0])
        chunks = (basis.T.take(chunk, axis=1) for chunk in np.array_split(orders, 20))  # each fits the CPU cache
        return compute_tail_share(np.concatenate([np.vecdot(chunk @ gram, chunk).sum(axis=0) for chunk in chunks]))

    def test(self, kind: str, name: str) -> dict[str, float]:
        """Test time, the covariate `name`, or its interaction with time."""
        if kind == "time":
            changes = self._pad(self.given_sample[:, : self.width]).reshape(len(self.observed), -1)
            effect, df = self.given_sample - self.given_both, self.given_sample_df - self.given_both_df
            return self._summarize(effect, df, self._flip_units(changes @ changes.T), self.within_error)
        design = self._encode(name)
        if kind == "covariate" and name in self.context.covariates.by_sample:
            basis = compute_basis(residualize(design, self.removed, self.times)[0])
            p = self._permute_units(name, self.level_gram)
            return self._summarize_projection(basis.T @ self.given_time, p, self.between_error)
        if kind == "interaction":
            if design.shape[1] * self.time_design.shape[1] > MAX_INTERACTION_COLUMNS:
                return {}
            design = (design[:, :, None] * self.time_design[:, None]).reshape(len(design), -1)
        basis = compute_basis(residualize(design, np.c_[self.removed, self.time_design], self.samples)[0])
        if kind == "interaction":
            p = self._permute_units(name, self.change_gram)
        else:
            p = self._flip_units(self._sum_change_grams(basis))
        return self._summarize_projection(basis.T @ self.given_both, p, self.within_error)

    def test_samples(self, covariate_p_values: dict[str, float]) -> dict[str, float]:
        """Test the samples' own levels, after all covariates if they are few and otherwise the significant ones."""
        designs = {name: self._encode(name) for name in covariate_p_values}
        if sum(design.shape[1] for design in designs.values()) > len(self.observed) / 2:
            threshold = SIGNIFICANCE_LEVEL / len(designs)
            designs = {name: design for name, design in designs.items() if covariate_p_values[name] < threshold}
        residuals, df = residualize(self.given_time, np.hstack([self.removed, *designs.values()]), self.times)
        padded = self._pad(residuals[:, : self.width])
        grams, rng = padded @ padded.mT, np.random.default_rng(0)
        statistics = np.zeros(PERMUTATION_COUNT // 10 + 1)
        for gram in grams:  # without a level of its own, each of a sample's residuals could have either sign
            signs = np.r_[np.ones((1, len(gram))), rng.choice([-1.0, 1.0], (len(statistics) - 1, len(gram)))]
            statistics += np.vecdot(signs @ gram, signs)
        p = compute_tail_share(statistics)
        return self._summarize(residuals - self.given_both, df - self.given_both_df, p, self.within_error)
