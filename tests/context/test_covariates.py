"""Reading covariates and metadata, and the findings about the study design."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from context_helpers import ARM, add_covariates, make_dataset, set_preprocess

from rankpick import InputError, load, load_context
from rankpick.context.covariates import _compute_r2, encode_covariate


def write_file(tmp_path, text, name="more.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def test_covariates_detect_kinds_and_skip_unusable_columns():
    context = load_context(
        add_covariates(
            make_dataset(),
            drug=["None", "Aspirin", "aspirin", "Aspirin"] * 3,
            weight=["1,5", "2,25", "NA", "10,5", "<1", "3"] * 2,
            batch=[1, 2, 3] * 4,
            rin=np.random.default_rng(0).random(36),
            tube=[f"T{n}" for n in range(36)],
            patient_id=range(100, 112),
            species=["human"] * 12,
            phase=["before", "during", "after"] * 12,
        )
    )
    by_sample = context.covariates.by_sample
    assert context.covariates.tested == ["drug", "weight", "batch", "rin"]
    assert list(context.covariates.by_library) == ["rin"]
    assert by_sample.drug.value_counts().to_dict() == {"Aspirin": 9, "None": 3}
    assert by_sample.weight.tolist()[:6] == pytest.approx([1.5, 2.25, np.nan, 10.5, np.nan, 3], nan_ok=True)
    assert by_sample.batch.dtype == "category"
    notes = " ".join(context.notes)
    for phrase in (
        "'<1'",
        "tube (an identifier)",
        "patient_id (an identifier)",
        "species (constant)",
        "phase (the same for all",
    ):
        assert phrase in notes


def test_covariates_key_selects_columns():
    dataset = add_covariates(replace(make_dataset(groups=ARM), group_name="arm"), sex=list("FFMM") * 3, age=range(12))
    assert load_context(dataset).covariates.tested == ["arm", "sex", "age"]
    assert load_context(dataset, covariates="group").covariates.tested == ["arm"]
    assert load_context(dataset, covariates="SEX").covariates.tested == ["sex"]
    assert load_context(dataset, covariates=[]).covariates.tested == []
    with pytest.raises(InputError, match=r"no column 'agee'. Did you mean 'age'"):
        load_context(dataset, covariates=["agee"])


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table.to_csv(index=False),
        lambda table: table.to_csv(),
        lambda table: "Clinic visits\n\n" + table.to_csv(index=False, sep=";", decimal=","),
        lambda table: table[::-1].rename(columns=str.upper).rename(columns={"CRP": "crp"}).to_csv(index=False),
        lambda table: table.assign(day=table.day * 1.0, subject=table.subject.str.lower()).to_csv(index=False),
        lambda table: table.rename(columns={"subject": "who"})[["crp", "day", "who"]].to_csv(index=False),
        lambda table: table.assign(subject=table.subject + " / " + table.day.astype(str)).to_csv(index=False),
    ],
)
def test_metadata_joins_by_sample_and_time(tmp_path, form):
    dataset, crp = make_dataset(), np.arange(36) % 7 + 0.25
    table = dataset.libraries.index.to_frame(index=False).astype({"day": int}).assign(crp=crp)
    path = write_file(tmp_path, form(table))
    context = load_context(dataset, metadata=path, covariates="crp")
    assert context.covariates.by_library.crp.tolist() == crp.tolist()
    assert not context.findings
    assert len(context.sources[str(path)]) == 64


def test_covariates_parse_dates_units_and_genotypes():
    columns = {"born": [f"{day}.01.2020" for day in range(14, 26)], "mass": [f"{70 + n} kg" for n in range(12)]}
    columns |= {"extracted": ["31.01.2024", "01.02.2024", "02.02.2024"] * 4, "locus": ["AA", "Aa", "aa"] * 4}
    parsed = load_context(add_covariates(make_dataset(), **columns)).covariates.by_sample
    assert parsed.born.tolist() == (parsed.mass - 70).tolist() == list(range(12))
    assert len(parsed.extracted.cat.categories) == len(parsed.locus.cat.categories) == 3


def test_metadata_durations_are_binned_in_the_unit_of_the_data():
    labels = [["a", "b"], [f"S{n}" for n in range(4)], ["30min", "2h", "4h"]]
    values = np.random.default_rng(0).random((2, 4, 3))
    dataset = load(values, modes=["gene", "subject", "time"], labels=labels, bin={"time": 100})
    metadata = pd.DataFrame({"subject": np.repeat(labels[1], 2), "time": ["2h", "4h"] * 4, "crp": range(8)})
    crp = load_context(dataset, metadata=metadata).covariates.by_library.crp
    assert crp.iloc[:3].tolist() == pytest.approx([np.nan, 0, 1], nan_ok=True)


def test_metadata_pools_exact_times_into_bins(tmp_path):
    rows = [f"S{n:02},{day},{n + day}" for n in range(12) for day in (2, 4, 40, 99)]
    path = write_file(tmp_path, "\n".join(["subject,day,weight", *rows]))
    context = load_context(make_dataset(times=["0–30", "30–60"]), metadata=path)
    assert context.covariates.by_library.weight.tolist()[:4] == [3, 40, 4, 41]


def test_metadata_shows_unmatched_labels_from_both_sides(tmp_path):
    with pytest.raises(InputError, match=r"The data have 'S00', 'S01'.*'subject' has 'P0', 'P1'"):
        load_context(make_dataset(), metadata=write_file(tmp_path, "subject,age\nP0,3\nP1,4\n"))
    with pytest.raises(InputError, match=r"column 'day'.*The data have '0', '3', '7'; the file has 'late'"):
        load_context(make_dataset(), metadata=write_file(tmp_path, "subject,day,age\nS00,late,3\n"))
    rows = "".join(f"S{n:02},{n}\n" for n in range(11))
    context = load_context(make_dataset(), metadata=write_file(tmp_path, f"subject,age\n{rows}S-11,5\n"))
    (finding,) = context.findings
    assert "3 of 36 libraries" in finding.message
    assert "The data have 'S11'; the file has 'S-11'." in finding.advice


@pytest.mark.filterwarnings("error::pandas.errors.PerformanceWarning")
def test_metadata_joins_many_columns_without_warning():
    subjects = {"subject": [f"S{number:02}" for number in range(12)]}
    table = pd.DataFrame(subjects | {f"x{index}": np.roll(ARM, index) for index in range(110)})
    covariates = load_context(make_dataset(), metadata=table).covariates.by_sample
    assert covariates.x109.tolist() == table.x109.tolist()


def test_metadata_rejects_conflicting_rows(tmp_path):
    with pytest.raises(InputError, match=r"rows for 'S01' differ in 'age'"):
        load_context(make_dataset(), metadata=write_file(tmp_path, "subject,age\nS00,1\nS00,1\nS01,3\nS01,4\n"))


def test_confounding_reports_share_removed_with_small_batches():
    dataset = add_covariates(make_dataset(), family=list("aabbcdefghij"), arm=ARM)
    dataset = replace(dataset, preprocess=dataset.preprocess.model_copy(update={"remove": ["family"]}))
    assert "family accounts for 67% of the variation in arm" in load_context(dataset).findings[0].message


def test_covariates_skip_centered_group():
    context = load_context(replace(make_dataset(groups=ARM, preprocess={"center": "group"}), group_name="arm"))
    assert context.covariates.tested == []
    assert context.notes == ["Removed before the fit, so no main effect is tested: arm."]


def test_metadata_accepts_a_data_frame_in_any_row_order():
    table = pd.DataFrame({"age": np.arange(12.0)}, pd.Index([f"S{n:02}" for n in range(12)], name="subject"))
    context = load_context(make_dataset(), metadata=table[::-1])
    assert context.covariates.by_sample.age.tolist() == list(range(12))


def test_metadata_reads_a_header_with_spaces(tmp_path):
    rows = "".join(f"{30 + n},S{n:02}\n" for n in range(12))
    context = load_context(make_dataset(), metadata=write_file(tmp_path, f"Age at entry,Subject ID\n{rows}"))
    assert context.covariates.by_sample["Age at entry"].tolist() == list(range(30, 42))


@pytest.mark.parametrize("name", ["MRN", "zip_code", "DateOfBirth", "birth date", "Last Name", "phone", "NHS number"])
def test_covariates_omit_personal_columns_unless_listed(name):
    dataset = add_covariates(make_dataset(), arm=ARM, birth_weight=range(12), **{name: range(1000, 1012)})
    context = load_context(dataset)
    assert list(context.covariates.by_sample) == ["arm", "birth_weight"]
    assert context.notes[1].endswith(f"may identify people, unless `covariates` lists them: {name}.")
    assert load_context(dataset, covariates=[name]).covariates.tested == [name]


def test_covariates_omit_email_addresses():
    dataset = add_covariates(make_dataset(), contact=["a@example.org", "b@example.org"] * 6)
    assert load_context(dataset).covariates.by_sample.columns.empty


def test_adjust_rejects_unknown_and_unusable_columns():
    dataset = add_covariates(make_dataset(), age=range(12), species=["human"] * 12)
    with pytest.raises(InputError, match=r"adjust: there is no column 'agee'. Did you mean 'age'"):
        load_context(dataset, adjust="agee")
    with pytest.raises(InputError, match=r"adjust: .*'species' \(constant\)"):
        load_context(dataset, adjust="species")


def test_confounding_names_both_covariates():
    context = load_context(add_covariates(make_dataset(), arm=ARM, tank=list("ab") * 6, age=range(12)))
    assert [finding.code for finding in context.findings] == ["confounded"]
    assert "confounded: arm with tank." in context.findings[0].message
    assert context.confounded == {"arm": ["tank"], "tank": ["arm"], "age": []}


@pytest.mark.parametrize(("name", "values"), [("donor", list("abcd") * 3), ("donor_id", [11, 12, 13, 14] * 3)])
def test_nested_column_suggests_independent_unit(name, values):
    dataset = add_covariates(make_dataset(), arm=ARM, **{name: values})
    context = load_context(dataset)
    (finding,) = context.findings
    assert (finding.code, context.confounded["arm"]) == ("nested", [])
    assert f"`independent_unit: {name}`" in finding.advice
    declared = load_context(replace(dataset, independent_unit=name))
    assert (declared.findings, declared.covariates.tested) == ([], ["arm"])
    assert declared.covariates.units.tolist() == [0, 1, 2, 3] * 3


def test_confounding_reports_covariate_removed_with_batch():
    dataset = set_preprocess(add_covariates(make_dataset(), batch=[1, 2] * 6, arm=ARM), remove=["batch"])
    (finding,) = load_context(dataset).findings
    assert finding.code == "removed_with_batch"
    assert "neither show nor rule out an effect of arm" in finding.message


def test_confounding_r2_equals_least_squares_on_the_rows_that_both_have():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.random(30), "site": rng.choice(list("xyz"), 30), "dose": rng.random(30)})
    table = table.astype({"site": "category"}).mask(rng.random((30, 3)) < 0.2)
    r2, adjusted_r2 = _compute_r2(table)
    for response, predictor in permutations(table, 2):
        known = table[[response, predictor]].notna().all(axis=1)
        y, x = (encode_covariate(table[name])[known] for name in (response, predictor))
        x, y = x - x.mean(axis=0), y - y.mean(axis=0)
        coefficients, _, rank, _ = np.linalg.lstsq(x, y, rcond=1e-10)
        expected = ((x @ coefficients) ** 2).sum() / (y**2).sum()
        assert r2.at[response, predictor] == pytest.approx(expected)
        unexplained = (1 - expected) * (len(y) - 1) / (len(y) - 1 - rank)
        assert adjusted_r2.at[response, predictor] == pytest.approx(1 - unexplained)
