"""The report as notebook outputs: prose, figures and tables with captions, cards and collapsible sections."""

import html
import json
import re
import sys
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from IPython import get_ipython
from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rankpick.exceptions import InputError
from rankpick.report.figure_files import FigureWriter
from rankpick.report.index import Verdict
from rankpick.report.project import SUPPORT_DIRECTORY
from rankpick.report.staging import parse_cell_options
from rankpick.report.tables import flatten_table, format_markdown_table, make_table_script, unformat_numbers
from rankpick.report.text import PathRedactor, escape_markdown, render_string, render_template
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_count

_PIXELS_PER_INCH = 100


def _make_div(classes: str, markdown: str = "", **data: str) -> str:
    """Wrap `markdown` in an HTML div, which both Jupyter and Pandoc parse; Jupyter would print Quarto's `:::`."""
    attributes = "".join(f' data-{key}="{html.escape(value)}"' for key, value in data.items()).replace("{", "&#123;")
    return f'<div class="{classes}"{attributes}>\n\n{markdown}\n\n</div>'


def _make_identifier(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name)


def _describe_download(table: pd.DataFrame, download: pd.DataFrame) -> str:
    """Say how the CSV file differs from the displayed `table`, or return an empty string."""
    if len(download) != len(table):
        return f"The file has all {format_count(len(download), 'row')}; this table shows {len(table):,}."
    return "" if list(download) == list(table) else "The file has other columns than this table."


class Page:
    """Displays the parts of a report as cell outputs, which reports/assets/structure.lua assembles.

    Prose and captions are Markdown: insert text from the data through a template. Titles, findings and table
    cells are plain text.

    Parameters
    ----------
    directory : Path
        The run directory, where figures and table data are saved.
    variables : mapping, optional
        The variables of templates and captions, usually the notebook's `globals()`.
    redactor : PathRedactor, optional
        Removes absolute paths from the displayed text.
    worker_count : int, default 0
        The number of background processes that save figures. With any, the files may not exist until `flush`.

    Examples
    --------
    >>> Page(Path("."), {"rank": 4}).fill_text("Rank {{ rank }} of {{ maximum }}", maximum=9)
    'Rank 4 of 9'
    """

    def __init__(
        self,
        directory: Path,
        variables: Mapping[str, Any] | None = None,
        redactor: PathRedactor | None = None,
        worker_count: int = 0,
    ) -> None:
        self.directory, self.redactor = directory, redactor or PathRedactor()
        self.digest = sha256()  # of all Markdown displayed so far
        self._variables = {} if variables is None else variables
        self._figure_writer = FigureWriter(worker_count)
        self._figure_names: set[str] = set()
        self._missing_characters = ""

    def fill(self, template: str, /, **values: Any) -> str:
        """Render reports/templates/`template`.md with the notebook's variables and `values`, as Markdown."""
        return render_template(template, {**self._variables, **values})

    def fill_text(self, template: str, /, **values: Any) -> str:
        """Render the template source `template` with the notebook's variables and `values`, as Markdown."""
        return render_string(template, {**self._variables, **values})

    def prose(self, template: str, /, **values: Any) -> None:
        """Display the result of `fill`."""
        self.text(self.fill(template, **values))

    def text(self, markdown: str, *, screen_only: bool = False) -> None:
        """Display `markdown`. `screen_only` omits it from the PDF and DOCX."""
        if markdown.strip():
            markdown = self.redactor.redact(markdown)
            self.digest.update(markdown.encode())
            display({"text/markdown": _make_div("screen-only", markdown) if screen_only else markdown}, raw=True)

    def title(self, title: str, run_name: str = "") -> None:
        """Set the report's title, and the prefix of the names of downloaded files."""
        self._write_support_file("title.txt", title)
        self.text(_make_div("run-name screen-only", name=run_name))
        self.text(_make_div("notebook-only", f"# {escape_markdown(title)}"))

    def verdict(self, verdict: Verdict) -> None:
        """Display a box with `verdict`, in the color of its level."""
        lines = render_template("verdict", {"verdict": verdict}).splitlines()
        self.text(_make_div(f"verdict {verdict.level}", "\n".join(f"> {line}" for line in lines)))

    def findings(self, findings: Sequence[Finding]) -> None:
        """Display each finding's message and, in HTML, its advice."""
        if findings:
            self.text(_make_div("paper-only", "**Findings**"))
            self.text(_make_div("findings", render_template("findings", {"findings": findings})))

    def figure(self, figure: Figure | None, name: str, caption: str, *, alt: str = "") -> None:
        """Save and display a numbered figure.

        Parameters
        ----------
        figure : Figure or None
            None displays nothing.
        name : str
            The stem of its files in figures/. `@fig-NAME` refers to it.
        caption : str
            Markdown.
        alt : str, optional
            Alternative text. Defaults to the caption.
        """
        if figure is None:
            return
        if not name or re.search(r'[/\\:*?"<>|\x00-\x1f]', name):
            raise InputError(f"{name!r} cannot name a figure's file. Use letters, digits, dots, - and _.")
        if name in self._figure_names:  # a worker may still be writing the files that this figure replaces
            self._figure_writer.close()
        self._figure_names.add(name)
        self._display_figure(figure.figure, self._figure_writer, self.directory / "figures", name)
        data = {"key": _make_identifier(name), "file": name, "description": " ".join(alt.split())}
        self.text(_make_div("figure-caption", caption, **data))

    def flush(self) -> None:
        """Wait until every figure is saved, and display a note if no installed font has some of their characters."""
        self._figure_writer.close()
        if self._missing_characters:
            note = render_template("fonts", {"letters": "".join(sorted(set(self._missing_characters)))})
            self._missing_characters = ""
            print(html.unescape(note), file=sys.stderr)
            self.text(note, screen_only=True)

    def picture(self, figure: Figure) -> None:
        """Display `figure` without a number or files."""
        with TemporaryDirectory() as directory:
            self._display_figure(figure, FigureWriter(), Path(directory), "picture")

    def table(
        self, table: pd.DataFrame | None, name: str, caption: str, *, download: pd.DataFrame | None = None
    ) -> None:
        """Display a numbered table.

        Parameters
        ----------
        table : DataFrame or None
            None or an empty table displays nothing.
        name : str
            `@tbl-NAME` refers to it.
        caption : str
            Markdown.
        download : DataFrame, optional
            The content of its CSV download, if that is not `table`.
        """
        if table is None or table.empty:
            return
        table, key = flatten_table(table), _make_identifier(name)
        download = table if download is None else flatten_table(download)
        self._write_support_file(f"tables/{key}.js", make_table_script(unformat_numbers(download), key))
        content = f"{_make_div('table-caption', caption)}\n\n{format_markdown_table(table)}"
        self.text(_make_div("captioned-table", content, key=key, note=_describe_download(table, download)))

    def searchable(
        self,
        table: pd.DataFrame | str,
        name: str = "",
        caption: str = "",
        *,
        where: Mapping[str, Any] | None = None,
        known: Iterable[object] = (),
        filtered: Iterable[object] = (),
    ) -> None:
        """Display a table of any length that can be searched, sorted and downloaded, in HTML only.

        Parameters
        ----------
        table : DataFrame or str
            The table, or the `name` of another searchable table, whose data are then shared.
        name : str
        caption : str
            Markdown.
        where : mapping, optional
            Show only the rows that have these values, by column heading.
        known : iterable, optional
            Labels that a search reports as present in the data although they have no row.
        filtered : iterable, optional
            Labels that a search reports as filtered out before fitting.
        """
        key = f"all-{_make_identifier(table if isinstance(table, str) else name)}"
        if not isinstance(table, str):
            self._write_support_file(f"tables/{key}.js", make_table_script(flatten_table(table), key, known, filtered))
        row_filter = json.dumps({heading: str(value) for heading, value in (where or {}).items()})
        placeholder = _make_div("notebook-only", "*The HTML report has a searchable table here.*")
        self.text(_make_div("searchable screen-only", f"{caption}\n\n{placeholder}", key=key, where=row_filter))

    def card(self, title: str, name: str = "") -> AbstractContextManager[None]:
        """Put the outputs of a `with` block in one box. `[text](#NAME)` links to it."""
        return self._group_outputs("card", f"### {escape_markdown(title)}", name)

    def fold(self, title: str, name: str = "") -> AbstractContextManager[None]:
        """Put the outputs of a `with` block in a section that is collapsed in HTML."""
        return self._group_outputs("folded", f"### {escape_markdown(title)}", name)

    def screen_only(self) -> AbstractContextManager[None]:
        """Omit the outputs of a `with` block from the PDF and DOCX. Its figures and tables are not numbered."""
        return self._group_outputs("screen-only", "", "")

    @contextmanager
    def _group_outputs(self, kind: str, heading: str, name: str) -> Iterator[None]:
        """Display start and end markers, because no HTML element can span several outputs."""
        self.text(_make_div("group-start", heading, group=kind, key=_make_identifier(name)))
        try:
            yield
        finally:
            self.text(_make_div("group-end"))

    def _display_figure(self, figure: Figure, writer: FigureWriter, directory: Path, name: str) -> None:
        """Display a placeholder, which the PNG replaces when `writer` has saved the figure."""
        handle = display({"text/plain": f"{name}.png"}, raw=True, display_id=True)
        metadata = {"image/png": {"width": round(_PIXELS_PER_INCH * figure.get_figwidth())}}

        def update_display(missing_characters: str) -> None:
            self._missing_characters += missing_characters
            if handle:  # None outside IPython
                content = b64encode((directory / f"{name}.png").read_bytes()).decode()
                handle.update({"image/png": content}, raw=True, metadata=metadata)

        writer.submit(figure, directory, name, update_display)

    def _write_support_file(self, relative_path: str, text: str) -> None:
        path = self.directory / SUPPORT_DIRECTORY / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


class _CellFormatter:
    """Sends a cell's figure or DataFrame to a Page, with the label and caption of the cell's `#|` options."""

    def __init__(self, page: Page) -> None:
        self.page, self.source = page, ""

    def record_source(self, cell: Any) -> None:
        self.source = cell.raw_cell

    def _pop_label_and_caption(self, prefix: str) -> tuple[str, str] | None:
        """Return them once per cell. Quarto itself handles cells with subfigures."""
        options = parse_cell_options(self.source)
        label, caption = str(options.get("label", "")), options.get(f"{prefix}-cap", "")
        has_layout = any(key.endswith("subcap") or key.startswith("layout") for key in options)
        if has_layout or isinstance(caption, list) or not label.startswith(f"{prefix}-"):
            return None
        self.source = ""
        return label.removeprefix(f"{prefix}-"), self.page.fill_text(str(caption))

    def display_figure(self, artist: Any) -> None:
        figure: Figure = artist.figure  # `artist` is an Axes or a Figure
        alt = str(parse_cell_options(self.source).get("fig-alt", ""))
        if label_and_caption := self._pop_label_and_caption("fig"):
            self.page.figure(figure, *label_and_caption, alt=html.unescape(self.page.fill_text(alt)))
        else:
            self.page.picture(figure)
        if figure.canvas.manager:  # pyplot would display it again at the end of the cell
            import matplotlib.pyplot as plt

            plt.close(figure)

    def display_table(self, table: pd.DataFrame) -> None:
        if not (label_and_caption := self._pop_label_and_caption("tbl")):
            raise NotImplementedError  # IPython then uses its default formatters
        self.page.table(table, *label_and_caption)


def _format_unlabeled_table(table: pd.DataFrame) -> str:
    """Format a DataFrame as Markdown for Quarto. Jupyter prefers the HTML from pandas."""
    head = table.iloc[: pd.get_option("display.max_rows"), : pd.get_option("display.max_columns") or None]
    note = f"\n\n{table.shape[0]:,} rows × {table.shape[1]:,} columns in all." if head.shape != table.shape else ""
    return format_markdown_table(flatten_table(head)) + note


def register_formatters(page: Page) -> None:
    """Send the figures and labeled DataFrames that this IPython kernel displays to `page`."""
    if not (shell := get_ipython()):
        return
    for callback in list(shell.events.callbacks["pre_run_cell"]):
        if isinstance(getattr(callback, "__self__", None), _CellFormatter):  # from an earlier run in this kernel
            shell.events.unregister("pre_run_cell", callback)
    formatter = _CellFormatter(page)
    shell.events.register("pre_run_cell", formatter.record_source)
    register_type = shell.display_formatter.ipython_display_formatter.for_type
    register_type(Figure, formatter.display_figure)
    register_type(Axes, formatter.display_figure)
    register_type(pd.DataFrame, formatter.display_table)
    shell.display_formatter.formatters["text/markdown"].for_type(pd.DataFrame, _format_unlabeled_table)
