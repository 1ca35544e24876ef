"""Transforms and filters against their formulas."""

import json
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from scipy.special import gammaln

from rankpick import InputError, load
from rankpick.config.data import Preprocess
from rankpick.preprocessing import transforms
from rankpick.preprocessing.pipeline import describe_preprocessing, describe_preprocessing_methods, resolve_center
from rankpick.preprocessing.transforms import TRANSFORMS

SAMPLES = {"modes": ["gene", "colony", "time"], "layout": "samples"}
COUNTS = np.random.default_rng(0).lognormal(2, 2, (40, 5, 3)).round()
COUNTS[:, 1, 2] = COUNTS[3, 0, 0] = np.nan


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(text):
    Path("data.csv").write_text(text)
    return "data.csv"


def get_error_message(source, reader=load, **keys):
    with pytest.raises(InputError) as error:
        reader(source, **keys)
    return str(error.value)


def estimate_size_factors(reads):
    return transforms.compute_size_factors(reads, transforms.fit_size_reference(reads)[0])


def apply_per_library(formula):
    expected = np.full(COUNTS.shape, np.nan)
    for sample, time in np.ndindex(COUNTS.shape[1:]):
        if (observed := ~np.isnan(COUNTS[:, sample, time])).any():
            expected[observed, sample, time] = formula(COUNTS[observed, sample, time])
    return expected


FORMULAS = {
    "none": lambda x: x,
    "log1p": lambda x: np.log(x + 1),
    "log2cpm": lambda x: np.log2(x / x.sum() * 1e6 + 1),
    "clr": lambda x: np.log(x + 0.5) - np.log(x + 0.5).mean(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", FORMULAS)
def test_transform_matches_formula(transform):
    values = load(COUNTS, preprocess={"transform": transform}).values
    np.testing.assert_allclose(values, apply_per_library(FORMULAS[transform]), atol=1e-12)


def test_clr_omits_pseudocount_without_zeros():
    values = load(COUNTS + 1, preprocess={"transform": "clr"}).values
    np.testing.assert_allclose(values, apply_per_library(lambda x: np.log(x + 1) - np.log(x + 1).mean()), atol=1e-12)


def test_filters_use_raw_totals_then_transformed_variance():
    settings = Preprocess(transform="log2cpm", min_count=400, top_features=5, center=True, scale=True)
    dataset, full = load(COUNTS, preprocess=settings), apply_per_library(FORMULAS["log2cpm"])
    abundant = [row for row in range(40) if np.nansum(COUNTS[row]) >= 400]
    kept = sorted(sorted(abundant, key=lambda row: -np.nanvar(full[row], ddof=1))[:5])
    assert dataset.labels[0] == tuple(f"feature{row + 1}" for row in kept)
    np.testing.assert_allclose(dataset.values, full[kept])
    assert dataset.preprocess == settings
    assert f"{40 - len(abundant)} of 40 features" in dataset.notes[0]
    assert f"5 most variable of {len(abundant)}" in dataset.notes[1]


def test_load_requires_transform_for_counts():
    assert "set `transform`" in get_error_message(COUNTS)
    assert "set `transform`" in get_error_message(COUNTS, preprocess={"center": True})
    assert "set `transform`" in get_error_message(np.tile(np.where(COUNTS > 7, COUNTS + 0.33, COUNTS), 9))
    for harmless in (COUNTS + 0.5, COUNTS - 1, np.random.default_rng(1).integers(1, 8, (9, 9, 9))):
        np.testing.assert_array_equal(load(harmless).values, harmless)


@pytest.mark.parametrize("transform", FORMULAS)
def test_load_handles_all_zero_library(transform):
    counts = COUNTS.copy()
    counts[:, 3, 1] = 0
    if transform in ("log2cpm", "clr"):
        assert "zero for sample / time 'sample4 / time2'" in get_error_message(
            counts, preprocess={"transform": transform}
        )
    else:
        dataset = load(counts, preprocess={"transform": transform})
        assert not dataset.values[:, 3, 1].any()
        assert "'sample4 / time2'" in dataset.notes[0]


def test_log2cpm_keeps_all_zero_feature():
    counts = COUNTS.copy()
    counts[6] *= 0
    dataset = load(counts, preprocess={"transform": "log2cpm"})
    assert np.nanmax(abs(dataset.values[6])) == 0
    assert dataset.notes == ("Zero in every sample: feature 'feature7'.",)


@pytest.mark.parametrize(
    ("fill", "cell", "settings", "message"),
    [
        (1, -1, {"transform": "log1p"}, "feature 'feature2', sample 'sample1', time 'time2': -1 is negative"),
        (1, np.inf, {}, "time 'time2': inf is not finite"),
        (0, 0, {}, "every value is zero"),
        (np.nan, np.nan, {}, "every value is missing"),
        (1, 0.5, {"min_count": 5}, "leaves no features. The highest total is 4"),
        (1, 0.5, {"center": "group"}, "`center: group` needs groups"),
    ],
)
def test_load_rejects_invalid_values(fill, cell, settings, message):
    values = np.full((2, 2, 2), fill, dtype=float)
    values[1, 0, 1] = cell
    assert message in get_error_message(values, preprocess=settings)


DESEQ2 = json.loads(Path(__file__).with_name("deseq2_reference.json").read_text())
READS = np.loadtxt(Path(__file__).with_name("deseq2_counts.txt.gz"))


def load_with_vst(reads):
    return load(reads.reshape(len(reads), -1, 2), preprocess={"transform": "vst"})


def test_size_factors_match_deseq2():
    np.testing.assert_allclose(estimate_size_factors(READS), DESEQ2["size_factors"], rtol=1e-9)
    sparse = READS.copy()
    sparse[np.arange(1400), np.arange(1400) % 8] = 0
    np.testing.assert_allclose(estimate_size_factors(sparse), DESEQ2["sparse_size_factors"], rtol=1e-9)
    assert "over positive counts" in load_with_vst(sparse).transform_details


def test_dispersions_match_deseq2_or_have_higher_likelihood():
    reads = READS[READS.any(axis=1)][:200]
    factors = estimate_size_factors(reads)
    means = (reads / factors).mean(axis=1)
    ours, theirs = transforms.estimate_dispersions(reads, factors), np.array(DESEQ2["dispersions"])

    def compute_adjusted_likelihood(dispersions):
        mu, size = np.maximum(np.outer(means, factors), 0.5), 1 / dispersions[:, None]
        terms = gammaln(reads + size) - gammaln(size) - reads * np.log(mu + size) - size * np.log1p(mu / size)
        return terms.sum(axis=1) - np.log((1 / (1 / mu + 1 / size)).sum(axis=1)) / 2

    assert np.isclose(ours, theirs, rtol=0.05).mean() > 0.9
    assert (compute_adjusted_likelihood(ours) > compute_adjusted_likelihood(theirs) - 1e-5).all()
    np.testing.assert_allclose(transforms.fit_dispersion_trend(means, theirs), DESEQ2["trend"], rtol=1e-6)


# DESeq2 stops short of the maximum for a few features, which moves the trend more where there are few in all.
@pytest.mark.parametrize(("features", "tolerance"), [(1400, 0.02), (200, 0.11)])
def test_vst_matches_deseq2(features, tolerance):
    values = load_with_vst(READS[:features]).values
    np.testing.assert_allclose(values[:12].ravel(), DESEQ2[f"vst_{features}"], atol=tolerance)


@pytest.mark.filterwarnings("error")
def test_vst_ignores_missing_cells():
    complete = load_with_vst(READS[:200]).values.reshape(200, -1)
    gaps = np.insert(READS[:200], [1, 4], np.nan, axis=1)
    np.testing.assert_allclose(np.delete(load_with_vst(gaps).values.reshape(200, -1), [1, 5], axis=1), complete)
    gaps[5, 0] = gaps[7] = np.nan
    np.testing.assert_array_equal(
        np.isnan(load_with_vst(gaps).values.reshape(199, -1)), np.isnan(np.delete(gaps, 7, 0))
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_vst_is_monotonic(seed):
    rng = np.random.default_rng(seed)
    means = rng.lognormal(seed % 4, 1, (rng.choice([3, 40, 300]), 1))
    reads = rng.poisson(means * rng.gamma(1 + 99 * (seed % 3), 1 / (1 + 99 * (seed % 3)), (len(means), 6)))
    reads[0] += 1
    values = load_with_vst(reads).values.reshape(len(reads), -1)
    assert np.isfinite(values).all()
    np.testing.assert_array_equal(values.argsort(0, kind="stable"), reads.argsort(0, kind="stable"))


def test_vst_rejects_proportions():
    assert "these are proportions" in get_error_message(READS / READS.sum(axis=0), reader=load_with_vst)


@pytest.mark.parametrize(
    ("transform", "formula"),
    [
        ("log1p", lambda x: np.log(x + 3)),
        ("log2cpm", lambda x: np.log2(x / x.sum() * 1e6 + 3)),
        ("clr", lambda x: np.log(x + 3) - np.log(x + 3).mean()),
    ],
)
def test_transform_uses_pseudocount(transform, formula):
    dataset = load(COUNTS, preprocess={"transform": transform, "pseudocount": 3})
    np.testing.assert_allclose(dataset.values, apply_per_library(formula), atol=1e-12)
    assert "3" in describe_preprocessing(dataset)
    assert "`pseudocount` applies to" in get_error_message(COUNTS, preprocess={"transform": "vst", "pseudocount": 3})


def test_prevalence_uses_measured_libraries_of_best_group():
    values = np.zeros((3, 4, 2))
    values[0], values[1, :2, 0], values[2, [0, 2], 0], values[:, 1, 1] = 1, 1, 1, np.nan
    assert len(load(values, preprocess={"min_prevalence": 2 / 7}).values) == 3
    assert load(values, preprocess={"min_prevalence": 0.3}).labels[0] == ("feature1",)
    grouped = load(values, groups=list("aabb"), preprocess={"min_prevalence": 0.6})
    assert grouped.labels[0] == ("feature1", "feature2")
    assert "prevalence below 0.6: 1 of 3" in grouped.notes[0]


def test_clr_reproduces_published_preprocessing(shared_data):
    settings = {"transform": "clr", "pseudocount": 1, "min_prevalence": 0.1}
    raw = shared_data / "microbiome/shao2019_counts.csv.gz"
    ours = load(raw, layout="samples", modes=["taxon", "infant", "day"], group="delivery", preprocess=settings)
    theirs = load(shared_data / "ranks/shao2019.csv.gz", layout="samples", modes=["taxon", "subject", "day"])
    assert ours.labels == theirs.labels
    centred = ours.values - np.nanmean(ours.values, axis=1, keepdims=True)
    scaled = centred / np.nanstd(centred, axis=(1, 2), ddof=1, keepdims=True)
    np.testing.assert_allclose(scaled, theirs.values, atol=1e-5)


def test_depth_is_raw_total_before_filters():
    expected = np.nansum(COUNTS, axis=0)
    expected[1, 2] = np.nan
    for transform in ("none", "log2cpm"):
        dataset = load(COUNTS, preprocess={"transform": transform, "top_features": 3})
        np.testing.assert_array_equal(dataset.depth, expected)
    assert load(COUNTS - 1).depth is None


BATCHES = "colony,time,arm,Plate,lab,gap,id,g1\n" + "".join(
    f"{colony},{time},{colony < 'C'},{time},x,{'' if colony == 'B' else colony},{colony}{time},{time}.5\n"
    for colony in "ABCD"
    for time in (1, 2)
)


def test_remove_resolves_column_names():
    dataset = load(write_table(BATCHES), group="arm", preprocess={"remove": ["plate", "arm"], "scale": True}, **SAMPLES)
    assert (dataset.preprocess.remove, dataset.labels[0]) == (["Plate", "group"], ("g1",))
    assert describe_preprocessing_methods(dataset) == [
        "Values were adjusted per gene for Plate and arm and scaled to unit SD per gene.",
        "The adjustments and SDs were learned within each training set.",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("labs", "Did you mean 'lab'?"),
        ("lab", "the same for every library"),
        ("gap", "needs a gap for 'B / 1', 'B / 2'"),
        ("id", "8 values for 8 libraries"),
        ("time", "'time' is a mode"),
        ("group", "have no column 'group'"),
    ],
)
def test_remove_rejects_invalid_covariates(name, message):
    assert message in get_error_message(write_table(BATCHES), preprocess={"remove": name}, **SAMPLES)


@pytest.mark.parametrize("variant", ["X", "x."])
def test_remove_rejects_spelling_variants(variant):
    write_table(BATCHES.replace(",x,", f",{variant},", 1))
    assert f"The lab values '{variant}', 'x' look alike" in load("data.csv", **SAMPLES).notes[-1]
    assert "look like one batch" in get_error_message("data.csv", preprocess={"remove": "lab"}, **SAMPLES)


def test_center_rejects_degenerate_designs():
    values = np.random.default_rng(0).normal(size=(3, 4, 1))
    assert "each sample was measured once" in get_error_message(values, preprocess={"center": "within_sample"})
    assert "no two samples" in get_error_message(values.swapaxes(1, 2), preprocess={"center": "across_samples"})


def test_methods_text_follows_step_order():
    labels = [[f"g{n}" for n in range(40)], list("ABCDE"), [0, 3, 9]]
    settings = {"transform": "clr", "min_prevalence": 0.25, "center": "across_samples"}
    dataset = load(
        COUNTS, modes=["otu", "child", "day"], labels=labels, exclude="E", bin={"day": 7}, preprocess=settings
    )
    assert describe_preprocessing_methods(dataset) == [
        "Excluded before any other step: 'E' (3 libraries).",
        "The day values were put in bins of width 7.",
        "Visits of one child that shared a bin were averaged after the transform: 12 visits gave 8 averages.",
        "Values were transformed to centred log-ratios with a pseudocount of 0.5, filtered to the features present "
        "in at least 25% of the libraries and centred per otu across samples at each day.",
        "The means were learned within each training set.",
    ]


@pytest.mark.parametrize("total", [1, 100, 1e6])
def test_load_requires_transform_for_relative_abundances(total):
    abundances = (total * READS / READS.sum(axis=0)).reshape(len(READS), -1, 2)
    assert "look like relative abundances" in get_error_message(abundances)
    np.testing.assert_array_equal(load(abundances, preprocess={"transform": "none"}).values, abundances)


def test_load_requires_transform_for_filtered_relative_abundances():
    abundances = (READS / READS.sum(axis=0) * np.linspace(0.9, 0.99, READS.shape[1])).reshape(len(READS), -1, 2)
    assert "look like relative abundances" in get_error_message(abundances)


@pytest.mark.parametrize(
    ("keys", "nonneg_modes", "expected"),
    [
        ({"transform": "vst"}, [], True),
        ({"transform": "log1p"}, [], True),
        ({"transform": "vst"}, ["time"], False),
        ({"transform": "vst", "center": False}, [], False),
        ({"transform": "clr", "center": "group"}, ["time"], "group"),
        ({"transform": "none"}, [], False),
        ({}, [], False),
    ],
)
def test_resolve_center_defaults_to_intercept_for_count_transforms(keys, nonneg_modes, expected):
    assert resolve_center(Preprocess.parse(keys), nonneg_modes).center == expected


@pytest.mark.parametrize("transform", ["log2cpm", "clr", "vst"])
def test_transform_corrects_for_absent_features(transform):
    dataset = load(READS.reshape(len(READS), -1, 2), preprocess={"transform": transform})
    indices = np.argsort(READS.sum(axis=1))[: len(READS) * 3 // 4]  # without the most abundant quarter
    subset = READS[indices]
    dataset.pipeline.transform.transform(subset, indices)
    assert abs((subset - dataset.values.reshape(READS.shape)[indices]).mean()) < 0.03


def test_transforms_match_settings_names():
    annotation = get_args(get_args(Preprocess.model_fields["transform"].annotation)[0])[0]
    assert set(get_args(annotation)) == set(TRANSFORMS)
