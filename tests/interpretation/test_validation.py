"""Validation of results in a second cohort, against cohorts whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import yaml

import rankpick
from rankpick.cli.main import main
from rankpick.config.params import CPParams
from rankpick.interpretation import get_validation_keys, validate_model
from rankpick.report import describe_cp_run

KEYS = {"layout": "samples", "modes": ["gene", "subject", "day"]}
GENES, COURSE = [f"g{number}" for number in range(80)], np.array([0, 1, 2, 0.5])


def make_cohort(seed, members=slice(0, 15), course=COURSE, arm_effect=1.0, offset_sd=0.0):
    """Return a table in which `members` follow `course`, more strongly in the drug arm."""
    rng, is_drug = np.random.default_rng(seed), np.arange(30) % 2
    table = pd.DataFrame(
        {"subject": [f"C{seed}S{number}" for number in range(30)], "arm": np.where(is_drug, "drug", "placebo")}
    )
    table = table.merge(pd.Series([0, 1, 3, 7], name="day"), "cross")
    values = rng.normal(0, 0.5, (len(table), len(GENES))) + rng.normal(0, offset_sd, len(GENES))
    values[:, members] += np.outer(1.5 + arm_effect * is_drug + rng.normal(0, 0.3, 30), course).reshape(-1, 1)
    return table.join(pd.DataFrame(values, columns=GENES))


@pytest.fixture(scope="module")
def validate():
    dataset = rankpick.load(make_cohort(0), preprocess={"center": True}, **KEYS)
    model = rankpick.refit(rankpick.search(dataset, ranks=[1], bootstraps=3, jobs=1, progress=False))
    return lambda table: validate_model(model, rankpick.load_context(dataset), table, **KEYS)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"members_hold": True, "course_holds": True, "effect_holds": True}),
        ({"offset_sd": 2.0}, {"members_hold": True, "course_holds": True, "effect_holds": True}),
        ({"arm_effect": 0.0}, {"members_hold": True, "course_holds": True, "effect_holds": False}),
        ({"arm_effect": -1.0}, {"members_hold": True, "course_holds": True, "effect_holds": False}),
        ({"course": np.array([2, 0, 0, 2])}, {"members_hold": True, "course_holds": False}),
        ({"course": -COURSE}, {"members_hold": True, "course_holds": False, "effect_holds": False}),
        ({"members": slice(40, 55)}, {"members_hold": False, "course_holds": False}),
        ({"members": slice(0, 80)}, {"members_hold": False, "course_holds": False}),
        ({"course": 0 * COURSE}, {"members_hold": False, "course_holds": False, "effect_holds": False}),
    ],
)
def test_validate_model_detects_what_differs(validate, changes, expected):
    row = validate(make_cohort(1, **changes)).table.set_index("covariate").loc["arm"]
    assert row[list(expected)].to_dict() == expected


def test_validate_model_tolerates_absent_features_times_and_covariates(validate):
    table = make_cohort(2).drop(columns=[*GENES[::5], "arm"]).query("day != 1").sample(frac=0.8, random_state=0)
    validation = validate(table)
    assert validation.components[["members_hold", "course_holds"]].all(axis=None)
    assert validation.tests.effect_holds.isna().all()
    assert (validation.scores.attrs["absent_feature_count"], validation.shared_samples) == (16, [])


def test_validate_model_lists_training_samples(validate):
    assert len(validate(make_cohort(0)).shared_samples) == 30


@pytest.mark.parametrize(
    ("column", "labels", "expected"),
    [("Arm", ["DRUG", "Placebo"], True), ("arm", ["Placebo", "DRUG"], False), ("arm", ["drug", "control"], pd.NA)],
)
def test_validate_model_matches_covariates_and_categories_in_any_case(validate, column, labels, expected):
    table = make_cohort(1).replace({"arm": dict(zip(["drug", "placebo"], labels, strict=True))})
    row = validate(table.rename(columns={"arm": column})).tests.set_index("covariate").loc["arm"]
    assert row.p < 0.05
    assert str(row.effect_holds) == str(expected)


def test_validation_tolerates_keys_that_describe_only_training_data():
    training, cohort = make_cohort(0).assign(length=1.0), make_cohort(1)
    cohort = cohort.replace({"day": {7: 14}, "subject": {"C1S0": "C0S0"}})
    data = KEYS | {"path": training, "exclude": ["C0S0"], "order": {"day": [0, 1, 3, 7]}, "ignore": ["length", "g79"]}
    metadata = [pd.DataFrame({"subject": [f"C{seed}S1", "C0S2"], "age": [20, 30]}) for seed in (0, 1)]
    params = CPParams.parse({"data": data, "metadata": metadata, "validation": {"path": cohort}})
    dataset = rankpick.load(data)
    model = rankpick.refit(rankpick.search(dataset, ranks=[1], lambdas=[0], bootstraps=2, jobs=1, progress=False))
    keys = get_validation_keys(params, dataset)
    assert [table.subject[0] for table in keys["metadata"]] == ["C1S1"]
    alignment = model.align_samples(keys["source"])[""]
    assert "C0S0" in alignment.dataset.samples
    assert (alignment.ignored_labels, list(alignment.dataset.libraries)) == ({"day": ["14"]}, ["arm", "g79"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "absent.csv"}, "absent.csv"),
        ({"pth": "cohort.csv"}, "unknown key 'pth'"),
        ({"layout": "wide"}, "layout: should be"),
        ({"path": make_cohort(1), "metadata": pd.DataFrame({"subject": ["C0S1"], "age": [20]})}, "metadata"),
    ],
)
def test_check_rejects_invalid_validation(keys, message):
    params = CPParams.parse({"data": KEYS | {"path": make_cohort(0)}, "validation": keys})
    with pytest.raises(rankpick.InputError, match=f"^validation: {message}"):
        describe_cp_run(params)


def test_run_validates_birth_mode_in_other_half_of_infants(shared_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, rng = pd.read_csv(shared_data / "microbiome" / "shao2019_counts.csv.gz"), np.random.default_rng(0)
    deliveries = table.groupby("infant").delivery.first()
    is_training = table.infant.isin(rng.permutation(deliveries.index)[: len(deliveries) // 2])
    table[is_training].to_csv("training.csv", index=False)
    cohort = table[~is_training]
    cohort.to_csv("true.csv", index=False)
    permuted = pd.Series(rng.permutation(deliveries), deliveries.index)
    cohort.assign(delivery=cohort.infant.map(permuted)).to_csv("permuted.csv", index=False)
    params = {
        "data": {"path": "training.csv", "layout": "samples", "modes": ["taxon", "infant", "day"], "group": "delivery"},
        "preprocess": {"transform": "clr", "min_prevalence": 0.1},
        **{"ranks": [1, 2, 3], "bootstraps": 3, "jobs": 1},
    }
    tests = {}
    for name in ("true", "permuted"):
        (tmp_path / f"{name}.yml").write_text(yaml.safe_dump(params | {"validation": {"path": f"{name}.csv"}}))
        assert main(["run", f"{name}.yml", "--no-render"]) == 0
        tests[name] = pd.read_csv(f"reports/{name}/model/validation.csv").query("covariate == 'delivery'")
    assert tests["true"].p.min() < 1e-3 and tests["true"].effect_holds.any()
    assert tests["permuted"].q.min() > 0.05 and not tests["permuted"].effect_holds.any()
    assert tests["true"].training_q.tolist() == tests["permuted"].training_q.tolist()
