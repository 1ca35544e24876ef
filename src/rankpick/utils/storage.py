"""Atomic file writes, portable file names, and the version of stored results."""

import re
from pathlib import Path
from uuid import uuid4

from rankpick.exceptions import InputError

FORMAT_VERSION = 2
MAX_NAME_BYTES = 150


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` so that an interrupted process never leaves a partial file there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_format_version(version: object, source: object) -> None:
    """Raise InputError unless this release can read format `version`. `source` names the file in the message."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source}: format version {version} is not supported. This release of rankpick reads versions up to "
            f"{FORMAT_VERSION}. Upgrade rankpick, or rerun the analysis."
        )


def sanitize_file_name(text: str) -> str:
    """Convert `text` to one non-hidden path component that is valid on Linux, macOS and Windows."""
    name = re.sub(r'[/\\:*?"<>|\x00-\x1f]', "_", text).strip(". ")
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
