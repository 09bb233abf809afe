"""Makes run folders, runs commands on them, and edits their files."""

import gzip
import io
import json
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from jobs import Loader, Model, summarize
from lightning_cudatime import CudaIterationTimer, cli

# What format 1 was released with. These files are never to be written again.
FORMAT_1 = Path(__file__).with_name("format_1")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def words(self):
        return " ".join(self.out.split())


def command(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def complaint(*arguments):
    """The one line of a command that refuses."""
    result = command(*arguments)
    assert (result.status, result.out) == (2, "")
    (line,) = result.err.splitlines()
    return line


def saved(dirpath, model=None, *loaders, **arguments):
    timer = CudaIterationTimer(dirpath=dirpath, print_summary=False)
    return summarize(model or Model(10), *loaders or [Loader(20)], timer=timer, **arguments)


def rank_file(folder, rank=0):
    return max(Path(folder).glob(f"*.rank-{rank}.jsonl.gz"))


def records_in(file):
    """As any other program would read them."""
    return [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]


def framed(record):
    return gzip.compress(json.dumps(record, separators=(",", ":")).encode() + b"\n", 1)


def write_records(file, records):
    file.write_bytes(b"".join(map(framed, records)))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)


def timers_threads():
    return [it.name for it in threading.enumerate() if it.name.startswith("lightning-cudatime")]


def assert_holds(loaded, stored):
    """A later release may add fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(loaded[key], value)
    elif isinstance(stored, list):
        for pair in zip(loaded, stored, strict=True):
            assert_holds(*pair)
    else:
        assert loaded == stored
