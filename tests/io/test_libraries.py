"""Covariates, excluded libraries, bins and true time axes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from io_helpers import CLEAN, CLEAN_VALUES, MATRIX, MODES, SAMPLES, TIDY, get_error, write_file
from simulators import make_planted

from rankpick.io.numerals import parse_quantities
from rankpick.loading import load

ROWS = pd.DataFrame(
    {
        "id": ["x4", "x1", "x3"],
        "colony": ["B", "A", "B"],
        "time": ["TP2", "TP1", "TP1"],
        "site": ["reef", "lagoon", "reef"],
        "rin": ["7.5", "9", "NA"],
        "g1": [4.5, 1.5, 3.5],
        "g2": [8.5, 5.5, 7.5],
    }
)
LABEL_COLUMNS = list(ROWS)[:5]


def make_samples_layout():
    return write_file(ROWS.to_csv(index=False)), SAMPLES | {"covariates": ["RIN", "in_another_file"]}


def make_tidy_layout():
    cells = ROWS.melt(LABEL_COLUMNS, var_name="gene", value_name="count")
    return write_file(cells.assign(tpm=range(6)).to_csv()), TIDY


def make_sheet_layout():
    write_file(ROWS[LABEL_COLUMNS][::-1].to_csv(index=False), "sheet.csv")
    return write_file(ROWS.set_index("id")[["g1", "g2"]].T.to_csv()), {"modes": MODES, "samples": "sheet.csv"}


@pytest.mark.parametrize("layout", [make_samples_layout, make_tidy_layout, make_sheet_layout])
def test_load_reads_other_columns_as_covariates(layout):
    path, keys = layout()
    dataset = load(path, **keys)
    assert dataset.labels[0] == ("g1", "g2")
    assert dataset.libraries.fillna("-").to_dict("list") == {
        "id": ["x1", "-", "x3", "x4"],
        "site": ["lagoon", "-", "reef", "reef"],
        "rin": ["9", "-", "-", "7.5"],
    }
    assert dataset.library_names.tolist() == ["x1", "A / TP2", "x3", "x4"]
    assert dataset.libraries.index[2] == ("B", "TP1")
    assert dataset.tensor.sel(gene="g2", colony="B", time="TP1") == 7.5
    grouped = load(path, group="site", **keys)
    assert (grouped.sample_table.group.tolist(), grouped.group_name) == (["lagoon", "reef"], "site")
    assert list(grouped.libraries) == ["id", "rin"]


@pytest.mark.parametrize("layout", [make_samples_layout, make_tidy_layout, make_sheet_layout])
@pytest.mark.parametrize("name", ["x4", "X4", "B / TP2", "B_TP2"])
def test_exclude_accepts_any_library_alias(layout, name):
    path, keys = layout()
    dataset = load(path, exclude=name, **keys)
    np.testing.assert_array_equal(dataset.values[0], [[1.5], [3.5]])
    assert dataset.libraries["id"].dropna().tolist() == ["x1", "x3"]


def test_tidy_notes_varying_column():
    path, keys = make_tidy_layout()
    assert load(path, **keys).notes == ("Not read from data.csv, since they vary within a library: 'tpm'.",)


def test_exclude_precedes_transform():
    text = CLEAN.replace("B-TP2", "B-TP2,C-TP1").replace("4\n", "4,0\n").replace("25\n", "25,0\n")
    steps = {"transform": "log2cpm"}
    assert "under `exclude`" in get_error(write_file(text), preprocess=steps, **MATRIX)
    for name in ("C", "C-TP1"):
        values = load(write_file(text), exclude=name, preprocess=steps, **MATRIX).values
        np.testing.assert_array_equal(values, load(write_file(CLEAN), preprocess=steps, **MATRIX).values)
    assert "Did you mean 'A-TP1'?" in get_error(write_file(CLEAN), exclude="A-TP11", **MATRIX)
    assert "leaves no library" in get_error(write_file(CLEAN), exclude=["A", "B"], **MATRIX)


def test_library_names_survive_dropped_slices():
    dataset = load(write_file("gene,A-TP1,A-TP2,B-TP1,B-TP2\ng1,NA,NA,1.5,2\n"), **MATRIX)
    assert dataset.library_names.to_dict() == {("B", "TP1"): "B-TP1", ("B", "TP2"): "B-TP2"}


def test_exclude_accepts_replicate():
    dataset = load(np.ones((2, 4, 2)), samples=list("AABB"), replicates=[1, 2, 1, 2], exclude="A (2)")
    assert dataset.labels[1] == ("A (1)", "B (1)", "B (2)")


def test_samples_layout_rejects_text_in_feature():
    assert "'n.d.' is not a number" in get_error(
        write_file("colony,time,g1,g2\nA,1,1,n.d.\nA,2,2,n.d.\nB,1,1,3\n"), **SAMPLES
    )
    assert "'<0.1' is not a number" in get_error(write_file("colony,time,g1,g2\nA,1,1,<0.1\nA,2,2,<0.1\n"), **SAMPLES)


def test_xarray_coordinates_become_covariates():
    values = np.ones((2, 3, 2))
    values[:, 1] = np.nan
    coords = {"colony": list("CBA"), "sex": ("colony", list("fmm")), "ph": (("time", "colony"), [[1, 2, 3], [4, 5, 6]])}
    libraries = load(xr.DataArray(values, coords, MODES)).libraries
    assert libraries.to_dict("list") == {"sex": list("mmff"), "ph": list("3614")}


def test_dataset_tables_have_defaults():
    dataset = make_planted((4, 3, 2), 1).dataset
    assert (dataset.libraries.shape, dataset.depth, dataset.positions("time")) == ((6, 0), None, None)
    assert dataset.sample_table["sample"].tolist() == list(dataset.samples)
    assert np.shares_memory(dataset.tensor.values, dataset.values)


def test_load_strips_float_suffixes():
    write_file("colony,time,g1\n602.0,3.0,1.5\n602.0,10.0,2\n603.0,3.0,3\n603.0,10.0,4\n")
    assert load("data.csv", **SAMPLES).labels[1:] == (("602", "603"), ("3", "10"))
    dataset = load("data.csv", order={"time": ["10.0", "3.0"]}, exclude="603.0", **SAMPLES)
    assert dataset.labels[1:] == (("602",), ("10", "3"))
    write_file("id,colony,time\n1.0,A,1\n2.0,A,2\n3.0,B,1\n4.0,B,2\n", "sheet.csv")
    write_file("gene,1,2,3,4\n" + CLEAN.partition("\n")[2])
    assert load("data.csv", modes=MODES, samples="sheet.csv").values.tolist() == CLEAN_VALUES


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["0", "0,5", "77"], [0, 0.5, 77]),
        (["0", "30min", "2 h", "1d"], [0, 30, 120, 1440]),
        (["Day-1", "Day-7"], [1, 7]),
        (["Day-7", "Day0", "Week 2"], [-7, 0, 14]),
        (["D-7", "D0", "D+3"], [-7, 0, 3]),
        (["250 nm", "255.5 nm"], [250, 255.5]),
        (["2:00:00", "24:30:00"], [2, 24.5]),
        (["2023-12-31", "2024-01-02"], [0, 2]),
        (["31/12/2023", "02/01/2024"], [0, 2]),
        (["01/02/2024", "02/01/2024"], None),
        (["5 mM", "5 nM"], None),
        (["TP1", "TP2"], None),
        (["S1", "S2"], None),
        (["1A", "2A"], None),
        (["4", "7", "Infancy"], None),
    ],
)
def test_parse_quantities_converts_units(labels, expected):
    values = parse_quantities(labels)
    assert (values if values is None else values.tolist()) == expected


def make_visits(seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"colony": np.repeat(list("ABCDEF"), 8), "time": rng.integers(0, 91, 48)})
    frame.loc[1, "time"], frame.loc[2, "time"], frame.loc[3, "time"] = frame.time[0], 30, 90
    return frame.assign(weight=rng.integers(3, 9, 48), g1=rng.integers(1, 99, 48), g2=rng.integers(1, 99, 48))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["samples", "tidy"])
@pytest.mark.parametrize("transform", ["none", "log2cpm"])
def test_bin_averages_visits(seed, layout, transform):
    frame = make_visits(seed)
    table = frame.melt(["colony", "time", "weight"], var_name="gene", value_name="count") if layout == "tidy" else frame
    keys = (TIDY if layout == "tidy" else SAMPLES) | {"covariates": ["weight"], "preprocess": {"transform": transform}}
    dataset = load(write_file(table.to_csv(index=False)), bin={"time": [10, 30, 60, 90]}, **keys)
    bins = pd.cut(frame.time, [10, 30, 60, 90.5], right=False)
    frame["depth"] = frame.g1 + frame.g2
    if transform == "log2cpm":
        frame[["g1", "g2"]] = np.log2(frame[["g1", "g2"]].div(frame.depth, axis=0) * 1e6 + 1)
    means = frame.groupby(["colony", bins], observed=False).mean()
    expected = means[["g1", "g2"]].to_numpy().T
    if transform == "log2cpm":
        np.testing.assert_allclose(dataset.depth.ravel(), means.depth)
    np.testing.assert_allclose(dataset.values.reshape(2, -1), expected)
    np.testing.assert_allclose(dataset.libraries["weight"].astype(float), means.weight)
    assert (dataset.labels[2], dataset.positions("time").tolist()) == (("10–30", "30–60", "60–90"), [20, 45, 75])
    assert f"left out {(frame.time < 10).sum()} visit" in dataset.steps[0]


@pytest.mark.parametrize("transform", ["log1p", "log2cpm", "clr", "vst"])
def test_bin_mean_is_independent_of_visit_count(transform):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.repeat([0.5, 50], 100)[:, None, None] * rng.gamma(0.5, 2, (200, 20, 16))).astype(float)
    counts[:, :, 9:] = np.nan  # eight visits in the first bin, and one in the second
    labels = map(range, counts.shape)
    rare = load(counts, labels=list(labels), bin={"time": 8}, preprocess={"transform": transform}).values[:100]
    shifts = rare[:, :, 0] - rare[:, :, 1]
    assert abs(shifts.mean()) < 4 * shifts.std() / np.sqrt(shifts.size)


def test_bin_width_aligns_to_zero():
    labels = [["g"], ["A", "B"], [-0.05, 0, 0.3, 0.39]]
    dataset = load(np.arange(8.0).reshape(1, 2, 4) + 0.5, labels=labels, bin={"time": 0.1})
    assert dataset.labels[2] == ("-0.1–0", "0–0.1", "0.3–0.4")
    assert dataset.values[0, 0].tolist() == [0.5, 1.5, 3]


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ({"time": [0, 60, 30]}, "rising order"),
        ({"time": 0}, "a positive width"),
        ({"tiem": 30}, "Did you mean 'time'?"),
        ({"colony": 30}, "there is no mode 'colony'"),
        ({"time": 500}, "fewer than two bins"),
    ],
)
def test_bin_rejects_invalid_edges(bins, message):
    assert message in get_error(write_file(make_visits().to_csv(index=False)), bin=bins, **SAMPLES)
    assert "include 'TP1'" in get_error(write_file(CLEAN), bin={"time": 2}, **MATRIX)


def test_load_suggests_bin_for_irregular_visits():
    assert "`bin: {time: 10}`" in get_error(write_file(make_visits().to_csv(index=False)), **SAMPLES)
    dataset = load(write_file(make_visits().drop_duplicates(["colony", "time"]).to_csv(index=False)), **SAMPLES)
    assert "`bin: {time: 10}`" in dataset.notes[-1]
    assert dataset.notes[-1].partition(" Hint: ")[0].endswith("of them.")
    assert load("data.csv", bin={"time": 30}, **SAMPLES).notes == ()


def test_bin_pools_ecam_visits(shared_data):
    path, modes = shared_data / "microbiome/ecam_counts.csv.gz", ["otu", "studyid", "day_of_life"]
    dataset = load(path, layout="samples", modes=modes, bin={modes[2]: 90}, preprocess={"transform": "log2cpm"})
    assert dataset.values.shape == (2425, 42, 9)
    assert "852 visits gave" in dataset.steps[1]
    assert set(dataset.libraries["delivery"].dropna()) == {"Vaginal", "Cesarean"}


def test_load_expands_home_directory(monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    path, keys = make_sheet_layout()
    assert load(f"~/{path}", **keys | {"samples": "~/sheet.csv"}).values.shape == (2, 2, 2)
    assert load(write_file(CLEAN, "~no such user.csv"), **MATRIX).values.tolist() == CLEAN_VALUES
