"""The settings of a search, and of its covariates, annotation and gene sets, with their defaults."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WrapValidator

from rankpick.config.data import TableSource
from rankpick.config.schema import AnyCase, Count, OneOrMore, Schema

MAX_RANK = 500
MAX_FITS = 1_000_000


def _parse_as_none(word: str) -> BeforeValidator:
    """Parse `word` as None, so that an invalid value gives one error instead of one per union member."""
    return BeforeValidator(lambda value: None if isinstance(value, str) and value.lower() == word else value)


def _serialize_none_as(word: str) -> PlainSerializer:
    return PlainSerializer(lambda value: word if value is None else value)


def _normalize_grid(values: list[Any] | None) -> list[Any] | None:
    if values == []:
        raise ValueError("the list is empty. Give values, or 'auto'.")
    return values and sorted(set(values))


def _parse_subject_effect(value: Any) -> Any:
    """Params files leave scalars as text."""
    return {"auto": "auto", "false": False, "no": False, "off": False}.get(str(value).strip().lower(), value)


def _validate_jobs(jobs: int) -> int:
    if jobs == 0:
        raise ValueError("give a number of workers, or -1 for every core.")
    return jobs


Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]
Penalty = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0)]
_AUTO_AS_NONE, _NONE_AS_AUTO = _parse_as_none("auto"), _serialize_none_as("auto")


class CPSettings(Schema):
    """`ranks`, `lambdas` and `tol` are None where they are automatic."""

    ranks: Annotated[OneOrMore[Rank] | None, _AUTO_AS_NONE, AfterValidator(_normalize_grid), _NONE_AS_AUTO] = None
    lambdas: Annotated[OneOrMore[Penalty] | None, _AUTO_AS_NONE, AfterValidator(_normalize_grid), _NONE_AS_AUTO] = None
    sparse_modes: OneOrMore[str] | None = None
    nonneg_modes: OneOrMore[str] = Field(default=[])
    cv: Annotated[Literal["auto", "replicates", "split-half", "groups", "cells"], AnyCase] = "auto"
    bootstraps: Annotated[Count, Field(le=10_000)] = 10
    search: Annotated[Literal["auto", "grid", "sequential"], AnyCase] = "auto"
    rank_rule: Annotated[str, AnyCase] = "stable"  # a key of model_selection.RANK_RULES, validated there
    se: Annotated[Literal["best", "paired"], AnyCase] = "best"
    fdr: Annotated[float, Field(gt=0, lt=1)] = 0.05
    subject_effect: Annotated[Literal["auto", False], BeforeValidator(_parse_subject_effect)] = "auto"
    keep_gross_values: bool = False
    weight_penalty: Penalty = 0.3
    starts: Annotated[Count, Field(le=1000)] = 3
    final_starts: Annotated[Count, Field(le=1000)] = 5
    final_rank: Rank | None = None
    final_lambda: Penalty | None = None
    tol: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, _AUTO_AS_NONE, _NONE_AS_AUTO] = None
    max_iter: Count = 10_000
    seed: Seed = 42
    jobs: Annotated[int, AfterValidator(_validate_jobs)] = -1
    scheduler: str | None = None


class PLSSettings(Schema):
    """`n_folds` is None for leave-one-out."""

    max_components: Count = 8
    n_folds: Annotated[Annotated[int, Field(ge=2)] | None, _parse_as_none("loo"), _serialize_none_as("loo")] = 5
    fold_type: Annotated[Literal["consecutive", "interleaved", "random"], AnyCase] = "consecutive"
    scale: bool = False
    rule: Annotated[Literal["1se", "onesigma"], AnyCase] = "1se"
    seed: Seed = 42


def _wrap_sources(value: Any) -> list[Any]:
    """Wrap a single source in a list, and drop repeated paths."""
    sources = value if isinstance(value, list | tuple) else [value]
    sources = [str(source) if isinstance(source, PathLike) else source for source in sources]
    return list({source if isinstance(source, str) else id(source): source for source in sources}.values())


def _wrap_annotation(value: Any) -> Any:
    return value if isinstance(value, Mapping | AnnotationSpec) else {"path": value}


def _check_set_sizes(sizes: tuple[int, int]) -> tuple[int, int]:
    if sizes[0] > sizes[1]:
        raise ValueError("give the smallest size first, as in [10, 500].")
    return sizes


def _validate_gene_sets(value: Any, validate_table: Any) -> Any:
    """Accept a mapping from set names to members, besides a table source."""
    if not isinstance(value, Mapping):
        return validate_table(value)
    if any(isinstance(members, str) or not isinstance(members, Iterable) for members in value.values()):
        raise ValueError("give a file, a column of the annotation, or a list of members for each set's name.")
    return {str(name): [str(member) for member in members] for name, members in value.items()}


class AnnotationSpec(Schema):
    """A table about the features. `id` and `name` are its columns, where they cannot be recognized."""

    path: TableSource
    id: str | None = None
    name: str | None = None


class ContextSpec(Schema):
    """Covariates, annotation and gene sets. No cached fit depends on them."""

    metadata: Annotated[list[TableSource], BeforeValidator(_wrap_sources)] = Field(default=[])
    covariates: OneOrMore[str] | None = None
    adjust: OneOrMore[str] = Field(default=[])
    annotation: Annotated[AnnotationSpec, BeforeValidator(_wrap_annotation)] | None = None
    gene_sets: Annotated[
        list[Annotated[TableSource, WrapValidator(_validate_gene_sets)]], BeforeValidator(_wrap_sources)
    ] = Field(default=[])
    set_sizes: Annotated[tuple[Count, Count], AfterValidator(_check_set_sizes)] = (10, 500)
