"""Input past a limit of size or nesting is refused with its cause, before it can cost much."""

import gzip

import pytest
from pydantic import ValidationError

from collectors.documents import read_document
from collectors.kube.connection import KubeAccess, connect
from collectors.text_files import read_toml
from models.errors import RightsizerError
from models.plan import Plan
from models.report import Report

HUGE = "9" * 10_000


def report(entries):
    return '{"schema_version": 1, "recommendations": [' + entries + "]}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: report("{}," * 7_000_000 + "{}"), "7,000,003 objects with next to nothing"),
        (lambda: report('{"namespace": "a"},' * 100_000 + "{}"), "recommendations.0.kind"),
        (lambda: report("[" * 5000 + "]" * 5000), "is not JSON"),
        (lambda: report(HUGE), "is not JSON"),
    ],
)
def test_a_report_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text())
    with pytest.raises(RightsizerError, match=message):
        read_document(tmp_path / "report.json", Report)


@pytest.mark.parametrize(
    ("shape", "content"),
    [
        (Report, {"recommendations": [{}] * 1000}),
        (Report, {"recommendations": [{"runs": [{}] * 1000}]}),
        (Report, {"recommendations": [], "nodes": [{}] * 1000}),
        (Report, {"recommendations": [], "totals": {"savings": dict.fromkeys(map(str, range(1000)))}}),
        (Plan, {"nodes": [{}] * 1000}),
    ],
)
def test_validation_stops_at_the_first_bad_entry_at_any_depth(shape, content):
    with pytest.raises(ValidationError) as refusal:
        shape.model_validate(content)
    assert refusal.value.error_count() < 20


TOML = {
    "a dotted key": ("a." * 20_000 + "a = 1", "nested too deeply"),
    "quoted parts": ("""'a' . "b\\"." . """ * 5000 + "a = 1", "nested too deeply"),
    "a table's name": ("[" + "a." * 20_000 + "a]", "nested too deeply"),
    "arrays": ("a = " + "[" * 9000 + "]" * 9000, "nested too deeply"),
    "a few arrays": ("a = " + "[" * 40 + "]" * 40, "nested too deeply"),
    "a decimal integer": (f"concurrency = {HUGE}", "integer that is too large"),
    "a hexadecimal one": (f"[[gpus]]\nmemory_mib = 0x{HUGE}", "integer that is too large"),
}


@pytest.mark.parametrize("case", TOML)
def test_toml_past_a_limit_is_refused(tmp_path, case):
    text, message = TOML[case]
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(RightsizerError, match=message):
        read_toml(tmp_path / "settings.toml")


def test_ordinary_dots_are_not_taken_for_nesting(tmp_path):
    text = f'# {"." * 80}\nshares = {[0.5] * 99}\nhosts = {["a.b.example"] * 99}\na.b."c.d" = 1\n'
    (tmp_path / "settings.toml").write_text(text)
    assert read_toml(tmp_path / "settings.toml")["a"] == {"b": {"c.d": 1}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "clusters: " + "[" * 600 + "]" * 600, "nested too deeply"),
        (lambda: "#" * 5_000_000, "over the limit of 4 MiB"),
        (lambda: f"clusters: {HUGE}", "not a valid kubeconfig"),
    ],
)
def test_a_kubeconfig_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "config").write_text(text())
    with pytest.raises(RightsizerError, match=message):
        connect(KubeAccess(kubeconfig=str(tmp_path / "config")), {})


def test_a_gzipped_report_is_read_and_a_torn_or_swollen_file_is_refused(tmp_path):
    path, packed = tmp_path / "report.json.gz", gzip.compress(report("").encode())
    path.write_bytes(packed)
    assert read_document(path, Report) == Report(recommendations=())
    path.write_bytes(packed[:-3])
    with pytest.raises(RightsizerError, match="not a whole gzip file"):
        read_document(path, Report)
    path.write_bytes(gzip.compress(b" " * 2_000_000))
    with pytest.raises(RightsizerError, match="unpacks to more than 1 MiB"):
        read_toml(path)
