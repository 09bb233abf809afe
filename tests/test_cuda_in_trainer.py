"""What the timer asks of the driver during a real Trainer's run."""

import gc

import torch
from torch.utils.data import DataLoader, Dataset

from jobs import Loader, Model, fit, hooks, make_trainer, ms
from lightning_cudatime import CudaIterationTimer
from simulator.virtual_time import CudaWorld


def test_nothing_waits_inside_a_loop(cuda):
    counts = ["waits", "not ready", "cuEventRecord", "cuEventCreate"]
    seen = []
    watch = hooks(on_train_batch_end=lambda _: seen.append([*map(cuda.count, counts), cuda.now()]))
    logged = fit(Model(100), Loader(101, 6), callbacks=[CudaIterationTimer(), watch]).last

    waits, unanswered, marks, creations, host_time = (
        last - first for first, last in zip(seen[0], seen[-1], strict=True)
    )
    assert (waits, creations, host_time) == (0, 0, 100 * 6_000_000)
    assert unanswered == 100 // 9  # One look in 50 ms: no spinning.
    assert marks == 7 * 100 + 1  # And one tie of the clocks.
    assert cuda.timer_sleeps == 1  # At the epoch's end.
    assert logged["train/iter_time_sum"] == ms(6 + 101 * 100)


def test_short_iterations_share_a_look_at_the_device_and_none_is_lost(cuda):
    logger = fit(Model(2), Loader(100, fetch_ms=1), log_every_n_steps=1)
    assert cuda.count("not ready") == 100 // 50 + 1
    assert logger.steps("train/iter_time_step") == list(range(100))


def test_host_thousands_of_events_ahead(cuda):
    cuda.driver.sim_set_queue_depth(10**6)
    logged = fit(Model(100), Loader(1500)).last
    assert logged["train/dropped"] > 0
    assert logged["train/iterations"] > 1000
    assert logged["train/iterations"] + logged["train/dropped"] == 1500
    assert logged["train/iter_time_epoch"] == ms(100)


def test_capture_around_a_step_stays_valid_and_replays_are_timed(cuda):
    side = cuda.new_stream(blocking=True)
    captures = hooks(
        on_train_batch_start=lambda t: cuda.driver.sim_set_capturing(side, t.global_step == 1),
        on_train_batch_end=lambda t: cuda.driver.sim_set_capturing(side, False),
    )
    logged = fit(Model(8), Loader(4), callbacks=[CudaIterationTimer(), captures]).last
    assert (logged["train/iterations"], logged["train/dropped"]) == (3, 1)
    assert logged["train/compute_time_epoch"] == ms(8)
    assert cuda.count("invalidated captures") == 0


def test_capture_on_another_thread_outlives_polling(cuda):
    cuda.driver.sim_set_capturing(cuda.new_stream(), True)
    logged = fit(Model(8, waits=True), Loader(4)).last
    assert logged["train/iterations"] == 4
    assert cuda.count("invalidated captures") == 0


def test_only_the_trainers_device_gets_a_context(driver_library, monkeypatch):
    world = CudaWorld(driver_library, device=1).install(monkeypatch)
    assert fit(Model(8), Loader(2)).last["train/compute_time_epoch"] == ms(8)
    assert (world.count("touched device 0"), world.count("touched device 1")) == (0, 1)
    assert (world.count("retained contexts"), world.count("live events")) == (0, 0)


def test_forked_workers_make_no_driver_call(cuda):
    timer = CudaIterationTimer()
    trainer = make_trainer(timer, max_epochs=2)

    class Collects(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            timer.teardown(trainer, None, "fit")  # Leaves the child's recorder to the collector.
            gc.collect()
            return torch.ones(4)

    loader = DataLoader(Collects(), num_workers=1, multiprocessing_context="fork")
    trainer.fit(Model(8), loader)
    assert trainer.logger.values("train/iterations") == [2, 2]
    assert cuda.count("calls from children") == 0
