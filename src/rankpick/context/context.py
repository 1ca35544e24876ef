"""`Context`, and how it is read: metadata joined to the libraries, then the covariates and features of each block."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from rankpick.config.params import CPParams
from rankpick.config.settings import ContextSpec
from rankpick.context.covariates import (
    Covariates,
    find_confounding,
    get_other_modes,
    get_removed_names,
    is_categorical,
    make_layout,
    parse_covariates,
)
from rankpick.context.features import GeneSets, make_display_names, read_annotation, read_gene_sets
from rankpick.exceptions import InputError
from rankpick.io import BlockDataset, Dataset, get_blocks
from rankpick.io.blocks import get_subjects, unify_spellings
from rankpick.io.formats import get_source_name, read_frame
from rankpick.io.labels import LabelMatcher, choose_id_column, find_name, format_unmatched
from rankpick.io.libraries import pool_covariate
from rankpick.io.numerals import find_bins
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_count, format_quoted, suggest_name

_MIN_ANNOTATED_SHARE = 0.1
_ID_NAMES = ("sample", "id", "sample_id", "sample id", "sampleid", "sample-id", "#sampleid", "library")


@dataclass(frozen=True, repr=False)
class Context:
    """What is known about the samples and the features of one dataset.

    Attributes
    ----------
    dataset : Dataset
    layout : DataFrame of shape (n_libraries, 5)
        Each library's `sample` and `sample_index`, its `entry` on the sample mode, its `occasion` (the index of its
        time, or of its combination of other modes), and `measured`.
    covariates : Covariates
    confounded : dict of str to list of str
        For each tested or removed covariate, those that it is confounded with.
    annotation : DataFrame of shape (n_features, n_columns)
    names : Series of shape (n_features,)
        A display name for each feature.
    gene_sets : list
        The tested sets of each source.
    set_sizes : tuple of int
    notes : list of str
        What was read and what was skipped.
    findings : list of Finding
    sources : dict of str to str
        The SHA-256 of each file, by path.
    block_contexts : dict of str to Context
        For several data types, each block's own context. This one is then that of `dataset.subjects`.
    """

    dataset: Dataset
    layout: pd.DataFrame
    covariates: Covariates
    confounded: dict[str, list[str]]
    annotation: pd.DataFrame
    names: pd.Series
    gene_sets: list[GeneSets]
    set_sizes: tuple[int, int]
    notes: list[str]
    findings: list[Finding]
    sources: dict[str, str]
    block_contexts: dict[str, Context] = field(default_factory=dict)

    @property
    def blocks(self) -> dict[str, Context]:
        """The context of each block. Without blocks, `{"": self}`."""
        return self.block_contexts or {"": self}

    def __repr__(self) -> str:
        return "\n".join([*self.notes, *(finding.message for finding in self.findings)]) or "No covariates or sets."

    def get_library_covariate(self, name: str) -> pd.Series:
        """Return a covariate with a row per library, and NaN where the library is missing."""
        return self.covariates.get_library_values(name, self.layout)

    def get_groups(self, name: str | None = None) -> pd.Series:
        """Return each sample's category in the covariate `name`; by default its `group`, or else "all"."""
        by_sample, groups = self.covariates.by_sample, self.covariates.groups
        if pd.isna(name) or not name:
            return pd.Series("all", by_sample.index, name="", dtype="category") if groups is None else groups
        choices = {column: values for column, values in by_sample.items() if is_categorical(values)}
        if groups is not None:
            choices[groups.name] = groups
        if name not in choices:
            raise InputError(
                f"by: '{name}' is not a categorical covariate of the samples. {suggest_name(name, choices)}"
            )
        return choices[name]

    def require_dataset(self, dataset: Dataset | BlockDataset) -> None:
        """Raise `InputError` unless `dataset` has the labels and values that this context was loaded for."""
        own, dataset = self.dataset, get_subjects(dataset)
        if dataset is own:
            return
        differences = [f"modes ({format_quoted(dataset.modes)} and {format_quoted(own.modes)})"]
        if dataset.modes == own.modes:
            differences = [
                f"{mode} labels ({format_quoted(first, max_items=3)} and {format_quoted(second, max_items=3)})"
                for mode, first, second in zip(own.modes, dataset.labels, own.labels, strict=True)
                if first != second
            ]
        if not differences and not np.allclose(dataset.values, own.values, equal_nan=True):
            differences = ["values"]
        if differences:
            raise InputError(
                f"The model and the context belong to different datasets, which differ in their {differences[0]}. "
                "Use `load_context(model.dataset)`, or score other samples with `model.transform`."
            )


def load_context(dataset: Dataset | BlockDataset, params: ContextSpec | None = None, **keys: Any) -> Context:
    """Read the covariates, annotation and gene sets of a dataset.

    Parameters
    ----------
    dataset : Dataset or BlockDataset
        From `load` or `load_blocks`.
    params : ContextSpec, optional
        A run's parameters, which `keys` override.
    **keys
        `metadata`, `covariates`, `adjust`, `annotation`, `gene_sets` and `set_sizes`, as in a params file.
        A table may be a DataFrame, and `gene_sets` a mapping from each set's name to its members. With blocks,
        `annotation` and `gene_sets` apply to all of them, unless `params` gives them by block.

    Returns
    -------
    Context

    Raises
    ------
    InputError
        If a table cannot be read, or none of its labels matches the data.

    Examples
    --------
    >>> import numpy as np, rankpick
    >>> load_context(rankpick.load(np.ones((3, 4, 2)), groups=["wild", "wild", "mutant", "mutant"]))
    Covariates: group (2 categories).
    """
    blocks = get_blocks(dataset)
    block_params = params.get_blocks() if isinstance(params, CPParams) else {}
    specs = {name: _resolve_spec(block_params.get(name, params), keys) for name in blocks}
    readers = {name: _ContextReader(block, block.libraries.reset_index(drop=True)) for name, block in blocks.items()}
    for name, reader in readers.items():
        for source in specs[name].metadata:
            reader.add_metadata(source)
    if not isinstance(dataset, BlockDataset):
        return readers[""].make_context(specs[""])

    subject_texts = _share_subject_columns(dataset, readers)
    columns = [*dict.fromkeys(name for reader in readers.values() for name in reader.texts), "depth"]
    contexts = {}
    for name, reader in readers.items():
        own = [*reader.texts, *([] if reader.dataset.depth is None else ["depth"])]
        try:
            contexts[name] = reader.make_context(_restrict_spec(specs[name], own, columns))
        except InputError as error:
            raise InputError(f"blocks.{name}: {error}") from None
    # A covariate that only some blocks remove can still be tested through the others.
    removed = [
        name
        for name in dict.fromkeys([*dataset.subjects.libraries, dataset.subjects.group_name])
        if all(name in context.covariates.removed for context in contexts.values())
    ]
    subjects = replace(dataset.subjects, preprocess=dataset.subjects.preprocess.model_copy(update={"remove": removed}))
    spec = _restrict_spec(_resolve_spec(params, keys), list(subject_texts), columns)
    spec = spec.model_copy(update={"annotation": None, "gene_sets": []})
    joint = _ContextReader(subjects, subject_texts).make_context(spec)
    notes, findings, sources = list(joint.notes), list(joint.findings), dict[str, str]()
    for name, context in contexts.items():
        notes += [f"{name}: {note}" for note in context.notes if note not in joint.notes]
        findings += [
            replace(item, message=f"{name}: {item.message}") for item in context.findings if item not in joint.findings
        ]
        sources |= context.sources
    return replace(joint, notes=notes, findings=findings, sources=sources, block_contexts=contexts)


def _resolve_spec(params: ContextSpec | None, keys: dict[str, Any]) -> ContextSpec:
    return ContextSpec.parse({key: getattr(params, key, None) for key in ContextSpec.model_fields} | keys)


def _restrict_spec(spec: ContextSpec, own: list[str], columns: list[str]) -> ContextSpec:
    """Drop the names under `covariates` and `adjust` that are among all blocks' `columns` but not among `own`."""
    update = {
        key: [name for name in names if find_name(name, own) or not find_name(name, columns)]
        for key, names in {"covariates": spec.covariates, "adjust": spec.adjust}.items()
        if names is not None
    }
    return spec.model_copy(update=update)


def _share_subject_columns(dataset: BlockDataset, readers: dict[str, _ContextReader]) -> pd.DataFrame:
    """Return the columns that are constant within each subject, over all blocks, and write them to every reader."""
    entries = {name: dataset.entries[name][reader.layout.entry] for name, reader in readers.items()}
    stacked = pd.concat({name: readers[name].texts.set_axis(rows) for name, rows in entries.items()})
    by_entry = stacked.astype(object).apply(unify_spellings).groupby(level=1)
    shared = by_entry.first().loc[:, (by_entry.nunique() <= 1).all()]
    for name, rows in entries.items():
        readers[name].texts[list(shared)] = shared.iloc[rows].to_numpy()
    return shared


class _ContextReader:
    """Reads the context of one tensor. `texts` holds the covariates as text, with a row per library."""

    def __init__(self, dataset: Dataset, texts: pd.DataFrame) -> None:
        self.dataset, self.texts, self.layout = dataset, texts, make_layout(dataset)
        self.notes: list[str] = []
        self.findings: list[Finding] = []
        self.sources: dict[str, str] = {}

    def make_context(self, spec: ContextSpec) -> Context:
        dataset, layout, notes, findings, sources = self.dataset, self.layout, self.notes, self.findings, self.sources
        covariates, identifiers, covariate_notes = parse_covariates(self.texts, spec, dataset, layout)
        confounded, confounding_findings = find_confounding(covariates, identifiers, layout)
        notes += covariate_notes
        findings += confounding_findings

        features = pd.Index(dataset.labels[0], name=dataset.modes[0])
        annotation = pd.DataFrame(dataset.annotation, features)
        if spec.annotation:
            annotation = read_annotation(spec.annotation, features, sources)
            self._report_coverage(f"{get_source_name(spec.annotation.path)} describes", annotation.notna().any(axis=1))
        names = make_display_names(annotation, spec.annotation.name if spec.annotation else None)
        if spec.annotation and (names == features).all():
            notes.append(f"The features keep their ids: none of {format_quoted(annotation)} is known as a name.")

        gene_sets = [read_gene_sets(source, annotation, spec.set_sizes, sources) for source in spec.gene_sets]
        sizes = "{:,} to {:,} modelled features".format(*spec.set_sizes)
        for sets in gene_sets:
            self._report_coverage(f"The sets in {sets.source} hold", sets.background)
            if len(sets.names):
                notes.append(f"Only sets with {sizes} are tested: {len(sets.names):,} of {sets.total_count:,}.")
            else:
                count, advice = (
                    format_count(sets.total_count, "set"),
                    "Use broader or finer sets, or change `set_sizes`.",
                )
                message = f"None of the {count} in {sets.source} has {sizes}, so none is tested."
                findings.append(Finding("no_testable_sets", message, advice))
        return Context(
            dataset,
            layout,
            covariates,
            confounded,
            annotation,
            names,
            gene_sets,
            spec.set_sizes,
            notes,
            findings,
            sources,
        )

    def _report_coverage(self, prefix: str, is_covered: np.ndarray) -> None:
        coverage = f"{is_covered.sum():,} of the {len(is_covered):,} modelled features."
        if is_covered.mean() >= _MIN_ANNOTATED_SHARE:
            self.notes.append(f"{prefix} {coverage}")
        else:
            advice = f"Check that the file uses the data's ids, such as {format_quoted(self.dataset.labels[0][:3])}."
            self.findings.append(Finding("few_annotated", f"{prefix} only {coverage}", advice))

    def add_metadata(self, source: str | pd.DataFrame) -> None:
        """Add a table's columns to `texts`. They replace the data's own, except those that a fit depends on."""
        dataset, source_name, metadata = self.dataset, get_source_name(source), self._join_metadata(source)
        fixed = [*get_removed_names(dataset), dataset.independent_unit, dataset.groups and dataset.group_name]
        if ignored := [name for name in metadata if name in fixed]:
            self.notes.append(f"{format_quoted(ignored)} of {source_name} is not used, as the data have their own.")
        metadata = metadata.drop(columns=ignored)
        if replaced := [name for name in metadata if name in self.texts]:
            self.notes.append(
                f"{format_quoted(replaced)} is taken from {source_name}, and not from the data's own table."
            )
        self.texts = pd.concat([self.texts.drop(columns=replaced), metadata], axis=1)

    def _join_metadata(self, source: str | pd.DataFrame) -> pd.DataFrame:
        """Return a table's covariates as text, with a row per library."""
        dataset, layout = self.dataset, self.layout
        origin = source if isinstance(source, str) else "metadata"
        sample_mode = dataset.modes[dataset.sample_axis]
        id_names = [sample_mode, f"{sample_mode} id", f"{sample_mode}_id", *_ID_NAMES]
        frame = read_frame(source, [*dataset.modes[1:], *id_names], self.sources)
        id_column, ids = _find_id_column(origin, frame, id_names, dataset, layout)
        keys = {id_column: ids}
        if ids[layout.measured].is_unique:  # library ids need no further key
            frame = frame.drop(columns=list(_find_other_keys(frame, dataset, layout)))
        else:
            keys |= _find_other_keys(frame, dataset, layout)
        library_codes, row_codes, is_binned = pd.DataFrame(index=layout.index), pd.DataFrame(index=frame.index), False
        for column, labels in keys.items():
            matcher = LabelMatcher(labels.dropna().unique())
            library_codes[column], row_codes[column] = matcher.find(labels), matcher.find(frame[column])
            if (row_codes[column] < 0).all():  # the data may have bins where the table has exact times
                binned_labels = dataset.pipeline.training_labels.get(str(labels.name), ()) if dataset.pipeline else ()
                bins = find_bins(frame[column].fillna("").tolist(), matcher.labels, binned_labels)
                row_codes[column], is_binned = matcher.find(pd.Series(bins)), True
            if (row_codes[column] < 0).all():
                examples = format_unmatched(matcher.labels, frame[column].dropna(), "the file")
                raise InputError(
                    f"{origin}: no label in column '{column}' is in the data. {examples} Spell them alike."
                )
        used = (row_codes >= 0).all(axis=1)
        covariates = frame[used].drop(columns=list(keys))
        if covariates.columns.empty:
            raise InputError(f"{origin}: there is no covariate beside {format_quoted(keys)}. Add a column for each.")
        rows = covariates.groupby([row_codes[column][used] for column in keys])
        conflicts = rows.transform("nunique") > 1
        if conflicts.any(axis=None) and not is_binned:
            row, column = conflicts.stack().idxmax()
            raise InputError(
                f"{origin}: the rows for {format_quoted(frame.loc[row, list(keys)])} differ in '{column}'. "
                "Keep one row for each, or tell them apart with a column named "
                f"{format_quoted([*get_other_modes(dataset), 'replicate'])}."
            )
        pooled = rows.first()
        for name in covariates.columns[conflicts.any()]:
            pooled[name] = pool_covariate(covariates[name], rows.ngroup().to_numpy())
        library_keys = library_codes.set_index(list(keys)).index
        unmatched = layout.measured & ~library_keys.isin(pooled.index)
        if unmatched.any():
            library_labels = pd.DataFrame(keys)[unmatched].fillna("").agg(" / ".join, axis=1).unique()
            row_labels = [" / ".join(row) for row in frame.loc[~used, list(keys)].dropna().to_numpy()]
            count = f"{unmatched.sum():,} of {format_count(layout.measured.sum(), 'library', 'libraries')}"
            message = f"{get_source_name(source)} has no row for {count}, so its covariates are tested without them."
            advice = f"{format_unmatched(library_labels, row_labels, 'the file')} Check their spelling."
            self.findings.append(Finding("unmatched_labels", message, advice, "caution"))
        return pooled.reindex(library_keys).reset_index(drop=True)


def _find_other_keys(frame: pd.DataFrame, dataset: Dataset, layout: pd.DataFrame) -> dict[str, pd.Series]:
    """Map the table's time and replicate columns to the libraries' own labels."""
    names = list(frame.columns)
    labels = {mode: pd.Series(dataset.libraries.index.get_level_values(mode)) for mode in get_other_modes(dataset)}
    if dataset.replicates:
        labels["replicate"] = pd.Series(np.array(dataset.replicates)[layout.entry])
    return {names[index]: values for name, values in labels.items() for index in find_name(name, names)[:1]}


def _find_id_column(
    origin: str, frame: pd.DataFrame, id_names: list[str], dataset: Dataset, layout: pd.DataFrame
) -> tuple[str, pd.Series]:
    """Return the first column that holds sample or library ids, and each library's id of that kind."""
    names, mode = list(frame.columns), dataset.modes[dataset.sample_axis]
    id_kinds = [layout["sample"], dataset.library_names.reset_index(drop=True)]
    likely = [names[index] for name in id_names for index in find_name(name, names)]
    # Integers match by chance, so a column of them must be named as an id, or come first.
    textual = [name for name in names if frame[name].str.contains(r"[^\d.,]").any()]
    for column in dict.fromkeys([*likely, names[0], *textual]):
        counts = [LabelMatcher(ids.dropna().unique()).count_matches(frame[column]) for ids in id_kinds]
        if any(counts):
            ids = id_kinds[0 if find_name(mode, [column]) and counts[0] else int(np.argmax(counts))]
            matcher, other_keys = LabelMatcher(ids.dropna().unique()), _find_other_keys(frame, dataset, layout)
            count = matcher.count_matches(frame[column])
            tied = [name for name in names if name not in other_keys and matcher.count_matches(frame[name]) == count]
            matches = {names.index(name): matcher.find_sampled(frame[name]) for name in [column, *tied]}
            return names[choose_id_column(matches, names, [mode], origin)], ids
    column = [*likely, names[0]][0]
    examples = format_unmatched(dataset.samples, frame[column].dropna(), f"its column '{column}'")
    raise InputError(f"{origin}: no row names a {mode} of the data. {examples} Spell them alike, in a column '{mode}'.")
