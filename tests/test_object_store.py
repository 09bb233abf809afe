"""A run folder in a store with buckets, whose client keeps the listings that it has seen."""

import ftplib
import threading
from itertools import pairwise

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from jobs import Loader, Model, hooks, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer, load
from saved_runs import FORMAT_1, saved


class Store(MemoryFileSystem):
    """As s3fs, it makes a missing bucket when asked for a folder, and cannot write without one."""

    protocol = "store"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("store://").strip("/")

    def ls(self, path, detail=True, **options):
        if (path := self._strip_protocol(path)) not in self.dircache:
            self.dircache[path] = super().ls(path, detail=True)
        return self.dircache[path] if detail else [it["name"] for it in self.dircache[path]]

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def pipe_file(self, path, value, **options):
        if path.partition("/")[0] not in self.pseudo_dirs:
            raise FileNotFoundError("The specified bucket does not exist")
        super().pipe_file(path, value)


@pytest.fixture(autouse=True)
def _store(monkeypatch):
    monkeypatch.setattr(Store, "store", {})
    monkeypatch.setattr(Store, "pseudo_dirs", ["", "runs"])
    fsspec.register_implementation("store", Store, clobber=True)


def test_each_load_gives_the_current_state(cpu):
    seen = []
    look = hooks(on_train_epoch_end=lambda _: (cpu.host(3000), seen.append(load("store://runs/a"))))
    for _ in range(2):
        saved("store://runs/a", Model(), Loader(2), callbacks=[look], max_epochs=2)
    assert [run.stages["train"].iterations for run in seen] == [2, 4, 2, 4]


def test_mistyped_bucket_is_not_created(cpu):
    with pytest.warns(RuntimeWarning, match="there is no bucket 'rnus'") as record:
        summarize(Model(), Loader(2), timer=CudaIterationTimer(dirpath="store://rnus/a"))
    assert len(timer_warnings(record)) == 1
    assert (Store.pseudo_dirs, Store.store) == (["", "runs"], {})


def test_server_that_needs_folders_and_has_an_error_of_its_own(cpu, monkeypatch):
    def pipe_file(self, path, value, pipe_file=Store.pipe_file):
        if path.rpartition("/")[0] not in self.pseudo_dirs:
            raise ftplib.error_perm("550 No such directory")
        pipe_file(self, path, value)

    monkeypatch.setattr(Store, "pipe_file", pipe_file)
    assert saved("store://runs/a/b") == load("store://runs/a/b")


def test_uploads_thin_out_to_one_a_minute(cpu, monkeypatch):
    moments, pipe_file = [], Store.pipe_file

    def noted(store, path, value):
        moments.extend([cpu.now() / 1e9] if path.endswith(".gz") else [])
        pipe_file(store, path, value)

    monkeypatch.setattr(Store, "pipe_file", noted)
    saved("store://runs/a", Model(10_000), Loader(200))
    gaps = [later - earlier for earlier, later in pairwise(moments[:-1])]
    assert (max(gaps[:5]), set(gaps[-5:])) == (3, {60})


def test_ranks_files_are_read_side_by_side(monkeypatch):
    for file in (FORMAT_1 / "finished").iterdir():
        Store().pipe_file(f"runs/a/{file.name}", file.read_bytes())
    both, cat_file = threading.Barrier(2, timeout=60), Store.cat_file

    def waits_for_the_other(store, path):
        if path.endswith(".gz"):
            both.wait()
        return cat_file(store, path)

    monkeypatch.setattr(Store, "cat_file", waits_for_the_other)
    assert load("store://runs/a") == load(FORMAT_1 / "finished")
