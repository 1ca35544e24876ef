from dataclasses import replace

import numpy as np
import pytest
import tensorly
import tlviz
import xarray
from diagnostics_helpers import fit_model, make_tensor

import rankpick
from rankpick.decomposition.model_io import write_model


@pytest.fixture(scope="module")
def model():
    features = ["NA", "007", "=1+1", *(f"g{number}" for number in range(57))]
    labels = [features, [f"s{number}" for number in range(12)], ["1.10", "2", "3", "1E5"]]
    return fit_model(rankpick.load(make_tensor(), modes=["gene/id", "component", "time"], labels=labels))


@pytest.fixture
def model_path(model, tmp_path):
    write_model(model, tmp_path / "model.nc")
    return tmp_path / "model.nc"


def test_read_model_round_trips_for_tlviz_and_tensorly(model, model_path):
    weights, factors = rankpick.read_model(model_path)
    assert tuple(tuple(factor.index) for factor in factors) == model.labels
    tensor = tlviz.utils.cp_to_tensor((weights, factors))
    assert tensor.dims == model.modes
    np.testing.assert_allclose(tensor, tensorly.cp_to_tensor(model.cp))
    np.testing.assert_allclose(tensorly.cp_to_tensor(rankpick.read_model(model_path, labels=False)), tensor)


def test_read_model_numbers_components_from_one(model_path):
    assert [factor.columns.tolist() for factor in rankpick.read_model(model_path)[1]] == [[1, 2]] * 3


@pytest.mark.parametrize("modes", [("a", "a_factors", "A"), ("a_factors", "a", "..."), ("weight", "member", "status")])
def test_write_model_keeps_modes_whose_names_collide(model, modes, tmp_path):
    write_model(replace(model, modes=modes), tmp_path / "model.nc")
    weights, factors = rankpick.read_model(tmp_path / "model.nc")
    assert tuple(factor.index.name for factor in factors) == modes
    np.testing.assert_equal([weights, *(factor.to_numpy() for factor in factors)], [model.weights, *model.factors])


def test_read_model_rejects_newer_format_version(model_path):
    xarray.load_dataset(model_path).assign_attrs(format_version=99).to_netcdf(model_path, engine="h5netcdf")
    with pytest.raises(rankpick.InputError, match=r"model\.nc: format version 99"):
        rankpick.read_model(model_path)


def test_read_model_rejects_truncated_file(model_path):
    model_path.write_bytes(model_path.read_bytes()[:500])
    with pytest.raises(rankpick.InputError, match="not a readable NetCDF file"):
        rankpick.read_model(model_path)


def test_read_model_rejects_other_netcdf_file(tmp_path):
    xarray.Dataset({"x": ("index", [1.0])}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    with pytest.raises(rankpick.InputError, match="not a rankpick model"):
        rankpick.read_model(tmp_path / "other.nc")


def test_read_model_rejects_directory(tmp_path):
    with pytest.raises(rankpick.InputError, match=r"model/model\.nc"):
        rankpick.read_model(tmp_path)
