"""Each result in one sentence, and its members with the size of the effect that the sentence states.

Every statement is read from observed group means, never from loadings, whose signs are arbitrary. It is made only if
it holds both for the library scores and for the members' own values.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from rankpick.context import Context
from rankpick.context.comparisons import CovariateTester, average_visits
from rankpick.context.covariates import get_course_mode, is_categorical
from rankpick.context.permutation import compute_means
from rankpick.diagnostics import RefitResult
from rankpick.interpretation.associations import associate, significant_associations
from rankpick.interpretation.enrichment import leading_sets, sort_members
from rankpick.interpretation.scores import (
    SLIGHT,
    ComponentScores,
    compute_centering_offsets,
    compute_component_scores,
    compute_sds,
    find_start,
    split_samples,
)
from rankpick.interpretation.wording import (
    PLURALS,
    SIGNIFICANCE_LEVEL,
    format_mode,
    format_occasion,
    format_q_value,
    format_time_label,
)
from rankpick.utils.text import format_count, format_list

_COLUMNS = [
    "behaviour",
    "covariate",
    "q",
    "members",
    "up",
    "down",
    "up_set",
    "down_set",
    "group_by",
    "sentence",
    "blocks",
]
_TOP_MEMBER_COUNT = 3
_MIN_SPECTRUM_LENGTH = 10
_MAJORITY = 0.75  # of the samples, for "most"
_CLEAR = 0.5  # of the largest change or difference, for another one to be mentioned
_MAX_LISTED_COVARIATES = 3
_SMALL_MAGNITUDES = ("negligible", "small")
_MAX_RESPONDERS, _RESPONDER_GAP = 6, 2.5
_CODE_LABEL = re.compile(r"[\d.+-]+|.\d*|yes|no|true|false|none|low|medium|high", re.I)  # needs its covariate's name


def summarise(
    model: RefitResult, context: Context, associations: pd.DataFrame, enrichment: pd.DataFrame
) -> pd.DataFrame:
    """Summarize each result in one sentence.

    Parameters
    ----------
    model : RefitResult
    context : Context
    associations, enrichment : DataFrame
        The tables of `associate` and `enrich`.

    Returns
    -------
    DataFrame with a row per result, indexed by component number
        `behaviour` says what the score does, and so the up members. `covariate`, with its adjusted `q`, and `up_set`
        and `down_set` are the strongest significant ones. `group_by` is the covariate to draw the course by.
        `blocks` lists the blocks that hold it, the main one first. `sentence` joins these, to follow "Component 1".
    """
    context.require_dataset(model.dataset)
    components = pd.Index(np.flatnonzero(model.robust) + 1, name="component")
    reported = significant_associations(associations)
    described = {name: _describe_block(model, context, name, reported) for name in model.blocks}
    tables = associations, reported, leading_sets(enrichment)
    rows = []
    for component in components:
        index, main_block = component - 1, model.main_blocks[component - 1]
        blocks = dict.fromkeys([main_block, *(name for name, view in model.blocks.items() if view.robust[index])])
        tests, reported, sets = (table[table.component == component] for table in tables)
        test, sets = _get_leading_test(reported), sets.sort_values("p").drop_duplicates(["block", "direction"])
        members = {name: block[index].members for name, block in described.items()}
        directions = [direction for table in members.values() for direction in table.direction.tolist()]
        behaviour, _, is_shared = described[main_block][index]
        covariate, q = None, np.nan
        candidates, remark = reported.variable.tolist(), ""
        if test is not None:
            covariate, q = test.variable, test.q_adjusted if test.q_adjusted < SIGNIFICANCE_LEVEL else test.q
            remark = f" ({_describe_test(test, q, reported)})"
        elif not is_shared and (closest := _find_closest_test(tests, "design" in model.evidence[index])) is not None:
            candidates, q_text = [closest.variable], f"q = {format_q_value(closest.q_adjusted)} with n = {closest.n}"
            remark = f" (the closest covariate is {closest.variable}, not significant: {q_text})"
        clauses = [behaviour + remark]
        for name in blocks:
            text = _describe_members(members[name], sets[sets.block == name], context.blocks[name])
            clauses.append(f"{name}: {text}" if name else text)
        row = {"behaviour": behaviour, "covariate": covariate, "q": q, "members": len(directions)}
        for direction in ("up", "down"):
            row[direction] = directions.count(direction)
            row[f"{direction}_set"] = next(iter(sets["set"][sets.direction == direction]), None)
        groupings = (name for name in candidates if all(_is_grouping(name, view) for view in context.blocks.values()))
        row["group_by"] = context.get_groups(next(groupings, None)).name or None
        rows.append(row | {"sentence": "; ".join(clauses), "blocks": "; ".join(blocks)})
    table = pd.DataFrame(rows, components, _COLUMNS, dtype=object)
    return table.astype({"q": float, "members": int, "up": int, "down": int})


def _get_leading_test(reported: pd.DataFrame) -> pd.Series | None:
    """Return the test of a component's strongest covariate: of its level if that is reported, or else × time."""
    if reported.empty:
        return None
    return reported[reported.variable == reported.variable.iloc[0]].sort_values("term").iloc[-1]


def _find_closest_test(tests: pd.DataFrame, is_confirmed: bool) -> pd.Series | None:
    """Return the strongest level test that separates two groups completely, or has p < 0.05 if `is_confirmed`."""
    is_separated = (tests.effect_measure == "rank-biserial r") & np.isclose(tests.effect.abs(), 1)
    tests = tests[(tests.term == "level") & (is_separated | (is_confirmed & (tests.p_adjusted < SIGNIFICANCE_LEVEL)))]
    return tests.loc[tests.p_adjusted.idxmin()] if len(tests) else None


def _is_grouping(name: str, context: Context) -> bool:
    return name in context.covariates.by_sample and is_categorical(context.covariates.by_sample[name])


def _describe_test(test: pd.Series, q: float, reported: pd.DataFrame) -> str:
    text = f"q = {format_q_value(q)} for {test.covariate}"
    if test.adjusted_for and q == test.q_adjusted:
        text += f", adjusted for {format_list(test.adjusted_for.split('; '), _MAX_LISTED_COVARIATES)}"
    if test.effect_magnitude in _SMALL_MAGNITUDES:
        text += "; a small effect"
    if test.confounded_with:
        text += f"; confounded with {format_list(test.confounded_with.split('; '), _MAX_LISTED_COVARIATES)}"
    others = reported[(reported.variable != test.variable) & ~reported.effect_magnitude.isin(_SMALL_MAGNITUDES)]
    others = others.drop_duplicates("variable")
    if len(others):
        text += f"; also associated with {format_list(others.covariate.tolist(), _MAX_LISTED_COVARIATES)}"
    if len(others) == 1 and others.direction.item() != "none":
        text += f": {others.direction.item()}"
    return text


def _describe_members(members: pd.DataFrame, sets: pd.DataFrame, context: Context) -> str:
    """Describe the members by their count, the strongest few or the peak of a spectrum, and the leading sets."""
    dataset, mode = context.dataset, context.dataset.modes[0]
    noun = mode if mode.lower() in PLURALS else "feature"
    count = format_count(len(members), noun, PLURALS.get(noun.lower()))
    if not len(members):
        return count
    positions = dataset.positions(mode) if noun != mode and len(dataset.values) >= _MIN_SPECTRUM_LENGTH else None
    if positions is not None and np.allclose(np.diff(positions), np.diff(positions).mean(), rtol=0.25):
        return f"strongest at {format_mode(mode)} {members.feature.iloc[0]}"
    top = members.iloc[:_TOP_MEMBER_COUNT]
    # "Up" and "down" would mislead after "falls".
    remarks = np.where(top.loading < 0, " (opposite direction)", "")
    remarks = np.where(top.loading * top.effect_size < 0, " (outweighed by other effects)", remarks)
    names = format_list(top.name + remarks)
    if len(top) > 1 and (remarks == " (opposite direction)").all():
        names = f"{format_list(top.name)}, which vary inversely with the score"
    text = names if len(members) <= _TOP_MEMBER_COUNT else f"{count}, led by {names}"
    enriched = [
        f"{row.set} ({row.overlap:,} of them{'' if row.direction == 'up' else ', opposite direction'})"
        for row in sets.itertuples()
    ]
    return f"{text}; enriched for {format_list(enriched)}" if enriched else text


def member_table(model: RefitResult, context: Context, associations: pd.DataFrame | None = None) -> pd.DataFrame:
    """List each component's members, strongest first.

    Parameters
    ----------
    model : RefitResult
    context : Context
    associations : DataFrame, optional
        The table of `associate`, which is computed if it is not given.

    Returns
    -------
    DataFrame with a row per component and member
        `feature`, `loading`, `direction`, display `name`, `effect_size`, `effect_contrast`, the annotation and `block`.
        `effect_size` is the observed difference in means that `effect_contrast` names, in the units of the
        transformed, unscaled data: a log₂ fold change after a log₂ transform.
    """
    context.require_dataset(model.dataset)
    reported, tables = significant_associations(associate(model, context) if associations is None else associations), []
    for name, view in context.blocks.items():
        table = pd.concat([description.members for description in _describe_block(model, context, name, reported)])
        annotation = view.annotation.rename(columns={column: f"{column}_annotation" for column in [*table, "block"]})
        tables.append(pd.concat([table, annotation.iloc[table.index].set_axis(table.index)], axis=1).assign(block=name))
    return pd.concat(tables, ignore_index=True)


class _Description(NamedTuple):
    text: str
    members: pd.DataFrame  # indexed by feature index
    is_shared: bool  # whether most samples follow one course


def _describe_block(model: RefitResult, context: Context, name: str, reported: pd.DataFrame) -> list[_Description]:
    """Return each component's statement and members in the block `name`. `reported` is ordered by strength."""
    block, context = model.blocks[name], context.blocks[name]
    values = block.values.reshape(len(block.values), -1).T + compute_centering_offsets(block, context)
    visits, descriptions = average_visits(values * block.feature_scales, context), []
    for index, scores in enumerate(compute_component_scores(block, context)):
        members, loadings = sort_members(block, index)
        text, effects, contrast, is_shared = "", np.zeros(0), "", False
        if len(members) or (model.robust[index] and model.main_blocks[index] == name):
            describer = _Describer(context, scores, block.sample_scores[:, index])
            text, contrasts = describer.describe(_get_leading_test(reported[reported.component == index + 1]))
            member_visits = visits[..., members]
            # Every contrast includes the other components' effects. Take the one in which this component's dominates.
            effects, contrast = max(
                (describer.compute_contrast(cells, member_visits) for cells in contrasts),
                key=lambda pair: np.nansum(pair[0] * loadings) / (np.sqrt(np.nansum(pair[0] ** 2)) or 1.0),
            )
            is_shared = describer.common_share >= _MAJORITY
        columns = {"component": index + 1, "feature": context.names.index[members], "loading": loadings}
        columns |= {"direction": np.where(loadings > 0, "up", "down"), "name": context.names.to_numpy()[members]}
        columns |= {"effect_size": effects, "effect_contrast": contrast}
        descriptions.append(_Description(text, pd.DataFrame(columns, members), is_shared))
    return descriptions


class _Group(NamedTuple):
    mask: np.ndarray
    name: str
    leading_name: str = ""  # replaces `name` where the group is mentioned first


# (group, time), where "" is the mean over all times, and None that over the other labels of any further modes.
type _Cells = tuple[tuple[_Group, str | None], tuple[_Group, str | None]]


class _Statement(NamedTuple):
    text: str
    contrasts: list[_Cells]  # the cells that the text compares, the higher score first


class _Course(NamedTuple):
    """A group's main change in mean score, between the time indices `start` and `peak`."""

    group: _Group
    start: int
    peak: int
    change: float


def _compute_clear_changes(scores: np.ndarray, start: int) -> np.ndarray:
    """Return the mean change of samples × times since `start`, or 0 where it is within two standard errors."""
    means, paired = compute_means(scores), scores - scores[:, [start]]
    counts, pair_counts = (np.count_nonzero(~np.isnan(values), axis=0) for values in (scores, paired))
    errors, paired_errors = compute_sds(scores) / np.sqrt(counts), compute_sds(paired) / np.sqrt(pair_counts)
    errors = np.nan_to_num(np.where(pair_counts > 1, paired_errors, np.hypot(errors, errors[start])))
    changes = means - means[start]
    is_clear = np.where(pair_counts > 1, compute_means(paired), changes) * np.sign(changes) > 2 * errors
    return np.where(is_clear & (counts >= min(2, len(scores))), changes, 0)


class _Describer:
    """Makes the statement of one component in one block. `loadings` has a value per entry of the sample mode."""

    def __init__(self, context: Context, scores: ComponentScores, loadings: np.ndarray) -> None:
        dataset, loadings = context.dataset, CovariateTester(context).average_entries(loadings)
        self.scores, self.context, self.mode = scores, context, get_course_mode(dataset)
        self.loadings = pd.Series(loadings, context.covariates.by_sample.index)
        self.noun = PLURALS.get(dataset.modes[dataset.sample_axis].lower(), "samples")
        # If a removed batch coincides with time, no group's own change is identified.
        self.has_courses = not context.covariates.removed_with_time
        self.is_time = dataset.time_axis is not None
        self.everyone = _Group(np.ones(len(loadings), bool), f"all {self.noun}")
        levels = compute_means(scores.observed, axis=1)[:, None] if scores.baseline else 0
        self.min_change = _CLEAR * np.nanstd(scores.observed - levels)
        # Under `across_samples` the mean at each time is a fixed effect, and no part of the component.
        self.has_mean_profile = self.has_courses and dataset.preprocess.center != "across_samples"
        self.common_course = self._find_course(self.everyone) if self.has_mean_profile else None
        self.common_share = self._compute_following_share(self.common_course) if self.common_course else 0.0

    def describe(self, test: pd.Series | None) -> _Statement:
        """Describe the component by the covariate in a row of `associate`, or by itself if `test` is None."""
        if test is not None and test.variable in self.context.covariates.by_sample:
            statement = self._describe_covariate(test)
        else:
            statement = self._describe_responders()
        text, contrasts = statement or self._describe_overall()
        if test is not None and test.unit == "library":
            categories = f"higher with {test.variable} {test.higher} than {test.lower}"
            text += f", and is {categories if test.higher else test.direction}"
        elif test is not None and statement is None:
            text += f", and is associated with {test.covariate}"
        condition = self.scores.condition
        return _Statement(text if condition in text else f"{text} (shown for {condition})", contrasts)

    def compute_contrast(self, cells: _Cells, visits: np.ndarray) -> tuple[np.ndarray, str]:
        """Return the contrast of `cells` in samples × occasions × features, and its name."""
        scores, means, names = self.scores, [], []

        def average_cell(group: _Group, time: str | None) -> np.ndarray:
            occasions = scores.occasions[[scores.times.index(time)]] if time else scores.occasions
            if time is None:
                occasions = np.delete(np.arange(visits.shape[1]), occasions)
            return compute_means(np.vstack(visits[group.mask][:, occasions].swapaxes(0, 1)))

        is_relative = bool(scores.baseline) and cells[0][0] is not cells[1][0]
        for group, time in cells:
            baseline_mean = average_cell(group, scores.times[scores.start]) if is_relative else 0
            means.append(average_cell(group, time) - baseline_mean)
            when = f" {format_occasion(self.mode, time)}" if time else ""
            names.append(
                f"{group.name} elsewhere"
                if time is None
                else group.name + when + (scores.condition and f" ({scores.condition})")
            )
        return means[0] - means[1], " minus ".join(names) + f", relative to {scores.baseline}" * is_relative

    def _describe_responders(self) -> _Statement | None:
        """Name the few samples that carry the component, if they stand far from all the others on one side."""
        deviations = (self.loadings - self.loadings.median()).dropna().sort_values(key=np.abs, ascending=False)
        for count in range(min(_MAX_RESPONDERS, len(deviations) // 4), 0, -1):
            leading, others = np.split(deviations.to_numpy(), [count])
            is_separated = (leading * np.sign(leading[0])).min() > _RESPONDER_GAP * abs(others[0])
            if is_separated and (leading**2).sum() >= _MAJORITY * (deviations**2).sum():
                mask = self.loadings.index.isin(deviations.index[:count])
                names = format_list(self.loadings.index[mask])
                rest = _Group(~mask, f"the other {self.noun}", f"the {self.noun} other than {names}")
                return self._describe_groups(_Group(mask, names), rest)
        return None

    def _describe_covariate(self, test: pd.Series) -> _Statement | None:
        covariate = self.context.covariates.by_sample[test.variable]
        labels = (test.higher, test.lower) if is_categorical(covariate) else ("higher", "lower")
        if test.term == "interaction":
            if not (interaction := self.scores.find_interaction(covariate)):
                return None
            labels, (end, change) = interaction[:2], interaction[2:]
        elif not all(labels):
            return None
        first, second = self._make_groups(covariate, labels, as_changes=test.term == "interaction" and self.is_time)
        if test.term == "interaction":
            common, lagging = self.common_course, self._find_course(second)
            if common and lagging and common.peak != end and lagging.change / change > _CLEAR:
                text, contrasts = self._describe_common_course(common)  # both groups change, at different times
                return _Statement(f"{text}, and {test.direction}", contrasts)
            if self.is_time and self.has_courses:
                return self._describe_divergence(_Course(first, self.scores.start, end, change), second, max_ratio=1)
        # The scores lack the levels of a removed covariate, so its groups cannot be compared.
        return None if test.variable in self.context.covariates.removed else self._describe_groups(first, second)

    def _make_groups(self, covariate: pd.Series, extremes: Sequence[str], *, as_changes: bool) -> Iterator[_Group]:
        """Yield the group of each of two labels, joined by any other level whose mean scores are close to its own."""
        masks = split_samples(covariate)
        means = {label: self.scores.get_comparable_means(mask, as_changes=as_changes) for label, mask in masks.items()}

        def compute_distances(first: str, second: str) -> np.ndarray:
            return compute_means((means[first] - means[second]) ** 2, axis=1) ** 0.5

        limits = SLIGHT * compute_distances(*extremes)
        for extreme in extremes:
            labels = [
                label for label in masks if label == extreme or (compute_distances(label, extreme) < limits).all()
            ]
            listed = format_list(labels)
            if not is_categorical(covariate):
                name = f"{self.noun} with {listed} {covariate.name}"
            elif _CODE_LABEL.fullmatch(extreme):
                name = f"{self.noun} with {covariate.name} {listed}"
            else:
                name = f"{listed} {self.noun}"
            yield _Group(np.any([masks[label] for label in labels], axis=0), name)

    def _compute_changes(self, group: _Group, start: int) -> np.ndarray:
        """Return a group's mean change since `start`; 0 unless `observed` and `marginal` both show it clearly."""
        changes, marginal_changes = (
            _compute_clear_changes(scores[group.mask], start) for scores in (self.scores.observed, self.scores.marginal)
        )
        return np.where(changes * marginal_changes > 0, changes, 0)

    def _compute_following_share(self, course: _Course) -> float:
        """Return the share of the samples with both times whose `observed` and `marginal` scores follow `course`."""
        scores = np.array([self.scores.observed, self.scores.marginal])
        changes = (scores[..., course.peak] - scores[..., course.start]) * np.sign(course.change)
        changes = changes[:, ~np.isnan(changes[0])]
        if not changes.size:
            return 0.0
        return float((changes > SLIGHT * changes.mean(axis=1, keepdims=True)).all(axis=0).mean())

    def _find_course(self, group: _Group) -> _Course | None:
        if not (self.is_time and self.has_courses):
            return None
        start = find_start(self.scores.observed[group.mask])
        changes = self._compute_changes(group, start) * (np.arange(len(self.scores.times)) > start)
        peak = np.abs(changes).argmax()
        if abs(changes[peak]) <= self.min_change:
            return None
        earlier = changes[: peak + 1] / changes[peak]
        peak = earlier.argmin() if earlier.min() < -_CLEAR else peak
        return _Course(group, start, int(peak), changes[peak])

    def _is_transient(self, course: _Course) -> bool:
        """Return whether the course goes no further after its peak, and is then more than half undone."""
        later = self.scores.average_group(course.group.mask)[0, course.peak :] / course.change
        changes = self._compute_changes(course.group, course.peak)[course.peak :] / course.change
        return changes.min() < -_CLEAR and not (later > later[0]).any()

    def _describe_course(self, course: _Course, scope: str) -> _Statement:
        times = self.scores.times[course.start], self.scores.times[course.peak]
        start, end = (format_time_label(self.mode, time) for time in times)
        verb, opposite, extreme = ("rises", "falls", "peak") if course.change > 0 else ("falls", "rises", "minimum")
        if self._is_transient(course):
            later = self._compute_changes(course.group, course.start)[course.peak :] / course.change
            if later.min() < -1:
                last = format_time_label(self.mode, self.scores.times[course.peak + later.argmin()])
                opposite += f" well past its start by {last}"
            end = f"a {extreme} at {end}, then {opposite},"
        low, high = times if course.change > 0 else times[::-1]
        return _Statement(f"{verb} from {start} to {end} {scope}", [((course.group, high), (course.group, low))])

    def _describe_common_course(self, course: _Course) -> _Statement:
        scope = f"in most {self.noun}" if self.common_share >= _MAJORITY else "on average"
        if self.common_share == 1:
            is_measured = ~np.isnan(self.scores.observed[:, [course.start, course.peak]]).any(axis=1)
            scope = f"in all {self.noun}" if is_measured.all() else f"in all {is_measured.sum()} measured {self.noun}"
        return self._describe_course(course, scope)

    def _describe_overall(self) -> _Statement:
        if course := self.common_course:
            return self._describe_common_course(course)
        observed, times = self.scores.observed, self.scores.times
        if self.has_mean_profile and not self.is_time and len(times) > 1:
            means, marginal_means = self.scores.average_group(self.everyone.mask)
            highest, lowest = int(np.nanargmax(means)), int(np.nanargmin(means))
            if self._compute_changes(self.everyone, lowest)[highest] > self.min_change:
                high, low = (format_occasion(self.mode, times[index]) for index in (highest, lowest))
                text = f"highest {high}" if np.nanargmax(marginal_means) == highest else f"higher {high} than {low}"
                return _Statement(
                    f"is {text} on average", [((self.everyone, times[highest]), (self.everyone, times[lowest]))]
                )
        if self.has_courses and (effect := self.scores.condition_effect):
            text = f"is {'higher' if effect > 0 else 'lower'} for {self.scores.condition} than elsewhere, on average"
            here, elsewhere = (self.everyone, ""), (self.everyone, None)
            return _Statement(text, [(here, elsewhere) if effect > 0 else (elsewhere, here)])
        spreads = np.nan_to_num(compute_sds(observed))
        peak = times[spreads.argmax()] if spreads.min() < _CLEAR * spreads.max() else ""
        halves = split_samples(pd.Series(observed[:, spreads.argmax()] if peak else compute_means(observed, axis=1)))
        upper, lower = (
            _Group(halves["higher"], f"the upper half of {self.noun}"),
            _Group(halves["lower"], "the lower half"),
        )
        when = f", most {format_occasion(self.mode, peak)}" if peak else ""
        return _Statement(f"differs between {self.noun}{when}", [((upper, peak), (lower, peak))])

    def _describe_groups(self, first: _Group, second: _Group) -> _Statement | None:
        differences = self.scores.compare_groups(first.mask, second.mask)
        if not differences.any():
            return None
        largest = differences[np.abs(differences).argmax()]
        if largest < 0:
            first, second = second, first
        shape = differences / largest
        peak = self.scores.times[shape.argmax()]
        courses = [course for group in (first, second) if (course := self._find_course(group))]
        divergence, baseline = None, self.scores.baseline
        if main := max(courses, key=lambda course: abs(course.change), default=None):
            divergence = self._describe_divergence(main, second if main.group is first else first)
            # A difference that is clear from the start, or far exceeds the changes, is the main fact.
            may_diverge = shape[0] <= _CLEAR or shape.min() < -_CLEAR
            if divergence and may_diverge and abs(main.change) > _CLEAR * abs(largest):
                return divergence
        when = f" {format_occasion(self.mode, peak)}" if peak else " on average" * bool(self.mode)
        everywhere = " throughout" if self.is_time else f" in every {format_mode(self.mode)}"
        if peak and shape.min() > SLIGHT:
            when = everywhere if shape.min() > _CLEAR else f"{everywhere}, most{when}"
        elif shape.min() < -_CLEAR:
            when += f", and lower {format_occasion(self.mode, self.scores.times[shape.argmin()])}"
        elif (shape > _CLEAR).sum() > 1:
            when = f", most{when}"
        when += baseline and f", relative to {baseline}"
        higher = first.name.removesuffix(f" {self.noun}") if second.name.endswith(f" {self.noun}") else first.name
        higher = first.leading_name or higher
        statements = [
            _Statement(f"is higher in {higher} than in {second.name}{when}", [((first, peak), (second, peak))])
        ]
        if course := self.common_course:  # the larger of the two effects comes first
            change = (self.common_share < _MAJORITY and divergence) or self._describe_common_course(course)
            statements.insert(int(abs(course.change) < abs(largest)), change)
        return _Statement(", and ".join(statement.text for statement in statements), statements[0].contrasts)

    def _describe_divergence(self, course: _Course, other: _Group, max_ratio: float = 1 - SLIGHT) -> _Statement | None:
        """Describe a course, if the `other` group makes less than `max_ratio` of its change."""
        means = np.array([self.scores.average_group(group.mask) for group in (other, course.group)])
        other_changes, own_changes = means[..., course.peak] - means[..., course.start]
        ratios = other_changes / own_changes  # of the observed and the marginal scores
        if not (ratios[0] < max_ratio and 1 - ratios[1] > SLIGHT * (1 - ratios[0])):
            return None
        if abs(ratios[1]) <= SLIGHT:
            contrast = "with little change"
        elif ratios.min() > 0:
            contrast = "and less so"
        elif self._compute_changes(other, course.start)[course.peak] / course.change < 0:
            contrast = f"and {'falls' if course.change > 0 else 'rises'}"
            if self._is_transient(course):
                contrast += f" until {format_time_label(self.mode, self.scores.times[course.peak])}"
        else:
            contrast = "but not clearly"
        statement = self._describe_course(course, f"in {course.group.leading_name or course.group.name}")
        peak, is_lower = self.scores.times[course.peak], means[1, 0, course.peak] < means[0, 0, course.peak]
        higher, lower = (other, course.group) if is_lower else (course.group, other)
        contrasts = [*statement.contrasts, ((higher, peak), (lower, peak))]
        return _Statement(f"{statement.text}, {contrast} in {other.name}", contrasts)
