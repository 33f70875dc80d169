"""Reads a usage file or a pipe, gzipped or not, as blocks of whole lines."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from collectors.text_files import SAVE_AS_UTF8, DamagedFile, decode_text
from models.errors import RightsizerError
from models.quantities import GIB, MIB

MAX_TEXT_BYTES = 2 * GIB  # after gunzip
MAX_LINES = 10_000_000
MAX_LINE_CHARACTERS = 65_536

_BLOCK = 4 * MIB
_COLOUR = re.compile("\x1b\\[[0-9;]*[mK]")
_SPLIT = "Cut it to the days or the workloads that you need."


class TextFile:
    """It can be read once. `lines` counts the line ends so far, of which `lines_left` are allowed."""

    def __init__(self, path: Path, lines_left: int = MAX_LINES) -> None:
        self.name = "standard input" if str(path) == "-" else str(path)
        self.lines = 0
        self._path, self._lines_left = path, lines_left

    def blocks(self) -> Iterator[str]:
        """Yields the text. Every line ends in a newline, except a last one that had none."""
        try:
            with self._open() as file:
                zipped = file.peek(2).startswith(b"\x1f\x8b")
                chunks = self._whole_lines(gzip.GzipFile(fileobj=file) if zipped else file)
                yield from filter(None, map(self._text_of, chunks))
        except DamagedFile as damage:
            fix = f"Give CSV, plain or gzipped, and not a workbook or another archive. {SAVE_AS_UTF8}"
            raise RightsizerError(f"Cannot read {self.name}: {damage}.", fix) from damage
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            fix = "Copy it again, or pipe what zcat can recover to --from -."
            raise RightsizerError(f"{self.name} is a damaged or unfinished gzip file.", fix) from error
        except OSError as error:
            raise RightsizerError(f"Cannot read {self.name}: {error.strerror}.", "Check the path.") from error

    def _open(self) -> io.BufferedReader:
        if str(self._path) == "-":
            return io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer))
        return self._path.open("rb")

    def _whole_lines(self, file: io.BufferedIOBase) -> Iterator[bytes]:
        size, rest = 0, b""
        while data := file.read(_BLOCK):
            size, data = size + len(data), rest + data
            if size > MAX_TEXT_BYTES:
                cause = f"is over the limit of {MAX_TEXT_BYTES // GIB} GiB of text, after gunzip."
                raise RightsizerError(f"{self.name} {cause}", _SPLIT)
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
            yield data[:end]
            if len(rest := data[end:]) > 4 * MAX_LINE_CHARACTERS:
                raise too_long(self.name, self.lines + 1)
        yield rest

    def _text_of(self, data: bytes) -> str:
        if b"\0" in data:  # a crash can leave a run of zero bytes in a log
            data = re.sub(rb"\0{4,}", b"", data)
        text = decode_text(data, first_line=self.lines + 1)
        # Files that were joined with cat bring their byte-order marks, and DOS ends a file with Ctrl-Z.
        text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
        self.lines += text.count("\n")
        if self.lines > self._lines_left:
            cause = f"goes over the limit of {MAX_LINES:,} lines, for all files together."
            raise RightsizerError(f"{self.name} {cause}", _SPLIT)
        return _COLOUR.sub("", text) if "\x1b" in text else text


def bad_line(name: str, line: int, cause: str, fix: str) -> RightsizerError:
    return RightsizerError(f"{name}, line {line}: {cause}", fix)


def too_long(name: str, line: int) -> RightsizerError:
    cause = (
        f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters, or has a quote that is never closed."
    )
    return bad_line(name, line, cause, "Give a CSV file with one sample on each line.")
