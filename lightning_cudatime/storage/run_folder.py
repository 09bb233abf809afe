"""The folder that a run writes to. It may be a URL, as a logger's directory may."""

from itertools import count
from os import SEEK_END
from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_cudatime.failures import warn
from lightning_cudatime.storage import names
from lightning_cudatime.storage.summary_file import as_json
from lightning_cudatime.summary import Summary

# Tells our summaries from other programs' without parsing them, which is slow with many ranks.
_OUR_FIELD = b'"sees_all_waits"'


class RunFolder:
    def __init__(self, dirpath: str) -> None:
        # Resolved now, since the job may change its working directory. Not the cached instance,
        # whose writes would join the transaction in which Lightning saves a checkpoint.
        self._files, self._root = url_to_fs(dirpath, skip_instance_cache=True)
        self._has_own_summary = False
        self.summary_path = f"{dirpath.rstrip('/')}/{names.SUMMARY}"
        # An object store cannot append or rename, but shows no file before it is whole.
        self.is_local = isinstance(self._files, LocalFileSystem)

    def write_summary(self, summary: Summary) -> None:
        if not self._has_own_summary and self._files.exists(self._path(names.SUMMARY)):
            earlier = map(names.earlier_summary, count(1))
            free = next(name for name in earlier if not self._files.exists(self._path(name)))
            # A copy, so that there is a summary.json at each moment, and also if the disk fills.
            self.replace(free, data := self._files.cat_file(self._path(names.SUMMARY)))
            if _OUR_FIELD not in data:
                warn(
                    f"{self.summary_path} was not the timer's, and is now called {free}. Give "
                    "the timer a dirpath of its own."
                )
        self._has_own_summary = True
        self.replace(names.SUMMARY, as_json(summary).encode())

    def replace(self, name: str, data: bytes) -> None:
        """A reader finds the old file or the new one, never a part."""
        self._files.makedirs(self._root, exist_ok=True)
        if not self.is_local:
            self._files.pipe_file(self._path(name), data)
            return
        temporary = Path(self._path(f"{name}.tmp"))
        try:
            self._files.pipe_file(str(temporary), data)
            temporary.replace(self._path(name))
        finally:
            temporary.unlink(missing_ok=True)  # A full disk needs the room.

    def append(self, name: str, data: bytes) -> None:
        # Not "ab", which would start a deleted file anew without its header.
        with Path(self._path(name)).open("r+b") as file:
            file.seek(0, SEEK_END)
            file.write(data)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
