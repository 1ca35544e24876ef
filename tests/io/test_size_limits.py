"""Oversized input is refused before it is allocated."""

import gzip
from types import SimpleNamespace

import h5netcdf
import numpy as np
import pytest
from io_helpers import CLEAN, MATRIX, MODES, SAMPLES, TIDY, get_error, write_file

from rankpick.loading import load
from rankpick.utils import resources


def set_free_memory(monkeypatch, byte_count):
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: SimpleNamespace(available=byte_count))


def test_memory_check_accepts_large_study(monkeypatch):
    set_free_memory(monkeypatch, 16e9)
    resources.require_tensor_memory((60_000, 500, 10), MODES, "data.csv")


def test_load_rejects_unique_id_as_mode():
    write_file("gene,colony,time,count\n" + "".join(f"g{n % 500},id{n},{n % 7},1\n" for n in range(50_000)))
    assert "50,000 labels of 'colony' occurs once" in get_error("data.csv", **TIDY)
    write_file("colony,time,g1\nA1,1,1\nA2,2,1\nB1,1,1\nB2,2,1\n")
    assert "unique id" in get_error("data.csv", **SAMPLES)


def test_tidy_enforces_cell_limit():
    write_file("gene,colony,time,count\n" + "".join(f"{n // 2},{n // 3},{n // 5},1\n" for n in range(6000)))
    assert "3,000 gene × 2,000 colony × 1,200 time is 7,200,000,000 cells" in get_error("data.csv", **TIDY)


def test_netcdf_checks_size_from_header():
    with h5netcdf.File("data.nc", "w") as file:
        file.dimensions = dict.fromkeys(MODES, 10_000)
        file.create_variable("counts", MODES, float, chunks=(10, 10, 10))
    assert "the limit is 2,000,000,000" in get_error("data.nc")


def test_array_checks_size_from_shape():
    assert "the limit is 2,000,000,000" in get_error(np.broadcast_to(1.0, (10_000,) * 3))


@pytest.mark.parametrize("name", ["data.npy", "data.csv", "data.csv.gz"])
def test_load_checks_memory_before_reading(monkeypatch, name):
    np.save("data.npy", np.ones((20, 20, 20)))
    write_file(CLEAN + "\n" * 2_200_000)
    write_file(gzip.compress(CLEAN.encode() + b"\n" * 2_200_000), "data.csv.gz")
    keys = {} if name == "data.npy" else MATRIX
    load(name, **keys)
    set_free_memory(monkeypatch, 100_000)
    assert "GB of memory" in get_error(name, **keys)


def test_npy_checks_size_before_hashing(monkeypatch):
    np.save("data.npy", np.ones((20, 20, 20)))
    hashed_files = []
    monkeypatch.setattr("rankpick.io.arrays.hash_file", hashed_files.append)
    set_free_memory(monkeypatch, 100_000)
    assert "GB of memory" in get_error("data.npy")
    assert hashed_files == []
