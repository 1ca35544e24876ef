"""The scores of libraries and samples on each component, and the courses of groups of samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from itertools import product
from typing import Concatenate

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from rankpick.context import Context
from rankpick.context.comparisons import CovariateTester, average_visits
from rankpick.context.covariates import encode_covariate, get_course_mode, get_other_modes, is_categorical
from rankpick.context.permutation import average_rows, compute_means, divide_or_zero
from rankpick.decomposition.factors import khatri_rao
from rankpick.decomposition.projection import compute_normal_equations
from rankpick.diagnostics import RefitResult
from rankpick.interpretation.wording import format_mode, format_time_label

type Grouping = str | Mapping[int, str | None] | None

SLIGHT = 0.25  # of a change or difference, below which another one is negligible
_MIN_GROUP_SIZE = 3


def concatenate_blocks[**P](
    function: Callable[Concatenate[RefitResult, Context, P], pd.DataFrame],
) -> Callable[Concatenate[RefitResult, Context, P], pd.DataFrame]:
    """Extend a function of one tensor's model to a model with blocks, by stacking its tables with a `block` column."""

    @wraps(function)
    def apply(model: RefitResult, context: Context, *args: P.args, **kwargs: P.kwargs) -> pd.DataFrame:
        context.require_dataset(model.dataset)
        tables = [
            function(view, context.blocks[name], *args, **kwargs).assign(block=name)
            for name, view in model.blocks.items()
        ]
        return pd.concat(tables, ignore_index=True)

    return apply


@dataclass(frozen=True)
class ComponentScores:
    """One component's scores, with replicates averaged and NaN for a missing library.

    `observed` is the library score, which excludes the other components. `marginal` is the loading-weighted mean of
    the members' own values, which does not. A direction is stated only if both show it.
    """

    times: list[str]  # in order; [""] stands for the mean over all times
    observed: np.ndarray  # samples × times
    marginal: np.ndarray  # samples × times
    profile: np.ndarray  # the model's score at each time for a unit loading
    visits: np.ndarray  # `observed` as samples × occasions
    occasions: np.ndarray  # the columns of `visits` that are on the course
    condition: str  # the labels of any further modes
    condition_effect: float  # the mean score at `condition` less that elsewhere, or 0 unless the samples share it
    start: int  # the index of the time that changes are measured from
    baseline: str  # under `center: within_sample`, which models only changes, the time `start` as prose; else ""

    def average_group(self, mask: np.ndarray) -> np.ndarray:
        """Return 2 × times: the mean `observed` and `marginal` scores of the samples in `mask`."""
        return np.array([compute_means(self.observed[mask]), compute_means(self.marginal[mask])])

    def get_comparable_means(self, mask: np.ndarray, *, as_changes: bool = False) -> np.ndarray:
        """Return `average_group`, less its value at `start` if `as_changes` or if there is a `baseline`."""
        means = self.average_group(mask)
        return means - means[:, [self.start]] if as_changes or self.baseline else means

    def compare_groups(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the mean difference between two masks of samples; 0 before `start`, or if `marginal` lacks it."""
        observed, marginal = self.get_comparable_means(first) - self.get_comparable_means(second)
        is_stated = (observed * marginal > SLIGHT * observed**2) & (np.arange(len(observed)) >= self.start)
        return np.where(is_stated, observed, 0)

    def find_interaction(self, covariate: pd.Series) -> tuple[str, str, int, float] | None:
        """Return the groups that change most and least since `start`, the end index, and the larger change."""
        groups, paired = select_large_groups(split_samples(covariate)), self.observed - self.observed[:, [self.start]]
        means = np.stack([[*self.average_group(mask), compute_means(paired[mask])] for mask in groups.values()], axis=1)
        changes, *checks = means - means[..., [self.start]]
        spreads = np.nan_to_num(compute_sds(changes)) * (np.arange(len(self.times)) > self.start)
        for end in np.argsort(-spreads, kind="stable")[: np.count_nonzero(spreads > spreads.max() / 2)]:
            sign = np.sign(np.nanmax(changes[:, end]) + np.nanmin(changes[:, end]))
            most, least = np.nanargmax(sign * changes[:, end]), np.nanargmin(sign * changes[:, end])
            margin = SLIGHT * abs(changes[most, end] - changes[least, end])
            if all(sign * check[most, end] > np.maximum(sign * check[least, end] + margin, 0) for check in checks):
                return list(groups)[most], list(groups)[least], end, changes[most, end]
        return None


def find_start(scores: np.ndarray) -> int:
    """Return the index of the first time in samples × times that has over half as many samples as the fullest one."""
    counts = np.count_nonzero(~np.isnan(scores), axis=0)
    return int(np.argmax(counts > counts.max() / 2))


def select_large_groups(masks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drop the groups of one or two samples, if two others remain to be compared."""
    large = {label: mask for label, mask in masks.items() if mask.sum() >= _MIN_GROUP_SIZE}
    return large if len(large) > 1 else masks


def compute_sds(values: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, ignoring NaN. It is NaN with fewer than two values."""
    counts = np.count_nonzero(~np.isnan(values), axis=0)
    return np.sqrt(np.nansum((values - compute_means(values)) ** 2, axis=0) / np.where(counts > 1, counts - 1, np.nan))


def split_samples(covariate: pd.Series) -> dict[str, np.ndarray]:
    """Return a mask of the samples in each category, or for numbers in the "higher" and the "lower" half."""
    if is_categorical(covariate):
        return dict(zip(covariate.cat.categories, encode_covariate(covariate).T == 1, strict=True))
    ranks = encode_covariate(covariate)[:, 0]
    return {"higher": ranks > compute_means(ranks), "lower": ranks <= compute_means(ranks)}


def compute_centering_offsets(model: RefitResult, context: Context, *, by_group: bool = False) -> np.ndarray:
    """Return libraries × features: what `center` took from `model.values`, apart from each feature's overall mean.

    Effects listed in `remove` stay removed, as do the means of `center: group` unless `by_group`.
    """
    dataset, layout = context.dataset, context.layout
    classes = {"within_sample": layout.entry, "across_samples": layout.occasion}.get(str(dataset.preprocess.center))
    if dataset.preprocess.center == "group" and by_group:
        classes = context.get_library_covariate(dataset.group_name).cat.codes.clip(lower=0)
    if classes is None:
        return np.zeros((len(layout), len(dataset.values)))
    raw, values = (tensor.reshape(len(tensor), -1).T for tensor in (dataset.values, model.values))
    offsets, codes = raw / model.feature_scales - values, classes.to_numpy()
    if names := context.covariates.removed:
        removed = np.hstack([encode_covariate(context.get_library_covariate(name), ranked=False) for name in names])
        design, response = (np.nan_to_num(rows - average_rows(rows, codes)[codes]) for rows in (removed, offsets))
        offsets -= np.nan_to_num(removed) @ np.linalg.lstsq(design, response, rcond=1e-10)[0]
    return offsets - compute_means(offsets)


def regress_libraries(matrix: np.ndarray, loadings: np.ndarray, rtol: float) -> np.ndarray:
    """Regress each column of `matrix` on `loadings`. Return libraries × components, with 0 for a missing library."""
    grams, targets = compute_normal_equations(matrix, loadings)
    return np.matvec(np.linalg.pinv(grams, rtol=rtol, hermitian=True), targets)


def _regress_separately(values: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Regress each row of `values` on each column of `loadings` alone. NaN where none of its features is observed."""
    is_known = ~np.isnan(values)
    norms = is_known @ loadings**2
    return np.where(is_known, values, 0) @ loadings / np.where(norms > 1e-12, norms, np.nan)


def compute_score_arrays(
    model: RefitResult, context: Context, *, by_group: bool = False, restore_centering: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the observed, fitted and marginal scores, each libraries × components, on the uncentered scale."""
    features, entries = model.factors[0], context.layout.entry.to_numpy()
    values, fitted = model.values.reshape(len(features), -1).T, khatri_rao(model.factors[1:]) * model.weights
    offsets = compute_centering_offsets(model, context, by_group=by_group)
    uncentered = values + offsets
    if context.dataset.preprocess.center == "within_sample":  # each sample's level is all in the offsets
        fitted -= average_rows(np.where(context.layout[["measured"]], fitted, np.nan), entries)[entries]
        offsets = average_rows(uncentered, entries)[entries]
    residuals = _regress_separately(uncentered - offsets - fitted @ features.T, features)
    if restore_centering and offsets.any():
        fitted += regress_libraries(offsets.T, features, rtol=1e-3)
    observed = fitted + residuals
    marginal = _regress_separately(uncentered, np.where(model.members | ~model.members.any(axis=0), features, 0))
    # The model predicts each sample's own level by shrinking its mean residual.
    counts, correlation = np.bincount(entries, context.layout.measured)[entries, None], model.subject_correlation
    shrinkage = divide_or_zero(counts * correlation, 1 - correlation + counts * correlation)
    fitted += shrinkage * np.nan_to_num(average_rows(residuals, entries)[entries])
    return observed, fitted, np.where(np.isnan(observed), np.nan, np.nan_to_num(marginal))


def _label_occasions(model: RefitResult, context: Context) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each occasion's labels, and occasions × components: whether its further modes are at their strongest."""
    dataset, course_mode = context.dataset, get_course_mode(context.dataset)
    axes = [dataset.modes.index(mode) for mode in get_other_modes(dataset)]
    indices = np.array(list(product(*(range(len(dataset.labels[axis])) for axis in axes))))
    table = pd.DataFrame({"time": "", "position": 0.0, "condition": ""}, range(len(indices)))
    on_course = np.ones((len(indices), model.rank), bool)
    for axis, index in zip(axes, indices.T, strict=True):
        mode, labels = dataset.modes[axis], np.array(dataset.labels[axis], dtype=object)[index]
        if mode == course_mode:
            positions = dataset.positions(mode)
            table["time"], table["position"] = labels, index if positions is None else positions[index]
        else:
            table["condition"] = (table.condition + f", {format_mode(mode)} " + labels).str.removeprefix(", ")
            on_course &= index[:, None] == np.abs(model.factors[axis]).argmax(axis=0)
    return table.astype({"position": float}), on_course


def _compare_conditions(scores: np.ndarray, on_course: np.ndarray) -> float:
    """Return `condition_effect`, from the observed and the marginal scores as 2 × samples × occasions."""
    if on_course.all():
        return 0.0
    differences = (compute_means(scores[..., on_course], axis=2) - compute_means(scores[..., ~on_course], axis=2)).T
    means = compute_means(differences)
    return float(means[0]) if (means * np.sign(means[0]) > compute_sds(differences)).all() else 0.0


def compute_component_scores(model: RefitResult, context: Context) -> list[ComponentScores]:
    """Return the scores of each component of a one-tensor model."""
    all_observed, _, all_marginal = (average_visits(array, context) for array in compute_score_arrays(model, context))
    labels, on_course = _label_occasions(model, context)
    other_factors = [factor for axis, factor in enumerate(model.factors) if axis not in (0, model.sample_axis)]
    profiles = khatri_rao([np.ones((1, model.rank)), *other_factors])
    if is_within_sample := context.dataset.preprocess.center == "within_sample":
        profiles = profiles - profiles.mean(axis=0)
    components = []
    for index in range(model.rank):
        course = labels[on_course[:, index]].sort_values("position", kind="stable")
        occasions, times, visits = course.index.to_numpy(), course.time.tolist(), all_observed[..., index]
        observed, marginal, profile = (
            visits[:, occasions],
            all_marginal[:, occasions, index],
            profiles[occasions, index],
        )
        if not model.has_time_profile[index]:  # only a sample's mean over time is interpreted
            observed, marginal = (compute_means(scores, axis=1)[:, None] for scores in (observed, marginal))
            if abs(profile.mean()) < profile.std() / 2:  # the loadings are unrelated to that mean
                marginal *= 0
            times, profile = [""], profile.mean(keepdims=True)
        baseline, start = "", find_start(observed)
        if is_within_sample and len(times) > 1:
            baseline = format_time_label(get_course_mode(context.dataset), times[start])
            profile = profile - profile[start]
        condition = course.condition.iloc[0]
        effect = _compare_conditions(np.array([visits, all_marginal[..., index]]), on_course[:, index])
        components.append(
            ComponentScores(times, observed, marginal, profile, visits, occasions, condition, effect, start, baseline)
        )
    return components


def _get_groupings(model: RefitResult, context: Context, by: Grouping) -> dict[int, pd.Series]:
    numbers = range(1, model.rank + 1)
    return {number: context.get_groups(by.get(number) if isinstance(by, Mapping) else by) for number in numbers}


@concatenate_blocks
def library_scores(model: RefitResult, context: Context, by: Grouping = None) -> pd.DataFrame:
    """Score each measured library on each component. A score rises when the component's up members do.

    Parameters
    ----------
    model : RefitResult
    context : Context
    by : str or mapping of int to str, optional
        As for `time_courses`. Under `center: group`, the group means are part of the scores only if `by` is the group.

    Returns
    -------
    DataFrame of shape (rank × n_measured_libraries, 11)
        `library` is a row number of `dataset.libraries`. `entry` is the label on the sample mode, which differs from
        `sample` for replicates. `position` puts `time` on a numeric axis. With more than three modes, `condition`
        holds their labels, and `on_course` marks the one where the component is strongest. `observed` is the
        library's own score and `fitted` the model's, which includes the sample's predicted level. Both have the
        differences that centering removed restored. `block` is "" without blocks.
    """
    dataset, layout = context.dataset, context.layout
    labels, on_course = _label_occasions(model, context)
    entries = np.array(dataset.labels[dataset.sample_axis])[layout.entry]
    libraries = pd.DataFrame({"library": layout.index, "sample": layout["sample"], "entry": entries})
    libraries[list(labels)] = labels.iloc[layout.occasion].reset_index(drop=True)
    by_group = [groups.name == dataset.group_name for groups in _get_groupings(model, context, by).values()]
    arrays = {flag: compute_score_arrays(model, context, by_group=flag) for flag in set(by_group)}
    tables = {}
    for index, flag in enumerate(by_group):
        observed, fitted, _ = (array[:, index] for array in arrays[flag])
        tables[index + 1] = libraries.assign(
            on_course=on_course[layout.occasion, index], observed=observed, fitted=fitted
        )
    return pd.concat(tables, names=["component"]).reset_index(level=0).dropna(subset="observed")


@concatenate_blocks
def time_courses(model: RefitResult, context: Context, by: Grouping = None) -> pd.DataFrame:
    """Average the library scores by component, group and time, after averaging each sample's replicates.

    Parameters
    ----------
    model : RefitResult
    context : Context
    by : str or mapping of int to str, optional
        A categorical covariate of the samples, or one for each component number. The default is `group`.

    Returns
    -------
    DataFrame of shape (rank × n_groups × n_times, 13)
        `observed` is the mean over the `n` samples that were measured, with its standard error `se` and 95% t interval
        from `low` to `high`. `fitted` is the model's mean over the same samples.
    """
    samples = {
        number: pd.DataFrame(
            {"by": groups.name, "code": groups.cat.codes, "group": groups, "unit": context.covariates.units}
        )
        for number, groups in _get_groupings(model, context, by).items()
    }
    scores = library_scores(model, context, by).join(pd.concat(samples), on=["component", "sample"])
    keys = ["component", "by", "code", "group", "position", "time", "condition"]
    means = scores[scores.on_course].groupby([*keys, "unit", "sample"], sort=False)[["fitted", "observed"]].mean()
    by_cell = means.groupby([*keys, "unit"]).mean().groupby(keys)
    table = by_cell.mean().assign(se=by_cell["observed"].sem(), n=by_cell.size()).droplevel("code")
    margin = table.se * stdtrit(table.n - 1, 0.975)
    table = table.assign(low=table.observed - margin, high=table.observed + margin)
    return table.swaplevel("position", "time").reset_index().astype({"group": str})


def sample_table(model: RefitResult, context: Context) -> pd.DataFrame:
    """Tabulate each sample's loadings, covariates and fit.

    Parameters
    ----------
    model : RefitResult
    context : Context

    Returns
    -------
    DataFrame with a row per sample
        Its label, its unshrunk loading on each component (`component_1`, …), its group and covariates, and `misfit`:
        the root mean square of its residuals over that of the median sample, in its worst block. `least_typical` marks
        the largest.
    """
    context.require_dataset(model.dataset)
    covariates, groups = context.covariates.by_sample, context.covariates.groups
    loadings = CovariateTester(context).average_entries(model.sample_scores)
    parts = [pd.DataFrame(loadings, covariates.index, range(1, model.rank + 1)).add_prefix("component_"), covariates]
    if groups is not None and groups.name not in covariates:
        parts.insert(1, groups)
    misfits = pd.concat([_compute_misfits(view, context.blocks[name]) for name, view in model.blocks.items()], axis=1)
    misfit = misfits.max(axis=1).reindex(covariates.index)
    fit = pd.DataFrame({"misfit": misfit, "least_typical": misfit == misfit.max()})
    return pd.concat([*parts, fit], axis=1).reset_index(allow_duplicates=True)


def _compute_misfits(model: RefitResult, context: Context) -> pd.Series:
    fitted = model.factors[0] @ (khatri_rao(model.factors[1:]) * model.weights).T
    residuals, entries = (model.values.reshape(fitted.shape) - fitted).T, context.layout.entry.to_numpy()
    if context.dataset.preprocess.center == "within_sample":
        residuals -= average_rows(residuals, entries)[entries]
    squares = average_rows(residuals**2, context.layout.sample_index.to_numpy())
    errors = pd.DataFrame(squares, context.covariates.by_sample.index).mean(axis=1) ** 0.5
    return errors / errors.median()
