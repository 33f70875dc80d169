"""The dashboard and the HTML report in Chromium."""

import csv
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

from models.findings import Finding
from recommender.formats.render import render
from tests.dashboards.clients import PAGES, Dashboard, open_tab
from tests.servers.processes import wait_for

# It would fetch only from the dashboard itself, if it were ever taken for markup.
HOSTILE = '<img src="/marked-up"> ![x](/marked-up) **$1 & $2** :red[x] {{ 7 * 7 }}'

# The start of each table, patch, slice, figure or filter that is wider than the room it has.
CUT_OFF = """[...document.querySelectorAll(".rs :is(table, pre, .card span, .tile), .st-key-filters input")]
    .filter((each) => each.scrollWidth > Math.min(each.clientWidth, each.parentElement.clientWidth) + 1)
    .map((each) => (each.value ?? each.innerText).slice(0, 40))"""
FILTERED = "workloads?gpu=H100-80GB-SXM&finding=gpu-memory-preallocated&owner=jonas@example.com"


@pytest.fixture(scope="module")
def demo(command, demo_store):
    with Dashboard(command, "--store", demo_store) as dashboard:
        yield dashboard


@pytest.fixture(scope="module")
def context(browser):
    """One profile for all tabs, so that Streamlit's scripts are fetched and compiled once."""
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def tab(context):
    page = open_tab(context)
    yield page
    page.close()
    assert page.errors == []


@pytest.fixture
def hostile_report(demo_report):
    named = {"namespace": HOSTILE, "name": f"={HOSTILE}", "container": HOSTILE, "gpu_model": HOSTILE}
    entry = next(each for each in demo_report.recommendations if each.name == "embedder")
    entry = entry.model_copy(update=named | {"findings": (Finding(code="gpu-idle", message=HOSTILE),)})
    finding = Finding(code=HOSTILE, message=HOSTILE, namespace=HOSTILE)
    return demo_report.model_copy(update={"recommendations": (entry,), "findings": (finding,)})


class SlowServer:
    """Holds back what the dashboard sends to a tab, as a busy machine would."""

    def __init__(self, tab):
        self._tab, self._held = tab, None
        tab.route_web_socket("**/_stcore/stream", self._connect)

    def _connect(self, socket):
        self._socket, self._held = socket, None  # a reloaded page starts afresh
        socket.connect_to_server().on_message(self._pass_on)

    def _pass_on(self, message):
        if self._held is None:
            self._socket.send(message)
        else:
            self._held.append(message)

    def __enter__(self):
        expect(self._tab.locator("[data-drawn]")).to_be_attached()
        self._held = []

    def send_up_to(self, kind):
        """Lets through what comes before the next message of that kind."""

        def is_held():
            self._tab.wait_for_timeout(25)  # Playwright takes messages only during its own calls
            return any(ForwardMsg.FromString(message).HasField(kind) for message in self._held)

        wait_for(is_held, kind)
        while not ForwardMsg.FromString(self._held[0]).HasField(kind):
            self._socket.send(self._held.pop(0))

    def __exit__(self, *_):
        self._tab.wait_for_timeout(300)  # the script looks at the page a dozen times
        while self._held:
            self._socket.send(self._held.pop(0))
        self._held = None


def query_of(tab):
    return {name: values[0] for name, values in parse_qs(urlsplit(tab.url).query).items()}


def go_to(tab, title):
    link = tab.get_by_role("navigation", name="Pages", exact=True).get_by_role("link", name=title)
    link.click()
    expect(link).to_have_attribute("aria-current", "page")


def exported(tab):
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export CSV").click()
    return list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))


def test_an_operator_walks_from_the_overview_to_a_patch_copies_it_and_goes_back(demo, tab):
    tab.goto(demo.url)
    tab.get_by_role("link", name="embedder").click()
    expect(tab.get_by_role("heading", name="embedder")).to_be_visible()
    expect(tab.locator(".vega-embed svg.marks")).to_have_count(4)
    # The use spans the chart, and is not squeezed against an axis.
    assert tab.locator(".mark-area path").first.bounding_box()["width"] > 400
    tab.locator(".vega-embed").first.hover()
    expect(tab.locator("#vg-tooltip-element")).to_contain_text("UTC: peak")
    expect(tab.locator(".copy pre")).to_contain_text("nvidia.com/mig-1g.5gb")
    tab.get_by_role("button", name="Copy").press("Enter")
    copied = wait_for(lambda: tab.evaluate("navigator.clipboard.readText()"), "the clipboard")
    assert [copied] == demo.visit("workload?name=embedder").to_copy

    tab.get_by_role("link", name="Daily box plots").click()
    expect(tab.locator(".vega-embed").first.locator(".mark-rect path").nth(14)).to_be_attached()
    tab.get_by_role("link", name="Cost", exact=True).click()
    expect(tab.get_by_role("heading", name="Patch")).to_contain_text("the cost model")
    assert query_of(tab).items() >= {"name": "embedder", "view": "daily", "model": "cost"}.items()

    for title, text in (
        ("Idle GPUs", "What to do"),
        ("Capacity", "Waiting for a GPU"),
        ("MIG plan", "After the whole plan"),
        ("Health", "Fix:"),
    ):
        go_to(tab, title)
        expect(tab.get_by_text(text).first).to_be_visible()
    tab.go_back()
    expect(tab.get_by_text("After the whole plan")).to_be_visible()
    assert query_of(tab) == {"model": "cost"}
    assert [url for url in tab.fetched if not url.startswith(demo.url)] == []
    assert tab.fetched.count(f"{demo.url}/") == 1
    expect(tab.get_by_text("Deploy", exact=True)).to_have_count(0)


def test_filters_live_in_the_address_and_the_export_follows_them(demo, tab):
    rows = tab.locator(".rows .who a")
    tab.goto(demo.url)
    tab.get_by_role("link", name="nni", exact=True).click()
    expect(rows).to_have_text(["nni-trial"] * 2)
    go_to(tab, "Workloads")
    expect(rows).to_have_count(25)
    tab.get_by_role("link", name="Next").click()
    expect(tab.get_by_text("26 to")).to_be_visible()

    tab.get_by_label("Search").fill("notebook")
    tab.get_by_label("Search").press("Enter")
    expect(rows).to_have_count(3)
    tab.get_by_role("combobox", name="Namespace").click()
    tab.get_by_role("option", name="ml0").click()
    expect(rows).to_have_text(["data-explore"])
    assert query_of(tab) == {"search": "notebook", "namespace": "ml0"}
    assert [row["name"] for row in exported(tab)] == ["data-explore"]
    tab.get_by_role("link", name="Cost", exact=True).click()
    expect(tab.get_by_role("link", name="Cost", exact=True)).to_have_attribute("aria-current", "true")
    assert query_of(tab) == {"search": "notebook", "namespace": "ml0", "model": "cost"}

    rows.click()
    expect(tab.get_by_role("heading", name="data-explore")).to_be_visible()
    assert query_of(tab)["ns"] == "ml0"
    tab.go_back()
    expect(rows).to_have_text(["data-explore"])


def test_colours_follow_the_theme_on_every_page(demo, tab):
    slow_server = SlowServer(tab)
    tab.emulate_media(color_scheme="dark")
    tab.goto(f"{demo.url}/idle")
    expect(tab.locator(".tile").first).to_have_css("background-color", "rgb(23, 30, 40)")
    tab.get_by_test_id("stMainMenu").get_by_role("button").click()
    tab.get_by_role("menuitemradio", name="Light").click()
    expect(tab.locator(".tile").first).to_have_css("background-color", "rgb(245, 247, 250)")
    with slow_server:
        tab.get_by_role("link", name="MIG plan").click()
        tab.reload(wait_until="commit")  # before that page was drawn
    expect(tab.locator(".tile").first).to_have_css("background-color", "rgb(245, 247, 250)")


def test_a_search_without_enter_reaches_the_export_and_the_other_model(demo, tab):
    tab.goto(f"{demo.url}/workloads")
    rows, box = tab.locator(".rows .who a"), tab.get_by_label("Search")
    for name in ("redis", "embedder", "diarize"):
        box.fill(name)
        assert [(row["name"], bool(row["advice"])) for row in exported(tab)] == [(name, True)]
    box.fill("reranker")
    tab.get_by_role("link", name="Cost", exact=True).click()
    expect(tab.get_by_role("link", name="Cost", exact=True)).to_have_attribute("aria-current", "true")
    expect(rows).to_have_text(["reranker"])
    assert (box.input_value(), query_of(tab)) == ("reranker", {"search": "reranker", "model": "cost"})


def test_links_keep_the_place_and_the_focus_however_late_the_page_comes(demo, tab):
    slow_server = SlowServer(tab)
    tab.goto(f"{demo.url}/health")
    last = tab.locator(".rows .who a").nth(24)
    with slow_server:
        tab.get_by_role("link", name="Workloads", exact=True).click()
        slow_server.send_up_to("script_finished")
        last.click()  # which empties the page
        slow_server.send_up_to("new_session")  # the list's run ends, and the next has not begun
    assert tab.errors == []
    expect(tab.locator(".st-key-page-workload")).to_be_focused()
    with slow_server:
        tab.go_back()
    expect(last).to_be_focused()
    expect(last).to_be_in_viewport()
    tab.get_by_role("link", name="Next").click()
    expect(tab.locator(".pager a:focus")).to_have_count(1)
    expect(tab.locator(".rows .who a").first).to_be_in_viewport()

    with slow_server:
        tab.get_by_role("link", name="Workloads", exact=True).click()
        tab.get_by_label("Search").click()
    expect(tab.get_by_text("1 to 25")).to_be_visible()
    expect(tab.locator('[data-test-script-state="notRunning"]')).to_be_attached()
    tab.wait_for_timeout(300)
    assert tab.evaluate("document.activeElement.tagName") == "INPUT"


@pytest.mark.parametrize(("media", "width"), [("screen", 1280), ("screen", 375), ("print", 703)])
def test_nothing_is_cut_off_on_a_laptop_a_phone_or_a4(demo, tab, media, width):
    tab.emulate_media(media=media)
    tab.set_viewport_size({"width": width, "height": 800})
    for address in (*PAGES, FILTERED, *(f"workload?name={name}" for name in ("llm-chat", "ocr", "reranker"))):
        tab.goto(f"{demo.url}/{address}")
        expect(tab.locator("[data-drawn]")).to_be_attached()
        expect(tab.locator(".st-key-filters input")).to_have_count(7 if "workloads" in address else 0)
        assert (address, tab.evaluate(CUT_OFF)) == (address, [])


def test_text_from_a_report_stays_text(command, hostile_report, tab, tmp_path):
    path = tmp_path / "report.json"
    path.write_text(hostile_report.model_dump_json())
    with Dashboard(command, "--report", path) as dashboard:
        tab.goto(dashboard.url)
        tab.get_by_role("link", name=f"={HOSTILE}").first.click()
        expect(tab.get_by_role("heading", level=1)).to_have_text(f"={HOSTILE}")
        for title in ("Idle GPUs", "Health", "MIG plan", "Workloads"):
            go_to(tab, title)
            expect(tab.locator(".rs").get_by_text(HOSTILE).first).to_be_visible()
        tab.get_by_role("combobox", name="Namespace").click()
        tab.get_by_role("option", name=HOSTILE).click()
        assert [row["name"] for row in exported(tab)] == [f"'={HOSTILE}"]
    assert [url for url in tab.fetched if urlsplit(url).path == "/marked-up"] == []


def test_the_html_report_is_one_file_that_draws_its_charts(demo_report, tab, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(render(demo_report, "html"))
    tab.goto(path.as_uri())
    assert tab.locator(".breakdown rect.free").first.bounding_box()["width"] > 20
    for media, width in (("screen", 375), ("print", 703)):  # A4, less the margins
        tab.emulate_media(media=media)
        tab.set_viewport_size({"width": width, "height": 800})
        assert (tab.evaluate("document.documentElement.scrollWidth"), tab.evaluate(CUT_OFF)) == (width, [])
    assert tab.fetched == [path.as_uri()]
