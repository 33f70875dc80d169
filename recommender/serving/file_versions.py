"""Tells a long-running server that a file has changed, without reading it."""

from pathlib import Path


def file_version(path: Path) -> object:
    """Returns a value that differs once the file is rewritten, replaced or removed. Links are followed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
