"""A file as blocks of whole lines, whatever its compression, encoding and line endings."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from collectors.text_files import encoding_of
from models.errors import RightsizerError
from models.quantities import GIB, MIB

MAX_TEXT_BYTES = 2 * GIB  # after gunzip
MAX_PIPED_BYTES = 256 * MIB  # as it arrives: a pipe cannot be read twice, so it is held in memory
MAX_LINES = 10_000_000
MAX_LINE_CHARACTERS = 65_536

_BLOCK = 4 * MIB
_COLOUR = re.compile("\x1b\\[[0-9;]*[mK]")
_SPLIT = "Cut it to the days or the workloads that you need."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zX": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x1f\x8b": "gzipped twice",
}


def bad_line(name: str, line: int, cause: str, fix: str) -> RightsizerError:
    return RightsizerError(f"{name}, line {line}: {cause}", fix)


class TextFile:
    """Opening one runs through its bytes once, so that a file past a limit is refused before any parsing."""

    def __init__(self, path: Path, lines_left: int = MAX_LINES) -> None:
        self.name = "standard input" if str(path) == "-" else str(path)
        self._path = path
        self._piped: bytes | None = None
        with self._translated_errors():
            if str(path) == "-":
                self._piped = self._hold(sys.stdin.buffer)
            elif not path.is_file():
                with path.open("rb") as pipe:
                    self._piped = self._hold(pipe)
            self._encoding, self.lines = self._scan(lines_left)

    def blocks(self) -> Iterator[str]:
        """Lines end in a newline, but for a last one that did not."""
        with self._translated_errors(), self._open() as raw:
            text = io.TextIOWrapper(raw, self._encoding, errors="replace")
            while block := text.read(_BLOCK):
                block += text.readline(_BLOCK)
                # Files joined with cat bring their byte-order marks, and a crash can leave zero bytes.
                block = block.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
                yield _COLOUR.sub("", block) if "\x1b" in block else block

    def _hold(self, pipe: IO[bytes]) -> bytes:
        data = pipe.read(MAX_PIPED_BYTES + 1)
        if len(data) > MAX_PIPED_BYTES:
            cause = f"{self.name} is over the limit of {MAX_PIPED_BYTES // MIB} MiB for a pipe."
            raise RightsizerError(cause, "Save it to a file.")
        return data

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self._path.open("rb") if self._piped is None else io.BytesIO(self._piped) as stored:
            zipped, size = stored.read(2) == b"\x1f\x8b", stored.seek(0, io.SEEK_END)
            self._check_size(size)
            stored.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if zipped else stored

    def _scan(self, lines_left: int) -> tuple[str, int]:
        size = lines = unbroken = 0
        with self._open() as raw:
            block = raw.read(MAX_LINE_CHARACTERS)
            encoding = self._encoding_of(block)
            decoder = codecs.getincrementaldecoder("utf-8")()
            while block:
                size += len(block)
                breaks = block.count(b"\n") or block.count(b"\r")
                lines, unbroken = lines + breaks, 0 if breaks else unbroken + len(block)
                self._check_size(size)
                if lines > lines_left:
                    cause = f"goes over the limit of {MAX_LINES:,} lines, for all files together."
                    raise RightsizerError(f"{self.name} {cause}", _SPLIT)
                if unbroken > 4 * MAX_LINE_CHARACTERS:
                    raise too_long(self.name, lines + 1)
                if encoding == "utf-8":
                    try:
                        decoder.decode(block)
                    except UnicodeDecodeError:
                        encoding = "cp1252"  # what Excel writes in western Europe and America
                block = raw.read(MAX_LINE_CHARACTERS)
        return encoding, lines

    def _encoding_of(self, start: bytes) -> str:
        for mark, what in _OTHER_FORMATS.items():
            if start.startswith(mark):
                raise RightsizerError(f"{self.name} is {what}.", "Give it as CSV text, plain or gzipped.")
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start[:1] == start[2:3] == b"\0" and start[1:2] != b"\0":
            return "utf-16-be"
        return encoding_of(start)

    def _check_size(self, size: int) -> None:
        if size > MAX_TEXT_BYTES:
            limit = f"{MAX_TEXT_BYTES // GIB} GiB"
            raise RightsizerError(f"{self.name} is over the limit of {limit} of text, after gunzip.", _SPLIT)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise RightsizerError(
                f"{self.name} is a damaged or unfinished gzip file.",
                "Copy it again, or pipe what zcat can recover to --from -.",
            ) from error
        except OSError as error:
            raise RightsizerError(f"Cannot read {self.name}: {error.strerror}.", "Check the path.") from error


def too_long(name: str, line: int) -> RightsizerError:
    cause = (
        f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters, or has a quote that is never closed."
    )
    return bad_line(name, line, cause, "Give a CSV file with one sample on each line.")
