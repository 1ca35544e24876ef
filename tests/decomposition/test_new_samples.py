"""`FittedModel.transform`, from memory and from disk."""

import json
import re
from dataclasses import replace
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rankpick
from rankpick import InputError
from rankpick.decomposition.model_io import write_model
from rankpick.loading import read_new_samples
from rankpick.preprocessing import Pipeline

MODES, DAYS = ["gene", "subject", "day"], [0, 1, 3, 7]
DATES = ["2024-01-01", "2024-01-08", "2024-01-15", "2024-01-22"]
GENES = [f"g{number}" for number in range(120)]
KEYS = {"layout": "samples", "modes": MODES, "group": "arm"}


def make_cohort(seed, subject_count=16):
    """Return a samples × features table of counts with two components, and the true subject loadings."""
    shared, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    genes = shared.choice([-1, 0, 0, 0, 1], (len(GENES), 2))
    baselines, plates = shared.normal(4.5, 0.7, len(GENES)), shared.normal(0, 0.2, (3, len(GENES)))
    subjects, days = rng.normal(0, 0.7, (subject_count, 2)), np.array([[-1, 0], [0, 1], [0, -1], [1, 0]])
    table = pd.DataFrame({"subject": [f"C{seed}S{number}" for number in range(subject_count)]})
    table = table.assign(arm=np.resize(["drug", "placebo"], subject_count)).merge(pd.Series(DAYS, name="day"), "cross")
    plate = rng.integers(3, size=len(table))
    table = table.assign(plate=np.array(list("xyz"))[plate], rin=rng.uniform(6, 10, len(table)).round(2))
    logs = np.einsum("gr,sr,tr->stg", genes, subjects, days).reshape(len(table), -1) + baselines + plates[plate]
    counts = rng.poisson(np.exp(logs + rng.normal(0, 0.3, (len(table), 1)) + rng.normal(0, 0.15, logs.shape)))
    counts[:, -1] = rng.poisson(0.5, len(table))
    return table.join(pd.DataFrame(counts, columns=GENES)).drop(index=[5, 22]), subjects


TRAINING, COHORT = make_cohort(0)[0], make_cohort(1)[0]


def fit_model(dataset):
    grid = rankpick.search(dataset, ranks=[2], lambdas=[0], bootstraps=2, jobs=1, progress=False)
    return rankpick.refit(grid)


@cache
def get_model(transform="vst", center=True, remove=(), scale=False):
    settings = {"transform": transform, "center": center, "remove": list(remove), "scale": scale, "top_features": 100}
    return fit_model(rankpick.load(TRAINING, preprocess=settings, covariates=["rin"], **KEYS))


@pytest.mark.parametrize(
    "settings",
    [
        ("vst", True),
        ("vst", "within_sample", ("plate",)),
        ("log2cpm", "group", ("rin",), True),
        ("clr", "across_samples", (), True),
        ("log1p", False, ("plate", "rin")),
        ("none", False),
    ],
    ids=str,
)
def test_transform_reproduces_training_scores_independently(settings, tmp_path):
    model = get_model(*settings)
    write_model(model, tmp_path / "model.nc")
    stored = rankpick.load_model(str(tmp_path))
    for candidate in (model, stored):
        scores = candidate.transform(TRAINING, **KEYS)
        assert (scores.index.tolist(), scores.columns.tolist()) == (list(model.labels[1]), [1, 2])
        assert_allclose(scores, model.sample_scores, rtol=1e-7, atol=1e-8)
        assert np.median(list(scores.attrs["misfit"].values())) == pytest.approx(1, abs=0.01)

    together = stored.transform(COHORT, **KEYS)
    for subject in ("C1S0", "C1S1"):  # the second lacks a day
        alone = stored.transform(COHORT[COHORT.subject == subject], **KEYS)
        assert_allclose(alone.loc[subject], together.loc[subject], rtol=1e-7, atol=1e-8)
    shuffled = COHORT.sample(frac=1, axis=1, random_state=0).sample(frac=1, random_state=0)
    assert_allclose(stored.transform(shuffled, **KEYS), together, rtol=1e-7, atol=1e-8)


def test_transform_matches_ordinary_least_squares_without_centering():
    model, rows = get_model("none", False), COHORT[COHORT.subject == "C1S0"]
    design = np.einsum("gr,tr->tgr", model.factors[0], model.factors[2]).reshape(-1, 2)
    expected = np.linalg.lstsq(design, rows[list(model.labels[0])].to_numpy(float).ravel())[0]
    assert_allclose(model.transform(rows, **KEYS).iloc[0], expected)


def test_transform_recovers_true_loadings_in_new_batch():
    table, truth = make_cohort(2)
    table[GENES] = (table[GENES] * np.random.default_rng(0).lognormal(0, 0.5, len(GENES))).round()
    scores = get_model("vst", "within_sample", ("plate",)).transform(table.assign(plate="new"), **KEYS)
    assert (abs(np.corrcoef(scores.T, truth.T)[:2, 2:]).max(axis=1) > 0.95).all()


def test_transform_reports_absent_features_and_unknown_times():
    model = get_model()
    absent = list(model.labels[0][:20])
    table = pd.concat([COHORT, COHORT[COHORT.day == 7].assign(day=30)]).drop(columns=absent).copy().assign(extra=10**6)
    scores = model.transform(table, **KEYS)
    assert (scores.attrs["absent_features"], scores.attrs["ignored_labels"]) == (absent, {"day": ["30"]})
    assert_allclose(scores, model.transform(COHORT, **KEYS), atol=0.1 * model.sample_scores.std())


def test_transform_names_unusual_sample():
    table, is_unusual = COHORT.copy(), COHORT.subject == "C1S3"
    table.loc[is_unusual, GENES] = table.loc[is_unusual, GENES[::-1]].to_numpy()
    assert get_model().transform(COHORT, **KEYS).attrs["unusual_samples"] == []
    assert get_model().transform(table, **KEYS).attrs["unusual_samples"] == ["C1S3"]


def test_transform_reuses_bins_and_sample_axis():
    keys = {"layout": "samples", "modes": ["gene", "day", "subject"], "ignore": "rin"}
    settings = {"transform": "clr", "center": True}
    model = fit_model(rankpick.load(TRAINING, preprocess=settings, sample_mode="subject", bin={"day": 3}, **keys))
    assert_allclose(model.transform(TRAINING, layout="samples"), model.sample_scores, atol=1e-8)
    assert_allclose(model.transform(TRAINING, sample_mode="subject", **KEYS), model.sample_scores, atol=1e-8)


@pytest.mark.parametrize(
    ("training", "width", "new", "expected"),
    [
        (["30min", "2h", "4h", "8h"], 60, ["2h", "4h", "8h"], ["120–180", "240–300", "480–540"]),
        (["1h", "2h", "4h", "8h"], 1, ["90min", "4h", "8h"], ["1–2", "4–5", "8–9"]),
        (DATES, 7, DATES[1:], ["7–14", "14–21", "21–28"]),
        (DATES, 7, ["2024-01-15", "2024-01-22", "2024-01-29"], ["0–7", "7–14", "14–21"]),
        (DATES, 7, ["2023-05-01", "2023-05-08", "2023-05-22"], ["0–7", "7–14", "21–28"]),
    ],
)
def test_new_samples_use_training_bins(training, width, new, expected):
    table = TRAINING.assign(day=TRAINING.day.map(dict(zip(DAYS, training, strict=True))))
    dataset = rankpick.load(table, bin={"day": width}, preprocess={"transform": "log1p"}, **KEYS)
    table = COHORT.assign(visit=COHORT.day.map(dict(zip(DAYS[1:], new, strict=True)))).drop(columns="day").dropna()
    aligned = align_to_dataset(
        dataset, table, **KEYS | {"modes": ["gene", "subject", "visit"], "bin": {"visit": width}}
    )
    assert list(aligned.drop_empty_slices().labels[2]) == expected


def align_to_dataset(dataset, source, **keys):
    pipeline = Pipeline.from_state(json.loads(json.dumps(dataset.pipeline.to_state())))
    return read_new_samples(source, keys, pipeline, dataset.modes, dataset.labels, dataset.sample_axis).dataset


def test_pipeline_state_has_defaults():
    state = get_model().pipeline.to_state()
    pipeline = Pipeline.from_state({key: state[key] for key in ("settings", "features", "transform", "data_keys")})
    assert_allclose(replace(get_model(), pipeline=pipeline).transform(TRAINING, **KEYS), get_model().sample_scores)


@pytest.mark.parametrize("settings", [("vst", "within_sample", ("plate",)), ("log2cpm", "group", ("rin",), True)])
def test_transform_matches_batches_groups_and_columns_in_any_case(settings):
    model, table = get_model(*settings), TRAINING[TRAINING.subject == "C0S0"]
    table = table.assign(arm=table.arm.str.upper(), plate=table.plate.str.upper())
    scores = model.transform(table.rename(columns={"plate": "Plate", "rin": "RIN"}), **KEYS)
    assert_allclose(scores, model.sample_scores[:1], atol=1e-8)


def test_new_samples_inherit_absent_zero():
    table = TRAINING.melt(MODES[1:], GENES, "gene").query("value > 80")
    dataset = rankpick.load(table, modes=MODES, value="value", absent="zero", preprocess={"transform": "clr"})
    table = table[table.subject == "C0S0"]
    assert table.gene.nunique() < len(dataset.values)
    assert_allclose(align_to_dataset(dataset, table, value="value").values, dataset.values[:, :1])


@pytest.mark.parametrize(
    "keys", [{"modes": ["mouse", "gene", "day"], "feature_mode": "gene"}, {"feature_mode": "time"}]
)
def test_new_samples_inherit_feature_mode_and_require_training_lengths(keys):
    values = np.random.default_rng(0).normal(size=(6, 6, 6))
    dataset = rankpick.load(values, **keys)
    assert_allclose(align_to_dataset(dataset, values[:2]).values, dataset.values[:, :2])
    for subset in (values[:, 1:], values[:, :, 1:]):
        with pytest.raises(InputError, match=r"no labels and length 5.*length 6"):
            align_to_dataset(dataset, subset)


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (COHORT.drop(columns=GENES[:80]), KEYS, "of the model's 100 features"),
        (COHORT.rename(columns=lambda name: name.replace("g", "ENSG")), KEYS, "only 0 of the model's"),
        (COHORT.assign(day=COHORT.day + 100), KEYS, "no day label is in the model"),
        (COHORT.assign(g3=-1), KEYS, "is negative"),
        (COHORT, {"layout": "samples"}, "Give `group`"),
        (COHORT.drop(columns="rin"), KEYS, "removes 'rin'"),
        (COHORT, KEYS | {"preprocess": {}}, "its own preprocessing"),
    ],
)
def test_transform_rejects_incompatible_data(table, keys, message):
    with pytest.raises(InputError, match=message):
        get_model("log2cpm", "group", ("rin",), True).transform(table, **keys)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_load_model_opens_format_version_1(root, release):
    directory = root / "tests" / "fixtures" / f"written_by_{release}" / "reports" / "study"
    model = rankpick.load_model(directory)
    assert_allclose(model.loadings["gene"], pd.read_csv(directory / "model" / "gene_factors.csv", index_col=0))
    assert model.robust.tolist() == pd.read_csv(directory / "model" / "components.csv").robust.tolist()
    assert_allclose(rankpick.compare_models(directory, model).match, 1)
    with pytest.raises(InputError, match=r"lacks the fitted preprocessing.*version 1\. Rerun"):
        model.transform(TRAINING, **KEYS)


def test_annotate_anndata_matches_by_label(tmp_path):
    model, table = get_model(), TRAINING.iloc[::-1].rename(index=str)
    adata = anndata.AnnData(table[GENES[::-1]].astype(float), obs=table[["subject", "day"]])
    model.annotate_anndata(adata)
    adata.write_h5ad(tmp_path / "annotated.h5ad")
    adata = anndata.read_h5ad(tmp_path / "annotated.h5ad")
    expected = pd.DataFrame(model.sample_scores, list(model.labels[1])).loc[table.subject]
    assert_allclose(adata.obsm["X_rankpick"], expected)
    assert_allclose(adata.varm["rankpick_loadings"], model.loadings["gene"].reindex(GENES[::-1]))
    assert adata.varm["rankpick_members"].sum() == model.members.sum()
    with pytest.raises(InputError, match="No subject of the AnnData is in the model"):
        model.annotate_anndata(adata, model.transform(COHORT, **KEYS))


def test_annotate_anndata_matches_replicates():
    numbers = TRAINING.subject.str.removeprefix("C0S").astype(int)
    table = TRAINING.assign(subject="S" + (numbers // 2).astype(str), run=numbers % 2 + 1).rename(index=str)
    adata = anndata.AnnData(table[GENES].astype(float), obs=table[["subject", "day", "run"]])
    model = fit_model(rankpick.load(adata, modes=MODES, replicate="run", preprocess={"transform": "clr"}))
    model.annotate_anndata(adata)
    assert_allclose(adata.obsm["X_rankpick"], model.sample_scores[numbers])


def test_model_repr_is_short():
    assert repr(get_model()).startswith("<RefitResult: 100 gene × 16 subject × 4 day, rank=2")
    assert "<table" in get_model()._repr_html_()


def test_manual_examples_run(root, monkeypatch):
    monkeypatch.chdir(root)
    variables = {}
    for source in re.findall(r"```python\n(.*?)```", (root / "docs" / "new-samples.md").read_text(), re.DOTALL):
        exec(source, variables)
    assert variables["scores"].shape == (12, 3)
    assert variables["validation"].components.members_hold.all()


def split_into_blocks(table):
    """Return the `data` keys of a tensor, a tensor with fewer days and subjects, and a matrix."""
    design, subjects = ["subject", "arm", "day"], table.subject.unique()
    late = table[(table.day > 0) & (table.subject != subjects[2])]
    return {
        "genes": KEYS | {"path": table[[*design, *GENES[:50]]]},
        "late": KEYS | {"path": late[[*design, *GENES[50:90]]]},
        "once": KEYS | {"path": table.loc[table.day == 7, [*design[:2], *GENES[90:]]], "modes": MODES[:2]},
    }


@cache
def get_block_model():
    settings = {"transform": "log2cpm", "center": True}
    blocks = {name: {"data": data, "preprocess": settings} for name, data in split_into_blocks(TRAINING).items()}
    return fit_model(rankpick.load_blocks(blocks))


def test_transform_reproduces_training_scores_of_blocks(tmp_path):
    model = get_block_model()
    write_model(model, tmp_path / "model.nc")
    stored = rankpick.load_model(tmp_path)
    pd.testing.assert_frame_equal(stored.block_variance, model.block_variance)
    assert stored.loadings["day"].index.tolist()[3:5] == [("genes", "7"), ("late", "1")]
    residuals = pd.DataFrame(
        {name: pd.Series(view.sample_residual_rms, list(view.labels[1])) for name, view in model.blocks.items()}
    )
    expected_misfit = (residuals / residuals.median()).max(axis=1)
    for candidate in (model, stored):
        scores = candidate.transform(split_into_blocks(TRAINING))
        assert_allclose(scores.loc[list(model.labels[1])], model.sample_scores, rtol=1e-6, atol=1e-7)
        assert_allclose(pd.Series(scores.attrs["misfit"])[expected_misfit.index], expected_misfit, rtol=0.01)
    assert_allclose(rankpick.compare_models(model, stored).match, 1)
    assert_allclose(rankpick.compare_models(stored.blocks["genes"], model).match, 1)


@pytest.mark.parametrize(("axes", "is_inverted"), [([0], True), ([0, 2], False)])
def test_compare_models_detects_inverted_block(axes, is_inverted):
    model = get_block_model()
    block = model.blocks["late"]
    block = replace(block, factors=[-factor if axis in axes else factor for axis, factor in enumerate(block.factors)])
    table = rankpick.compare_models(model, replace(model, block_models=model.blocks | {"late": block}))
    share = (model.loadings["gene"].loc["late"] ** 2).sum()
    assert_allclose(table.match, abs(1 - 2 * share * is_inverted))


def test_transform_scores_new_samples_from_one_block():
    table, truth = make_cohort(2)
    scores = get_block_model().transform({"genes": split_into_blocks(table)["genes"]})
    assert (abs(np.corrcoef(scores.T, truth.T)[:2, 2:]).max(axis=1) > 0.95).all()
    with pytest.raises(InputError, match="The model has blocks"):
        get_block_model().transform(table, **KEYS)


def test_validate_model_tests_each_block():
    model = get_block_model()
    context = rankpick.load_context(model.dataset)
    validation = rankpick.interpretation.validate_model(model, context, split_into_blocks(COHORT))
    assert set(validation.table.block) == {"genes", "late", "once"}
    assert validation.components.members_hold.all()
