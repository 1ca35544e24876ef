"""Scripts and results of earlier releases keep working.

`fixtures/manual_0.2.0` holds the Python examples of each page of that release's manual, verbatim.
`fixtures/written_by_VERSION` is the output of that release's `rankpick run study.yml noise.yml`, without figures and
reports. Never edit either.
"""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rankpick
from rankpick.config.params import read_params, validate_params

pytest_plugins = ["manual_fixtures"]

FIXTURES = Path(__file__).with_name("fixtures")
PUBLIC_NAMES_0_2_0 = """
    InputError SparseCP associate cp_summary enrich factor_match_score leading_sets library_scores load load_context
    load_regression member_table one_se_rule plot_component plot_components plot_lambda_selection plot_rank_selection
    pls_cv pls_summary read_model refit sample_table search select start_run summarise time_courses write_pls_results
    write_results
"""


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def run_command(*arguments):
    process = subprocess.run([sys.executable, "-m", "rankpick", *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture
def run_examples(example_inputs):
    """A function that runs a page's examples, and returns their globals."""
    return lambda page: runpy.run_path(str(FIXTURES / "manual_0.2.0" / f"{page}.txt"), example_inputs)


def test_public_names_of_0_2_0_exist():
    assert [name for name in PUBLIC_NAMES_0_2_0.split() if not callable(getattr(rankpick, name, None))] == []


def test_python_page_examples_run_unchanged(run_examples):
    variables = run_examples("python")
    assert variables["fitted"].shape == variables["data"].values.shape
    assert len(variables["genes"]) == variables["model"].members[:, 0].sum() > 0
    assert len(variables["modules"]) == 5
    documented_attributes = {
        "data": "values modes labels tensor libraries",
        "grid": "cells scores fits",
        "selection": "rank lam reason tied by_rank by_lambda",
        "model": "weights factors loadings cp members frequency reproducibility robust status recommended findings",
    }
    for name, attributes in documented_attributes.items():
        assert [attribute for attribute in attributes.split() if not hasattr(variables[name], attribute)] == []


def test_biology_page_examples_run_unchanged(run_examples):
    variables = run_examples("biology")
    assert variables["model"].rank == 5
    assert set(variables["associations"].query("covariate == 'group'").component) == {1, 2, 3, 4, 5}


def test_data_page_examples_run_unchanged(run_examples):
    assert run_examples("data")["data"].values.shape == (20, 6, 4)


def test_pls_page_examples_run_unchanged(run_examples):
    variables = run_examples("pls")
    model, X = variables["model"], variables["X"]
    np.testing.assert_allclose(model.predict(X), X @ model.coefficients + model.intercept)


@pytest.fixture(params=["0.1.0", "0.2.0"])
def version(request):
    return request.param


@pytest.fixture
def output_directory(version, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / f"written_by_{version}", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "reports"


def test_read_model_equals_stored_tables(output_directory):
    directory = output_directory / "study" / "model"
    weights, factors = rankpick.read_model(directory / "model.nc")
    np.testing.assert_allclose(weights, pd.read_csv(directory / "components.csv").weight)
    assert [factor.index.name for factor in factors] == ["gene", "colony", "day"]
    for factor in factors:
        expected = read_text_table(directory / f"{factor.index.name}_factors.csv")
        assert list(factor.index) == list(expected.iloc[:, 0])
        assert [f"component_{number}" for number in factor.columns] == list(expected.columns[1:])
        np.testing.assert_allclose(factor, expected.iloc[:, 1:].astype(float))


def test_load_model_equals_stored_tables(output_directory):
    model, directory = rankpick.load_model(output_directory / "study"), output_directory / "study" / "model"
    membership = pd.read_csv(directory / "membership.csv")
    np.testing.assert_allclose(model.loadings["gene"][1], membership.loading)
    np.testing.assert_array_equal(model.members[:, 0], membership.member)
    np.testing.assert_array_equal(model.robust, pd.read_csv(directory / "components.csv").robust)


def test_select_reproduces_stored_choice(output_directory):
    choice = json.loads(run_command("select", output_directory / "study" / "full_grid_results.csv"))
    expected = json.loads((output_directory / "study" / "optimal_parameters.json").read_text())
    assert (choice["optimal_rank"], choice["optimal_lambda"]) == (expected["optimal_rank"], expected["optimal_lambda"])


def test_stored_params_keep_their_meaning(output_directory, version):
    study, noise = (
        validate_params(read_params(output_directory / name / "params.yml"), name) for name in ("study", "noise")
    )
    assert (study.rank_rule, study.search) == {"0.1.0": ("1se", "grid"), "0.2.0": ("stable", "auto")}[version]
    assert (study.ranks, study.bootstraps) == ([1, 2], 2)
    assert (noise.model, noise.max_components) == ("pls", 2)


def test_new_run_keeps_stored_runs_and_lists_them_in_index(output_directory, version):
    Path("other").mkdir()
    Path("other/study.yml").write_text("{model: pls, data: {path: noise.csv, response: y}, max_components: 1}")
    run_command("run", "other/study.yml", "--no-render", "--jobs", 1)
    index = (output_directory / "index.html").read_text()
    verdicts = {
        "0.1.0": ("Ready to use", "No better than the mean"),
        "0.2.0": ("Use with care", "No model is clearly better than the mean"),
    }
    for expected in (*verdicts[version], "Rank 1, λ = 0", "Do not use"):
        assert expected in index
    summary = read_text_table(output_directory / "summary.csv").set_index("name")
    assert sorted(summary.index) == ["noise", "study", "study-other"]
    assert (summary.optimal_rank["study"], summary.loc["noise"].get("optimal_components", "")) == ("1", "")


@pytest.mark.parametrize("params_path", ["study.yml", "reports/study/params.yml"])
def test_rerun_replaces_stored_run_and_keeps_user_files(output_directory, params_path):
    directory = output_directory / "study"
    generated_paths = [directory / name for name in json.loads((directory / ".run.json").read_text())["files"]]
    for path in generated_paths:
        if not path.exists():  # the figures and reports, which the fixture omits
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"stale")
    (directory / "notes.txt").write_text("user's notes")
    expected = rankpick.read_model(directory / "model" / "model.nc", labels=False)[1][0]
    run_command("run", params_path, "--no-render", "--jobs", 1)
    assert json.loads((directory / "optimal_parameters.json").read_text())["optimal_rank"] == 1
    loadings = rankpick.read_model(directory / "model" / "model.nc", labels=False)[1][0]
    assert abs(np.corrcoef(expected.T, loadings.T)[0, 1]) > 0.99
    assert (directory / "notes.txt").read_text() == "user's notes"
    assert [path for path in generated_paths if path.exists() and path.read_bytes() == b"stale"] == []
    assert list(read_text_table(output_directory / "summary.csv").name) == ["noise", "study"]
