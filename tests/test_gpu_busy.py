"""`gpu_busy`, from the simulated NVML through the real nvidia-ml-py."""

import warnings
from pathlib import Path

import pynvml
import pytest
import torch

from jobs import Loader, MemoryLogger, Model, fit, hooks, make_trainer, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer, load
from saved_runs import FORMAT_1, command, saved
from simulator.ranks import on_ranks
from simulator.virtual_time import CudaWorld, gpu, host, sync


def share(value):
    return pytest.approx(value, abs=0.015)


def three_quarters_busy(steps=200):
    return Model(30, eval_ms=10, waits=True), Loader(steps, fetch_ms=10)


def test_each_stage_has_its_own_and_start_up_is_left_out(cuda):
    model = Model([3000] * 3 + [30] * 197, eval_ms=10, waits=True)
    loaders = Loader(200, fetch_ms=10, start_ms=4000), Loader(150, fetch_ms=30, start_ms=3000)
    summary = summarize(model, *loaders, val_check_interval=100)
    stages, (row,) = summary.stages, summary.ranks
    assert (stages["train"].gpu_busy, stages["validation"].gpu_busy) == (share(0.75), share(0.25))
    assert (row.stages["train"].gpu_busy, stages["train"].gpu_busy_reason) == (share(0.75), None)
    assert row.stages["train"].steady.gpu.kernel_time == pytest.approx(0.030, rel=0.01)


def test_it_goes_by_where_the_device_is_however_far_the_host_is_ahead(cuda):
    class Alternates(Model):
        def validation_step(self, batch, batch_idx):
            cuda.enqueue(0, 20, after_ms=80)

    summary = summarize(Alternates(100), Loader(100), Loader(60), val_check_interval=50)
    assert [stage.gpu_busy for stage in summary.stages.values()] == [share(1), share(0.2)]


def test_stalls_count_and_copies_do_not(cuda):
    class Copies(Model):
        def transfer_batch_to_device(self, batch, *_):
            cuda.copy(250_000_000, pinned=True)
            return batch

    saves = hooks(on_train_batch_end=lambda trainer: host(2000 * (trainer.global_step % 100 == 50)))
    summary = summarize(Copies(30, waits=True), Loader(400), callbacks=[saves])
    assert summary.stages["train"].gpu_busy == share(30 / 60)
    assert [finding.kind for finding in summary.findings] == ["stall", "transfer_bound"]


def test_logged_for_each_epoch(cuda):
    model, loader = three_quarters_busy()
    slows = hooks(on_train_epoch_end=lambda _: setattr(loader, "fetch_ms", 30))
    trainer = make_trainer(CudaIterationTimer(), slows, max_epochs=2)
    trainer.fit(model, loader, [Loader(300, fetch_ms=10), Loader(2)])
    assert trainer.logger.values("train/gpu_busy") == [share(0.75), share(0.5)]
    assert trainer.callback_metrics["train/gpu_busy"].item() == share(0.5)
    assert trainer.logger.values("validation/gpu_busy/dataloader_idx_0") == [share(0.5)] * 2
    assert "validation/gpu_busy/dataloader_idx_1" not in trainer.logger.last


def test_plain_loop(cuda):
    with LoopTimer(torch.nn.Linear(1, 1)) as timer:
        for _ in timer.wrap(Loader(200, fetch_ms=10)):
            gpu(30)
            sync()
        assert timer.finish_epoch()["train/gpu_busy"] == share(0.75)


@pytest.mark.parametrize("period_ms", [167, 200, 1000])
@pytest.mark.parametrize("has_buffer", [True, False])
def test_any_sample_period_and_a_driver_without_a_buffer(cuda, period_ms, has_buffer):
    cuda.nvml.period = period_ms * 10**6
    if not has_buffer:
        cuda.nvml.errors["nvmlDeviceGetSamples"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    assert summarize(*three_quarters_busy(400)).stages["train"].gpu_busy == share(0.75)


def test_long_iterations_are_not_taken_to_idle_in_the_step_by_chance(cuda):
    summary = summarize(Model(700, waits=True), Loader(12, fetch_ms=930))
    assert [finding.kind for finding in summary.findings] == ["input_bound"]


@pytest.mark.parametrize(
    ("change", "steps", "reason"),
    [
        ({"errors": {"nvmlInitWithFlags": 12}}, 200, "NVML is not available (NVML Shared Library"),
        ({"is_mig": True}, 200, "MIG"),
        ({"processes": [4242, 77]}, 200, "another process is on the card"),
        ({}, 20, "too few readings"),
    ],
)
def test_unknown_with_the_reason(cuda, capsys, change, steps, reason):
    vars(cuda.nvml).update(change)
    summary = summarize(Model(30), Loader(steps), logger=(logger := MemoryLogger()))
    for stage in (summary.stages["train"], summary.ranks[0].stages["train"]):
        assert (stage.gpu_busy, reason in stage.gpu_busy_reason) == (None, True)
    assert "train/gpu_busy" not in logger.last
    (finding,) = summary.findings
    assert (reason in finding.message, "healthy" in finding.message) == (True, False)
    assert f"gpu_busy is not known: {stage.gpu_busy_reason}." in " ".join(
        capsys.readouterr().out.split()
    )


def test_host_clock_has_none_and_calls_nothing_healthy(cpu, capsys):
    summary = summarize(Model(30), Loader(200))
    assert summary.stages["train"].gpu_busy is None
    assert "is not seen on the host's clock" in summary.findings[0].message
    printed = capsys.readouterr().out
    assert ("gpu_busy" in printed, "healthy" in printed) == (False, False)


def test_container_that_lists_no_process_and_a_driver_with_the_old_names(cuda):
    cuda.nvml.processes = []
    cuda.nvml.errors["nvmlDeviceGetCurrentClocksEventReasons"] = (
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    )
    cuda.nvml.throttle(990, 0x40)
    summary = summarize(Model(15), Loader(200))
    assert (summary.stages["train"].gpu_busy, summary.findings[0].kind) == (share(1), "throttled")


def test_card_is_found_by_its_bus_and_not_its_index(driver_library, monkeypatch):
    world = CudaWorld(driver_library, device=1).install(monkeypatch)
    fit(Model(8), Loader(2))
    assert world.nvml.asked_for == b"0000:18:00.0"


def test_card_that_cannot_be_identified_is_still_timed(cuda):
    cuda.fail("cuDeviceGetPCIBusId", 100)
    train = summarize(*three_quarters_busy()).stages["train"]
    assert (train.iterations, "CUDA_ERROR_NO_DEVICE" in train.gpu_busy_reason) == (200, True)


def test_nvml_that_fails_for_a_while_gives_one_warning_and_is_read_on(cuda):
    def lose_the_card(trainer):
        is_lost = 10 < trainer.global_step < 100
        cuda.nvml.errors = (
            {"nvmlDeviceGetClockInfo": pynvml.NVML_ERROR_GPU_IS_LOST} if is_lost else {}
        )

    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        summary = summarize(
            *three_quarters_busy(), callbacks=[hooks(on_after_backward=lose_the_card)]
        )
    (warning,) = timer_warnings(record)
    assert ("reading NVML failed" in warning, "GPU is lost" in warning) == (True, True)
    train = summary.stages["train"]
    assert (train.iterations, train.gpu_busy) == (200, share(0.75))
    assert "reading NVML has failed" in summary.notes[0]


def test_in_the_table_the_page_the_comparison_and_the_files(cuda):
    summary = saved("before", *three_quarters_busy())
    saved("after", Model(30), Loader(200))
    assert load("before") == summary
    assert "gpu_busy 75%." in command("report", "before").words
    assert "gpu_busy: 75% before, 100% after." in command("compare", "before", "after").words
    assert (
        "gpu_busy: not known (the release"
        in command("compare", FORMAT_1 / "finished", "after").words
    )
    command("report", "before", "--html", "page.html")
    assert "gpu_busy 75%" in Path("page.html").read_text()


@pytest.mark.parametrize("is_shared", [False, True])
def test_over_ranks(driver_library, is_shared):
    def rank():
        world = CudaWorld(driver_library).install(pytest.MonkeyPatch())
        if is_shared and torch.distributed.get_rank():
            world.nvml.processes = [1, 2]
        with LoopTimer(torch.nn.Linear(1, 1), print_summary=False) as timer:
            for _ in timer.wrap(Loader(200, fetch_ms=10 + 20 * torch.distributed.get_rank())):
                gpu(30)
                sync()
            return timer.finish_epoch().get("train/gpu_busy"), timer.summary()

    (first, summary), (second, _) = on_ranks(2, rank)
    train, shares = summary.stages["train"], [row.stages["train"].gpu_busy for row in summary.ranks]
    assert first == second
    if is_shared:
        assert (first, train.gpu_busy, shares) == (share(0.75), share(0.75), [share(0.75), None])
        assert summary.ranks[1].stages["train"].gpu_busy_reason == "another process is on the card"
    else:
        assert [first, train.gpu_busy, *shares] == list(map(share, (0.625, 0.625, 0.75, 0.5)))


def test_run_that_has_only_just_turned_launch_bound(cuda):
    class Degrades(Model):
        def training_step(self, batch, batch_idx):
            host(400 * (batch_idx >= 600))
            return self.work(200)

    (finding,) = summarize(Degrades(waits=True), Loader(640)).findings
    assert (finding.kind, "recent_iterations" in finding.evidence) == ("launch_bound", True)
    assert finding.predicted_iter_time == pytest.approx(0.2, rel=0.05)
