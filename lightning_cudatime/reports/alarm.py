"""Prints a hang while the job still hangs."""

import sys

from lightning_cudatime import streams
from lightning_cudatime.analysis.rules.hang import finding
from lightning_cudatime.model.hangs import Hang
from lightning_cudatime.reports.terminal import Sheet


def sound_alarm(hang: Hang, wall: float, folder: str | None) -> None:
    sheet = Sheet(is_for_stderr=True)
    title = "the job has moved again" if hang.is_over else "the job hangs"
    sheet.add_findings(f"lightning-cudatime: {title}", [finding(hang, wall)])
    stacks = [f"Each rank's stacks: {folder}/*.hang.json"] if folder and not hang.is_over else []
    streams.write(sys.stderr, sheet.rendered(*stacks))
