"""A small study that the reading tests save in many ways."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.loading import load

MODES = ["gene", "colony", "time"]
TIDY = {"modes": MODES, "value": "count"}
MATRIX = {"modes": MODES, "columns": r"(?P<colony>[A-Z]+)-(?P<time>TP\d+)"}
SAMPLES = {"modes": MODES, "layout": "samples"}

CLEAN = "gene,A-TP1,A-TP2,B-TP1,B-TP2\ng1,1.5,2,3,4\ng2,5,6,7,1234.25\n"
CLEAN_VALUES = [[[1.5, 2], [3, 4]], [[5, 6], [7, 1234.25]]]


def write_file(text: str | bytes, name: str = "data.csv") -> str:
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def get_error(*source, reader=load, **keys) -> str:
    with pytest.raises(InputError) as caught:
        reader(*source, **keys)
    return str(caught.value)


def make_tidy_frame(values: np.ndarray, labels, modes=MODES) -> pd.DataFrame:
    index = pd.MultiIndex.from_product(labels, names=modes)
    return pd.DataFrame({"count": values.ravel()}, index).reset_index()


def assert_datasets_equal(one: Dataset, other: Dataset) -> None:
    np.testing.assert_array_equal(one.values, other.values, strict=True)
    assert one.values.flags.c_contiguous
    for field in fields(Dataset):
        if field.name not in (
            "values",
            "sources",
            "notes",
            "covariates",
            "ids",
            "group_name",
            "pipeline",
            "annotation",
        ):
            assert getattr(one, field.name) == getattr(other, field.name), field.name
