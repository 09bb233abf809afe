"""The folder that a run writes to. It may be a URL, as a logger's directory may."""

import json
from contextlib import suppress
from itertools import count
from os import SEEK_END
from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_cudatime.storage import names
from lightning_cudatime.summary import Summary

_MOST_RANKS_TO_INDENT = 64  # Nobody reads more by eye, and indenting is many times slower.


class RunFolder:
    def __init__(self, dirpath: str) -> None:
        # Resolved now, since the job may change its working directory.
        self._files, self._root = url_to_fs(dirpath)
        self._has_own_summary = False
        self.summary_path = f"{dirpath.rstrip('/')}/{names.SUMMARY}"
        self.can_append = isinstance(self._files, LocalFileSystem)  # Object stores cannot.

    def write_summary(self, summary: Summary) -> None:
        if not self._has_own_summary and self._files.exists(self._path(names.SUMMARY)):
            earlier = (self._path(names.earlier_summary(number)) for number in count(1))
            free = next(path for path in earlier if not self._files.exists(path))
            self._files.mv(self._path(names.SUMMARY), free)
        self._has_own_summary = True
        indent = 1 if summary.world_size <= _MOST_RANKS_TO_INDENT else None
        self.replace(names.SUMMARY, json.dumps(summary, default=vars, indent=indent).encode())

    def replace(self, name: str, data: bytes) -> None:
        """A reader finds the old file or the new one, never a part."""
        temporary = self._path(f"{name}.tmp")
        self._files.makedirs(self._root, exist_ok=True)
        try:
            self._files.pipe_file(temporary, data)
        except OSError:
            with suppress(OSError):  # A full disk needs the room.
                self._files.rm_file(temporary)
            raise
        self._files.mv(temporary, self._path(name))

    def append(self, name: str, data: bytes) -> None:
        # Not "ab", which would start a deleted file anew without its header.
        with Path(self._path(name)).open("r+b") as file:
            file.seek(0, SEEK_END)
            file.write(data)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
