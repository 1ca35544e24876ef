"""The output directory. A run is written to a draft, which replaces the previous run only when it is complete.

rankpick replaces only files that it wrote. Each run's manifest lists those files, and the run's origin.
"""

import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from rankpick.config.params import Params, read_params, validate_params
from rankpick.exceptions import InputError, RunError
from rankpick.report.index import IndexEntry, format_summary_csv, is_generated, render_index
from rankpick.report.project import NOTEBOOK_FILE
from rankpick.utils.storage import FORMAT_VERSION, MAX_NAME_BYTES, sanitize_file_name, write_atomically

_is_directory = partial(Path.is_dir, follow_symlinks=False)
_is_occupied = partial(Path.exists, follow_symlinks=False)
_DATA_KEY = re.compile(r"(blocks\.[^.]+\.)?data(\..*)?|blocks(\.[^.]+)?")  # a dotted key that can change the data
SUMMARY_FILE = ".summary.json"
DRAFT_VARIABLE = "RANKPICK_DRAFT"  # set by `rankpick run`, which renders and publishes the draft itself
_MANIFEST_FILE = ".run.json"  # identifies a run directory
_REPORT_FILES = ("report.html", "report.pdf", "report.docx")
_INDEX_FILES = {"index.html": render_index, "summary.csv": format_summary_csv}


@dataclass(frozen=True)
class Origin:
    """Digests, because paths can contain a user name. A digest is empty if it is unknown.

    `data` covers the `data` section, `file` the path of the params file, and `call` the working directory and the
    overrides of `data`.
    """

    data: str = ""
    file: str = ""
    call: str = ""

    def is_rerun_of(self, previous: Origin) -> bool:
        if self.file and previous.file:  # if only `data` differs, the file was edited
            return self.file == previous.file and (self.data == previous.data or self.call == previous.call)
        return bool(self.data) and self.data == previous.data


def _compute_digest(content: Any) -> str:
    return sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _make_relative(path: str | Path, start: str | Path) -> str:
    """Express `path` relative to the directory `start`, with forward slashes."""
    absolute_path = Path(path).expanduser().resolve()
    try:
        return Path(os.path.relpath(absolute_path, Path(start).resolve())).as_posix()
    except ValueError:  # on another Windows drive
        return absolute_path.as_posix()


def compute_data_origin(params: Params) -> Origin:
    """Compute the origin of a run without a params file. Paths are relative, so that a project can be moved."""
    content: list[Any] = [params.model]
    for spec in params.get_data_specs():
        data = spec.model_dump(exclude_defaults=True)
        paths = data.pop("path", [])
        paths = [paths] if isinstance(paths, str) else paths
        content += [data, [_make_relative(path, params.output_dir) for path in paths]]
    return Origin(_compute_digest(content))


def compute_file_origin(path: Path, overrides: Mapping[str, Any], output_dir: Path, params: Params | None) -> Origin:
    """Compute the origin of a run of the params file `path`. `params` is None if the file is invalid."""
    data_overrides = {key: value for key, value in overrides.items() if _DATA_KEY.fullmatch(key)}
    return replace(
        compute_data_origin(params) if params else Origin(),
        file=_compute_digest(_make_relative(path, output_dir)),
        call=_compute_digest([_make_relative(".", output_dir), data_overrides]),
    )


def _read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing or corrupt file gives an empty dict."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return {}


def _list_files(directory: Path) -> list[str]:
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*") if not _is_directory(path)]


def _remove_directory(directory: Path) -> None:
    """Remove as much as possible. Windows does not delete read-only files, such as git objects."""
    shutil.rmtree(directory, ignore_errors=True)
    for path in directory.rglob("*"):
        if not path.is_symlink():
            with suppress(OSError):
                path.chmod(stat.S_IRWXU)
    shutil.rmtree(directory, ignore_errors=True)


def _copy_user_files(old: Path, new: Path, generated_paths: set[Path]) -> Iterator[str]:
    """Copy everything in `old` except `generated_paths` to `new`. Yields a message for each renamed file."""
    for source in old.iterdir():
        if source in generated_paths:
            continue
        target = new / source.name
        if _is_occupied(target) and not (_is_directory(source) and _is_directory(target)):
            names = (f"{source.stem}.kept-{number}{source.suffix}" for number in count(1))
            target = new / next(name for name in names if not _is_occupied(old / name) and not _is_occupied(new / name))
            yield f"rankpick did not write {source}, so it is kept as {target.name}."
        if _is_directory(source):
            target.mkdir(exist_ok=True)
            yield from _copy_user_files(source, target, generated_paths)
            if any(source.iterdir()) and not any(target.iterdir()):  # it held only generated files
                target.rmdir()
        else:
            shutil.copy2(source, target, follow_symlinks=False)


class OutputDirectory:
    """The directory of all runs and their index. Concurrent processes can share it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        for name in _INDEX_FILES:
            if not self._can_replace(name):
                raise InputError(f"rankpick did not write {path / name}. Move it, or choose another output directory.")
        work_directory = self.path / ".work"
        self.failure_directory = work_directory / "failed"
        self._drafts = work_directory / "drafts"
        self._replaced = work_directory / "replaced"  # the previous run, between the two renames of `publish_draft`
        self._reservations = work_directory / "claims"  # default names of runs that are not published yet
        self._unpublished = work_directory / "unpublished"  # finished runs whose directory could not be replaced
        self._sweeps = work_directory / "sweeps"  # the components that the runs of each sweep share
        self._lock = FileLock(work_directory / "lock")
        self._draft_locks: dict[Path, FileLock] = {}
        try:
            for directory in (self._drafts, self._replaced, self.failure_directory, self._unpublished):
                directory.mkdir(parents=True, exist_ok=True)
            with self._lock, TemporaryFile(dir=self.path):  # tests write access, also if the directories exist
                pass
        except OSError as error:
            raise InputError(
                f"{path}: cannot write results there ({error.strerror}). "
                "Choose another directory with `--output` or `output_dir`."
            ) from None

    def _can_replace(self, name: str) -> bool:
        path = self.path / name
        return not _is_occupied(path) or (path.is_file() and is_generated(path))

    def _clean_up(self) -> None:
        """Restore runs whose replacement was interrupted, and remove drafts that no process has locked."""
        for directory in self._replaced.iterdir():
            if (self.path / directory.name).exists():
                _remove_directory(directory)
            else:
                directory.rename(self.path / directory.name)
        # A draft may have no lock file: on Windows, and without flock, filelock deletes it on release.
        for draft in {path.with_suffix("") for path in self._drafts.iterdir()}:
            with suppress(Timeout):
                with FileLock(draft.with_suffix(".lock"), timeout=0):
                    _remove_directory(draft)
                draft.with_suffix(".lock").unlink(missing_ok=True)

    def _read_origin(self, name: str) -> Origin | None:
        """Read the origin of the run called `name`, or None if the name is available."""
        manifest = _read_json(self.path / name / _MANIFEST_FILE)
        if stored := manifest.get("origin") or _read_json(self._reservations / f"{name}.json"):
            return Origin(**stored)
        if not manifest:
            return None
        try:  # 0.1.0 stored no origin
            stored = read_params(self.path / name / "params.yml")
            values = {"model": stored.get("model"), "data": stored.get("data"), "output_dir": str(self.path)}
            return compute_data_origin(validate_params(values, name))
        except InputError:
            return Origin()

    def reserve_name(self, default: str, origin: Origin, suffix_hint: str = "") -> str:
        """Return `default`, or if another dataset's run has it, `default-SUFFIX_HINT`, `default-2` and so on."""
        hints = [sanitize_file_name(f"-{suffix_hint[:30]}")] if suffix_hint else []
        with self._lock:
            self._clean_up()
            for suffix in chain([""], hints, (f"-{number}" for number in count(2))):
                name = default.encode()[: MAX_NAME_BYTES - len(suffix.encode())].decode(errors="ignore") + suffix
                existing_origin = self._read_origin(name)
                if existing_origin is None and origin.data:
                    write_atomically(self._reservations / f"{name}.json", json.dumps(asdict(origin)).encode())
                if existing_origin is None or origin.is_rerun_of(existing_origin):
                    break
        if name != default:
            print(f"'{default}' is another dataset's run, so this is '{name}'. `name` sets it.", file=sys.stderr)
        return name

    def create_draft(self, name: str, notebook_name: str = "") -> Path:
        """Create and lock a draft. The target may hold notebooks but `notebook_name`: papermill saves one early."""
        with self._lock:
            self._clean_up()
            target = self.path / name
            files = [] if (target / _MANIFEST_FILE).exists() else _list_files(target)
            conflicts = [file for file in files if file == notebook_name or not file.endswith(".ipynb")]
            if conflicts or (_is_occupied(target) and not _is_directory(target)):
                raise InputError(f"{target} holds files that rankpick did not write. Choose another `name`.")
            draft = self._drafts / uuid4().hex
            self._draft_locks[draft] = FileLock(draft.with_suffix(".lock"))
            self._draft_locks[draft].acquire()
            draft.mkdir()
        return draft

    def release_draft(self, draft: Path) -> None:
        """Unlock `draft`, and remove it if it was not published."""
        with self._lock:
            self._draft_locks.pop(draft).release()
            self._clean_up()

    def publish_draft(
        self, draft: Path, name: str, origin: Origin | None, sweep: Mapping[str, Any], notebook_hash: str = ""
    ) -> None:
        """Move `draft` to the run directory `name`. Without `origin`, the previous run's origin is kept.

        Files that the user added are kept. So are reports in other formats, if the notebook and results are unchanged.
        """
        target = self.path / name
        identity = [notebook_hash, _read_json(draft / SUMMARY_FILE).get("fingerprint")]
        with self._lock:
            old_manifest, new_files = _read_json(target / _MANIFEST_FILE), _list_files(draft)
            old_files = {*old_manifest.get("files", []), _MANIFEST_FILE}
            is_unchanged = old_manifest.get("identity") == identity
            valid_reports = old_files & set(_REPORT_FILES) - set(new_files) if is_unchanged else set()
            manifest = {
                "format_version": FORMAT_VERSION,
                "files": [*new_files, *sorted(valid_reports)],
                "identity": identity,
                "origin": asdict(origin) if origin else old_manifest.get("origin"),
                **sweep,
            }
            write_atomically(draft / _MANIFEST_FILE, json.dumps(manifest).encode())
            _remove_directory(self._unpublished / name)
            try:
                if target.exists():
                    replaced_paths = {target / file for file in old_files - valid_reports}
                    messages = list(_copy_user_files(target, draft, replaced_paths))
                    target.rename(self._replaced / name)
                    sys.stderr.writelines(f"{message}\n" for message in messages)
            except PermissionError:
                raise RunError(
                    f"{target} cannot be replaced, perhaps because a file in it is open in another program. Close it "
                    f"and run again. Until then the new results are in {draft.rename(self._unpublished / name)}."
                ) from None
            draft.rename(target)
            if sweep:
                (self._sweeps / f"{sweep['sweep']}.json").unlink(missing_ok=True)
            (self._reservations / f"{name}.json").unlink(missing_ok=True)
            for extension in ("json", "ipynb"):
                (self.failure_directory / f"{name}.{extension}").unlink(missing_ok=True)

    def record_failure(
        self, name: str, params_path: Path, message: str, sweep: Mapping[str, Any], is_published: bool = False
    ) -> None:
        """Store a failure for the index. `is_published` means that only rendering failed."""
        record = {"failure": message, "partly": is_published, "file": str(params_path.resolve()), **sweep}
        write_atomically(self.failure_directory / f"{name}.json", json.dumps(record).encode())

    def clear_failures(self, params_paths: Iterable[Path]) -> None:
        """Remove the failures of params files that are run again, because their runs may now have other names."""
        resolved_paths = {str(path.resolve()) for path in params_paths}
        for path in self.failure_directory.glob("*.json"):
            if _read_json(path).get("file") in resolved_paths:
                path.unlink(missing_ok=True)

    def compare_sweeps(self) -> None:
        """Match the CP components of the usable runs of each sweep that changed since it was last compared."""
        model_paths: dict[str, dict[str, Path]] = {}
        for entry in self._read_index_entries():
            path = self.path / entry.name / "model" / "model.nc"
            if entry.sweep and entry.chosen and path.exists() and not (self._sweeps / f"{entry.sweep}.json").exists():
                model_paths.setdefault(entry.sweep, {})[entry.name] = path
        for sweep, paths in model_paths.items():
            from rankpick.decomposition.comparison import find_shared_components  # slow to import

            try:
                table = find_shared_components(paths)
                write_atomically(self._sweeps / f"{sweep}.json", json.dumps(table.to_dict("list")).encode())
            except (InputError, OSError) as error:
                print(f"The runs of the sweep '{sweep}' cannot be compared: {error}", file=sys.stderr)

    def _read_index_entries(self) -> Iterator[IndexEntry]:
        names = {path.parent.name for path in self.path.glob(f"*/{_MANIFEST_FILE}")}
        for name in sorted(names | {path.stem for path in self.failure_directory.glob("*.json")}):
            directory = self.path / name
            record = _read_json(directory / _MANIFEST_FILE) | _read_json(self.failure_directory / f"{name}.json")
            yield IndexEntry(
                name,
                _read_json(directory / SUMMARY_FILE),
                [file for file in (*_REPORT_FILES, NOTEBOOK_FILE) if (directory / file).exists()],
                is_published=record.get("partly", False),
                shared_components=_read_json(self._sweeps / f"{record.get('sweep', '')}.json").get(name, []),
                **{key: record[key] for key in ("sweep", "swept", "failure") if key in record},
            )

    def write_index(self) -> Path:
        """Write index.html and summary.csv. Returns the path of index.html."""
        with self._lock:
            entries = list(self._read_index_entries())
            for name, render in _INDEX_FILES.items():
                if not self._can_replace(name):
                    print(f"rankpick did not write {self.path / name}, so it is left as it is.", file=sys.stderr)
                    continue
                try:
                    write_atomically(self.path / name, render(entries).encode())
                except PermissionError:
                    print(f"{self.path / name} is out of date: it may be open in another program.", file=sys.stderr)
        return self.path / "index.html"
