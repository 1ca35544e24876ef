"""Task execution on this machine or on a Dask cluster, with retries after the loss of a worker."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

from loky import get_reusable_executor
from threadpoolctl import ThreadpoolController

from rankpick.decomposition.estimator import ConvergenceWarning, SparseCP
from rankpick.exceptions import InputError, RunError
from rankpick.utils.resources import (
    GC_THRESHOLD,
    SUBPROCESS_ENVIRONMENT,
    exit_with_parent,
    get_available_cores,
    get_available_memory,
)

type Task = tuple[Callable[..., Any], *tuple[Any, ...]]  # a function, and its arguments after the shared one

COPIES_PER_WORKER = 5  # of the tensor: a training set, its centered and packed forms, and the test set
_BYTES_PER_PROCESS = 2**28  # Python and the libraries
_TYPICAL_CLUSTER_SIZE = 16  # workers, for dividing the fits into tasks
_MAX_ATTEMPTS = 3  # consecutive attempts that finish no task
_IDLE_TIMEOUT = 300  # seconds for which a later search can reuse a worker
_WORKER_START_SECONDS = 3  # of CPU time, to import the libraries and load the kernels and the data
_WORKER_ENVIRONMENT = SUBPROCESS_ENVIRONMENT | {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # by default loky takes the cached splits for a leak, and restarts the worker
}
_get_thread_controller = cache(ThreadpoolController)


@contextmanager
def _configure_fitting() -> Iterator[None]:
    """Use one BLAS thread, which makes results independent of `jobs`. Both settings apply to the whole process."""
    with (
        _get_thread_controller().limit(limits=1),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        yield


@_configure_fitting()
def run_task(index: int, task: Task, shared: Any) -> tuple[int, Any]:
    """Run `task` in a process that runs no other at the same time."""
    return index, task[0](shared, *task[1:])


def get_worker_count(tensor_bytes: int, jobs: int) -> int:
    """Return the number of workers that `jobs` asks for and memory allows. -1 is every core, and -2 one fewer."""
    if multiprocessing.current_process().daemon:  # it cannot have children
        return 1
    requested = jobs if jobs > 0 else get_available_cores() + 1 + jobs
    bytes_per_worker = (COPIES_PER_WORKER + 1) * tensor_bytes + _BYTES_PER_PROCESS
    return max(1, min(requested, get_available_memory() // bytes_per_worker))


def _initialize_worker(parent_id: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C
    gc.set_threshold(GC_THRESHOLD)
    exit_with_parent(parent_id)
    SparseCP(1, [0, 0, 0], tol=0.1, random_state=0).fit([[[1, 2], [3, 1]], [[2, 2], [1, 5]]])  # loads the kernels


@lru_cache(maxsize=1)
def _load_shared(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def _run_in_worker(index: int, task: Task, shared_path: Path) -> tuple[int, Any]:
    return run_task(index, task, _load_shared(shared_path))


class _TaskQueue:
    """Tasks that several threads take, and their outcomes: an index and a result, or a failed task's index."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.pending, self._outcomes = deque(enumerate(tasks)), SimpleQueue[Any]()
        self._task_count, self._start_time = len(tasks), time.monotonic()

    def estimate_pending_seconds(self) -> float:
        """Return the time that the pending tasks will take, at the rate at which the others were taken."""
        pending_count = len(self.pending)
        return (time.monotonic() - self._start_time) * pending_count / max(self._task_count - pending_count, 1)

    def consume(self, execute: Callable[[int, Task], tuple[int, Any]], stop: Event | None = None) -> None:
        """Pass tasks to `execute` until none is left, one fails, or `stop` is set."""
        with suppress(IndexError):
            while not (stop and stop.is_set()):
                index, task = self.pending.popleft()
                try:
                    self._outcomes.put(execute(index, task))
                except Exception as error:
                    if isinstance(error, BrokenExecutor):
                        print("A worker died, perhaps for lack of memory. Its task is run again.", file=sys.stderr)
                    self._outcomes.put(index)
                    return

    def pop_outcome(self) -> tuple[int, Any] | int:
        """Return an outcome, or the index of a pending task, which the caller must then run."""
        with suppress(IndexError):  # other threads have all remaining tasks
            if self._outcomes.empty():
                return self.pending.pop()[0]
        return self._outcomes.get()


class LocalRunner:
    """Runs tasks on two threads of this process, and then on one thread and `worker_count − 1` processes.

    Threads start at once but share the GIL, so they leave cores idle. The processes are started when that idle time
    reaches the cost of starting one, or when the pending tasks will take twice as long. A short search starts none.
    """

    def __init__(self, shared: Any, worker_count: int) -> None:
        self._shared, self.worker_count = shared, worker_count
        self._directory: TemporaryDirectory[str] | None = None
        self._idle_seconds, self._has_worker = 0.0, Event()

    def _run_in_thread(self, index: int, task: Task) -> tuple[int, Any]:
        _get_thread_controller().limit(limits=1)  # OpenMP's limit is per thread; `run` restores the others
        return index, task[0](self._shared, *task[1:])

    def _should_use_workers(self, queue: _TaskQueue) -> bool:
        seconds = max(self._idle_seconds, queue.estimate_pending_seconds() / 2)
        return self._directory is not None or seconds >= _WORKER_START_SECONDS

    def _start_workers(self, queue: _TaskQueue, second_thread: Thread) -> None:
        """Start or reuse the processes, each with a thread that sends it tasks from `queue`."""
        if self._directory is None:
            self._directory = TemporaryDirectory(prefix="rankpick-")
            Path(self._directory.name, "shared").write_bytes(pickle.dumps(self._shared))
        shared_path = Path(self._directory.name, "shared")
        options = {"initializer": _initialize_worker, "initargs": (os.getpid(),), "env": _WORKER_ENVIRONMENT}
        executor = get_reusable_executor(self.worker_count - 1, timeout=_IDLE_TIMEOUT, **options)

        def feed_worker(index: int) -> None:
            with suppress(RuntimeError):  # the executor has stopped
                executor.submit(os.getpid).result()  # waits until a worker has started
                self._has_worker.set()
                if not index:  # memory allows only `worker_count` tasks at a time
                    second_thread.join()
                queue.consume(lambda *item: executor.submit(_run_in_worker, *item, shared_path).result())

        for index in range(self.worker_count - 1):
            Thread(target=feed_worker, args=(index,), daemon=True).start()

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Yield each task's index and result as it finishes. A task that fails elsewhere runs in this thread."""
        queue, can_start_workers = _TaskQueue(tasks), len(tasks) > 1 and self.worker_count > 1
        second_thread = Thread(target=queue.consume, args=(self._run_in_thread, self._has_worker), daemon=True)
        with _configure_fitting():
            if can_start_workers:
                second_thread.start()
            try:
                for _ in tasks:
                    if can_start_workers and self._should_use_workers(queue):
                        self._start_workers(queue, second_thread)
                        can_start_workers = False
                    start_time, start_cpu_time = time.monotonic(), time.process_time()
                    outcome = queue.pop_outcome()
                    yield self._run_in_thread(outcome, tasks[outcome]) if isinstance(outcome, int) else outcome
                    available_seconds = self.worker_count * (time.monotonic() - start_time)
                    self._idle_seconds += max(available_seconds - (time.process_time() - start_cpu_time), 0)
            finally:
                queue.pending.clear()

    def close(self) -> None:
        if self._directory is not None:
            self._directory.cleanup()


class DaskRunner:
    """Runs tasks on a Dask cluster. `shared` is sent once, and again only if all its copies are lost."""

    def __init__(self, shared: Any, address: str) -> None:
        self._shared, self._address = shared, address
        self.worker_count = _TYPICAL_CLUSTER_SIZE
        self._client: Any = None
        self._shared_future: Any = None

    def _connect(self) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("scheduler: Dask is not installed. Run `pip install distributed`.") from None
        try:
            self._client = Client(self._address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"scheduler: no Dask scheduler answers at '{self._address}': {error}") from None

    def _submit(self, tasks: dict[int, Task]) -> list[Any]:
        if self._shared_future is None or self._shared_future.status != "finished":
            if not self._client.nthreads():
                print(f"Waiting for a worker to join {self._address}", file=sys.stderr)
                self._client.wait_for_workers(1)
            self._shared_future = self._client.scatter([self._shared], broadcast=True, hash=False)[0]
        # `partial` keeps Dask from interpreting a task tuple as a graph.
        return [
            self._client.submit(partial(run_task, *item), self._shared_future, pure=False) for item in tasks.items()
        ]

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Yield each task's index and result as it finishes. If no worker is left, wait for a new one."""
        if not tasks:
            return
        if self._client is None:
            self._connect()
        from distributed import KilledWorker, as_completed

        pending, failure_count = dict(enumerate(tasks)), 0
        while pending:
            try:
                for future in as_completed(self._submit(pending), loop=self._client.loop):
                    index, result = future.result()
                    del pending[index]
                    failure_count = 0
                    yield index, result
            except (CancelledError, KilledWorker, OSError) as error:
                self._shared_future = None
                failure_count += 1
                if failure_count == _MAX_ATTEMPTS or self._client.status != "running":
                    raise RunError(
                        f"The cluster at {self._address} keeps losing its tasks ({error}). "
                        "Check its workers' memory and time limits, and run again to resume."
                    ) from None

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
