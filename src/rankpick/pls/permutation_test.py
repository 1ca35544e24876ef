"""A permutation test of whether the predictors predict the responses at all."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy import ndarray

from rankpick.config.settings import PLSSettings
from rankpick.pls.folds import FoldedTable
from rankpick.pls.simpls import cross_validate

PERMUTATION_COUNT = 199
SIGNIFICANCE_LEVEL = 0.025  # below 5%, since users try several responses and pretreatments
MAX_TEST_FOLDS = 10  # more are merged, so that leave-one-out is not repeated for every shuffle
# With this many units, a gain of this many standard errors passes without permutations.
_SHORTCUT_MIN_UNITS, _SHORTCUT_MIN_SE = 200, 8


@dataclass(frozen=True)
class PermutationTest:
    """The result of the permutation test, which stops once it cannot pass."""

    exceedance_count: int  # permutations whose statistic was at least the observed one
    shuffles: int  # permutations run: none if `gain_in_se` is decisive
    folds: int
    gain_in_se: float  # the improvement over the mean, in standard errors
    p: float | None  # None without shuffles

    @property
    def stopped_early(self) -> bool:
        return self.shuffles < PERMUTATION_COUNT

    @property
    def passed(self) -> bool:
        return self.p is None or self.p <= SIGNIFICANCE_LEVEL


def run_permutation_test(
    table: FoldedTable, units: ndarray, samples: ndarray, components: int, settings: PLSSettings
) -> PermutationTest:
    """Compare the best cross-validated Q² with that of shuffled responses. `units` and `samples` are per input row."""
    units, samples, folds = units[table.order], samples[table.order], table.folds % MAX_TEST_FOLDS
    fold_count, row_count = int(folds.max()) + 1, len(folds)
    components = min(components, row_count - int(np.bincount(folds).max()) - 1)

    def compute_gains(responses: ndarray) -> ndarray:
        """Return each row's contribution to each Q²: components × responses × rows."""
        merged = FoldedTable(table.X, responses, folds)
        squares = merged.Y.T**2
        return (squares - cross_validate(merged, components, settings.scale)[1:] ** 2) / squares.sum(axis=1)[:, None]

    observed_gains = compute_gains(table.Y)
    best_gains = observed_gains.reshape(-1, row_count)[observed_gains.sum(axis=2).argmax()]
    by_unit = np.bincount(units[folds.argsort(kind="stable")], best_gains)
    gain_in_se = float(by_unit.sum() / max(np.sqrt(len(by_unit)) * by_unit.std(ddof=1), 1e-12))
    if len(by_unit) >= _SHORTCUT_MIN_UNITS and gain_in_se > _SHORTCUT_MIN_SE:
        return PermutationTest(0, 0, fold_count, gain_in_se, p=None)

    rng, levels = np.random.default_rng(settings.seed), _decompose_responses(table.Y, [units, samples])
    threshold = _compute_statistic(observed_gains) - 1e-9
    exceedance_count = shuffles = 0
    p = 1 / (PERMUTATION_COUNT + 1)
    while shuffles < PERMUTATION_COUNT and p <= SIGNIFICANCE_LEVEL:
        shuffles += 1
        exceedance_count += bool(_compute_statistic(compute_gains(_permute_effects(levels, rng))) >= threshold)
        p = (exceedance_count + 1) / (PERMUTATION_COUNT + 1)
    if shuffles < PERMUTATION_COUNT:
        p = exceedance_count / shuffles  # Besag and Clifford's (1991) p-value for a test that stops early
    return PermutationTest(exceedance_count, shuffles, fold_count, gain_in_se, p)


def _compute_statistic(gains: ndarray) -> float:
    """Return the best model's sum of positive Q², so that noise responses do not mask a predicted one."""
    return float(np.maximum(gains.sum(axis=2), 0).sum(axis=1).max())


def _decompose_responses(Y: ndarray, nesting: list[ndarray]) -> list[tuple[ndarray, ndarray, ndarray]]:
    """Decompose Y into the effects of units, of samples within units, and of rows within samples.

    A level is its members' effects (members × responses), each member's parent, and each row's member.
    """
    levels, remainder = [], Y
    for outer, inner in pairwise([np.zeros(len(Y), int), *nesting, np.arange(len(Y))]):
        sizes = np.bincount(inner)
        parents, effects = np.empty(len(sizes), int), np.zeros((len(sizes), Y.shape[1]))
        parents[inner] = outer
        np.add.at(effects, inner, remainder / sizes[inner, None])
        remainder = remainder - effects[inner]
        if inner.max() > outer.max():
            levels.append((effects, parents, inner))
    return levels


def _permute_effects(levels: list[tuple[ndarray, ndarray, ndarray]], rng: np.random.Generator) -> ndarray:
    """Permute effects among members with the same parent, which preserves the correlation of related rows."""
    parts = []
    for effects, parents, members in levels:
        permuted = np.empty_like(effects)
        permuted[parents.argsort(kind="stable")] = effects[np.lexsort((rng.random(len(parents)), parents))]
        parts.append(permuted[members])
    return np.sum(parts, axis=0)
