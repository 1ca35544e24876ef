"""rankpick replaces only files that it wrote. A mock replaces notebook execution."""

import errno
import json
import os
import shutil
import stat
import subprocess
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
from command_helpers import hash_directory, read_text_table

from rankpick.cli.main import main
from rankpick.cli.output_directory import SUMMARY_FILE, OutputDirectory, compute_data_origin
from rankpick.config.params import validate_params
from rankpick.exceptions import RunError


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    def execute_notebook(path, parameters, draft, on_start):
        params = validate_params(parameters, "")
        summary = {"title": params.name, "choice": "Rank 1", "chosen": {"rank": 1}, "marked": 1, "findings": []}
        (draft / SUMMARY_FILE).write_text(json.dumps(summary))
        (draft / "report.ipynb").write_text("executed")
        (draft / "model").mkdir()
        (draft / "model" / "result.csv").write_text(f"{Path(params.get_data_specs()[0].path[0]).stem} {params.seed}")

    monkeypatch.setattr("rankpick.cli.batch.execute_notebook", execute_notebook)
    monkeypatch.setattr("rankpick.cli.batch.stage_report", Mock())
    monkeypatch.setattr("rankpick.cli.main.signal.signal", lambda *_: None)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return path


def write_params(path="study.yml", data="liver.npy", extra=""):
    return write_file(path, f"data: {{path: {data}}}\n{extra}")


def run_main(*arguments):
    return main(["run", *arguments, "--no-render"])


def read_results(directory="reports"):
    return {file.parents[1].name: file.read_text() for file in Path(directory).glob("*/model/result.csv")}


@pytest.mark.parametrize("file", ["summary.csv", "index.html", "study/report.ipynb", "study/scores.csv"])
def test_run_rejects_conflicting_user_file(file, capsys):
    user_file = Path(write_file(f"results/{file}", "name,value\nmine,1\n"))
    assert run_main(write_params(), "--output", "results") == 2
    assert "rankpick did not write" in capsys.readouterr().err
    assert user_file.read_text() == "name,value\nmine,1\n"


def test_write_index_keeps_user_summary():
    output = OutputDirectory(Path("results"))
    write_file("results/summary.csv", "mine")
    assert output.write_index().exists()
    assert Path("results/summary.csv").read_text() == "mine"


def test_publish_renames_conflicting_user_file(monkeypatch, capsys):
    run_main(write_params())
    write_file("reports/study/report.html", "mine")
    monkeypatch.setattr("rankpick.cli.batch.find_quarto", lambda: None)
    monkeypatch.setattr(
        "rankpick.report.plain_page.write_plain_page", lambda draft, *_, **__: write_file(draft / "report.html", "new")
    )
    assert [main(["run", "study.yml"]) for _ in range(2)] == [0, 0]
    pages = {file.name: file.read_text() for file in Path("reports/study").glob("*.html")}
    assert pages == {"report.html": "new", "report.kept-1.html": "mine"}
    assert "kept as report.kept-1.html" in capsys.readouterr().err


@pytest.mark.parametrize("together", [False, True])
def test_run_separates_params_files_with_same_name(together):
    files = [write_params(f"{organ}/params.yml", f"{organ}.npy") for organ in ("liver", "lung")]
    assert [run_main(*batch) for batch in ([files] if together else zip(files))] == [0] * (1 if together else 2)
    assert read_results() == {"params": "liver 42", "params-lung": "lung 42"}
    run_main(write_params(files[1], "lung_v2.npy", "seed: 7"))
    assert read_results() == {"params": "liver 42", "params-lung": "lung_v2 7"}


def test_run_separates_data_overrides():
    for organ in ("liver", "lung", "liver"):
        run_main(write_params(), "--set", f"data.path={organ}.npy")
    assert read_results() == {"study": "liver 42", "study-project": "lung 42"}


def test_index_separates_sweeps_with_same_name():
    run_main(*(write_params(f"{organ}/p.yml", f"{organ}.npy", "sweep: {seed: [1, 2]}") for organ in ("liver", "lung")))
    assert sorted(read_text_table("reports/summary.csv").sweep) == ["p", "p", "p-lung", "p-lung"]


def test_index_attributes_failure_to_its_dataset():
    run_main(write_params("liver/params.yml"))
    assert run_main(write_params("lung/params.yml", "lung.npy", "sead: 1")) == 2
    summary = read_text_table("reports/summary.csv")
    assert dict(zip(summary.name, summary.status, strict=True)) == {"params": "done", "params-lung": "failed"}


def test_run_with_explicit_name_replaces_previous():
    run_main(write_params("a.yml", "liver.npy", "name: x"))
    run_main(write_params("b.yml", "lung.npy", "name: x"))
    assert read_results() == {"x": "lung 42"}


def test_run_in_moved_project_replaces_previous(tmp_path, monkeypatch):
    run_main(write_params())
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "moved"))
    run_main("study.yml", "--set", "seed=1")
    assert read_results() == {"study": "liver 1"}


def test_reserve_name_separates_concurrent_datasets():
    liver, lung = (
        compute_data_origin(validate_params({"data": {"path": f"expr.{organ}.npy"}}, "")) for organ in ("liver", "lung")
    )
    names = [OutputDirectory(Path("reports")).reserve_name("expr", origin) for origin in (liver, lung, liver)]
    assert names == ["expr", "expr-2", "expr"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_publish_keeps_git_repository_and_empty_directories():
    run_main(write_params())
    subprocess.run(["git", "init", "-q", "reports/study"], check=True)
    Path("reports/study/model/empty/deeper").mkdir(parents=True)
    before = set(Path("reports/study").rglob("*"))
    run_main("study.yml")
    assert set(Path("reports/study").rglob("*")) == before
    subprocess.run(["git", "--git-dir", "reports/study/.git", "rev-parse"], check=True)


@pytest.mark.parametrize(("extra", "arguments"), [("output_dir: ~/x", []), ("", ["--output=~/x"])])
def test_output_dir_expands_tilde(extra, arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_main(write_params(extra=extra), write_params("bad.yml", extra=f"{extra}\nsead: 1"), *arguments) == 2
    assert read_results(tmp_path / "x") == {"study": "liver 42"}
    assert not Path("~").exists()


def test_run_publishes_other_formats_after_render_failure(monkeypatch, capsys):
    def render_report(draft, extension):
        write_file(draft / f"report.{extension}", "rendered, or half rendered")
        if extension == "pdf":
            raise RunError("no such font")

    monkeypatch.setattr("rankpick.cli.batch.find_quarto", lambda: Mock(render_report=render_report))
    assert main(["run", write_params(), "--to", "html,pdf,docx"]) == 1
    assert read_results() == {"study": "liver 42"}
    assert {file.suffix for file in Path("reports/study").glob("report.*")} == {".ipynb", ".html", ".docx"}
    for message in (capsys.readouterr().err, Path("reports/index.html").read_text()):
        assert "No PDF report. no such font" in message


def test_run_expands_wildcards():
    write_params("params/a.yml"), write_params("params/b.yml", "lung.npy")
    assert run_main("params/*.yml", "params/a.yml") == 0
    assert read_results() == {"a": "liver 42", "b": "lung 42"}
    assert run_main("none/*.yml") == 2


def deny_access(monkeypatch, method, condition):
    """Windows refuses to move a file that Excel has open, or its directory."""
    original = getattr(Path, method)

    def guarded(source, target):
        if condition(source, Path(target)):
            raise PermissionError(13, "Access is denied")
        return original(source, target)

    monkeypatch.setattr(Path, method, guarded)


def test_publish_keeps_both_runs_when_target_is_locked(monkeypatch, capsys):
    run_main(write_params())
    before = hash_directory(Path("reports/study"))
    with monkeypatch.context() as windows:
        deny_access(windows, "rename", lambda source, _: source.name == "study")
        assert run_main("study.yml", "--set", "seed=1") == 1
    assert hash_directory(Path("reports/study")) == before
    kept = Path(capsys.readouterr().err.partition("the new results are in ")[2].strip(".\n"))
    assert (kept / "model" / "result.csv").read_text() == "liver 1"
    assert run_main("study.yml", "--set", "seed=1") == 0
    assert not kept.exists()


def test_write_index_tolerates_locked_summary(monkeypatch, capsys):
    deny_access(monkeypatch, "replace", lambda _, target: target.name == "summary.csv")
    assert run_main(write_params()) == 0
    assert "summary.csv is out of date" in capsys.readouterr().err
    assert "Rank 1" in Path("reports/index.html").read_text()


def test_publish_removes_read_only_files(monkeypatch):
    def unlink(path, *, dir_fd=None, original=os.unlink):
        if not os.stat(path, dir_fd=dir_fd).st_mode & stat.S_IWUSR:
            raise PermissionError(13, "Access is denied")
        original(path, dir_fd=dir_fd)

    run_main(write_params())
    Path(write_file("reports/study/.git/objects/ab", "mine")).chmod(0o444)
    monkeypatch.setattr(os, "unlink", unlink)
    assert [run_main("study.yml") for _ in range(2)] == [0, 0]
    assert Path("reports/study/.git/objects/ab").read_text() == "mine"


@pytest.mark.parametrize("exists", [False, True])
def test_run_names_read_only_output_directory(exists, monkeypatch, capsys):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    write_params()
    if exists:
        OutputDirectory(Path("reports"))
    monkeypatch.setattr(os, "open" if exists else "mkdir", raise_read_only)  # root ignores permission bits
    assert run_main("study.yml") == 2
    assert "reports: cannot write results there (Read-only file system)" in capsys.readouterr().err


def test_failed_draft_is_removed_where_lock_files_are_deleted(monkeypatch):
    monkeypatch.setattr("rankpick.cli.output_directory.FileLock", filelock.SoftFileLock)  # deletes its file on release
    monkeypatch.setattr("rankpick.cli.batch.execute_notebook", Mock(side_effect=RunError("a cell failed")))
    active_output = OutputDirectory(Path("reports"))
    active_draft = active_output.create_draft("other")
    assert [run_main(write_params()) for _ in range(2)] == [1, 1]
    assert [path for path in active_draft.parent.iterdir() if path.is_dir()] == [active_draft]


def test_run_separates_block_data_overrides():
    write_file("study.yml", "blocks: {genes: {data: {path: liver.npy}}}")
    for organ in ("liver", "lung", "liver"):
        run_main("study.yml", "--set", f"blocks.genes.data.path={organ}.npy")
    run_main(
        "study.yml", "--set", "blocks.genes.data.path=liver.npy", "--set", "blocks.genes.weight=2", "--set", "seed=1"
    )
    assert read_results() == {"study": "liver 1", "study-project": "lung 42"}


def test_index_has_no_absolute_path_of_failed_run(tmp_path):
    invalid_path = write_params(tmp_path / "elsewhere" / "bad.yml", "/server/ann_lee/counts.rds")
    assert run_main(str(invalid_path), "--output", str(tmp_path / "out")) == 2
    for name in ("index.html", "summary.csv"):
        text = (tmp_path / "out" / name).read_text()
        assert "bad.yml: data.path: counts.rds is an R file" in text
        assert str(tmp_path) not in text
