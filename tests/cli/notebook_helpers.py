"""Writing notebooks, and reading reports back."""

import html
import re
import shutil
import subprocess
import zipfile

import nbformat
import pytest

from rankpick.report.staging import find_quarto

needs_quarto = pytest.mark.skipif(not find_quarto(), reason="Quarto is not installed")
needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="poppler is not installed")
FORMATS = [
    "html",
    pytest.param("pdf", marks=[needs_quarto, needs_poppler]),
    pytest.param("docx", marks=needs_quarto),
]
ALL_FORMATS = "html,pdf,docx" if find_quarto() else "html"

START = """\
import numpy as np, pandas as pd, rankpick
from rankpick.plotting.style import create_figure
from rankpick.report.index import Summary, Verdict
run = rankpick.start_run(globals(), "cp")
page = run.page

def plot_line(*heights):
    figure, (ax,) = create_figure(height=1)
    ax.plot(heights)
    return figure
"""
FINISH = """\
summary = Summary(verdict=Verdict("good", "", ""), shape="", choice="", chosen={}, findings=[], curve=[], marked=None)
run.finish({"/home/someone/x.csv": "ab" * 32}, summary)
"""


def make_code_cell(source, *tags):
    return nbformat.v4.new_code_cell(source, metadata={"tags": list(tags)})


def make_markdown_cell(source, *tags):
    return nbformat.v4.new_markdown_cell(source, metadata={"tags": list(tags)})


def write_notebook(path, cells):
    path.parent.mkdir(exist_ok=True)
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def write_project(directory, *cells):
    """A project whose notebook fits nothing, and shows `cells`."""
    parameters = make_code_cell('model = "cp"\ndata = None\nmine = 3', "parameters")
    write_notebook(
        directory / "notebooks" / "cp.ipynb", [parameters, make_code_cell(START), *cells, make_code_cell(FINISH)]
    )
    (directory / "study.yml").write_text("data: {example: coral_sim}\n")
    return directory / "reports" / "study"


def extract_visible_text(markup):
    return html.unescape(
        re.sub(r"<[^>]*>", "", re.sub(r"<(style|script)\b.*?</\1>|<!--.*?-->", "", markup, flags=re.S))
    )


def read_docx_xml(run, part="document"):
    return zipfile.ZipFile(run / "report.docx").read(f"word/{part}.xml").decode()


def remove_whitespace(text):
    return "".join(text.split())


def read_report_text(run, extension):
    """Without spaces, since each format breaks its lines elsewhere."""
    if extension == "pdf":
        return remove_whitespace(subprocess.check_output(["pdftotext", "-raw", run / "report.pdf", "-"], text=True))
    return remove_whitespace(
        extract_visible_text(read_docx_xml(run) if extension == "docx" else (run / "report.html").read_text())
    )
