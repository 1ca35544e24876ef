"""Notebooks under the command and under papermill, template versions, and rendering."""

import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
import yaml
from command_helpers import run_command
from notebook_helpers import (
    make_code_cell,
    make_markdown_cell,
    needs_quarto,
    read_report_text,
    write_notebook,
    write_project,
)
from process_helpers import find_descendants, wait_until

from rankpick.cli.batch import execute_notebook
from rankpick.cli.main import main
from rankpick.config.params import read_params, validate_params
from rankpick.exceptions import RunError
from rankpick.report.staging import find_quarto, stage_report, stage_settings


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@needs_quarto
@pytest.mark.parametrize(
    ("source", "to"), [("See @fig-none.", "pdf"), ("![](gone.png)", "docx"), ("As [@none] says.", "html")]
)
def test_render_fails_on_broken_reference_or_image(source, to):
    write_notebook(Path("run/report.ipynb"), [make_markdown_cell(source)])
    stage_report(Path("run"))
    with pytest.raises(RunError, match=r"none|gone\.png"):
        find_quarto().render_report(Path("run").absolute(), to)
    assert {path.name for path in Path("run").iterdir()} == {"report.ipynb", "_quarto.yml", ".report"}


@needs_quarto
def test_quarto_renders_notebook_written_after_its_start():
    run, quarto = Path("run").absolute(), find_quarto()
    run.mkdir()
    stage_settings(run)
    process = quarto.start(run, "html")
    wait_until(lambda: find_descendants(process.pid, "input()"))
    write_notebook(run / "report.ipynb", [make_markdown_cell("Late text.\n\n$$x$$ {#eq-a}\n\nSee @eq-a.")])
    stage_report(run)
    quarto.render_report(run, "html")
    assert process.returncode == 0
    assert "Latetext." in read_report_text(run, "html")
    assert "SeeEquationS1." in read_report_text(run, "html")


@needs_quarto
def test_quarto_stop_renders_nothing_and_leaves_no_file():
    run, quarto = Path("run").absolute(), find_quarto()
    write_notebook(run / "report.ipynb", [make_markdown_cell("Text.")])
    stage_report(run)
    process = quarto.start(run, "html")
    quarto.stop(run)
    assert process.returncode == 1
    assert {path.name for path in run.iterdir()} == {"report.ipynb", "_quarto.yml", ".report"}


def test_run_fails_on_undefined_caption_variable(tmp_path):
    run = write_project(tmp_path, make_code_cell("#| label: fig-a\n#| fig-cap: Of {{ mien }}.\nplot_line(1, 2)"))
    assert "'mien' is undefined" in run_command(tmp_path, "run", "study.yml", status=2).stderr
    assert not run.exists()


def test_run_names_template_that_raises(tmp_path):
    write_project(tmp_path, make_code_cell('page.prose("mine")'))
    Path("reports/templates").mkdir(parents=True)
    Path("reports/templates/mine.md").write_text("The study's\n{{ 1 / 0 }}")
    assert "reports/templates/mine.md: division by zero" in run_command(tmp_path, "run", "study.yml", status=2).stderr


def run_papermill(*arguments, output="out.ipynb"):
    command = [sys.executable, "-m", "papermill", "notebooks/cp.ipynb", output, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_papermill_accepts_custom_parameter_and_separates_datasets(tmp_path):
    write_project(tmp_path)
    for file in ("expr.liver.npy", "other/expr.liver.npy"):
        Path(file).parent.mkdir(exist_ok=True)
        np.save(file, np.ones((2, 2, 2)))
        process = run_papermill("-y", f"data: {{path: {file}}}", "-p", "mine", "7", "--inject-paths")
        assert process.returncode == 0, process.stderr
    stored = {path.parent.name: yaml.safe_load(path.read_text()) for path in Path("reports").glob("*/params.yml")}
    assert {name: (params["data"]["path"][0], params["mine"]) for name, params in stored.items()} == {
        "expr.liver": ("expr.liver.npy", 7),
        "expr.liver-2": ("other/expr.liver.npy", 7),
    }


def test_papermill_rejects_misspelled_parameter(tmp_path):
    write_project(tmp_path)
    process = run_papermill("-f", "study.yml", "-p", "mien", "7")
    assert process.returncode != 0
    assert "unknown key 'mien'. Did you mean 'mine'?" in process.stderr


@needs_quarto
def test_quarto_renders_papermill_output(tmp_path):
    run = write_project(
        tmp_path,
        make_markdown_cell("Jottings", "notebook-only"),
        make_code_cell('print("{{< env HOME >}}")'),
        make_code_cell("#| label: tbl-a\n#| tbl-cap: >-\n#|   Of {{ mine }}.\npd.DataFrame({'a': [1]})"),
        make_code_cell("#| label: fig-bare\nplot_line(1, 2)"),
        make_code_cell("#| label: fig-b\n#| fig-cap: By pyplot.\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])"),
        make_code_cell(
            "#| label: fig-c\n#| fig-cap: Both.\n#| fig-subcap: [Up, Down]\ndisplay(plot_line(1, 2), plot_line(2, 1))"
        ),
    )
    run.mkdir(parents=True)
    assert run_papermill("-f", "study.yml", "-p", "name", "study", output=run / "report.ipynb").returncode == 0
    find_quarto().render_report(run, "html")
    expected = "{{<envHOME>}}TableS1.Of3.a1FigureS1FigureS2.Bypyplot.(a)Up(b)DownFigureS3.Both."
    assert expected in read_report_text(run, "html")
    assert "Jottings" not in read_report_text(run, "html")
    assert (run / "report.html").read_text().count("<img ") == 4


def write_untagged_notebook():
    write_project(Path())
    notebook = nbformat.read("notebooks/cp.ipynb", as_version=4)
    notebook.cells[0].metadata.tags = []
    notebook.cells[0].source = 'model = "cp"\ndata = {"example": "il2"}'
    nbformat.write(notebook, "notebooks/cp.ipynb")


def test_run_rejects_notebook_without_parameters_tag(capsys):
    write_untagged_notebook()
    assert main(["run", "study.yml"]) == 2
    assert (
        "notebooks/cp.ipynb: the cell that assigns the defaults is not tagged `parameters`" in capsys.readouterr().err
    )
    assert not Path("reports/study").exists()


def test_papermill_rejects_notebook_without_parameters_tag():
    write_untagged_notebook()
    process = run_papermill("-f", "study.yml")
    assert process.returncode != 0
    assert "is not tagged `parameters`" in process.stderr
    assert not Path("reports").exists()


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [("project: {type: default}", "`rankpick init .`"), ("template-version: 99", "Upgrade rankpick")],
)
def test_run_rejects_other_template_version(settings, remedy, capsys):
    Path("reports").mkdir()
    Path("reports/_quarto.yml").write_text(settings)
    Path("study.yml").write_text("data: {example: coral_sim}")
    assert main(["init", "."]) == 0  # keeps the outdated file, so it does not hide the error
    assert main(["run", "study.yml"]) == 2
    message = capsys.readouterr().err
    assert "reports/_quarto.yml: the project has template version" in message
    assert remedy in message


def test_run_gives_upgrade_step_for_notebook_with_removed_import(tmp_path):
    write_project(tmp_path)
    cells = [make_code_cell("data = None", "parameters"), make_code_cell("from rankpick.cp.present import tables")]
    write_notebook(Path("notebooks/cp.ipynb"), cells)
    message = run_command(tmp_path, "run", "study.yml", status=2).stderr
    assert "notebooks/cp.ipynb: No module named 'rankpick.cp" in message
    assert "`rankpick init .`" in message


def test_run_with_blocks_ignores_default_data_and_stores_params(tmp_path):
    run = write_project(tmp_path)
    notebook = nbformat.read("notebooks/cp.ipynb", as_version=4)
    notebook.cells[0].source = 'model = "cp"\ndata = {"example": "il2"}'
    nbformat.write(notebook, "notebooks/cp.ipynb")
    Path("study.yml").write_text("preprocess: {scale: true}\nblocks: {a: {data: {path: a.npy}, weight: 2}}")
    run_command(tmp_path, "run", "study.yml", "--no-render")
    given, stored = (validate_params(read_params(path), "") for path in (Path("study.yml"), run / "params.yml"))
    assert stored.data is None
    assert stored.get_blocks()["a"].model_dump() == given.get_blocks()["a"].model_dump()


def test_execute_notebook_closes_its_sockets(tmp_path):
    write_notebook(tmp_path / "cp.ipynb", [make_code_cell("rank = 1", "parameters")])
    execute_notebook(tmp_path / "cp.ipynb", {}, tmp_path, lambda: None)
    descriptor_count = psutil.Process().num_fds()
    execute_notebook(tmp_path / "cp.ipynb", {}, tmp_path, lambda: None)
    wait_until(lambda: psutil.Process().num_fds() <= descriptor_count, 30)  # ZeroMQ closes them in a thread
