"""Arrow arrays built from buffers, because pyarrow's own constructors import pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa


def strings(texts: Sequence[str]) -> Any:
    joined = "".join(texts)
    lengths = map(len, texts) if joined.isascii() else (len(text.encode()) for text in texts)
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(joined.encode())]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)
