"""Blocks and precision operators against dense formulas, which form each feature's W explicitly."""

import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.optimize import nnls

from rankpick import InputError
from rankpick.decomposition import SparseCP
from rankpick.decomposition.blocks import DataBlock, Precision, split_feature_factor
from rankpick.decomposition.data import PreparedData
from rankpick.decomposition.factors import normalize_columns
from rankpick.decomposition.metrics import HeldOutScorer, compute_residual_moments
from rankpick.decomposition.projection import SampleProjector, compute_normal_equations, fit_component_weights

RANK, SAMPLE_COUNT = 2, 8


def make_dense_precision(precision, observed):
    subjects, effects, rho = precision.subjects[observed], precision.fixed_effects[observed], precision.correlation
    same = (subjects[:, None] == subjects).astype(float)
    inverse = np.eye(len(same)) - same * rho / (1 - rho + same.sum(axis=1) * rho)
    values, vectors = np.linalg.eigh(effects.T @ inverse @ effects)
    basis = inverse @ effects @ vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9])
    dense = np.zeros((len(observed), len(observed)))
    dense[np.ix_(observed, observed)] = inverse - basis @ basis.T
    return dense


def iter_features(blocks):
    """Yield each stacked feature's block index, values and dense W."""
    for index, block in enumerate(blocks):
        for row in block.matrix:
            yield index, np.nan_to_num(row), make_dense_precision(block.precision, ~np.isnan(row))


def make_design(block, factors):
    samples, times = (factor[rows] for factor, rows in zip(factors[1:], block.indices, strict=True))
    return np.einsum("jr,kr->jkr", samples, times).reshape(-1, samples.shape[1])


def make_study(seed, block_count=1, correlation=0.6, effects="batches", missing_rate=0.0, feature_count=14):
    """Block 1 lacks samples and shares two times with block 0. Block 2 is a matrix with a time row of its own."""
    rng = np.random.default_rng(seed)
    indices = [(np.arange(8), np.arange(4)), (np.array([6, 0, 2, 3, 5]), np.array([2, 3, 4])), (np.arange(1, 8), [5])]
    factors = [rng.random((length, RANK)) ** 2 + 0.05 for length in (feature_count * block_count, SAMPLE_COUNT, 6)]
    factors[2] = factors[2][: 3 + block_count]
    blocks = []
    for (samples, times), loadings in zip(indices, np.split(factors[0], block_count), strict=False):
        subjects = np.repeat(np.asarray(samples) // (1 + seed % 2), len(times))  # odd seeds: two samples per subject
        batches = np.eye(2)[rng.permutation(len(subjects)) % 2]
        fixed_effects = {
            "batches": np.column_stack([np.ones(len(subjects)), batches, rng.standard_normal(len(subjects))]),
            "sparse": np.eye(len(subjects))[:, [0]] + np.eye(len(subjects))[:, [-1]],
            "none": np.zeros((len(subjects), 0)),
        }[effects]
        values = 10 * np.einsum("ir,jr,kr->ijk", loadings, factors[1][samples], factors[2][times])
        nuisance = 5 * rng.standard_normal((feature_count, fixed_effects.shape[1])) @ fixed_effects.T
        rho = correlation if len(times) > 1 else 0
        nuisance += 0.2 * rho * rng.standard_normal((feature_count, SAMPLE_COUNT))[:, subjects]
        values += nuisance.reshape(values.shape) + 0.1 * rng.standard_normal(values.shape)
        values[rng.random(values.shape) < missing_rate] = np.nan
        values[:, 1, 0] = np.nan
        precision = Precision(fixed_effects, subjects, rho)
        blocks.append(DataBlock(values, (samples, times), precision, penalty_weight=1 + len(blocks)))
    return blocks, factors


def compute_loss_and_gradients(blocks, factors):
    loss, gradients = 0.0, [np.zeros_like(factor) for factor in factors]
    for feature, (index, values, dense) in enumerate(iter_features(blocks)):
        design, (samples, times) = make_design(blocks[index], factors), blocks[index].indices
        residual = design @ factors[0][feature] - values
        loss += residual @ dense @ residual
        slope = 2 * (dense @ residual).reshape(len(samples), len(times))
        gradients[0][feature] = slope.ravel() @ design
        gradients[1][samples] += slope @ factors[2][times] * factors[0][feature]
        gradients[2][times] += slope.T @ factors[1][samples] * factors[0][feature]
    return loss, gradients


def make_sample_regression(blocks, factors, offsets):
    """Return the stacked cells, their block diagonal W, and their design in the flattened sample loadings."""
    cells, weights, designs = [], [], []
    for feature, (index, values, dense) in enumerate(iter_features(blocks)):
        samples, times = blocks[index].indices
        profiles = factors[2][times] * factors[0][feature]
        designs.append(np.einsum("js,kr->jksr", np.eye(SAMPLE_COUNT)[samples], profiles).reshape(len(values), -1))
        cells.append(values + offsets[index] @ factors[0][feature])
        weights.append(dense)
    return np.concatenate(cells), block_diag(*weights), np.vstack(designs)


@pytest.mark.parametrize(("correlation", "effects"), list(product([0, 0.6, 1], ["none", "sparse", "batches"])))
def test_precision_matches_dense_formula(correlation, effects):
    (block,), _ = make_study(1, 1, correlation, effects, missing_rate=0.4)
    dense = np.array([matrix for _, _, matrix in iter_features([block])])
    precision = block.precision.restrict(~np.isnan(block.matrix))
    np.testing.assert_allclose(precision.apply(block.matrix), np.matvec(dense, np.nan_to_num(block.matrix)), atol=1e-9)
    np.testing.assert_array_equal(precision.degrees_of_freedom, np.linalg.matrix_rank(dense, tol=1e-8))


@pytest.mark.parametrize("missing_rate", [0, 0.2])
def test_fit_fixed_effects_returns_minimum_norm_solution(missing_rate):
    (block,), _ = make_study(0, missing_rate=missing_rate)
    effects, subjects = np.column_stack([block.precision.fixed_effects, np.zeros(32)]), block.precision.subjects
    coefficients = Precision(effects, subjects, 0.6).fit_fixed_effects(block.matrix)
    for row, actual in zip(block.matrix, coefficients, strict=True):
        weighted = effects.T @ make_dense_precision(Precision(None, subjects, 0.6), ~np.isnan(row))
        np.testing.assert_allclose(
            actual, np.linalg.lstsq(weighted @ effects, weighted @ np.nan_to_num(row))[0], atol=1e-9
        )


@pytest.mark.parametrize("seed", range(24))
def test_weighted_fit_is_stationary_and_reports_dense_objective(seed):
    rng = np.random.default_rng(seed)
    block_count, correlation, missing_rate = 1 + seed % 3, [0, 0.6, 1, 0.9][seed // 3 % 4], 0.1 * (seed % 5 < 2)
    blocks, _ = make_study(
        seed, block_count, correlation, missing_rate=missing_rate, feature_count=[14, 150][seed % 4 == 0]
    )
    lambdas, nonneg = [0.2 * (seed % 8 > 2), 0, 0.1 * (seed % 7 == 6)], np.flatnonzero(rng.random(3) < 0.3).tolist()
    data = PreparedData(blocks)
    first = SparseCP(RANK, [0, 0, 0], nonneg, random_state=seed, weight_penalty=0.3).fit(data)
    model = SparseCP(RANK, lambdas, nonneg, init=first.warm_start_, tol=1e-12).fit(data)
    loss, gradients = compute_loss_and_gradients(blocks, model.factors_)
    norms = [np.linalg.norm(factor, axis=0) for factor in model.factors_]
    weights = np.prod(norms, axis=0)
    profile_norms = np.ones((block_count, RANK))
    if block_count > 1 and not lambdas[2]:  # each block's 1-norm is multiplied by the norm of its own time rows
        profile_norms = np.array([np.linalg.norm(model.factors_[2][b.indices[1]], axis=0) for b in blocks])
        for b, loadings, own_norms in zip(
            blocks, split_feature_factor(model.factors_[0], blocks), profile_norms, strict=True
        ):
            slopes = lambdas[0] * b.penalty_weight * np.abs(loadings).sum(axis=0) / np.maximum(own_norms, 1e-12)
            gradients[2][b.indices[1]] += slopes * model.factors_[2][b.indices[1]]
    row_penalties = [
        np.tile(b.penalty_weight * row, (len(b.values), 1)) for b, row in zip(blocks, profile_norms, strict=True)
    ]
    penalties = [lambdas[0] * np.vstack(row_penalties), *lambdas[1:]]
    penalty = sum((lam * np.abs(factor)).sum() for lam, factor in zip(penalties, model.factors_, strict=True))
    assert model.active_count_ == RANK
    assert model.loss_[-1] == pytest.approx(loss + penalty + model.mu_ * weights.sum(), rel=1e-8)
    assert np.diff(model.loss_).max() <= 1e-4 * model.loss_[-1]
    for mode, (factor, gradient) in enumerate(zip(model.factors_, gradients, strict=True)):
        step = 0.5 * (norms[mode] / weights) ** 2
        moved = factor - step * (gradient + model.mu_ * weights * factor / norms[mode] ** 2)
        moved = np.sign(moved) * np.maximum(np.abs(moved) - step * penalties[mode], 0)
        moved = np.maximum(moved, 0) if mode in nonneg else moved
        if any(lambdas) and not lambdas[mode]:
            moved /= np.maximum(np.linalg.norm(moved, axis=0), 1)
        assert np.linalg.norm(moved - factor) < 1e-5 * np.linalg.norm(factor)


@pytest.mark.parametrize("missing_rate", [0, 0.1])
@pytest.mark.parametrize("correlation", [0, 1])
def test_weighted_fit_reaches_planted_optimum_and_estimates_noise_sd(correlation, missing_rate):
    blocks, factors = make_study(0, 3, correlation, missing_rate=missing_rate, feature_count=200)
    data = PreparedData(blocks)
    model = SparseCP(RANK, [0, 0, 0], random_state=0, n_initializations=8, init="svd").fit(data)
    assert model.noise_sd_ == pytest.approx(0.1, rel=0.03)
    assert model.loss_[-1] <= 1.002 * SparseCP(RANK, [0, 0, 0], init=(None, factors)).fit(data).loss_[-1]


def test_fits_share_no_state_through_prepared_data():
    data = PreparedData(make_study(0, 2, missing_rate=0.2)[0])
    losses = [SparseCP(rank, [0.1, 0, 0], random_state=0).fit(data).loss_ for rank in (2, 1, 2)]
    assert losses[0] == losses[2]


def test_prepared_data_stores_only_observed_libraries():
    values = np.full((20, 30, 30), np.nan)
    values[:, np.arange(30), np.arange(30)] = 1.0
    data = PreparedData([DataBlock(values), DataBlock(values[:, :2, :2])])
    assert data.get_tiled(False, np.float32).values.shape == (30 + 2, 32)


CASES = list(product([0, 1], [1, 3], [0, 0.6], ["none", "sparse"], [0, 0.2]))


@pytest.mark.parametrize(("seed", "block_count", "correlation", "effects", "missing_rate"), CASES)
def test_projection_matches_dense_generalized_least_squares(seed, block_count, correlation, effects, missing_rate):
    blocks, factors = make_study(seed, block_count, correlation, effects, missing_rate, feature_count=7)
    offsets = [np.random.default_rng(0).random((block.matrix.shape[1], RANK)) for block in blocks]
    cells, weights, design = make_sample_regression(blocks, factors, offsets)
    covariance = np.linalg.inv(design.T @ weights @ design)
    loadings, variances = SampleProjector(blocks).project(factors, offsets=offsets)
    np.testing.assert_allclose(loadings.ravel(), covariance @ design.T @ weights @ cells, atol=1e-6)
    np.testing.assert_allclose(variances.ravel(), covariance.diagonal(), rtol=1e-6)
    residual = cells - design @ factors[1].ravel()
    moments = compute_residual_moments(blocks, factors, offsets)
    assert moments.squared_errors.sum() == pytest.approx(residual @ weights @ residual)
    assert moments.residuals.sum() == pytest.approx((weights @ residual).sum())


def test_projection_is_nan_for_unidentified_loadings():
    (block,), factors = make_study(0, correlation=1, effects="none")
    block.values[:, 2, 1:] = block.values[:, 3] = np.nan
    loadings, variances = SampleProjector([block]).project(factors)
    assert np.flatnonzero(np.isnan(loadings).all(axis=1)).tolist() == [2, 3]
    assert np.isnan(loadings).sum() == np.isnan(variances).sum() == 2 * RANK
    factors[2][:, 0] = 0.3  # the subject level absorbs a constant profile
    assert np.isnan(SampleProjector([block]).project(factors)[0][0]).tolist() == [True, False]


@pytest.mark.parametrize("rotate_cells", [False, True])
@pytest.mark.parametrize(("seed", "block_count", "correlation", "effects", "missing_rate"), CASES[1::3])
def test_held_out_scorer_matches_dense_conditional_error(
    seed, block_count, correlation, effects, missing_rate, rotate_cells
):
    blocks, factors = make_study(seed, block_count, correlation, effects, missing_rate, feature_count=7)
    offsets, nonneg = [np.random.default_rng(0).random((block.matrix.shape[1], RANK)) for block in blocks], seed == 1
    rng, folds, expected = np.random.default_rng(5), [], 0.0
    for block in blocks:
        unit_shape = len(block.values), 1, block.values.shape[2] if rotate_cells else 1
        units = np.arange(np.prod(unit_shape)).reshape(unit_shape)
        folds.append([np.isin(units, fold) for fold in np.array_split(rng.permutation(units.size), 5)])
    cells, joint, design = make_sample_regression(blocks, factors, offsets)
    for masks in zip(*folds, strict=True):
        kept = [
            DataBlock(np.where(mask, np.nan, block.values), block.indices, block.precision)
            for block, mask in zip(blocks, masks, strict=True)
        ]
        marginal = make_sample_regression(kept, factors, offsets)[1]
        gram = design.T @ marginal @ design + np.diag(np.tile(0.25 / (factors[1] ** 2).mean(axis=0), SAMPLE_COUNT))
        root = np.linalg.cholesky(gram)
        target = np.linalg.solve(root, design.T @ marginal @ cells)
        residual = cells - design @ (nnls(root.T, target)[0] if nonneg else np.linalg.solve(root.T, target))
        expected += residual @ (joint - marginal) @ residual
    moments = HeldOutScorer(blocks, rotate_cells, np.random.default_rng(5)).compute_moments(
        factors, 0.5, nonneg, offsets
    )
    assert moments.squared_errors.sum() == pytest.approx(expected)


@pytest.mark.parametrize("missing_rate", [0, 0.2])
def test_component_weights_and_normal_equations_match_dense_formula(missing_rate):
    blocks, factors = make_study(0, 3, missing_rate=missing_rate)
    factors = [normalize_columns(factor)[0] for factor in factors]
    weights, _ = fit_component_weights(blocks, factors)
    gradient = compute_loss_and_gradients(blocks, [factors[0] * weights, *factors[1:]])[1][0]
    np.testing.assert_allclose((gradient * factors[0]).sum(axis=0), 0, atol=1e-6)
    design = make_design(blocks[0], factors)
    grams, targets = compute_normal_equations(blocks[0].matrix.T, design, blocks[0].precision)
    for gram, target, (_, values, dense) in zip(grams, targets, iter_features(blocks[:1]), strict=True):
        np.testing.assert_allclose(gram, design.T @ dense @ design, atol=1e-10)
        np.testing.assert_allclose(target, design.T @ dense @ values, atol=1e-9)


def test_prepared_data_refuses_cells_that_fixed_effects_absorb():
    with pytest.raises(InputError, match="fixed effects absorb"):
        PreparedData([DataBlock(np.ones((2, 2, 2)), precision=Precision(np.eye(4), np.zeros(4, int)))])


@pytest.mark.parametrize("correlation", [0, 0.6, 1])
def test_weighted_fit_reaches_objective_of_reference_implementation(correlation, monkeypatch):
    path = Path(__file__).parents[3] / "shared" / "mixed_cp.py"
    if not path.exists():
        pytest.skip("../shared is absent")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # the script sets it, and this restores it
    reference = runpy.run_path(str(path))
    (block,), _ = make_study(0, correlation=correlation, feature_count=60)
    model = SparseCP(RANK, [0, 0, 0], tol=1e-9, random_state=0, weight_penalty=0.3).fit(PreparedData([block]))
    (libraries,) = np.nonzero(~np.isnan(block.matrix[0]))
    (subjects, times), values = np.divmod(libraries, 4), block.matrix[:, libraries]
    dense = reference["make_weight_matrix"](block.precision.fixed_effects[libraries], subjects, correlation)
    problem = (values @ dense).T @ values @ dense, np.vdot(values @ dense, values), dense, subjects, times, 4, RANK
    start = *model.factors_[1:], np.linalg.norm(model.factors_[0], axis=0)
    assert model.loss_[-1] == pytest.approx(reference["run_als"](*problem, model.mu_, None, 500, start)[0], rel=1e-6)
    assert model.loss_[-1] <= (1 + 1e-6) * reference["run_als"](*problem, model.mu_, np.random.default_rng(0), 500)[0]
