"""Finished fits on disk: one checksummed file each, in a directory named by a hash of the data and settings."""

import io
import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from rankpick.utils.storage import FORMAT_VERSION, write_atomically


class Checkpoints:
    """A file cache under `root`, disabled if `root` is None. A file with a wrong checksum counts as absent."""

    def __init__(self, root: str | Path | None, key: str) -> None:
        self.directory = None if root is None else Path(root).expanduser().absolute() / f"v{FORMAT_VERSION}" / key
        self._key = key

    def _make_trailer(self, name: str, content: bytes) -> bytes:
        """Return the checksum line. It covers the key and `name`, so that a moved file is rejected too."""
        return f"\n{sha256(f'{self._key}/{name}'.encode() + content).hexdigest()}".encode()

    def _read(self, name: str) -> bytes | None:
        if self.directory is None or not (path := self.directory / name).exists():
            return None
        content, separator, checksum = path.read_bytes().rpartition(b"\n")
        return content if separator + checksum == self._make_trailer(name, content) else None

    def _write(self, name: str, content: bytes) -> None:
        if self.directory:
            write_atomically(self.directory / name, content + self._make_trailer(name, content))

    def load_record(self, name: str) -> dict[str, Any] | None:
        return json.loads(content) if (content := self._read(f"{name}.json")) else None

    def save_record(self, name: str, record: dict[str, Any]) -> None:
        if self.directory:
            self._write(f"{name}.json", json.dumps(record).encode())

    def load_arrays(self, name: str) -> dict[str, np.ndarray] | None:
        content = self._read(f"{name}.npz")
        return dict(np.load(io.BytesIO(content), allow_pickle=False)) if content else None

    def save_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        if self.directory:
            buffer = io.BytesIO()
            np.savez(buffer, **arrays)
            self._write(f"{name}.npz", buffer.getvalue())
