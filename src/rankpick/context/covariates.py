"""Covariates: their conversion from text to numbers or categories, and their confounding with each other."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
import pandas as pd
import pyarrow as pa

from rankpick.config.settings import ContextSpec
from rankpick.context.permutation import divide_or_zero
from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.io.labels import make_sort_keys, normalize_case, require_name
from rankpick.io.numerals import NumberFormatError, is_missing_text, parse_numbers, parse_quantities
from rankpick.preprocessing.nuisance import find_numeric_effects, parse_numeric_column
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_list, format_quoted

MIN_SAMPLE_COUNT = 4
_MIN_DATE_COUNT = 8  # fewer distinct dates are batches
_ID_NAME = re.compile(r"(?i:(^|[\W_]|sample|subject|study|patient|participant)id)$|[a-z]I[Dd]$")
_GENOTYPE = re.compile(r"(?:([a-z])/?\1)+", re.IGNORECASE)  # AA, Aa and aa differ
_NUMERAL = r"(?!\d{1,2}\.\d{1,2}\.\d+$)[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?"  # but not 31.01.2024
_CODE_NAME = re.compile(r"(batch|plate|lane|run|flowcell|cage|tank|block|site|group|arm|cohort)([\W_]*(id|no))?", re.I)
# Matched against the lower-case words of a column name.
_PERSONAL_NAME = re.compile(
    r"\b(mrn|ssn|dob|zip|initials|passport|(sur|fore)name|e ?mail|(tele)?phone|fax|address|street|birthday"
    r"|(zip|post|postal) ?code|(nhs|chi|hospital|record|chart|insurance|account) ?(number|no|id)|medical ?record"
    r"|social ?security|(first|last|full|given|family|maiden|patient|participant|subject|donor) ?name"
    r"|(birth|death|admission|discharge) ?date|date ?(of)? ?(birth|death|admission|discharge))\b|^name$"
)
_EMAIL_ADDRESS = r"[^@\s]+@[^@\s]+\.[A-Za-z]+"
_CONFOUNDED_R2 = 0.6  # adjusted R² of one covariate on another; a correlation of about 0.8
_BATCH_R2, _BATCH_ADJUSTED_R2 = 0.5, 0.25  # of a covariate on a removed batch
_MAX_CHANCE_NESTING = 0.05
_SAME_AT_EACH_TIME = "the same for all samples at each time"


@dataclass(frozen=True, repr=False)
class Covariates:
    """The covariates of a dataset. Columns are floats or Categoricals, with NaN for a missing value.

    Attributes
    ----------
    by_sample : DataFrame of shape (n_samples, n_sample_covariates)
    by_library : DataFrame of shape (n_libraries, n_library_covariates)
        The covariates that vary within a sample, indexed like `dataset.libraries`.
    tested, removed, adjusted : list of str
        The columns that are tested, that preprocessing removes, and that every test is adjusted for.
    removed_with_time : list of str
        The columns of `removed` that are the same for all samples at each time.
    interacting : list of str
        The columns of `by_sample` that are tested × time. Removal leaves that interaction in the data.
    groups : Series of shape (n_samples,) or None
        The dataset's `group`.
    units : ndarray of shape (n_samples,)
        The code of each sample's independent unit.
    """

    by_sample: pd.DataFrame
    by_library: pd.DataFrame
    tested: list[str]
    removed: list[str]
    adjusted: list[str]
    removed_with_time: list[str]
    interacting: list[str]
    groups: pd.Series | None
    units: np.ndarray

    def get_column(self, name: str) -> pd.Series:
        """Return a column of `by_sample` or of `by_library`."""
        return self.by_library[name] if name in self.by_library else self.by_sample[name]

    def get_library_values(self, name: str, layout: pd.DataFrame) -> pd.Series:
        """Return a covariate of either kind with a row per library, and NaN where the library is missing."""
        rows = layout.index if name in self.by_library else layout.sample_index
        return pd.Series(
            self.get_column(name).array.take(np.where(layout.measured, rows, -1), allow_fill=True), name=name
        )


def get_other_modes(dataset: Dataset) -> list[str]:
    """Return the names of the modes that are neither the features nor the samples."""
    return [mode for axis, mode in enumerate(dataset.modes) if axis not in (0, dataset.sample_axis)]


def get_course_mode(dataset: Dataset) -> str:
    """Return the mode that courses run along: the time mode, or else the first other mode, or else ""."""
    if dataset.time_axis in (None, 0, dataset.sample_axis):
        return next(iter(get_other_modes(dataset)), "")
    return dataset.modes[dataset.time_axis]


def make_layout(dataset: Dataset) -> pd.DataFrame:
    """Return `Context.layout`."""
    shape, axis = dataset.values.shape[1:], dataset.sample_axis - 1
    indices = list(np.indices(shape).reshape(len(shape), -1))
    entries = indices.pop(axis)
    samples = np.array(dataset.samples, dtype=object)
    layout = pd.DataFrame({"sample": samples[entries], "sample_index": pd.factorize(samples)[0][entries]})
    occasions = np.ravel_multi_index(tuple(indices), shape[:axis] + shape[axis + 1 :]) if indices else 0
    return layout.assign(entry=entries, occasion=occasions, measured=~np.isnan(dataset.values).all(axis=0).ravel())


def is_categorical(covariate: pd.Series) -> bool:
    """Return whether a covariate holds categories rather than numbers."""
    return isinstance(covariate.dtype, pd.CategoricalDtype)


def encode_covariate(covariate: pd.Series, *, ranked: bool = True) -> np.ndarray:
    """Return rows × columns: category indicators, or the numbers or their ranks. Missing rows are NaN."""
    if is_categorical(covariate):
        design = covariate.cat.codes.to_numpy()[:, None] == np.arange(len(covariate.cat.categories))
    else:
        design = (covariate.rank() if ranked else covariate).to_numpy()[:, None]
    return np.where(covariate.isna().to_numpy()[:, None], np.nan, design)


def get_removed_names(dataset: Dataset) -> list[str]:
    """Return the columns whose effects preprocessing removes."""
    names = [*dataset.preprocess.remove, *(["group"] if dataset.preprocess.center == "group" else [])]
    return list(dict.fromkeys(dataset.group_name if name == "group" and dataset.groups else name for name in names))


def parse_covariates(
    texts: pd.DataFrame, spec: ContextSpec, dataset: Dataset, layout: pd.DataFrame
) -> tuple[Covariates, dict[str, pd.Series], list[str]]:
    """Parse `texts` (a row per library). Also return the per-sample identifier columns that were skipped, and notes."""
    texts, removed, is_listed = texts.copy(), get_removed_names(dataset), spec.covariates is not None
    samples = pd.Index(list(dict.fromkeys(dataset.samples)), name=dataset.modes[dataset.sample_axis])
    entries, groups = layout.groupby("sample_index").entry.first().to_numpy(), None
    if dataset.groups:
        texts = texts.drop(columns=dataset.group_name, errors="ignore")
        texts.insert(0, dataset.group_name, np.array(dataset.groups)[layout.entry])
        groups = _parse_categories(pd.Series(np.array(dataset.groups)[entries], samples, name=dataset.group_name))
    names = list(texts)
    if dataset.depth is not None and "depth" not in texts:
        texts["depth"] = pd.Series(dataset.depth.ravel()).astype(str)
    if spec.covariates is not None:
        names = _resolve_names("covariates", spec.covariates, list(texts), dataset)
    adjusted = [name for name in _resolve_names("adjust", spec.adjust, list(texts), dataset) if name not in removed]
    requested = [*removed, *adjusted, dataset.group_name, *(names if is_listed else [])]
    personal = [name for name in names if name not in requested and _is_personal(name, texts[name])]
    skipped = {name: "the independent unit" for name in names if name == dataset.independent_unit}
    names = [name for name in names if name not in (*personal, *skipped)]

    by_sample: dict[str, pd.Series] = {}
    by_library: dict[str, pd.Series] = {}
    identifiers: dict[str, pd.Series] = {}
    notes: list[str] = []
    removed_numbers = find_numeric_effects(dataset)
    for name in dict.fromkeys([*(name for name in names if name not in removed), *adjusted, *removed]):
        text = texts[name].where(layout.measured).astype(object)
        if name in removed_numbers:
            values = pd.Series(parse_numeric_column(text), text.index)
        elif name in (*removed, dataset.group_name):
            values = _parse_categories(text)
        else:
            values = _parse_column(name, text, notes)
        per_sample = values.groupby(layout.sample_index)
        varies = (per_sample.nunique() > 1).any()
        column = values if varies else per_sample.first().set_axis(samples)
        if reason := _explain_unusable(name, column, values, layout, is_listed or name in adjusted):
            skipped[name] = reason
        if reason and name in adjusted:
            raise InputError(f"adjust: no test can be adjusted for '{name}' ({reason}). Remove it from `adjust`.")
        if not reason or name in removed:
            (by_library if varies else by_sample)[name] = column
        elif reason.endswith("identifier") and not varies:
            identifiers[name] = column.astype("category")

    usable = [name for name in names if name not in skipped]
    covariates = Covariates(
        by_sample=pd.DataFrame(by_sample, samples),
        by_library=pd.DataFrame(by_library, layout.index).set_axis(dataset.libraries.index),
        tested=[name for name in usable if name not in removed],
        removed=removed,
        adjusted=adjusted,
        removed_with_time=[name for name in removed if skipped.get(name) == _SAME_AT_EACH_TIME],
        interacting=[name for name in usable if name in by_sample],
        groups=groups,
        units=pd.factorize(np.array(dataset.units, dtype=object))[0][entries],
    )
    lists = {
        "Covariates": [_describe_covariate(name, covariates) for name in covariates.tested],
        "Every test is adjusted for": adjusted,
        "Removed before the fit, so no main effect is tested": removed,
        "Not tested": [f"{name} ({reason})" for name, reason in skipped.items() if name not in removed],
        "Left out because they may identify people, unless `covariates` lists them": personal,
    }
    summaries = [f"{title}: {format_list(items, max_items=20)}." for title, items in lists.items() if items]
    return covariates, identifiers, summaries + notes


def _describe_covariate(name: str, covariates: Covariates) -> str:
    column = covariates.get_column(name)
    kind = f"{column.nunique()} categories" if is_categorical(column) else "numbers"
    return f"{name} ({kind}, varying within samples)" if name in covariates.by_library else f"{name} ({kind})"


def _resolve_names(key: str, requested: Sequence[str], names: list[str], dataset: Dataset) -> list[str]:
    """Return the column that each name listed under the parameter `key` refers to."""
    if requested and not names:
        raise InputError(
            f"{key}: the data have no column {format_quoted(requested)}. Give a file of them as `metadata`."
        )
    if dataset.groups and "group" not in names:
        requested = [dataset.group_name if name == "group" else name for name in requested]
    return list(dict.fromkeys(names[require_name(name, names, f"{key}: there is no column")] for name in requested))


def _is_personal(name: str, text: pd.Series) -> bool:
    """Return whether a column's name or values suggest that it identifies people."""
    words = " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return bool(_PERSONAL_NAME.search(words) or text.dropna().astype(str).str.fullmatch(_EMAIL_ADDRESS).any())


def _normalize_category(label: str) -> str:
    return label if _GENOTYPE.fullmatch(label) else " ".join(normalize_case(label).split())


def _parse_categories(text: pd.Series) -> pd.Series:
    """Merge spellings that differ only in case, under the most frequent one.

    Categories are in natural order, unless three or more words each label one contiguous run of rows.
    """
    counts = Counter(text.dropna())
    spellings = {_normalize_category(label): label for label in sorted(counts, key=lambda key: (counts[key], key))}
    labels = list(spellings.values())
    levels = [label for _, label in sorted(zip(make_sort_keys(labels), labels, strict=True))]
    merged = text.map({label: spellings[_normalize_category(label)] for label in counts})
    runs = [label for label, _ in groupby(merged.dropna())]
    if len(runs) == len(levels) > 2 and not re.search(r"\d", "".join(levels)):
        levels = runs
    return merged.astype(pd.CategoricalDtype(levels))


def _parse_column(name: str, text: pd.Series, notes: list[str]) -> pd.Series:
    """Return numbers if the column has three or more distinct ones and little else, and otherwise categories."""
    text = text.mask(text.isin([label for label in text.dropna().unique() if is_missing_text(label)]))
    distinct = pd.Series(text.dropna().unique(), dtype=object)
    normalized = distinct.str.normalize("NFKC")
    numeric = normalized[normalized.str.fullmatch(_NUMERAL).astype(bool)]
    if numeric.empty and len(distinct) >= _MIN_DATE_COUNT and distinct.str.match(r"\d").all():
        quantities = parse_quantities(distinct.tolist())  # dates, or numbers with a unit
        if quantities is not None:
            return text.map(dict(zip(distinct, quantities, strict=True))).astype(float)
    if len(numeric) < 3 or len(numeric) <= 2 * len(distinct) / 3 or _CODE_NAME.fullmatch(name):
        return _parse_categories(text)
    try:
        numbers = parse_numbers(pa.chunked_array([numeric.tolist()], pa.string()), None, trust_points=True)
    except NumberFormatError as error:
        notes.append(
            f"The numbers in {name} are ambiguous, as in {format_quoted(numeric[error.mask], max_items=2)}, "
            "so it is not used. Write them with decimal points and no thousands separators."
        )
        return pd.Series(np.nan, text.index)
    if len(numeric) < len(distinct):
        examples = format_quoted(distinct.drop(numeric.index), max_items=5)
        notes.append(f"In {name}, values that are not numbers count as missing: {examples}.")
    return text.map(dict(zip(distinct[numeric.index], numbers, strict=True))).astype(float)


def _explain_unusable(
    name: str, column: pd.Series, library_values: pd.Series, layout: pd.DataFrame, is_listed: bool
) -> str:
    """Return why a covariate cannot be tested, or "". `column` is `library_values` if it varies within samples."""
    known, counts = library_values.notna(), column.value_counts()
    if len(counts) < 2:
        return "constant" if len(counts) else "no values"
    singleton_share = (counts == 1).sum() / counts.sum()
    if singleton_share == 1 if is_categorical(column) else not is_listed and _ID_NAME.search(name):
        return "an identifier"
    if not is_listed and is_categorical(column) and singleton_share > 0.5:
        return "nearly an identifier"
    if layout["sample"][known].nunique() < MIN_SAMPLE_COUNT:
        return f"known for fewer than {MIN_SAMPLE_COUNT} samples"
    if column is library_values:
        design = pd.DataFrame(encode_covariate(library_values))[known]
        visits = design.groupby([layout.occasion, layout["sample"]]).mean()
        if np.allclose(visits, visits.groupby(level=0).transform("mean")):
            return _SAME_AT_EACH_TIME
    return ""


def _compute_r2(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the R² and adjusted R² of each covariate (row) on each other (column), where both are known."""
    designs = [encode_covariate(column) for _, column in table.items()]
    starts = np.cumsum([0, *(design.shape[1] for design in designs)])[:-1]
    responses = np.hstack([np.empty((len(table), 0)), *designs])
    known, responses = 1.0 - np.isnan(responses), np.nan_to_num(responses)
    squares = responses**2
    r2, adjusted_r2 = np.zeros((2, len(designs), len(designs)))
    for index, (name, design) in enumerate(zip(table, map(np.nan_to_num, designs), strict=True)):
        rows = known[:, starts[index]]
        counts, sums, design_sums = rows @ known, rows @ responses, design.T @ known
        means, norms = divide_or_zero(sums, counts), design.T**2 @ known
        # Indicators are orthogonal and span the intercept, so only a number needs centering.
        if not is_categorical(table[name]):
            norms -= divide_or_zero(design_sums**2, counts)
        explained = divide_or_zero((design.T @ responses - design_sums * means) ** 2, norms).sum(axis=0)
        totals = np.add.reduceat(rows @ squares - sums * means, starts)
        r2[:, index] = divide_or_zero(np.add.reduceat(explained, starts), totals)
        total_df = counts[starts] - 1
        error_df = total_df - (norms[:, starts] > 1e-9).sum(axis=0) + is_categorical(table[name])
        adjusted_r2[:, index] = (1 - (1 - r2[:, index]) * divide_or_zero(total_df, error_df)) * (error_df > 0)
    return pd.DataFrame(r2, table.columns, table.columns), pd.DataFrame(adjusted_r2, table.columns, table.columns)


def _is_nested(inner: pd.Series, outer: pd.Series) -> bool:
    """Return whether `inner` subdivides the categories of `outer`, with more repeats than chance would align."""
    inner_codes, outer_codes = inner.cat.codes.to_numpy(), outer.cat.codes.to_numpy()
    known = (inner_codes >= 0) & (outer_codes >= 0)
    inner_codes, outer_codes = inner_codes[known], outer_codes[known]
    inner_count, outer_sizes = len(set(inner_codes)), np.unique_counts(outer_codes).counts
    if inner_count < 2 * len(outer_sizes) or len(set(zip(inner_codes, outer_codes, strict=True))) > inner_count:
        return False
    agreement = ((outer_sizes / known.sum()) ** 2).sum()
    return bool(agreement ** (known.sum() - inner_count) < _MAX_CHANCE_NESTING)


def find_confounding(
    covariates: Covariates, identifiers: dict[str, pd.Series], layout: pd.DataFrame
) -> tuple[dict[str, list[str]], list[Finding]]:
    """Return `Context.confounded`, and findings on nested and confounded covariates. `identifiers` may be nested."""
    tested, by_sample = covariates.tested, covariates.by_sample
    names = [*by_sample, *covariates.by_library]
    r2, adjusted_r2 = _compute_r2(pd.DataFrame({name: covariates.get_library_values(name, layout) for name in names}))
    of_samples = np.s_[: by_sample.shape[1], : by_sample.shape[1]]
    r2.iloc[of_samples], adjusted_r2.iloc[of_samples] = _compute_r2(by_sample)

    categories = {name: column for name, column in by_sample.filter(tested).items() if is_categorical(column)}
    nested = [
        (inner, outer)
        for inner, column in (categories | identifiers).items()
        for outer in (categories if inner in identifiers else r2.index[r2[inner] > 0.99])
        if outer in categories and _is_nested(column, categories[outer])
    ]
    has_units = len(set(covariates.units)) < len(covariates.units)
    findings = [_make_nested_finding(nested)] if nested and not has_units else []

    partners: dict[str, list[str]] = {name: [] for name in [*tested, *covariates.removed]}
    is_explained, pairs = adjusted_r2.loc[tested, tested].to_numpy() >= _CONFOUNDED_R2, []
    for first, second in np.array(tested, dtype=object)[np.argwhere(np.triu(is_explained | is_explained.T, 1))]:
        if (first, second) not in nested and (second, first) not in nested:
            partners[first].append(second)
            partners[second].append(first)
            pairs.append(f"{first} with {second}")
    if pairs:
        message = (
            f"Some covariates are confounded: {format_list(pairs)}. "
            "A component that is associated with one of a pair may owe that to the other."
        )
        findings.append(Finding("confounded", message, severity="caution"))
    for name, batch in product(tested, covariates.removed):
        if r2.at[name, batch] >= _BATCH_R2 or adjusted_r2.at[name, batch] >= _BATCH_ADJUSTED_R2:
            partners[name].append(batch)
            partners[batch].append(name)
            findings.append(_make_batch_finding(name, batch, r2.at[name, batch]))
    for batch in covariates.removed_with_time:
        message = (
            f"{batch} is {_SAME_AT_EACH_TIME}, so its removal also removes changes that the samples share. "
            "Only differences between samples are described."
        )
        findings.append(
            Finding("removed_with_batch", message, f"To see the changes, do not remove {batch}.", "caution")
        )
    return partners, findings


def _make_nested_finding(nested: list[tuple[str, str]]) -> Finding:
    unit = nested[0][0]
    outer = format_list([outer for inner, outer in nested if inner == unit])
    message = (
        f"{unit} is nested in {outer}: samples that share a value of {unit} are counted as independent. "
        f"If they are clones, lines or repeated draws, the p-values for {outer} are too small."
    )
    return Finding("nested", message, f"In that case, set `independent_unit: {unit}` under `data`.", "caution")


def _make_batch_finding(name: str, batch: str, r2: float) -> Finding:
    if r2 >= 1 - 1e-9:
        message = (
            f"The removal of {batch} also removes the differences in {name}, because {name} does not vary "
            f"within any {batch}. This analysis can neither show nor rule out an effect of {name}."
        )
    else:
        message = (
            f"The removal of {batch} also removes part of any effect of {name}, because {batch} accounts for "
            f"{r2:.0%} of the variation in {name}. The lack of an association with {name} means little."
        )
    return Finding("removed_with_batch", message, f"To study {name}, run again without removing {batch}.", "caution")
