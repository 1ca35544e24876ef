"""Task execution on local workers and on a Dask cluster, within the machine's limits."""

import multiprocessing
import operator
import os
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing
from types import SimpleNamespace

import pytest
from threadpoolctl import ThreadpoolController

from rankpick import InputError
from rankpick.model_selection import parallel
from rankpick.model_selection.parallel import DaskRunner, LocalRunner, get_worker_count
from rankpick.utils import resources

GB = 2**30


def test_local_runner_yields_every_result_once():
    runner = LocalRunner(None, 2)
    for task_count in (0, 1, 2, 500):
        tasks = [(getattr, "absent", -index) for index in range(task_count)]
        assert sorted(runner.run(tasks)) == [(index, -index) for index in range(task_count)]


def test_local_runner_uses_two_threads_and_no_process_at_first(monkeypatch):
    def get_ids(barrier):
        barrier.wait(60)
        return os.getpid(), threading.get_ident()

    monkeypatch.setattr(parallel, "_WORKER_START_SECONDS", 600)  # beyond any stall of the machine
    monkeypatch.setattr(parallel, "get_reusable_executor", None)
    ids = {result for _, result in LocalRunner(threading.Barrier(2), 2).run([(get_ids,)] * 2)}
    assert len(ids) == 2
    assert {process_id for process_id, _ in ids} == {os.getpid()}


def test_task_queue_extrapolates_the_time_of_pending_tasks(monkeypatch):
    monkeypatch.setattr(parallel, "time", SimpleNamespace(monotonic=iter([10.0, 13.0]).__next__))
    queue = parallel._TaskQueue([(print,)] * 10)
    assert [queue.pop_outcome(), queue.pop_outcome()] == [9, 8]
    assert queue.estimate_pending_seconds() == 12


def test_local_runner_limits_each_thread_only_while_running(monkeypatch):
    def get_thread_counts(barrier=None):
        if barrier:
            barrier.wait(60)
        return [library["num_threads"] for library in controller.info()]

    pytest.importorskip("sklearn.cluster")  # loads OpenMP, whose limit applies to one thread
    controller = ThreadpoolController()
    monkeypatch.setattr(parallel, "_get_thread_controller", lambda: controller)
    monkeypatch.setattr(parallel, "_WORKER_START_SECONDS", 600)
    expected = get_thread_counts(), list(warnings.filters)
    results = list(LocalRunner(threading.Barrier(2), 2).run([(get_thread_counts,)] * 2))
    assert [max(counts) for _, counts in results] == [1, 1]
    assert (get_thread_counts(), warnings.filters) == expected


def iter_until_worker_joins(runner, task):
    """Yield the results of calls of `run`, which a worker joins once the tasks have left cores idle."""
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        yield [result for _, result in runner.run([task] * 6)]


def test_local_runner_shares_tasks_with_worker_and_sends_tensor_once(tmp_path, monkeypatch):
    class Tensor:
        def __reduce__(self):
            serializations.append(self)
            return os.getpid, ()

    def get_process_id(shared):
        time.sleep(0.05)
        return os.getpid()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    serializations = []
    with closing(LocalRunner(Tensor(), 2)) as runner:
        calls = iter_until_worker_joins(runner, (get_process_id,))
        process_ids = next(set(results) for results in calls if len(set(results)) > 1)
        assert next(set(results) for results in calls if len(set(results)) > 1) == process_ids
    assert os.getpid() in process_ids
    assert len(serializations) == 1
    assert not list(tmp_path.iterdir())


def test_worker_is_not_restarted_for_holding_a_large_cache():
    def fill_cache(shared):
        if os.getpid() != shared:
            sys.retained_bytes = b"x" * 2**29
        time.sleep(0.4)
        return os.getpid()

    def get_process_id(shared):
        time.sleep(0.05)
        return os.getpid()

    def find_process_ids(runner):
        return next(set(ids) for ids in iter_until_worker_joins(runner, (get_process_id,)) if len(set(ids)) > 1)

    with closing(LocalRunner(os.getpid(), 2)) as runner:
        expected = find_process_ids(runner)
        list(runner.run([(fill_cache,)] * 8))
        assert find_process_ids(runner) == expected


def test_local_runner_propagates_task_error():
    def raise_error(shared):
        raise InputError("invalid task")

    with pytest.raises(InputError, match="invalid task"):
        list(LocalRunner(None, 2).run([(raise_error,)] * 2))


def test_local_runner_repeats_task_of_dead_worker(capsys):
    def exit_in_worker(parent_id):
        time.sleep(0.05)
        return "done" if os.getpid() == parent_id else os._exit(1)

    message = ""
    for results in iter_until_worker_joins(LocalRunner(os.getpid(), 2), (exit_in_worker,)):
        assert results == ["done"] * 6
        if message := capsys.readouterr().err:
            break
    assert "A worker died" in message


def test_worker_count_is_one_in_daemon_process(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert get_worker_count(80, 2) == 1


def test_dask_runner_sends_tensor_once():
    class Tensor:
        def __reduce__(self):
            serializations.append(self)
            return os.getpid, ()  # deserialized as the id of the receiving process

    distributed, serializations = pytest.importorskip("distributed"), []
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        worker_id = cluster.workers[0].pid
        with closing(DaskRunner(Tensor(), cluster.scheduler_address)) as runner:
            results = [sorted(runner.run([(operator.add, 0), (operator.mul, 2)])) for _ in range(2)]
    assert results == [[(0, worker_id), (1, 2 * worker_id)]] * 2
    assert len(serializations) == 1


def test_exit_with_parent_does_not_depend_on_getppid():
    parent = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    windows_setup = f"import os; os.getppid = lambda: {parent.pid}"
    code = f"{windows_setup}; import rankpick.utils.resources as r; r.exit_with_parent({parent.pid})"
    code += "; print(flush=True); input()"
    with (
        parent,
        subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker,
    ):
        worker.stdout.readline()
        time.sleep(0.3)
        assert worker.poll() is None
        parent.kill()
        assert worker.wait(30) == 1


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    """64 cores and 500 GB. Returns a function that writes its system files."""

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    return write


CONTAINER = {
    "proc/self/cgroup": "0::/",
    "sys/fs/cgroup/memory.max": 2 * GB,
    "sys/fs/cgroup/memory.stat": f"anon {GB}\nfile {GB}\nshmem 0",
}
PARENT_CGROUP = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/step/memory.stat": "anon 5",
    "sys/fs/cgroup/job/memory.max": 3 * GB,
    "sys/fs/cgroup/job/memory.stat": f"anon {GB}\nshmem {GB}",
}
CGROUP_V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GB,
    "sys/fs/cgroup/memory/memory.stat": f"total_cache {GB}\ntotal_rss {GB}",
}


@pytest.mark.parametrize("files", [CONTAINER, PARENT_CGROUP, CGROUP_V1])
def test_cgroup_memory_limits_workers_and_allocations(write_system_files, files):
    assert get_worker_count(80, -1) == 64
    write_system_files(files)
    assert (resources.get_available_memory(), get_worker_count(80, -1)) == (GB, 3)
    with pytest.raises(InputError, match=r"1\.1 GB are free"):
        resources.require_memory(2 * GB, "This")


def test_slurm_allocation_limits_cores_and_memory(write_system_files):
    os.environ.update(SLURM_CPUS_ON_NODE="4", SLURM_MEM_PER_CPU="4096")
    assert [get_worker_count(80, jobs) for jobs in (-1, -2, 6)] == [4, 3, 6]
    assert 10 * GB < resources.get_available_memory() < 16 * GB


def test_ulimit_limits_available_memory(write_system_files, monkeypatch):
    used = resources.psutil.Process().memory_info().vms
    monkeypatch.setattr(resources.psutil.Process, "rlimit", lambda *_: (used + GB, -1))
    assert resources.get_available_memory() == pytest.approx(GB, rel=0.1)
