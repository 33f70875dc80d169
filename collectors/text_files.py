"""Reads a text or TOML file that fits in memory, within limits, and tells when it has changed."""

import json
import re
import sys
import tomllib
import zlib
from pathlib import Path
from typing import Any

from models.errors import RightsizerError
from models.quantities import MIB

SAVE_AS_UTF8 = 'Save it as UTF-8; Excel calls that "CSV UTF-8".'
MAX_TOML_DEPTH = 32

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"\.(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MAX_TOML_DEPTH}}}")


class DamagedFile(Exception):
    """A file does not hold what it should. The argument says how, as in "it is empty"."""


def read_bytes(path: Path, limit_mib: int) -> bytes:
    """Reads the file, or standard input for `-`. One past the limit is refused before it is all read."""
    limit = limit_mib * MIB
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with path.open("rb") as file:
                data = file.read(limit + 1)
    except OSError as error:
        raise RightsizerError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if len(data) > limit:
        raise RightsizerError(f"{path} is over the limit of {limit_mib} MiB.", "Check the path, or split it.")
    return data


def gunzip(data: bytes, limit_mib: int) -> bytes:
    """Unpacks one whole gzip stream, and no more than the limit. Raises DamagedFile."""
    stream = zlib.decompressobj(wbits=31)
    try:
        unpacked = stream.decompress(data, limit_mib * MIB + 1)
    except zlib.error as error:
        raise DamagedFile("it is not a whole gzip file") from error
    if len(unpacked) > limit_mib * MIB:
        raise DamagedFile(f"it unpacks to more than {limit_mib} MiB")
    if not unpacked or not stream.eof or stream.unused_data:
        raise DamagedFile("it is not a whole gzip file" if data else "it is empty")
    return unpacked


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, or the UTF-16 that PowerShell's `>` writes. Raises DamagedFile for anything else."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise not_text(error) from error


def not_text(error: UnicodeDecodeError, first_line: int = 1) -> DamagedFile:
    line = first_line + error.object.count(b"\n", 0, error.start)
    return DamagedFile(f"line {line} is not UTF-8 text")


def read_text(path: Path, limit_mib: int = 1) -> str:
    """Reads the file as text. It may be gzipped, as the documents in a store are."""
    data = read_bytes(path, limit_mib)
    fix = "Check the path, or copy it again."
    try:
        data = gunzip(data, limit_mib) if data.startswith(b"\x1f\x8b") else data
        fix = SAVE_AS_UTF8
        return decode_text(data)
    except DamagedFile as damage:
        raise RightsizerError(f"Cannot read {path}: {damage}.", fix) from damage


def file_version(path: Path) -> object:
    """Returns a value that differs once the file is rewritten, replaced or removed. Links are followed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a TOML file. It refuses nesting past MAX_TOML_DEPTH, and integers past TOML's own 64 bits."""
    text, fix = read_text(path), "Check that it is the right file."
    try:
        if _LONG_DOTTED_KEY.search(text):  # tomllib's memory grows with the square of such a key's length
            raise RecursionError
        content = tomllib.loads(text)
        _check_toml_limits(content, MAX_TOML_DEPTH)
    except tomllib.TOMLDecodeError as error:
        raise RightsizerError(f"{path} is not valid TOML: {error}.", "Correct that line.") from error
    except RecursionError as error:
        raise RightsizerError(f"{path} is nested too deeply: over {MAX_TOML_DEPTH} levels.", fix) from error
    except ValueError as error:  # int() raises it too, past 4,300 digits
        raise RightsizerError(f"{path} has an integer that is too large: over 64 bits.", fix) from error
    return content


def _check_toml_limits(value: object, levels_left: int) -> None:
    if levels_left < 0:
        raise RecursionError
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_toml_limits(inner, levels_left - 1)
