"""Staging a run directory as a self-contained Quarto project, and rendering it."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

from rankpick.exceptions import InputError, RunError
from rankpick.report.project import (
    NOTEBOOK_FILE,
    QUARTO_SETTINGS,
    SUPPORT_DIRECTORY,
    find_project_file,
    get_search_path,
)
from rankpick.utils.storage import write_atomically

WORD_JOINER = "\u2060"  # invisible; hides a shortcode from Quarto until literal.lua removes it
# For outputs with these MIME types, Quarto links to scripts on the web.
_SCRIPTED_MIME_TYPES = ("text/html", "application/javascript", "application/vnd.jupyter.widget-view+json")
_MAX_PATH_BYTES = 255  # Path.is_file raises for a longer name
_NON_PATH_KEYS = ("project", "title", "subtitle")
_OPTION_LINES = re.compile(r"\s*((?:#\s*\|.*\n?)*)")
_BLOCK_CAPTION = re.compile(r"#\s*\| ?tbl-cap: *[>|].*\n(?:#\s*\|  .*\n)+")
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---[ \t]*(?:\n|\Z)", re.S)
_PATH_IN_MARKDOWN = re.compile(
    r"""(!\[(?:[^\[\]]|\[[^\]]*\])*\]\(<?|<img\s[^>]*?src=["']|\{\{< include )([^)>"'\n]+)"""
)
INSTALL_HINT = "Install it from quarto.org, or with `conda install -c conda-forge quarto`."
QUARTO_FORMATS = {"html": "html", "pdf": "typst", "docx": "docx"}  # by file extension
_CONDA_TOOLS = {"DENO": "deno", "PANDOC": "pandoc", "ESBUILD": "esbuild", "TYPST": "typst", "DART_SASS": "sass"}
# Quarto logs these and still exits with status 0.
_FATAL_WARNINGS = ("Unable to resolve crossref", "Could not fetch resource", "Citeproc: citation")
_PROFILE_FILE = "_quarto-wait.yml"
_STARTUP_FILES = (_PROFILE_FILE, ".quarto", ".gitignore")


def _load_yaml(text: str, source: object) -> dict[str, Any]:
    try:
        content = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {error}") from None
    return content if isinstance(content, dict) else {}


def _dump_yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120)


def parse_cell_options(source: str) -> dict[str, Any]:
    """Parse Quarto's `#|` options at the top of a code cell.

    >>> parse_cell_options("#| label: fig-a\\n#| include: false\\nplot()")
    {'label': 'fig-a', 'include': False}
    """
    text = re.sub(r"(?m)^#\s*\| ?", "", _OPTION_LINES.findall(source)[0])
    return _load_yaml(text, "Cell options (start a caption with `>-`, and indent its lines)")


def parse_notebook(content: bytes) -> dict[str, Any]:
    """Parse notebook JSON, and join its lists of lines. nbformat takes too long to import for Quarto's filter."""
    notebook = json.loads(content)
    for cell in notebook["cells"]:
        outputs = cell.get("outputs", [])
        cell["source"] = "".join(cell["source"])
        for bundle in [*(output.get("data", {}) for output in outputs), *cell.get("attachments", {}).values()]:
            bundle |= {key: "".join(value) for key, value in bundle.items() if not key.endswith("json")}
        for output in outputs:
            if "text" in output:
                output["text"] = "".join(output["text"])
    return notebook


def format_notebook(notebook: dict[str, Any]) -> bytes:
    """Serialize `notebook` with its text as lists of lines, the only form that Quarto reads."""

    def split_lines(value: Any, key: str = "") -> Any:
        if isinstance(value, dict) and key != "metadata" and not key.endswith("json"):
            return {item_key: split_lines(item, item_key) for item_key, item in value.items()}
        if key in ("cells", "outputs"):
            return [split_lines(item) for item in value]
        is_text = isinstance(value, str) and (key in ("source", "text", "image/svg+xml") or key.startswith("text/"))
        return value.splitlines(keepends=True) if is_text else value

    return json.dumps(split_lines(notebook), indent=1, ensure_ascii=False).encode()


class _ResourceCopier:
    """Copies the files that a report refers to into the run directory, because Typst reads nothing above it."""

    def __init__(self, directory: Path, search_path: Sequence[Path]) -> None:
        self.directory, self.search_path = directory, search_path

    def _copy_file(self, name: str) -> str | None:
        """Return the path of the copy relative to the run directory, or None if `name` is not an outside file."""
        if len(name.encode()) > _MAX_PATH_BYTES or not Path(name).suffix:
            return None
        source = next((parent / name for parent in self.search_path if (parent / name).is_file()), None)
        if source is None or source.is_relative_to(self.directory):
            return None
        target = self.directory / SUPPORT_DIRECTORY / "files" / source.name
        if target.exists() and target.read_bytes() != source.read_bytes():
            target = target.with_stem(f"{target.stem}-{sha256(source.read_bytes()).hexdigest()[:8]}")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        return target.relative_to(self.directory).as_posix()

    def rewrite_settings(self, value: Any) -> Any:
        """Return the YAML `value` with each file path replaced by that of its copy."""
        if isinstance(value, dict):
            return {key: item if key in _NON_PATH_KEYS else self.rewrite_settings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.rewrite_settings(item) for item in value]
        return (self._copy_file(value) or value) if isinstance(value, str) else value

    def rewrite_markdown(self, text: str) -> str:
        """Return `text` with the paths of images and included files replaced by those of their copies."""

        def replace_path(match: re.Match[str]) -> str:
            name = match[2].rstrip()
            copy_path = self._copy_file(unquote(name))
            return match[1] + quote(copy_path) + match[2].removeprefix(name) if copy_path else match[0]

        return _PATH_IN_MARKDOWN.sub(replace_path, text)


def _merge_bibliographies(first: str | list[str], second: list[str]) -> list[str]:
    return list(dict.fromkeys([*(first if isinstance(first, list) else [first]), *second]))


def stage_settings(directory: Path, *, add_notebook_filter: bool = False) -> None:
    """Copy the project's _quarto.yml, and the files that it names, into `directory`.

    `add_notebook_filter` makes Quarto stage the notebook as it reads it: papermill saves it only after the run.
    """
    source = find_project_file(QUARTO_SETTINGS)
    settings = _load_yaml(source.read_text(encoding="utf-8"), source)
    settings["bibliography"] = _merge_bibliographies(settings.get("bibliography", []), ["references.bib"])
    settings = _ResourceCopier(directory, [*get_search_path("reports"), Path()]).rewrite_settings(settings)
    if add_notebook_filter:
        command = f'"{Path(sys.executable).as_posix()}" -m {__name__} "{Path.cwd().as_posix()}"'
        settings["ipynb-filters"] = [*settings.get("ipynb-filters", []), command]
    comment = "# A copy for this run, replaced by the next. Edit the project's reports/_quarto.yml instead.\n"
    write_atomically(directory / "_quarto.yml", (comment + _dump_yaml(settings)).encode())


def _escape_shortcodes(text: str) -> str:
    return re.sub(r"\{(?=\{+<)", "{" + WORD_JOINER, text)


def _stage_output(output: dict[str, Any], copier: _ResourceCopier, is_markdown: bool) -> None:
    data = output.get("data", {})
    if "text/markdown" in data:
        data["text/markdown"] = copier.rewrite_markdown(data["text/markdown"])
    elif "text/html" in data and not any(mime_type.startswith("image/") for mime_type in data):
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", data["text/html"]))])
        data["text/markdown"] = f"{fence}{{=html}}\n{data['text/html'].replace('{{<', '{{&lt;')}\n{fence}"
    for mime_type in _SCRIPTED_MIME_TYPES:
        data.pop(mime_type, None)
    if "text/plain" in data:
        data["text/plain"] = _escape_shortcodes(data["text/plain"])
    if "text" in output:
        output["text"] = (copier.rewrite_markdown if is_markdown else _escape_shortcodes)(output["text"])


def _stage_code_cell(cell: dict[str, Any], copier: _ResourceCopier) -> None:
    options = parse_cell_options(cell["source"])
    for output in cell["outputs"]:
        _stage_output(output, copier, options.get("output") == "asis")
    if isinstance(caption := options.get("tbl-cap"), str):
        # Quarto reads a block scalar here as starting with a blank line, and prints the cell's markup as text.
        option_line = f"#| tbl-cap: {json.dumps(' '.join(caption.split()), ensure_ascii=False)}\n"
        cell["source"] = _BLOCK_CAPTION.sub(lambda _: option_line, cell["source"], count=1)


def _stage_notebook(content: bytes, directory: Path, project_directory: Path) -> bytes:
    """Mark the cells that Quarto must omit, copy the files that cells refer to, and merge the front matter."""
    notebook = parse_notebook(content)
    metadata = notebook["metadata"]
    if metadata.get("rankpick", {}).get("staged"):
        return content
    search_path = [directory, project_directory / "notebooks", project_directory, project_directory / "reports"]
    copier = _ResourceCopier(directory, search_path)
    front_matter: dict[str, Any] = {}
    for cell in notebook["cells"]:
        tags = cell["metadata"].setdefault("tags", [])
        if cell["cell_type"] == "code":
            if {"notebook-only", "injected-parameters"} & set(tags):
                tags.append("remove-cell")
            _stage_code_cell(cell, copier)
        elif "notebook-only" in tags:
            cell["source"] = f'<div class="notebook-only">\n\n{cell["source"]}\n\n</div>'
        else:
            match = _FRONT_MATTER.match(cell["source"])
            if match and (settings := _load_yaml(match[1], "The notebook's front matter")):
                front_matter |= copier.rewrite_settings(settings)
                cell["source"] = cell["source"][match.end() :]
            cell["source"] = copier.rewrite_markdown(cell["source"])
    if "bibliography" in front_matter:  # it would replace the project's
        settings = _load_yaml((directory / "_quarto.yml").read_text(encoding="utf-8"), "_quarto.yml")
        front_matter["bibliography"] = _merge_bibliographies(front_matter["bibliography"], settings["bibliography"])
    if "title" in front_matter:
        (directory / SUPPORT_DIRECTORY).mkdir(exist_ok=True)
        (directory / SUPPORT_DIRECTORY / "title.txt").write_text(str(front_matter["title"]), encoding="utf-8")
    # Without a title, Quarto would use the first heading. literal.lua replaces this one with title.txt.
    source = f"---\n{_dump_yaml({'title': 'Report'} | front_matter)}---"
    notebook["cells"].insert(0, {"cell_type": "raw", "id": "front-matter", "metadata": {}, "source": source})
    notebook["nbformat_minor"] = max(notebook["nbformat_minor"], 5)
    metadata.setdefault("kernelspec", {"name": "python3", "display_name": "Python 3"})["language"] = "python"
    metadata["rankpick"] = {"staged": True}
    return format_notebook(notebook)


def stage_report(directory: Path) -> None:
    """Stage the settings and the executed notebook of the run in `directory`."""
    stage_settings(directory)
    path = directory / NOTEBOOK_FILE
    write_atomically(path, _stage_notebook(path.read_bytes(), directory, Path()))  # Quarto may be starting


class Quarto:
    """An installed Quarto."""

    def __init__(self, executable: Path) -> None:
        self.executable = executable
        self._process: subprocess.Popen[str] | None = None

    def get_environment(self) -> dict[str, str]:
        """Return its environment. conda-forge's build needs the variables of its activation script."""
        prefix = self.executable.parents[1]
        if not any(prefix.glob("conda-meta/quarto-[0-9]*.json")) or os.name != "posix":
            return dict(os.environ)
        return {key: value for key, value in os.environ.items() if key != "TYPST_FONT_PATHS"} | {
            **{f"QUARTO_{key}": str(prefix / "bin" / tool) for key, tool in _CONDA_TOOLS.items()},
            "QUARTO_DENO_DOM": str(next(prefix.glob("lib/deno_dom.*"), "")),
            "QUARTO_SHARE_PATH": str(prefix / "share" / "quarto"),
            "PATH": os.pathsep.join([str(prefix / "bin"), os.environ.get("PATH", os.defpath)]),
        }

    def _launch(self, directory: Path, extension: str, *arguments: str) -> subprocess.Popen[str]:
        self._process = subprocess.Popen(
            [self.executable, "render", *arguments, "--to", QUARTO_FORMATS[extension]],
            cwd=directory,
            env={"GHCRTS": "-A64m"} | self.get_environment(),  # fewer garbage collections in Pandoc
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        return self._process

    def start(self, directory: Path, extension: str) -> subprocess.Popen[str]:
        """Start Quarto in `directory`, which needs only its settings, and leave it waiting for `render_report`.

        Quarto spends 40% of its time loading itself and its schemas, which can overlap with the notebook.
        """
        wait_command = f'"{Path(sys.executable).as_posix()}" -I -S -c "input()"'  # fails if stdin is closed
        profile = {"project": {"render": [NOTEBOOK_FILE], "pre-render": [wait_command]}}
        (directory / _PROFILE_FILE).write_text(_dump_yaml(profile), encoding="utf-8")
        return self._launch(directory, extension, "--profile", "wait")

    def stop(self, directory: Path, temporary_names: Iterable[str] = ()) -> None:
        """Let a waiting Quarto exit without rendering, and remove its files and `temporary_names` from `directory`."""
        process, self._process = self._process, None
        if process is None:
            return
        if process.returncode is None:
            process.communicate()
        for name in (*_STARTUP_FILES, *temporary_names):
            shutil.rmtree(directory / name, ignore_errors=True)
            (directory / name).unlink(missing_ok=True)

    def render_report(self, directory: Path, extension: str) -> None:
        """Render the staged notebook in `directory` to report.`extension`. A failed render leaves no file."""
        retained_names, report_name = {path.name for path in directory.iterdir()}, f"report.{extension}"
        try:
            if process := self._process:
                log, _ = process.communicate("\n")
            # `start` renders a project, which finds no input file if `directory` has glob characters such as braces.
            if not process or not (directory / report_name).exists():
                process = self._launch(directory, extension, NOTEBOOK_FILE)
                log, _ = process.communicate()
            log = re.sub(r"\x1b\[\d*m|WARNING \(.*?\) ", "", log)
            lines = [line for line in log.splitlines() if line.strip() and not line.startswith(("    at ", "\t"))]
            fatal_lines = [line for line in lines if any(warning in line for warning in _FATAL_WARNINGS)]
            if fatal_lines or process.returncode:
                raise RunError("Quarto could not render the report:\n" + "\n".join(fatal_lines or lines[-20:]))
            retained_names.add(report_name)
        finally:
            self.stop(directory, {path.name for path in directory.iterdir()} - retained_names)


def find_quarto() -> Quarto | None:
    """Find the Quarto of this environment, activated or not, or else the one on PATH."""
    prefix = Path(sys.executable).parent
    directories = [prefix, prefix / "Scripts", prefix / "Library" / "bin"]  # conda on Windows uses the last two
    executable = shutil.which("quarto", path=os.pathsep.join(map(str, directories))) or shutil.which("quarto")
    return Quarto(Path(executable).resolve()) if executable else None


if __name__ == "__main__":  # as Quarto's notebook filter, in a run directory, with the project directory as argument
    sys.stdout.buffer.write(_stage_notebook(sys.stdin.buffer.read(), Path.cwd(), Path(sys.argv[1])))
