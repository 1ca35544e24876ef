"""The containers of data: a reader's `Measurements`, a labelled tensor, and a table for PLS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, zip_longest
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from rankpick.config.data import Preprocess
from rankpick.exceptions import InputError
from rankpick.io.labels import require_name
from rankpick.io.numerals import find_time_mode, parse_quantities
from rankpick.utils.text import format_quoted

LIBRARY_FIELDS = ("design", "covariates", "names", "sheet_rows", "cell_counts", "bins")


class FittedPipeline(Protocol):
    """The fitted state of a dataset's transform and feature filters."""

    @property
    def training_labels(self) -> dict[str, Sequence[str]]:
        """The labels before binning, for each mode but the features and the samples."""

    def to_state(self) -> dict[str, Any]:
        """Return the state as JSON values and arrays."""


@dataclass(frozen=True, repr=False)
class Dataset:
    """A labelled tensor and its study design, as `load` returns it.

    A *library* is all the features of one sample at one time: a column of `values.reshape(feature_count, -1)`.
    Each replicate of a sample is a separate *entry* of the sample axis.

    Attributes
    ----------
    values : ndarray of shape (feature_count, ...)
        Transformed and filtered, but not yet centred or scaled. NaN marks a missing cell.
    modes : tuple of str
        The name of each axis, features first.
    labels : tuple of tuple of str
        The labels of each axis.
    sample_axis : int
    samples, replicates, groups : tuple of str, of length entry_count
        The sample, replicate and group of each entry. The last two are None if not given.
    notes : tuple of str
        What reading and filtering did, as sentences.
    credit : str
        The source of a built-in example.
    sources : dict
        The SHA-256 digest of each input file, by path.
    preprocess : Preprocess
        `center`, `remove` and `scale` are applied later, within each training set.
    covariates : DataFrame of shape (library_count, covariate_count), or None
        Text. `libraries` is the same table with an index of labels.
    depth : ndarray of shape values.shape[1:], or None
        Each library's raw total, for counts. For a bin, the mean of its visits.
    ids : Series of shape (library_count,), or None
        Each library's name in the input; see `library_names`.
    group_name : str
        The name of the `group` column.
    steps : tuple of str
        Sentences on the libraries that were excluded, aggregated or binned.
    transform_details : str
        A sentence on the parameters that the transform estimated.
    pipeline : FittedPipeline or None
    annotation : DataFrame of shape (feature_count, column_count), or None
        The input's own feature annotation, as text: AnnData's `var`, BIOM's taxonomy, or a matrix's text columns.
    independent_unit : str or None
        The covariate, or the `group` column, that defines `units`.

    Examples
    --------
    >>> labels = (("g1", "g2"), ("A", "B"), ("Day 0", "Day 7"))
    >>> dataset = Dataset(np.ones((2, 2, 2)), ("gene", "mouse", "day"), labels, 1, labels[1])
    >>> dataset
    <Dataset: 2 gene × 2 mouse × 2 day; 0% missing>
    >>> dataset.positions("day").tolist(), dataset.libraries.index[1], dataset.time_axis
    ([0.0, 7.0], ('A', 'Day 7'), 2)
    """

    values: np.ndarray
    modes: tuple[str, ...]
    labels: tuple[tuple[str, ...], ...]
    sample_axis: int
    samples: tuple[str, ...]
    replicates: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    credit: str = ""
    sources: dict[str, str] = field(default_factory=dict)
    preprocess: Preprocess = field(default_factory=Preprocess)
    covariates: pd.DataFrame | None = None
    depth: np.ndarray | None = None
    ids: pd.Series | None = None
    group_name: str = "group"
    steps: tuple[str, ...] = ()
    transform_details: str = ""
    pipeline: FittedPipeline | None = None
    annotation: pd.DataFrame | None = None
    independent_unit: str | None = None

    def __repr__(self) -> str:
        shape = " × ".join(f"{length:,} {mode}" for length, mode in zip(self.values.shape, self.modes, strict=True))
        parts = [shape, f"{100 * np.isnan(self.values).mean():.3g}% missing"]
        if self.preprocess.logarithm:
            parts.append(f"transform {self.preprocess.logarithm}")
        if self.groups:
            parts.append(f"groups {format_quoted(dict.fromkeys(self.groups), 4)}")
        if len(self.libraries.columns):
            parts.append(f"covariates {format_quoted(self.libraries.columns, 4)}")
        return f"<Dataset: {'; '.join(parts)}>"

    @property
    def tensor(self) -> Any:
        """`values` as a labelled `xarray.DataArray`, without a copy."""
        import xarray

        coordinates = {mode: list(labels) for mode, labels in zip(self.modes, self.labels, strict=True)}
        return xarray.DataArray(self.values, coordinates, self.modes)

    @property
    def libraries(self) -> pd.DataFrame:
        """A row for each library, measured or not, with its covariates as text or NaN."""
        index = pd.MultiIndex.from_product(self.labels[1:], names=self.modes[1:])
        return pd.DataFrame(index=index) if self.covariates is None else self.covariates.set_axis(index)

    @property
    def library_names(self) -> pd.Series:
        """Each library's name in the input, or else its labels as "A / Day 7". `exclude` takes either."""
        index = self.libraries.index
        joined_labels = pd.Series(list(map(" / ".join, index)), index)
        return joined_labels if self.ids is None else self.ids.set_axis(index).fillna(joined_labels)

    @property
    def sample_table(self) -> pd.DataFrame:
        """A row for each entry of the sample axis: `sample`, `replicate` and `group`, None where not given."""
        index = pd.Index(self.labels[self.sample_axis], name=self.modes[self.sample_axis])
        return pd.DataFrame({"sample": self.samples, "replicate": self.replicates, "group": self.groups}, index)

    @property
    def units(self) -> tuple[str, ...]:
        """The independent unit of each entry of the sample axis. Without `independent_unit`, `samples`."""
        if self.independent_unit is None:
            return self.samples
        if self.groups and self.independent_unit == self.group_name:
            return self.groups
        by_entry = self.libraries[self.independent_unit].groupby(level=self.sample_axis - 1).first()
        by_sample = by_entry.reindex(self.labels[self.sample_axis]).groupby(list(self.samples))
        return tuple(by_sample.transform("first"))

    @property
    def time_axis(self) -> int | None:
        """The axis, other than features and samples, whose name denotes time, or None."""
        mode = find_time_mode(mode for axis, mode in enumerate(self.modes) if axis not in (0, self.sample_axis))
        return None if mode is None else self.modes.index(mode)

    def positions(self, mode: str) -> np.ndarray | None:
        """Return the numeric positions of a mode's labels, such as days or bin centres, or None for names."""
        return parse_quantities(self.labels[self.modes.index(mode)])

    def select(self, axis: int, mask: np.ndarray, note: str) -> Self:
        """Keep the indices of `axis` where the boolean `mask` is true, and append `note` to the notes."""

        def select_labels(labels: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(compress(labels, mask.tolist()))

        subset = replace(
            self,
            values=self.values.compress(mask, axis),
            labels=(*self.labels[:axis], select_labels(self.labels[axis]), *self.labels[axis + 1 :]),
            notes=(*self.notes, note),
        )
        if axis == 0:
            return replace(subset, annotation=None if self.annotation is None else self.annotation[mask])
        if axis == self.sample_axis:
            replicates, groups = (labels and select_labels(labels) for labels in (self.replicates, self.groups))
            subset = replace(subset, samples=select_labels(self.samples), replicates=replicates, groups=groups)
        rows = np.arange(self.values[0].size).reshape(self.values.shape[1:]).compress(mask, axis - 1).ravel()
        return replace(
            subset,
            covariates=None if self.covariates is None else self.covariates.iloc[rows],
            ids=None if self.ids is None else self.ids.iloc[rows],
            depth=None if self.depth is None else self.depth.compress(mask, axis - 1),
        )

    def drop_empty_slices(self) -> Self:
        """Drop the features, samples and times that have no observed value, with a note."""
        dataset, is_missing = self, np.isnan(self.values)
        for axis, mode in enumerate(self.modes if is_missing.any() else ()):
            is_empty = is_missing.all(axis=tuple(other for other in range(is_missing.ndim) if other != axis))
            if is_empty.any():
                labels = format_quoted(compress(self.labels[axis], is_empty))
                dataset = dataset.select(axis, ~is_empty, f"Left out because every value is missing: {mode} {labels}.")
        return dataset

    def format_library(self, index: np.ndarray) -> str:
        """Join the labels at `index`, which indexes the modes after the first, or the first few of them."""
        return " / ".join(labels[position] for labels, position in zip(self.labels[1:], index, strict=False))


@dataclass(frozen=True, repr=False)
class Regression:
    """Predictors and responses, with rows in the file's order, on which consecutive folds depend.

    Attributes
    ----------
    X : ndarray of shape (row_count, predictor_count)
    Y : ndarray of shape (row_count, response_count)
    predictors, responses : tuple of str
    ids : tuple of str
        Each row's sample.
    groups : tuple of str, or None
        The `group` column, or without one the ids if any repeats.
    units : tuple of str
        Each response's unit, or empty.
    """

    X: np.ndarray
    Y: np.ndarray
    predictors: tuple[str, ...]
    responses: tuple[str, ...]
    ids: tuple[str, ...]
    groups: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    credit: str = ""
    sources: dict[str, str] = field(default_factory=dict)  # path -> SHA-256
    units: tuple[str, ...] = ()

    def __repr__(self) -> str:
        shape = f"{len(self.X):,} rows × {len(self.predictors):,} predictors"
        return f"<Regression: {shape}; responses {format_quoted(self.responses)}>"

    @property
    def titles(self) -> list[str]:
        """Each response with its unit, as an axis or a table shows it."""
        return [
            f"{name} ({unit})" if unit and not name.endswith((f"({unit})", f"[{unit}]")) else name
            for name, unit in zip_longest(self.responses, self.units)
        ]

    def format_amount(self, amount: str, response: int = 0) -> str:
        """Format an amount of a response as "0.3 mg/l", or without a unit "0.3 units of octane"."""
        unit = self.units[response] if self.units else ""
        return amount + unit if unit == "%" else f"{amount} {unit or f'units of {self.responses[response]}'}"


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `load` that are not keys of `data`."""

    preprocess: Preprocess
    sample_mode: str | None = None
    covariates: Sequence[str] | None = None
    annotation: Any = None
    as_block: bool = False  # whether a features × samples matrix with no third mode is allowed
    strict: bool = True  # false for new samples, which need not form a complete study
    training_labels: dict[str, Sequence[str]] = field(default_factory=dict)  # by mode: features, samples, the rest


@dataclass(frozen=True, repr=False)
class Measurements:
    """Values before they are arranged as a tensor. The per-library frames and series share an index."""

    origin: str
    modes: Sequence[str]
    features: list[str]
    values: np.ndarray  # features × libraries
    design: pd.DataFrame  # each library's labels in the other modes, and in the columns `replicate` and `group`
    covariates: pd.DataFrame
    locate: Callable[[int], str]  # maps a library's index to its location in a file, for error messages
    names: pd.Series | None = None  # column names, row ids or file names
    sheet_rows: pd.Series | None = None  # each library's row in the sample sheet
    locate_sheet_row: Callable[[int], str] = str
    cell_counts: pd.Series | None = None  # the number of cells or runs that were aggregated into each library
    bins: pd.DataFrame | None = None  # each library's bin, for each binned mode
    order: dict[str, list[str]] = field(default_factory=dict)  # explicit label orders, by mode
    category_orders: dict[str, list[str]] = field(default_factory=dict)  # of the input's categorical columns
    label_origins: dict[str, str] = field(default_factory=dict)  # "path" or "sheet", by column of `design`
    annotation: pd.DataFrame | None = None  # indexed by feature label
    replicate: str | None = None
    group: str | None = None
    sample_mode: str | None = None
    independent_unit: str | None = None
    strict: bool = True
    notes: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()
    preprocess: Preprocess = field(default_factory=Preprocess)
    transform_details: str = ""
    data_keys: dict[str, Any] = field(default_factory=dict)  # this and the next are as in `Pipeline`
    training_labels: dict[str, Sequence[str]] = field(default_factory=dict)
    depth: np.ndarray | None = None
    credit: str = ""
    sources: dict[str, str] = field(default_factory=dict)

    def get_id_columns(self) -> list[pd.Series]:
        """Return `names` if they are unique, or else each text covariate that is."""
        if self.names is not None and self.names.is_unique:
            return [self.names]
        unique_columns = [column for _, column in self.covariates.items() if column.notna().all() and column.is_unique]
        return [column for column in unique_columns if parse_quantities(column.tolist()) is None]

    def get_order(self, mode: str, labels: Sequence[str]) -> list[str] | None:
        """Return the `order` of a mode, or None. New samples may have `labels` that it omits, which come last."""
        order = self.order.get(mode)
        return order if order is None or self.strict else [*order, *labels]

    def locate_label(self, name: str, index: int) -> str:
        """Return the location, in the sample sheet or in the data, of a library's label in the design column `name`."""
        if self.sheet_rows is not None and self.label_origins.get(name) == "sheet":
            return self.locate_sheet_row(self.sheet_rows[index])
        return self.locate(index)

    def add_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def add_step(self, step: str) -> Self:
        """Return a copy with another sentence for the Methods section."""
        return replace(self, steps=(*self.steps, step))

    def select_features(self, mask: np.ndarray) -> Self:
        return replace(self, features=list(compress(self.features, mask.tolist())), values=self.values[mask])

    def select_libraries(self, mask: np.ndarray) -> Self:
        tables = {name: table[mask] for name in LIBRARY_FIELDS if (table := getattr(self, name)) is not None}
        depth = None if self.depth is None else self.depth[mask]
        return replace(self, values=self.values[:, mask], depth=depth, **tables)


def find_sample_axis(modes: Sequence[str], sample_mode: str | None) -> int:
    """Return the axis of `sample_mode`, which defaults to the second mode."""
    axis = 1 if sample_mode is None else require_name(sample_mode, modes, "sample_mode: there is no mode")
    if axis == 0:
        raise InputError(
            f"sample_mode: '{modes[0]}' is the feature mode. Choose from {format_quoted(modes[1:])}. If an array's "
            "first axis holds the samples, name the axis of its features as `feature_mode`, under `data`."
        )
    return axis
