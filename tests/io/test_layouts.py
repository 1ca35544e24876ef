"""Every layout and format of one study gives one Dataset."""

import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from io_helpers import MATRIX, MODES, SAMPLES, TIDY, assert_datasets_equal, get_error, make_tidy_frame, write_file

from rankpick.datasets import make_coral_like
from rankpick.io import Dataset
from rankpick.loading import load

GENES, COLONIES, TIMES = ("g1", "g2", "g10"), ("A", "B", "C"), ("TP1", "TP2", "TP10")
ENTRIES = [("A", "1"), ("A", "2"), ("B", "1"), ("B", "2"), ("C", "1")]
SPECIES = {"A": "acr", "B": "acr", "C": "poc"}
ROLES = {"replicate": "rep", "group": "species"}

# Fifteen digits, which is all that a workbook keeps.
VALUES = np.random.default_rng(0).normal(size=(3, 5, 3)).round(14)
VALUES[:, 2, 1] = VALUES[0, 0, 0] = np.nan
STUDY = Dataset(
    VALUES,
    tuple(MODES),
    (GENES, ("A (1)", "A (2)", "B (1)", "B (2)", "C (1)"), TIMES),
    sample_axis=1,
    samples=("A", "A", "B", "B", "C"),
    replicates=("1", "2", "1", "2", "1"),
    groups=("acr", "acr", "acr", "acr", "poc"),
)

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "csv.gz": lambda frame, path: frame.to_csv(path),
    "tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t", na_rep="NA"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.set_index(frame.columns[0]).to_parquet(path),
}


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=1, ignore_index=True)


def make_sample_rows():
    rows = [
        [colony, time, int(rep), SPECIES[colony], *VALUES[:, entry, index]]
        for entry, (colony, rep) in enumerate(ENTRIES)
        for index, time in enumerate(TIMES)
        if (entry, index) != (2, 1)
    ]
    return shuffle_rows(pd.DataFrame(rows, columns=["colony", "time", "rep", "species", *GENES]))


def make_tidy_layout():
    frame = make_sample_rows().melt(["colony", "time", "rep", "species"], var_name="gene", value_name="count")
    return shuffle_rows(frame.dropna()), TIDY | ROLES


def make_samples_layout():
    return make_sample_rows(), SAMPLES | ROLES


def make_matrix(frame, names):
    return shuffle_rows(frame.set_index(names)[list(GENES)].T.rename_axis("Geneid").reset_index())


def make_pattern_layout():
    frame = make_sample_rows()
    names = frame.species + "/" + frame.colony + "-" + frame.time + "." + frame.rep.astype(str) + ".bam"
    pattern = r"(?P<group>\w+)/(?P<colony>\w)-(?P<time>TP\d+)\.(?P<replicate>\d)"
    return make_matrix(frame, names), {"modes": MODES, "columns": pattern}


def make_sheet_layout():
    frame = make_sample_rows().rename(index="lib{}".format)
    shuffle_rows(frame.drop(columns=list(GENES)).reset_index(names="library")).to_csv("sheet.csv")
    return make_matrix(frame, frame.index), {"modes": MODES, "samples": "sheet.csv"} | ROLES


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("layout", [make_tidy_layout, make_samples_layout, make_pattern_layout, make_sheet_layout])
def test_load_reads_every_layout_and_format(layout, suffix):
    frame, keys = layout()
    WRITERS[suffix](frame, f"data.{suffix}")
    dataset = load(f"data.{suffix}", **keys)
    assert_datasets_equal(dataset, STUDY)
    assert "Missing from replicate '2': colony 'C'." in dataset.notes
    files = [f"data.{suffix}", *(["sheet.csv"] if layout is make_sheet_layout else [])]
    assert dataset.sources == {file: hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files}


@pytest.mark.parametrize("layout", [make_tidy_layout, make_samples_layout])
def test_load_joins_tables_split_by_sample(layout):
    frame, keys = layout()
    for species, part in frame.groupby("species"):
        part.to_csv(f"{species}.csv", index=False)
    assert_datasets_equal(load([Path("poc.csv"), "acr.csv"], **keys), STUDY)


def make_data_array():
    along = {"id": STUDY.samples, "rep": [1, 2, 1, 2, 1], "species": STUDY.groups}
    coords = {"gene": list(GENES), "time": list(TIMES)} | {k: ("colony", list(v)) for k, v in along.items()}
    return xr.DataArray(VALUES, coords, MODES).isel(gene=[2, 0, 1], colony=[4, 2, 0, 1, 3], time=[1, 2, 0])


def test_load_reads_numpy_and_xarray():
    design = {"samples": STUDY.samples, "replicates": [1, 2, 1, 2, 1], "groups": np.array(STUDY.groups)}
    assert_datasets_equal(load(np.asfortranarray(VALUES), modes=MODES, labels=STUDY.labels, **design), STUDY)
    assert_datasets_equal(load(make_data_array(), sample="id", **ROLES), STUDY)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_netcdf_matches_tables(engine):
    stored = make_data_array().transpose("time", "gene", "colony").to_dataset(name="counts").reset_coords()
    stored.to_netcdf("data.nc", engine=engine)
    assert_datasets_equal(load("data.nc", modes=MODES, sample="id", **ROLES), STUDY)


@pytest.mark.parametrize("modes", [MODES, None])
def test_netcdf_reads_replicate_dimension(modes):
    values = np.full((2, 3, 3, 3), np.nan)
    for entry, (colony, rep) in enumerate(ENTRIES):
        values[int(rep) - 1, :, COLONIES.index(colony)] = VALUES[:, entry]
    coords = {"rep": [1, 2], "gene": list(GENES), "colony": list(COLONIES), "time": list(TIMES)}
    array = xr.DataArray(values, coords).assign_coords(species=("colony", list(SPECIES.values())))
    array.to_netcdf("data.nc")
    assert_datasets_equal(load("data.nc", modes=modes, **ROLES), STUDY)


def test_netcdf_reads_barnacle_layout():
    dims = ("gene", "taxon", "sample_replicate_id")
    values = np.random.default_rng(1).normal(size=(2, 3, 4))
    xr.Dataset(
        {
            "data": (dims, values),
            "sample_id": (dims[2], ["s1", "s1", "s2", "s2"]),
            "replicate_id": (dims[2], ["A", "B", "A", "B"]),
        },
        {"gene": ["a", "b"], "taxon": ["x", "y", "z"], dims[2]: ["s1A", "s1B", "s2A", "s2B"]},
    ).to_netcdf("data.nc")
    dataset = load("data.nc", modes=["gene", "taxon", "sample"], sample="sample_id", replicate="replicate_id")
    np.testing.assert_array_equal(dataset.values, values)
    assert (dataset.sample_axis, dataset.samples) == (2, ("s1", "s1", "s2", "s2"))
    assert dataset.replicates == ("A", "B", "A", "B")
    assert "Under `sample`" in get_error("data.nc", replicate="replicate_id")
    assert "Did you mean 'sample_id'?" in get_error("data.nc", sample="sampleid")


def test_netcdf_requires_variable_for_two_tensors():
    xr.Dataset({"raw": (MODES, VALUES), "twice": (MODES, 2 * VALUES)}).to_netcdf("data.nc")
    assert "'raw', 'twice' with `variable`" in get_error("data.nc")
    np.testing.assert_array_equal(load("data.nc", variable="twice").values, 2 * VALUES)


def test_npy_matches_array_without_mutating_it():
    values = np.random.default_rng(2).random((11, 12, 2, 3), dtype=np.float32)
    before = values.copy()
    np.save("data.npy", values)
    dataset = load("data.npy", sample_mode="time")
    assert_datasets_equal(dataset, load(values, sample_mode="time"))
    load(values, preprocess={"transform": "log1p"})
    np.testing.assert_array_equal(dataset.values, before.astype(float), strict=True)
    np.testing.assert_array_equal(values, before)
    assert (dataset.modes, dataset.samples) == (("feature", "sample", "time", "mode4"), ("time1", "time2"))


def test_array_treats_masked_cells_as_missing():
    masked = np.ma.masked_equal(np.arange(8).reshape(2, 2, 2), 3)
    assert np.argwhere(np.isnan(load(masked).values)).tolist() == [[0, 1, 1]]


def test_npy_rejects_pickle():
    np.save("data.npy", np.empty((2, 2, 2), dtype=object), allow_pickle=True)
    assert "data.npy: cannot be read as a .npy array of numbers" in get_error("data.npy")


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ((3, 3), {}, "three or more modes"),
        ((3, 3, 3), {"modes": ["a", "b", "c", "d"]}, "has 3 axes"),
        ((3, 3, 3), {"groups": ["a", "b"]}, "`groups` needs 3 labels, not 2"),
        ((3, 3, 3), {"replicates": [1, 2, 3]}, "give `samples`"),
        ((3, 3, 3), {"group": [1, 2, 3]}, "Did you mean 'groups'?"),
        ((3, 3, 3), {"replicate": [1, 2, 3]}, "Did you mean 'replicates'?"),
        ((3, 3, 3), {"sample_mode": "feature"}, "is the feature mode"),
        ((3, 3, 3), {"sample_mode": "smaple"}, "Did you mean 'sample'?"),
    ],
)
def test_array_rejects_invalid_keys(shape, keys, message):
    assert message in get_error(np.ones(shape), **keys)


def test_tidy_reads_four_modes():
    values = np.random.default_rng(3).normal(size=(2, 3, 2, 4))
    modes, labels = ["gene", "dose", "time", "mouse"], [["a", "b"], [0.5, 2, 10], [3, 6], list("wxyz")]
    shuffle_rows(make_tidy_frame(values, labels, modes)).to_csv("data.csv")
    dataset = load("data.csv", modes=modes, value="count", group="mouse", sample_mode="mouse")
    np.testing.assert_array_equal(dataset.values, values)
    assert (dataset.sample_axis, dataset.groups) == (3, ("w", "x", "y", "z"))


def test_workbook_selects_matching_sheet():
    frame, keys = make_samples_layout()
    with pd.ExcelWriter("data.xlsx") as book:
        pd.DataFrame({"Read me": ["Counts"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Counts", startrow=2, startcol=1)
        frame.assign(g1=["x", *frame.g1[1:]]).to_excel(book, sheet_name="Old", startrow=2)
    dataset = load("data.xlsx", **keys)
    assert_datasets_equal(dataset, STUDY)
    assert "Sheet 'Counts'" in dataset.notes[0]
    assert "sheet 'Old', row 4, column 'g1'" in get_error("data.xlsx", sheet="old", **keys)


def test_load_reads_examples():
    from tensorly import datasets

    covid, original = load(example="covid19"), datasets.load_covid19_serology()
    assert (covid.modes, covid.values.shape) == (("receptor", "sample", "antigen"), (11, 438, 6))
    assert covid.groups == tuple(original.ticks[0])
    assert covid.values[covid.labels[0].index("IgG2"), 7, covid.labels[2].index("S")] == original.tensor[7, 0, 1]
    il2, kinetic = load(example="il2"), load(example="kinetic")
    assert (il2.modes[il2.sample_axis], np.isnan(il2.values).sum()) == ("ligand", 192)
    assert np.isnan(kinetic.values).sum() == datasets.load_kinetic().missing_values_position.sum()
    assert all(dataset.credit for dataset in (covid, il2, kinetic))
    assert_datasets_equal(load(example="coral_sim"), make_coral_like().dataset)


def test_load_reads_coral_counts(shared_data):
    path = shared_data / "coral/apul_lncrna_counts.csv"
    keys = {"modes": MODES, "columns": r"(?P<colony>ACR-\d+)-(?P<time>TP\d)"}
    assert "look like raw counts" in get_error(path, **keys)
    dataset = load(path, preprocess={"transform": "none"}, **keys)
    assert dataset.values.shape == (15900, 10, 4)
    assert dataset.values[dataset.labels[0].index("lncRNA_015"), 0].tolist() == [113, 2, 2, 114]


def test_load_reads_microbiome_table(shared_data):
    path, modes = shared_data / "microbiome/suez2018.csv", ["species", "Participant", "Day"]
    dataset = load(path, modes=modes, layout="samples", group="Group", preprocess={"transform": "none"})
    assert set(dataset.libraries["Phase"].dropna()) > {"BAS", "ABX"}
    assert (dataset.values.shape, len(set(dataset.groups))) == ((482, 17, 9), 3)
    assert (dataset.samples[0], dataset.labels[2][:3]) == ("602", ("3", "6", "10"))
    assert dataset.values[dataset.labels[0].index("s__Megasphaera_elsdenii"), 0, 0] == 0.01827614782973375


def test_load_imports_optional_modules_lazily():
    write_file("gene,A-TP1,A-TP2\ng1,1.5,2\n")
    script = f"""
import sys, rankpick.config.data
assert not {{"numpy", "pyarrow"}} & set(sys.modules)
from rankpick.loading import load
load("data.csv", **{MATRIX!r})
assert not {{"xarray", "python_calamine", "tensorly"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
