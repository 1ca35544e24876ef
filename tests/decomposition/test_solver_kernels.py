"""The solver's kernels against direct formulas, at every remainder of their register blocking."""

from itertools import permutations, product

import numpy as np
import pytest
import tensorly
from numba import njit

from rankpick.decomposition import SparseCP, kernels
from rankpick.decomposition.data import PreparedData

COUNTS = range(1, 11)
multiply_thin, add_inner_products = njit(kernels._multiply_thin), njit(kernels._add_inner_products)


@pytest.mark.parametrize("width", [37, 69])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_thin_products_match_numpy(dtype, width):
    rng = np.random.default_rng(0)
    for first, second in product(COUNTS, COUNTS):
        weights, left, right = (
            rng.standard_normal(shape).astype(dtype) for shape in [(first, second), (first, width), (second, width)]
        )
        result, total = np.full((first + first % 2, width), np.nan, dtype), np.ones((second, first))
        multiply_thin(weights, right, result)
        add_inner_products(left, right, total)
        np.testing.assert_allclose(result[:first], weights @ right, atol=1e-5)
        np.testing.assert_allclose(total, 1 + right @ left.T, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("nonneg", [False, True])
def test_sweep_soft_thresholds_each_component_in_order(nonneg):
    rng = np.random.default_rng(1)
    for rank in COUNTS:
        design, threshold, ridge = rng.standard_normal((rank, 20)), rng.random(rank), rng.random(rank)
        gram, factor, target = design @ design.T, rng.standard_normal((rank, 37)), rng.standard_normal((rank, 37))
        expected = factor.copy()
        for r in range(rank):
            expected[r] = 0
            residual = target[r] - gram[r] @ expected
            shrunk = np.sign(residual) * np.maximum(np.abs(residual) - threshold[r], 0)
            expected[r] = (np.maximum(shrunk, 0) if nonneg else shrunk) / (gram[r, r] + ridge[r])
        kernels._sweep_components(
            factor, target, kernels._make_sweep_table(gram, threshold, ridge, factor), nonneg, np.empty((2, 37))
        )
        np.testing.assert_allclose(factor, expected, atol=1e-12)
        np.testing.assert_array_equal(factor == 0, expected == 0)


def test_tiles_start_on_cache_line():
    for count in COUNTS:
        array = PreparedData(np.zeros((256 * count, 3, 1))).get_tiled(False, np.float32).values
        assert array.ctypes.data % 64 == 0
        assert array.shape == (3 * count, 256)
        assert not array.any()


@pytest.mark.parametrize("order", ["C", "F"])
def test_unfolding_matches_tensorly_for_any_long_mode(order):
    for shape in permutations((7, 3, 2, 1)):
        tensor = np.asarray(np.random.default_rng(2).standard_normal(shape), order=order)
        (block,) = PreparedData(tensor).blocks
        matrix = block.data.weighted[:, np.lexsort(block.rows.T[::-1])]
        np.testing.assert_array_equal(matrix, tensorly.unfold(tensor, shape.index(7)))


def test_descent_is_compiled_once_for_each_precision():
    for tol in (1e-3, 1e-12):
        SparseCP(2, [1, 0, 0], tol=tol, random_state=0).fit(np.random.default_rng(0).random((300, 6, 4)))
    assert len(kernels.run_descent.signatures) == 2


@pytest.mark.parametrize("seed", range(5))
def test_eliminate_components_matches_refitting_each_subset(seed):
    rng = np.random.default_rng(seed)
    loadings, designs, weights = rng.standard_normal((2, 9, 6)), rng.standard_normal((2, 6, 12)), rng.random(6)
    targets, expected = (loadings * weights) @ designs, list(range(6))
    while len(expected) > 2:
        subsets = [[r for r in expected if r != dropped] for dropped in expected]
        fits = [targets @ np.linalg.pinv(designs[:, subset]) @ designs[:, subset] for subset in subsets]
        expected = subsets[np.argmin([((targets - fit) ** 2).sum() for fit in fits])]
    kept = kernels.eliminate_components(loadings.mT @ loadings, weights, np.linalg.inv(designs @ designs.mT), 2)
    assert np.flatnonzero(kept).tolist() == expected
