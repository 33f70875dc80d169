"""Whatever the style of a manifest, the result means what was asked for and the rest is untouched."""

import copy
import difflib
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from recommender.formats.yaml_text import Plain
from recommender.patching import trees
from recommender.patching.splicing import rewrite
from recommender.patching.trees import UnreadableError, parse, unshared


def edit(text, *changes):
    """Each change is a path with its value last; None removes the key."""
    parsed = parse(text)
    wanted = [unshared(tree.value) for tree in parsed]
    for *path, key, value in changes:
        parent = wanted[0]
        for part in path:
            if not isinstance(parent, list) and parent.get(part) is None:
                parent[part] = {}
            parent = parent[part]
        if value is None:
            del parent[key]
        else:
            parent[key] = Plain(value)
    return rewrite(text, parsed, wanted)


GPU, SLICE = "nvidia.com/gpu", "nvidia.com/mig-1g.5gb"
CASES = {
    "quotes and comments": (
        "a: '1'  # one\nb: \"2\"\nc:   3\n",
        [("a", "4"), ("b", "5"), ("c", "6")],
        "a: '4'  # one\nb: \"5\"\nc:   6\n",
    ),
    "a tag that no longer holds": ("a: !!int 1\n", [("a", "500m")], "a: 500m\n"),
    "a new GPU key takes the old one's line": (
        f"l:\n  {GPU}: 1 # card\n  z: 1\n",
        [("l", GPU, None), ("l", SLICE, "1")],
        f"l:\n  {SLICE}: 1 # card\n  z: 1\n",
    ),
    "a removed key leaves its comment": (
        "a: 1\nb: 2 # why\nc: 3\nd: 4",
        [("b", None), ("d", None)],
        "a: 1\n# why\nc: 3",
    ),
    "the last key": ("l:\n  a: 1\nz: 1\n", [("l", "a", None)], "l:\n  {}\nz: 1\n"),
    "an empty value": ("r:   # none\nz: 1\n", [("r", "l", "a", "1")], "r:   # none\n  l:\n    a: 1\nz: 1\n"),
    "an empty map": ("r: {} # none\n", [("r", "a", "1")], "r: # none\n  a: 1\n"),
    "the file's own indentation": (
        "c:\n    n: x\n",
        [("c", "r", "a", "1")],
        "c:\n    n: x\n    r:\n        a: 1\n",
    ),
    "not after a block scalar": (
        "- n: x\n  s: |+\n    text\n\n",
        [(0, "r", "1")],
        "- n: x\n  r: 1\n  s: |+\n    text\n\n",
    ),
    "only a block scalar": ("- s: |\n    text", [(0, "r", "1")], "- r: 1\n  s: |\n    text"),
    "CRLF and no last newline": ("a: 1\r\nb: 2", [("c", "d", "3")], "a: 1\r\nb: 2\r\nc:\r\n  d: 3"),
    "flow": (
        "r: {a: 1, b: 2, c: 3}\n",
        [("r", "a", None), ("r", "c", None), ("r", "l", "x", "4")],
        "r: {b: 2, l: {x: 4}}\n",
    ),
    "flow with comments": (
        "r: {a: 1, # one\n  b: 2 # two\n  }\n",
        [("r", "b", None)],
        "r: {a: 1 # one\n   # two\n  }\n",
    ),
    "text beyond ASCII": ("n: é😀\u2028x # ü\na: 1\n", [("a", "2")], "n: é😀\u2028x # ü\na: 2\n"),
    "JSON with tabs": (
        '{\n\t"n": "\\ud83d\\ude00",\n\t"a": 1\n}',
        [("a", "1500m"), ("r", "l", "2")],
        '{\n\t"n": "\\ud83d\\ude00",\n\t"a": "1500m",\n\t"r": {\n\t\t"l": "2"\n\t}\n}',
    ),
    "an alias that wants the same stays": (
        "a: &r {x: 1}\nb: *r\n",
        [("a", "x", "2"), ("b", "x", "2")],
        "a: &r {x: 2}\nb: *r\n",
    ),
    "an alias keeps its old meaning": (
        "a: &r\n  x: 1\nb: *r # same\n",
        [("a", "x", "2")],
        "a: &r\n  x: 2\nb: # same\n  x: 1\n",
    ),
    "an alias is changed alone": (
        "a: &r\n  x: '1'\n  v: 'on'\nb: *r\n",
        [("b", "x", "2")],
        "a: &r\n  x: '1'\n  v: 'on'\nb:\n  x: 2\n  v: \"on\"\n",
    ),
    "a scalar alias": ("a: &n 1\nb: *n\n", [("a", "2")], "a: &n 2\nb: 1\n"),
    "a merged key is overridden": (
        "a: &r {x: 1, v: 1}\nb:\n  <<: *r\n",
        [("a", "x", "2")],
        "a: &r {x: 2, v: 1}\nb:\n  <<: *r\n  x: 1\n",
    ),
    "a merged key is removed": (
        "a: &r {x: 1, v: 1}\nb:\n- <<: *r\n  z: 1\n",
        [("b", 0, "x", None)],
        "a: &r {x: 1, v: 1}\nb:\n- v: 1\n  z: 1\n",
    ),
    "a removed anchor": ("a: &n 1\nb: *n\n", [("a", None)], "\nb: 1\n"),
}


@pytest.mark.parametrize(("text", "changes", "expected"), CASES.values(), ids=CASES)
def test_an_edit_gives_exactly_this_text(text, changes, expected):
    assert edit(text, *changes) == expected


def test_an_edit_that_would_bring_back_a_hidden_duplicate_removes_both():
    assert yaml.safe_load(edit("z: 1\na: 1\na: 2\n", ("a", None))) == {"z": 1}


KEYS = st.sampled_from(["cpu", "memory", GPU, SLICE, "limits", "name", "on"])
SCALARS = st.sampled_from(["1", "500m", "no", "a: b", "é # not a comment", "two\nlines\n", "", None])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)
MAPS = st.dictionaries(KEYS, VALUES, min_size=1, max_size=4)


def maps_in(value):
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from maps_in(each)


class Dumper(yaml.SafeDumper):
    def represent_str(self, text):
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


Dumper.add_representer(str, Dumper.represent_str)


@settings(max_examples=400)
@given(
    MAPS,
    MAPS,
    st.sampled_from(["block", "mixed", "flow", "json", "compact"]),
    st.sampled_from(["\n", "\r\n"]),
    st.data(),
)
def test_any_change_in_any_style_reads_back_and_keeps_every_comment(own, shared, style, newline, data):
    document = {"own": own, "first": shared, "again": [shared, {"deep": shared}]}
    if style in ("json", "compact"):
        text = json.dumps(document, indent=2 if style == "json" else None)
    else:
        flow = {"block": False, "mixed": None, "flow": True}[style]
        indent = data.draw(st.sampled_from([2, 4]))
        text = yaml.dump(
            document, Dumper=Dumper, default_flow_style=flow, indent=indent, allow_unicode=True, width=60
        )
        ends = ("500m", "'1'", "'no'", "}", "null")
        lines = [line + f" # note {n}." * line.endswith(ends) for n, line in enumerate(text.splitlines())]
        text = "\n".join(["# head.", *lines, "---", "other:   untouched # tail."])
    text = text.replace("\n", newline)
    wanted = json.loads(json.dumps(document))
    for _ in range(data.draw(st.integers(1, 4))):
        place, key = data.draw(st.sampled_from(list(maps_in(wanted)))), data.draw(KEYS)
        if not isinstance(place.get(key), dict | list) or not place[key]:
            place.pop(key, None)
            if new := data.draw(st.sampled_from([None, "2Gi", "7", {"limits": {"cpu": "3"}}])):
                place[key] = copy.deepcopy(new)
    parsed = parse(text)
    result = rewrite(text, parsed, [wanted, *(tree.value for tree in parsed[1:])])
    assert result is not None
    assert (
        json.loads(result) if style in ("json", "compact") else next(yaml.safe_load_all(result))
    ) == wanted
    assert "\n" not in result.replace(newline, "") and (newline == "\r\n" or "\r" not in result)
    for comment in (line[line.rindex("# ") :] for line in text.splitlines() if line.endswith(".")):
        assert comment in result


def test_only_the_lines_of_changed_values_differ():
    text = "".join(f"key{number}:   'value'   # comment\n\n" for number in range(50))
    changed = [
        line
        for line in difflib.ndiff(text.splitlines(), edit(text, ("key7", "x")).splitlines())
        if line[0] in "+-"
    ]
    assert changed == ["- key7:   'value'   # comment", "+ key7:   'x'   # comment"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
DEEP_ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases expanded"),
        ("[" * 100_000, "deep|depth"),
        ("[" * 101 + "]" * 101, f"more than {trees.MAX_DEPTH} deep"),
        (DEEP_ALIASES, "deep"),
        ("a: &a [*a]", "before the end of its anchor"),
        ("a: 1\n\tb: 2", "line 2"),
        ("a: {{ .Values.x }}", "line 1"),
        ("a: \0", "control characters"),
    ],
    ids=["bomb", "very deep", "deep", "deep through aliases", "cycle", "tab", "template", "binary"],
)
def test_hostile_or_broken_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(UnreadableError, match=cause):
        parse(text)
