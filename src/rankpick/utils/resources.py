"""Memory and CPU limits of the current process, allocation checks, and child process lifetime."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from rankpick.exceptions import InputError

MAX_CELLS = 2_000_000_000
GC_THRESHOLD = 100_000  # objects; with the default, the collector takes a fifth of the compile time
# By default glibc returns each fit's arrays to the system, which page-faults them again for the next fit, and idle
# OpenBLAS threads spin for at least 2**26 cycles.
SUBPROCESS_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "OPENBLAS_THREAD_TIMEOUT": "16",
}
_BYTES_PER_CELL = 3 * 8  # float64 copies: parsed, reordered and transformed
_ROOT = Path("/")
# cgroup v2 and v1, by controller: mount point, limit file, and the `memory.stat` keys that exclude the page cache.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_CORE_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC")


def _get_integer_variable(name: str) -> int:
    """Return the integer value of an environment variable, or 0 if it is unset or invalid."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _iter_cgroup_free_memory() -> Iterator[int]:
    """Yield the free bytes in this process's cgroup and in each of its ancestors that has a limit."""
    memberships = _ROOT / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit_file, usage_keys = _CGROUPS[controller]
            group_path = Path(group.lstrip("/"))
            for directory in (_ROOT / mount / level for level in (group_path, *group_path.parents)):
                with suppress(OSError, ValueError):  # the group is not visible, or the limit is "max"
                    usage = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                    yield int((directory / limit_file).read_text()) - sum(int(usage.get(key, 0)) for key in usage_keys)


def get_available_memory() -> int:
    """Return the bytes that are free on the machine and within any cgroup, Slurm allocation or `ulimit -v`."""
    process = psutil.Process()
    usage, free_bytes = process.memory_info(), [psutil.virtual_memory().available, *_iter_cgroup_free_memory()]
    per_node, per_core = _get_integer_variable("SLURM_MEM_PER_NODE"), _get_integer_variable("SLURM_MEM_PER_CPU")
    if megabytes := per_node or per_core * _get_integer_variable("SLURM_CPUS_ON_NODE"):
        free_bytes.append(megabytes * 2**20 - usage.rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free_bytes.append(limit - usage.vms)
    return max(0, min(free_bytes))


def get_available_cores() -> int:
    """Return the CPU count allowed by affinity, container quota and batch scheduler variables."""
    from loky import cpu_count  # slow to import, so the command line defers it

    return min([cpu_count(), *filter(None, map(_get_integer_variable, _CORE_VARIABLES))])


def require_memory(byte_count: float, subject: str) -> None:
    """Raise InputError unless `byte_count` bytes are free. `subject` starts the message."""
    available = get_available_memory()
    if byte_count > available:
        raise InputError(
            f"{subject} needs about {byte_count / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB are free. "
            "Use fewer features or samples, or a machine or job with more memory."
        )


def require_tensor_memory(shape: Sequence[int], modes: Sequence[str], origin: str) -> None:
    """Raise InputError unless a tensor of `shape` is within MAX_CELLS and fits in memory."""
    cell_count = math.prod(shape)
    sizes = " × ".join(f"{length:,} {mode}" for length, mode in zip(shape, modes, strict=True))
    if cell_count > MAX_CELLS:
        raise InputError(
            f"{origin}: {sizes} is {cell_count:,} cells, and the limit is {MAX_CELLS:,}. "
            "Check that no mode is a unique id, or use fewer features."
        )
    require_memory(cell_count * _BYTES_PER_CELL, f"{origin}: a tensor of {sizes}")


def _exit_after_process(process_id: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process_id)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def exit_with_parent(parent_id: int) -> None:
    """Exit when process `parent_id` ends. A thread polls it, because `os.getppid` does not change on Windows."""
    threading.Thread(target=_exit_after_process, args=(parent_id,), daemon=True).start()
