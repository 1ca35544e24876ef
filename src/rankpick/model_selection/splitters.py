"""Cross-validation splitters. Each yields the splits of a repeat, as indices into the sample axis."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from itertools import combinations
from typing import ClassVar

import numpy as np

from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.utils.labels import encode_labels, find_connected_components

CELL_FOLDS = 5
MIN_UNITS_FOR_HALVES = 4
_MIN_UNITS_FOR_AUTO_HALVES = 6


class RandomStream(IntEnum):
    """Spawn keys of the independent random streams within a repeat."""

    FEATURE_ORDER = 0
    STARTS = 1
    FINAL_STARTS = 2
    MEMBER_HALVES = 3


@dataclass(frozen=True)
class Split:
    """Training indices and named sets of test indices. The cells of `cell_fold` are masked in training."""

    name: str
    train: np.ndarray
    tests: dict[str, np.ndarray]
    cell_fold: int | None = None


@dataclass(frozen=True, eq=False)
class Splitter(ABC):
    """Base class of the cross-validation schemes. The arrays hold a zero-based code per entry of the sample axis."""

    samples: np.ndarray
    units: np.ndarray  # the independent units
    groups: np.ndarray
    replicates: np.ndarray
    seed: int

    name: ClassVar[str]  # the value of `cv`
    shares_samples: ClassVar[bool] = False  # whether a fit is scored on samples for which it has loadings
    is_random: ClassVar[bool] = True  # whether repeats differ
    pools_errors: ClassVar[bool] = False  # whether a repeat's test errors are averaged into one score

    @abstractmethod
    def split(self, repeat: int) -> list[Split]:
        """Return the splits of the zero-based `repeat`."""

    def validate(self, dataset: Dataset) -> None:  # noqa: B027
        """Raise InputError if `dataset` cannot support the scheme."""

    @property
    def split_count(self) -> int:
        return len(self.split(0))

    @property
    def unit_count(self) -> int:
        return int(self.units.max()) + 1

    def make_rng(self, repeat: int, *key: int) -> np.random.Generator:
        """Return an independent generator for `repeat` and `key`, so that no fit depends on which others ran."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(repeat, *map(int, key))))

    def get_pairs(self, splits: list[Split]) -> list[tuple[int, int]]:
        """Return the index pairs of the splits whose fits are compared."""
        return list(combinations(range(len(splits)), 2))

    def find_shared_rows(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions in two index arrays that refer to the same sample."""
        return np.intersect1d(first, second, return_indices=True)[1:]

    def get_test_mask(self, split: Split, repeat: int, values: np.ndarray) -> np.ndarray | None:
        """Return the mask of the held-out cells of `values`, or None if whole samples are held out."""
        return None

    def convert[Other: Splitter](self, splitter_class: type[Other]) -> Other:
        """Return a splitter of another class for the same samples and seed."""
        return splitter_class(self.samples, self.units, self.groups, self.replicates, self.seed)


def _leave_one_part_out(parts: np.ndarray, noun: str) -> list[Split]:
    return [
        Split(f"without {noun} {part + 1}", np.flatnonzero(parts != part), {"": np.flatnonzero(parts == part)})
        for part in range(parts.max() + 1)
    ]


class HalfSplitter(Splitter):
    """Random halves of the independent units, stratified by group."""

    name = "split-half"
    pools_errors = True

    def split(self, repeat: int) -> list[Split]:
        rng, groups = self.make_rng(repeat), self.groups[np.unique(self.units, return_index=True)[1]]
        order = np.lexsort((rng.random(len(groups)), rng.permutation(self.groups.max() + 1)[groups]))
        return _leave_one_part_out((order.argsort() % 2)[self.units], "half")

    def validate(self, dataset: Dataset) -> None:
        if self.unit_count < MIN_UNITS_FOR_HALVES:
            noun = f"values of '{dataset.independent_unit}'" if dataset.independent_unit else "samples"
            raise InputError(
                f"cv: split-half needs at least {MIN_UNITS_FOR_HALVES} {noun}, and there are {self.unit_count}. "
                "Use `cv: cells`."
            )


class GroupSplitter(Splitter):
    """Leave one group out. Groups that share an independent unit are left out together."""

    name = "groups"
    is_random = False

    def split(self, repeat: int) -> list[Split]:
        is_nested = self.unit_count <= self.samples.max()
        parts = find_connected_components(self.groups, self.units) if is_nested else self.groups
        return _leave_one_part_out(parts, "group")

    def validate(self, dataset: Dataset) -> None:
        if self.groups.max() == 0:
            label = (dataset.groups or dataset.samples)[0]
            raise InputError(
                f"cv: groups leaves one group out, but there is only one group, '{label}'. Use `cv: auto`."
            )
        if self.split_count == 1:
            raise InputError(
                f"cv: groups leaves one group out, but all groups share values of '{dataset.independent_unit}'. "
                "Use `cv: auto`."
            )


class ReplicateSplitter(Splitter):
    """Fit one replicate and score the others. Repeats after the first permute the labels within each sample."""

    name = "replicates"
    shares_samples = True

    def split(self, repeat: int) -> list[Split]:
        labels = self.replicates.copy()
        if repeat:
            shuffled = np.lexsort((self.make_rng(repeat).random(len(labels)), self.samples))
            labels[shuffled] = self.replicates[self.samples.argsort(kind="stable")]
        parts = {f"replicate {label + 1}": np.flatnonzero(labels == label) for label in range(labels.max() + 1)}
        min_train_size = max(2, max(map(len, parts.values())) / 4)  # smaller replicates are only scored
        splits = []
        for name, train in parts.items():
            shared = {
                other: test[np.isin(self.samples[test], self.samples[train])]
                for other, test in parts.items()
                if other != name
            }
            tests = {other: test for other, test in shared.items() if len(test)}
            if tests and len(train) >= min_train_size:
                splits.append(Split(name, train, tests))
        return splits

    def validate(self, dataset: Dataset) -> None:
        if self.split_count < 2:
            raise InputError(
                "cv: replicates needs two or more replicates of the same samples. Name their column under "
                "`data.replicate`, or use `cv: auto`."
            )

    def get_pairs(self, splits: list[Split]) -> list[tuple[int, int]]:
        return [(a, b) for a, b in super().get_pairs(splits) if splits[b].name in splits[a].tests]

    def find_shared_rows(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().find_shared_rows(self.samples[first], self.samples[second])


class CellSplitter(Splitter):
    """K-fold cross-validation over the observed cells."""

    name = "cells"
    shares_samples = True

    def split(self, repeat: int) -> list[Split]:
        indices = np.arange(len(self.samples))
        return [Split(f"fold {fold + 1}", indices, {"": indices}, fold) for fold in range(CELL_FOLDS)]

    def get_test_mask(self, split: Split, repeat: int, values: np.ndarray) -> np.ndarray:
        mask = ~np.isnan(values)
        mask[mask.copy()] = self.make_rng(repeat).permutation(np.count_nonzero(mask)) % CELL_FOLDS == split.cell_fold
        return mask


_SPLITTERS: dict[str, type[Splitter]] = {
    cls.name: cls for cls in (HalfSplitter, GroupSplitter, ReplicateSplitter, CellSplitter)
}


def _encode_replicates(dataset: Dataset, samples: np.ndarray) -> np.ndarray:
    codes = encode_labels(dataset.replicates) if dataset.replicates else np.zeros_like(samples)
    if codes.max() < np.bincount(samples).max():
        return codes
    # Labels such as library ids are not comparable across samples, so number them within each sample.
    return np.array([np.count_nonzero(samples[:index] == sample) for index, sample in enumerate(samples)])


def make_splitter(dataset: Dataset, cv: str, seed: int) -> Splitter:
    """Return the validated splitter that `cv` names, resolving "auto"."""
    samples, units = encode_labels(dataset.samples), encode_labels(dataset.units)
    groups = encode_labels(dataset.groups) if dataset.groups else units
    splitter: Splitter = ReplicateSplitter(samples, units, groups, _encode_replicates(dataset, samples), seed)
    if cv != "auto":
        splitter = splitter.convert(_SPLITTERS[cv])
    elif splitter.split_count < 2:
        splitter = splitter.convert(
            _SPLITTERS["split-half" if splitter.unit_count >= _MIN_UNITS_FOR_AUTO_HALVES else "cells"]
        )
    splitter.validate(dataset)
    return splitter


def make_stability_splitter(splitter: Splitter) -> Splitter:
    """Return the splitter for reproducibility: disjoint halves if possible, since shared samples inflate agreement."""
    if splitter.unit_count >= MIN_UNITS_FOR_HALVES:
        return splitter.convert(HalfSplitter)
    return splitter if splitter.shares_samples else splitter.convert(CellSplitter)
