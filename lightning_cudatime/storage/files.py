"""A file or folder to be read, on disk or at a URL."""

from __future__ import annotations

import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from posixpath import basename, dirname, join
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_cudatime.errors import BadFileError


class ForeignFileError(BadFileError):
    """It may be sound, but is certainly another program's."""


def refuse_archive(stream: IO[bytes]) -> None:
    """Raises ValueError for one, which is how a run or a trace is often passed on."""
    stream.seek(0)
    if not any(stream.read(1)):  # Zeros would pass for an empty tar.
        return
    for kind, is_one in (("zip", zipfile.is_zipfile), ("tar", tarfile.is_tarfile)):
        stream.seek(0)
        if is_one(stream):
            raise ValueError(f"it is a {kind} archive; unpack it, and name what is in it")


@dataclass(frozen=True)
class File:
    system: Any
    path: str

    @classmethod
    def at(cls, location: str) -> File:
        if not location:  # As from an unset variable. It would mean the current folder.
            raise FileNotFoundError("the path of the run is empty")
        try:
            file = cls(*url_to_fs(location, skip_instance_cache=True))  # Whose listings may be old
            exists = file.system.exists(file.path)
        except Exception as error:  # Each of fsspec's protocols has errors of its own.
            raise BadFileError(location, error) from error
        if not exists:
            raise FileNotFoundError(f"{location}: there is no such file or folder")
        return file

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.system.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> File:
        return File(self.system, join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def name(self) -> str:
        return basename(self.path)

    @property
    def folder(self) -> File:
        return File(self.system, dirname(self.path))

    def is_folder(self) -> bool:
        return bool(self.system.isdir(self.path))

    def names(self) -> list[str]:
        return [basename(path) for path in self.system.ls(self.path, detail=False)]

    def walk(self) -> Iterator[tuple[File, list[str]]]:
        """Each folder from this one down, with the names of its files."""
        for path, _, files in self.system.walk(self.path):
            yield File(self.system, path), files

    def read(self, most_mib: int) -> bytes:
        """Raises ValueError if it is larger."""
        self.system.invalidate_cache()  # A running job replaces its files.
        if self.system.size(self.path) > most_mib << 20:
            raise ValueError(f"it is past the limit of {most_mib} MiB")
        # In one request, as an object store fails a read of a file that was replaced in between.
        return bytes(self.system.cat_file(self.path))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts this file's name to the cause that a ValueError gives."""
        try:
            yield
        except BadFileError:  # It has a name already.
            raise
        except ValueError as error:
            raise BadFileError(self, error) from error
