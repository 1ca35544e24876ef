"""Reading predictors and responses."""

import numpy as np
import pandas as pd
import pytest
from io_helpers import get_error, write_file

from rankpick.loading import load_regression

TABLE = "sample,batch,octane,902,900\nS9,x,85.5,1,2\n007,x,88,3,4\nNA,y,87,5,6\n"
KEYS = {"response": "octane", "id": "sample", "group": "batch"}


def test_regression_preserves_order():
    table = load_regression(write_file(TABLE), **KEYS)
    assert (table.X.tolist(), table.Y.tolist()) == ([[1, 2], [3, 4], [5, 6]], [[85.5], [88], [87]])
    assert (table.predictors, table.responses) == (("902", "900"), ("octane",))
    assert (table.ids, table.groups) == (("S9", "007", "NA"), ("x", "x", "y"))


def test_regression_notes_row_counter():
    table = load_regression(write_file("n,y,a\n1,5,2\n2,7,9\n3,6,4\n"), response="y")
    assert "'n' counts the rows" in table.notes[0]


def test_regression_rejects_missing_row():
    assert "line 3, column 'y'" in get_error(write_file("y,a\n5,2\nNA,NA\n6,4\n"), reader=load_regression, response="y")


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": " ", "index_label": False}])
def test_regression_reads_exact_values_without_row_counter(options):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 6)) * 10.0 ** rng.integers(-30, 30, (200, 6))
    pd.DataFrame(values, columns=list("abcdef")).to_csv("data.csv", **options)
    table = load_regression("data.csv", response=["f", "a"], ignore="b")
    np.testing.assert_array_equal(table.X, values[:, 2:5])
    np.testing.assert_array_equal(table.Y, values[:, [5, 0]])
    assert table.X.flags.c_contiguous and table.X.flags.writeable


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (TABLE.replace(",3,", ",,"), KEYS, "data.csv, line 3, column '902': the value is missing"),
        (TABLE.replace("88", "NA"), KEYS, "line 3, column 'octane': the value is missing"),
        (TABLE.replace(",6", ",<0.1"), KEYS, "line 4, column '900': '<0.1' is not a number"),
        (
            TABLE.replace("85.5", "87").replace("88", "87"),
            KEYS,
            "column 'octane': the response is 87 in every",
        ),
        (TABLE.replace("007", "S7"), {"response": "octane"}, "under `ignore`: 'sample', 'batch'"),
        (TABLE, KEYS | {"response": "octan"}, "Did you mean 'octane'?"),
        (TABLE, KEYS | {"ignore": [900, 902]}, "no column of measurements is left"),
    ],
)
def test_regression_error_names_cause(text, keys, message):
    assert message in get_error(write_file(text), reader=load_regression, **keys)


def test_regression_broadcasts_units():
    path, keys = write_file("fat,ash (%),a\n5,2,1\n7,9,5\n6,4,3\n"), {"response": ["fat", "ash (%)"]}
    assert load_regression(path, **keys, unit="%").titles == ["fat (%)", "ash (%)"]
    each = load_regression(path, **keys, unit=["g/l", "%"])
    assert (each.format_amount("0.5"), each.format_amount("0.5", 1)) == ("0.5 g/l", "0.5%")
    assert load_regression(path, **keys).format_amount("0.5") == "0.5 units of fat"
    assert "one for each" in get_error(path, reader=load_regression, **keys, unit=["a", "b", "c"])
