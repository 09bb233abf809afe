"""The run's account, the start of loaders, and warm-up."""

import pytest

from jobs import Loader, Model, Stream, hooks, ms, summarize
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.measure.steady import count_warm_up
from simulator.virtual_time import host


def account(**milliseconds):
    return {name: ms(each) for name, each in milliseconds.items()} | {
        "wall": ms(sum(milliseconds.values()))
    }


# Lightning starts a loader once more when it is given it, to check that it can be iterated.
CHECK = 1


def test_fit_adds_up(either_clock):
    slow = hooks("Slow", on_fit_start=lambda _: host(1000), on_train_epoch_end=lambda _: host(2000))
    summary = summarize(
        Model(10, eval_ms=5, waits=True),
        Loader(4, fetch_ms=1),
        Loader(3),
        callbacks=[slow],
        max_epochs=2,
        val_check_interval=2,
    )
    assert summary.run == account(startup=1010, train=88, validation=60, other=4000)
    assert summary.run["wall"] == ms(either_clock.now() / 1e6)
    outside = [(cost.name, cost.during, cost.sum) for cost in summary.outside_iterations[:3]]
    assert outside == [
        ("Slow", "other", ms(4000)),
        ("Slow", "startup", ms(1000)),
        ("sanity check", "startup", ms(10)),
    ]


@pytest.mark.parametrize(
    ("method", "stage"), [("validate", "validation"), ("test", "test"), ("predict", "predict")]
)
def test_evaluation_adds_up(either_clock, method, stage):
    summary = summarize(Model(eval_ms=5), Loader(3, start_ms=40), method=method)
    assert summary.run == account(startup=(CHECK + 1) * 40, **{stage: 15}, other=0)
    assert summary.stages[stage].loader_start.outside_iterations == ms((CHECK + 1) * 40)


def test_queued_work_counts_where_the_device_does_it(cuda):
    summary = summarize(Model(100, eval_ms=50), Loader(4), Loader(2))
    assert summary.run == account(startup=100, train=400, validation=100, other=0)


def test_device_clock_that_runs_fast_leaves_no_part_negative(cuda):
    cuda.driver.sim_set_drift(13)
    wall, *parts = summarize(Model(100, waits=True), Loader(5)).run.values()
    assert min(parts) >= 0
    assert sum(parts) == pytest.approx(wall, rel=1e-12)


def test_run_without_iterations(either_clock):
    summary = summarize(Model(), Stream(0, start_ms=40), method="test")
    assert (summary.run, summary.stages) == (account(startup=(CHECK + 1) * 40, other=0), {})


class Workers(Loader):
    def _fetch(self):
        host(500)
        yield from super()._fetch()


def starts(stage):
    return stage.loader_start.outside_iterations, stage.loader_start.inside_iterations


@pytest.mark.parametrize("loader_type", [Loader, Stream])
def test_loader_start_is_shown_wherever_it_happens(either_clock, loader_type):
    validation = [loader_type(2, start_ms=30), loader_type(2, start_ms=7)]
    stages = summarize(
        Model(waits=True),
        loader_type(3, start_ms=500),
        validation,
        max_epochs=3,
        num_sanity_val_steps=0,
    ).stages
    assert starts(stages["train"]) == (ms((CHECK + 1) * 500), ms(2 * 500))
    assert starts(stages["validation"]) == (ms(CHECK * 37 + 3 * 30), ms(3 * 7))
    assert stages["train"].warm_up.iterations == 0


def test_workers_that_delay_the_first_batch_are_the_loaders_start(either_clock):
    loader = Workers(4, fetch_ms=2)
    arguments = {"max_epochs": 2, "val_check_interval": 2}
    train = summarize(Model(waits=True), loader, Loader(1), **arguments).stages["train"]
    assert starts(train) == (0, ms(2 * 500))
    assert train.phases["data_time"].sum == ms(2 * 508)
    assert train.phases["iter_time"].steady_mean == ms(12)
    assert train.warm_up.iterations == 0


def test_slow_loader_that_starts_at_once_has_no_start(cpu):
    train = summarize(Model(), Loader(3, fetch_ms=50), max_epochs=4).stages["train"]
    assert (starts(train), train.phases["data_time"].steady_mean) == ((0, 0), ms(50))


def test_loader_start_and_warm_up_in_one_iteration_are_told_apart(either_clock):
    class Tunes(Model):
        def training_step(self, batch):
            return self.work(10 if self.global_step else 30)

    train = summarize(Tunes(waits=True), Workers(6, fetch_ms=2), max_epochs=3).stages["train"]
    assert (train.warm_up.iterations, train.warm_up.excess) == (1, ms(20))
    assert starts(train) == (0, ms(3 * 500))
    assert train.phases["iter_time"].steady_mean == ms(12)
    assert train.steady_throughput.samples_per_second == pytest.approx(2 / 0.012)


def test_reloaded_loader_starts_between_epochs(either_clock):
    class Reloads(Model):
        def train_dataloader(self):
            return Loader(2, start_ms=500)

    summary = summarize(Reloads(waits=True), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    outside = {c.during: c.sum for c in summary.outside_iterations if c.kind == "loader_start"}
    assert outside == dict.fromkeys(["startup", "other"], ms((CHECK + 1) * 500))
    assert sum(starts(summary.stages["train"])) == ms(summary.run["wall"] * 1000 - 40)


def test_warm_up_is_shown_apart_and_stays_in_the_sums(either_clock):
    timer = CudaIterationTimer()
    steps = [900, 300, 58, 120] + [58] * 36
    train = summarize(Model(steps), Loader(40), timer=timer).stages["train"]
    assert (train.warm_up.iterations, train.warm_up.sum) == (4, ms(1378))
    assert train.warm_up.excess == ms(1378 - 4 * 58)
    for name in ("iter_time", "forward_time"):
        assert (train.phases[name].steady_mean, train.phases[name].sum) == (ms(58), ms(sum(steps)))


def test_each_loader_has_its_own_warm_up(cpu):
    test = summarize(Model(eval_ms=[90, 5, 5, 5]), [Loader(4), Loader(4)], method="test")
    assert test.stages["test"].warm_up.iterations == 2
    assert test.stages["test"].phases["iter_time"].steady_mean == ms(5)


@pytest.mark.parametrize(
    ("lengths", "count"),
    [
        pytest.param([10] * 30, 0, id="even"),
        pytest.param([12, 9, 11, 10] * 8, 0, id="jitter"),
        pytest.param([900, 10], 0, id="too few to tell"),
        pytest.param([900, 10, 10], 1, id="three iterations"),
        pytest.param([10, 10, 10, 10, 2], 0, id="short last batch"),
        pytest.param([50] * 6 + [10] * 4, 6, id="most of a short run"),
        pytest.param([200] * 100 + [10] * 156, 100, id="long"),
        pytest.param([900, 10, 10, 40] + [10, 10, 10, 15] * 9, 4, id="late first update"),
        pytest.param([900] + [10, 10, 30, 10] * 9, 1, id="accumulation"),
        pytest.param([80, 10, 10, 10] * 9, 0, id="workers' bursts"),
        pytest.param([10, 10, 300] + [10] * 30, 0, id="early stall"),
        pytest.param([900] + [10] * 9 + [300] + [10] * 30, 1, id="later stall"),
        pytest.param([100] + [10] * 50 + [5000] + [10] * 8, 1, id="stall among the usual"),
    ],
)
def test_what_counts_as_warm_up(lengths, count):
    assert count_warm_up(lengths) == count
