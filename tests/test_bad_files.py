"""Files that are damaged, foreign, too new, too large, or saved again by another program."""

import gzip
import json
import pickle
import shutil
import tempfile
import tracemalloc
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_cudatime import load
from saved_runs import FORMAT_1, command, complaint, framed, rank_file, records_in, write_records

FINISHED, KILLED = FORMAT_1 / "finished", FORMAT_1 / "killed"
SUMMARY = Path("run/summary.json")

seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture(autouse=True)
def _copy(_in_own_folder):
    shutil.copytree(FINISHED, "run")


def every_command(run, folder=Path()):
    yield "report", run
    yield "report", run, "--html", folder / "page.html"
    yield "trace", run, "-o", folder / "trace.json"
    yield "compare", FINISHED, run, "--fail-above", "10"


def assert_refused(file, cause, location="run"):
    for arguments in every_command(location):
        line = complaint(*arguments)
        assert str(file) in line
        assert cause in line
    assert not list(Path().glob("*.*"))
    with pytest.raises((ValueError, OSError), match=cause):
        load(location)


def test_path_that_holds_no_run():
    assert_refused("nowhere", "no such file or folder", "nowhere")
    assert_refused("nosuch://run", "not known", "nosuch://run")
    Path("empty/below").mkdir(parents=True)
    assert_refused("empty", "no summary.json", "empty")
    assert "path of the run is empty" in complaint("compare", "", "run")
    assert "not a zip" in complaint("report", f"zip://::{SUMMARY}")
    assert r"two\nlines" in complaint("report", "two\nlines")


class MakesFile:
    def __reduce__(self):
        return open, ("unpickled.txt", "w")


def edited(**fields):
    return json.dumps(json.loads((FINISHED / "summary.json").read_text()) | fields).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{"format": 1, "run": {"wa', "not JSON"),
        (b"[1, 2]", "no JSON object"),
        (b'{"accuracy": 0.9}', "no format number"),
        (b'{"format": 1.0}', "format is 1.0, and not a whole number"),
        (b'{"format": 1}', "missing required field"),
        (b'{"format": 2, "run": []}', "format 2 is newer"),
        (b'{"name": "caf\xe9"}', "not Unicode"),
        (pickle.dumps(MakesFile()), "not Unicode"),
        (pickle.dumps(MakesFile(), protocol=0), "not JSON"),
        (b"[" * 1_000_000, "limit of 32 levels"),
        (edited(extra=json.loads("[" * 32 + "]" * 32)), "limit of 32 levels"),
        (edited(world_size="two"), "world_size"),
        (edited(world_size=0), "world_size"),
        (edited(world_size=10**400), "not a number below"),
        (edited(run={"wall": float("nan")}), "NaN is not a number"),
        (edited(run={}), "no `wall`"),
        (edited(run={"wall": 1.0, "other": 0.0}), "no `startup`"),
        (edited(run={"wall": 1.0, "startup": 0.0}), "no `other`"),
        (edited(ranks=[]), "no iterations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_summary(content, cause):
    SUMMARY.write_bytes(content)
    assert_refused(SUMMARY, cause)


def test_brackets_and_digits_in_text_are_text():
    note = '\\"' + "[{" * 99 + "9" * 99
    SUMMARY.write_bytes(edited(notes=[note], extra=json.loads("[" * 31 + "]" * 31)))
    assert load("run").notes == [note]


@pytest.mark.parametrize("place", ["run", "."])
def test_large_summary_of_another_program_is_passed_over_unparsed(place):
    Path(place, "summary.json").write_text(json.dumps({"rows": [[]] * 10**6}))
    tracemalloc.start()
    try:
        result = command("report", place)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.status, "not written by lightning-cudatime" in result.words) == (0, True)
    assert load(place).stages == load(FINISHED).stages
    assert peak < 40e6  # Parsed, it would take 70 MB.


def test_small_summary_of_another_program_beside_a_run_is_passed_over():
    Path("summary.json").write_text('{"accuracy": 0.9}')
    assert load(".") == load(FINISHED)


def test_summary_past_the_limit_is_not_read():
    with SUMMARY.open("wb") as file:
        file.truncate(257 << 20)
    assert_refused(SUMMARY, "limit of 256 MiB")


def whole_numbers(text):
    return int(number) if (number := float(text)).is_integer() else number


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_summary_that_was_saved_again(encoding):
    document = json.loads(SUMMARY.read_text(), parse_float=whole_numbers)
    text = json.dumps(document, indent="\t", sort_keys=True, ensure_ascii=False) + "\n\n"
    SUMMARY.write_text(text, encoding, newline="\r\n")
    assert load("run") == load(FINISHED)
    assert command("report", "run") == command("report", FINISHED)


def flipped(data):
    return data[:900] + bytes([data[900] ^ 1]) + data[901:]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (flipped, "damaged"),
        (lambda data: data + bytes(100_000) + data, "damaged"),
        (lambda data: bytes(len(data)), "damaged"),
        (lambda data: data + b"appended", "damaged"),
        (lambda _: pickle.dumps(MakesFile()), "not written by"),
        (lambda _: gzip.compress(pickle.dumps(MakesFile())), "not written by"),
        (lambda data: framed({"kind": "header", "format": 7}) + data, "format 7 is newer"),
        (lambda data: data + framed({"kind": "totals"}), "missing required field"),
        (lambda data: data + gzip.compress(b'{"kind":"totals","a":' + b"[" * 9999), "32 levels"),
        (lambda _: rank_file(FINISHED, 0).read_bytes(), "holds rank 0"),
    ],
)
def test_bad_file_of_a_rank(spoil, cause):
    file = rank_file("run", 1)
    file.write_bytes(spoil(file.read_bytes()))
    assert_refused(file, cause)


def test_histogram_with_an_empty_bin():
    records = records_in(file := rank_file("run", 1))
    totals = next(it for it in reversed(records) if it["kind"] == "totals")
    whole = totals["own"]["stages"]["train"]["device"]["iter_time"]
    whole["bins"] = dict.fromkeys(whole["bins"], 0)
    write_records(file, records)
    assert_refused(file, "a histogram has a bin")


def test_records_past_the_limits_are_not_unpacked():
    file, packer = rank_file("run", 1), zlib.compressobj(1, wbits=31)
    sound = file.read_bytes()
    huge = b"".join(packer.compress(bytes(1 << 20)) for _ in range(200)) + packer.flush()
    file.write_bytes(sound + huge)
    tracemalloc.start()
    line = complaint("report", "run")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ("a record is past the limit of 16 MiB" in line, peak < 100 << 20) == (True, True)

    file.write_bytes(sound + framed({"kind": "later", "text": " " * 10_000_000}) * 14)
    assert "limit of 128 MiB in all" in complaint("report", "run")


def test_kinds_and_fields_that_a_later_release_adds_are_passed_over():
    file = rank_file("run")
    write_records(file, [*(it | {"new": 1} for it in records_in(file)), {"kind": "later"}])
    assert load("run").series == load(FINISHED).series


def test_torn_record_is_skipped_wherever_it_ends():
    shutil.copytree(KILLED, "killed")
    file, expected = rank_file("killed"), load(KILLED)
    sound = file.read_bytes()
    torn = framed(next(it for it in records_in(file) if it["kind"] == "totals"))
    for length in [*range(1, 12), len(torn) // 2, *range(len(torn) - 9, len(torn))]:
        file.write_bytes(sound + torn[:length])
        assert load("killed") == expected
    file.write_bytes(sound + bytes(100_000))
    assert load("killed") == expected


@pytest.mark.parametrize(
    ("end", "remark"), [(-3, "rank 1 end before the run did"), (0, "lacks the files of rank 1")]
)
def test_file_that_was_cut_short_after_the_run_is_told(end, remark):
    file = rank_file("run", 1)
    file.write_bytes(file.read_bytes()[:end])
    assert remark in command("report", "run").words
    assert load("run") == load(FINISHED)


def test_run_with_nothing_but_empty_files():
    for file in Path("run").iterdir():
        file.write_bytes(b"")
    SUMMARY.unlink()
    assert_refused(rank_file("run"), "empty")


@contextmanager
def fuzzed(original):
    """Whatever is done to the copy, each command either works or says in one line why not."""
    with tempfile.TemporaryDirectory() as name:
        run = shutil.copytree(original, Path(name, "run"))
        yield run
        for arguments in every_command(run, Path(name)):
            status, out, err = command(*arguments)
            assert "\x1b" not in out + err
            if status == 2:
                assert (len(err.splitlines()), str(run) in err) == (1, True)
            else:
                assert status == 0 or (status in (1, 3) and arguments[0] == "compare")


VALUES = (
    st.sampled_from(
        [
            None,
            True,
            0,
            -1,
            1,
            3,
            10**29,
            -(10**29),
            0.0,
            1e-320,
            -1.5,
            1e29,
            "",
            "\x1b[2J[/",
            "\ud800",
        ]
    )
    | st.builds(list)
    | st.builds(dict)
)


def spoil(document, choose):
    """Replaces, renames or removes one thing, at any depth."""
    parent = document
    while True:
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        key = choose(st.sampled_from(keys))
        if not (isinstance(parent[key], dict | list) and parent[key] and choose(st.integers(0, 9))):
            break
        parent = parent[key]
    old, new = parent[key], choose(VALUES)
    if type(new) is type(old) or (type(new), type(old)) == (int, float) or choose(st.booleans()):
        parent[key] = new
    else:
        del parent[key]
        if isinstance(parent, dict) and isinstance(new, str):
            parent[new] = old


@seeded
@given(st.data())
def test_fuzzed_summary(data):
    with fuzzed(FINISHED) as run:
        document = json.loads((run / "summary.json").read_text())
        spoil(document, data.draw)
        (run / "summary.json").write_text(json.dumps(document))


@seeded
@given(st.data())
def test_fuzzed_record(data):
    with fuzzed(KILLED) as run:
        file = rank_file(run, data.draw(st.integers(0, 1)))
        records = records_in(file)
        latest = {record["kind"]: record for record in records}
        spoil(latest[data.draw(st.sampled_from(list(latest)))], data.draw)
        write_records(file, records)


@seeded
@given(st.booleans(), st.floats(0, 1), st.integers(0, 50) | st.just(10**9), st.binary(max_size=9))
def test_fuzzed_bytes(in_summary, place, removed, inserted):
    with fuzzed(KILLED) as run:
        file = run / "summary.json" if in_summary else rank_file(run)
        data = file.read_bytes()
        start = int(place * len(data))
        file.write_bytes(data[:start] + inserted + data[start + removed :])
