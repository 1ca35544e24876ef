"""The `data` and `preprocess` sections of a params file."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, time, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rankpick.config.schema import AnyCase, Count, OneOrMore, Schema
from rankpick.utils.text import suggest_name

_KIND_BY_SUFFIX = {
    ".npy": "npy",
    ".mat": "matlab",
    **dict.fromkeys((".nc", ".nc4", ".netcdf", ".cdf"), "netcdf"),
    **dict.fromkeys((".biom", ".h5ad"), "annotated"),
}
# In-memory sources are recognized by an attribute of their type, so that this module imports no numerical library.
_KIND_BY_ATTRIBUTE = {"columns": "table", "obs": "annotated", "coords": "netcdf", "flat": "npy"}
_EXPORT_INSTRUCTIONS = {
    ".qza": "a QIIME 2 artifact. Run `qiime tools export --input-path FILE --output-path exported`, and give the "
    "BIOM or TSV file that it writes",
    **dict.fromkeys(
        (".rds", ".rda", ".rdata"),
        'an R file. In R, save its table with write.csv(x, "table.csv"); for a SummarizedExperiment x is assay(se)',
    ),
}
_COMMON_KEYS = {"order", "exclude", "bin", "aggregate", "min_cells", "missing_values", "independent_unit"}
_FILE_KEYS = _COMMON_KEYS | {"path", "modes", "samples", "group"}
_ANNOTATED_KEYS = _FILE_KEYS | {"layout", "replicate", "ignore", "level", "columns"}
_TABLE_KEYS = _ANNOTATED_KEYS | {"sheet", "decimal", "absent"}
# For each kind of source: its description, and the keys that it takes.
_SOURCE_KINDS = {
    "example": ("a built-in example", _COMMON_KEYS | {"example"}),
    "npy": ("a .npy file or a NumPy array", _FILE_KEYS | {"feature_mode"}),
    "matlab": ("a MATLAB file", _FILE_KEYS | {"feature_mode", "variable"}),
    "netcdf": ("a NetCDF file or a DataArray", _FILE_KEYS | {"feature_mode", "variable", "sample", "replicate"}),
    "annotated": ("a BIOM or AnnData file", _ANNOTATED_KEYS | {"variable"}),
    "tidy": ("a tidy table", _TABLE_KEYS | {"value"}),
    "matrix": ("a features × samples matrix", _TABLE_KEYS),
    "samples": ("a samples × features table", _TABLE_KEYS),
}


def find_duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def format_label(value: Any) -> str:
    """Convert a typed cell or coordinate to a label: 3.0 becomes "3", and a date loses a time of midnight."""
    kind = "f" if isinstance(value, float) else getattr(getattr(value, "dtype", None), "kind", "")
    if kind == "f":
        return str(value).removesuffix(".0")
    if kind in ("m", "M"):  # NumPy's timedelta64 and datetime64
        value = value.astype(f"{kind}8[us]").item()
    if isinstance(value, timedelta):
        seconds = round(value.total_seconds(), 3)
        size, unit = next(((size, unit) for size, unit in ((3600, "h"), (60, "min")) if seconds % size == 0), (1, "s"))
        return f"{seconds / size:.12g} {unit}"
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def has_wildcard(source: Any) -> bool:
    """Return whether `source` is a glob pattern. The name of an existing file is never one."""
    return isinstance(source, str) and bool(re.search(r"[*?]|\[.+\]", source)) and not Path(source).exists()


def describe_unsupported_format(path: str) -> str | None:
    """Return an error message with export instructions if `path` is an R file or a QIIME 2 artifact."""
    instruction = _EXPORT_INSTRUCTIONS.get(Path(path).suffix.lower())
    return instruction and f"{path} is {instruction}."


def _require_distinct(names: list[Any]) -> list[Any]:
    if duplicates := find_duplicates(name for name in names if isinstance(name, str)):
        raise ValueError(f"'{duplicates[0]}' is listed twice.")
    return names


def _get_kind(source: Any) -> str | None:
    if isinstance(source, str):
        return _KIND_BY_SUFFIX.get(Path(source).suffix.lower(), "table")
    return next((kind for attribute, kind in _KIND_BY_ATTRIBUTE.items() if hasattr(type(source), attribute)), None)


def _validate_source(source: Any, kinds: Collection[str] = ("table",)) -> Any:
    """Return a path as a string, or an in-memory source of one of `kinds` unchanged."""
    if _get_kind(source) in kinds and not isinstance(source, str):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"should be a path, not {source!r:.60}.")
    if problem := describe_unsupported_format(os.fspath(source)):
        raise ValueError(problem)
    return os.fspath(source)


def _validate_sources(value: Any) -> list[Any]:
    sources = value if isinstance(value, list | tuple) else [value]
    return _require_distinct([_validate_source(source, _KIND_BY_ATTRIBUTE.values()) for source in sources])


def _split_at_commas(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _format_labels(labels: Any) -> Any:
    """Convert the numbers and dates of a sequence, or of each sequence in a mapping, to labels."""
    if isinstance(labels, Mapping):
        return {key: _format_labels(value) for key, value in labels.items()}
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        return labels
    return [label if label is None else format_label(label) for label in labels]


def _validate_bins(bins: list[float]) -> list[float]:
    is_width = len(bins) == 1 and bins[0] > 0
    if not is_width and (len(bins) < 3 or any(low >= high for low, high in pairwise(bins))):
        raise ValueError("give a positive width, or three or more edges in rising order: [0, 30, 60].")
    return bins


TableSource = Annotated[Any, AfterValidator(_validate_source)]
_Names = Annotated[OneOrMore[str], AfterValidator(_require_distinct)]
_Bins = Annotated[OneOrMore[float], AfterValidator(_validate_bins)]


class _SourceSpec(Schema):
    example: Annotated[str, AnyCase] | None = None
    group: str | None = None
    ignore: OneOrMore[str] = Field(default=[])
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None

    def _reject_other_keys(self, allowed_keys: set[str], description: str) -> None:
        for key, value in self:
            if key not in allowed_keys and value is not None and (not isinstance(value, list) or value):
                raise ValueError(f"`{key}` does not apply to {description}. Remove it.")

    def _validate_example(self, examples: tuple[str, ...]) -> None:
        if self.example not in examples:
            raise ValueError(f"there is no example '{self.example}'. {suggest_name(str(self.example), examples)}")


class DataSpec(_SourceSpec):
    """The location and layout of a tensor: the `data` section of a CP params file."""

    min_mode_count: ClassVar[int] = 3

    order: Annotated[dict[str, _Names], BeforeValidator(_format_labels)] = Field(default={})
    exclude: Annotated[OneOrMore[str], BeforeValidator(_format_labels)] = Field(default=[])
    bin: dict[str, _Bins] = Field(default={})  # one number is a width, and several are edges
    aggregate: Annotated[Literal["sum", "mean"], AnyCase] | None = None
    min_cells: Count | None = None
    missing_values: OneOrMore[float] | None = None  # an empty list declares that zeros are measurements
    independent_unit: str | None = None
    path: Annotated[list[Any], BeforeValidator(_validate_sources)] | None = None
    modes: Annotated[_Names, BeforeValidator(_split_at_commas)] | None = None
    layout: Annotated[Literal["tidy", "matrix", "samples"], AnyCase] | None = None
    value: str | None = None
    columns: str | None = None
    samples: TableSource | None = None
    variable: str | None = None
    sample: str | None = None
    replicate: str | None = None
    level: Annotated[str, AnyCase] | None = None
    feature_mode: str | None = None
    absent: Annotated[Literal["missing", "zero"], AnyCase] | None = None

    @property
    def kind(self) -> str:
        """The kind of source: example, npy, matlab, netcdf, annotated, tidy, matrix or samples."""
        if not self.path:
            return "example"
        kinds = {str(_get_kind(source)) for source in self.path}
        if array_kinds := kinds - {"annotated", "table"}:
            return min(array_kinds)
        return "annotated" if kinds == {"annotated"} else self.layout or ("tidy" if self.value else "matrix")

    @property
    def has_many_files(self) -> bool:
        """Whether `path` is a list or a wildcard, so that a file's path may identify its libraries."""
        return bool(self.path and (len(self.path) > 1 or has_wildcard(self.path[0])))

    @property
    def design_names(self) -> list[str]:
        """The names of the labels that identify a library: the non-feature modes, replicate and group."""
        names = [*(self.modes or [])[1:], self.get_role_column("replicate"), self.get_role_column("group")]
        return list(dict.fromkeys(filter(None, names)))

    def get_role_column(self, role: Literal["replicate", "group"]) -> str | None:
        """Return the name of the column, or of the part of `columns`, that holds the replicates or groups."""
        is_in_pattern = self.columns and role in re.compile(self.columns).groupindex
        return getattr(self, role) or (role if is_in_pattern and role not in (self.modes or ()) else None)

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if bool(self.example) == bool(self.path):
            raise ValueError("give either `path` or `example`.")
        if self.example:
            self._validate_example(("covid19", "il2", "kinetic", "coral_sim"))
        description, keys = _SOURCE_KINDS[self.kind]
        self._reject_other_keys(keys, description)
        if self.min_cells and not self.aggregate:
            raise ValueError("`min_cells` applies to the cells that `aggregate` combines. Set `aggregate: sum`.")
        if self.modes is not None and len(self.modes) < self.min_mode_count:
            raise ValueError("`modes` needs three or more names, or two in a block: [gene, colony, time].")
        if "layout" in keys:
            self._validate_table_keys(description)
        elif self.has_many_files:
            raise ValueError("only tables can be joined. Give one array file as `path`.")
        elif self.group and self.kind != "netcdf" and self.samples is None:
            raise ValueError(f"`group` names a column of a sample sheet, and {description} has none. Give `samples`.")
        return self

    def _validate_table_keys(self, description: str) -> None:
        if not self.modes:
            raise ValueError("a table needs `modes`, features first: [gene, colony, time].")
        if self.kind == "tidy" and not self.value:
            raise ValueError("a tidy table needs `value`, the name of the column that holds the numbers.")
        if self.kind == "matrix" and not self.columns and self.samples is None and len(self.modes) > 2:
            raise ValueError(
                "say how the table is laid out, with one of `value` (a row per cell), `columns` or "
                "`samples` (a row per feature), or `layout: samples` (a row per sample)."
            )
        if self.columns and self.kind in ("tidy", "samples") and not self.has_many_files:
            raise ValueError(f"`columns` does not apply to {description}, unless `path` has a wildcard. Remove it.")
        if self.columns:
            self._validate_pattern(self.columns)
        if duplicates := find_duplicates(filter(None, [*self.modes, self.value, self.replicate])):
            raise ValueError(f"'{duplicates[0]}' can be only one of a mode, `value` and `replicate`.")
        if self.group in (self.modes[0], self.value or self.modes[0]):
            raise ValueError(f"`group` describes samples, so it cannot be '{self.group}'.")

    def _validate_pattern(self, pattern: str) -> None:
        try:
            parts = re.compile(pattern).groupindex
        except re.error as error:
            raise ValueError(f"`columns` is not a regular expression: {error}. Write parts as (?P<name>…).") from None
        for name in self.design_names:
            if name not in parts and not (parts and (self.samples is not None or self.has_many_files)):
                raise ValueError(f"`columns` needs a part (?P<{name}>…) that captures the {name}.")
        for name in parts:
            if name not in (*self.design_names, self.independent_unit):
                suggestion = suggest_name(name, [*self.design_names, "replicate", "group"])
                raise ValueError(f"`columns` has a part '{name}' that has no use. {suggestion}")


class BlockDataSpec(DataSpec):
    """The `data` section of a block, which may be a features × samples matrix with no third mode."""

    min_mode_count: ClassVar[int] = 2


class Preprocess(Schema):
    """The `preprocess` section of a params file. `transform` and `center` are None until they are set."""

    transform: Annotated[Literal["none", "log1p", "log2cpm", "clr", "vst"], AnyCase] | None = None
    pseudocount: Annotated[float, Field(gt=0)] | None = None
    min_count: Annotated[float, Field(ge=0)] | None = None
    min_prevalence: Annotated[float, Field(ge=0, le=1)] | None = None
    top_features: Count | None = None
    center: Annotated[bool | Literal["group", "across_samples", "within_sample"], AnyCase] | None = None
    remove: _Names = Field(default=[])
    scale: bool = False

    @property
    def logarithm(self) -> str | None:
        """The name of the transform if it is logarithmic, and so rejects negative values."""
        return None if self.transform == "none" else self.transform

    @property
    def is_relative(self) -> bool:
        """Whether the transform normalizes each library by its own size."""
        return self.transform in ("log2cpm", "clr", "vst")

    @model_validator(mode="after")
    def _validate_pseudocount(self) -> Self:
        if self.pseudocount and self.transform not in ("log1p", "log2cpm", "clr"):
            raise ValueError("`pseudocount` applies to `transform` log1p, log2cpm or clr. Set one, or remove it.")
        return self


class RegressionSpec(_SourceSpec):
    """The location of a table of predictors and responses: the `data` section of a PLS params file."""

    path: TableSource | None = None
    response: _Names | None = None
    id: str | None = None
    unit: OneOrMore[str] = Field(default=[])  # one for all responses, or one for each

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.example:
            self._validate_example(("spectra",))
            self._reject_other_keys({"example"}, "a built-in example")
        elif self.path is None:
            raise ValueError("give either `path` or `example`.")
        elif not self.response:
            raise ValueError("give `response`, the column or columns to predict.")
        elif conflicts := set(self.response) & {self.id, self.group, *self.ignore}:
            raise ValueError(f"the response '{min(conflicts)}' cannot also be `id`, `group` or under `ignore`.")
        elif len(self.unit) not in (0, 1, len(self.response)):
            raise ValueError("give one `unit` for all responses, or a list with one for each, in their order.")
        return self
