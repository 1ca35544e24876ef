"""After a signal or a crash, checkpoints and the previous report remain, and no process keeps running."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from command_helpers import hash_directory, hash_tables, read_json, run_command, start_command, write_params
from process_helpers import find_descendants, is_running, wait_until

import rankpick as api
from rankpick.cli.output_directory import OutputDirectory

# With four jobs on two threads, idle time starts the worker processes within 1.5 s.
SLOW = {"shape": (3000, 10, 4), "ranks": [1, 2, 3, 4], "lambdas": [0.5, 1, 2], "bootstraps": 24, "jobs": 4}
RUN = ["run", "study.yml", "--no-render"]


@pytest.fixture(scope="module")
def reference_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_project")
    write_params(directory, **SLOW)
    run_command(directory, *RUN)
    return directory


@pytest.fixture
def project(reference_project, tmp_path):
    """A good report, and no checkpoints."""
    shutil.copytree(reference_project, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".checkpoints"))
    return tmp_path


def get_run_directory(directory):
    return directory / "reports" / "study"


def list_checkpoints(directory):
    return list(directory.glob("reports/.checkpoints/*/*/*.json"))


def start_until_fitting(directory, *extra):
    process = start_command(directory, *RUN, *extra)
    wait_until(lambda: len(list_checkpoints(directory)) >= 5)
    return process


def list_workers(process):
    return find_descendants(process.pid, "LokyProcess")


def wait_for_workers(process):
    return wait_until(lambda: list_workers(process))


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda signal_number: signal_number.name
)
def test_run_signal_stops_all_processes_and_rerun_resumes(signal_number, project, reference_project):
    process = start_until_fitting(project)
    wait_for_workers(process)
    descendants = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 1)
    wait_until(lambda: not any(map(is_running, descendants)), 30)
    assert hash_directory(get_run_directory(project)) == hash_directory(get_run_directory(reference_project))
    kept = {file: file.stat().st_mtime_ns for file in list_checkpoints(project)}
    assert len(kept) >= 5
    if signal_number != signal.SIGKILL:  # which leaves the most behind, so one rerun speaks for all
        assert not list(project.glob("reports/.work/drafts/*"))
        return
    run_command(project, *RUN)
    counts = read_json(get_run_directory(project) / "provenance.json")
    every_fit = read_json(get_run_directory(reference_project) / "provenance.json")["fits_computed"]
    assert counts["fits_reused"] + counts["fits_computed"] == every_fit
    assert {file: file.stat().st_mtime_ns for file in kept} == kept
    assert hash_tables(get_run_directory(project)) == hash_tables(get_run_directory(reference_project))
    assert not list(project.glob("reports/.work/drafts/*"))


def test_run_retries_tasks_of_killed_worker(project, reference_project):
    process = start_until_fitting(project)
    wait_for_workers(process)[0].kill()
    message = process.communicate(timeout=120)[1]
    assert process.returncode == 0, message
    assert hash_tables(get_run_directory(project)) == hash_tables(get_run_directory(reference_project))


def test_run_fails_and_stops_workers_when_kernel_is_killed(project, reference_project):
    process = start_until_fitting(project)
    descendants = wait_for_workers(process)
    descendants[0].parent().kill()
    assert "kernel died" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    wait_until(lambda: not any(map(is_running, descendants)), 30)
    assert hash_directory(get_run_directory(project)) == hash_directory(get_run_directory(reference_project))


def test_run_keeps_checkpoints_and_old_report_on_full_disk(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    write_params(tmp_path, jobs=1)
    run_command(tmp_path, *RUN)
    before, fits = hash_directory(get_run_directory(tmp_path)), len(list_checkpoints(tmp_path))
    process = run_command(tmp_path, *RUN, "--set", "seed=1", status=1, preexec_fn=limit_file_size)
    assert "File too large" in process.stderr
    assert hash_directory(get_run_directory(tmp_path)) == before
    assert len(list_checkpoints(tmp_path)) == 2 * fits
    assert "Last good run" in (tmp_path / "reports" / "index.html").read_text()


def test_run_reports_kernel_startup_failure_for_each_dataset(tmp_path):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "ipykernel.py").write_text("raise MemoryError")
    broken = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "modules"), *sys.path])}
    process = run_command(tmp_path, "run", *(write_params(tmp_path, stem) for stem in "ab"), status=1, env=broken)
    assert len(re.findall("error: [ab]: The notebook's kernel did not start.*MemoryError", process.stderr)) == 2


def test_run_accepts_long_temporary_directory(tmp_path):
    (long := tmp_path / ("x" * 92)).mkdir()
    (tmp_path / "p.yml").write_text("data: {path: gone.npy}")
    process = run_command(tmp_path, "run", "p.yml", "--no-render", status=2, env=os.environ | {"TMPDIR": str(long)})
    assert "gone.npy: there is no such file" in process.stderr  # which only the kernel can know


def test_run_concurrent_with_same_name_publishes_one_complete_run(tmp_path):
    write_params(tmp_path, jobs=1)
    both = [start_command(tmp_path, *RUN), start_command(tmp_path, *RUN, "--set", "ranks=[1, 2]")]
    assert [process.communicate(timeout=180) and process.returncode for process in both] == [0, 0]
    left = hash_tables(get_run_directory(tmp_path))
    run_command(tmp_path, "run", get_run_directory(tmp_path) / "params.yml", "--no-render", "--output", "alone")
    assert left == hash_tables(tmp_path / "alone" / "study")


def test_output_directory_restores_run_after_interrupted_swap(project, reference_project):
    OutputDirectory(project / "reports")
    get_run_directory(project).rename(project / "reports" / ".work" / "replaced" / "study")
    OutputDirectory(project / "reports").create_draft("other")
    assert hash_directory(get_run_directory(project)) == hash_directory(get_run_directory(reference_project))


def test_create_draft_rejects_directory_of_user_files(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "params.yml").write_text("mine")
    with pytest.raises(api.InputError, match="rankpick did not write"):
        OutputDirectory(tmp_path).create_draft("data")


@pytest.fixture
def cluster(tmp_path_factory):
    """The address of a scheduler on the loopback interface, and a function that adds a worker in a new directory."""
    distributed = pytest.importorskip("distributed")
    members = []

    def add_worker():
        options = ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, *options]
        members.append(subprocess.Popen(command, cwd=tmp_path_factory.mktemp("worker"), stderr=subprocess.DEVNULL))
        return members[-1]

    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as local:
        try:
            yield local.scheduler_address, add_worker
        finally:
            for member in members:
                member.kill()
                member.wait()


def test_run_on_cluster_survives_loss_of_all_workers(cluster, project, reference_project):
    address, add_worker = cluster
    lost = [add_worker(), add_worker()]
    with pytest.importorskip("distributed").Client(address, set_as_default=False) as client:
        client.wait_for_workers(2)
        process = start_until_fitting(project, "--scheduler", address)
        wait_until(lambda: any(client.run(lambda dask_worker: dask_worker.state.executed_count).values()))
    assert not list_workers(process)
    for worker in lost:
        worker.kill()
    assert len(list_checkpoints(project)) < len(list_checkpoints(reference_project))
    replacement = add_worker()
    message = process.communicate(timeout=180)[1]
    assert process.returncode == 0, message
    assert hash_tables(get_run_directory(project)) == hash_tables(get_run_directory(reference_project))
    assert not os.listdir(psutil.Process(replacement.pid).cwd())  # noqa: PTH208
