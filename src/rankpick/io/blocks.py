"""Several datasets on the same subjects, joined by label."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np
import pandas as pd

from rankpick.exceptions import InputError
from rankpick.io.dataset import Dataset
from rankpick.io.labels import LabelMatcher, format_unmatched, normalize_label
from rankpick.utils.text import format_quoted

_MIN_SHARED_SUBJECTS = 3


@dataclass(frozen=True, repr=False)
class BlockDataset:
    """Several data types on the same subjects, as `load_blocks` returns them. No array spans two blocks.

    Attributes
    ----------
    blocks : dict of str to Dataset
        Sorted by name. Each has only its own subjects, with the covariates of all blocks. A matrix has two modes.
    subjects : Dataset of shape (n_blocks, n_entries)
        The union of the subjects, with their groups, units and covariates. Its values count measured libraries, and
        are NaN where a block lacks a subject.
    weights : dict of str to float
        Multiplies each block's automatic weight.
    """

    blocks: dict[str, Dataset]
    subjects: Dataset
    weights: dict[str, float]

    sample_axis = 1

    def __repr__(self) -> str:
        lines = [f"  {name}: {dataset!r}" for name, dataset in self.blocks.items()]
        return "\n".join([f"<BlockDataset: {len(self.samples)} {self.modes[1]}>", *lines])

    @cached_property
    def entries(self) -> dict[str, np.ndarray]:
        """For each block, the indices of its sample entries in `subjects`."""
        union = pd.Index(self.subjects.labels[1])
        return {name: union.get_indexer(block.labels[block.sample_axis]) for name, block in self.blocks.items()}

    @property
    def modes(self) -> tuple[str, ...]:
        """The features, the samples, then the other modes, named as in the first block that has them."""
        by_block = [[block.modes[axis] for axis in get_factor_axes(block)] for block in self.blocks.values()]
        features, *others = (list(filter(None, names)) for names in zip_longest(*by_block))
        return features[0] if len(set(features)) == 1 else "feature", *(names[0] for names in others)

    @property
    def labels(self) -> tuple[tuple[str, ...], ...]:
        """For each of `modes`, the blocks' labels concatenated. For the samples, their union."""
        by_block = [[block.labels[axis] for axis in get_factor_axes(block)] for block in self.blocks.values()]
        features, _, *others = (sum(labels, ()) for labels in zip_longest(*by_block, fillvalue=()))
        return features, self.subjects.labels[1], *others

    @property
    def samples(self) -> tuple[str, ...]:
        """The sample of each entry of `subjects`."""
        return self.subjects.samples

    @property
    def groups(self) -> tuple[str, ...] | None:
        """The group of each entry of `subjects`, or None."""
        return self.subjects.groups

    @property
    def units(self) -> tuple[str, ...]:
        """The independent unit of each entry of `subjects`."""
        return self.subjects.units

    @property
    def sources(self) -> dict[str, str]:
        """The SHA-256 digest of each input file, by path."""
        return {path: digest for block in self.blocks.values() for path, digest in block.sources.items()}

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes of all blocks, each after its block's name."""
        return tuple(f"{name}: {note}" for name, block in self.blocks.items() for note in block.notes)

    @property
    def overlap(self) -> pd.DataFrame:
        """A row for each combination of blocks that occurs: a boolean column per block, then its subject `count`."""
        is_measured = pd.DataFrame(~np.isnan(self.subjects.values.T), columns=list(self.blocks))
        counts = is_measured.groupby(np.array(self.samples)).any().value_counts()
        return counts.reset_index(allow_duplicates=True)


def get_blocks(dataset: Dataset | BlockDataset) -> dict[str, Dataset]:
    """Return the blocks by name. A `Dataset` is one block whose name is the empty string."""
    return dataset.blocks if isinstance(dataset, BlockDataset) else {"": dataset}


def get_subjects(dataset: Dataset | BlockDataset) -> Dataset:
    """Return the dataset whose sample axis has every subject: `dataset.subjects`, or a `Dataset` itself."""
    return dataset.subjects if isinstance(dataset, BlockDataset) else dataset


def get_factor_axes(dataset: Dataset | BlockDataset) -> list[int]:
    """Return the axes of `dataset` in the order features, samples, other modes."""
    return list(dict.fromkeys([0, dataset.sample_axis, *range(len(dataset.modes))]))


def _respell(labels: tuple[str, ...], known: list[str], name: str) -> tuple[str, ...]:
    """Return `labels` in the spelling of `known`, to which the new ones are appended."""
    distinct = list(dict.fromkeys(labels))
    indices = LabelMatcher(known).find(distinct, f"blocks.{name}")
    spellings = {label: known[index] if index >= 0 else label for label, index in zip(distinct, indices, strict=True)}
    known += [label for label, index in zip(distinct, indices, strict=True) if index < 0]
    return tuple(spellings[label] for label in labels)


def _require_overlap(blocks: dict[str, Dataset]) -> None:
    """Raise InputError unless shared subjects link all blocks, directly or through other blocks."""
    first, *pending = blocks
    linked = set(blocks[first].samples)
    while pending:
        name = max(pending, key=lambda name: len(linked.intersection(blocks[name].samples)))
        if (count := len(linked.intersection(blocks[name].samples))) < _MIN_SHARED_SUBJECTS:
            examples = format_unmatched(sorted(linked), blocks[name].samples, name)
            raise InputError(
                f"blocks.{name} shares {count} subjects with {format_quoted(sorted(blocks.keys() - pending))}, and "
                f"needs at least {_MIN_SHARED_SUBJECTS}. {examples} "
                "Spell them alike, and check that the second of `modes` is the subject in every block."
            )
        linked.update(blocks[name].samples)
        pending.remove(name)


def unify_spellings(stacked: pd.Series) -> pd.Series:
    """Give each value its first spelling, unless one block has several. The first index level is the block."""
    keys = stacked.fillna("").map(normalize_label).to_numpy()
    counts = stacked.groupby([stacked.index.get_level_values(0), keys]).transform("nunique")
    return stacked.where(counts.groupby(keys).transform("max") > 1, stacked.groupby(keys).transform("first"))


def _merge_by_key(columns: Mapping[str, pd.Series], covariate: str) -> pd.Series:
    """Merge the blocks' text columns by their index. Raises InputError if two blocks disagree."""
    stacked = pd.concat({name: column.dropna() for name, column in columns.items()})
    is_conflict = stacked.map(normalize_label).groupby(level=1).transform("nunique") > 1
    if is_conflict.any():
        key = is_conflict.idxmax()[1]
        values = " but ".join(f"'{value}' in {name}" for name, value in stacked.xs(key, level=1).items())
        raise InputError(
            f"blocks: '{covariate}' of {key} is {values}. Covariates with one name are merged: correct the value, or "
            "rename the column in one block's table."
        )
    return unify_spellings(stacked).groupby(level=1).first()


def _merge_covariates(blocks: dict[str, Dataset]) -> tuple[pd.DataFrame, dict[str, Dataset]]:
    """Return the covariates that are constant within every entry, and the blocks with all merged covariates."""
    tables, entries, known = {}, {}, defaultdict[int, list[str]](list)
    for name, block in blocks.items():
        labels = block.libraries.index.to_frame(index=False).iloc[:, [axis - 1 for axis in get_factor_axes(block)[1:]]]
        keys = [_respell(tuple(labels[mode]), known[position], name) for position, mode in enumerate(labels)]
        tables[name] = block.libraries.set_axis(list(map(" / ".join, zip(*keys, strict=True))))
        entries[name] = labels.iloc[:, 0].to_numpy()
    by_entry = {}
    for covariate in dict.fromkeys(column for table in tables.values() for column in table):
        columns = {name: table[covariate] for name, table in tables.items() if covariate in table}
        grouped = {name: column.groupby(entries[name]) for name, column in columns.items()}
        if is_by_entry := all(groups.nunique().max() <= 1 for groups in grouped.values()):
            columns = {name: groups.first() for name, groups in grouped.items()}
        merged = _merge_by_key(columns, covariate)
        if is_by_entry:
            by_entry[covariate] = merged
        for name, table in tables.items():
            values = merged.reindex(entries[name] if is_by_entry else table.index)
            if values.notna().any() and covariate not in blocks[name].modes:
                table[covariate] = values.to_numpy()
    blocks = {name: replace(blocks[name], covariates=table.reset_index(drop=True)) for name, table in tables.items()}
    return pd.DataFrame(by_entry), blocks


def _get_common_value(values: list[str | None], key: str) -> str | None:
    if len(distinct := sorted(set(filter(None, values)))) > 1:
        raise InputError(f"blocks: `{key}` must name the same column in every block, not {format_quoted(distinct)}.")
    return distinct[0] if distinct else None


def _make_subjects(blocks: dict[str, Dataset], entries: list[str], covariates: pd.DataFrame) -> Dataset:
    """Build `BlockDataset.subjects`. `covariates` is indexed by `entries`."""
    first, counts = next(iter(blocks.values())), np.full((len(blocks), len(entries)), np.nan)
    for row, block in zip(counts, blocks.values(), strict=True):
        is_measured = ~np.isnan(block.values).all(axis=0)
        by_entry = np.moveaxis(is_measured, block.sample_axis - 1, 0).reshape(len(block.samples), -1).sum(axis=1)
        row[pd.Index(entries).get_indexer(block.labels[block.sample_axis])] = by_entry
    samples, replicates, groups = (
        _merge_by_key({name: block.sample_table[key] for name, block in blocks.items()}, key).reindex(entries)
        for key in ("sample", "replicate", "group")
    )
    group_name = _get_common_value([block.group_name for block in blocks.values() if block.groups], "group")
    unit = _get_common_value([block.independent_unit for block in blocks.values()], "independent_unit")
    if group_name and group_name in covariates:
        groups = _merge_by_key({"`group`": groups, "a table": covariates[group_name]}, group_name).reindex(entries)
    for column, labels in ((group_name, groups), (unit, groups if unit == group_name else covariates.get(unit))):
        if column and labels is not None and labels.isna().any():
            raise InputError(
                f"blocks: no block gives '{column}' for {format_quoted(labels.index[labels.isna()], 4)}. "
                "Add that column to the block that has these subjects."
            )
    return Dataset(
        counts,
        ("block", first.modes[first.sample_axis]),
        (tuple(blocks), tuple(entries)),
        1,
        tuple(samples),
        tuple(replicates) if first.replicates else None,
        tuple(groups) if group_name else None,
        covariates=covariates.reset_index(drop=True),
        group_name=group_name or first.group_name,
        independent_unit=unit,
    )


def combine_blocks(datasets: Mapping[str, Dataset], weights: Mapping[str, float | None]) -> BlockDataset:
    """Join datasets on their subjects' labels, and merge their groups and covariates. Their order has no effect."""
    if not datasets or not all(isinstance(name, str) and name for name in datasets):
        raise InputError("blocks: give one or more blocks, each under a name.")
    replicated = sorted(name for name, dataset in datasets.items() if dataset.replicates)
    if 0 < len(replicated) < len(datasets):
        raise InputError(
            f"blocks: only {format_quoted(replicated)} has `replicate`, so its entries match no other block's. "
            "Replace it with `aggregate`, or give `replicate` in every block."
        )
    entries: list[str] = []
    samples: list[str] = []
    replicates: list[str] = []
    entry_by_key: dict[tuple[str, str], str] = {}
    blocks = {}
    for name, block in sorted(datasets.items()):
        labels, block = list(block.labels), replace(block, samples=_respell(block.samples, samples, name))
        if block.replicates:
            block = replace(block, replicates=_respell(block.replicates, replicates, name))
            keys = zip(block.samples, block.replicates or (), strict=True)
            labels[block.sample_axis] = tuple(
                map(entry_by_key.setdefault, keys, labels[block.sample_axis], strict=True)
            )
        labels[block.sample_axis] = _respell(labels[block.sample_axis], entries, name)
        blocks[name] = replace(block, labels=tuple(labels))
    _require_overlap(blocks)
    covariates, blocks = _merge_covariates(blocks)
    subjects = _make_subjects(blocks, entries, covariates.reindex(entries))
    combined = BlockDataset(blocks, subjects, {name: weights.get(name) or 1.0 for name in blocks})
    group_name, unit = subjects.group_name, subjects.independent_unit
    for name, rows in combined.entries.items():
        groups = subjects.groups and tuple(subjects.groups[row] for row in rows)
        blocks[name] = replace(blocks[name], groups=groups, group_name=group_name, independent_unit=unit)
    return combined
