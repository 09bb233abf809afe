"""The gauges of memory, and the finding on its growth."""

import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from jobs import Loader, Model, fit, hooks, summarize
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.measure import memory, system, workers
from lightning_cudatime.measure.track import Track
from saved_runs import FORMAT_1, command

MB = 10**6


@pytest.fixture(autouse=True)
def _machine_of_64_gb(monkeypatch):
    machine = SimpleNamespace(total=64_000 * MB, available=60_000 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(system, "_CGROUP", Path("cgroup"))
    monkeypatch.setattr(system, "_OWN_CGROUPS", Path("own"))


def taking(world, megabytes):
    """`megabytes` gives what the process has at each second."""
    world.resident = megabytes(0) * MB

    def take(_):
        world.resident = round(megabytes(world.now() / 1e9) * MB)

    return hooks(on_train_batch_start=take)


def growths(world, megabytes, seconds):
    summary = summarize(Model(10 * seconds), Loader(100), callbacks=[taking(world, megabytes)])
    return [it for it in summary.findings if it.kind == "memory_growth"]


def write_limit(version, folder, limit, used):
    controller, names, cache = {
        1: ("memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_inactive_file"),
        2: ("", ("memory.max", "memory.current"), "inactive_file"),
    }[version]
    Path("own").write_text(f"3:cpu,cpuacct:/\n4:{controller}:/slurm/job/step\n")
    (folder := Path("cgroup", controller, folder)).mkdir(parents=True, exist_ok=True)
    for name, value in zip(names, (limit, used), strict=True):
        (folder / name).write_text(f"{value}\n")
    (folder / "memory.stat").write_text(f"anon 5\n{cache} {500 * MB}\n")


def test_growth_with_its_rate_and_the_time_that_is_left(cpu):
    (finding,) = growths(cpu, lambda second: 359 + 150 * second, 5)
    assert finding.evidence["bytes_per_second"] == pytest.approx(150 * MB, rel=0.03)
    assert finding.evidence["time_left"] == pytest.approx(400, rel=0.03)
    assert "reaches the machine's limit of 64.0 GB" in finding.message


@pytest.mark.parametrize("seconds", [6.9, 10, 14.5, 16, 18.4, 21, 22.6, 27.4, 30.4])
def test_growth_is_found_wherever_the_readings_fall(cpu, seconds):
    assert growths(cpu, lambda second: 285 + 100 * second, seconds)


@pytest.mark.parametrize(("version", "no_limit"), [(1, 2**63 - 4096), (2, "max")])
def test_limit_of_a_control_group_above_the_process(cpu, version, no_limit):
    write_limit(version, "slurm/job/step", no_limit, 1000 * MB)
    write_limit(version, "slurm/job", 4000 * MB, 1500 * MB)
    (finding,) = growths(cpu, lambda second: 359 + 150 * second, 5)
    assert finding.evidence["time_left"] == pytest.approx(20, rel=0.03)
    assert "the container's limit of 4,000 MB" in finding.message


@pytest.mark.parametrize(
    ("megabytes", "seconds"),
    [
        (lambda second: 300 + 2000 * (second > 20), 60),  # One large allocation
        (lambda second: 300 + 100 * min(second, 25), 60),  # A cache that is full
        (lambda second: 300 + 200 * min(second, 11), 15.7),  # The same, with few readings
        (lambda second: 300 + 100 * (second % 7), 60),  # A list that each epoch clears
        (lambda second: 343 + 22 * second, 5),  # An allocator that settles
        (lambda second: 300 + 0.5 * second, 600),  # The limit is over a day away.
    ],
)
def test_growth_that_will_not_end_the_run(cpu, megabytes, seconds):
    assert growths(cpu, megabytes, seconds) == []


def test_growth_is_told_first_and_while_it_runs(cpu, capsys):
    leak = taking(cpu, lambda second: 300 + 100 * second)
    summary = summarize(Model(20), Loader(100, 100), callbacks=[leak])
    assert [it.kind for it in summary.findings] == ["memory_growth", "input_bound"]
    assert "memory_growth" in capsys.readouterr().out.partition("lightning-cudatime: 1 rank")[0]


def test_sum_that_keeps_its_graph_is_named(cpu):
    class Sums(Model):
        total = 0

        def training_step(self, batch, batch_idx):
            self.total = self.work(0) + self.total
            return self.work(50)

    leak = taking(cpu, lambda second: 300 + 100 * second)
    (finding,) = summarize(Sums(), Loader(100), callbacks=[leak]).findings
    assert "See whether it is `Sums.total.grad_fn`" in finding.message


def test_peak_is_logged_printed_and_compared(cpu, capsys):
    spike = taking(cpu, lambda second: 900 if 2 < second < 4 else 400)
    logger = fit(Model(100), Loader(60), callbacks=[CudaIterationTimer(dirpath="run"), spike])
    assert logger.last["train/peak_memory"] == 900 * MB
    assert "Peak memory: 900 MB resident." in capsys.readouterr().out
    words = command("compare", FORMAT_1 / "finished", "run").words
    assert "Peak memory, resident: not known before, 900 MB after." in words


def test_allocators_peak_counts_only_once_it_has_moved(cpu, monkeypatch):
    def allocator(current, peak, retries):
        sizes = {"all": {"current": current, "peak": peak}}
        stats = {"allocated_bytes": sizes, "reserved_bytes": sizes, "num_alloc_retries": retries}
        monkeypatch.setattr(memory, "allocator", lambda _: stats)
        gauge.read_host(cpu.now(), None)
        gauge.read_allocator(cpu.now())
        return gauge.peaks["peak_gpu_memory"], gauge.memory(0).retries

    gauge = memory.MemoryGauge(torch.device("cuda"))
    assert allocator(10, peak=900, retries=5) == (10, 0)  # An earlier run's
    assert allocator(20, peak=70, retries=7) == (70, 2)  # The user has reset it,
    assert allocator(20, peak=30, retries=7) == (70, 2)  # and again.


def swinging(world, kept):
    """Each step's activations come and go. The monitor's ticks drift through the step."""

    class Swings(Model):
        def training_step(self, batch, batch_idx):
            for _ in range(20):
                world.allocate(500 * MB)
                world.host(4.99)
            world.allocate(kept - 10_000 * MB)
            return self.work(0)

    world.allocate(100 * MB)  # The weights
    return summarize(Swings(), Loader(400))


@pytest.mark.parametrize("kept", [0, 20 * MB])
def test_allocator_is_read_at_one_place_of_the_iteration(cuda, kept):
    summary = swinging(cuda, kept)
    memory_of_rank = summary.ranks[0].memory
    assert memory_of_rank.peak_allocated == 10_100 * MB + 399 * kept
    rates = [growth.rate for growth in memory_of_rank.growths]
    assert rates == ([pytest.approx(kept / 0.0998, rel=0.01)] if kept else [])


def test_allocator_without_statistics_leaves_the_hosts_gauges(cuda, monkeypatch):
    def pluggable(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(memory, "allocator", pluggable)
    with pytest.warns(RuntimeWarning, match="the GPU's allocator"):
        logged = fit(Model(10), Loader(3)).last
    assert (logged["train/peak_memory"], "train/peak_gpu_memory" in logged) == (
        cuda.resident,
        False,
    )


@pytest.mark.parametrize(
    ("is_copied", "says"), [(True, "They are copying the dataset"), (False, "as in a cache")]
)
def test_growth_of_workers_names_its_kind(cpu, monkeypatch, is_copied, says):
    def sizes(_):
        gained = round(100 * MB * cpu.now() / 1e9)
        return memory.WorkerMemory(48 * MB + gained, 3000 * MB - (gained if is_copied else 0))

    monkeypatch.setattr(workers.Workers, "memory", sizes)
    (finding,) = growths(cpu, lambda _: 300, 10 if is_copied else 15)
    assert (finding.evidence["name"], says in finding.message) == ("workers", True)
    assert ("reaches the machine's limit" in finding.message) != is_copied


@pytest.mark.parametrize(("megabytes_a_second", "is_a_leak"), [(22, False), (100, True)])
def test_heap_of_a_worker_settles_like_that_of_its_rank(
    cpu, monkeypatch, megabytes_a_second, is_a_leak
):
    def sizes(_):
        gained = round(megabytes_a_second * MB * cpu.now() / 1e9)
        return memory.WorkerMemory(45 * MB + gained, 298 * MB)

    monkeypatch.setattr(workers.Workers, "memory", sizes)
    assert len(growths(cpu, lambda _: 300, 6)) == is_a_leak


@pytest.mark.parametrize("is_copied", [True, False])
def test_workers_that_start_anew_each_epoch_are_named_only_for_copying(cpu, monkeypatch, is_copied):
    def sizes(_):
        gained = round(100 * MB * (cpu.now() / 1e9 % 10))
        return memory.WorkerMemory(48 * MB + gained, 3000 * MB - (gained if is_copied else 0))

    monkeypatch.setattr(workers.Workers, "memory", sizes)
    found = growths(cpu, lambda _: 300, 39)
    assert ["copying the dataset" in it.message for it in found] == [True] * is_copied


@pytest.mark.skipif(not memory.of_this_worker(), reason="the system does not tell what is shared")
def test_forked_worker_owns_only_what_it_has_copied():
    class Records(torch.utils.data.Dataset):
        def __init__(self):
            self.pages = np.ones(200 * MB, np.uint8)

        def __getitem__(self, index):
            self.pages[: index * 100 * MB] = 2
            return memory.of_this_worker()

    loader = torch.utils.data.DataLoader(
        Records(), None, sampler=[0, 1], num_workers=1, multiprocessing_context="fork"
    )
    before, after = loader
    assert before.own < 100 * MB < before.shared
    gained, lost = after.own - before.own, before.shared - after.shared
    assert (gained, lost) == pytest.approx((100 * MB, 100 * MB), rel=0.2)


def test_real_peak_has_what_came_and_went_between_two_readings():
    gauge = memory.MemoryGauge(torch.device("cpu"))
    gauge.read_host(0, None)
    before = memory.highest_resident()
    torch.ones(before - memory.resident() + 100 * MB, dtype=torch.uint8)
    gauge.read_host(1, None)
    assert gauge.peaks["peak_memory"] >= before + 50 * MB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of mapped files")
@pytest.mark.parametrize("is_mapped", [True, False])
def test_reading_a_mapped_file_is_no_growth(is_mapped):
    with Path("data").open("wb") as file:
        file.truncate(150 * MB)
    mounts = (
        it for it in psutil.disk_partitions(all=True) if Path.cwd().is_relative_to(it.mountpoint)
    )
    if max(mounts, key=lambda it: len(it.mountpoint)).fstype == "tmpfs":
        pytest.skip("the test's folder is in memory")
    data = np.memmap("data", mode="r") if is_mapped else np.empty(150 * MB, np.uint8)
    gauge = memory.MemoryGauge(torch.device("cpu"))
    for second, part in enumerate(np.split(data, 6)):
        part.max() if is_mapped else part.fill(1)
        gauge.read_host(second * 10**10, None)
    assert len(gauge.memory(0).growths) == (not is_mapped)


def test_track_stays_small_and_covers_the_whole_run():
    track = Track()
    for second in range(20_000):
        track.add(second * 10**9, second)
    ages = [age // 10**9 for age, _ in track.points()]
    assert (len(ages) < 300, ages[0], ages[-2:]) == (True, 0, [19_998, 19_999])
    assert max(later - earlier for earlier, later in pairwise(ages)) < 400
