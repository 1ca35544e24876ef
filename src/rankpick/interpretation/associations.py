"""Tests of each result against each covariate and each covariate × time, alone and adjusted."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from rankpick.context import Context
from rankpick.context.comparisons import Comparison, CovariateTester, residualize_times
from rankpick.context.covariates import get_course_mode, is_categorical
from rankpick.context.permutation import compute_q_values, residualize
from rankpick.diagnostics import RefitResult
from rankpick.interpretation.scores import (
    ComponentScores,
    compute_component_scores,
    find_start,
    select_large_groups,
    split_samples,
)
from rankpick.interpretation.wording import (
    SIGNIFICANCE_LEVEL,
    describe_effect_size,
    format_mode,
    format_occasion,
    format_time_label,
)

_MAX_ADJUSTMENTS = 5  # other significant covariates that one test is adjusted for
_COLUMNS = {
    **{"component": int, "covariate": str, "test": str, "n": int, "effect": float, "p": float, "q": float},
    **dict.fromkeys(["effect_measure", "direction", "unit", "higher", "lower", "confounded_with", "adjusted_for"], str),
    **{"p_adjusted": float, "q_adjusted": float, "reported": bool},
    **dict.fromkeys(["variable", "term", "at", "effect_magnitude", "block"], str),
}


def associate(model: RefitResult, context: Context) -> pd.DataFrame:
    """Test each result against each covariate, and each covariate of the samples × time.

    Parameters
    ----------
    model : RefitResult
    context : Context
        The context of `model.dataset`.

    Returns
    -------
    DataFrame with a row per test
        `term` is "level", or "interaction" for a `variable` × time. `n` counts independent units. `q` is corrected
        over the whole table. `p_adjusted` and `q_adjusted` are given the covariates in `adjusted_for`, and `reported`
        marks the rows that summaries follow. `direction`, `higher`, `lower` and the sign of `effect` describe the
        observed scores at the time `at`; with two categories, `effect` is positive if the later one is the `higher`.
        With blocks, levels are tested on the shared loadings, and all else is of the component's main `block`.
    """
    context.require_dataset(model.dataset)
    indices, main_blocks = np.flatnonzero(model.robust).tolist(), model.main_blocks
    scores = {
        name: compute_component_scores(model.blocks[name], context.blocks[name])
        for name in {main_blocks[index] for index in indices}
    }
    results = {index + 1: _ResultTester(model, context, index, scores[main_blocks[index]][index]) for index in indices}
    rows = [row | {"component": number} for number, result in results.items() for row in result.make_rows()]
    table = pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
    table = table.sort_values(["component", "p"], kind="stable", ignore_index=True)
    table["q"] = compute_q_values(table.p)
    _correct_adjusted_tests(table)

    significant, rivals = table[table.reported].sort_values("p_adjusted", kind="stable"), {}
    for row, number, name, term in significant[["component", "variable", "term"]].itertuples():
        others = significant.variable[significant.component == number].unique()
        rivals[row] = _select_rivals(name, others, results[number].get_tester(name, term))
        if rivals[row]:
            table.loc[row, ["adjusted_for", "p_adjusted"]] = results[number].run_adjusted_test(name, term, rivals[row])
    _correct_adjusted_tests(table)
    # Correlated covariates can cancel each other. The strongest is then reported, as confounded with the others.
    for row, number in significant.component.drop_duplicates().items():
        if rivals[row] and not table.reported[table.component == number].any():
            partners = dict.fromkeys(filter(None, [*table.confounded_with[row].split("; "), *rivals[row]]))
            table.loc[row, ["reported", "confounded_with"]] = True, "; ".join(partners)
    return table


def _correct_adjusted_tests(table: pd.DataFrame) -> None:
    table["q_adjusted"] = np.where(table.adjusted_for == "", table.q, compute_q_values(table.p_adjusted))
    table["reported"] = table.q_adjusted < SIGNIFICANCE_LEVEL


class _ResultTester:
    """The tests of one result. Levels of sample covariates use the shared loadings, and all else its main block."""

    def __init__(self, model: RefitResult, context: Context, index: int, scores: ComponentScores) -> None:
        self.block, self.scores = model.main_blocks[index], scores
        self.view = context.blocks[self.block]
        self.mode = get_course_mode(self.view.dataset)
        self.joint_tester, self.block_tester = CovariateTester(context), CovariateTester(self.view)
        self.loadings = self.joint_tester.average_entries(model.sample_scores[:, index])
        self.variances = self.joint_tester.average_entries(model.sample_score_variances[:, index])
        self.changes = _compute_changes(scores, self.block_tester)

    def get_tester(self, name: str, term: str) -> CovariateTester:
        if term == "level" and name in self.joint_tester.covariates.by_sample:
            return self.joint_tester
        return CovariateTester(self.view, exempt=name) if name in self.view.covariates.removed else self.block_tester

    def run_test(self, name: str, term: str, adjust: Sequence[str] = ()) -> Comparison | None:
        tester = self.get_tester(name, term)
        if term == "interaction":
            return tester.compare_courses(name, self.changes, adjust)
        if name in tester.covariates.by_library:
            return tester.compare_within_times(name, self.scores.visits, adjust)
        return tester.compare_levels(name, self.loadings, self.variances, adjust)

    def run_adjusted_test(self, name: str, term: str, rivals: Sequence[str] = ()) -> tuple[str, float] | None:
        """Return `adjusted_for` and `p_adjusted` given `adjust` and `rivals`, or None if there are neither."""
        if not (
            names := [other for other in (*self.get_tester(name, term).covariates.adjusted, *rivals) if other != name]
        ):
            return None
        comparison = self.run_test(name, term, names)
        return "; ".join(names), comparison.p if comparison else 1.0

    def make_rows(self) -> Iterator[dict[str, object]]:
        covariates = self.view.covariates
        varying = [name for name in covariates.tested if name in covariates.by_library]
        tests = [(name, "level") for name in dict.fromkeys([*self.joint_tester.covariates.tested, *varying])]
        if len(self.scores.times) > 1:
            tests += [(name, "interaction") for name in covariates.interacting]
        for name, term in tests:
            if comparison := self.run_test(name, term):
                context = self.get_tester(name, term).context
                covariate = context.covariates.get_column(name)
                row = {"variable": name, "term": term, "block": self.block, **vars(comparison)}
                row["adjusted_for"], row["p_adjusted"] = self.run_adjusted_test(name, term) or ("", comparison.p)
                row["unit"] = "sample" if name in context.covariates.by_sample else "library"
                row["confounded_with"] = "; ".join(context.confounded[name])
                row["effect_magnitude"] = describe_effect_size(comparison.effect_measure, comparison.effect)
                if term == "interaction":
                    row |= {"covariate": f"{name} × {format_mode(self.mode)}", "higher": "", "lower": ""}
                    row["direction"], row["at"] = self._describe_interaction(covariate)
                else:
                    row |= {"covariate": name} | self._describe_level(comparison, covariate, row["unit"] == "sample")
                yield row

    def _describe_interaction(self, covariate: pd.Series) -> tuple[str, str]:
        """Return the `direction` and `at` of a covariate × time."""
        if not (interaction := self.scores.find_interaction(covariate)):
            return f"the differences by {covariate.name} vary with {format_mode(self.mode)}", ""
        most, least, end, change = interaction
        start, stop = (format_time_label(self.mode, self.scores.times[index]) for index in (self.scores.start, end))
        groups = f"in {most} than in {least}" if is_categorical(covariate) else f"with {most} {covariate.name}"
        if self.view.dataset.time_axis is None:
            return f"{stop} minus {start} is {'higher' if change > 0 else 'lower'} {groups}", self.scores.times[end]
        return f"{'rises' if change > 0 else 'falls'} more {groups} from {start} to {stop}", self.scores.times[end]

    def _describe_level(self, comparison: Comparison, covariate: pd.Series, is_of_samples: bool) -> dict[str, object]:
        """Return the `direction`, `higher`, `lower`, `at` and `effect` of a covariate's level."""
        name, levels, effect, at = covariate.name, comparison.levels, comparison.effect, ""
        higher, lower = ("higher", "lower") if effect >= 0 else ("lower", "higher")
        if levels is not None:
            candidates = levels[
                list(select_large_groups({level: covariate.eq(level).to_numpy() for level in levels.index}))
            ]
            higher, lower = candidates.idxmax(), candidates.idxmin()
        is_extreme, has_direction = levels is not None and len(levels) > 2, abs(effect) >= 1e-12
        if is_of_samples:  # the sign of a loading is arbitrary, so the direction is read from the scores
            groups = split_samples(covariate.reindex(self.view.covariates.by_sample.index))
            differences = self.scores.compare_groups(groups[higher], groups[lower])
            time = _find_clearest_time(differences, self.scores.profile)
            at, has_direction = self.scores.times[time], has_direction and bool(differences[time])
            if (differences[time] or self.scores.profile[time]) < 0:
                higher, lower, effect = lower, higher, effect if is_extreme else -effect
            means = {label: self.scores.get_comparable_means(mask)[:, time] for label, mask in groups.items()}
            is_extreme &= not any(((mean > means[higher]) | (mean < means[lower])).any() for mean in means.values())
        if not has_direction:
            direction, higher, lower, at = "none", "", "", ""
        elif levels is None:
            direction, higher, lower = f"{higher} with higher {name}", "", ""
        else:
            first, second = (label if re.search(r"[^\W\d]", label) else f"{name} {label}" for label in (higher, lower))
            direction = (
                f"highest in {first}, lowest in {second}" if is_extreme else f"higher in {first} than in {second}"
            )
        if at:
            baseline = self.scores.baseline
            direction += f" {format_occasion(self.mode, at)}{baseline and f', relative to {baseline}'}"
        return {"direction": direction, "higher": higher, "lower": lower, "at": at, "effect": effect}


def _find_clearest_time(differences: np.ndarray, profile: np.ndarray) -> int:
    """Return the index of the largest difference between groups, preferring those with the sign of `profile`."""
    agreeing = differences * (differences * profile > 0)
    candidates = agreeing if agreeing.any() else differences
    # Where the groups cross, name the later side, which is the one that a sentence about change describes.
    sizes = np.abs(candidates)
    crossed = sizes * (candidates * differences[0] < 0)
    return int(np.argmax(crossed if crossed.max() > sizes.max() / 2 else sizes))


def _compute_changes(scores: ComponentScores, tester: CovariateTester) -> np.ndarray:
    """Return samples × times of scores, less the effects of sample, time and removed covariates."""
    changes = scores.visits[:, scores.occasions]
    observed = ~np.isnan(changes) & (np.count_nonzero(~np.isnan(changes), axis=1, keepdims=True) > 1)
    samples, times = np.nonzero(observed)
    if len(samples):
        removed = tester.encode(tester.covariates.removed, per_visit=True)[samples, scores.occasions[times]]
        nuisance = np.c_[np.eye(changes.shape[1])[times], np.nan_to_num(removed)]
        changes[observed] = residualize(changes[observed][:, None], nuisance, samples)[0][:, 0]
    return np.where(observed, changes, np.nan)


def _select_rivals(name: str, significant: Sequence[str], tester: CovariateTester) -> list[str]:
    """Return the other significant covariates to adjust `name` for, strongest first."""
    covariates, rivals = tester.covariates, list[str]()
    for other in [other for other in significant if other in covariates.tested]:
        # A covariate that varies over time may be a consequence of one that does not.
        if other in (name, *covariates.adjusted) or (other in covariates.by_library and name in covariates.by_sample):
            continue
        design, rival = (tester.encode([key], per_visit=name in covariates.by_library) for key in (name, other))
        known = ~np.isnan(design[..., 0] + rival[..., 0])
        if not known.any() or tester.encode([*rivals, other]).shape[2] > len(set(covariates.units)) / 2:
            continue
        design = np.where(known[..., None], design, np.nan)
        if not np.allclose(residualize_times(design, rival, np.zeros(len(design), int))[0], 0):  # not determined
            rivals.append(other)
        if len(rivals) == _MAX_ADJUSTMENTS:
            break
    return rivals


def significant_associations(associations: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `associate` that are `reported`, by component and strongest first."""
    rows = associations[associations.reported]
    strength = rows.effect.abs() ** np.where(rows.effect_measure.str.endswith("squared"), 1, 2)
    # Permutation p-values tie at their minimum, where the effect size decides.
    keys = (-strength, rows.p.clip(lower=1e-4), rows.q_adjusted >= SIGNIFICANCE_LEVEL, rows.component)
    return rows.iloc[np.lexsort(keys)]


def get_tested_scores(scores: pd.DataFrame, context: Context, test: pd.Series) -> pd.DataFrame:
    """Return the `sample`, `covariate` and `score` that a row of `associate` describes, from `library_scores`.

    There is a row per sample, or per library if the covariate varies within samples. `attrs["label"]` names the score.
    """
    scores = scores[(scores.component == test.component) & (scores.block == test.block)]
    by_sample, context = context.covariates.by_sample, context.blocks[test.block]
    mode = get_course_mode(context.dataset)
    if test.unit == "library":
        means = scores.groupby(["time", "condition"])["observed"].transform("mean")
        covariate = context.get_library_covariate(test.variable).iloc[scores.library].array
        table = pd.DataFrame({"sample": scores["sample"], "covariate": covariate, "score": scores.observed - means})
        label = f"Score relative to its {format_mode(mode)}"
    else:
        courses = scores[scores.on_course].sort_values("position").pivot_table("observed", "sample", "time", sort=False)
        covariate = by_sample.get(test.variable, context.covariates.by_sample.get(test.variable)).loc[courses.index]
        values, label = courses.mean(axis=1), "Mean score" if mode else "Score"
        if test.term == "interaction" or (test["at"] and context.dataset.preprocess.center == "within_sample"):
            first, end = courses.columns[find_start(courses.to_numpy())], test["at"] or courses.columns[-1]
            start, stop = (format_time_label(mode, time) for time in (first, end))
            values, label = courses[end] - courses[first], f"Score, {stop} minus {start}"
        elif test["at"]:
            values, label = courses[test["at"]], f"Score {format_occasion(mode, test['at'])}"
        table = pd.DataFrame({"covariate": covariate, "score": values}).rename_axis("sample").reset_index()
    table = table.dropna().reset_index(drop=True)
    table.attrs["label"] = label
    return table
