"""The verdict, tables, result files and `rankpick check` text of a PLS run."""

from pathlib import Path
from time import perf_counter

import numpy as np
from numpy import ndarray
from pandas import DataFrame, Series, concat

from rankpick.config.params import PLSParams
from rankpick.config.settings import PLSSettings
from rankpick.io import Regression
from rankpick.loading import load_regression
from rankpick.pls import PLS_RULES, PLSCrossValidation, PLSModel, format_q2, is_spectrum, pls_cv
from rankpick.pls.findings import collect_pls_findings
from rankpick.pls.folds import assign_folds, encode_rows, get_max_components
from rankpick.pls.permutation_test import MAX_TEST_FOLDS, PERMUTATION_COUNT
from rankpick.report.files import write_csv, write_json
from rankpick.report.index import Summary, Verdict
from rankpick.report.text import format_duration
from rankpick.utils.findings import Finding
from rankpick.utils.storage import FORMAT_VERSION
from rankpick.utils.text import format_count, format_list, format_significant


def pls_summary(data: Regression, cv: PLSCrossValidation) -> Summary:
    """Return the verdict and findings on `cv`, a cross-validation of `data`.

    Examples
    --------
    >>> import rankpick
    >>> data = rankpick.load_regression(example="spectra")
    >>> pls_summary(data, rankpick.pls_cv(data.X, data.Y, 12, 10)).verdict.label
    'Ready to use'
    """
    findings, rule, k = collect_pls_findings(data, cv), PLS_RULES[cv.settings.rule], cv.n_components
    if cv.recommended:
        cautions = [finding for finding in findings if finding.severity != "note"]
        headline = f"A model with {format_count(k, 'component')}: {_describe_accuracy(data, cv)}"
        verdict = Verdict("caution" if cautions else "good", headline, _describe_selection(cv))
    else:
        reason = "The accuracy is within what shuffled data give by chance, so no model is recommended."
        if cv.chance.passed:
            reason = "The data show a relation, but the model that the rule takes does not beat the mean."
        verdict = Verdict("unusable", "No model is clearly better than the mean", reason)
    return Summary(
        shape=_describe_shape(data),
        choice=format_count(k, "component") if cv.recommended else "No better than the mean",
        chosen={"components": k} if cv.recommended else {},
        findings=findings,
        curve=list(enumerate(rule.get_curve(cv)[0].tolist())),
        marked=k if cv.recommended else None,
        accuracy=_describe_accuracy(data, cv) if cv.recommended else "",
        axes=("Components", rule.error),
        verdict=verdict,
    )


def _describe_accuracy(data: Regression, cv: PLSCrossValidation) -> str:
    q2, rmsep = cv.q2[cv.n_components], cv.rmsep[cv.n_components]
    if len(q2) == 1:
        return f"Q² {format_q2(q2[0])}, RMSEP {data.format_amount(format_significant(rmsep[0]))}"
    return f"Q² from {format_q2(q2.min())} to {format_q2(q2.max())} over {len(q2):,} responses"


def _describe_selection(cv: PLSCrossValidation) -> str:
    choice = cv.choices[cv.settings.rule]
    if choice.choice != choice.best:
        return (
            f"The cross-validated error was lowest with {choice.best} components, and {choice.choice} is the fewest "
            "within one standard error of that."
        )
    if choice.best == 1:
        return "No further component lowered the cross-validated error."
    return "This model had the lowest cross-validated error, and no smaller one came within one standard error of it."


def _describe_shape(data: Regression) -> str:
    (rows, predictors), samples = data.X.shape, len(set(data.ids))
    measured = format_count(samples, "sample")
    if samples < rows:
        measured = f"{rows:,} rows of {measured}"
    return f"{measured} × {format_count(predictors, 'predictor')}, {format_count(len(data.responses), 'response')}"


def describe_pls_folds(cv: PLSCrossValidation) -> str:
    """Return a phrase such as "5 consecutive folds of 12 samples"."""
    return _describe_folds(cv.samples, cv.units, cv.folds, cv.settings)


def _describe_folds(samples: ndarray, units: ndarray, folds: ndarray, settings: PLSSettings) -> str:
    sizes = np.bincount(folds[np.unique(samples, return_index=True)[1]])
    span = format_count(int(sizes.max()), "sample")
    if sizes.min() < sizes.max():
        span = f"{sizes.min():,} to {span}"
    text = f"{len(sizes):,} {settings.fold_type} folds of {span}"
    if sizes.max() == 1:
        text = f"{len(sizes):,} leave-one-out folds"
    elif units.max() == folds.max():
        text = f"{len(sizes):,} leave-one-group-out folds of {span}"
    elif units.max() < samples.max():
        text += f", with each of the {units.max() + 1:,} groups kept whole"
    if samples.max() + 1 < len(samples):
        text += ", and all rows of a sample in the same fold"
    return text


def make_pls_components_table(cv: PLSCrossValidation) -> DataFrame:
    """Return a row per model from 0 components, with each rule's error and selection, and Q² for one response."""
    counts = range(len(cv.rmsep))
    columns = [Series(counts, name="Components")]
    for name, choice in cv.choices.items():
        rule = PLS_RULES[name]
        means, errors = rule.get_curve(cv)
        roles = dict.fromkeys(choice.eligible, "eligible") | {choice.best: "lowest"}
        roles[choice.choice] = "choice, lowest" if choice.choice == choice.best else "choice"
        role_column = Series([roles.get(k, "") for k in counts], name=rule.title.capitalize())
        columns += [Series(means, name=rule.error), Series(errors, name="SE"), role_column]
    if cv.rmsep.shape[1] == 1:
        columns.append(Series([format_q2(q2) for q2 in cv.q2[:, 0]], name="Q²"))
    return concat(columns, axis=1)


def make_pls_accuracy_table(data: Regression, cv: PLSCrossValidation) -> DataFrame:
    """Return a row per response, with the chosen model's held-out errors."""
    k, residuals = cv.n_components, cv.residuals[cv.n_components]
    largest_error_rows = abs(residuals).argmax(axis=0)
    largest = [
        f"{format_significant(residuals[row, r]).replace('-', '−')} ({data.ids[row]})"
        for r, row in enumerate(largest_error_rows)
    ]
    return DataFrame(
        {
            "Response": data.titles,
            "Q²": [format_q2(q2) for q2 in cv.q2[k]],
            "RMSEP": cv.rmsep[k],
            "RMSEP of the mean": cv.rmsep[0],
            "Bias": residuals.mean(axis=0),
            "Largest error (sample)": largest,
        }
    )


def make_pls_coefficients_table(data: Regression, model: PLSModel) -> DataFrame:
    """Return a row for the intercept and each predictor, with a column per response."""
    table = DataFrame(np.vstack([model.intercept, model.coefficients]), columns=list(data.responses))
    table.insert(0, "predictor", ["(Intercept)", *data.predictors], allow_duplicates=True)
    return table


def make_pls_top_coefficients_table(
    data: Regression, model: PLSModel, count: int = 10, responses: int = 6
) -> DataFrame:
    """Return the `count` predictors (peaks, in a spectrum) of largest coefficient × SD, for the first `responses`."""
    influence = Series(abs(model.coefficients / data.Y.std(axis=0)).max(axis=1) * data.X.std(axis=0))
    if is_spectrum(data.X):  # the neighbours of one peak would fill the table
        window = 2 * max(1, len(influence) // 100) + 1
        influence = influence[influence == influence.rolling(window, center=True, min_periods=1).max()]
    table = make_pls_coefficients_table(data, model).iloc[influence.nlargest(count).index + 1, : responses + 1]
    return table.set_axis(["Predictor", *data.titles[:responses]], axis=1).reset_index(drop=True)


def write_pls_results(
    directory: str | Path, data: Regression, cv: PLSCrossValidation, model: PLSModel, findings: list[Finding]
) -> None:
    """Write optimal_parameters.json and the four tables that docs/pls.md describes into `directory`."""
    directory = Path(directory)
    choices = {rule.json_key: cv.choices.get(name) for name, rule in PLS_RULES.items()}
    result = {
        "format_version": FORMAT_VERSION,
        "recommended": cv.recommended,
        "optimal_components": cv.n_components,
        "rule": cv.settings.rule,
        **{key: choice and choice.choice for key, choice in choices.items()},
        "components_tried": cv.fold_rmse.shape[1],
        "rmsep": dict(zip(data.responses, cv.rmsep[cv.n_components], strict=True)),
        "q2": dict(zip(data.responses, cv.q2[cv.n_components], strict=True)),
        "permutation_p": cv.chance.p,
        "reasoning": choices,
        "findings": findings,
    }
    write_json(result, directory / "optimal_parameters.json")

    (models, responses), rows = cv.rmsep.shape, len(data.Y)
    curve = {
        "components": np.tile(np.arange(models), responses),
        "response": np.repeat(data.responses, models),
        "rmsep": cv.rmsep.T.ravel(),
        "residual_se": cv.residual_se.T.ravel(),
        "q2": cv.q2.T.ravel(),
    }
    write_csv(DataFrame(curve), directory / "rmsep.csv")
    by_fold = {f"components_{k}": errors for k, errors in enumerate(cv.fold_rmse.T, start=1)}
    write_csv(DataFrame({"fold": np.arange(1, len(cv.fold_rmse) + 1), **by_fold}), directory / "fold_rmse.csv")
    predictions = {
        "sample": data.ids * responses,
        **({"group": data.groups * responses} if data.groups else {}),
        "fold": np.tile(cv.folds + 1, responses),
        "response": np.repeat(data.responses, rows),
        "observed": data.Y.T.ravel(),
        "predicted": cv.predictions[cv.n_components].T.ravel(),
    }
    write_csv(DataFrame(predictions), directory / "cv_predictions.csv")
    write_csv(make_pls_coefficients_table(data, model), directory / "coefficients.csv")


def describe_pls_run(params: PLSParams) -> str:
    """Return the text of `rankpick check`: the data, the folds and a time estimate."""
    data = load_regression(params.data)
    samples, units = encode_rows(len(data.X), data.ids, data.groups)
    folds = assign_folds(units, params)
    count, components = int(folds.max()) + 1, get_max_components(folds, len(data.predictors), params)
    # Time a run with merged folds and extrapolate. The first call only loads the compiled code.
    for _ in range(2):
        start = perf_counter()
        pls_cv(data.X, data.Y, components, "loo", params.scale, groups=folds % MAX_TEST_FOLDS, rule=params.rule)
    seconds = (perf_counter() - start) * (count / min(count, MAX_TEST_FOLDS) + PERMUTATION_COUNT + 1)
    lines = [
        f"Data: {_describe_shape(data)} ({format_list(list(data.responses))}); no missing cells",
        *data.notes,
        f"Splits: {_describe_folds(samples, units, folds, params)}",
        f"Fits: {count:,} with up to {format_count(components, 'component')}, a permutation test, and the final model",
        f"Time: up to about {format_duration(seconds)} to fit, plus rendering",
    ]
    return "\n".join(lines)
