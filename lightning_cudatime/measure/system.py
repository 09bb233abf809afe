"""Reads what Linux tells of a process. Elsewhere every file is empty."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError as error:
        if error.errno is None:  # Not the system's, but such as the TimeoutError of a job's alarm
            raise
        return ""


def sizes_in(name: str) -> dict[str, int]:
    """The bytes by field, in that file of /proc/self."""
    lines = re.findall(r"^(\w+):\s*(\d+) kB", read(Path("/proc/self", name)), re.MULTILINE)
    return {field: int(kibibytes) * 1024 for field, kibibytes in lines}


def control_groups(controller: str) -> Iterator[Path]:
    """The process's own and those above it, since Slurm sets its limits further up."""
    for line in read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Under v2 and v1
            own, root = Path(path.lstrip("/")), _CGROUP / controller if controllers else _CGROUP
            yield from (root / folder for folder in (own, *own.parents))


def numbers_in(folder: Path, *names: str) -> list[int]:
    """Of those files in turn. No limit is "max" or -1, which is left out."""
    words = (word for name in names for word in read(folder / name).split())
    return [int(word) for word in words if word.isdecimal()]
