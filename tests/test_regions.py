"""Users' own regions."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader

from jobs import Loader, Model, fit, hooks, make_trainer, ms, slow_backward, timer_warnings
from lightning_cudatime import CudaIterationTimer, region
from simulator.virtual_time import gpu, host


class Runs(Model):
    """Calls a function of the batch's index in each step, before 10 ms of other work."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def work(self, planted, batch_idx=0):
        self.function(batch_idx)
        return super().work(10)


@region("block")
def block(batch_idx):
    """Takes 7 ms."""
    gpu(1)
    for _ in range(2):
        with region("attention"):
            gpu(3)
    return batch_idx


def regions_in(logged):
    return {key: value for key, value in logged.items() if "/region/" in key}


def test_regions_nest_add_up_and_leave_the_phases_alone(either_clock):
    logged = fit(Runs(block), Loader(4), Loader(2), log_every_n_steps=2).last
    assert regions_in(logged) == {
        f"{stage}/region/{name}_{level}": ms(planted * (batches if level == "sum" else 1))
        for stage, batches in (("train", 4), ("validation", 2))
        for name, planted in (("block", 7), ("attention", 6))
        for level in ("step", "epoch", "sum")
    }
    plain = fit(Runs(lambda _: gpu(7)), Loader(4), Loader(2), log_every_n_steps=2).last
    assert logged == pytest.approx(plain | regions_in(logged))


def test_region_is_on_the_devices_clock(cuda):
    timer = CudaIterationTimer()
    trainer = make_trainer(timer)
    trainer.fit(Runs(region("launch")(lambda _: (gpu(8), host(1)))), Loader(3))
    launch = timer.summary().stages["train"].regions["launch"]
    assert (launch.mean, launch.host_mean) == (ms(8), ms(1))
    assert trainer.callback_metrics["train/region/launch"].item() == ms(8)


def test_region_counts_as_zero_where_it_is_not_entered(either_clock):
    timer = CudaIterationTimer(reduce_fx=("mean", "min", "max", "p50"))
    logged = fit(Runs(lambda index: index or block(index)), Loader(4), callbacks=[timer]).last
    figures = [logged[f"train/region/block_{name}"] for name in ("epoch", "min", "max", "p50")]
    assert figures == [ms(7 / 4), 0, ms(7), 0]


def test_recursion_counts_once(either_clock):
    @region("tree")
    def descend(depth):
        gpu(2)
        return depth and descend(depth - 1)

    assert fit(Runs(lambda _: descend(3)), Loader(2)).last["train/region/tree_epoch"] == ms(8)


def test_exception_passes_through_and_ends_the_region(either_clock):
    def fails(_):
        with pytest.raises(KeyError), region("failing"):
            {}[gpu(2)]

    assert fit(Runs(fails), Loader(2)).last["train/region/failing_epoch"] == ms(2)


def test_region_in_a_callback_and_in_backward(either_clock):
    class InBackward(Model):
        def training_step(self, batch):
            return slow_backward(self.work(10), region("recompute")(lambda: gpu(4)))

    averages = hooks(on_train_batch_end=region("ema")(lambda _: gpu(2)))
    logged = fit(InBackward(), Loader(2), callbacks=[CudaIterationTimer(), averages]).last
    assert logged["train/region/ema_epoch"] == logged["train/other_time_epoch"] == ms(2)
    assert logged["train/region/recompute_epoch"] == logged["train/backward_time_epoch"] == ms(4)


def test_without_a_timer_a_region_does_nothing(cpu):
    assert (block(5), block.__name__, block.__doc__) == (5, "block", "Takes 7 ms.")
    assert cpu.now() == 7_000_000


def test_outside_iterations_and_on_other_threads_a_region_does_nothing(either_clock):
    def on_a_thread(index):
        thread = threading.Thread(target=block, args=[index])
        thread.start()
        thread.join()

    between = hooks(on_train_epoch_start=block, on_train_epoch_end=block)
    with region("around the run"):
        logger = fit(Runs(on_a_thread), Loader(2), callbacks=[between, CudaIterationTimer()])
    assert regions_in(logger.last) == {}


def test_region_in_a_forked_worker_makes_no_driver_call(cuda):
    collate = region("decode")(torch.stack)
    loader = DataLoader(
        torch.ones(3, 4), num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    )
    assert regions_in(fit(Model(), loader, max_epochs=2).last) == {}
    assert cuda.count("calls from children") == 0


def test_region_inside_a_graph_capture_is_missed_and_drops_nothing(cuda):
    def captures(_):
        side = cuda.new_stream(blocking=True)
        cuda.driver.sim_set_capturing(side, True)
        with region("captured"):
            pass
        cuda.driver.sim_set_capturing(side, False)

    timer = CudaIterationTimer()
    logged = fit(Runs(captures), Loader(3), callbacks=[timer]).last
    assert (logged["train/iterations"], regions_in(logged)) == (3, {})
    assert cuda.count("invalidated captures") == 0
    assert timer.summary().notes[0].startswith("3 passes through regions are not in their times")


def test_past_256_names_new_ones_are_ignored_with_one_warning(either_clock):
    def many(_):
        for index in range(300):
            with region(f"layer {index}"):
                gpu(1)

    timer = CudaIterationTimer(reduce_fx="mean")
    with pytest.warns(RuntimeWarning, match="256 regions. 'layer 256' and later") as record:
        logged = fit(Runs(many), Loader(2), callbacks=[timer]).last
    assert len(timer_warnings(record)) == 1
    assert regions_in(logged) == {f"train/region/layer {i}_epoch": ms(1) for i in range(256)}
    assert logged["train/compute_time_epoch"] == ms(310)
    assert "256 regions. 'layer 256' and later" in timer.summary().notes[0]


def test_region_with_several_loaders_and_two_timers(cpu):
    trainer = make_trainer(CudaIterationTimer(reduce_fx="sum"), CudaIterationTimer(reduce_fx="max"))
    trainer.test(Runs(block), [Loader(1), Loader(3)])
    assert trainer.logger.last["test/region/block_sum/dataloader_idx_1"] == ms(21)
    assert trainer.logger.last["test/region/block_max/dataloader_idx_0"] == ms(7)


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [(3, TypeError, "not 3"), (abs, TypeError, "needs a name"), ("", ValueError, "empty")],
)
def test_bad_name(name, error, message):
    with pytest.raises(error, match=message):
        region(name)


def test_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="returns before it has done its work"):
        region("lazy")(lambda: (yield))
