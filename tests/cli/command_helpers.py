"""Running the command in a subprocess, on small files."""

import json
import signal
import subprocess
import sys
from hashlib import sha256

import numpy as np
import pandas as pd
import yaml
from simulators import make_planted

COMMAND = [sys.executable, "-m", "rankpick"]
TABLES = ["full_grid_results.csv", "scores.csv", "fits.csv", "model/membership.csv", "model/components.csv"]
MODES = ["gene", "colony", "time"]


def write_params(directory, stem="study", shape=(60, 8, 4), **keys):
    np.save(directory / f"{stem}.npy", make_planted(shape, 2).dataset.values)
    params = {
        "data": {"path": f"{stem}.npy", "modes": MODES},
        "ranks": [1, 2, 3],
        "lambdas": [1],
        "bootstraps": 2,
    }
    (directory / f"{stem}.yml").write_text(yaml.safe_dump(params | keys, sort_keys=False))
    return f"{stem}.yml"


def run_command(directory, *arguments, status=0, **options):
    process = subprocess.run([*COMMAND, *map(str, arguments)], cwd=directory, capture_output=True, text=True, **options)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def start_command(directory, *arguments):
    """In a session of its own, so that a signal to its group is a terminal's Ctrl-C."""
    return subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=directory,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs inherit it as ignored
    )


def read_json(path):
    return json.loads(path.read_text())


def hash_file(path):
    """Compared in place of the bytes, whose differences would take pytest minutes to print."""
    return sha256(path.read_bytes()).hexdigest()


def hash_tables(run):
    return {name: hash_file(run / name) for name in TABLES}


def hash_directory(directory):
    return {path.relative_to(directory): hash_file(path) for path in directory.rglob("*") if path.is_file()}


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)
