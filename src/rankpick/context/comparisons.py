"""Tests of scores against one covariate, with independent units as the rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from rankpick.context.context import Context
from rankpick.context.covariates import MIN_SAMPLE_COUNT, encode_covariate, is_categorical
from rankpick.context.permutation import (
    MAX_PERMUTED_ROWS,
    average_rows,
    compute_basis,
    compute_means,
    compute_ranks,
    divide_or_zero,
    residualize,
    run_rank_sum_test,
    run_score_test,
)

MANN_WHITNEY, KRUSKAL_WALLIS, SPEARMAN = "Mann-Whitney", "Kruskal-Wallis", "Spearman"
WITHIN_TIMES, WITHIN_BATCHES = "ranks within times", "ranks within batches"
WEIGHTED, INTERACTION = "weighted score test", "interaction score test"
MAX_INTERACTION_COLUMNS = 200
_MAX_VARIANCE_RATIO = 1.5  # between the scores of two rows, for them to count as exchangeable


@dataclass(frozen=True)
class Comparison:
    """The result of one test. `levels` holds each category's effect on the ranks, and is None for numbers."""

    test: str
    n: int
    p: float
    effect_measure: str
    effect: float
    levels: pd.Series | None


def average_visits(values: np.ndarray, context: Context) -> np.ndarray:
    """Convert an array with a row per library to samples × occasions × …, averaging replicates."""
    samples, occasions = context.layout.sample_index.to_numpy(), context.layout.occasion.to_numpy()
    means = average_rows(values, samples * (occasions.max() + 1) + occasions)
    return means.reshape(samples.max() + 1, occasions.max() + 1, *values.shape[1:])


class CovariateTester:
    """Tests against the covariates of a context. Scores are indexed like `context.covariates.by_sample`.

    Tests are conditional on the removed covariates other than `exempt`. A method returns None if the covariate does not
    vary between enough comparable rows.
    """

    def __init__(self, context: Context, exempt: str = "") -> None:
        self.context, self.covariates = context, context.covariates
        by_sample = self.covariates.by_sample
        removed = [name for name in self.covariates.removed if name in by_sample and name != exempt]
        batches = [name for name in removed if is_categorical(by_sample[name])]
        self.removed_numbers = [name for name in removed if name not in batches]
        self.batches = np.zeros(len(by_sample), int)
        if batches:
            self.batches = by_sample.groupby(batches, observed=True, dropna=False).ngroup().to_numpy()
        # A unit is only compared with units that are spread over the batches in the same way.
        unit_batches = average_rows(np.eye(self.batches.max() + 1)[self.batches], self.covariates.units)
        self.unit_batches = np.unique(unit_batches, axis=0, return_inverse=True)[1]
        self._designs: dict[str, np.ndarray] = {}

    def average_entries(self, values: np.ndarray) -> np.ndarray:
        """Average the replicates in an array with a row per entry of the sample mode."""
        return average_rows(values, pd.factorize(np.array(self.context.dataset.samples, dtype=object))[0])

    def encode(self, names: Sequence[str], *, per_visit: bool = False) -> np.ndarray:
        """Return the designs of covariates as samples × occasions × columns, with one occasion unless `per_visit`."""
        shape = (len(self.batches), self.context.layout.occasion.max() + 1 if per_visit else 1)
        designs = [np.zeros((*shape, 0))]
        for name in names:
            if name not in self._designs:
                self._designs[name] = (
                    encode_covariate(self.covariates.by_sample[name])[:, None]
                    if name in self.covariates.by_sample
                    else average_visits(encode_covariate(self.context.get_library_covariate(name)), self.context)
                )
            design = self._designs[name]
            if design.shape[1] > shape[1]:
                design = compute_means(design, axis=1)[:, None]
            designs.append(np.broadcast_to(design, (*shape, design.shape[2])))
        return np.concatenate(designs, axis=2)

    def assign_rows(self, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's row, and each row's stratum, for a design of samples × occasions × columns.

        Rows are independent units. If the design varies mostly within units, as in a paired study, rows are samples
        and are permuted within their unit.
        """
        units = self.covariates.units
        within = np.nansum((design - average_rows(design, units)[units]) ** 2)
        if within > np.nansum((design - compute_means(design)) ** 2) / 2:
            return np.arange(len(units)), np.unique(np.c_[units, self.batches], axis=0, return_inverse=True)[1]
        return units, self.unit_batches

    def compare_levels(
        self, name: str, scores: np.ndarray, variances: np.ndarray | None = None, adjust: Sequence[str] = ()
    ) -> Comparison | None:
        """Test one score per sample against a covariate of the sample. `variances` are the scores' error variances."""
        is_unknown = variances is None or np.isnan(variances).all()
        response = np.c_[scores, np.ones_like(scores) if is_unknown else variances]
        response[~np.isfinite(response).all(axis=1)] = np.nan
        if not (rows := self._collect_rows(name, response, adjust, per_visit=False)):
            return None
        response, design, nuisance, strata = rows
        (scores, variances), design, nuisance = response.T, design[:, 0], nuisance[:, 0]
        categories = self._get_categories(name)
        design = compute_ranks(design) if categories is None else design
        residuals, df = residualize(np.c_[compute_ranks(scores), design], nuisance, strata)
        ranks, contrasts = np.hsplit(residuals, [1])
        if np.allclose(contrasts, 0):
            return None
        measure, effect, levels = _estimate_effect(ranks[:, 0], contrasts, categories)
        row_count, is_plain = len(scores), df == len(scores) - 1
        has_groups = levels is not None and is_plain and np.isin(design, (0, 1)).all()
        test = WITHIN_BATCHES
        if has_groups and levels is not None and len(levels) == 2:
            test, measure, effect = MANN_WHITNEY, "rank-biserial r", 2 * (levels.iloc[1] - levels.iloc[0]) / row_count
        elif is_plain:
            test = SPEARMAN if levels is None else KRUSKAL_WALLIS
        if np.allclose(ranks, 0):
            p = 1.0
        elif variances.max() > _MAX_VARIANCE_RATIO * variances.min() > 0:
            test, weights = WEIGHTED, compute_precision_weights(scores, variances)
            weighted = weights[:, None] * residualize(scores[:, None], nuisance, strata, weights)[0]
            p = run_score_test(weighted, contrasts[:, None], strata, df / row_count, studentize=True)
        elif test == MANN_WHITNEY:
            p = run_rank_sum_test(scores, (design == design[0]).all(axis=1))
        elif has_groups and row_count > MAX_PERMUTED_ROWS:
            p = special.chdtrc(design.any(axis=0).sum() - 1, (row_count - 1) * effect)
        else:
            p = run_score_test(ranks, contrasts[:, None], strata, df / row_count, studentize=False)
        return Comparison(test, row_count, p, measure, effect, levels)

    def compare_within_times(self, name: str, scores: np.ndarray, adjust: Sequence[str] = ()) -> Comparison | None:
        """Test samples × occasions of scores against a covariate that varies within samples, at equal times."""
        if not (rows := self._collect_rows(name, scores, adjust, per_visit=True)):
            return None
        response, design, nuisance, strata = rows
        residuals, df_share = residualize_times(np.dstack([compute_ranks(response), design]), nuisance, strata)
        ranks, contrasts = residuals[..., 0], residuals[..., 1:]
        if np.allclose(contrasts, 0):
            return None
        p = run_score_test(ranks, contrasts, strata, df_share, studentize=True)
        effect = _estimate_effect(ranks.ravel(), contrasts.reshape(ranks.size, -1), self._get_categories(name))
        return Comparison(WITHIN_TIMES, len(ranks), p, *effect)

    def compare_courses(self, name: str, changes: np.ndarray, adjust: Sequence[str] = ()) -> Comparison | None:
        """Test a covariate of the sample × time. `changes` is samples × times, without sample and time effects."""
        if not (rows := self._collect_rows(name, changes, adjust, per_visit=False)):
            return None
        response, design, nuisance, strata = rows
        (row_count, time_count), observed = response.shape, ~np.isnan(response)
        contrasts, df = residualize(design[:, 0], nuisance[:, 0], strata)
        if np.allclose(contrasts, 0) or time_count * contrasts.shape[1] > MAX_INTERACTION_COLUMNS:
            return None
        cells = np.dstack([response, design.repeat(time_count, axis=1)])
        residuals = residualize_times(cells, nuisance.repeat(time_count, axis=1), strata)[0]
        response = residuals[..., 0]
        explained = sum(((compute_basis(time[:, 1:]).T @ time[:, 0]) ** 2).sum() for time in residuals.swapaxes(0, 1))
        terms = np.einsum("ik,tu->ituk", contrasts, np.diag(observed.any(axis=0))).reshape(row_count, time_count, -1)
        p = run_score_test(response, terms, strata, df / row_count, studentize=True)
        effect = float(divide_or_zero(np.asarray(explained), (response**2).sum()))
        return Comparison(INTERACTION, row_count, p, "partial eta squared", effect, None)

    def _get_categories(self, name: str) -> pd.Index | None:
        column = self.covariates.get_column(name)
        return column.cat.categories if is_categorical(column) else None

    def _collect_rows(
        self, name: str, response: np.ndarray, adjust: Sequence[str], *, per_visit: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the response, design, nuisance and stratum of each complete row that has a peer in its stratum."""
        design = self.encode([name], per_visit=per_visit)
        columns = np.dstack([design, self.encode([*self.removed_numbers, *adjust], per_visit=per_visit)])
        rows, strata = self.assign_rows(design)
        response = np.where(np.isnan(columns).any(axis=2), np.nan, response)
        unused = np.isnan(response) if per_visit else np.isnan(response).all(axis=1, keepdims=True)
        columns = average_rows(np.where(unused[..., None], np.nan, columns), rows)
        response = average_rows(response, rows)
        kept = ~np.isnan(response).all(axis=1)
        kept &= np.bincount(strata, kept)[strata] > 1
        if kept.sum() < MIN_SAMPLE_COUNT:
            return None
        design, nuisance = np.dsplit(columns[kept], [design.shape[2]])
        return response[kept], design, nuisance, strata[kept]


def residualize_times(values: np.ndarray, nuisance: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, float]:
    """Residualize rows × times × columns at each time. Return 0 for missing cells, and the df per observed cell."""
    residuals, observed, df = np.zeros_like(values), ~np.isnan(values[..., 0]), 0
    for time in np.flatnonzero(observed.any(axis=0)):
        rows = observed[:, time]
        residuals[rows, time], time_df = residualize(values[rows, time], nuisance[rows, time], strata[rows])
        df += time_df
    return residuals, df / observed.sum()


def compute_precision_weights(scores: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return inverse total variances, with the variance between rows estimated after DerSimonian and Laird."""
    precisions = 1 / variances
    heterogeneity = precisions @ (scores - np.average(scores, weights=precisions)) ** 2 - (len(scores) - 1)
    between = max(heterogeneity, 0) / (precisions.sum() - (precisions**2).sum() / precisions.sum())
    weights = 1 / (between + variances)
    return weights / weights.mean()


def _estimate_effect(
    ranks: np.ndarray, contrasts: np.ndarray, categories: pd.Index | None
) -> tuple[str, float, pd.Series | None]:
    """Return the effect measure, its value, and each category's coefficient, from residual ranks and design."""
    coefficients = np.linalg.lstsq(contrasts, ranks, rcond=1e-10)[0]
    r2 = float(divide_or_zero(((contrasts @ coefficients) ** 2).sum(), (ranks**2).sum()))
    if categories is None:
        return "rank correlation", np.sign(coefficients[0]) * np.sqrt(r2), None
    levels = pd.Series(coefficients, categories)[np.abs(contrasts).max(axis=0) > 1e-9]
    if len(levels) > 2:
        return "epsilon squared", r2, levels
    return "rank correlation", np.sign(levels.iloc[-1]) * np.sqrt(r2), levels
