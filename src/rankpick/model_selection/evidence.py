"""Evidence for components from the study design: covariates, and time courses that the subjects share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincc

from rankpick.context import Context
from rankpick.context.comparisons import CovariateTester, compute_precision_weights
from rankpick.context.permutation import average_rows, compute_basis, make_permutations, residualize
from rankpick.decomposition.blocks import DataBlock, split_feature_factor
from rankpick.decomposition.factors import compute_cosine_products, normalize_columns
from rankpick.decomposition.nuisance import center_values
from rankpick.decomposition.projection import SampleProjector
from rankpick.decomposition.scoring import mask_unmeasured_scores
from rankpick.model_selection.training import TrainingSet

DESIGN_ALPHA = 0.025  # for covariates and for shared courses, so 0.05 in all
_PERMUTATION_COUNT, _SIGN_FLIP_COUNT = 1999, 199
_MAX_CHUNK_SIZE = 2**22  # numbers that the permuted scores hold at a time
_MIN_SHARED_FRACTION = 0.5  # of a component's squared sample loadings that their mean accounts for


class ComponentScores(NamedTuple):
    """What the tests need of one model of all the data. None of it depends on the covariates."""

    scores: np.ndarray  # (n_entries, rank): unshrunk sample loadings, NaN where a sample has none
    variances: np.ndarray  # (n_entries, rank)
    loadings: np.ndarray  # (n_entries, rank): the fitted ones, which stay bounded where a sample has few libraries
    gram: np.ndarray  # (rank, rank): the inner products of the other modes, over the data's sum of squares
    course_p: np.ndarray  # (rank,)


class DesignEvidence(NamedTuple):
    """Which components of one model the design confirms."""

    confirmed: np.ndarray  # (rank,) bool
    share: float  # of the data's sum of squares, that the confirming covariates explain through the components


def _test_shared_course(residuals: np.ndarray, profile: np.ndarray, units: np.ndarray) -> float:
    """Test whether each unit's course along `profile` agrees with the courses of the other units.

    `residuals` is (n_features, n_entries, n_times). The null distribution flips the sign of each unit's course, and
    takes the best of all profiles, since the fit chose `profile` from the same data.
    """
    observed = ~np.isnan(residuals)
    means = np.nansum(residuals, axis=2, keepdims=True) / np.maximum(observed.sum(axis=2, keepdims=True), 1)
    courses = np.where(observed, residuals - means, 0).swapaxes(0, 1)
    courses = np.tensordot(units == np.unique(units)[:, None], courses, 1)
    # Only inner products over the features matter, and the triangular factor has the same ones with fewer rows.
    if courses.shape[1] > 2 * (column_count := courses[:, 0].size):
        root = np.linalg.qr(courses.swapaxes(0, 1).reshape(-1, column_count), mode="r")
        courses = root.reshape(column_count, len(courses), -1).swapaxes(0, 1)
    courses = courses.astype(np.float32, order="C")
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (_SIGN_FLIP_COUNT + 1, len(courses)))
    signs[0] = 1
    own = np.tensordot(courses, courses, ((0, 1), (0, 1)))
    chunks = np.array_split(signs, 1 + len(signs) * courses[0].size // _MAX_CHUNK_SIZE)
    products = np.concatenate([(sums := np.tensordot(chunk, courses, 1)).mT @ sums - own for chunk in chunks])
    contrast = normalize_columns((profile - profile.mean())[:, None])[0][:, 0]
    return float(np.mean(np.linalg.eigvalsh(products)[:, -1] >= contrast @ products[0] @ contrast * (1 - 1e-5)))


def _test_shared_courses(
    block: DataBlock, loadings: np.ndarray, factors: Sequence[np.ndarray], units: np.ndarray
) -> np.ndarray:
    """Return a p-value for each component of a centered block that is mostly one course of all subjects, else 1."""
    samples, p_values = factors[1][block.indices[0]], np.ones(loadings.shape[1])
    is_shared = samples.mean(axis=0) ** 2 > _MIN_SHARED_FRACTION * (samples**2).mean(axis=0)
    if block.values[0, 0].size > 1 and (candidates := np.flatnonzero(is_shared & loadings.any(axis=0))).size:
        design = block.compute_design(factors)
        weighted = block.precision.apply(design.T)
        # Unshrunk feature loadings, so that what a penalty leaves of one component does not confirm another.
        loadings = np.nan_to_num(block.matrix) @ weighted.T @ np.linalg.pinv(weighted @ design, hermitian=True)
        design = block.precision.remove_fixed_effects(design.T)
        residuals = block.matrix - loadings @ design
        for index in candidates:
            partial = (residuals + np.outer(loadings[:, index], design[index])).reshape(*block.values.shape[:2], -1)
            profile = samples[:, index] @ block.compute_design(factors)[:, index].reshape(len(samples), -1)
            p_values[index] = _test_shared_course(partial, profile, units[block.indices[0]])
    return p_values


def compute_component_scores(
    training: TrainingSet, factors: Sequence[np.ndarray], noise_sd: float, units: np.ndarray
) -> ComponentScores:
    """Compute the unshrunk sample loadings of a model of all the data, and test its shared courses."""
    unit_factors, norms = zip(*map(normalize_columns, factors), strict=True)
    factors = [unit_factors[0], unit_factors[1] * np.prod(norms, axis=0), *unit_factors[2:]]
    test_set = training.make_test_set(np.arange(len(units)))
    offsets = training.compute_offsets(factors, test_set.effects)
    scores, unit_variances = SampleProjector(test_set.blocks).project(factors, offsets=offsets)
    grams = np.array([compute_cosine_products(own) for own in training.context.split_factors(factors)])
    gram = grams.sum(axis=0)
    scores = mask_unmeasured_scores(
        scores, test_set.blocks, grams.diagonal(0, 1, 2) / np.maximum(gram.diagonal(), 1e-300)
    )
    gram /= sum(np.nansum(center_values(block) ** 2) for block in training.blocks) or 1.0
    parts = zip(training.blocks, split_feature_factor(factors[0], training.blocks), training.nuisances, strict=True)
    p_values = [_test_shared_courses(block, a, factors, units) for block, a, nuisance in parts if nuisance.center]
    course_p = np.min(p_values, axis=0) * len(p_values) if p_values else np.ones(len(gram))
    return ComponentScores(scores, unit_variances * noise_sd**2, factors[1], gram, course_p)


def _standardize_scores(
    scores: np.ndarray, variances: np.ndarray, nuisance: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Return residuals of unit norm, divided by their SDs so that they are exchangeable. Missing rows are 0."""
    standardized = np.zeros_like(scores)
    for column, known in enumerate((np.isfinite(scores) & (variances > 0)).T):
        if known.sum() > 2:
            weights = compute_precision_weights(scores[known, column], variances[known, column])
            codes = np.unique(strata[known], return_inverse=True)[1]
            residuals = residualize(scores[known, column, None], nuisance[known], codes, weights)[0][:, 0]
            standardized[known, column] = residuals * np.sqrt(weights)
    return normalize_columns(standardized)[0]


def center_columns(design: np.ndarray) -> np.ndarray:
    """Subtract each column's mean, and give a missing value 0."""
    return np.nan_to_num(design - average_rows(design, np.zeros(len(design), int))) if design.size else design


def _permute_jointly(scores: np.ndarray, bases: list[np.ndarray], strata: np.ndarray) -> np.ndarray:
    """Return the (n_covariates, n_columns) p-values of `scores`, corrected by the smallest in each permutation."""
    orders = make_permutations(tuple(strata.tolist()), _PERMUTATION_COUNT)
    model_df = np.array([basis.shape[1] for basis in bases])
    residual_df = np.maximum(len(scores) - len(np.unique(strata)) - model_df, 1)
    stacked, starts = np.hstack(bases).T, np.cumsum(model_df) - model_df

    def compute_r2(chunk: np.ndarray) -> np.ndarray:
        return np.minimum(np.add.reduceat((stacked @ scores[chunk]) ** 2, starts, axis=1), 1)

    chunks = np.array_split(orders, 1 + len(orders) * max(stacked.shape) * scores.shape[1] // _MAX_CHUNK_SIZE)
    largest = np.concatenate([compute_r2(chunk).max(axis=2) for chunk in chunks])
    null = np.sort(betaincc(model_df / 2, residual_df / 2, largest).min(axis=1))
    observed = betaincc(model_df[:, None] / 2, residual_df[:, None] / 2, compute_r2(orders[:1])[0])
    return np.searchsorted(null, observed * (1 + 1e-6), side="right") / len(null)


def collect_design_evidence(models: Sequence[ComponentScores], context: Context | None) -> list[DesignEvidence]:
    """Test all components of all `models` against all covariates of the samples, as one family.

    No fit sees the covariates, so permuting independent units gives the null distribution of the smallest p-value
    over ranks, components and covariates (Westfall and Young 1993).
    """
    scores, variances = np.hstack([m.scores for m in models]), np.hstack([m.variances for m in models])
    confirmed, explained = np.zeros(scores.shape[1], dtype=bool), np.zeros_like(scores)
    if context is not None:
        tester, covariates = CovariateTester(context), context.covariates
        loadings = np.hstack([model.loadings for model in models])
        scores, variances, loadings = map(tester.average_entries, (scores, variances, loadings))
        explained = np.zeros_like(scores)
        nuisance = center_columns(tester.encode([*tester.removed_numbers, *covariates.adjusted])[:, 0])
        families = defaultdict(list)  # covariates that vary within units are permuted differently
        for name in (name for name in covariates.tested if name in covariates.by_sample):
            rows, strata = tester.assign_rows(design := tester.encode([name]))
            design = average_rows(center_columns(design[:, 0]), rows)
            if (basis := compute_basis(residualize(design, average_rows(nuisance, rows), strata)[0])).shape[1]:
                families[tuple(rows), tuple(strata)].append(basis)
        for (row_codes, stratum_codes), bases in families.items():
            rows, strata = np.array(row_codes), np.array(stratum_codes)
            row_scores, row_variances, row_nuisance, row_loadings = (
                average_rows(array, rows) for array in (scores, variances, nuisance, loadings)
            )
            standardized = _standardize_scores(row_scores, row_variances, row_nuisance, strata)
            p_values = _permute_jointly(standardized, bases, strata)
            is_significant = p_values * len(families) <= DESIGN_ALPHA
            for column in np.flatnonzero(is_significant.any(axis=0)):
                basis = compute_basis(np.hstack([bases[index] for index in np.flatnonzero(is_significant[:, column])]))
                explained[:, column] = (basis @ (basis.T @ center_columns(row_loadings[:, [column]])))[rows, 0]
                confirmed[column] = True
    stops = np.cumsum([len(model.gram) for model in models])[:-1]
    return [
        DesignEvidence(by_covariate | (model.course_p <= DESIGN_ALPHA), float((part.T @ part * model.gram).sum()))
        for model, by_covariate, part in zip(
            models, np.split(confirmed, stops), np.hsplit(explained, stops), strict=True
        )
    ]
