"""Samples, tokens and FLOPs a second."""

import re
from collections import UserDict
from dataclasses import astuple, dataclass

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ThroughputMonitor, throughput_monitor

from jobs import Loader, Model, make_trainer, ms, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.integrations.lightning import trainer as of_trainer
from lightning_cudatime.measure.samples import SampleCounter

BATCHES = [torch.ones(2, 5), torch.ones(8, 3), torch.ones(5, 2)]  # 15 samples, 44 tokens
LABELLED = [(batch, torch.ones(len(batch))) for batch in BATCHES]


def throughput(model, batches=BATCHES, **arguments):
    timer = CudaIterationTimer(**arguments)
    return astuple(summarize(model, Loader(batches), timer=timer).stages["train"].throughput)


def test_batch_sizes_that_vary(either_clock):
    assert throughput(Model([10, 30, 10]), LABELLED) == (pytest.approx(15 / 0.05), None, None, None)


def test_meanings_are_the_throughput_monitors(either_clock, monkeypatch):
    monkeypatch.setattr(throughput_monitor, "get_available_flops", lambda *_: 1e6)
    functions = {"batch_size_fn": lambda batch: batch.shape[1], "length_fn": torch.numel}
    model = Model(10)
    model.flops_per_batch = 4000
    timer = CudaIterationTimer(**functions)
    trainer = make_trainer(timer, ThroughputMonitor(**functions), log_every_n_steps=1)
    trainer.fit(model, Loader(BATCHES))
    samples, tokens = trainer.logger.last["train/samples"], trainer.logger.last["train/lengths"]
    rates = astuple(timer.summary().stages["train"].throughput)
    assert rates == pytest.approx((samples / 0.03, tokens / 0.03, 400_000, 0.4))


def test_flops_that_vary_on_a_device_of_unknown_peak(either_clock):
    class Varies(Model):
        def training_step(self, batch):
            self.flops_per_batch = 100 * len(batch)
            return self.work(10)

    assert throughput(Varies())[2:] == (pytest.approx(1500 / 0.03), None)


@pytest.mark.parametrize("card", ["L40S", "RTX A4000", "A100-SXM4-40GB MIG 1g.5gb", "H100 NVL"])
def test_card_that_lightning_takes_for_another_has_no_peak(monkeypatch, card):
    trainer = make_trainer(precision="bf16-mixed")
    trainer.strategy._root_device = torch.device("cuda:0")
    names = iter([f"NVIDIA {card}", "NVIDIA A40", "NVIDIA A40"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: next(names))
    with pytest.raises(LookupError, match=card):
        of_trainer.peak_flops(trainer)
    assert of_trainer.peak_flops(trainer) == 37.4e12


def test_steady_throughput_leaves_out_the_warm_up(either_clock):
    batches = [torch.ones(100)] + [torch.ones(4)] * 299
    train = summarize(Model([1000] + [10] * 299), Loader(batches)).stages["train"]
    assert train.steady_throughput.samples_per_second == pytest.approx(400)
    assert train.throughput.samples_per_second == pytest.approx((100 + 4 * 299) / 3.99)


def test_dropped_iterations_do_not_raise_the_rate(cuda):
    cuda.driver.sim_set_queue_depth(10**6)
    train = summarize(Model(100), Loader(1500)).stages["train"]
    assert train.dropped > 0
    assert train.throughput.samples_per_second == pytest.approx(20)


def test_sanity_check_and_missing_batches_add_no_samples(cpu):
    timer = CudaIterationTimer(length_fn=lambda batch: batch[0].numel())
    loader = Loader([None, (torch.ones(6, 2), torch.ones(6))], fetch_ms=10)
    stages = summarize(Model(10, 10), loader, Loader(LABELLED), timer=timer).stages
    assert astuple(stages["train"].throughput)[:2] == pytest.approx((200, 400))
    assert stages["validation"].throughput.samples_per_second == pytest.approx(500)


def test_one_ambiguous_batch_leaves_samples_out_in_silence(cpu):
    batches = [*LABELLED, (torch.ones(2), torch.ones(3))]
    assert throughput(Model(), batches)[0] is None
    assert throughput(Model(), batches, batch_size_fn=lambda it: len(it[0]))[0] == pytest.approx(
        17 / 0.04
    )


@pytest.mark.parametrize(("taken", "rate"), [(1, pytest.approx(200)), (2, None)])
def test_step_that_takes_its_own_batches(cpu, taken, rate):
    class Fetches(Model):
        def training_step(self, dataloader_iter):
            for _ in range(taken):
                next(dataloader_iter)
            return self.work(10)

    assert throughput(Fetches(), 4)[0] == rate
    assert throughput(Fetches(), 4, batch_size_fn=len, length_fn=len)[:2] == (rate, rate)


@dataclass
class Sample:
    pixels: object
    name: str = "cat"


class Picture:
    __array_interface__ = None  # Like a PIL image, it has no `shape`.


def holds_itself():
    batch = [torch.ones(3)]
    batch.append(batch)
    return batch


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ((torch.ones(3, 8), torch.ones(3)), 3),
        ({"x": [torch.ones(3)], "paths": ["a", "b", "c"], "weight": torch.tensor(0.5)}, 3),
        (UserDict(ids=torch.ones(3, 8), labels=torch.ones(3)), 3),
        (torch.ones(3, 8), 3),
        ({"x": torch.ones(3, 8, dtype=torch.bfloat16), "y": np.ones((3, 8))}, 3),
        (torch.ones(3, 8).long(), None),  # Three samples, or eight with the sequence first
        ((torch.ones(3, 8, 5), torch.ones(3, 8)), None),
        ((torch.ones(35, 8), torch.ones(8)), 8),
        ([torch.ones(3, 8), torch.ones(3, 1)], 3),
        ((torch.ones(3, 5, 5),) * 4, None),
        (Sample(np.ones(3)), 3),
        ((torch.ones(3), np.ones(4)), None),
        ({"nodes": torch.ones(30, 8), "edges": torch.ones(2, 90)}, None),
        ({"x": torch.ones(4096), "paths": ["a"] * 4096}, 4096),
        ([torch.ones(3, 8)] * 4 + [torch.ones(3)], 3),
        ([torch.ones(3, 8)] * 4, None),  # Four samples, or four fields
        ((torch.ones(3), Picture()), 3),
        (([torch.ones(3, 5, 5)] * 8, [0] * 8), None),
        ([{"pixels": torch.ones(3, 5, 5)}] * 8, None),
        (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), None),
        ("text", None),
        (7, None),
        (holds_itself(), None),
    ],
)
def test_inferred_size(batch, size):
    assert SampleCounter([None])(batch) == size


def test_first_batch_that_fits_two_ways_decides_nothing():
    counter = SampleCounter([32])
    assert [counter(torch.ones(length, 32)) for length in (32, 10, 50, 7)] == [32] * 4


def sequence_first(rows):
    length = 3 + int(rows[0][0]) % 5
    return torch.ones(length, len(rows)), torch.ones(len(rows))


@pytest.mark.parametrize(
    ("samples", "collate", "size"),
    [
        (10, None, 10 / 3),
        (3, None, 3),  # Fewer than the loader's batch_size
        (10, sequence_first, 10 / 3),
        (10, lambda rows: sequence_first(rows)[0], 10 / 3),
        (10, lambda rows: [torch.ones(3, 8) for _ in rows], 10 / 3),
        (10, lambda rows: torch.ones(1, 7 * len(rows)), None),  # Packed into one sequence
        (10, lambda rows: torch.ones(4 + int(rows[0][0]), 9), None),  # It agrees only by chance.
    ],
)
def test_loaders_batch_size_is_the_witness(cpu, samples, collate, size):
    rows = torch.arange(float(samples)).expand(2, -1).T
    loader = torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=collate)
    assert summarize(Model(10), loader).stages["train"].batch_size == pytest.approx(size)


class OnDevice(torch.Tensor):
    """Stands for a result on a GPU, which cannot be read without a wait."""

    is_cpu = False
    reads = 0

    def __float__(self):
        OnDevice.reads += 1
        return float(self.item())


def test_count_on_the_device_is_read_only_at_the_epochs_end(cpu, monkeypatch):
    class Watches(Model):
        def on_train_batch_end(self, *_):
            self.reads_in_loop = OnDevice.reads

    monkeypatch.setattr(OnDevice, "reads", 0)
    model = Watches(10)
    rates = throughput(model, 300, length_fn=lambda batch: batch.sum().as_subclass(OnDevice))
    assert (rates[1], model.reads_in_loop) == (pytest.approx(800), 0)


@pytest.mark.parametrize(("failing", "working"), [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda batch: 1 // (len(batch) - 8) + 1, "ZeroDivisionError"),
        (lambda batch: "many", "it gave 'many', which is not a count"),
        (lambda batch: None, "it gave None"),
        (lambda batch: -1, "it gave -1"),
        (lambda batch: float("nan"), "it gave nan"),
    ],
)
def test_function_that_fails_gives_one_warning(either_clock, failing, working, function, cause):
    names = ("batch_size_fn", "length_fn")
    timer = CudaIterationTimer(**{names[failing]: function, names[working]: len})
    with pytest.warns(RuntimeWarning, match=f"{names[failing]} failed.*{cause}") as record:
        stages = summarize(Model(10), Loader(BATCHES), Loader(2), timer=timer, max_epochs=2).stages
    assert len(timer_warnings(record)) == 1
    rates = astuple(stages["train"].throughput)
    assert (rates[failing], rates[working]) == (None, pytest.approx(500))
    assert stages["train"].phases["iter_time"].sum == ms(60)
    assert re.match(
        rf"On rank 0, {names[failing]} has failed: \w+Error in", timer.summary().notes[0]
    )
