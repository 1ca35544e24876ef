"""Figure files, fonts, templates and path redaction."""

import inspect
import json
import os
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import psutil
import pytest
from matplotlib import font_manager, rc_context
from process_helpers import find_descendants, wait_until

from rankpick.exceptions import InputError
from rankpick.plotting.style import create_figure
from rankpick.report.figure_files import FigureWriter, save_figure
from rankpick.report.files import format_json, write_csv
from rankpick.report.index import Verdict
from rankpick.report.page import Page
from rankpick.report.tables import flatten_table
from rankpick.report.text import PathRedactor, escape_markdown


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plot_line(top=2.0, label="a"):
    figure, (ax,) = create_figure(height=1)
    ax.plot([1, top])
    ax.set_xticks([0, 1], [label, "b"])
    return figure


def test_save_figure_adds_fallback_font():
    """matplotlib ships STIX, which has this hiragana; its default font does not."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert save_figure(plot_line(label="の"), Path("figures"), "a") == ""
    assert "LastResort" not in Path("figures/a.svg").read_text()


def test_page_notes_missing_font_once(monkeypatch, capsys):
    fonts = [font for font in font_manager.fontManager.ttflist if font.name.startswith(("DejaVu", "Last"))]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", fonts)
    page = Page(Path())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in "ab":
            page.figure(plot_line(label="遺伝子"), name, "")
    page.flush()
    assert capsys.readouterr().err.count("No installed font has some letters of the labels, such as 伝子遺") == 1


def test_page_rejects_figure_name_with_separator():
    with pytest.raises(InputError, match="cannot name a figure"):
        Page(Path()).figure(plot_line(), "../a", "")


def test_project_template_overrides_and_escapes_only_values(monkeypatch):
    page = Page(Path(), {"genes": ["*a*", "<b>"]})
    assert "No installed font" in page.fill("fonts", letters="x")
    Path("reports/templates").mkdir(parents=True)
    Path("reports/templates/fonts.md").write_text(
        "{% macro bold(x) %}**{{ x }}**{% endmacro %}{{ bold(genes[0]) }}{{ ' of ' }}"
        "{{ genes|listed }} {{ '*b*'|safe }}"
    )
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")  # where Jupyter starts a kernel
    assert page.fill("fonts") == "**&#42;a&#42;** of &#42;a&#42; and &#60;b&#62; *b*"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ gnes }}", "mine.md: 'gnes' is undefined"),
        ("\n{% if %}", "mine.md, line 2"),
        ("{{ 1|listed }}", "mine.md: .* not iterable"),
    ],
)
def test_template_error_names_file(text, message):
    Path("reports/templates").mkdir(parents=True)
    Path("reports/templates/mine.md").write_text(text)
    with pytest.raises(InputError, match=message):
        Page(Path()).fill("mine")


def test_template_is_reloaded_when_added_or_edited():
    page, path = Page(Path(), {"letters": "x"}), Path("reports/templates/fonts.md")
    assert "No installed font" in page.fill("fonts")
    path.parent.mkdir(parents=True)
    for text in ("First", "Other"):
        path.write_text(text)
        assert page.fill("fonts") == text


def test_format_json_converts_numpy_values_and_dataclasses():
    content = {
        "a": np.array([1.5, np.nan]),
        "b": [np.int64(2), np.True_, np.float64("inf")],
        "c": Verdict("good", "λ", ""),
    }
    assert json.loads(format_json(content), parse_constant=pytest.fail) == {
        "a": [1.5, None],
        "b": [2, True, None],
        "c": {"level": "good", "headline": "λ", "reason": ""},
    }


def test_flatten_table_keeps_informative_index():
    table = pd.DataFrame({"x": [1, 2]})
    assert list(flatten_table(table.iloc[::-1])) == ["x"]
    assert list(flatten_table(table.rename_axis("Rank"))) == ["Rank", "x"]
    assert flatten_table(table.describe()).iloc[0].tolist() == ["count", 2]


def test_page_method_signatures_are_inspectable():
    for name, method in inspect.getmembers(Page, inspect.isfunction):
        if not name.startswith("_"):
            assert "self" in inspect.signature(method).parameters


def test_save_figure_keeps_svg_text_editable():
    save_figure(plot_line(label="CD4 <b>"), Path(), "a")
    assert "CD4 <b>" in [element.text for element in ElementTree.parse("a.svg").iterfind(".//{*}text")]


@pytest.mark.parametrize("encode", [str, escape_markdown, json.dumps])
def test_path_redactor_removes_only_absolute_directories(encode):
    redactor = PathRedactor({"data": {"path": ["/srv/zoë_lee/x y/a.csv", "/mnt/run/*/quant.sf"]}})
    text = f"/srv/zoë_lee/x y/a.csv\n/mnt/run/s1/quant.sf {Path.cwd()}/data/b.csv https://host/mnt/run/c"
    assert redactor.redact(encode(text)) == encode("a.csv\ns1/quant.sf data/b.csv https://host/mnt/run/c")


def test_figure_writer_matches_in_process_files():
    figure, results = plot_line(), []
    writer = FigureWriter(1)
    with rc_context({"savefig.transparent": True}):
        writer.submit(figure, Path("worker"), "a", results.append)
        save_figure(figure, Path("direct"), "a")
    assert not results
    figure.clear()
    writer.close()
    assert results == [""]
    assert Path("worker/a.png").read_bytes() == Path("direct/a.png").read_bytes()


def test_figure_writer_saves_in_process_after_pickling_error_or_worker_death():
    unpicklable, results = plot_line(), []
    unpicklable.axes[0].yaxis.set_major_formatter(lambda value, position: "x")
    existing_children = set(psutil.Process().children())
    writer = FigureWriter(1)
    writer.submit(unpicklable, Path(), "a", results.append)
    writer.submit(plot_line(), Path(), "b", results.append)
    (worker,) = wait_until(lambda: set(find_descendants(os.getpid(), "spawn_main")) - existing_children)
    worker.kill()
    writer.submit(plot_line(), Path(), "c", results.append)
    writer.close()
    assert results == [""] * 3
    assert sorted(path.stem for path in Path().glob("*.svg")) == ["a", "b", "c"]


def test_write_csv_leaves_missing_values_empty():
    columns = {"boolean": [True, None], "Int64": [1, None], "str": ["=a", None], "object": ["b", None]}
    write_csv(pd.DataFrame(columns).astype({dtype: dtype for dtype in columns}), Path("a.csv"))
    assert Path("a.csv").read_text().splitlines()[1:] == ["True,1,'=a,b", ",,,"]
