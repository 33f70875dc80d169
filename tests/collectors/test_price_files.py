import re

import pytest

from collectors.price_files import load_prices
from models.devices.catalog import load_catalog
from models.errors import RightsizerError
from tests.docs.guides import blocks_of

HEAD = 'currency = "EUR"\ndate = 2026-03-01\n'
CLEAN = HEAD + 'billing = "all-in"\n[gpus]\n"NVIDIA A100-SXM4-40GB" = { hour = 2 }\n'


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "rates.toml"
    path.write_bytes(text.encode(encoding))
    return load_prices(path)


def test_the_built_in_prices_are_dated_and_name_only_cards_of_the_catalogue():
    prices = load_prices(None)
    assert prices.about.date == "2026-11-09"
    assert set(prices.gpus) <= {card.id for card in load_catalog().models}


def test_a_file_replaces_the_built_in_prices_whole(tmp_path):
    prices = load(tmp_path, CLEAN)
    assert prices.about.model_dump() == {"currency": "EUR", "date": "2026-03-01", "source": "rates.toml"}
    assert {card: each.hour for card, each in prices.by_card(load_catalog()).items()} == {"A100-40GB": 2}
    assert prices.cpu_core_hour is None


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace("2026-03-01", '"2026-03-01"').replace("= 2 ", '= "2.0" '), "utf-8"),
        (CLEAN.replace("2026-03-01", "2026-03-01T09:00:00Z"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "currency: Field required"),
        (CLEAN.replace("hour = 2", "hour = -2"), "hour: Input should be greater than or equal to 0"),
        (CLEAN.replace("hour = 2", "hour = nan"), "hour"),
        (CLEAN.replace("hour = 2", "hour = true"), "hour: give a number"),
        (CLEAN.replace("hour = 2", 'hour = "2,50"'), "hour"),
        (CLEAN.replace("hour = 2", "hour = 2, huor = 3"), "huor: unknown key"),
        (CLEAN.replace("2026-03-01", '"01/03/2026"'), "date: give a day"),
        (CLEAN.replace("all-in", "bundle"), "needs the cpu_cores and memory_gib"),
        (CLEAN.replace("all-in", "additive"), "give both cpu_core_hour and memory_gib_hour"),
        (CLEAN.replace("hour = 2", "hour = 2, cpu_cores = 8"), 'need billing = "bundle"'),
        (HEAD + 'billing = "bundle"\ncpu_core_hour = 1', "bundle billing takes [cpu_unit]"),
        (CLEAN + "[gpus", "not valid TOML"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=range(13),
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(RightsizerError, match=re.escape(cause)) as raised:
        load(tmp_path, text)
    assert "rates.toml" in raised.value.cause and raised.value.fix


def test_a_code_page_is_refused(tmp_path):
    with pytest.raises(RightsizerError, match=r"line 1 is not UTF-8 text. Save it as UTF-8"):
        load(tmp_path, "# caf\u00e9\n" + CLEAN, "cp1252")


def test_each_example_in_the_docs_loads(tmp_path):
    examples = blocks_of("reading-the-report", "toml")
    assert {load(tmp_path, text).billing for text in examples} == {"all-in", "additive", "bundle"}
