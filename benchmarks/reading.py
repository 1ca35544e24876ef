"""Time `load` beside other readers of the same files: python benchmarks/reading.py {csv,formats}.

csv: pandas takes its shortest route to the same array, with its default float parser and no validation. Arrow parses
on every core, unless OMP_NUM_THREADS says otherwise.
formats: each format's own library only reads the file.
"""

import argparse
import tempfile
import timeit
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import biom
import h5py
import numpy as np
import pandas as pd
import scipy.io
import xarray
from common import format_shape, print_table

from rankpick import load

MODES = ["gene", "colony", "time"]
PATTERN = r"(?P<colony>C\d+)-(?P<time>TP\d)"
SHAPES = [(2_000, 20, 4), (20_000, 20, 4), (2_000, 200, 4)]
MATRIX = {"modes": MODES, "columns": PATTERN}
# For each file: the keys that `load` needs, and the library's own reader.
READERS = {
    "x.parquet": (MATRIX, pd.read_parquet),
    "x.xlsx": (MATRIX, partial(pd.read_excel, engine="calamine")),
    "x.biom": (MATRIX, lambda path: biom.load_table(path).matrix_data.toarray()),
    "x.h5ad": (MATRIX, anndata.read_h5ad),
    "x.nc": ({}, partial(xarray.load_dataarray, engine="h5netcdf")),
    "x.mat": ({}, scipy.io.loadmat),
}


def make_labels(values: np.ndarray) -> list[list[str]]:
    return [
        [f"{prefix}{number:0{len(str(length))}}" for number in range(length)]
        for prefix, length in zip(("gene", "C", "TP"), values.shape, strict=True)
    ]


def iter_layouts(values: np.ndarray) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    genes, colonies, times = make_labels(values)
    cells = pd.MultiIndex.from_product([genes, colonies, times], names=MODES)
    yield "tidy", pd.DataFrame({"count": values.ravel()}, cells), {"value": "count"}
    samples = pd.MultiIndex.from_product([colonies, times], names=MODES[1:])
    matrix = pd.DataFrame(values.reshape(len(genes), -1), genes, samples)
    yield "matrix", matrix.set_axis(samples.map("-".join), axis=1), {"columns": PATTERN}
    yield "samples", matrix.T, {"layout": "samples"}


def read_with_pandas(layout: str, path: Path) -> np.ndarray:
    if layout == "tidy":
        frame = pd.read_csv(path).pivot(index="gene", columns=MODES[1:], values="count")
    elif layout == "matrix":
        frame = pd.read_csv(path, index_col=0)
        frame.columns = pd.MultiIndex.from_frame(frame.columns.str.extract(PATTERN))
    else:
        frame = pd.read_csv(path, index_col=MODES[1:]).T
    levels = frame.columns.levels
    frame = frame.sort_index().reindex(columns=pd.MultiIndex.from_product(levels))
    return np.ascontiguousarray(frame, dtype=float).reshape(len(frame), *map(len, levels))


def write_each_format(values):
    genes, colonies, times = make_labels(values)
    libraries = [f"{colony}-{time}" for colony in colonies for time in times]
    matrix = pd.DataFrame(values.reshape(len(genes), -1), pd.Index(genes, name="gene"), libraries)
    matrix.to_parquet("x.parquet")
    matrix.to_excel("x.xlsx")
    with h5py.File("x.biom", "w") as file:
        biom.Table(matrix.to_numpy(), genes, libraries).to_hdf5(file, "benchmark")
    anndata.AnnData(matrix.T).write("x.h5ad")
    xarray.DataArray(values, [genes, colonies, times], MODES, name="x").to_netcdf("x.nc", engine="h5netcdf")
    scipy.io.savemat("x.mat", {"x": values})


def iter_csv_readers(values):
    for layout, frame, keys in iter_layouts(values):
        frame.to_csv(path := Path("data.csv"))
        np.testing.assert_allclose(read_with_pandas(layout, path), values)
        yield layout, partial(load, path, modes=MODES, **keys), partial(read_with_pandas, layout, path)


def iter_format_readers(values):
    write_each_format(values)
    for path, (keys, reader) in READERS.items():
        yield f"`{path[1:]}`", partial(load, path, **keys), partial(reader, path)


def iter_rows(iter_readers):
    for shape in SHAPES:
        values = np.random.default_rng(0).lognormal(3, 2, shape).round(2)
        for name, *readers in iter_readers(values):
            np.testing.assert_array_equal(readers[0]().values, values)
            seconds, peer_seconds = (min(timeit.repeat(reader, number=1, repeat=3)) for reader in readers)
            yield name, format_shape(shape), f"{seconds:.3f}", f"{peer_seconds:.3f}", f"{peer_seconds / seconds:.1f}×"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["csv", "formats"], nargs="?", default="csv")
    rows = iter_rows(iter_csv_readers if parser.parse_args().part == "csv" else iter_format_readers)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        print_table(["File", "Shape", "rankpick, s", "Peer, s", "Speedup"], rows)
