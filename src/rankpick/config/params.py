"""The parameters of a run, from a YAML file or from papermill."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import AfterValidator, Field, model_validator

from rankpick.config.data import BlockDataSpec, DataSpec, Preprocess, RegressionSpec
from rankpick.config.schema import AnyCase, Schema
from rankpick.config.settings import ContextSpec, CPSettings, PLSSettings
from rankpick.exceptions import InputError
from rankpick.utils.storage import MAX_NAME_BYTES, sanitize_file_name
from rankpick.utils.text import suggest_name

DEFAULT_OUTPUT_DIR = "reports"
_RESERVED_NAMES = {"index.html", "summary.csv", "_quarto.yml", "theme.css", "references.bib", "templates", "assets"}


def _validate_run_name(name: str) -> str:
    if not name or name != sanitize_file_name(name) or name.lower() in _RESERVED_NAMES:
        raise ValueError(
            f"{name!r} cannot name a directory inside the output directory. Use up to {MAX_NAME_BYTES} characters, "
            'without / \\ : * ? " < > | or a dot at either end; `title` takes any text.'
        )
    return name


class _RunParams(Schema):
    name: Annotated[str, AfterValidator(_validate_run_name)] | None = None
    title: str | None = None
    output_dir: Annotated[str, AfterValidator(os.path.expanduser)] = DEFAULT_OUTPUT_DIR
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default={})


class BlockSpec(ContextSpec):
    """One entry of `blocks`: a data type measured on the same subjects as the others. `weight` is None if automatic."""

    data: BlockDataSpec
    preprocess: Preprocess = Field(default_factory=Preprocess)
    weight: Annotated[float, Field(gt=0)] | None = None


def _select_set_fields(spec: Schema, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in names if name in spec.model_fields_set}


class CPParams(ContextSpec, CPSettings, _RunParams):
    """The keys of a params file with `model: cp`."""

    model: Annotated[Literal["cp"], AnyCase] = "cp"
    data: DataSpec | None = None
    blocks: Annotated[dict[Annotated[str, Field(min_length=1)], BlockSpec], Field(min_length=1)] | None = None
    preprocess: Preprocess = Field(default_factory=Preprocess)
    sample_mode: str | None = None
    validation: dict[str, Any] | None = None  # overrides of `data`; with `blocks`, such overrides by block name

    @model_validator(mode="after")
    def _validate_blocks(self) -> Self:
        if self.data is None and self.blocks is None:
            raise ValueError("'data' is required, or 'blocks' for several data types.")
        if self.blocks is None:
            return self
        if self.data is not None:
            raise ValueError("give either `data` or `blocks`, not both.")
        if self.annotation or self.gene_sets:
            raise ValueError("with `blocks`, put `annotation` and `gene_sets` inside the block that they describe.")
        for name, block in self.blocks.items():
            if block.covariates is not None or block.adjust:
                raise ValueError(f"blocks.{name}: `covariates` and `adjust` apply to all blocks. Move them to the top.")
        for name in (self.validation or {}).keys() - self.blocks.keys():
            raise ValueError(f"validation: '{name}' is not a block. {suggest_name(name, self.blocks)}")
        return self

    def get_blocks(self) -> dict[str, BlockSpec]:
        """Return each block, with the top-level context and `preprocess` keys as its defaults.

        `data` is returned as one block whose name is the empty string.
        """
        defaults = _select_set_fields(self, ContextSpec.model_fields)
        preprocess = self.preprocess.model_dump(exclude_unset=True)
        resolved_blocks = {}
        for name, block in (self.blocks or {"": BlockSpec.model_construct(data=self.data)}).items():
            block_preprocess = preprocess | block.preprocess.model_dump(exclude_unset=True)
            update = defaults | _select_set_fields(block, ContextSpec.model_fields)
            update["preprocess"] = Preprocess.parse(block_preprocess, f"blocks.{name}.preprocess")
            resolved_blocks[name] = block.model_copy(update=update)
        return resolved_blocks

    def get_data_specs(self) -> list[DataSpec]:
        """Return `data`, or that of each block."""
        return [block.data for block in self.get_blocks().values()]


class PLSParams(PLSSettings, _RunParams):
    """The keys of a params file with `model: pls`."""

    model: Annotated[Literal["pls"], AnyCase] = "pls"
    data: RegressionSpec

    def get_data_specs(self) -> list[RegressionSpec]:
        """Return `data` in a list, as CPParams does."""
        return [self.data]


Params = CPParams | PLSParams
PARAMS_CLASSES: dict[str, type[Params]] = {"cp": CPParams, "pls": PLSParams}


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as strings for the schema to convert: YAML itself reads NO as false and 010 as 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML with every scalar except null as a string. `source` names the text in error messages."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{source}{line}: not valid YAML: {error.problem}. Use plain spaces, not tabs or non-breaking ones, "
            "and put text that has punctuation or backslashes in 'single quotes'."
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{source}: this is not YAML text. Save it as UTF-8.") from None


def read_params(path: Path) -> dict[str, Any]:
    """Read the keys of a params file, without validating them."""
    try:
        values = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML params file.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: a params file holds keys and values, and at least `data:`.")
    return values


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` with each dotted key of `overrides`, such as `preprocess.center`, set."""
    merged = dict(values)
    for dotted_key, value in overrides.items():
        key, _, nested_key = dotted_key.partition(".")
        nested = merged[key] if isinstance(merged.get(key), dict) else {}
        merged[key] = apply_overrides(nested, {nested_key: value}) if nested_key else value
    return merged


def get_model_name(values: Mapping[str, Any], source: str) -> str:
    """Return the key of PARAMS_CLASSES that `values["model"]` names."""
    name = str(values.get("model") or "cp").strip().lower()
    if name not in PARAMS_CLASSES:
        choices = " or ".join(map(repr, PARAMS_CLASSES))
        raise InputError(f"{source}: model: should be {choices}, not {values['model']!r}.")
    return name


def validate_params(values: Mapping[str, Any], source: str) -> Params:
    """Validate `values` against the schema of their model. `source` prefixes error messages."""
    return PARAMS_CLASSES[get_model_name(values, source)].parse(values, source)
