"""Observing processes that start and exit while a test runs."""

import time
from contextlib import suppress

import psutil


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_descendants(process_id, command_text):
    """The descendants of `process_id` with `command_text` in their command line. Any that exits is skipped."""
    matches = []
    for child in psutil.Process(process_id).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # includes ZombieProcess
            if command_text in " ".join(child.cmdline()):
                matches.append(child)
    return matches
