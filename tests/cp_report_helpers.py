"""Small fitted models, and their rendered templates, for the tests of CP figures and reports."""

import html
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from simulators import make_planted, write_trial

import rankpick
from rankpick.config.params import validate_params
from rankpick.report import make_report_facts
from rankpick.report.text import render_template

SMALL_SEARCH = {"ranks": [1, 2, 3], "lambdas": [1, 3], "bootstraps": 3, "jobs": 1, "progress": False}


def make_tensor():
    return make_planted((60, 12, 4), 2).dataset.values


def fit_model(values=None, labels=None, modes=("gene", "mouse", "day"), keys=None, **load_keys):
    dataset = rankpick.load(make_tensor() if values is None else values, modes=list(modes), labels=labels, **load_keys)
    return rankpick.refit(rankpick.search(dataset, **SMALL_SEARCH | (keys or {})))


@cache
def fit_planted_model():
    return fit_model()


@cache
def fit_noise_model():
    return fit_model(np.random.default_rng(0).standard_normal((60, 12, 4)))


@cache
def fit_trial():
    """Return the simulated trial's model at its planted rank, and its context."""
    with TemporaryDirectory() as name:
        directory = Path(name)
        write_trial(directory)
        dataset = rankpick.load(
            directory / "counts.csv",
            modes=["gene", "subject", "day"],
            samples=directory / "samples.csv",
            preprocess={"transform": "vst", "center": "within_sample"},
        )
        context = rankpick.load_context(
            dataset, annotation=directory / "genes.csv", gene_sets=directory / "pathways.gmt"
        )
    return rankpick.refit(
        rankpick.search(dataset, ranks=[3], lambdas=[0], bootstraps=3, context=context, jobs=1, progress=False)
    ), context


def summarize_model(model):
    return rankpick.cp_summary(model, model.findings)


def render_text(template, **variables):
    return " ".join(html.unescape(render_template(template, variables)).split())


def render_methods(model, context=None, example=None):
    context = context or rankpick.load_context(model.dataset)
    data = {"example": example} if example else {"path": "data.npy", "modes": list(model.dataset.modes)}
    associations, enrichment = rankpick.associate(model, context), rankpick.enrich(model, context)
    return render_text(
        "cp/methods",
        params=validate_params({"data": data}, "test"),
        dataset=model.dataset,
        grid=model.search,
        selection=model.selection,
        model=model,
        context=context,
        effects=rankpick.design_effects(model, context),
        associations=associations,
        enrichment=enrichment,
        facts=make_report_facts(model, context, associations, enrichment),
    )
