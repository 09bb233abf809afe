"""The folder that a run writes to. It may be a URL, as a logger's directory may."""

import errno
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from posixpath import basename, dirname
from secrets import token_hex

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_cudatime.failures import warn
from lightning_cudatime.model.schema import Summary
from lightning_cudatime.storage import names
from lightning_cudatime.storage.summary_file import as_json, is_ours

LONGEST_GAP_SECONDS = 60.0
_GAP_PART = 0.05  # Of the run's age, which is the most of it that a kill can lose
_CANNOT_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)


def seconds_between_uploads(age: float) -> float:
    """Where the folder is no disk, and each save sends the rank's whole file."""
    return min(_GAP_PART * age, LONGEST_GAP_SECONDS)


class RunFolder:
    def __init__(self, dirpath: str) -> None:
        # Resolved now, since the job may change its working directory. Not the cached instance,
        # whose writes would join the transaction in which Lightning saves a checkpoint.
        self._files, self._root = url_to_fs(dirpath, skip_instance_cache=True)
        self.dirpath = dirpath.rstrip("/")
        self.location = dirpath if "://" in dirpath else self._root
        self.has_summary = self._has_kept_earlier = False
        # An object store cannot append or rename, but shows no file before it is whole.
        self.is_a_disk = self._is_mounted = isinstance(self._files, LocalFileSystem)

    def write_summary(self, summary: Summary) -> None:
        if not self._has_kept_earlier and self._files.exists(self._path(names.SUMMARY)):
            earlier = map(names.earlier_summary, count(1))
            free = next(name for name in earlier if not self._files.exists(self._path(name)))
            # A copy, so that there is a summary.json at each moment, and also if the disk fills.
            self.replace(free, data := self._files.cat_file(self._path(names.SUMMARY)))
            if not is_ours(data):
                warn(
                    f"{self.dirpath}/{names.SUMMARY} was not the timer's, and is now called "
                    f"{free}. Give the timer a dirpath of its own."
                )
        self._has_kept_earlier = True
        self.replace(names.SUMMARY, as_json(summary).encode())
        self.has_summary = True

    def replace(self, name: str, data: bytes) -> None:
        """A reader finds the old file or the new one, never a part."""
        path = self._path(name)
        if self.is_a_disk:
            self.is_a_disk = self._write_and_rename(path, data)
        if self.is_a_disk:
            return
        try:
            self._upload(path, data)
        except OSError as error:
            if self._is_mounted:
                raise OSError(
                    f"{self._root} can neither rename nor overwrite a file ({error}). If it is a "
                    "mounted bucket, pass the bucket's URL as dirpath"
                ) from error
            raise

    def append(self, name: str, data: bytes) -> None:
        # Not "ab", which would start a deleted file anew without its header.
        with Path(self._path(name)).open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(data)

    def names_in(self, subfolder: str) -> list[str]:
        """Each begins with the subfolder's name."""
        self._files.invalidate_cache()
        with suppress(FileNotFoundError, NotADirectoryError):
            if self._is_mounted:
                # NFS remembers for a minute that a name is missing, unless its folder is reopened.
                os.scandir(self._root).close()
            paths = self._files.ls(self._path(subfolder), detail=False)
            return sorted(f"{subfolder}/{basename(path)}" for path in paths)
        return []

    def take(self, name: str, most_bytes: int) -> bytes | None:
        """Reads that file and removes it, unless another process is first."""
        try:
            data: bytes = self._files.cat_file(self._path(name), end=most_bytes)
            self._files.rm_file(self._path(name))
        except FileNotFoundError:
            return None
        return data

    def _write_and_rename(self, path: str, data: bytes) -> bool:
        """Says whether the folder can rename, which a mounted bucket may not."""
        self._files.makedirs(dirname(path), exist_ok=True)
        temporary = Path(f"{path}.{token_hex(4)}.tmp")  # Jobs may share the folder.
        try:
            self._files.pipe_file(str(temporary), data)
            try:
                temporary.replace(path)
            except OSError as error:
                if error.errno not in _CANNOT_RENAME:
                    raise
                return False
        finally:
            with suppress(OSError):
                temporary.unlink()  # A full disk needs the room.
        return True

    def _upload(self, path: str, data: bytes) -> None:
        """Some file systems need folders, but none may get a new bucket."""
        try:
            self._files.pipe_file(path, data)
        except Exception:  # noqa: BLE001 (Each protocol has its own error for a missing folder.)
            if not self._files.exists(bucket := self._root.partition("/")[0] or "/"):
                raise FileNotFoundError(f"there is no bucket {bucket!r}") from None
            self._files.makedirs(dirname(path), exist_ok=True)
            self._files.pipe_file(path, data)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
