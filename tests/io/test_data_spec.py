"""Impossible keys are refused before any file is opened."""

import numpy as np
import pytest
from io_helpers import MATRIX, MODES, SAMPLES, TIDY, get_error

from rankpick.config.data import DataSpec, Preprocess, RegressionSpec

TABLE = {"path": "absent.csv"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "either `path` or `example`"),
        (TABLE | {"example": "il2"}, "either `path` or `example`"),
        ({"example": "covid"}, "Did you mean 'covid19'?"),
        ({"example": "il2", "group": "x"}, "`group` does not apply to a built-in example"),
        (TABLE | {"value": "count"}, "needs `modes`"),
        (TABLE | {"modes": MODES}, "say how the table is laid out"),
        (TABLE | TIDY | {"modes": ["gene", "colony"]}, "three or more"),
        (TABLE | TIDY | {"modes": ["gene", "time", "time"]}, "'time' is listed twice"),
        (TABLE | TIDY | {"replicate": "time"}, "'time' can be only one of"),
        (TABLE | TIDY | {"group": "gene"}, "`group` describes samples"),
        (TABLE | TIDY | MATRIX, "`columns` does not apply to a tidy table"),
        (TABLE | TIDY | SAMPLES, "`value` does not apply"),
        (TABLE | MATRIX | {"min_cells": 5}, "Set `aggregate: sum`"),
        (TABLE | MATRIX | {"samples": np.ones(3)}, "samples: should be a path"),
        ({"path": 3}, "path: should be a path"),
        ({"path": "counts.rda"}, "counts.rda is an R file"),
        (TABLE | MATRIX | {"columns": "(?P<colony>"}, "not a regular expression"),
        (TABLE | MATRIX | {"columns": "(?P<colony>.)"}, "needs a part (?P<time>…)"),
        (TABLE | MATRIX | {"columns": "(?P<colony>.)(?P<time>.)(?P<grup>.)"}, "Did you mean 'group'?"),
        ({"path": "a.npy", "replicate": "rep"}, "`replicate` does not apply to a .npy file"),
        ({"path": ["a.nc", "b.nc"]}, "only tables can be joined"),
    ],
)
def test_data_spec_rejects_invalid_keys(keys, message):
    assert message in get_error(keys, reader=DataSpec.parse)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (TABLE, "give `response`"),
        (TABLE | {"response": "y", "ignore": "y"}, "the response 'y' cannot also be"),
        ({"example": "spectrum"}, "Did you mean 'spectra'?"),
        (TABLE | {"example": "spectra"}, "`path` does not apply"),
    ],
)
def test_regression_spec_rejects_invalid_keys(keys, message):
    assert message in get_error(keys, reader=RegressionSpec.parse)


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (DataSpec, {"example": "IL2"}),
        (DataSpec, TABLE | MATRIX | {"ignore": "Chr", "order": {"time": [3, 6]}, "decimal": ","}),
        (DataSpec, TABLE | SAMPLES | {"sheet": 2024}),
        (DataSpec, {"path": "a.nc", "sample": "id", "replicate": "rep"}),
        (RegressionSpec, TABLE | {"response": "octane", "id": "sample"}),
        (Preprocess, {"center": "Group", "transform": "none"}),
        (Preprocess, {"center": "true"}),
    ],
)
def test_spec_round_trips_through_dump(schema, keys):
    spec = schema.parse(keys)
    assert schema.parse(spec.model_dump()) == schema.parse(spec.model_dump(mode="json")) == spec
