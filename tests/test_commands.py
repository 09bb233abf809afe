"""The command line: finding the run, and `report` in the terminal."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pytorch_lightning.loggers import CSVLogger

import lightning_cudatime
import synthetic
from jobs import Loader, Model, summarize
from lightning_cudatime import CudaIterationTimer, load
from lightning_cudatime.reports.page.render import render_report
from lightning_cudatime.storage.saved_run import open_run
from lightning_cudatime.words import rank_list
from saved_runs import FORMAT_1, assert_holds, command, complaint, rank_file, saved

FINISHED = FORMAT_1 / "finished"


def test_report_is_what_the_run_printed(either_clock, capsys):
    timer = CudaIterationTimer(dirpath="a [b]")
    summary = summarize(Model(), Loader(20, 15), Loader(3), timer=timer)
    table = capsys.readouterr().out.partition("All figures: ")[0]
    for location in ("a [b]", "a [b]/", "a [b]/summary.json", rank_file("a [b]")):
        assert command("report", location) == (0, table, "")
        status, out, err = command("report", location, "--json")
        assert (status, json.loads(out), err) == (0, summary.to_dict(), "")


def test_folder_above_runs_gives_the_latest_and_says_which(cpu):
    for name, count in (("z", 2), ("a", 3), ("m", 4)):
        latest = summarize(Model(), Loader(count), logger=CSVLogger("logs", name))
    Path("logs/z/summary.json").write_text('{"accuracy": 0.9}')
    shutil.copytree("logs", "laptop", copy_function=shutil.copyfile)  # Without the files' times

    folder = Path("laptop/m/version_0/cudatime", latest.id).resolve()
    assert f"latest of 3 runs, in {folder}\n" in command("report", "laptop").out
    status, out, err = command("report", "laptop", "--json")
    assert (status, json.loads(out)) == (0, latest.to_dict())
    assert str(folder) in err
    assert "Skipped" in err

    for file in Path("laptop").rglob("*.gz"):
        file.unlink()
    assert load("laptop") == latest


def test_report_names_the_ranks_whose_files_it_lacks():
    synthetic.write_run(synthetic.Plan(8, 30, saves=1), Path("run"))
    whole = command("report", "run").out
    assert "lacks" not in whole
    for rank in (2, 4, 5, 6, 7):
        rank_file("run", rank).unlink()
    printed = command("report", "run").out
    assert printed.startswith(whole)
    assert "lacks the files of ranks 2 and 4-7." in printed
    assert set(load("run").series["rank"]) == {0, 1, 3}


def test_killed_run_on_a_node_without_rank_0():
    synthetic.write_run(synthetic.Plan(4, 30, saves=1, is_finished=False), Path("run"))
    assert "straggler (train, rank 2)" in command("report", "run").out
    for rank in (0, 1):
        rank_file("run", rank).unlink()
    printed = command("report", "run").words
    assert "train, 60 iterations" in printed
    assert "only the iterations of ranks 2-3" in printed
    assert "lacks the files of ranks 0-1" in printed


def test_killed_run_keeps_the_rows_of_ranks_without_a_file():
    shutil.copytree(FORMAT_1 / "killed", "run")
    rank_file("run", 1).unlink()
    stored, run = json.loads(Path("run/summary.json").read_text()), load("run")
    assert run.stages["train"].iterations == 38
    assert_holds(run.to_dict()["ranks"][1], stored["ranks"][1])
    assert (run.findings[0].kind, run.findings[0].rank) == ("straggler", 1)


@pytest.mark.parametrize(
    ("ranks", "shown"),
    [([3], "rank 3"), ([0, 1], "ranks 0-1"), ([0, 2, 3, 4, 9], "ranks 0, 2-4 and 9")],
)
def test_lists_of_ranks(ranks, shown):
    assert rank_list(ranks) == shown
    assert rank_list(range(0, 200, 2)).endswith("60, 62 and 68 more")


def test_earlier_run_is_found_whole_by_a_ranks_file(cpu):
    shutil.copytree(FINISHED, "run")
    rank_file("run", 1).unlink()
    first = rank_file("run")
    Path("run", f"._{first.name}").write_bytes(b"what macOS leaves")
    for _ in range(2):
        saved("run")
    assert load(first) == load(FINISHED)
    assert "of 3 runs" in command("report", "run").out
    latest = load("run")
    rank_file("run").unlink()
    assert load("run") == latest


def test_run_without_an_iteration(cpu):
    saved("run", Model(), Loader(0))
    assert "whole run" in command("report", "run").out
    assert command("report", "run", "--html", "page.html").status == 0
    assert "0 iterations" in command("trace", "run", "-o", "trace.json").out
    assert load("run").series["rank"] == []


@pytest.mark.parametrize("arguments", [("report", "--html"), ("trace", "-o")])
def test_output_files(arguments):
    shutil.copytree(FINISHED, "run")
    name, flag = arguments
    assert command(name, "run", flag, "new/folder/file").status == 0
    assert [path.name for path in Path("new/folder").iterdir()] == ["file"]
    assert "Is a directory" in complaint(name, "run", flag, "new")
    assert "new/folder/file" in complaint(name, "run", flag, "new/folder/file/below")
    for own in ("summary.json", "summary-1.json", rank_file("run").name):
        assert "run's own file" in complaint(name, "run", flag, f"run/{own}")
    assert load("run") == load(FINISHED)


def test_page_without_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "lightning_cudatime.reports.page.render", raising=False)
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert "[report]" in complaint("report", FINISHED, "--html", "page.html")
    assert command("report", FINISHED).status == 0


@pytest.mark.parametrize(
    "arguments", [(), ("report",), ("trace", "run"), ("report", "run", "--json", "--html", "a")]
)
def test_wrong_arguments(arguments):
    assert "--help" in complaint(*arguments)


def imported_by(*arguments):
    program = [sys.executable, "-X", "importtime", "-m", "lightning_cudatime", *arguments]
    log = subprocess.run(program, check=True, capture_output=True, text=True).stderr
    return {line.rpartition("|")[2].strip().split(".")[0] for line in log.splitlines()}


def test_help_imports_no_library():
    assert not imported_by("--help") & {"rich", "fsspec", "msgspec", "plotly", "torch"}


@pytest.mark.parametrize(
    "arguments",
    [
        ("report", FORMAT_1 / "killed", "--html", "page.html"),
        ("trace", FINISHED, "-o", "trace.json"),
        ("compare", FINISHED, FINISHED),
    ],
)
def test_commands_import_no_torch(arguments):
    imported = imported_by(*arguments)
    assert "msgspec" in imported
    assert not imported & {"torch", "pytorch_lightning", "lightning", "numpy"}


def test_installed_program_into_a_closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    program = [Path(sys.executable).with_name("lightning-cudatime"), "report", FINISHED, "--json"]
    result = subprocess.run(program, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_long_read_shows_a_bar_on_a_terminal_only(monkeypatch):
    synthetic.write_run(synthetic.Plan(33, 2, saves=1), Path("run"))
    assert command("report", "run", "--json").err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = command("report", "run", "--json")
    assert (json.loads(out)["world_size"], "Reading ranks" in err) == (33, True)


def test_version_is_the_packages(cpu):
    number = lightning_cudatime.__version__
    assert number == importlib.metadata.version("lightning-cudatime") == saved("run").version
    assert command("--version")[:2] == (0, f"lightning-cudatime {number}\n")


@pytest.mark.parametrize(("status", "comes_first"), [("finished", False), ("interrupted", True)])
def test_run_that_ended_early_leads_to_what_it_lacks(status, comes_first):
    run = open_run(str(FORMAT_1 / "finished"))
    summary = replace(run.summary, status=status, notes=["A note."])
    page = render_report(replace(run, summary=summary))
    assert (page.index("A note.</p>") < page.index('<div class="finding')) == comes_first
