"""What barnacle's users call on a fitted model. The expected forms are those of barnacle 0.1.0."""

import numpy as np
import pytest
import tensorly as tl

from rankpick import InputError, SparseCP


@pytest.fixture(scope="module")
def model():
    genes = np.array([[3.0, 0], [0, 1], [-2, 0], [0, 0], [0, 2]])
    tensor = tl.cp_to_tensor((None, [genes, np.array([[1.0, 0], [2, 0], [0, 1]]), np.array([[1.0, 2], [2, 1]])]))
    return SparseCP(2, [0.05, 0, 0], random_state=0, n_initializations=3).fit_transform(tensor)


def test_get_clusters_returns_planted_modules(model):
    assert sorted(cluster.tolist() for cluster in model.get_clusters(mode=0)) == [[0, 2], [1, 4]]
    masks = model.get_clusters(0, boolean=True)
    np.testing.assert_array_equal(np.hstack(masks), model.factors[0] != 0)


def test_get_components_sum_to_model(model):
    components = model.get_components()
    assert [(part.rank, part.n_modes) for part in components] == [(1, 3)] * 2
    np.testing.assert_allclose(sum(map(tl.cp_to_tensor, components)), tl.cp_to_tensor(model))


def test_support_handles_several_modes_and_threshold(model):
    part = model.get_components()[0]
    assert [mask.shape for mask in part.support([2, 0], boolean=True)] == [(5, 1), (2, 1)]
    assert len(part.support()) == 3
    second_largest = np.sort(abs(part.factors[0][:, 0]))[-2]
    assert part.support(0, thold=(-second_largest, second_largest)).tolist() == [abs(part.factors[0]).argmax()]
    for bad in ({"modes": 3}, {"thold": (1, -1)}):
        with pytest.raises(InputError):
            part.support(**bad)
