"""What an earlier or a later release has stored opens in this one."""

import json
import shutil
from pathlib import Path

import pytest

import lightning_cudatime
from lightning_cudatime import Finding, load
from saved_runs import FORMAT_1, command, records_in, saved, write_records


def from_a_later_release(source):
    """It has another clock, stage, phase and kind of finding, and a new field in each object."""

    def later(document):
        text = json.dumps(document).replace('"validation"', '"calibration"')
        text = text.replace('"transfer_time"', '"decode_time"')
        return json.loads(text, object_hook=with_new_field)

    def with_new_field(fields):
        if "clock" in fields and "method" in fields:
            fields["clock"] = "xpu"
        if "counted_in" in fields:
            fields |= {"kind": "memory_growth", "counted_in": "hang"}
        is_record = fields.keys() & {"kind", "rank", "mean", "iterations", "id", "frequency"}
        return fields | {"later": [1]} if is_record and "evidence" not in fields else fields

    shutil.copytree(source, "run")
    summary = Path("run/summary.json")
    summary.write_text(json.dumps(later(json.loads(summary.read_text()))))
    for file in Path("run").glob("*.gz"):
        write_records(file, later(records_in(file)))


@pytest.mark.parametrize("ending", ["finished", "killed"])
def test_every_command_reads_a_later_releases_run(ending):
    from_a_later_release(FORMAT_1 / ending)
    run, known = load("run"), load(FORMAT_1 / ending)
    assert run.clock == "xpu"
    assert run.stages["train"].phases["iter_time"] == known.stages["train"].phases["iter_time"]
    assert run.series["decode_time"] == known.series["transfer_time"]
    for arguments in (
        ["report", "run"],
        ["report", "run", "--html", "page.html"],
        ["trace", "run", "-o", "trace.json"],
        ["compare", FORMAT_1 / ending, "run"],
    ):
        assert command(*arguments)[::2] == (0, "")


def test_finished_runs_unknown_finding_stage_and_phase_are_kept():
    from_a_later_release(FORMAT_1 / "finished")
    finding = load("run").findings[0]
    assert (type(finding), finding.kind) == (Finding, "memory_growth")
    assert finding.message in command("report", "run").words
    assert "calibration" in load("run").stages
    assert "decode_time" in load("run").stages["train"].phases


def test_summary_says_which_version_wrote_it(cpu):
    saved("run")
    assert load("run").version == lightning_cudatime.__version__
    Path("run/summary.json").unlink()
    assert load("run").version == lightning_cudatime.__version__
    assert load(FORMAT_1 / "killed").version is None
