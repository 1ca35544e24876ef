"""Expansion of params files and their sweeps into runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from rankpick.cli.notebook_parameters import extract_custom_parameters
from rankpick.cli.output_directory import Origin, compute_file_origin
from rankpick.config.params import (
    DEFAULT_OUTPUT_DIR,
    PARAMS_CLASSES,
    CPParams,
    Params,
    apply_overrides,
    get_model_name,
    read_params,
    validate_params,
)
from rankpick.exceptions import InputError
from rankpick.report.text import PathRedactor
from rankpick.utils.storage import sanitize_file_name

MAX_SWEEP_RUNS = 1000


@dataclass(frozen=True)
class PlannedRun:
    """One run to execute. `params` is the validation error if the parameters are invalid.

    `sweep` is empty, or holds the sweep's name under "sweep" and this run's values under "swept".
    """

    name: str
    has_explicit_name: bool
    params_path: Path
    output_dir: Path
    origin: Origin
    params: Params | InputError
    redactor: PathRedactor
    custom_parameters: dict[str, Any] = field(default_factory=dict)
    sweep: dict[str, Any] = field(default_factory=dict)

    def add_name_suffix(self, name: str) -> PlannedRun:
        """Return a copy named `name`. Its sweep gets the same suffix, so that the index keeps sweeps apart."""
        params = self.params if isinstance(self.params, InputError) else self.params.model_copy(update={"name": name})
        sweep = self.sweep and self.sweep | {"sweep": self.sweep["sweep"] + name.removeprefix(self.name)}
        return replace(self, name=name, params=params, sweep=sweep)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={_format_value(item)}" for key, item in value.items())
    return ",".join(map(_format_value, value)) if isinstance(value, list) else str(value)


def _list_combinations(sweep: Any, path: Path) -> list[dict[str, Any]]:
    """List the overrides of each run. An empty `sweep` gives one empty combination."""
    if not (isinstance(sweep, dict) and all(isinstance(values, list) and values for values in sweep.values())):
        raise InputError(f"{path}: sweep: give each key a list of values, as in `seed: [1, 2, 3]`.")
    if fixed_keys := {"name", "output_dir", "sweep"} & sweep.keys():
        raise InputError(f"{path}: sweep: `{fixed_keys.pop()}` cannot be swept.")
    if (run_count := prod(map(len, sweep.values()))) > MAX_SWEEP_RUNS:
        raise InputError(f"{path}: sweep: {run_count:,} runs exceed the limit of {MAX_SWEEP_RUNS:,}.")
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def _get_default_name(path: Path) -> str:
    return sanitize_file_name(path.stem) or "run"


def _check_rank_rule(params: Params, path: Path) -> None:
    """The rules are defined above `config`, in a package that is slow to import, so the default is not checked."""
    if isinstance(params, CPParams) and params.rank_rule != CPParams.model_fields["rank_rule"].default:
        from rankpick.model_selection.grid_search import get_rank_rule

        try:
            get_rank_rule(params.rank_rule, params.search)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _expand_sweep(values: Mapping[str, Any], path: Path, overrides: Mapping[str, Any]) -> list[PlannedRun]:
    runs = []
    base_values = {**values, "name": values.get("name") or _get_default_name(path), "sweep": None}
    for combination in _list_combinations(values.get("sweep") or {}, path):
        run_values = apply_overrides(base_values, combination)
        custom = extract_custom_parameters(run_values, str(path))
        params = validate_params({key: value for key, value in run_values.items() if key not in custom}, str(path))
        _check_rank_rule(params, path)
        name, sweep, redactor = str(params.name), {}, PathRedactor([run_values, str(path)])
        if combination:
            swept = {key: redactor.redact(_format_value(value)) for key, value in combination.items()}
            sweep = {"sweep": name, "swept": swept}
            title = f"{params.title or name} ({', '.join(f'{key} {value}' for key, value in swept.items())})"
            name = sanitize_file_name("_".join([name, *(f"{key}-{value}" for key, value in swept.items())]))
            params = params.model_copy(update={"name": name, "title": title})
        output_dir = Path(params.output_dir)
        origin = compute_file_origin(path, overrides, output_dir, params)
        runs.append(
            PlannedRun(name, bool(values.get("name")), path, output_dir, origin, params, redactor, custom, sweep)
        )
    return runs


def _check_unique_directories(runs: Sequence[PlannedRun], path: Path) -> None:
    """Default names from different params files may collide: those runs get a suffix when they start."""
    run_by_directory: dict[str, PlannedRun] = {}
    for run in runs:
        first = run_by_directory.setdefault(str(run.output_dir / run.name).casefold(), run)
        is_explicit = run.has_explicit_name or first.has_explicit_name
        if first is not run and (is_explicit or run.params_path == first.params_path):
            raise InputError(f"{path}: two runs would share a directory. Give each its own `name` and sweep values.")


def plan_runs(paths: Sequence[Path], overrides: Mapping[str, Any], parallel: Mapping[str, Any]) -> list[PlannedRun]:
    """Validate each params file. A key in `overrides` is not swept. `parallel` sets only keys that the model has."""
    runs: list[PlannedRun] = []
    for path in paths:
        values = dict(overrides)
        try:
            stored = read_params(path)
            if isinstance(stored.get("sweep"), dict):
                stored["sweep"] = {key: items for key, items in stored["sweep"].items() if key not in overrides}
            values = apply_overrides(stored, overrides)
            fields = PARAMS_CLASSES[get_model_name(values, str(path))].model_fields
            values |= {key: value for key, value in parallel.items() if key in fields}
            new_runs = _expand_sweep(values, path, overrides)
            _check_unique_directories([*runs, *new_runs], path)
            runs += new_runs
        except InputError as error:
            output_dir = Path(str(values.get("output_dir") or DEFAULT_OUTPUT_DIR)).expanduser()
            name = sanitize_file_name(str(values.get("name") or "")) or _get_default_name(path)
            if any(run.name.casefold() == name.casefold() for run in runs):
                name = sanitize_file_name(f"{name} ({path.parent.name}_{path.name})")
            origin = compute_file_origin(path, overrides, output_dir, None)
            redactor = PathRedactor([values, str(path)])
            runs.append(PlannedRun(name, bool(values.get("name")), path, output_dir, origin, error, redactor))
    return runs
