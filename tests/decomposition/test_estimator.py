import json
from pathlib import Path

import numpy as np
import pytest
import tensorly as tl
from simulators import make_planted
from sklearn.base import clone
from tensorly.cp_tensor import CPTensor
from tensorly.decomposition import non_negative_parafac_hals, parafac

from rankpick import InputError, SparseCP, factor_match_score
from rankpick.decomposition import ConvergenceWarning
from rankpick.decomposition.data import PreparedData


def make_noisy_tensor(shape, rank, seed, missing_rate=0.0, absent_count=0):
    rng = np.random.default_rng(seed)
    tensor = tl.cp_to_tensor((None, [rng.random((length, rank)) ** 2 for length in shape]))
    tensor += 0.3 * tensor.std() * rng.standard_normal(shape)
    tensor[rng.random(shape) < missing_rate] = np.nan
    for _ in range(absent_count):
        tensor[(slice(None), *rng.integers(shape[1:]))] = np.nan
    return tensor


def compute_objective(tensor, cp, lambdas):
    penalty = sum(lam * np.abs(factor).sum() for lam, factor in zip(lambdas, cp.factors, strict=True))
    return np.nansum((tensor - tl.cp_to_tensor(cp)) ** 2) + penalty


def compute_optimality_gap(tensor, cp, lambdas, nonneg):
    """How far one proximal gradient step moves any factor, relative to its size. 0 at a stationary point."""
    residual, worst = np.nan_to_num(tl.cp_to_tensor(cp) - tensor), 0.0
    for mode, (factor, lam) in enumerate(zip(cp.factors, lambdas, strict=True)):
        design = tl.tenalg.khatri_rao(cp.factors, skip_matrix=mode)
        step = 1 / (2 * np.maximum((design**2).sum(axis=0), 1e-30))
        moved = factor - step * 2 * (tl.unfold(residual, mode) @ design)
        moved = np.sign(moved) * np.maximum(np.abs(moved) - step * lam, 0)
        if mode in nonneg:
            moved = np.maximum(moved, 0)
        if any(lambdas) and not lam:
            moved /= np.maximum(np.linalg.norm(moved, axis=0), 1)
        worst = max(worst, np.linalg.norm(moved - factor) / np.linalg.norm(factor))
    return worst


def make_random_problem(seed):
    """Any mode may be the longest, penalized or non-negative, with missing cells or absent libraries."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.permutation([int(rng.choice([25, 300])), 9, 6, 4][: 3 + (seed % 4 == 3)]))
    lambdas = [0.1 * float(rng.random() < 0.4) for _ in shape]
    nonneg = [mode for mode in range(len(shape)) if rng.random() < 0.4]
    return (
        make_noisy_tensor(shape, 3, seed, missing_rate=0.1 * (seed % 3 == 1), absent_count=3 * (seed % 2)),
        lambdas,
        nonneg,
    )


@pytest.mark.parametrize("seed", range(36))
def test_fit_is_feasible_and_stationary_and_reports_its_objective(seed):
    tensor, lambdas, nonneg = make_random_problem(seed)
    model = SparseCP(3, lambdas, nonneg, tol=1e-11, random_state=seed)
    cp = model.fit_transform(tensor)
    assert model.converged_
    assert model.loss_[-1] == pytest.approx(compute_objective(tensor, cp, lambdas), rel=1e-10)
    assert compute_optimality_gap(tensor, cp, lambdas, nonneg) < 1e-4
    assert all(cp.factors[mode].min() >= 0 for mode in nonneg)
    if any(lambdas):
        free = [factor for factor, lam in zip(cp.factors, lambdas, strict=True) if not lam]
        assert all(np.linalg.norm(factor, axis=0).max() <= 1 + 1e-9 for factor in free)


@pytest.mark.parametrize("seed", range(12))
def test_fit_default_tolerance_converges_monotonically_near_optimum(seed):
    tensor, lambdas, nonneg = make_random_problem(seed)
    _, losses = SparseCP(3, lambdas, nonneg, random_state=seed).fit_transform(tensor, return_losses=True)
    _, exact = SparseCP(3, lambdas, nonneg, tol=1e-11, random_state=seed).fit_transform(tensor, return_losses=True)
    assert losses[-1] <= exact[-1] * 1.001
    assert np.diff(losses).max() <= 1e-5 * losses[-1]


@pytest.mark.parametrize("shape", [(200, 8, 5), (7, 40, 6), (12, 6, 5, 4)])
def test_fit_unpenalized_objective_matches_tensorly(shape):
    tensor, zeros = make_noisy_tensor(shape, 3, 0), [0] * len(shape)
    incomplete = np.where(np.random.default_rng(1).random(shape) < 0.15, np.nan, tensor)
    cases = [
        (tensor, None, parafac(tensor, 3, n_iter_max=300)),
        (tensor, range(len(shape)), non_negative_parafac_hals(tensor, 3, n_iter_max=60)),
        (incomplete, None, parafac(np.nan_to_num(incomplete), 3, mask=~np.isnan(incomplete), n_iter_max=300)),
    ]
    for data, nonneg, reference in cases:
        actual = SparseCP(3, zeros, nonneg, random_state=0).fit_transform(data)
        assert compute_objective(data, actual, zeros) <= compute_objective(data, reference, zeros) * (1 + 1e-4)


def test_fit_predicts_missing_cells():
    truth = tl.cp_to_tensor((None, [np.random.default_rng(n).random((n, 2)) + 0.5 for n in (40, 8, 5)]))
    tensor = np.where(np.random.default_rng(0).random(truth.shape) < 0.3, np.nan, truth)
    tensor[:, 2, 3] = np.nan
    cp = SparseCP(2, [0, 0, 0], random_state=0).fit_transform(np.ma.masked_invalid(tensor))
    np.testing.assert_allclose(tl.cp_to_tensor(cp), truth, rtol=1e-3)


@pytest.mark.parametrize("axis", range(3))
def test_fit_gives_empty_slice_zero_loadings(axis):
    tensor = make_noisy_tensor((60, 8, 5), 2, 0)
    np.moveaxis(tensor, axis, 0)[1] = np.nan
    assert not SparseCP(2, [0.1, 0, 0], random_state=0).fit_transform(tensor).factors[axis][1].any()


def test_fit_recovers_planted_components_and_support():
    simulation = make_planted((400, 20, 8), 4, noise=0.3, seed=3)
    cp = SparseCP(4, [1.5, 0, 0], random_state=0).fit_transform(simulation.dataset.values)
    assert factor_match_score(cp, (None, simulation.factors)) > 0.995
    assert np.count_nonzero(cp.factors[0]) == pytest.approx(np.count_nonzero(simulation.factors[0]), rel=0.1)


@pytest.mark.parametrize("unit", [1e-30, 1e-3, 1e3, 1e30])
def test_fit_is_scale_equivariant(unit):
    tensor = make_noisy_tensor((80, 8, 5), 3, 0)
    plain = SparseCP(3, [0.2, 0, 0], random_state=0).fit_transform(tensor)
    scaled = SparseCP(3, [0.2 * unit, 0, 0], random_state=0).fit_transform(tensor * unit)
    np.testing.assert_allclose(scaled.factors[0] / unit, plain.factors[0], atol=1e-4)


def test_fit_warns_at_iteration_limit():
    model = SparseCP(3, [0.1, 0, 0], n_iter_max=3, random_state=0)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        model.fit_transform(make_noisy_tensor((80, 8, 5), 3, 0))
    assert not model.converged_
    assert len(model.loss_) == 3


@pytest.mark.parametrize("lambdas", [[1e6, 0, 0], [1e6, 0, 1e6], [0, 1e6, 0]])
def test_fit_with_large_penalty_returns_zero_model(lambdas):
    tensor = make_noisy_tensor((30, 8, 5), 2, 0)
    model = SparseCP(2, lambdas, random_state=0).fit(tensor)
    assert not tl.cp_to_tensor(model.decomposition_).any()
    assert model.loss_[-1] == pytest.approx((tensor**2).sum())


def test_fit_keeps_best_initialization_reproducibly():
    tensor = make_noisy_tensor((30, 8, 5), 5, 0)
    first, second = (
        SparseCP(6, [0.1, 0, 0], random_state=np.random.RandomState(4), n_initializations=4).fit(tensor)
        for _ in range(2)
    )
    assert isinstance(first.decomposition_, CPTensor)
    assert len(first.candidates_) == 4
    assert first.loss_[-1] == min(losses[-1] for losses in first.candidate_losses_)
    assert first.candidate_losses_ == second.candidate_losses_


def test_fit_svd_and_given_init_reach_same_optimum():
    tensor = make_noisy_tensor((8, 50, 5), 2, 0)
    first = SparseCP(2, [0.1, 0, 0], [1], random_state=0).fit(tensor)
    for init in ("svd", first.decomposition_):
        assert SparseCP(2, [0.1, 0, 0], [1], init=init).fit(tensor).loss_[-1] == pytest.approx(
            first.loss_[-1], rel=1e-4
        )


@pytest.mark.parametrize(
    ("arguments", "tensor", "message"),
    [
        ((0, [0, 0, 0]), np.ones((3, 3, 3)), "rank must be"),
        ((1, [0, 0]), np.ones((3, 3, 3)), "each of 3 modes"),
        ((1, [-1, 0, 0]), np.ones((3, 3, 3)), "0 or more"),
        ((1, [0, 0, 0], [3]), np.ones((3, 3, 3)), "nonneg_modes"),
        ((1, [0, 0]), np.ones((3, 3)), "three or more modes"),
        ((1, [0, 0, 0]), np.full((3, 3, 3), np.inf), "infinite"),
        ((1, [0, 0, 0]), np.full((3, 3, 3), np.nan), "observed cells"),
    ],
)
def test_fit_error_names_invalid_argument(arguments, tensor, message):
    with pytest.raises(InputError, match=message):
        SparseCP(*arguments).fit_transform(tensor)


@pytest.mark.parametrize("seed", range(8))
def test_fit_recovers_from_collinear_init(seed):
    rng, tensor = np.random.default_rng(seed), make_noisy_tensor((8, 7, 4, 12), 4, seed, missing_rate=0.02)
    start = [rng.standard_normal((length, 1)) + 1e-4 * rng.standard_normal((length, 8)) for length in tensor.shape]
    model, reference = (
        SparseCP(8, [0.1, 0, 0, 0], init=init, random_state=0).fit(tensor) for init in ((None, start), "random")
    )
    assert model.loss_[-1] < 1.2 * reference.loss_[-1]


def test_fit_crosses_plateau_on_coral_counts():
    path = Path(__file__).parents[3] / "shared" / "data" / "coral" / "apul_lncrna_counts.csv"
    if not path.exists():
        pytest.skip("../shared/data is absent")
    counts = np.genfromtxt(path, delimiter=",")[1:, 1:]
    tensor = np.log2(counts / counts.sum(axis=0) * 1e6 + 1).reshape(-1, 10, 4)
    losses = [SparseCP(10, [1, 0, 0], [0], random_state=seed).fit(tensor).loss_[-1] for seed in range(12)]
    assert max(losses) < 839_377 * 1.001  # barnacle 0.1.0's best of three seeds


@pytest.mark.parametrize("shape", [(200, 6, 4), (12, 30, 5)])
def test_weight_penalty_is_stationary_and_scales_with_residual_sd(shape):
    values = make_planted(shape, 2, noise=1).dataset.values
    model = SparseCP(2, [0, 0, 0], tol=1e-10, random_state=0, weight_penalty=0.3).fit(values)
    weights, units = tl.cp_normalize(model.decomposition_)
    residual = values - tl.cp_to_tensor((weights, units))
    assert model.loss_[-1] == pytest.approx((residual**2).sum() + model.mu_ * weights.sum())
    np.testing.assert_allclose(2 * np.einsum("ijk,ir,jr,kr->r", residual, *units), model.mu_, rtol=0.01)
    assert model.mu_ == pytest.approx(0.3 * model.noise_sd_ * np.sqrt(shape).sum(), rel=0.11)


def test_clone_copies_parameters_without_fitted_state():
    model = SparseCP(2, [0.1, 0, 0], random_state=3, race_starts=True).fit(make_noisy_tensor((20, 6, 4), 2, 0))
    copy = clone(model).set_params(rank=3)
    assert copy.get_params() == model.get_params() | {"rank": 3}
    assert not hasattr(copy, "decomposition_")
    with pytest.raises(InputError, match="no parameter 'ranks'"):
        copy.set_params(ranks=3)


@pytest.mark.parametrize("nonneg_modes", [[], [1]])
def test_transform_reproduces_training_loadings(nonneg_modes):
    tensor = make_noisy_tensor((40, 8, 5), 3, 0, missing_rate=0.1, absent_count=2)
    model = SparseCP(3, [0, 0, 0], nonneg_modes, tol=1e-12, random_state=0).fit(tensor)
    np.testing.assert_allclose(model.transform(tensor[:, 2:5]), model.factors_[1][2:5], atol=1e-4)


def test_transform_rejects_unfitted_model_and_invalid_tensor():
    model, tensor = SparseCP(1, [0, 0, 0], random_state=0), make_noisy_tensor((20, 6, 4), 1, 0)
    with pytest.raises(InputError, match="not fitted"):
        model.transform(tensor)
    with pytest.raises(InputError, match=r"shape \(19, 6, 4\)"):
        model.fit(tensor).transform(tensor[1:])
    with pytest.raises(InputError, match="infinite"):
        model.transform(tensor * np.inf)


def test_warm_start_survives_json_and_supplies_mu_and_lambda_unit():
    data = PreparedData(make_noisy_tensor((60, 8, 5), 2, 0))
    first = SparseCP(2, [0, 0, 0], random_state=0, n_initializations=3, weight_penalty=0.3, race_starts=True).fit(data)
    relative = SparseCP(2, [2, 0, 0], init=json.loads(json.dumps(first.warm_start_)), relative_lambdas=True).fit(data)
    absolute = SparseCP(2, [2 * first.noise_sd_, 0, 0], init=first.warm_start_).fit(data)
    assert len(first.candidates_) == 1
    assert relative.loss_ == absolute.loss_
    assert relative.mu_ == pytest.approx(first.mu_)
    with pytest.raises(InputError, match="warm_start_ of a rank-3 fit"):
        SparseCP(3, [1, 0, 0], init=first.warm_start_).fit(data)
    with pytest.raises(InputError, match="residual SD at λ = 0"):
        SparseCP(2, [1, 0, 0], weight_penalty=0.3).fit(data)
