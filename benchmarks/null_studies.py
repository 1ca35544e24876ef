"""False positive rates: small simulated studies in which the tested effect does not exist."""

import numpy as np
import pandas as pd
from common import fit_model

import rankpick

_FEATURE_COUNT, _SUBJECT_COUNT, _TIME_COUNT = 60, 20, 4
_IS_TREATED = np.arange(_SUBJECT_COUNT) >= _SUBJECT_COUNT // 2
_ARM = np.where(_IS_TREATED, "treated", "control")[:, None]


def draw_modules(rng, count):
    """Return features × `count` loadings, with a quarter of the features in each module."""
    shape = _FEATURE_COUNT, count
    is_member = rng.permuted(np.indices(shape)[0] < _FEATURE_COUNT // 4, axis=0)
    return is_member * rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)


def draw_background(rng, time_count=_TIME_COUNT):
    """Return feature baselines plus white noise of SD 0.5."""
    return rng.normal(8, 1, (_FEATURE_COUNT, 1, 1)) + rng.normal(0, 0.5, (_FEATURE_COUNT, _SUBJECT_COUNT, time_count))


def draw_shared_response(rng):
    """Return a study in which one module rises with time, by an amount whose distribution is the same in both arms."""
    response = np.einsum("i,j,k->ijk", draw_modules(rng, 1)[:, 0], rng.normal(1, 0.3, _SUBJECT_COUNT), [0, 0.5, 1, 2])
    return draw_background(rng) + response + rng.normal(0, 0.3, (_FEATURE_COUNT, _SUBJECT_COUNT, 1))


def draw_covariates(rng):
    """Return three independent covariates of the subjects."""
    return {
        "arm": rng.permutation(_ARM),
        "site": rng.permutation(np.resize(list("xyz"), _SUBJECT_COUNT))[:, None],
        "age": rng.integers(20, 70, (_SUBJECT_COUNT, 1)),
    }


def load_study(values, covariates, **preprocess):
    """Load `values` with a sample sheet. Each covariate broadcasts to subjects × times."""
    subjects, days = np.indices(values.shape[1:])
    columns = {"subject": np.char.add("S", subjects.astype(str)), "day": days, **covariates}
    sheet = pd.DataFrame({name: np.broadcast_to(column, days.shape).ravel() for name, column in columns.items()})
    sheet.insert(0, "library", sheet.subject + "_d" + sheet.day.astype(str))
    genes = pd.Index([f"g{index}" for index in range(len(values))], name="gene")
    matrix = pd.DataFrame(values.reshape(len(values), -1), genes, list(sheet.library)).dropna(axis=1, how="all")
    sheet = sheet[sheet.library.isin(matrix.columns)]
    return rankpick.load(matrix, samples=sheet, modes=["gene", "subject", "day"], preprocess=preprocess)


def run_association_trial(dataset):
    model = fit_model(dataset)
    min_q = rankpick.associate(model, rankpick.load_context(dataset)).q.min()
    return {"rank": model.rank, "results": int(model.robust.sum()), "min_q": min_q, "false_positive": min_q < 0.05}


def run_dropout_trial(case, seed, options):
    """Six to eight of the ten treated subjects miss the last visit, at which the response peaks."""
    rng = np.random.default_rng([seed, 10])
    values = draw_shared_response(rng)
    values[:, rng.choice(np.flatnonzero(_IS_TREATED), rng.integers(6, 9), replace=False), -1] = np.nan
    return run_association_trial(load_study(values, {"arm": _ARM}, center="within_sample"))


def run_batch_trial(case, seed, options):
    """The second batch starts on day 1 in the treated arm, and on day 3 in the controls."""
    rng = np.random.default_rng([seed, 11])
    is_second_batch = np.arange(_TIME_COUNT) >= np.where(_IS_TREATED, 1, 3)[:, None]
    values = draw_shared_response(rng) + rng.normal(0, 1, (_FEATURE_COUNT, 1, 1)) * is_second_batch
    covariates = {"arm": _ARM, "batch": np.where(is_second_batch, "B", "A")}
    return run_association_trial(load_study(values, covariates, center=True, remove=["batch"]))


def run_covariate_trial(case, seed, options):
    """Two real components, and three covariates that are unrelated to them."""
    rng = np.random.default_rng([seed, 12])
    factors = draw_modules(rng, 2), rng.normal(0.5, 1, (_SUBJECT_COUNT, 2)), rng.normal(size=(_TIME_COUNT, 2))
    values = draw_background(rng) + np.einsum("ir,jr,kr->ijk", *factors)
    return run_association_trial(load_study(values, draw_covariates(rng), center=True))


def run_noise_covariate_trial(case, seed, options):
    """White noise with three covariates, which could confirm a component by chance."""
    rng = np.random.default_rng([seed, 13])
    model = fit_model(load_study(draw_background(rng), draw_covariates(rng), center=True))
    return {"rank": model.rank, "results": int(model.robust.sum()), "false_positive": model.recommended}


def run_time_profile_trial(time_count, seed, options):
    """Two real modules whose scores are independent in every library, so that any time profile is chance."""
    rng, time_count = np.random.default_rng([seed, 14, int(time_count)]), int(time_count)
    scores = rng.normal(size=(_SUBJECT_COUNT, time_count, 2))
    values = draw_background(rng, time_count) + np.einsum("ir,jkr->ijk", draw_modules(rng, 2), scores)
    model = fit_model(load_study(values, {}, center=True))
    is_described = bool((model.has_time_profile & model.robust).any())
    return {"rank": model.rank, "results": int(model.robust.sum()), "false_positive": is_described}


def draw_shape(rng):
    """Return 10 to 5,000 features, 12 to 40 samples and 4 to 12 times."""
    feature_count = round(np.exp(rng.uniform(np.log(10), np.log(5000))))
    return feature_count, int(rng.integers(12, 41)), int(rng.integers(4, 13))


def run_noise_trial(case, seed, options):
    """White noise of a random shape, uncentered, with or without a baseline for each feature."""
    rng = np.random.default_rng([seed, 2])
    values = rng.standard_normal(draw_shape(rng))
    if case == "baseline":
        values += rng.gamma(4, 2, (len(values), 1, 1))
    model = fit_model(values)
    return {"shape": values.shape, "results": int(model.robust.sum()), "false_positive": model.has_structure}


def summarize_false_positives(trials):
    for case, rows in trials.groupby("case"):
        yield (
            f"{case or 'All'}: false positives in {rows.false_positive.sum()} of {len(rows)} trials "
            f"({rows.false_positive.mean():.1%}); {(rows.results > 0).sum()} trials have a result"
        )
