"""`report --html`, in headless Chromium with the network off."""

import json
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import plotly.graph_objects as go
import pytest
from playwright.sync_api import sync_playwright

import synthetic
from jobs import Loader, Model, hooks
from lightning_cudatime import load, region
from lightning_cudatime.storage.run_folder import RunFolder
from saved_runs import FORMAT_1, command, saved
from simulator.virtual_time import gpu, host

CHROMIUM = shutil.which("chromium")

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH"),
    pytest.mark.xdist_group("page"),
]

SECTIONS = [
    "Where the run went",
    "Phases over time",
    "Ranks against phases",
    "Iteration times",
    "One typical iteration",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser):
    context, problems = browser.new_context(offline=True), []

    def show(run):
        assert command("report", run, "--html", "page.html").status == 0
        page, address = context.new_page(), Path("page.html").resolve().as_uri()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda it: it.url.startswith("http") and problems.append(it.url))
        page.goto(address)
        for choices in page.locator("script[type='application/json']").all_text_contents():
            for chart in json.loads(choices):
                go.Figure(chart)  # It raises on what Plotly's script would pass over in silence.
        return page

    yield show
    context.close()
    assert problems == []


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def drawn(page, title):
    traces = section(page, title).locator(".chart").evaluate("chart => chart.data")
    return {trace.get("name", place): trace for place, trace in enumerate(traces)}


@pytest.mark.parametrize(
    ("ranks", "verdict"), [(1, "input_bound"), (8, "straggler (train, rank 5)")]
)
def test_verdict_then_five_charts(show, ranks, verdict):
    synthetic.write_run(synthetic.Plan(ranks, 300, saves=2, checkpoint_every=140), Path("run"))
    page = show("run")
    headings = page.get_by_role("heading").all_inner_texts()
    assert (headings[0], headings[1].startswith(verdict)) == ("Verdict", True)
    assert headings[-6:-1] == SECTIONS
    for title in SECTIONS:
        assert section(page, title).locator("svg .trace, svg .hm").count() > 0

    assert sum(sum(it["x"]) for it in drawn(page, SECTIONS[0]).values()) == pytest.approx(1)
    over_time = drawn(page, SECTIONS[1])
    data = over_time["data_time"]["y"]
    assert (max(data[:100]) < 1, min(data[100:300]) > 19) == (True, True)
    assert len(over_time["stall"]["x"]) == 2
    assert len(drawn(page, SECTIONS[2])[0]["x"]) == ranks
    assert sum(drawn(page, SECTIONS[3])[0]["y"]) == 300 * ranks


def test_another_rank_can_be_chosen(show):
    page = show(FORMAT_1 / "killed")
    assert "still going, or was killed" in page.inner_text("body")
    slow = max(drawn(page, SECTIONS[1])["data_time"]["y"])
    section(page, SECTIONS[1]).locator("select").select_option("train, rank 0")
    assert max(drawn(page, SECTIONS[1])["data_time"]["y"]) < slow / 10


def test_one_slow_rank_shows_among_1024_from_the_summary_alone(show):
    synthetic.write_run(synthetic.Plan(3, 30, saves=1), Path("small"))
    summary = load("small")
    rows = [replace(summary.ranks[2 if rank == 701 else 0], rank=rank) for rank in range(1024)]
    document = vars(summary) | {"world_size": 1024, "ranks": rows}
    RunFolder("run").replace("summary.json", json.dumps(document, default=vars).encode())
    page = show("run")
    heat_map = drawn(page, SECTIONS[2])[0]
    hot = [text for text, ms in zip(heat_map["hovertext"][0], heat_map["z"][0], strict=True) if ms]
    assert (len(heat_map["x"]), [text[:8] for text in hot]) == (128, ["rank 701"])
    assert "lacks the files of ranks 0-1023" in page.inner_text("body")
    assert "needs a rank's file" in section(page, SECTIONS[1]).inner_text()


def test_typical_iteration_is_on_both_clocks(cuda, show):
    saved("run", Model([50, 10, 30, 30, 90], waits=False), Loader(5, fetch_ms=2))
    host_row, device_row = drawn(show("run"), SECTIONS[4]).values()
    assert (set(host_row["y"]), set(device_row["y"])) == ({"host"}, {"device"})
    assert (sum(host_row["x"]), sum(device_row["x"])) == pytest.approx((2, 30))
    assert device_row["base"][0] == pytest.approx(58, abs=0.1)


def test_names_stay_text(cpu, show, monkeypatch):
    name = "</script><img src=x onerror=alert(1)><b>[bold]&amp;%{x}"
    monkeypatch.setattr(socket, "gethostname", lambda: name)

    class HasRegion(Model):
        def training_step(self, batch, batch_idx):
            region(name)(gpu)(200)
            return super().training_step(batch, batch_idx)

    slow = hooks(name, on_train_batch_end=lambda t: host(30 + 900 * (t.global_step == 12)))
    saved("run", HasRegion(), Loader(24), callbacks=[slow])
    page = show("run")
    assert name in page.locator(".finding").first.inner_text()
    assert page.get_by_role("cell", name=f"region/{name}", exact=True).count() == 1
    assert f"region/{name}" in section(page, SECTIONS[4]).locator("svg text").all_text_contents()
    for title, part in ((SECTIONS[1], ".point"), (SECTIONS[2], ".hm image")):
        section(page, title).locator(part).first.hover(force=True)
        section(page, title).locator(".hoverlayer", has_text=name).wait_for(state="attached")
    assert page.locator("img, b").count() == 0
    assert name in command("report", "run").words
