"""Files as MetaPhlAn, GEO, QIIME, Excel, scanpy, MATLAB and NetCDF write them, and sheets with gaps."""

import gzip
import sys
from datetime import timedelta

import h5netcdf
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from io_helpers import CLEAN, CLEAN_VALUES, MATRIX, MODES, SAMPLES, TIDY, get_error, make_tidy_frame, write_file

from rankpick.io.formats import read_table
from rankpick.loading import load

SHEET = "library,colony,time,site\nA-TP1,A,TP1,x\nA-TP2,A,TP2,x\nB-TP1,B,TP1,y\nB-TP2,B,TP2,y\n"
BY_SHEET = {"modes": MODES, "samples": "sheet.csv"}
LIBRARIES = ["A-TP1", "A-TP2", "B-TP1", "B-TP2"]
OBS = pd.DataFrame({"colony": list("AABB"), "time": ["TP1", "TP2"] * 2, "site": list("xxyy")}, LIBRARIES)
UNFOLDED = np.reshape(CLEAN_VALUES, (2, 4))


def assert_matches_study(dataset):
    assert dataset.values.tolist() == CLEAN_VALUES
    assert dataset.labels[1:] == (("A", "B"), ("TP1", "TP2"))
    assert dataset.libraries["site"].tolist() == list("xxyy")


def write_netcdf(values, time_units=None, **attributes):
    with h5netcdf.File("data.nc", "w") as file:
        file.dimensions = dict(zip(MODES, values.shape, strict=True))
        file.create_variable("x", MODES, data=values).attrs.update(attributes)
        if time_units:
            file.create_variable("time", ["time"], data=[0.0, 3.0]).attrs["units"] = time_units
    return "data.nc"


@pytest.mark.parametrize(("dtype", "fill"), [("f4", 9.96921e36), ("f8", 9.969209968386869e36), ("i2", -32767)])
def test_netcdf_masks_unwritten_cells(dtype, fill):
    values = np.array([[[2, fill], [4, 6]], [[-8, 10], [12, 14]]], dtype)
    dataset = load(write_netcdf(values, scale_factor=0.5))
    np.testing.assert_array_equal(dataset.values.ravel(), [1, np.nan, 2, 3, -4, 5, 6, 7])
    bounded = load(write_netcdf(values, valid_range=np.array([-5, 12], dtype)))
    np.testing.assert_array_equal(bounded.values.ravel(), [2, np.nan, 4, 6, np.nan, 10, 12, np.nan])


@pytest.mark.parametrize(
    ("units", "labels"),
    [("days since infection", ("0", "3")), ("days since 2024-02-28", ("2024-02-28", "2024-03-02"))],
)
def test_netcdf_decodes_time_units(units, labels):
    dataset = load(write_netcdf(np.array(CLEAN_VALUES), units))
    assert (dataset.labels[2], dataset.positions("time").tolist()) == (labels, [0, 3])


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_load_sorts_typed_durations(suffix):
    import openpyxl

    hours = [0.5, 2, 12, 24, 48, 120]
    values = np.tile(hours, (2, 2, 1))
    frame = make_tidy_frame(values, [["g1", "g2"], ["A", "B"], [timedelta(hours=index) for index in hours]])[::-1]
    book = openpyxl.Workbook()
    for row in [list(frame), *frame.itertuples(index=False)]:
        book.active.append(list(row))
    book.save("data.xlsx")
    frame.to_parquet("data.parquet", index=False)
    dataset = load(f"data.{suffix}", **TIDY)
    assert dataset.labels[2] == ("30 min", "2 h", "12 h", "24 h", "48 h", "120 h")
    np.testing.assert_array_equal(dataset.values, values)


@pytest.mark.parametrize(
    "times",
    [
        ["Day-7", "Day-1", "Day0", "Day10"],
        ["Day -7", "Day -1"],
        ["Day-1", "Day-7", "Day-10"],
        ["T-2", "T-1", "T0"],
        ["45min", "2h", "1d", "2wk"],
    ],
)
def test_load_sorts_times_by_sign_and_unit(times):
    write_file("colony,time,g1\n" + "".join(f"A,{time},1.5\n" for time in times[::-1]))
    assert load("data.csv", **SAMPLES).labels[2] == tuple(times)


def write_features(*features):
    return write_file("clade,A-TP1,A-TP2\n" + "".join(f"{name},1.5,2\n" for name in features))


@pytest.mark.parametrize("mark", ["|", ";"])
def test_level_selects_one_rank(mark):
    clades = ["k__B", "k__B|g__G", "k__B|g__G|s__a", "k__B|g__G|s__a|t__1", "k__B|g__G|s__b", "UNCLASSIFIED"]
    clades = [clade.replace("|", mark) for clade in clades]
    dataset = load(write_features(*clades), **MATRIX)
    assert dataset.labels[0] == (clades[2], clades[4])
    assert "2 of 6 features at the species level" in dataset.notes[0]
    assert load("data.csv", level="Genus", **MATRIX).labels[0] == (clades[1],)
    assert "Choose from: kingdom, genus, species, strain." in get_error("data.csv", level="order", **MATRIX)


def test_level_selects_pathway_totals():
    path = write_features("P1", "P1|g__G.s__a", "P1|unclassified", "P2", "P2|g__G.s__a")
    assert load(path, **MATRIX).labels[0] == ("P1", "P2")
    assert len(load(path, level="stratified", **MATRIX).values) == 3


def test_level_requires_nested_features():
    assert len(load(write_features("TP53", "TP53|7157", "A1BG|1", "k__B|s__a", "k__B|s__b"), **MATRIX).values) == 5
    assert "remove `level`" in get_error("data.csv", level="genus", **MATRIX)


def test_load_reads_geo_series_matrix():
    preamble = '!Series_title\t"A study"\n\n' + ("!Sample_title\t" + "\t".join(LIBRARIES) + "\n") * 300
    table = CLEAN.replace(",", "\t").replace("gene", '"ID_REF"')
    text = f"{preamble}!series_matrix_table_begin\n{table}!series_matrix_table_end\n"
    write_file(SHEET, "sheet.csv")
    assert_matches_study(load(write_file(gzip.compress(text.encode()), "geo.txt.gz"), **BY_SHEET))
    assert "line 306, column 'A-TP2'" in get_error(write_file(text.replace("\t6", "\tx")), **BY_SHEET)
    assert "the line that ends GEO's table is missing" in get_error(write_file(text[:-30]), **BY_SHEET)


@pytest.mark.parametrize("token", ["NA", "NaN", "#DIV/0!", "#N/A", ""])
def test_load_rejects_missing_time_label(token):
    write_file(SHEET.replace("B,TP1", f"B,{token}"), "sheet.csv")
    assert get_error(write_file(CLEAN), **BY_SHEET).startswith("sheet.csv, line 4, column 'time': ")
    assert load("data.csv", exclude="B-TP1", **BY_SHEET).labels[2] == ("TP1", "TP2")
    tidy = f"gene,colony,time,count\ng1,A,1,1\ng1,A,{token},2\ng1,A,{token},3\n"
    assert get_error(write_file(tidy), **TIDY).startswith("data.csv, line 3, column 'time': ")


def test_load_keeps_na_as_nominal_or_declared_label():
    write_file("mouse,antigen,g1\nm1,HA,1\nm1,NA,2\nm1,NP,3\n")
    assert load("data.csv", layout="samples", modes=["gene", "mouse", "antigen"]).labels[2] == ("HA", "NA", "NP")
    write_file("colony,time,g1\nA,pre,1\nA,NA,2\n")
    assert load("data.csv", order={"time": ["pre", "NA"]}, **SAMPLES).labels[2] == ("pre", "NA")
    assert "line 4, column 'colony'" in get_error(write_file("colony,time,g1\nS1,1,1\nS2,1,2\nNA,1,3\n"), **SAMPLES)


def test_sample_sheet_ignores_unused_rows():
    header, _, rows = SHEET.partition("\n")
    write_file(
        f"{header}\n#q2:types,categorical,categorical,categorical\n{rows}blank,,,\nblank,,NA,\n,C,,\n", "sheet.csv"
    )
    dataset = load(write_file(CLEAN), **BY_SHEET)
    assert_matches_study(dataset)
    assert dataset.notes == ("The sample sheet lists 'blank', which the data lack.",)


def test_load_skips_qiime_type_row():
    text = "colony,time,g1\n#q2:types,numeric,numeric\nA,1,1.5\nA,2,2\n"
    assert load(write_file(text), **SAMPLES).values.tolist() == [[[1.5, 2]]]
    assert "line 4" in get_error(write_file(text.replace("2,2", "2,x")), **SAMPLES)


@pytest.mark.parametrize("typo", ["Alpha.", "Alhpa", "Alpha (second tube)"])
@pytest.mark.parametrize("rows", [1, 30])
def test_load_notes_misspelled_label(typo, rows):
    frame = make_tidy_frame(np.ones((30, 3, 4)), [range(30), ["Alpha", "Beta", "Gamma"], range(4)])
    frame.loc[frame.index[(frame.colony == "Alpha") & (frame.time == 0)][:rows], "colony"] = typo
    note = load(write_file(frame.to_csv(index=False)), **TIDY).notes[-1]
    assert note.startswith(f"The colony '{typo}' has only {rows} of the usual 120 values, and 'Alpha' lacks them.")


def test_load_does_not_flag_missed_visits():
    write_file("colony,time,g1\n" + "".join(f"S{n},{time},1\n" for n in (10, 11, 12) for time in (1, 2)) + "S13,3,1\n")
    assert not [note for note in load("data.csv", **SAMPLES).notes if "colony" in note]


@pytest.mark.parametrize("dialect", ["json", "hdf5"])
def test_biom_reads_sample_metadata(dialect):
    biom = pytest.importorskip("biom")

    def write(metadata):
        table = biom.Table(UNFOLDED, ["g1", "g2"], LIBRARIES, sample_metadata=metadata)
        if dialect == "json":
            return write_file(table.to_json("test"), "data.biom")
        with h5py.File("data.biom", "w") as file:
            table.to_hdf5(file, "test")
        return "data.biom"

    assert_matches_study(load(write(OBS.to_dict("records")), modes=MODES))
    write_file(SHEET, "sheet.csv")
    assert_matches_study(load(write(None), **BY_SHEET))
    assert "Give `samples` or `columns`" in get_error("data.biom", modes=MODES)


@pytest.mark.parametrize("storage", [np.array, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_anndata_reads_layers(storage):
    anndata = pytest.importorskip("anndata")
    layers = {"counts": storage(UNFOLDED.T * 2)}
    anndata.AnnData(storage(UNFOLDED.T), OBS.copy(), pd.DataFrame(index=["g1", "g2"]), layers=layers).write("data.h5ad")
    for keys in ({"modes": MODES}, MATRIX):
        assert_matches_study(load("data.h5ad", **keys))
    dataset = load("data.h5ad", modes=MODES, variable="counts", group="site")
    assert (dataset.values[0, 0, 0], dataset.groups, dataset.labels[0]) == (3, ("x", "y"), ("g1", "g2"))
    assert "Did you mean 'counts'?" in get_error("data.h5ad", modes=MODES, variable="count")
    anndata.AnnData(storage(UNFOLDED.T), OBS.set_axis(list("0123"))).write("unnamed.h5ad")
    assert_matches_study(load("unnamed.h5ad", modes=MODES))


@pytest.mark.parametrize(("module", "name"), [("biom", "data.biom"), ("anndata", "data.h5ad")])
def test_load_names_missing_package(monkeypatch, module, name):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {module}" in get_error(write_file("", name), modes=MODES)


@pytest.mark.parametrize("version", [5, 7.3])
def test_matlab_selects_variable(version):
    values = np.random.default_rng(0).normal(size=(4, 3, 2))
    if version == 5:
        scipy.io.savemat("data.mat", {"X": values, "Y": -values, "days": [1, 2]})
    else:
        with h5py.File("data.mat", "w", userblock_size=512) as file:
            file.update(X=values.T, Y=-values.T, days=[[1], [2]])
    assert "choose one of 'X', 'Y'" in get_error("data.mat")
    np.testing.assert_array_equal(load("data.mat", variable="X").values, values)


def test_sample_sheet_labels_array():
    scipy.io.savemat("data.mat", {"X": CLEAN_VALUES})
    write_file(SHEET, "sheet.csv")
    assert_matches_study(load("data.mat", **BY_SHEET))
    write_file("colony,site\nB,y\nA,x\n", "sheet.csv")
    assert "either order may be the array's" in get_error("data.mat", **BY_SHEET)
    dataset = load("data.mat", order={"colony": ["B", "A"]}, group="site", **BY_SHEET)
    assert (dataset.values.tolist(), dataset.samples, dataset.groups) == (CLEAN_VALUES, ("B", "A"), ("y", "x"))
    write_file("colony\tsite\nA\tx\n", "sheet.csv")
    assert "that axis of data.mat has 2 entries" in get_error("data.mat", **BY_SHEET)


@pytest.mark.parametrize(
    ("name", "remedy"), [("table.qza", "qiime tools export"), ("counts.rds", "write.csv"), ("all.RData", "write.csv")]
)
def test_load_explains_export_of_unsupported_format(name, remedy):
    assert remedy in get_error(write_file(b"\x1f\x8b\x00", name), **MATRIX)


def test_read_table_ignores_delimiters_within_cells():
    write_file("DNA repair [GO:1]\tg0\nRNA decay [GO:2]\tg1\nion flux, inward\tg2\nion flux, outward\tg3\n", "sets.tsv")
    assert read_table("sets.tsv", lambda name: False).names == ["DNA repair [GO:1]", "g0"]
