"""Traces as Kineto and people really save them, and files that are none."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import timelines
from lightning_cudatime.storage import trace_file
from saved_runs import FORMAT_1, command, complaint, saved
from timelines import inspected

CLEAN = timelines.with_a_sync().text()
# Kineto's own layout
KINETO = CLEAN.replace('{"ph"', '\n  {\n    "ph"').replace(', "ts"', ',\n    "ts"')


def written(data, name="file.json"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(CLEAN.encode()),
        gzip.compress(CLEAN[:500].encode()) + gzip.compress(CLEAN[500:].encode()),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        KINETO.replace("\n", "\r\n"),
        json.dumps(json.loads(CLEAN), indent=2, sort_keys=True).encode("utf-8-sig"),
        CLEAN.replace('"dur": 30000', '"dur": "30000"'),
        KINETO.replace('"bytes": 4', '"bytes": 4, "memory bandwidth (GB/s)": inf'),
        KINETO.replace('"bytes": 4', '"Process Group Description": , "bytes": 4'),
        KINETO.replace("_local_scalar", "_local\x01\tscalar"),
        KINETO.encode().replace(b"_local_scalar", b"_local\xffscalar"),
        KINETO.replace("_local_scalar", '{"device": "cpu"}'),
        KINETO.replace("_local_scalar", r"C:\Users\x"),
        CLEAN.replace('"args": {}', '"args": null'),
        CLEAN.replace('{"device', '{"distributedInfo": null, "device'),
    ],
    ids=range(15),
)
def test_file_gives_the_same_answer_as_a_clean_one(data):
    assert inspected(written(data)) == inspected(written(CLEAN, "clean.json"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "it is empty"),
        (gzip.compress(b"\n"), "it is empty"),
        (CLEAN[:-300], "it is cut short"),
        (gzip.compress(CLEAN.encode())[:-30], "it is cut short"),
        (gzip.compress(CLEAN.encode())[:-8] + bytes(8), "it is damaged"),
        ("step,loss\n1,2\n", "is not JSON"),
        (bytes(range(256)), "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('{"loss": 1}', "not a trace of torch.profiler"),
        ("[1, 2]", "not a trace of torch.profiler"),
        ("null", "no trace of torch.profiler"),
        ('{"traceEvents": []}', "it has no operator or kernel"),
        ('[{"ph": "X", "cat": "v8", "name": "run", "ts": 1, "dur": 2}]', "no operator or kernel"),
        (CLEAN.replace('"dur": 30000', '"dur": []'), "it is damaged"),
    ],
    ids=range(14),
)
def test_bad_file_gets_one_line_with_the_cause(data, cause):
    line = complaint("inspect", written(data))
    assert "file.json: " in line
    assert cause in line


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_size_limit_counts_unpacked_bytes(monkeypatch, pack):
    monkeypatch.setattr(trace_file, "MOST_GIB", 0)
    monkeypatch.setattr(trace_file, "_MOST_BYTES_UNCOUNTED", 100)
    assert "past the limit of 0 GiB" in complaint("inspect", written(pack(CLEAN.encode())))


def test_large_gzip_is_counted_and_then_read(monkeypatch):
    monkeypatch.setattr(trace_file, "_MOST_BYTES_UNCOUNTED", 100)
    assert inspected(written(gzip.compress(CLEAN.encode()))) == inspected(written(CLEAN, "a.json"))


def test_times_that_cannot_be_are_left_out():
    timeline = timelines.with_a_sync()
    kernel = next(it for it in timeline.events if it["cat"] == "kernel")
    odd = [{"ts": 0}, {"dur": -1}, {"dur": 1e300}, {"ts": "nan"}]
    timeline.events += [kernel | it for it in odd]
    assert timeline.inspect() == inspected(written(CLEAN))


def test_folder_skips_other_programs_files_but_no_damaged_trace():
    timelines.with_a_sync().save("folder/a.json")
    written('{"lr": 1}', "folder/config.json")
    written("[1.0, 2.0]", "folder/losses.json")
    result = command("inspect", "folder")
    assert "host_sync" in result.out
    assert "config.json: it is not a trace" in result.out
    written(CLEAN[:-9], "folder/b.json")
    assert "b.json: it is cut short" in complaint("inspect", "folder")


def test_traces_are_found_below_a_folder():
    Path("logs").mkdir()
    timelines.with_a_sync().save("logs/version_0/host.1.pt.trace.json.gz")
    assert inspected("logs")["blocking_calls"]


def test_run_without_a_trace_and_a_missing_path(cpu):
    saved("run")
    assert "there is no trace in it" in complaint("inspect", "run")
    assert "no such file" in complaint("inspect", "missing.json")


@pytest.mark.parametrize(("form", "kind"), [("zip", "zip"), ("tar", "tar"), ("gztar", "tar")])
@pytest.mark.parametrize("name", ["inspect", "report"])
def test_archive_is_named(name, form, kind):
    Path("folder").mkdir()
    written(CLEAN, "folder/trace.json")
    assert f"it is a {kind} archive" in complaint(name, shutil.make_archive("all", form, "folder"))


@pytest.mark.parametrize(
    ("arguments", "function"),
    [
        (["inspect", "file.json"], "reports.trace_commands.sum_up"),
        (["report", FORMAT_1 / "killed"], "storage.rebuilding.analyze"),
    ],
)
def test_lack_of_memory_is_one_line(monkeypatch, arguments, function):
    written(CLEAN)
    monkeypatch.setattr(f"lightning_cudatime.{function}", lambda *_, **__: bytearray(1 << 60))
    assert "there is not enough memory" in complaint(*arguments)
