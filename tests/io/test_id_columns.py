"""Which columns hold the ids, the features and the covariates, where several could."""

import numpy as np
import pandas as pd
import pytest
from io_helpers import MODES, SAMPLES, get_error, write_file

from rankpick import load, load_context

VALUES = np.arange(12).reshape(3, 2, 2) + 0.5
SHEET = pd.DataFrame({"library": [1, 2, 3, 4], "colony": list("AABB"), "time": [0, 7, 0, 7]})
MATRIX = pd.DataFrame(VALUES.reshape(3, 4), pd.Index([1, 2, 3], name="gene"), SHEET.library.tolist())
ROWS = MATRIX.T.set_axis(["CRP", "IL6", "TNF"], axis=1).reset_index(names="library")
RUN_ORDER = pd.DataFrame({"run_order": [3, 1, 4, 2]})


@pytest.mark.parametrize("name", ["library", "Sample ID", "tube_id"])
def test_sheet_tie_prefers_id_name(name):
    sheet = RUN_ORDER.join(SHEET.rename(columns={"library": name}))
    np.testing.assert_array_equal(load(MATRIX, modes=MODES, samples=sheet).values, VALUES)


def test_sheet_tie_is_an_error_only_if_rows_differ():
    sheet = SHEET.rename(columns={"library": "tube"})
    assert "'run_order', 'tube' match equally" in get_error(MATRIX, modes=MODES, samples=RUN_ORDER.join(sheet))
    np.testing.assert_array_equal(load(MATRIX, modes=MODES, samples=sheet.assign(vial=sheet.tube)).values, VALUES)


@pytest.mark.parametrize("dropped", [[], ["library"], ["run_order"]])
def test_sheet_tie_prefers_name_of_data_column(dropped):
    rows = RUN_ORDER.join(ROWS).drop(columns=dropped)
    np.testing.assert_array_equal(load(rows, samples=RUN_ORDER.join(SHEET), **SAMPLES).values, VALUES)


def test_sheet_tie_is_resolved_for_file_names():
    for library, column in MATRIX.items():
        column.rename("count").to_csv(f"{library}.csv")
    dataset = load("*.csv", modes=MODES, value="count", samples=RUN_ORDER.join(SHEET))
    np.testing.assert_array_equal(dataset.values, VALUES)


def test_annotation_tie_prefers_mode_name():
    dataset = load(MATRIX, modes=MODES, samples=SHEET)
    table = pd.DataFrame({"rank": [3, 2, 1], "gene": [1, 2, 3], "symbol": list("abc")})
    assert load_context(dataset, annotation=table).names.tolist() == list("abc")
    assert "'rank', 'locus'" in get_error(
        dataset, reader=load_context, annotation=table.rename(columns={"gene": "locus"})
    )


def test_metadata_tie_prefers_id_name():
    dataset = load(np.ones((2, 4, 2)), modes=MODES, labels=[["a", "b"], [1, 2, 3, 4], [0, 7]])
    table = RUN_ORDER.assign(reef_id=[1, 2, 3, 4], arm=list("xxyy"))
    assert load_context(dataset, metadata=table).covariates.by_sample.arm.tolist() == list("xxyy")
    table = table.rename(columns={"reef_id": "reef"})
    assert "'run_order', 'reef'" in get_error(dataset, reader=load_context, metadata=table)


@pytest.mark.parametrize("rows", [ROWS, SHEET[["colony", "time"]].join(ROWS.drop(columns="library"))])
@pytest.mark.parametrize("crp", [[9, 8, 7, 0.5], ["low", "high"] * 2, [np.nan] * 4])
def test_feature_named_like_sheet_column_stays_a_feature(rows, crp):
    dataset = load(rows, samples=SHEET.assign(crp=crp), covariates=["crp"], **SAMPLES)
    np.testing.assert_array_equal(dataset.values, VALUES)
    assert any("other values under the same name: 'CRP'" in note for note in dataset.notes)


def test_copy_of_sheet_column_is_a_covariate():
    sheet = SHEET.assign(crp=["0.50", "1.5", None, "3.5"])[::-1]
    assert load(ROWS, samples=sheet, **SAMPLES).labels[0] == ("IL6", "TNF")


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize(
    ("index", "name", "expected"),
    [
        ([672, 1956, 7157], "symbol", ("672", "1956", "7157")),
        ([672, 1956, 7157], "probe", ("a", "b", "c")),
        ([2, 0, 1], "symbol", ("a", "b", "c")),
        ([1, 2, 5], "symbol", ("a", "b", "c")),
    ],
)
def test_unnamed_integer_index_holds_ids_unless_it_numbers_rows(index, name, expected, is_file):
    frame = MATRIX.set_axis(index).assign(**{name: list("abc")})
    dataset = load(write_file(frame.to_csv()) if is_file else frame, modes=MODES, samples=SHEET)
    assert dataset.labels[0] == expected
    np.testing.assert_array_equal(dataset.values, VALUES)
    assert any("ids or row numbers" in note for note in dataset.notes) == (index[0] == 672)


@pytest.mark.parametrize("is_file", [False, True])
def test_periods_and_intervals_are_read_as_text(is_file):
    sheet = SHEET.assign(
        time=pd.PeriodIndex(["2024-01", "2024-02"] * 2, freq="M"),
        span=pd.arrays.IntervalArray.from_tuples([(0, 1), None, (1, 2), (1, 2)]),
    )
    if is_file:
        sheet.to_parquet("sheet.parquet")
    dataset = load(MATRIX, modes=MODES, samples="sheet.parquet" if is_file else sheet)
    assert dataset.labels[2] == ("2024-01", "2024-02")
    assert dataset.libraries.span.fillna("").tolist() == ["(0.0, 1.0]", "", "(1.0, 2.0]", "(1.0, 2.0]"]


def test_cut_categories_keep_their_order():
    dataset = load(MATRIX, modes=MODES, samples=SHEET.assign(time=pd.cut(SHEET.time, [-1, 5, 10])))
    assert dataset.labels[2] == ("(-1, 5]", "(5, 10]")
