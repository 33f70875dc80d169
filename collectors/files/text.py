"""Reads a usage file or a pipe, gzipped or not, as blocks of whole lines."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from collectors.text_files import SAVE_AS_UTF8, not_text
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
                yield from filter(None, map(self._cleaned, chunks))
        except UnicodeDecodeError as error:
            damage = not_text(error, first_line=self.lines + 1)
            fix = f"Give CSV, plain or gzipped, and not a workbook or another archive. {SAVE_AS_UTF8}"
            raise RightsizerError(f"Cannot read {self.name}: {damage}.", fix) from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            fix = "Copy it again, or pipe what zcat can recover to --from -."
            raise RightsizerError(f"{self.name} is a damaged or unfinished gzip file.", fix) from error
        except OSError as error:
            raise RightsizerError(f"Cannot read {self.name}: {error.strerror}.", "Check the path.") from error

    def _open(self) -> io.BufferedReader:
        if str(self._path) == "-":
            return io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer))
        return self._path.open("rb")

    def _whole_lines(self, file: io.BufferedReader | gzip.GzipFile) -> Iterator[str]:
        decoder, size, rest = codecs.getincrementaldecoder(json.detect_encoding(file.peek(4)))(), 0, ""
        while data := file.read(_BLOCK):
            size, text = size + len(data), rest + decoder.decode(data)
            if size > MAX_TEXT_BYTES:
                cause = f"is over the limit of {MAX_TEXT_BYTES // GIB} GiB of text, after gunzip."
                raise RightsizerError(f"{self.name} {cause}", _SPLIT)
            end = text.rfind("\n") + 1 or text.rfind("\r") + 1
            yield text[:end]
            if len(rest := text[end:]) > MAX_LINE_CHARACTERS:
                raise too_long(self.name, self.lines + 1)
        yield rest + decoder.decode(b"", final=True)

    def _cleaned(self, text: str) -> str:
        text = text.replace("\0", "")  # a crash can leave a run of zero bytes in a log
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
