"""Real loggers: our rows sit on the right steps, and the user's rows do not move."""

import json
import struct
from collections import defaultdict
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
from pytorch_lightning import loggers

from jobs import Loader, Model, make_trainer, ms
from lightning_cudatime import CudaIterationTimer, load, region


class Logs(Model):
    def training_step(self, batch, batch_idx):
        self.log("loss", float(self.global_step), batch_size=1)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.global_step), batch_size=1)
        return super().validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        if isinstance(self.logger, loggers.WandbLogger):  # With no step, as images are logged
            self.logger.experiment.log({"picture": self.current_epoch})


def csv(folder, train):
    train(logger := loggers.CSVLogger(folder))
    for row in pd.read_csv(Path(logger.log_dir, "metrics.csv")).to_dict("records"):
        yield from ((key, row["step"], value) for key, value in row.items() if pd.notna(value))


def tensorboard(folder, train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(logger := loggers.TensorBoardLogger(folder))
    events = EventAccumulator(logger.log_dir).Reload()
    for key in events.Tags()["scalars"]:
        yield from ((key, event.step, event.value) for event in events.Scalars(key))


def mlflow(folder, train):
    train(logger := loggers.MLFlowLogger(save_dir=folder))
    client = logger.experiment
    assert [it.name for it in client.search_experiments() if it.name != "Default"] == [
        "lightning_logs"
    ]
    assert len(client.search_runs([logger.experiment_id])) == 1
    for key in client.get_run(logger.run_id).data.metrics:
        yield from (
            (key, it.step, it.value) for it in client.get_metric_history(logger.run_id, key)
        )


def wandb(folder, train):
    from wandb.proto.wandb_internal_pb2 import Record

    Path(folder).mkdir()
    train(logger := loggers.WandbLogger(save_dir=folder, offline=True))
    logger.experiment.finish()
    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    step = None
    for record in map(Record.FromString, leveldb_records(file.read_bytes())):
        items = record.history.item
        row = {it.key or "/".join(it.nested_key): json.loads(it.value_json) for it in items}
        step = row.get("trainer/global_step", step)  # As its charts carry it on
        yield from ((key, step, value) for key, value in row.items())


def leveldb_records(data):
    header, block = struct.Struct("<IHB"), 32768
    at, record = 7, b""
    while at + header.size <= len(data):
        _, length, kind = header.unpack_from(data, at)
        at += header.size + length
        record += data[at - length : at]
        if kind in (1, 4):  # Whole, or the last part
            yield record
            record = b""
        if -at % block < header.size:
            at += -at % block


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")


@pytest.mark.parametrize("rows_in", [csv, tensorboard, mlflow, wandb])
def test_rows(cuda, rows_in):
    def series(folder, callback):
        def train(logger):
            trainer = make_trainer(
                callback, logger=logger, max_epochs=2, log_every_n_steps=4, num_sanity_val_steps=0
            )
            # The host runs ahead, so the timer's rows come after the user's later ones.
            trainer.fit(Logs([100] * 4 + [200] * 4, eval_ms=5), Loader(8, fetch_ms=60), Loader(3))

        by_key = defaultdict(list)
        for key, step, value in rows_in(folder, train):
            by_key[key].append((step, value))
        return by_key

    timed, untimed = series("timed", CudaIterationTimer()), series("untimed", pl.Callback())
    assert timed["loss"] == [(3, 3), (7, 7), (11, 11), (15, 15)]
    for key in ("loss", "score", "picture"):
        assert timed[key] == untimed[key]
    assert timed["train/compute_time_step"] == [
        (3, ms(100)),
        (7, ms(200)),
        (11, ms(100)),
        (15, ms(200)),
    ]
    assert timed["train/compute_time_epoch"] == [(7, ms(150)), (15, ms(150))]
    assert timed["validation/compute_time_step"] == [(step, ms(5)) for step in (2, 3, 5)]
    assert timed["validation/iterations"] == [(step, 3) for step, _ in timed["score"]]
    assert load("timed").stages["train"].iterations == 16


def test_mlflow_takes_any_regions_name_and_loses_none_of_the_users_metrics(cpu):
    names = ["enc//attn", "enc/attn", "../up", "./here", "a:b[0]", "注意", "解码", "x" * 300]

    class Regions(Model):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, on_step=False, on_epoch=True, batch_size=1)
            for name in names:
                with region(name):
                    loss = super().training_step(batch, batch_idx)
            return loss

    logger = loggers.MLFlowLogger(save_dir="logs", synchronous=False)
    trainer = make_trainer(
        timer := CudaIterationTimer(reduce_fx="sum"), logger=logger, log_every_n_steps=2
    )
    trainer.fit(Regions(10), Loader(2))
    logger.experiment._tracking_client.store.flush_async_logging()
    logged = logger.experiment.get_run(logger.run_id).data.metrics
    assert logged["loss"] == 1
    times = sorted(it for key, it in logged.items() if "region/" in key)
    assert times == [ms(10)] * len(names) + [ms(20)] * len(names)  # The row's, and the epoch's
    assert set(timer.summary().stages["train"].regions) == set(names)
