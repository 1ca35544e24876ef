"""The `rankpick` command. A subcommand imports its own numerical libraries, so that `--help` starts quickly."""

import argparse
import glob
import io
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rankpick import report
from rankpick.cli.plan import PlannedRun, plan_runs
from rankpick.config.params import parse_yaml
from rankpick.exceptions import InputError, RunError
from rankpick.report.files import format_json
from rankpick.report.project import init_project
from rankpick.report.staging import QUARTO_FORMATS


def _parse_formats(text: str) -> list[str]:
    extensions = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not set(extensions) <= QUARTO_FORMATS.keys():
        raise argparse.ArgumentTypeError(f"choose from {','.join(QUARTO_FORMATS)}, not {text!r}")
    return extensions


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _expand_wildcards(patterns: Sequence[Path]) -> list[Path]:
    """Expand `*`, which Windows shells do not. A pattern without a match is kept, to be reported as missing."""
    paths: list[Path] = []
    for pattern in patterns:
        matches = [] if pattern.exists() else sorted(glob.glob(str(pattern)))  # noqa: PTH207
        paths += map(Path, matches or [str(pattern)])
    return list(dict.fromkeys(paths))


def _plan_from_arguments(arguments: argparse.Namespace) -> list[PlannedRun]:
    overrides = {}
    for assignment in arguments.set:
        key, separator, value = assignment.partition("=")
        if not (key and separator):
            raise InputError(f"--set {assignment}: write it as KEY=VALUE.")
        overrides[key] = parse_yaml(value, f"--set {key}")
    if arguments.output:
        overrides["output_dir"] = arguments.output
    parallel = {key: value for key in ("jobs", "scheduler") if (value := getattr(arguments, key, None)) is not None}
    return plan_runs(_expand_wildcards(arguments.params), overrides, parallel)


def _run_params(arguments: argparse.Namespace) -> int:
    from rankpick.cli.batch import run_batch

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop the kernel, as Ctrl-C does
    return run_batch(_plan_from_arguments(arguments), [] if arguments.no_render else arguments.to)


def _check_params(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no cleanup is needed, and Numba turns Ctrl-C into a SystemError
    status = 0
    for run in _plan_from_arguments(arguments):
        try:
            if isinstance(run.params, InputError):
                raise run.params
            description = getattr(report, f"describe_{run.params.model}_run")(run.params)
            print(f"== {run.name}\n{description}")
        except InputError as error:
            print(f"error: {run.name}: {error}", file=sys.stderr)
            status = 2
    return status


def _select_from_scores(arguments: argparse.Namespace) -> int:
    from rankpick.diagnostics.search_findings import collect_selection_findings
    from rankpick.model_selection.grid_search import select_from_file

    selection = select_from_file(arguments.scores, arguments.rank_rule)
    print(format_json(selection.as_json() | {"findings": collect_selection_findings(selection)}), end="")
    return 0


def _compare_runs(arguments: argparse.Namespace) -> int:
    from rankpick.decomposition.comparison import describe_comparison

    print(describe_comparison(*arguments.runs))
    return 0


def _init_project(arguments: argparse.Namespace) -> int:
    written, existing = init_project(arguments.directory)
    print(*(f"wrote {name}" for name in written), *(f"kept your {name}" for name in existing), sep="\n")
    print(f"Next, in {arguments.directory}: rankpick run params/*.yml")
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankpick", description="Choose the rank and sparsity of a CP model, or PLS components, and report why."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler)
        return subparser

    run = add_command("run", _run_params, "run each params file, render its report, and write the index")
    check = add_command("check", _check_params, "load the data, and show the design and the estimated run time")
    for subparser in (run, check):
        subparser.add_argument("params", nargs="+", type=_parse_path, metavar="PARAMS", help="a YAML params file")
        subparser.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key: preprocess.center=true"
        )
        subparser.add_argument("--output", metavar="DIR", help="output directory (default: reports)")
        subparser.add_argument("--jobs", type=int, metavar="N", help="workers (default: every core)")
    run.add_argument("--to", type=_parse_formats, default=["html"], metavar="html,pdf,docx", help="default: html")
    run.add_argument("--no-render", action="store_true", help="write the results, but no report")
    run.add_argument("--scheduler", metavar="ADDRESS", help="fit on the Dask cluster at this address")
    select = add_command("select", _select_from_scores, "apply the selection rules to a score table, and print JSON")
    select.add_argument("scores", type=_parse_path, metavar="SCORES.csv")
    select.add_argument("--rank-rule", default="1se", help="as rank_rule in a params file (default: 1se)")
    compare = add_command("compare", _compare_runs, "match the components of two runs by their labels")
    compare.add_argument("runs", nargs=2, type=_parse_path, metavar="RUN", help="a run directory, or its model.nc")
    init = add_command("init", _init_project, "write a project that runs as it is; overwrites nothing")
    init.add_argument("directory", type=_parse_path, metavar="DIR")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns the exit status: 0 on success, 2 for invalid input, and 1 for other errors."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal encoding has λ
    arguments = _build_parser().parse_args(argv)
    try:
        return arguments.handler(arguments)
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\nInterrupted. Finished fits are kept: run again to resume.", file=sys.stderr)
        return 1
