"""Changes a flag inside a YAML or JSON string, and keeps the string's quotes, escapes and line breaks."""

import difflib
import re
from typing import Any

_WORD = re.compile(r"[\w.-]+|\S", re.ASCII)
_NEEDS_NO_ESCAPE = re.compile(r"[\w.= -]+", re.ASCII)
_MOST_WORDS = 2000  # the comparison takes quadratic time


def edited_in_place(spelt: str, old: Any, new: Any) -> list[tuple[int, int, str]]:
    """Returns the spans of `spelt` to replace, with their text, so that it means `new` in place of `old`.

    Empty where the change is not one of a few plain words in a command line. The string is then written anew.
    """
    if not (isinstance(old, str) and isinstance(new, str) and "--" in new):
        return []
    before, after = list(_WORD.finditer(old)), list(_WORD.finditer(new))
    if len(after) > _MOST_WORDS:
        return []
    words = difflib.SequenceMatcher(None, [word[0] for word in before], [word[0] for word in after], False)
    spans = []
    for change, first, last, new_first, new_last in words.get_opcodes():
        if change == "equal":
            continue
        if change == "delete" or (change == "insert" and not (first and new_first)):
            return []
        # An insertion goes after the word before it, and brings its own space.
        inserted = change == "insert"
        start = before[first - 1].start() if inserted else before[first].start()
        text = new[
            after[new_first - 1].end() if inserted else after[new_first].start() : after[new_last - 1].end()
        ]
        found = _find_again(spelt, old, start, before[last - 1].end())
        if found is None or not _NEEDS_NO_ESCAPE.fullmatch(text):
            return []
        spans.append((found[1] if inserted else found[0], found[1], text))
    return spans


def _find_again(spelt: str, meant: str, start: int, end: int) -> tuple[int, int] | None:
    """Finds `meant[start:end]` in `spelt`, provided that the two have that text equally often."""
    pattern = re.compile(re.escape(meant[start:end]))
    places = [match.start() for match in pattern.finditer(meant)]
    spans = [match.span() for match in pattern.finditer(spelt)]
    return spans[places.index(start)] if start in places and len(spans) == len(places) else None
