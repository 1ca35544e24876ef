"""Property: one random study gives the same tensor and covariates in every layout and format."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr

from rankpick.loading import load

MODES = ["Gene ID", "subject", "visit"]
COVARIATES = ["study arm", "age", "pH"]
PATTERN = r"(?P<subject>S\d+)-(?P<visit>.+?)(?:/|\.\w+$|$)"
VISIT_LABELS = (["0", "7", "14", "100"], ["Day-7", "Day0", "Day3", "Day21"], ["45min", "2h", "1d", "2wk"])
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", na_rep="NA", lineterminator="\r\n"),
    "txt": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-8-sig"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
}
FORMATS = [*WRITERS, "DataFrame"]


@dataclass
class Study:
    rng: np.random.Generator
    tensor: xr.DataArray
    sheet: pd.DataFrame  # a row for each measured library, shuffled
    matrix: pd.DataFrame  # measured libraries × features, both shuffled

    def shuffle(self, frame):
        return frame.sample(frac=1, random_state=self.rng)

    def assert_matches(self, dataset):
        xr.testing.assert_equal(dataset.tensor, self.tensor)
        expected = self.sheet.set_index(MODES[1:])[COVARIATES]
        actual = dataset.libraries.loc[expected.index, COVARIATES].astype(expected.dtypes)
        assert actual.to_dict("list") == expected.to_dict("list")


@pytest.fixture(params=range(3))
def study(request):
    rng = np.random.default_rng(request.param)
    feature_count, subject_count, visit_count = rng.integers(3, 5, 3)
    labels = [
        [f"gene {7 * number}" for number in range(feature_count)],
        [f"S{4 * number}" for number in range(subject_count)],
        VISIT_LABELS[request.param][:visit_count],
    ]
    values = rng.integers(-4000, 4000, (feature_count, subject_count, visit_count)) / 4
    values[:, rng.integers(subject_count), rng.integers(visit_count)] = np.nan
    values[tuple(rng.integers(values.shape))] = np.nan
    tensor = xr.DataArray(values, dict(zip(MODES, labels, strict=True)))
    matrix = tensor.to_series().unstack(MODES[0]).dropna(how="all")
    matrix = matrix.sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng)
    sheet = matrix.index.to_frame(index=False)
    sheet.insert(0, "Sample ID", sheet["subject"] + "-" + sheet["visit"])
    sheet["study arm"] = sheet["subject"].map({subject: rng.choice(["low dose", "placebo"]) for subject in labels[1]})
    sheet["age"] = sheet["subject"].map({subject: rng.integers(20, 80) for subject in labels[1]})
    sheet["pH"] = rng.integers(50, 90, len(sheet)) / 10
    return Study(rng, tensor, sheet, matrix.set_axis(sheet["Sample ID"]))


def write_table(frame, stem, file_format):
    if file_format == "DataFrame":
        return frame
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    WRITERS[file_format](frame.reset_index(drop=True), f"{stem}.{file_format}")
    return f"{stem}.{file_format}"


def iter_single_tables(study):
    """Yield each layout as its table, its keys, and whether it needs the sheet."""
    wide = study.matrix.reset_index()
    tidy = study.shuffle(wide.melt("Sample ID", var_name=MODES[0], value_name="value"))
    matrix = study.matrix.T.reset_index()
    labels = study.sheet[["Sample ID", *MODES[1:]]]
    yield matrix, {}, True
    yield matrix, {"columns": PATTERN}, True
    yield wide, {"layout": "samples"}, True
    yield wide.merge(labels).drop(columns="Sample ID"), {"layout": "samples"}, True
    yield wide.merge(study.sheet), {"layout": "samples", "covariates": COVARIATES}, False
    yield tidy, {"value": "value"}, True
    yield tidy.merge(labels).drop(columns="Sample ID"), {"value": "value"}, True
    yield tidy.merge(study.sheet), {"value": "value"}, False


@pytest.mark.parametrize("file_format", FORMATS)
def test_load_round_trips_single_tables(study, file_format):
    sheet = write_table(study.shuffle(study.sheet), "sheet", file_format)
    for frame, keys, needs_sheet in iter_single_tables(study):
        source = write_table(frame, "data", file_format)
        study.assert_matches(load(source, modes=MODES, samples=sheet if needs_sheet else None, **keys))


@pytest.mark.parametrize("file_format", WRITERS)
def test_load_round_trips_wildcard_paths(study, file_format):
    keys = {"modes": MODES, "samples": write_table(study.sheet, "sheet", file_format)}
    for name, row in study.matrix.iterrows():
        write_table(study.shuffle(row.rename("value").reset_index()), f"libraries/{name}/quant", file_format)
    for subject, rows in study.sheet.groupby("subject"):
        matrix = study.matrix.loc[rows["Sample ID"]].set_axis(rows["visit"])
        write_table(matrix.T.reset_index(), f"matrices/{subject}", file_format)
        write_table(matrix.reset_index(), f"rows/{subject}", file_format)
    for pattern in (None, PATTERN):
        study.assert_matches(load(f"libraries/*/quant.{file_format}", value="value", columns=pattern, **keys))
        study.assert_matches(load("libraries/*/quant.*", columns=pattern, **keys))
    study.assert_matches(load("matrices/*", columns=r"(?P<subject>S\d+)", **keys))
    study.assert_matches(load("rows/*", layout="samples", columns=r"(?P<subject>S\d+)", **keys))


def test_load_round_trips_arrays(study):
    keys = {"modes": MODES, "samples": study.sheet}
    ordered_keys = keys | {"order": {mode: study.tensor[mode].values for mode in MODES[1:]}}
    np.save("data.npy", study.tensor.values)
    scipy.io.savemat("data.mat", {"X": study.tensor.values})
    study.tensor.transpose(*MODES[::-1]).to_netcdf("data.nc")
    for path in ("data.npy", "data.mat"):
        dataset = load(path, **ordered_keys)  # these formats have no feature labels
        study.assert_matches(replace(dataset, labels=(load(study.tensor).labels[0], *dataset.labels[1:])))
    study.assert_matches(load("data.nc", **keys))
    study.assert_matches(load(study.tensor, samples=study.sheet))
    study.assert_matches(load(study.tensor.values, labels=[study.tensor[mode].values for mode in MODES], **keys))


@pytest.mark.parametrize("storage", [np.array, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_load_round_trips_anndata(study, storage):
    anndata = pytest.importorskip("anndata")
    features = pd.DataFrame(index=study.matrix.columns)
    libraries = anndata.AnnData(storage(study.matrix.to_numpy()), study.sheet.set_index("Sample ID"), features)
    halves = np.repeat(study.matrix.to_numpy() / 2, 2, axis=0)
    cell_table = study.sheet.loc[study.sheet.index.repeat(2)].set_axis([f"cell{n}" for n in range(len(halves))])
    cells = anndata.AnnData(storage(halves), cell_table, features)
    bare_cells = anndata.AnnData(storage(halves), cell_table[["Sample ID"]].copy(), features)
    pseudobulk = {"aggregate": "sum"}
    for annotated, keys in [(libraries, {}), (cells, pseudobulk), (bare_cells, pseudobulk | {"samples": study.sheet})]:
        study.assert_matches(load(annotated, modes=MODES, **keys))
        annotated.write_h5ad("data.h5ad")
        study.assert_matches(load("data.h5ad", modes=MODES, **keys))


def test_load_round_trips_biom(study):
    biom = pytest.importorskip("biom")
    metadata = study.sheet.drop(columns="Sample ID").to_dict("records")
    values = study.matrix.fillna(-1e6).T  # BIOM has no missing value
    table = biom.Table(values.to_numpy(), list(values.index), list(values.columns), sample_metadata=metadata)
    Path("data.biom").write_text(table.to_json("test"))
    study.assert_matches(load("data.biom", modes=MODES, missing_values=[-1e6]))
