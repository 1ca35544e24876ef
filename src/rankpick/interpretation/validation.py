"""Whether each result's members, course and covariate effects hold in a second cohort."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import numpy as np
import pandas as pd

from rankpick.config.params import CPParams
from rankpick.context import Context, load_context
from rankpick.context.covariates import is_categorical
from rankpick.context.permutation import compute_q_values
from rankpick.decomposition.blocks import Precision
from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE, khatri_rao, normalize_columns
from rankpick.decomposition.model import FittedModel
from rankpick.decomposition.projection import SampleProjector, compute_normal_equations
from rankpick.diagnostics import RefitResult
from rankpick.exceptions import InputError
from rankpick.interpretation.associations import associate
from rankpick.interpretation.scores import library_scores, regress_libraries
from rankpick.interpretation.wording import SIGNIFICANCE_LEVEL
from rankpick.io import BlockDataset, Dataset, get_blocks
from rankpick.io.labels import LabelMatcher, find_name
from rankpick.loading import read_new_samples
from rankpick.preprocessing import Pipeline
from rankpick.preprocessing.nuisance import find_numeric_effects, make_nuisance_design

_FEATURE_FOLDS = 10
_MEMBER_Z, _CLEAR_Z = 1.645, 3.0  # one-sided 5% for a member; a clear effect otherwise
_MIN_CONFIRMED_SHARE, _MIN_COURSE_MATCH = 0.5, 0.8
_MIN_PROFILE_VARIATION = 0.3  # the norm of a centered unit profile, below which it is flat
_TEST_COLUMNS = ["test", "n", "effect", "effect_measure", "direction", "p", "q"]


@dataclass(frozen=True, repr=False)
class Validation:
    """The result of `validate_model`.

    Attributes
    ----------
    components : DataFrame with a row per result
        `member_match` is the cosine between the model's feature loadings and the cohort's, `members_confirmed` the
        share of members that follow the component there, `course_match` the cosine between the centered time
        profiles (NaN without a course), and `match` their product. `members_hold` and `course_holds` are the verdicts.
        With blocks, this and `tests` have a `block` column, and each block is tested on its own data.
    tests : DataFrame with a row per result and covariate
        The test in the cohort, as in `associate`, beside `training_q`. `effect_holds` is NA unless the training data
        showed the effect and the cohort has the covariate, with two or more of its categories.
    scores : DataFrame of shape (n_samples, rank)
        As from `model.transform`, with its `attrs`.
    sources : dict of str to str
        The SHA-256 digest of each of the cohort's files, by path.
    shared_samples : list of str
        The cohort's sample labels that the training data have too.
    """

    components: pd.DataFrame
    tests: pd.DataFrame
    scores: pd.DataFrame
    sources: dict[str, str]
    shared_samples: list[str]

    def __repr__(self) -> str:
        return f"<Validation: {len(self.scores):,} samples>\n{self.components.to_string(index=False)}"

    @property
    def table(self) -> pd.DataFrame:
        """`components` joined to `tests`, as in validation.csv."""
        return self.components.merge(self.tests, how="left")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class _ProjectedModel(FittedModel):
    """A model whose samples are replaced by a cohort's, with the attributes of `RefitResult` that tests read."""

    dataset: Dataset
    values: np.ndarray
    main_blocks: list[str]


@contextmanager
def _prefix_errors(block_name: str = "") -> Iterator[None]:
    """Attribute an `InputError` to the key `validation`, in place of `data`."""
    try:
        yield
    except InputError as error:
        message = re.sub("(?m)^data: ", "", str(error)).replace("under `data`", "under `validation`")
        raise InputError(f"validation{block_name and f'.{block_name}'}: {message}") from None


def get_validation_keys(params: CPParams, dataset: Dataset | BlockDataset) -> dict[str, Any]:
    """Check the `validation` cohort of a params file against `dataset`, and return the keywords of `validate_model`.

    Omitted keys are those of `data`, except `exclude`. `metadata` defaults to the training tables that join the cohort.
    """
    sources, metadata = {}, {}
    for name, block in params.get_blocks().items():
        overrides = (params.validation or {}).get(name) if name else params.validation
        if overrides is None:
            continue
        with _prefix_errors(name):
            if not isinstance(overrides, Mapping):
                raise InputError(f"give keys of `data`, such as `path`, not {overrides!r:.60}.")
            replaced = {"path", "example"} if {"path", "example"} & overrides.keys() else set()
            keys = {key: getattr(block.data, key) for key in block.data.model_fields_set - replaced - {"exclude"}}
            keys |= {"covariates": block.covariates, "annotation": block.annotation and block.annotation.path}
            sources[name] = keys | {key: value for key, value in overrides.items() if key != "metadata"}
            cohort = _read_cohort(sources[name], get_blocks(dataset)[name])
            if "metadata" in overrides:
                metadata[name] = overrides["metadata"]
            else:
                metadata[name] = [table for table in block.metadata if _can_join(table, cohort)]
            load_context(cohort, metadata=metadata[name])
    if "" in sources:
        return {"source": sources[""], "metadata": metadata[""]}
    return {"source": sources, "metadata": metadata}


def _read_cohort(keys: Mapping[str, Any], training: Dataset) -> Dataset:
    """Read a cohort without a model, and raise the `InputError` that a model of `training` would."""
    pipeline = cast(Pipeline, training.pipeline)
    dataset = read_new_samples(keys, {}, pipeline, training.modes, training.labels, training.sample_axis).dataset
    make_nuisance_design(dataset, training.preprocess, numeric=find_numeric_effects(training))
    return _select_observed(dataset, training.preprocess.center)


def _can_join(table: Any, cohort: Dataset) -> bool:
    try:
        load_context(cohort, metadata=table)
    except InputError:
        return False
    return True


def _select_observed(dataset: Dataset, center: bool | str | None) -> Dataset:
    """Drop the labels that have no value, and the names in `remove` that have no column."""
    removed = [name for name in dataset.preprocess.remove if name == "group" or name in dataset.libraries]
    settings = dataset.preprocess.model_copy(update={"center": center, "remove": removed})
    return replace(dataset, preprocess=settings).drop_empty_slices()


def validate_model(
    model: RefitResult, context: Context, source: Any = None, *, metadata: Any = None, **keys: Any
) -> Validation:
    """Test a model's results in a second cohort. Nothing is refitted.

    Parameters
    ----------
    model : RefitResult
    context : Context
        The context of `model.dataset`. Its tested covariates are tested in the cohort, if that has them.
    source, **keys
        The cohort's raw data, as for `model.transform`.
    metadata : path, DataFrame or list of them, optional
        More covariates of the cohort, as for `load_context`. With blocks, also a dict of them by block.

    Returns
    -------
    Validation
    """
    context.require_dataset(model.dataset)
    with _prefix_errors():
        alignments = model.align_samples(source, **keys)
    sources: dict[str, str] = {}
    components, tests, shared_samples = {}, {}, set()
    for name, alignment in alignments.items():
        view, view_context, dataset = model.blocks[name], context.blocks[name], alignment.dataset
        view_metadata = metadata.get(name) if isinstance(metadata, Mapping) else metadata
        with _prefix_errors(name):
            cohort, precision = _project_model(view, dataset)
            cohort_context = load_context(cohort.dataset, metadata=view_metadata)
            tested = cohort_context.covariates.tested
            if adjusted := [key for key in view_context.covariates.adjusted if find_name(key, tested)]:
                cohort_context = load_context(cohort.dataset, metadata=view_metadata, adjust=adjusted)
        components[name] = _match_components(view, cohort, precision)[view.robust]
        tests[name] = _compare_tests(view, view_context, cast(RefitResult, cohort), cohort_context)
        sources |= dataset.sources | cohort_context.sources
        shared_samples |= set(model.dataset.samples) & set(dataset.samples)
    scores = model.score_alignments(alignments)
    return Validation(_concatenate(components), _concatenate(tests), scores, sources, sorted(shared_samples))


def _concatenate(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the blocks' tables, with a `block` column if they have names."""
    table = pd.concat(tables, names=["block"]).reset_index(level=0, drop="" in tables)
    return table.sort_values("component", kind="stable", ignore_index=True)


def _project_model(model: FittedModel, dataset: Dataset) -> tuple[_ProjectedModel, Precision]:
    """Restrict `model` to the labels that `dataset` has values for. Also returns W, with a free intercept."""
    assert model.nuisance
    block, factors = model.adjust_dataset(dataset)
    scores, unit_variances = SampleProjector([block]).project(factors)
    observed = _select_observed(dataset, model.nuisance.center)
    rows = [pd.Index(labels).isin(kept) for labels, kept in zip(dataset.labels, observed.labels, strict=True)]
    factors = [np.nan_to_num(scores) if axis == model.sample_axis else own for axis, own in enumerate(model.factors)]
    nuisance = replace(
        model.nuisance, coefficients=model.nuisance.coefficients[rows[0]], scales=model.nuisance.scales[rows[0]]
    )
    block = nuisance.adjust_dataset(observed)
    attributes = {field.name: getattr(model, field.name) for field in fields(FittedModel)}
    attributes |= {name: attributes[name][rows[0]] for name in ("members", "frequency", "median", "low", "high")}
    attributes |= {
        "labels": observed.labels,
        "factors": [factor[mask] for factor, mask in zip(factors, rows, strict=True)],
        "weights": np.ones(model.rank),
        "nuisance": nuisance,
        "main_blocks": [""] * model.rank,
        "sample_scores": scores[rows[model.sample_axis]],
        "sample_score_variances": unit_variances[rows[model.sample_axis]] * model.noise_sd**2,
    }
    cohort = _ProjectedModel(**attributes, dataset=observed, values=np.moveaxis(block.values, 1, model.sample_axis))
    effects = np.c_[np.ones(len(block.precision.subjects)), block.precision.fixed_effects]
    return cohort, Precision(effects, block.precision.subjects, block.precision.correlation)


def _match_components(model: FittedModel, cohort: _ProjectedModel, precision: Precision) -> pd.DataFrame:
    """Return `Validation.components` for all components of a one-tensor model."""
    values = np.moveaxis(cohort.values, cohort.sample_axis, 1)
    members, confirmed = _match_members(cohort, values.reshape(len(values), -1), precision)
    courses = _match_courses(model, cohort, values)
    members_hold = (members > MIN_ROBUST_CONGRUENCE) & (confirmed >= _MIN_CONFIRMED_SHARE)
    return pd.DataFrame(
        {
            "component": np.arange(1, model.rank + 1),
            "match": members.clip(0) * np.nan_to_num(courses, nan=1).clip(0),
            "member_match": members,
            "members_confirmed": confirmed,
            "members_hold": members_hold,
            "course_match": courses,
            "course_holds": pd.arrays.BooleanArray(members_hold & (courses >= _MIN_COURSE_MATCH), np.isnan(courses)),
        }
    )


def _match_members(cohort: FittedModel, matrix: np.ndarray, precision: Precision) -> tuple[np.ndarray, np.ndarray]:
    """Re-estimate the feature loadings in the cohort, and return `member_match` and `members_confirmed`.

    Each fold of features is regressed on scores from the other folds. Otherwise a feature's own noise would confirm it.
    """
    loadings, folds = cohort.factors[0], np.arange(len(matrix)) % _FEATURE_FOLDS
    estimates, z_scores = np.zeros((2, *loadings.shape))
    for fold in np.unique(folds):
        held_out = folds == fold
        scores = regress_libraries(matrix[~held_out], loadings[~held_out], rtol=1e-6)
        grams, targets = compute_normal_equations(matrix[held_out].T, scores, precision)
        inverses = np.linalg.pinv(grams, rtol=1e-10, hermitian=True)
        estimates[held_out] = np.matvec(inverses, targets)
        residuals = matrix[held_out] - estimates[held_out] @ scores.T
        own_precision, residuals = precision.restrict(~np.isnan(residuals)), np.nan_to_num(residuals)
        squares = (residuals * own_precision.apply(residuals)).sum(axis=1)
        variances = squares / np.maximum(own_precision.degrees_of_freedom - cohort.rank, 1)
        errors = np.sqrt(np.abs(variances[:, None] * np.einsum("irr->ir", inverses)))
        z_scores[held_out] = estimates[held_out] / np.maximum(errors, 1e-12)
    # Null features are zeroed, as in the sparse model: their noise would otherwise dominate the cosine.
    estimates *= (loadings != 0) | (np.abs(z_scores) > _CLEAR_Z)
    cosines = (normalize_columns(estimates)[0] * normalize_columns(loadings)[0]).sum(axis=0)
    members = np.where(cohort.members.any(axis=0), cohort.members, loadings != 0)
    confirmed = (members & (z_scores * np.sign(loadings) > _MEMBER_Z)).sum(axis=0) / np.maximum(members.sum(axis=0), 1)
    return cosines, confirmed


def _match_courses(model: FittedModel, cohort: FittedModel, values: np.ndarray) -> np.ndarray:
    """Return the cosine between each centered time profile and the cohort's own, which the model's does not inform.

    It is negative if the training samples share a direction of change and the cohort's mean opposes it.
    """
    scores = regress_libraries(values.reshape(len(values), -1), cohort.factors[0], rtol=1e-6)
    scores = scores.reshape(values.shape[1], -1, model.rank)
    scores[np.isnan(values).all(axis=0).reshape(scores.shape[:2])] = np.nan
    others = [factor for axis, factor in enumerate(cohort.factors) if axis not in (0, cohort.sample_axis)]
    profiles = normalize_columns(khatri_rao([np.ones((1, model.rank)), *others]))[0]
    profiles, variation = normalize_columns(profiles - profiles.mean(axis=0))
    centering, matches = np.eye(len(profiles)) - 1 / len(profiles), np.full(model.rank, np.nan)
    for index in np.flatnonzero(model.has_time_profile & (variation > _MIN_PROFILE_VARIATION)):
        observed, filled = (~np.isnan(scores[..., index])).astype(float), np.nan_to_num(scores[..., index])
        # Differences within samples exclude sample levels and cohort offsets, and tolerate missing times.
        counts = observed.T @ observed
        is_paired = (counts > 0) & ~np.eye(len(counts), dtype=bool)
        if not is_paired.any():
            continue
        squares, sums = (filled**2).T @ observed, filled.T @ observed
        distances = (squares + squares.T - 2 * filled.T @ filled) / np.maximum(counts, 1)
        distances[counts == 0] = distances[is_paired].mean()
        cosine = abs(np.linalg.eigh(-centering @ distances @ centering).eigenvectors[:, -1] @ profiles[:, index])
        training = pd.Series(model.sample_scores[:, index])
        if abs(training.mean()) > _CLEAR_Z * training.sem():
            mean_changes = ((sums - sums.T) / np.maximum(counts, 1)).mean(axis=1)
            matches[index] = cosine * np.sign(training.mean() * (mean_changes @ profiles[:, index]))
        elif len(profiles) > 2:  # two centered times always have cosine 1
            matches[index] = cosine
    return matches


def _compare_tests(model: RefitResult, context: Context, cohort: RefitResult, cohort_context: Context) -> pd.DataFrame:
    """Join the training tests to the cohort's. An effect holds if it is significant there and has the same pattern."""
    training, repeated = associate(model, context), associate(cohort, cohort_context)
    if cohort_context.covariates.adjusted:
        repeated = repeated.assign(p=repeated.p_adjusted, q=repeated.q_adjusted)
    tests = training.rename(columns={"q": "training_q", "reported": "training_reported"})
    tests = tests[["component", "covariate", "variable", "term", "training_q", "training_reported"]]
    names = repeated.variable.unique().tolist()
    matches = {name: names[index] for name in set(tests.variable) for index in find_name(name, names)[:1]}
    tests = tests.assign(cohort_variable=tests.variable.map(matches).astype(repeated.variable.dtype))
    keys = ["component", "cohort_variable", "term"]
    tests = tests.merge(repeated.assign(cohort_variable=repeated.variable)[keys + _TEST_COLUMNS], how="left", on=keys)
    tests = tests.astype({"n": "Int64"}).assign(effect_holds=pd.Series(pd.NA, tests.index, dtype="boolean"))
    claims, agreements = tests[tests.training_reported & tests.p.notna()], {}
    scores = [library_scores(model, context), library_scores(cohort, cohort_context)] if len(claims) else []
    for row, claim in claims.iterrows():
        designs = _encode_shared_levels(
            context.get_library_covariate(claim.variable), cohort_context.get_library_covariate(claim.cohort_variable)
        )
        if designs:
            first, second = (_compute_effect_pattern(claim, *pair) for pair in zip(scores, designs, strict=True))
            agreements[row] = (first * second).sum(axis=None) > 0
    for row, q in zip(agreements, compute_q_values(tests.p[list(agreements)]), strict=True):
        tests.loc[row, "effect_holds"] = bool(q < SIGNIFICANCE_LEVEL and agreements[row])
    return tests.drop(columns=["variable", "cohort_variable", "term"])


def _encode_shared_levels(first: pd.Series, second: pd.Series) -> list[pd.DataFrame]:
    """Return for each cohort the covariate's ranks, or indicators of the categories that both have, by library.

    The list is empty if they share fewer than two categories.
    """
    first, second = (covariate.reset_index(drop=True).dropna() for covariate in (first, second))
    if not (is_categorical(first) or is_categorical(second)):
        return [covariate.rank(pct=True).to_frame("rank") for covariate in (first, second)]
    matcher = LabelMatcher(first.astype(str).unique())
    codes = [pd.Series(matcher.find(covariate.astype(str)), covariate.index) for covariate in (first, second)]
    shared = set(codes[1]) - {-1}
    return [pd.get_dummies(code[code.isin(shared)]) for code in codes] if len(shared) > 1 else []


def _compute_effect_pattern(test: pd.Series, scores: pd.DataFrame, design: pd.DataFrame) -> pd.DataFrame:
    """Return the covariance of the scores with each column of `design`, at each time."""
    scores = scores[(scores.component == test.component) & scores.on_course & scores.library.isin(design.index)]
    deviations = scores.observed - scores.groupby("time")["observed"].transform("mean")
    pattern = design.loc[scores.library].set_axis(scores.index).mul(deviations, axis=0).groupby(scores.time).mean()
    return pattern - pattern.mean() if test.term == "interaction" else pattern
