"""All that needs a card, in under nine minutes and without a network, the most important first.

Each part has its own seconds, and those that the parts before it have left. Once the check and the
build have passed, a part runs whatever became of the one before. With no card, all is rehearsed at
toy size on the CPU. This file builds the package, and so does not import it.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GPU_TESTS = ROOT / "tests/gpu"
MOST_SECONDS = 520
LEFT_OUT = 77  # The exit status of a part that lacks an optional package
SECONDS_TO_END = 5  # For pytest to print its failures, and for torchrun to end its workers
LINES_TO_REPEAT = 15  # Of a part that has failed, at the end, which is all that a cut log shows
REHEARSAL_PATIENCE = 4  # It may be on two busy cores.
QUICK_BUILD = (
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF -DCMAKE_UNITY_BUILD=ON"
)
REHEARSAL = (
    "**A rehearsal at toy size on the CPU, as there is no card. No figure below is a GPU's.**"
)

DESCRIBE = """
import os, sys, torch
cards = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
print(f"{len(cards)} x {cards[0]}, CUDA {torch.version.cuda}" if cards else "No GPU", end="; ")
print(f"{os.cpu_count()} cores; Python {sys.version.split()[0]}", end=", ")
print(f"torch {torch.__version__}")
"""

# Lightning imports mpi4py wherever it is installed, and survives only an ImportError. Without an
# MPI library the import raises another error. No part uses MPI, so this module takes its place.
NO_MPI = "raise ImportError('make gpu runs without MPI')\n"

Write = Callable[[str], object]


class Part(NamedTuple):
    title: str
    seconds: float
    arguments: Sequence[str | Path]  # Of Python
    is_needed: bool = False  # By all later parts


def parts(site: Path, wheels: Path, *, is_rehearsal: bool) -> Iterator[Part]:
    def benchmark(script: str, *arguments: str) -> list[str | Path]:
        size = ["--toy"] if is_rehearsal else []
        return [ROOT / "benchmarks" / script, *arguments, *size]

    def tests(*chosen: str | Path) -> list[str | Path]:
        brief = "--tb=short", "--no-header", "--disable-warnings", "--durations=8"
        return ["-m", "pytest", "-v", "-p", "no:cacheprovider", *brief, *chosen]

    install = ["install", "--quiet", "--no-build-isolation", "--no-index", "--no-deps"]
    install = ["-m", "pip", *install, "--target", site]
    tags = "none", "abi3", f"cp{sys.version_info.major}{sys.version_info.minor}"  # Not another's
    if brought := sorted({wheel for tag in tags for wheel in wheels.glob(f"*-{tag}-*.whl")}):
        yield Part("The wheels", 5, [*install, *brought], is_needed=True)
    yield Part("Check", 35, [ROOT / "benchmarks/readiness.py"], is_needed=True)
    yield Part("Build", 40, [*install, ROOT], is_needed=True)
    yield Part(
        "Tests on one rank", 85, tests("--ignore", GPU_TESTS / "test_two_ranks.py", GPU_TESTS)
    )
    yield Part("Tests on two ranks", 55, tests(GPU_TESTS / "test_two_ranks.py"))
    yield Part("The demo on two ranks", 35, [ROOT / "benchmarks/two_ranks.py"])
    yield Part("Against torch.profiler", 40, benchmark("against_profiler.py"))
    yield Part("A mark, and a reading of NVML", 20, [ROOT / "benchmarks/marks.py"])
    yield Part("After a trace", 20, benchmark("after_trace.py"))
    yield Part("Overhead, tiny MLP", 30, benchmark("overhead.py", "--sets=1", "--rounds=6"))
    for job in ("resnet", "transformer"):
        turns = "--sets=1", "--rounds=4", "--steps=10"
        yield Part(f"Overhead, {job}", 30, benchmark("overhead.py", job, *turns))
    yield Part("Planted jobs, and their fixes", 90, benchmark("diagnosis.py", "--only=on_a_gpu"))


class Outcome(NamedTuple):
    words: str
    seconds: float = 0
    last_lines: Sequence[str] = ()

    @property
    def has_failed(self) -> bool:
        return self.words not in ("passed", "left out")


def run_all(all_parts: Iterable[Part], deadline: float, write: Write, **options: object) -> bool:
    """Says whether none has failed. `options` are those of `subprocess.Popen`."""
    outcomes, spare = {}, 0.0
    for part in all_parts:
        write(f"\n## {part.title}\n\n")
        seconds = min(part.seconds + spare, deadline - time.monotonic() - SECONDS_TO_END)
        if seconds > 0:
            write("```text\n")
            outcomes[part.title] = _run(part.arguments, seconds, write, options)
            write("```\n\n")
            spare = max(seconds - outcomes[part.title].seconds, 0.0)
        else:
            outcomes[part.title] = Outcome("not run, as no time was left")
        write(f"This part: {outcomes[part.title].words}.\n")
        if part.is_needed and outcomes[part.title].has_failed:
            break
    write("\n## In all\n\n| Part | Outcome | Seconds |\n| --- | --- | --- |\n")
    for title, outcome in outcomes.items():
        write(f"| {title} | {outcome.words} | {outcome.seconds:.0f} |\n")
    for title, outcome in outcomes.items():
        if outcome.has_failed and outcome.last_lines:
            write(f'\n"{title}" ended with:\n\n```text\n{"".join(outcome.last_lines)}```\n')
    return not any(outcome.has_failed for outcome in outcomes.values())


def _run(arguments: Sequence[str | Path], seconds: float, write: Write, options: dict) -> Outcome:
    start, last_lines = time.monotonic(), deque[str](maxlen=LINES_TO_REPEAT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    # A job in a shell's background ignores SIGINT, and the part would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        [sys.executable, *arguments], start_new_session=True, **pipes, **options
    )

    def copy() -> None:
        for line in process.stdout:
            last_lines.append(line.removesuffix("\n") + "\n")  # Or it would swallow the fence
            write(last_lines[-1])

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        status = process.wait(seconds)
        words = {0: "passed", LEFT_OUT: "left out"}.get(status, f"FAILED with status {status}")
    except subprocess.TimeoutExpired:
        words = f"stopped after {seconds:.0f} s"
    finally:
        _end(process)
        copier.join(1)
    return Outcome(words, time.monotonic() - start, list(last_lines))


def _end(process: subprocess.Popen) -> None:
    """Interrupts it, so that it prints what it has, and then kills all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        end = time.monotonic() + SECONDS_TO_END
        while time.monotonic() < end:
            process.poll()
            os.killpg(process.pid, 0)
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the Markdown file to write")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="of what is missing")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="build, and parts with this title"
    )
    arguments, start = parser.parse_args(), time.monotonic()
    machine = subprocess.run([sys.executable, "-c", DESCRIBE], stdout=subprocess.PIPE, text=True)
    if machine.returncode:
        sys.exit(f"{sys.executable} cannot import torch; its error is above.")
    is_rehearsal = machine.stdout.startswith("No GPU")
    patience = REHEARSAL_PATIENCE if is_rehearsal else 1

    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, arguments.results.open("w") as results:

        def write(text: str) -> None:
            for file in (results, sys.stdout):
                print(text, end="", file=file, flush=True)

        site = Path(folder, "site")
        site.mkdir()
        (site / "mpi4py.py").write_text(NO_MPI)
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "CUDATIME_REHEARSAL": "1"}
        tools = f"{Path(sys.executable).parent}{os.pathsep}{site / 'bin'}"
        for name, first in {"PYTHONPATH": site, "PATH": tools}.items():
            environment[name] = os.pathsep.join(filter(None, (str(first), os.environ.get(name))))
        if is_rehearsal:  # Its figures count for nothing.
            environment["CMAKE_ARGS"] = f"{os.environ.get('CMAKE_ARGS', '')} {QUICK_BUILD}"
        chosen = [
            part
            for part in parts(site, arguments.wheels.resolve(), is_rehearsal=is_rehearsal)
            if part.is_needed or arguments.only.lower() in part.title.lower()
        ]
        write(f"# make gpu, {time.strftime('%Y-%m-%d')}\n\n{machine.stdout}")
        caveat = f"\n{REHEARSAL}\n" if is_rehearsal else ""
        write(caveat)
        chosen = [part._replace(seconds=part.seconds * patience) for part in chosen]
        deadline = start + MOST_SECONDS * patience
        has_passed = run_all(chosen, deadline, write, cwd=folder, env=environment)
        write(f"\nIt took {time.monotonic() - start:.0f} s.\n{caveat}")
    print(f"The results are in {arguments.results}")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
