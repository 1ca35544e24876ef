"""The notebook's side of a run: its parameters, page, results directory and provenance."""

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from rankpick.cli.notebook_parameters import parse_cell_history, reject_unknown_keys
from rankpick.cli.output_directory import DRAFT_VARIABLE, SUMMARY_FILE, OutputDirectory, compute_data_origin
from rankpick.config.data import has_wildcard
from rankpick.config.params import PARAMS_CLASSES, Params, parse_yaml, validate_params
from rankpick.exceptions import InputError
from rankpick.report.files import format_json, write_json
from rankpick.report.index import Summary
from rankpick.report.page import Page, register_formatters
from rankpick.report.project import check_template_version
from rankpick.report.staging import stage_settings
from rankpick.report.text import PathRedactor, escape_markdown
from rankpick.utils.resources import get_available_cores
from rankpick.utils.storage import FORMAT_VERSION, sanitize_file_name

_SOURCE = "notebook parameters"  # the prefix of error messages
_MAX_FIGURE_WORKERS = 2  # they save figures as fast as the notebook creates them
_MAX_LISTED_INPUTS = 20  # in the report; provenance.json lists all
_PACKAGES = ("rankpick", "numpy", "scipy", "numba", "pandas", "tensorly", "matplotlib", "loky", "papermill")


def _get_default_name(params: Params) -> str:
    """Name a run after its first data file: expr.liver.csv.gz gives expr.liver."""
    data = params.get_data_specs()[0]
    if data.example:
        return data.example
    paths = data.path or [""]
    path = Path(paths if isinstance(paths, str) else paths[0])
    path = next(part for part in (path, *path.parents) if not has_wildcard(str(part)))  # quants/*/quant.sf gives quants
    stem = Path(path.stem).stem if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip", ".zst") else path.stem
    return sanitize_file_name(stem) or "run"


def _count_figure_workers(params: Params) -> int:
    """Leave one of the cores that `jobs` allows to the notebook. A PLS report has too few figures to gain."""
    jobs, core_count = getattr(params, "jobs", 1), get_available_cores()
    return max(0, min(jobs if jobs > 0 else core_count + 1 + jobs, core_count, _MAX_FIGURE_WORKERS + 1) - 1)


def _read_git_state() -> dict[str, Any] | None:
    try:
        commit, changes = (
            subprocess.run(["git", *arguments], capture_output=True, check=True).stdout.strip()
            for arguments in (["rev-parse", "HEAD"], ["--no-optional-locks", "status", "--porcelain"])
        )
    except OSError, subprocess.CalledProcessError:
        return None
    return {"commit": commit.decode(), "dirty": bool(changes)}


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield prefix + key, ", ".join(map(str, value)) or "none"
        elif value is not None:
            yield prefix + key, str(value).lower() if isinstance(value, bool) else str(value)


def _display_provenance(page: Page, settings: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    """Display inputs and versions in every format, and the settings in HTML only."""
    inputs = [(Path(path).name, digest) for path, digest in record["inputs"].items()]
    if len(inputs) > _MAX_LISTED_INPUTS:
        digest = sha256("".join(f"{digest}\n" for digest in sorted(record["inputs"].values())).encode()).hexdigest()
        inputs = [(f"{len(inputs):,} files, as the sorted list of their digests, one on each line", digest)]
    page.prose("provenance", record=record, inputs=inputs)
    hidden_keys = ("name", "title", "output_dir", "jobs")
    rows = [(key, page.redactor.redact(text)) for key, text in _flatten_settings(settings) if key not in hidden_keys]
    with page.screen_only(), page.fold("Settings, and how to repeat this run"):
        page.text(f"> {escape_markdown(record['command'])}")
        page.table(pd.DataFrame(rows, columns=["Setting", "Value"]), "settings", "The settings of this analysis.")


class Run:
    """One execution of a notebook, as returned by `start_run`.

    Attributes
    ----------
    params : CPParams or PLSParams
        The validated parameters.
    name, title : str
    page : Page
        The report.
    directory : Path
        Where to write results. It is a draft until `finish` publishes it.
    checkpoints : Path
        The directory of finished fits, for `search`.
    """

    def __init__(
        self, params: Params, variables: Mapping[str, Any], custom_parameters: Mapping[str, Any], is_interactive: bool
    ) -> None:
        self.params, self._custom_parameters = params, custom_parameters
        self.checkpoints = Path(params.output_dir) / ".checkpoints"
        self.name = params.name or _get_default_name(params)
        self._output: OutputDirectory | None = None
        if draft := os.environ.get(DRAFT_VARIABLE):
            self.directory = Path(draft)
        else:
            self._output = OutputDirectory(Path(params.output_dir))
            self.name = params.name or self._output.reserve_name(self.name, compute_data_origin(params))
            self.directory = self._output.create_draft(self.name)
        self.title = params.title or self.name
        redactor = PathRedactor([params.model_dump(), custom_parameters])
        self.page = Page(self.directory, variables, redactor, 0 if is_interactive else _count_figure_workers(params))
        self.page.title(self.title, self.name)
        register_formatters(self.page)

    def finish(
        self,
        sources: Mapping[str, str],
        summary: Summary,
        *,
        resolved: Mapping[str, Any] | None = None,
        fits_computed: int = 0,
        fits_reused: int = 0,
    ) -> None:
        """Display the provenance, write provenance.json and params.yml, and publish the run.

        Parameters
        ----------
        sources : mapping of str to str
            The SHA-256 of each input file, by path.
        summary : Summary
            The run's entry in the index.
        resolved : mapping, optional
            The values that automatic settings took.
        fits_computed, fits_reused : int
            The numbers of new fits, and of fits read from checkpoints.
        """
        self.page.flush()
        settings = {"name": self.name, "title": self.title, "model": self.params.model}
        settings |= self.params.model_dump(mode="json", include={"data"}, exclude_defaults=True)
        settings |= self.params.model_dump(mode="json", include={"blocks"}, exclude_unset=True, exclude_none=True)
        settings |= self.params.model_dump(mode="json", exclude={*settings, "data", "blocks", "sweep", "scheduler"})
        settings |= {**(resolved or {}), **self._custom_parameters}
        destination = Path(self.params.output_dir) / self.name
        record = {
            "format_version": FORMAT_VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "inputs": dict(sources),
            "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
            "platform": f"{platform.system()} {platform.machine()}",
            "git": _read_git_state(),
            "fits_computed": fits_computed,
            "fits_reused": fits_reused,
            "command": shlex.join(["rankpick", "run", str(destination / "params.yml")]),
        }
        # The fingerprint excludes the provenance text, whose date changes with every run.
        content = [settings | {"jobs": None}, sources, record["versions"], self.page.digest.hexdigest(), summary]
        fingerprint = sha256(format_json(content).encode()).hexdigest()
        _display_provenance(self.page, settings, record)
        write_json(record, self.directory / "provenance.json")
        summary_json = format_json({"title": self.title, "fingerprint": fingerprint, **asdict(summary)})
        (self.directory / SUMMARY_FILE).write_text(self.page.redactor.redact(summary_json), encoding="utf-8")
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
        (self.directory / "params.yml").write_text(text, encoding="utf-8")
        codes = ", ".join(finding.code for finding in summary.findings) or "none"
        print(f"{summary.choice}. Findings: {codes}", file=sys.stderr)
        if self._output:
            stage_settings(self.directory, add_notebook_filter=True)
            self._output.publish_draft(self.directory, self.name, compute_data_origin(self.params), sweep={})
            self._output.release_draft(self.directory)
            self._output.write_index()
            self._output = None
            self.directory = self.page.directory = destination
            print(f"Results are in {destination}", file=sys.stderr)


def _is_serializable(value: Any) -> bool:
    try:
        yaml.safe_dump(value)
    except yaml.YAMLError:
        return False
    return True


def _parse_collection(name: str, value: Any) -> Any:
    """Parse a list or mapping, which `papermill -p` passes as a string."""
    if isinstance(value, str) and value.startswith(("[", "{")) and name not in ("name", "title", "output_dir"):
        return parse_yaml(value, f"{_SOURCE}: {name}")
    return value


def start_run(variables: Mapping[str, Any], model: str) -> Run:
    """Validate a notebook's parameters, and create its results directory and page.

    Parameters
    ----------
    variables : mapping
        The notebook's `globals()`. Any name in its parameters cell that rankpick does not define is recorded in
        params.yml without validation.
    model : {"cp", "pls"}
        The model that the notebook fits.

    Returns
    -------
    Run
    """
    if str(variables.get("model") or model).lower() != model:
        raise InputError(f"{_SOURCE}: model is {variables['model']!r}, but this notebook is for '{model}'.")
    check_template_version()
    fields = set(PARAMS_CLASSES[model].model_fields)
    declared, injected = parse_cell_history(variables.get("In", []), _SOURCE)
    reject_unknown_keys(sorted(injected), fields | declared, _SOURCE)
    custom_names = sorted((declared - fields) & variables.keys())
    custom_parameters = {name: variables[name] for name in custom_names if _is_serializable(variables[name])}
    values = {name: _parse_collection(name, variables[name]) for name in fields & variables.keys()}
    if "blocks" in injected and "data" not in injected:
        del values["data"]  # the notebook's default example
    params = validate_params(values | {"model": model}, _SOURCE)
    if params.sweep:
        print("Only `rankpick run` expands `sweep`; this is one run, without it.", file=sys.stderr)
    return Run(params, variables, custom_parameters, is_interactive=not injected)
