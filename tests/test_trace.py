"""`trace`: the tracks, their times, and the nesting that viewers insist on."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

import synthetic
from jobs import Loader, Model, WholeStep, hooks
from lightning_cudatime import region
from saved_runs import FORMAT_1, command, complaint, saved
from simulator.virtual_time import gpu, host


def tracks(run, *options):
    """Slices by the names of their process and track, after a check of their nesting."""
    assert command("trace", run, "-o", "trace.json", *options).status == 0
    names, slices = {}, defaultdict(list)
    for event in json.loads(Path("trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            slices[event["pid"], event["tid"]].append(event)
        elif event["name"].endswith("_name"):
            names[event["name"], event["pid"], event["tid"]] = event["args"]["name"]
    found = defaultdict(list)
    for (process, track), events in slices.items():
        assert_nested(events)
        found[names["process_name", process, 0], names["thread_name", process, track]] += events
    return found


def assert_nested(events):
    ends, previous = [], 0
    for event in events:
        start, length = (round(event[key] * 1000) for key in ("ts", "dur"))
        assert previous <= start
        assert length >= 0
        while ends and ends[-1] <= start:
            ends.pop()
        assert not ends or start + length <= ends[-1]
        ends.append(start + length)
        previous = start


def times(events, name):
    """Start and length in milliseconds."""
    return [
        (round(it["ts"] / 1e3, 2), round(it["dur"] / 1e3, 2)) for it in events if it["name"] == name
    ]


def test_device_runs_behind_the_host(cuda):
    class HasRegion(WholeStep):
        def training_step(self, batch, batch_idx):
            with region("attention"):
                gpu(4)
                host(1)
            return super().training_step(batch, batch_idx)

    ema = hooks("Ema", on_train_batch_end=lambda _: host(2))
    saved("run", HasRegion(6), Loader(3), callbacks=[ema])
    found = {track: events for (_, track), events in tracks("run").items()}
    assert list(found) == ["host", "regions on the host", "device", "regions on the device"]
    assert times(found["host"], "train iteration") == [(0, 3), (3, 3), (6, 3)]
    assert times(found["device"], "train iteration") == [(0, 35), (35, 35), (70, 35)]
    assert times(found["device"], "backward_time") == [(10, 20), (45, 20), (80, 20)]
    assert times(found["regions on the host"], "region/attention") == [(0, 1), (3, 1), (6, 1)]
    assert times(found["regions on the device"], "region/attention") == [(0, 4), (35, 4), (70, 4)]
    details = [it["args"] for it in found["host"] if "args" in it]
    assert details[2:4] == [{"step": 1, "iteration": 1}, {"Ema": "2.00 ms"}]


def test_regions_that_cross_and_names_that_look_like_code(cpu):
    names = '</script>"\\', "[bold]\n注"

    class Crosses(Model):
        def training_step(self, batch, batch_idx):
            first, second = map(region, names)
            for edge in (first.__enter__, second.__enter__):
                edge()
                gpu(1)
            for edge in (first.__exit__, second.__exit__):
                edge(None, None, None)
                gpu(1)
            return super().training_step(batch, batch_idx)

    saved("run", Crosses(), Loader(1))
    found = {track: events for (_, track), events in tracks("run").items()}
    assert "device (host clock)" in found
    regions = found["regions on the host"]
    assert [times(regions, f"region/{name}") for name in names] == [[(0, 2)], [(1, 2)]]


def test_ranks_and_stages_share_one_axis():
    found = tracks(FORMAT_1 / "finished")
    hosts = {name: events for (name, track), events in found.items() if track == "host"}
    assert list(hosts) == ["rank 0 (node-0, cpu)", "rank 1 (node-1, cpu)"]
    for events in hosts.values():
        assert len(times(events, "train iteration")) == 40
        assert len(times(events, "validation iteration")) == 8


def test_choice_of_ranks():
    synthetic.write_run(synthetic.Plan(6, 3, saves=1), Path("run"))
    assert {name[:6] for name, _ in tracks("run", "--ranks", "0, 3-4")} == {
        f"rank {rank}" for rank in (0, 3, 4)
    }
    assert "those ranks" in complaint("trace", "run", "-o", "trace.json", "--ranks", "9")


@pytest.mark.parametrize("ranks", ["", "a", "1-", "-1"])
def test_bad_list_of_ranks(ranks):
    assert "not a list of ranks" in complaint("trace", "run", "-o", "x", f"--ranks={ranks}")


def test_summary_alone_is_not_enough():
    Path("summary.json").write_bytes((FORMAT_1 / "finished/summary.json").read_bytes())
    assert "needs the files of the ranks" in complaint("trace", "summary.json", "-o", "trace.json")
    assert not Path("trace.json").exists()
