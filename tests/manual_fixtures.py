"""The inputs that the manual's Python examples assume, in this release and in 0.2.0."""

import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray
from simulators import make_planted


@pytest.fixture
def example_inputs(root, tmp_path, monkeypatch):
    """The examples' variables. Their files are in the working directory."""
    shutil.copytree(root / "params", tmp_path / "params")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    rng, array = np.random.default_rng(0), make_planted((20, 6, 4), 2).dataset.values
    cells = pd.MultiIndex.from_product(map(range, array.shape), names=["gene", "colony", "time"])
    pd.DataFrame({"count": rng.poisson(9, array.size)}, cells).to_csv("counts.csv")
    X, y = rng.random((30, 12)), rng.random(30)
    pd.DataFrame(X).assign(octane=y).rename_axis("sample").to_csv("gasoline.csv")
    design = {"sample_id": ("entry", list("aabbcc")), "replicate_id": ("entry", list("121212"))}
    sheet = pd.DataFrame({"subject": np.repeat(list("abcdef"), 4), "day": np.tile(range(4), 6)}).rename("L{}".format)
    counts = pd.DataFrame(array.reshape(20, -1), columns=sheet.index).rename("g{}".format)
    return {
        "array": array,
        "species": list("AAABBB"),
        "data_array": xarray.DataArray(array, design, ("gene", "entry", "time")),
        "X": X,
        "X_new": X,
        "y": y,
        "counts_frame": counts,
        "sheet_frame": sheet,
        "adata": anndata.AnnData(counts.T, sheet.set_axis(["donor", "cell_type"], axis=1).astype(str)),
    }
