"""The PLS report's verdict, findings, prose and files, and its notebook."""

import html
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rankpick
from rankpick import InputError, one_se_rule, pls_cv, pls_summary
from rankpick.config.params import PLSParams, read_params
from rankpick.datasets import make_spectra
from rankpick.report import describe_pls_run, page
from rankpick.report.staging import parse_cell_options
from rankpick.utils.storage import FORMAT_VERSION

ROOT = Path(__file__).parents[2]
SPECTRA = make_spectra(40, 60)
NOISE = replace(SPECTRA, Y=np.random.default_rng(0).normal(size=(40, 1)))


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Return a function that runs the notebook on a table and returns its output directory and displayed text."""

    def run(table=None, **params):
        shown, variables = [], {}
        monkeypatch.setattr(page, "display", lambda output, **_: shown.append(output.get("text/markdown", "")))
        if table:
            monkeypatch.setattr(rankpick, "load_regression", lambda _: table, raising=False)
        for cell in json.loads((ROOT / "notebooks" / "pls.ipynb").read_text())["cells"]:
            if cell["cell_type"] == "code":
                exec(source := "".join(cell["source"]), variables)
                if "parameters" in cell["metadata"].get("tags", []):
                    variables |= params | {"output_dir": str(tmp_path)}
                if options := parse_cell_options(source):
                    shown.append(variables["page"].fill_text(options.get("fig-cap") or options["tbl-cap"]))
        return tmp_path / "spectra", " ".join(" ".join(shown).split())

    return run


def get_findings(data, **settings):
    return {finding.code: finding for finding in pls_summary(data, pls_cv(data.X, data.Y, **settings)).findings}


def test_findings_appear_only_when_applicable():
    assert not get_findings(SPECTRA, max_components=12)
    assert list(get_findings(SPECTRA, max_components=3)) == ["components_at_edge"]
    assert list(get_findings(SPECTRA, max_components=50)) == ["components_capped"]
    assert list(get_findings(NOISE)) == ["no_structure"]
    other_units = replace(SPECTRA, X=SPECTRA.X * [1000, *[1] * 59])
    assert "dominant_predictor" in get_findings(other_units)
    assert "dominant_predictor" not in get_findings(other_units, scale=True)
    order = SPECTRA.Y[:, 0].argsort()
    in_order = replace(SPECTRA, X=SPECTRA.X[order], Y=SPECTRA.Y[order])
    assert "ordered_rows" in get_findings(in_order)
    assert "ordered_rows" not in get_findings(in_order, fold_type="interleaved")
    mixed = replace(SPECTRA, Y=np.hstack([SPECTRA.Y, NOISE.Y / 10]), responses=("real", "noise"))
    assert list(get_findings(mixed, max_components=12)) == ["not_predicted", "unequal_responses"]


def test_findings_advice_names_only_useful_keys():
    edge = get_findings(SPECTRA, max_components=3)["components_at_edge"]
    assert "max_components" in edge.advice and "max_components" not in edge.message
    assert "scale" in get_findings(NOISE)["no_structure"].advice
    assert "scale" not in get_findings(NOISE, scale=True)["no_structure"].advice
    X = np.random.default_rng(1).normal(size=(40, 2)) * [1, 2]
    assert not get_findings(replace(SPECTRA, X=X, Y=X @ [[2], [1]], predictors=("a", "b")), max_components=2)


@pytest.mark.parametrize(("rule", "choice"), [("1se", "one_se"), ("onesigma", "onesigma")])
def test_verdict_follows_rule_and_reports_unit(rule, choice):
    cv = pls_cv(SPECTRA.X, SPECTRA.Y, 12, rule=rule)
    k, verdict = getattr(cv, choice).choice, pls_summary(replace(SPECTRA, units=("g/l",)), cv).verdict
    errors = cv.predictions[k] - SPECTRA.Y
    q2, rmsep = 1 - (errors**2).mean() / SPECTRA.Y.var(), np.sqrt((errors**2).mean())
    assert verdict.headline == f"A model with {k} components: Q² {q2:.2f}, RMSEP {rmsep:.3f} g/l"
    assert verdict.level == "good"


def test_verdict_is_caution_for_weak_model():
    data = make_spectra(120, 30)
    data = replace(data, Y=data.Y + 6 * np.random.default_rng(2).normal(size=(120, 1)))
    summary = pls_summary(data, pls_cv(data.X, data.Y))
    assert (summary.verdict.level, summary.findings[0].code) == ("caution", "weak_prediction")


def test_notebook_recommends_nothing_for_noise(notebook):
    directory, text = notebook(NOISE, rule="onesigma")
    assert "verdict unusable" in text and "We therefore retained no model." in text
    assert "[@mevik2007]" in text and "refitted to all samples. Since" not in text
    stored = json.loads((directory / "optimal_parameters.json").read_text())
    assert (stored["recommended"], stored["optimal_components"]) == (False, 0)
    assert pd.read_csv(directory.parent / "summary.csv").filter(like="optimal").isna().all(axis=None)
    assert not pd.read_csv(directory / "coefficients.csv").iloc[1:, 1].any()


def test_notebook_escapes_labels(notebook):
    names = ("<b>a$_$b</b>", "=1+1|{{< env HOME >}}", "Predictor")
    data = replace(
        make_spectra(24, 3, 3),
        responses=names,
        units=names,
        predictors=names,
        ids=tuple(f"<b>{row % 12}" for row in range(24)),
        groups=tuple("abcdef" * 4),
    )
    directory, text = notebook(data, n_folds="loo", scale=True)
    assert not any(markup in text for markup in ("<b>", "$", "{{<"))
    for phrase in (
        "in 12 samples (24 measurements) by partial least squares",
        "in 6 leave-one-group-out folds of 2 samples, and all rows of a sample in the same fold.",
        "scaled to unit standard deviation, and the responses were centred",
        "between and within sets of related rows",
    ):
        assert phrase in html.unescape(text)
    predictions = pd.read_csv(directory / "cv_predictions.csv")
    assert predictions["response"].unique().tolist() == [names[0], f"'{names[1]}", names[2]]
    assert json.loads((directory / "optimal_parameters.json").read_text())["onesigma"] is None


def test_notebook_files_agree_with_methods(notebook):
    directory, text = notebook(**read_params(ROOT / "params" / "spectra.yml"))
    data, stored = make_spectra(), json.loads((directory / "optimal_parameters.json").read_text())
    assert (stored["recommended"], stored["format_version"], stored["permutation_p"]) == (True, FORMAT_VERSION, 0.005)
    k = stored["optimal_components"]
    assert k == stored["one_se"] == one_se_rule(pd.read_csv(directory / "fold_rmse.csv", index_col="fold"))
    assert k in (5, 6)  # of the six sources of variation
    rmsep, q2 = pd.read_csv(directory / "rmsep.csv", index_col="components").loc[k, ["rmsep", "q2"]]
    predictions = pd.read_csv(directory / "cv_predictions.csv")
    assert_allclose(np.sqrt(((predictions["predicted"] - predictions["observed"]) ** 2).mean()), rmsep)
    intercept, *coefficients = pd.read_csv(directory / "coefficients.csv").iloc[:, 1]
    assert 0.2 < np.std(data.X @ coefficients + intercept - data.Y[:, 0]) < rmsep

    methods = html.unescape(text[text.index("We modelled") : text.index("The random seed was 42.")])
    for phrase in (
        "from 351 predictors in 80 samples by partial least squares (PLS) regression",
        "up to 12 components were cross-validated in 10 consecutive folds of 8 samples.",
        "centred but not scaled",
        "one-standard-error rule [@hastie2009]",
        f"This gave {k} components, with a root mean squared error of prediction (RMSEP) of {rmsep:.3f}% and",
        f"(Q²) of {q2:.2f}.",
        "Of 199 permutations, none predicted as well as the real data (p = 0.005).",
    ):
        assert phrase in methods
    assert not any(word in methods for word in ("_", "1se", "sigma"))


def test_check_describes_or_rejects_run():
    given = {"data": {"example": "spectra"}}
    text = describe_pls_run(PLSParams.parse(given | {"n_folds": "loo"}))
    assert "80 samples × 351 predictors" in text
    assert "80 leave-one-out folds" in text
    with pytest.raises(InputError, match="only 80 rows"):
        describe_pls_run(PLSParams.parse(given | {"n_folds": 81}))
