"""Cross-validated PLS regression on plain arrays, and the rules that select its number of components."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from rankpick.config.settings import PLSSettings
from rankpick.exceptions import InputError
from rankpick.pls.folds import FoldedTable, assign_folds, encode_rows, get_max_components
from rankpick.pls.permutation_test import PermutationTest, run_permutation_test
from rankpick.pls.simpls import RELATIVE_ROUNDING, cross_validate, fit_folds
from rankpick.utils.one_se import OneSEResult, compute_mean_and_se, select_within_one_se

_DEFAULTS = PLSSettings.model_construct()
_MAX_NORM = 1e70  # the norm beyond which products of squares overflow


@dataclass(frozen=True)
class PLSModel:
    """A fitted regression, in the data's own units whether or not X was scaled.

    Attributes
    ----------
    components : int
    coefficients : ndarray of shape (n_predictors, n_responses)
    intercept : ndarray of shape (n_responses,)
    """

    components: int
    coefficients: ndarray
    intercept: ndarray

    def predict(self, X: ArrayLike) -> ndarray:
        """Predict (n_rows, n_responses) values from `X` of shape (n_rows, n_predictors)."""
        return np.asarray(X, dtype=float) @ self.coefficients + self.intercept


@dataclass(frozen=True)
class PLSCrossValidation:
    """Cross-validated errors of the models with 0 to K components. K is `max_components`, capped by the data.

    Attributes
    ----------
    settings : PLSSettings
    observed : ndarray of shape (n_rows, n_responses)
    samples, units, folds : ndarray of shape (n_rows,)
        Each row's zero-based sample, unit (rows connected by an id or group) and held-out fold.
    rmsep : ndarray of shape (K + 1, n_responses)
    """

    settings: PLSSettings
    observed: ndarray
    samples: ndarray
    units: ndarray
    folds: ndarray
    rmsep: ndarray
    _fold_rmse: ndarray = field(repr=False)  # folds × (K + 1), pooled over responses
    _residuals: ndarray = field(repr=False)  # as `cross_validate` gives them
    _table: FoldedTable = field(repr=False)

    @cached_property
    def residuals(self) -> ndarray:
        """(K + 1) × rows × responses, predicted minus observed."""
        return self._residuals.mT[:, self._table.order.argsort()]

    @property
    def predictions(self) -> ndarray:
        """(K + 1) × rows × responses, each from the model that did not see the row."""
        return self.observed + self.residuals

    @property
    def segments(self) -> list[ndarray]:
        """The rows that each fold held out."""
        return np.split(self._table.order, self._table.bounds[1:-1])

    @property
    def fold_rmse(self) -> ndarray:
        """Folds × K, from 1 component, pooled over responses."""
        return self._fold_rmse[:, 1:]

    @property
    def residual_se(self) -> ndarray:
        """(K + 1) × responses: the SD of the residuals over √rows."""
        return self._residuals.std(axis=2, ddof=1) / np.sqrt(len(self.observed))

    @property
    def q2(self) -> ndarray:
        """(K + 1) × responses: 1 − PRESS / the sum of squares about the mean."""
        return 1 - self.rmsep**2 / self.observed.var(axis=0)

    @cached_property
    def choices(self) -> dict[str, OneSEResult]:
        """The choice of each rule that applies, with `settings.rule` first."""
        is_single = self.observed.shape[1] == 1
        names = [name for name, rule in PLS_RULES.items() if is_single or rule.supports_multiple_responses]
        return {name: PLS_RULES[name].select(self) for name in dict.fromkeys([self.settings.rule, *names])}

    @property
    def one_se(self) -> OneSEResult:
        return self.choices["1se"]

    @property
    def onesigma(self) -> OneSEResult | None:
        return self.choices.get("onesigma")

    @cached_property
    def n_components(self) -> int:
        """The choice of `settings.rule`. A rule always chooses; `recommended` says whether to use the model."""
        return int(PLS_RULES[self.settings.rule].select(self).choice)

    @cached_property
    def chance(self) -> PermutationTest:
        """The permutation test, which repeats the cross-validation up to 200 times."""
        return run_permutation_test(self._table, self.units, self.samples, len(self.rmsep) - 1, self.settings)

    @property
    def recommended(self) -> bool:
        """Whether the chosen model beats the mean for some response, and the data pass the permutation test."""
        return bool(self.q2[self.n_components].max() > 0) and self.chance.passed

    def refit(self, *, n_components: int | None = None) -> PLSModel:
        """Fit the model with `n_components` (by default the selected number) to all rows."""
        components = self.n_components if n_components is None else n_components
        if components not in range(len(self.rmsep)):
            raise InputError(f"n_components should be from 0 to {len(self.rmsep) - 1}, not {components!r}.")
        table, components = self._table, int(components)
        fits = fit_folds(table, np.array([len(table.sizes)]), components, self.settings.scale, gram=None)
        coefficients = fits.weights[0].T @ fits.loadings[0]
        intercept = self.observed.mean(axis=0) - (table.origin + table.X.mean(axis=0)) @ coefficients
        return PLSModel(components, coefficients, intercept)


@dataclass(frozen=True)
class PLSRule:
    """A selection rule and its report text."""

    get_curve: Callable[[PLSCrossValidation], tuple[ndarray, ndarray]]  # errors and their SEs, from 0 components
    min_components: int
    title: str
    error: str  # the axis label of the curve
    description: str  # completes "The rule takes …"
    citation: str  # a key of references.bib
    json_key: str
    supports_multiple_responses: bool = True
    own_error: bool = False  # each candidate uses its own SE, so there is no common threshold

    def select(self, cv: PLSCrossValidation) -> OneSEResult:
        """Apply the rule to the curve of `cv`."""
        (means, errors), start = self.get_curve(cv), self.min_components
        return select_within_one_se(range(start, len(means)), means[start:], errors[start:], own_error=self.own_error)


# `PLSSettings.rule` lists the same names, so that a params file is validated without importing NumPy.
PLS_RULES = {
    "1se": PLSRule(
        get_curve=lambda cv: compute_mean_and_se(cv._fold_rmse),
        min_components=1,
        title="one-standard-error rule",
        error="Mean fold RMSE",
        description="the fewest components (at least one) whose root mean squared error (RMSE), averaged over the "
        "folds, is within one standard error of the lowest",
        citation="hastie2009",
        json_key="one_se",
    ),
    "onesigma": PLSRule(
        get_curve=lambda cv: (cv.rmsep[:, 0], cv.residual_se[:, 0]),
        min_components=0,
        title="one-sigma rule",
        error="RMSEP",
        description="the fewest components (possibly none) whose error over all held-out samples, less the standard "
        "error of their residuals, reaches the lowest",
        citation="mevik2007",
        json_key="onesigma",
        supports_multiple_responses=False,
        own_error=True,
    ),
}


def pls_cv(
    X: ArrayLike,
    y: ArrayLike,
    max_components: int = _DEFAULTS.max_components,
    n_folds: int | str | None = _DEFAULTS.n_folds,
    scale: bool = _DEFAULTS.scale,
    *,
    fold_type: str = _DEFAULTS.fold_type,
    ids: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    rule: str = _DEFAULTS.rule,
    seed: int = _DEFAULTS.seed,
) -> PLSCrossValidation:
    """Cross-validate SIMPLS regression with every number of components up to `max_components`.

    Parameters
    ----------
    X : array-like of shape (n_rows, n_predictors)
    y : array-like of shape (n_rows,) or (n_rows, n_responses)
    max_components : int
        The largest model, capped by the rank of X and by the smallest training set.
    n_folds : int or "loo"
        "loo" leaves out one row, id or group at a time.
    scale : bool
        Divide each predictor by its SD. Means and SDs are estimated from each fold's training rows.
    fold_type : {"consecutive", "interleaved", "random"}
    ids, groups : array-like of shape (n_rows,), optional
        Each row's sample and batch. Rows that share either are in the same fold.
    rule : {"1se", "onesigma"}
    seed : int
        For random folds and the permutation test.

    Returns
    -------
    PLSCrossValidation

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> cv = pls_cv(X, X @ [1, 2, 3] + 5)
    >>> cv.n_components, cv.recommended
    (3, True)
    >>> cv.refit().predict([[1, 1, 1]]).round(6)
    array([[11.]])
    """
    raw_settings = {
        "max_components": max_components,
        "n_folds": "loo" if n_folds is None else n_folds,
        "fold_type": fold_type,
        "scale": scale,
        "rule": rule,
        "seed": seed,
    }
    settings = PLSSettings.parse(raw_settings, "pls_cv")
    X, Y = _to_float_matrix(X, "X"), _to_float_matrix(y, "y")
    if len(X) != len(Y):
        raise InputError(f"X has {len(X)} rows and y has {len(Y)}. Give one row of each for every sample.")
    _check_responses(Y, settings)
    samples, units = encode_rows(len(X), ids, groups)
    folds = assign_folds(units, settings)
    components = get_max_components(folds, X.shape[1], settings)
    table = FoldedTable(X, Y, folds)
    if not table.moments[-1, 0].max() < _MAX_NORM**2:  # the sums of squares, which saves a pass over X
        _raise_for_largest_value(X, "X")

    residuals = cross_validate(table, components, settings.scale)
    if len(residuals) == 1:
        raise InputError("No predictor varies within the training rows, so there is nothing to fit.")
    squares = np.add.reduceat(residuals**2, table.bounds[:-1], axis=2)  # models × responses × folds
    rmsep = np.sqrt(squares.sum(axis=2) / len(Y))
    fold_rmse = np.sqrt(squares.sum(axis=1) / (table.sizes * Y.shape[1])).T
    return PLSCrossValidation(settings, Y.copy(), samples, units, folds, rmsep, fold_rmse, residuals, table)


def _check_responses(Y: ndarray, settings: PLSSettings) -> None:
    if Y.shape[1] > 1 and not PLS_RULES[settings.rule].supports_multiple_responses:
        raise InputError(f"The rule '{settings.rule}' takes one response, and there are {Y.shape[1]}. Use '1se'.")
    for column, values in enumerate(Y.T, start=1):
        low, high = values.min(), values.max()
        if not -_MAX_NORM < low <= high < _MAX_NORM:
            _raise_for_largest_value(Y, "y")
        if high - low <= RELATIVE_ROUNDING * abs(high):
            raise InputError(
                f"Column {column} of y is {values[0]:g} in every row. A constant response cannot be modelled; drop it."
            )


def _raise_for_largest_value(table: ndarray, name: str) -> None:
    row, column = np.unravel_index(np.nan_to_num(abs(table), nan=np.inf).argmax(), table.shape)
    value = table[row, column]
    remedy = "Use larger units." if np.isfinite(value) else "Fill it in, or drop the row or the column."
    raise InputError(f"{name} is {value} in row {row + 1}, column {column + 1}. {remedy}")


def _to_float_matrix(values: ArrayLike, name: str) -> ndarray:
    """Validate `values` and convert them to a C-contiguous float matrix with a row per sample."""
    try:
        table = np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Give a rectangular table.") from None
    if table.ndim not in (1, 2) or not table.size:
        raise InputError(f"{name} has shape {table.shape}. Give a dense table with a row for each sample.")
    table = table.reshape(len(table), -1)
    if table.dtype.kind not in "fiub":
        for (row, column), cell in np.ndenumerate(table.astype(object)):
            try:
                float(cell)
            except TypeError, ValueError:
                raise InputError(
                    f"{name} is {cell!r} in row {row + 1}, column {column + 1}. Every cell must be a real number."
                ) from None
    if isinstance(values, np.ma.MaskedArray):
        table = np.ma.filled(values.astype(float), np.nan).reshape(table.shape)
    return np.ascontiguousarray(table, dtype=float)
