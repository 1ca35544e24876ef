"""`rankpick init`, and the package installed outside the checkout."""

import os
import subprocess
import sys

import nbformat
import pytest
import yaml
from command_helpers import run_command

from rankpick.report.staging import find_quarto


def test_init_keeps_existing_files_and_pins_install_url(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "kept your README.md" in run_command(tmp_path, "init", ".").stdout
    assert (tmp_path / "README.md").read_text() == "mine"
    from_pip = yaml.safe_load((tmp_path / "environment.yml").read_text())["dependencies"][-1]["pip"]
    (requirement,) = (entry for entry in from_pip if "rankpick" in entry)
    assert requirement.startswith("rankpick @ ")


@pytest.mark.skipif(not os.environ.get("CI"), reason="installs into a new venv; set CI=true to run it")
def test_wheel_runs_edited_notebook_with_and_without_quarto(root, tmp_path):
    def run_process(*command, **options):
        process = subprocess.run(command, capture_output=True, text=True, **{"cwd": tmp_path} | options)
        assert process.returncode == 0, process.stderr
        return process

    run_process(sys.executable, "-m", "pip", "wheel", "--no-deps", root)
    run_process(sys.executable, "-m", "venv", "venv")
    run_process("venv/bin/pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    command, project = tmp_path / "venv" / "bin" / "rankpick", tmp_path / "project"
    run_process(command, "init", project)
    notebook = nbformat.read(project / "notebooks" / "cp.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print('my own', 'result')"))
    nbformat.write(notebook, project / "notebooks" / "cp.ipynb")
    (tmp_path / "empty").mkdir()
    for quarto in dict.fromkeys([None, find_quarto()]):
        path = f"{quarto.executable.parent}{os.pathsep}{os.defpath}" if quarto else str(tmp_path / "empty")
        process = run_process(
            command, "run", "params/coral_sim.yml", "params/spectra.yml", cwd=project, env=os.environ | {"PATH": path}
        )
        assert ("Quarto was not found" in process.stderr) == (not quarto)
        report = (project / "reports" / "coral_sim" / "report.html").read_text()
        assert "Rank 5, λ" in report
        assert "my own result" in report
        assert ('content="quarto' in report) == bool(quarto)
        assert "data:image/svg" in (project / "reports" / "spectra" / "report.html").read_text()


def test_init_copies_editable_files_and_ignores_only_results(root, tmp_path):
    run_command(tmp_path, "init", ".")
    edited = [*root.glob("reports/templates/**/*.md"), *root.glob("params/**/*.*"), root / "reports" / "references.bib"]
    copies = [str(path.relative_to(root)) for path in edited]
    assert all((tmp_path / copy).is_file() for copy in copies)
    assert not (tmp_path / "reports" / "assets").exists()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    results = ["reports/study/report.html", "reports/.checkpoints/a", "reports/index.html"]
    ignored = subprocess.check_output(["git", "check-ignore", *copies, *results], cwd=tmp_path, text=True)
    assert ignored.split() == results
