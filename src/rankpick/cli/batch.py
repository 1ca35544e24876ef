"""`rankpick run`: execute each planned run with papermill, render and publish it, then write the index."""

import atexit
import gc
import json
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from jupyter_client import KernelClient, KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from rankpick.cli.output_directory import DRAFT_VARIABLE, SUMMARY_FILE, OutputDirectory
from rankpick.cli.plan import PlannedRun
from rankpick.exceptions import InputError, RunError
from rankpick.report.project import NOTEBOOK_FILE, UPGRADE_HINT, check_template_version, find_notebook
from rankpick.report.staging import INSTALL_HINT, Quarto, find_quarto, stage_report, stage_settings
from rankpick.report.text import PathRedactor
from rankpick.utils.resources import GC_THRESHOLD, SUBPROCESS_ENVIRONMENT
from rankpick.utils.storage import write_atomically

_MAX_TEMPORARY_PATH_BYTES = 75  # macOS limits a socket path to 103 bytes, and the socket's name adds 21
_STARTUP_TIMEOUT = 300  # seconds; a cluster's shared file system can be this slow
_KERNEL_NAME = "rankpick"
_LOG_FILE = "kernel.log"
_MISSING_NAME_ERRORS = ("ImportError", "ModuleNotFoundError", "AttributeError")


class _ClientTrackingManager(KernelManager):
    """Remembers its client, whose sockets nbclient leaves open when it did not start the kernel."""

    last_client: KernelClient | None = None

    def client(self, **options: Any) -> Any:
        self.last_client = super().client(**options)
        return self.last_client


@contextmanager
def _start_kernel(directory: Path, draft: Path) -> Iterator[KernelManager]:
    """Start a kernel with its files in `directory`. Installed kernelspecs are ignored."""
    # -P keeps a project's modules from shadowing the standard library while the kernel starts.
    command = [sys.executable, "-P", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    # The kernel imports its libraries while this process imports papermill. They need no garbage collection.
    startup_code = "import gc; gc.disable(); import rankpick.cli.notebook_run; gc.freeze(); gc.enable()"
    startup_code += f"; gc.set_threshold({GC_THRESHOLD})"
    options = ["--HistoryManager.enabled=False", f"--IPKernelApp.exec_lines={startup_code}"]
    kernelspec = {"argv": [*command, *options], "language": "python"}
    (directory / _KERNEL_NAME).mkdir()
    (directory / _KERNEL_NAME / "kernel.json").write_text(json.dumps(kernelspec), encoding="utf-8")
    manager = _ClientTrackingManager(
        kernel_name=_KERNEL_NAME,
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(directory)], ensure_native_kernel=False),
        client_class="jupyter_client.asynchronous.AsyncKernelClient",  # nbclient needs it to detect a dead kernel
        connection_file=str(directory / "connection.json"),
        **({"transport": "ipc", "ip": str(directory / "kernel")} if os.name == "posix" else {}),  # no TCP port
    )
    environment = {**SUBPROCESS_ENVIRONMENT, **os.environ, DRAFT_VARIABLE: str(draft)}
    environment["RANKPICK_STDERR_IS_TTY"] = "1" if sys.stderr.isatty() else ""  # papermill relays the stderr of cells
    with (directory / _LOG_FILE).open("wb") as log:
        manager.start_kernel(env=environment, stdout=log, stderr=log)
    try:
        yield manager
    finally:
        # The signal goes to the process group. SIGKILL would also end the process that removes the workers' files.
        with suppress(ProcessLookupError, PermissionError):
            manager.signal_kernel(signal.SIGTERM)
        manager.finish_shutdown(pollinterval=0.01)
        if manager.last_client:
            manager.last_client.stop_channels()
        manager.cleanup_resources()


def _run_papermill(
    path: Path, parameters: dict[str, Any], manager: KernelManager, draft: Path, on_start: Callable[[], None]
) -> None:
    import nbformat
    import papermill
    from nbclient.exceptions import DeadKernelError

    on_start()
    directory = Path(manager.connection_file).parent
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    # papermill would read braces in a user's path as placeholders.
    input_path, output_path = path.copy(directory / "input.ipynb"), directory / "output.ipynb"
    try:
        notebook = papermill.execute_notebook(
            input_path,
            output_path,
            parameters,
            kernel_name="python3",  # selects the syntax of the injected parameters
            km=manager,
            start_timeout=_STARTUP_TIMEOUT,
            progress_bar=False,
            request_save_on_cell_execute=False,
            autosave_cell_every=0,
            stderr_file=sys.stderr,
        )
    except nbformat.ValidationError as error:
        raise InputError(f"{path} is not a valid notebook ({error!s:.200}). Repair it, or copy it again.") from None
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            raise InputError(error.evalue) from None
        if error.ename in _MISSING_NAME_ERRORS and "'rankpick" in error.evalue:
            raise InputError(f"{path}: {error.evalue}. {UPGRADE_HINT}") from None
        output_path.copy(draft / NOTEBOOK_FILE)
        raise RunError(f"{error.ename}: {error.evalue}") from None
    except DeadKernelError:
        raise RunError("The notebook's kernel died, perhaps for lack of memory. Run again to resume.") from None
    except (RuntimeError, MemoryError) as error:
        last_log_line = (directory / _LOG_FILE).read_text("utf-8", "replace").strip().rpartition("\n")[2]
        raise RunError(
            f"The notebook's kernel did not start, perhaps for lack of memory: {error!r}. {last_log_line}"
        ) from None
    notebook.metadata.papermill.update(input_path=path.name, output_path=NOTEBOOK_FILE)
    for cell in notebook.cells:
        if "outputs" in cell:  # stderr holds progress messages
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    write_atomically(draft / NOTEBOOK_FILE, PathRedactor(parameters).redact(nbformat.writes(notebook)).encode())


def execute_notebook(path: Path, parameters: dict[str, Any], draft: Path, on_start: Callable[[], None]) -> None:
    """Execute notebooks/MODEL.ipynb at `path` with results in `draft`. It is saved there, also if a cell fails.

    `on_start` is called before the first cell, when this process has finished its imports.
    """
    is_too_long = os.name == "posix" and len(os.fsencode(gettempdir())) > _MAX_TEMPORARY_PATH_BYTES
    with (
        TemporaryDirectory(dir="/tmp" if is_too_long else None, ignore_cleanup_errors=True) as directory,
        _start_kernel(Path(directory), draft) as manager,
    ):
        _run_papermill(path, parameters, manager, draft, on_start)


def _render_reports(draft: Path, extensions: Sequence[str], quarto: Quarto | None) -> list[str]:
    """Render each format independently. Returns the error messages."""
    try:
        stage_report(draft)  # also without any format, so that the user can run Quarto later
    except (InputError, OSError) as error:
        return [f"No report. {error}"]
    messages = []
    for extension in extensions:
        try:
            if quarto:
                quarto.render_report(draft, extension)
            else:
                from rankpick.report.plain_page import write_plain_page  # slow to import, and rarely needed

                write_plain_page(draft)
        except (RunError, OSError) as error:
            (draft / f"report.{extension}").unlink(missing_ok=True)
            messages.append(f"No {extension.upper()} report. {error}")
    return messages


def _start_quarto(draft: Path, extensions: Sequence[str], quarto: Quarto | None) -> None:
    if quarto and extensions:
        with suppress(InputError, OSError):  # `_render_reports` reports it
            stage_settings(draft)
            quarto.start(draft, extensions[0])


def _publish_run(
    run: PlannedRun, output: OutputDirectory, extensions: Sequence[str], quarto: Quarto | None
) -> list[str]:
    """Execute `run`, and publish its results and every report that renders. Returns the render errors."""
    if isinstance(run.params, InputError):
        raise run.params
    print(f"== {run.name}", file=sys.stderr)
    notebook_path = find_notebook(run.params.model)
    draft = output.create_draft(run.name, NOTEBOOK_FILE)
    try:
        parameters = run.params.model_dump(mode="json", exclude_unset=True) | run.custom_parameters
        try:
            execute_notebook(notebook_path, parameters, draft, lambda: _start_quarto(draft, extensions, quarto))
            if not (draft / SUMMARY_FILE).exists():
                raise RunError(f"{notebook_path} ended without calling `run.finish`.")
            messages = _render_reports(draft, extensions, quarto)
        finally:
            if quarto:
                quarto.stop(draft)
        # A run that is repeated from its own params.yml keeps the origin of its first params file.
        is_repeat = run.params_path.resolve().parent == (output.path / run.name).resolve()
        notebook_hash = sha256(notebook_path.read_bytes()).hexdigest()
        output.publish_draft(draft, run.name, None if is_repeat else run.origin, run.sweep, notebook_hash)
        return messages
    except RunError as error:
        with suppress(OSError):
            saved_path = shutil.move(draft / NOTEBOOK_FILE, output.failure_directory / f"{run.name}.ipynb")
            error.add_note(f"The partially executed notebook: {saved_path}")
        raise
    finally:
        output.release_draft(draft)


def _try_run(run: PlannedRun, output: OutputDirectory, extensions: Sequence[str], quarto: Quarto | None) -> int:
    """Publish `run`, or report its failure on stderr and in the index. Returns the exit status."""
    if not run.has_explicit_name:
        run = run.add_name_suffix(output.reserve_name(run.name, run.origin, run.params_path.resolve().parent.name))
    try:
        messages = _publish_run(run, output, extensions, quarto)
    except (InputError, RunError, OSError) as error:
        print(f"error: {run.name}: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        output.record_failure(run.name, run.params_path, run.redactor.redact(str(error)), run.sweep)
        return 2 if isinstance(error, InputError) else 1
    if not messages:
        return 0
    print(*(f"error: {run.name}: {message}" for message in messages), sep="\n", file=sys.stderr)
    print(f"Everything else is in {output.path / run.name}", file=sys.stderr)
    message = run.redactor.redact("\n".join(messages))
    output.record_failure(run.name, run.params_path, message, run.sweep, is_published=True)
    return 1


def run_batch(runs: Sequence[PlannedRun], extensions: list[str]) -> int:
    """Execute `runs` and render them to `extensions`. A failure does not stop other runs. Returns the exit status."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # skips the garbage collections of the interpreter's shutdown
    check_template_version()
    quarto = find_quarto()
    if extensions and not quarto:
        if extensions != ["html"]:
            raise InputError(f"PDF and DOCX need Quarto, which was not found. {INSTALL_HINT}")
        print(f"Quarto was not found, so reports will be plain HTML. {INSTALL_HINT}", file=sys.stderr)
    outputs = {path: OutputDirectory(path) for path in dict.fromkeys(run.output_dir for run in runs)}
    for output in outputs.values():
        output.clear_failures(run.params_path for run in runs)
    # Invalid runs come first, so that every validation error is reported before the first fit.
    ordered_runs = sorted(runs, key=lambda run: not isinstance(run.params, InputError))
    try:
        statuses = {_try_run(run, outputs[run.output_dir], extensions, quarto) for run in ordered_runs}
        for output in outputs.values():
            output.compare_sweeps()
    finally:
        for output in outputs.values():
            print(f"Index: {output.write_index()}")
    return min(statuses - {0}, default=0)
