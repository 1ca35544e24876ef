"""The result of `refit`: a fitted model with its data, search and diagnostics."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from rankpick.decomposition.factors import compute_cosine_products
from rankpick.decomposition.metrics import FEW_FEATURES
from rankpick.decomposition.model import FittedModel
from rankpick.diagnostics import outliers
from rankpick.io import get_blocks
from rankpick.model_selection import SearchResult, Selection, SelectionCurve
from rankpick.utils.findings import Finding

_STRUCTURE_ALPHA = 0.05
_NEGLIGIBLE_GAIN, _SMALL_GAIN = 0.001, 0.01  # relative reductions of the baseline's held-out SSE


def _compute_gain(cells: pd.DataFrame) -> pd.Series:
    return 1 - cells.mean_cv_sse / cells.baseline_sse


def detect_structure(cells: pd.DataFrame) -> bool:
    """Test whether any candidate predicts held-out data better than chance.

    A candidate must beat the training means, and its predictions must covary with the held-out values within
    features. The first alone is not enough: in pure noise, shrinking the means toward zero achieves it.
    """
    critical_z, gain = NormalDist().inv_cdf(1 - _STRUCTURE_ALPHA / len(cells)), _compute_gain(cells)
    # Folds that predict one another inflate the variance of z, typically twofold and at most fourfold.
    variance_inflation = np.where(gain > _NEGLIGIBLE_GAIN, 2, 4)
    return bool(((gain > 0) & (cells.structure_z > critical_z * np.sqrt(variance_inflation))).any())


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class RefitResult(FittedModel):
    """A `FittedModel` with the data and the search that produced it, and its diagnostics.

    With blocks, `values` and the diagnostics of libraries and cells belong to each model in `blocks`.

    Attributes
    ----------
    search : SearchResult
        The search, including the fits that chose λ at a hand-picked rank.
    selection : Selection
        The rule's choice, which `picked` may override.
    picked : frozenset of str
        "rank" and "lambda", where the user set them.
    by_lambda : SelectionCurve
        The λ curve at the reported rank.
    values : ndarray of shape `dataset.values.shape`
        The data as fitted: less the fixed effects, scaled, and with gross values missing.
    depth_correlations : ndarray of shape (rank,)
        The correlation of each component's library scores with log sequencing depth. It is 0 if that is unknown, or
        if only the component's members move the totals.
    total_explained : float
        The share of the centered data's sum of squares that the model explains, and the sum of `explained`.
    n_fits : int
        The number of fits behind `frequency`, `median`, `low` and `high`.
    objective : float
        The final value of the penalized objective.
    converged : bool
        Whether the fit converged within `max_iter` iterations.
    starts_agreeing : int
        The number of random starts that reached the best solution at λ = 0.
    findings : list of Finding
        The result of `collect_findings`.
    block_name : str
        The key of this model in the joint model's `blocks`, or else the empty string.
    """

    search: SearchResult
    selection: Selection
    picked: frozenset[str]
    by_lambda: SelectionCurve
    values: np.ndarray
    depth_correlations: np.ndarray
    total_explained: float
    n_fits: int
    objective: float
    converged: bool
    starts_agreeing: int
    findings: list[Finding] = field(default_factory=list)
    block_name: str = ""

    @property
    def dataset(self) -> Any:
        """The `Dataset` or `BlockDataset` that was searched. In the model of one block, that block's `Dataset`."""
        return self.search.dataset.blocks[self.block_name] if self.block_name else self.search.dataset

    @property
    def main_blocks(self) -> list[str]:
        """For each component, the name of the block in which it is strongest, among those where it is present."""
        strengths = [view.weights * view.block_weight * (view.status != "absent") for view in self.blocks.values()]
        return [list(self.blocks)[index] for index in np.argmax(strengths, axis=0)]

    @property
    def fdr(self) -> float:
        """The false discovery rate of `members`."""
        return self.search.settings.fdr

    @property
    def has_structure(self) -> bool:
        """Whether a component is a result, or else `detect_structure` passes with a gain of at least 1%."""
        # In skewed noise, a training set's outliers leak through its means and give a small spurious gain.
        cells = self.search.cells
        return self.recommended or (detect_structure(cells) and bool(_compute_gain(cells).max() >= _SMALL_GAIN))

    @cached_property
    def leverage(self) -> np.ndarray:
        """Each sample's leverage, from 0 to 1, of shape (n_samples,)."""
        return outliers.compute_leverage(self.factors[self.sample_axis])

    @property
    def leverage_threshold(self) -> float:
        """The leverage that any sample exceeds with probability 0.05 under normal loadings, and at least 0.2."""
        return outliers.compute_leverage_threshold(self.leverage)

    @property
    def influential_samples(self) -> pd.Series:
        """The leverage of the samples above `leverage_threshold`, highest first."""
        leverage = pd.Series(self.leverage, self.labels[self.sample_axis])
        return leverage[leverage > self.leverage_threshold].sort_values(ascending=False)

    @cached_property
    def core_consistency(self) -> float:
        """The core consistency in percent. NaN at rank 1, and with blocks, missing cells or ill-conditioned factors."""
        if self.has_blocks:
            return np.nan
        return outliers.compute_core_consistency(self.values, self.weights, self.factors)

    @property
    def degeneracy(self) -> float:
        """The lowest product of cosines between two components. Near −1 they cancel each other."""
        products = np.sum(
            [
                compute_cosine_products([view.factors[0] * view.weights * view.block_weight, *view.factors[1:]])
                for view in self.blocks.values()
            ],
            axis=0,
        )
        is_active = products.diagonal() > 0
        products, norms = products[np.ix_(is_active, is_active)], np.sqrt(products.diagonal()[is_active])
        return float((products / np.outer(norms, norms)).min()) if is_active.sum() > 1 else np.nan

    @cached_property
    def library_misfit(self) -> pd.Series:
        """Each library's mean squared residual over the median library's."""
        misfit = outliers.compute_library_misfit(self.values, self.weights, self.factors)
        return pd.Series(misfit, self.dataset.libraries.index, name="misfit")

    @cached_property
    def odd_libraries(self) -> pd.DataFrame:
        """The libraries that are `unlike_sample` or `badly_fitted`, with their `own_correlation` and `misfit`."""
        index = list(get_blocks(self.search.dataset)).index(self.block_name)
        correlation = outliers.compute_within_sample_correlation(self.search.plan.fit_context.blocks[index].values)
        correlation = np.moveaxis(correlation, 0, self.sample_axis - 1).ravel()
        table = self.library_misfit.to_frame().assign(
            own_correlation=correlation,
            unlike_sample=outliers.find_correlation_outliers(correlation),
            badly_fitted=outliers.find_misfit_outliers(self.library_misfit.to_numpy()),
        )
        # With few features, sampling error alone produces outliers.
        return table[(table.unlike_sample | table.badly_fitted) & (len(self.values) >= FEW_FEATURES)]

    @property
    def gross_cells(self) -> pd.DataFrame:
        """The gross values that were treated as missing: a column of labels for each mode, then `value`."""
        indices = self.search.plan.gross_indices[self.block_name]
        columns = [np.array(labels)[index] for labels, index in zip(self.labels, indices, strict=True)]
        table = pd.DataFrame(dict(enumerate([*columns, self.dataset.values[indices]])))
        return table.set_axis([*self.modes, "value"], axis=1)
