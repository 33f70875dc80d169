"""A column of text cells that can say on which line each one stood."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from collectors.arrow import strings
from collectors.files.text import bad_line

Strings = Any  # a pyarrow array of text; the library has no type information
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Cells:
    file: str
    name: str
    text: Strings  # chunked, and trimmed
    lines: NDArray[np.int32]

    def refuse(self, bad: Mask, why: str, fix: str) -> None:
        """Raises an error that names the line and the value of the first bad cell, if there is one."""
        if bad.any():
            value = self.text[row := int(bad.argmax())].as_py()
            shown = repr(value if len(value) <= 60 else f"{value[:60]}...") if value else "is empty, and"
            raise bad_line(self.file, int(self.lines[row]), f"{self.name} {shown} {why}.", fix)

    def only(self, chosen: Mask) -> "Cells":
        return Cells(self.file, self.name, where(self.text, chosen), self.lines[chosen])


def where(values: Strings, chosen: Mask) -> Strings:
    if chosen.all():
        return values
    bits = pa.py_buffer(np.packbits(chosen, bitorder="little"))
    return values.filter(pa.Array.from_buffers(pa.bool_(), len(chosen), [None, bits]))


def trimmed(text: Strings) -> Strings:
    """Strips spaces, and gives one spelling to an accented letter, a wide digit or a fixed space."""
    if not pc.all(pc.string_is_ascii(text)).as_py():
        encoded = pc.replace_substring_regex(text, r"[\x{200b}\x{2060}\x{ad}]", "").dictionary_encode()
        normal = [unicodedata.normalize("NFKC", cell) for cell in encoded.dictionary.to_pylist()]
        text = strings(normal).take(encoded.indices)
    return pc.utf8_trim_whitespace(text)


def distinct(text: Strings) -> tuple[Strings, NDArray[np.int32]]:
    """Returns the different values, and for each cell its place among them."""
    encoded = text.unify_dictionaries() if pa.types.is_dictionary(text.type) else pc.dictionary_encode(text)
    if isinstance(encoded, pa.ChunkedArray):
        chunks = encoded.chunks  # they share one dictionary
        return chunks[-1].dictionary, np.concatenate([to_numpy(chunk.indices, np.int32) for chunk in chunks])
    return encoded.dictionary, to_numpy(encoded.indices, np.int32)


def matches(text: Strings, pattern: str) -> Mask:
    return to_numpy(pc.match_substring_regex(text, pattern).cast(pa.uint8()), np.uint8).astype(bool)


def to_numpy(array: Any, dtype: type[np.generic]) -> NDArray[Any]:
    """Views an array of numbers with no nulls as numpy's. pyarrow's own conversion would import pandas."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def by_distinct(text: Strings, read: Callable[[str], float]) -> NDArray[np.float64]:
    """Calls `read` once for each different value."""
    values, places = distinct(text)
    return np.array([read(value) for value in values.to_pylist()], dtype=np.float64)[places]
