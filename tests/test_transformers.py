"""The callback under Hugging Face's Trainer."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, data_loader
from huggingface_hub.utils import filter_repo_objects
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback
from transformers.integrations import DVCLiveCallback, TensorBoardCallback

import faults
import transformers_job
from jobs import ms
from lightning_cudatime import LoopTimer, load
from lightning_cudatime.integrations.transformers import CudaIterationCallback, adapter
from simulator.virtual_time import gpu, host
from transformers_job import Sentences, make_trainer


def planted(data, *callbacks, **arguments):
    """Forward takes 10 ms a batch, backward 20, and the update 5."""
    timer = CudaIterationCallback()
    trainer = make_trainer(data, timer, *callbacks, **arguments)
    trainer.model.register_forward_pre_hook(lambda *_: gpu(10))
    trainer.model.classifier.weight.register_hook(lambda _: gpu(20))
    trainer.create_optimizer().register_step_pre_hook(lambda *_: gpu(5))
    return trainer, timer


def logged(trainer, key):
    return {it["step"]: it[key] for it in trainer.state.log_history if key in it}


def test_step_with_all_its_batches_is_an_iteration(cpu):
    trainer, timer = planted(Sentences(240, lambda: host(8)), gradient_accumulation_steps=4)
    trainer.train()
    stage, (finding,) = timer.summary().stages["train"], timer.summary().findings
    expected = {"data": 64, "forward": 40, "backward": 80, "optimizer": 5, "other": 0}
    assert {it: stage.phases[f"{it}_time"].p50 for it in expected} == {
        name: pytest.approx(length / 1e3, rel=0.02) for name, length in expected.items()
    }
    assert stage.iterations == trainer.state.global_step == 30
    assert stage.steady_throughput.samples_per_second == pytest.approx(8 / 0.189, rel=0.01)
    assert finding.kind == "input_bound"
    assert finding.predicted_iter_time == ms(125)
    assert "set dataloader_num_workers=" in finding.message
    assert load("output").findings == [finding]


def test_figures_reach_the_loggers_at_the_trainers_steps(cpu, capsys):
    class Slow(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            host(100 * (state.global_step == 10))

    trainer, _ = planted(Sentences(30), Slow(), logging_steps=5, report_to=["tensorboard"])
    trainer.train()
    expected = {5: ms(35), 10: ms(55), 15: ms(35)}
    assert logged(trainer, "train/iter_time_step") == expected
    assert list(logged(trainer, "loss")) == [5, 10, 15]
    assert logged(trainer, "train/iter_time_sum") == {15: ms(625)}
    assert "train_runtime" in trainer.state.log_history[-1]
    assert "iter_time_step" not in capsys.readouterr().out
    board = EventAccumulator(str(next(Path("output").rglob("events.*")).parent)).Reload()
    assert [it.step for it in board.Scalars("train/train/iter_time_step")] == [5, 10, 15]


def test_evaluation_is_a_stage_and_is_named(cpu):
    schedule = {"eval_strategy": "steps", "eval_steps": 10, "eval_dataset": Sentences(80)}
    trainer, timer = planted(Sentences(80), **schedule, logging_steps=10)
    trainer.train()
    summary = timer.summary()
    assert logged(trainer, "validation/compute_time_epoch") == dict.fromkeys(
        (10, 20, 30, 40), ms(10)
    )
    assert summary.stages["validation"].iterations == 160
    assert summary.stages["train"].phases["iter_time"].max == ms(35)
    assert summary.findings[0].kind == "evaluation_bound"
    assert "eval_steps=10. Evaluate on a smaller eval_dataset" in summary.findings[0].message


@pytest.mark.parametrize("schedule", [{"save_steps": 10}, {"save_strategy": "epoch"}])
def test_checkpoints_are_named(cpu, monkeypatch, schedule):
    arguments = {"save_strategy": "steps", "num_train_epochs": 4} | schedule
    trainer, timer = planted(Sentences(40), **arguments)
    monkeypatch.setattr(trainer, "save_model", lambda *_, **__: host(900))
    monkeypatch.setattr(
        trainer, "_save_optimizer_and_scheduler", lambda it: Path(it).mkdir(exist_ok=True)
    )
    trainer.train()
    message = timer.summary().findings[0].message
    assert "checkpointing by the Trainer" in message
    assert "save_steps" in message


def test_time_remaining_counts_the_evaluations(cpu):
    schedule = {"eval_strategy": "epoch", "eval_dataset": Sentences(40), "num_train_epochs": 5}
    trainer, _ = planted(Sentences(40), **schedule, logging_strategy="epoch")
    trainer.train()
    left = logged(trainer, "train/time_remaining")
    assert left[60] == pytest.approx(2 * 0.7 + 3 * 0.2, rel=0.05)


def test_weights_are_the_same_and_nothing_is_left_behind():
    send, weights = data_loader.send_to_device, []
    for callbacks in ([], [CudaIterationCallback()]):
        trainer = make_trainer(Sentences(22), *callbacks, gradient_accumulation_steps=4)
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert data_loader.send_to_device is send
    assert not {"training_step", "_run_epoch", "evaluation_loop"} & vars(trainer).keys()


def test_exception_ends_the_run_and_a_resume_starts_another(cpu):
    class Fails(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 7:
                raise KeyError("a bad batch")

    trainer, timer = planted(Sentences(40), Fails(), save_strategy="steps", save_steps=5)
    with pytest.raises(KeyError, match="a bad batch"):
        trainer.train()
    assert (load("output").status, timer.summary().stages["train"].iterations) == ("interrupted", 7)
    trainer.remove_callback(Fails)
    trainer.train(resume_from_checkpoint=True)
    assert (timer.summary().stages["train"].iterations, timer.summary().progress.step) == (15, 20)


def test_keys_join_the_trainers_entries_and_add_none(cpu):
    schedule = {"num_train_epochs": 3, "logging_steps": 4}
    untimed, (trainer, _) = (
        make_trainer(Sentences(10), **schedule),
        planted(Sentences(10), **schedule),
    )
    untimed.train()
    trainer.train()
    for plain, timed in zip(untimed.state.log_history, trainer.state.log_history, strict=True):
        assert plain.keys() <= timed.keys()
        assert plain["step"] == timed["step"]
    assert logged(trainer, "train/iterations") == {8: 5, 12: 5, 15: 5}  # Of steps 5, 10 and 15


def test_only_loggers_that_take_a_step_get_rows_and_no_users_hook_does(cpu, monkeypatch):
    class Board(TensorBoardCallback):
        def on_log(self, args, state, control, logs, **named):
            heard.append(("subclass", set(logs)))
            super().on_log(args, state, control, logs, **named)

    class Listens(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard.append(("callback", set(logs)))

    monkeypatch.setattr(DVCLiveCallback, "on_log", Listens.on_log)
    monkeypatch.setattr(DVCLiveCallback, "on_train_begin", TrainerCallback.on_train_begin)
    monkeypatch.setattr(DVCLiveCallback, "on_train_end", TrainerCallback.on_train_end)
    heard, counts_calls = [], object.__new__(DVCLiveCallback)
    planted(Sentences(8), Board(), Listens(), counts_calls, logging_steps=2)[0].train()
    assert [who for who, _ in heard] == ["subclass", "callback", "callback"] * 3
    assert not any("/" in key for _, keys in heard for key in keys)
    board = EventAccumulator(str(next(Path("output").rglob("events.*")).parent)).Reload()
    assert [it.step for it in board.Scalars("train/train/iter_time_step")] == [2, 4]


def test_logger_that_chokes_on_the_figures_ends_no_run(cpu, monkeypatch):
    def chokes(self, args, state, control, logs, **_):
        assert "train/iterations" not in logs

    monkeypatch.setattr(TensorBoardCallback, "on_log", chokes)
    trainer, _ = planted(Sentences(8), report_to=["tensorboard"])
    with pytest.warns(RuntimeWarning, match="logging to TensorBoardCallback"):
        assert trainer.train().global_step == 4


def test_frozen_callback_is_timed_and_finds_the_list_as_it_was(cpu):
    @dataclass(frozen=True)
    class Frozen(TrainerCallback):
        def on_step_end(self, *_, **__):
            host(7)
            assert (vars(self), trainer.callback_handler.callbacks) == ({}, callbacks)

    trainer, timer = planted(Sentences(8), Frozen(), Frozen())
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    costs = {cost.name: cost.sum for cost in timer.summary().stages["train"].host_costs}
    assert costs["Frozen"] == ms(56)


@pytest.mark.parametrize(
    "hook", ["on_train_begin", "on_epoch_begin", "on_evaluate", "on_train_end"]
)
@pytest.mark.parametrize("order", [1, -1], ids=["after the timer", "before the timer"])
def test_callback_that_raises_closes_the_run(cpu, hook, order):
    raises = type("Raises", (TrainerCallback,), {hook: lambda *_, **__: 1 / 0})
    timer, send = CudaIterationCallback(), data_loader.send_to_device
    callbacks = [timer, raises()][::order]
    trainer = make_trainer(Sentences(4), *callbacks, eval_dataset=Sentences(2), eval_on_start=True)
    before = list(trainer.callback_handler.callbacks)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (timer._adapter, data_loader.send_to_device) == (None, send)
    assert trainer.callback_handler.callbacks == before


def test_default_folder_is_not_pushed_to_the_hub(cpu):
    planted(Sentences(8))[0].train()
    files = [str(file.relative_to("output")) for file in Path("output").rglob("*.*")]
    assert files
    assert list(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"])) == []


def test_each_evaluation_set_has_its_keys(cpu):
    sets = {"small": Sentences(4), "large": Sentences(12)}
    trainer, _ = planted(Sentences(8), eval_dataset=sets, eval_strategy="epoch")
    trainer.train()
    counts = [logged(trainer, f"validation/iterations/dataloader_idx_{n}") for n in (0, 1)]
    assert counts == [{4: 2}, {4: 6}]


@pytest.mark.parametrize("sentences", [8, 0], ids=["compute_metrics", "only an evaluator"])
def test_slow_metrics_are_validations_by_name(cpu, sentences):
    class Retrieval:
        def __call__(self, *_):
            host(2000)
            return {}

    def with_evaluator(*arguments, **named):
        output = evaluation_loop(*arguments, **named)
        trainer.evaluator()
        return output

    schedule = {"eval_strategy": "steps", "eval_steps": 10, "eval_dataset": Sentences(sentences)}
    trainer, timer = planted(Sentences(80), **schedule)
    if sentences:
        trainer.compute_metrics = Retrieval()
    else:
        evaluation_loop, trainer.evaluator = trainer.evaluation_loop, Retrieval()
        trainer.evaluation_loop = with_evaluator
    trainer.train()
    summary, name = timer.summary(), "compute_metrics" if sentences else "Retrieval"
    assert (summary.run["validation"], summary.run["other"]) == (ms(8000 + 20 * sentences), ms(0))
    assert summary.findings[0].kind == "evaluation_bound"
    assert f"8.00 s of that came after its last batch, in {name}" in summary.findings[0].message


def test_metrics_of_each_batch_are_not_the_loaders(cpu):
    schedule = {"eval_strategy": "epoch", "eval_dataset": Sentences(20)}
    trainer, timer = planted(Sentences(8), **schedule)
    trainer.args.batch_eval_metrics = True
    trainer.compute_metrics = lambda *_, **__: host(50) or {}
    trainer.train()
    summary = timer.summary()
    assert summary.stages["validation"].phases["data_time"].sum == ms(0)
    assert summary.run["validation"] == ms(600)


def test_metric_is_the_users_own_object_outside_an_evaluation(cpu):
    class Resets(TrainerCallback):
        def on_evaluate(self, *_, **__):
            seen.append(trainer.compute_metrics)

    def metric(*_, **__):
        return {}

    trainer, _ = planted(Sentences(8), eval_strategy="epoch", eval_dataset=Sentences(4))
    trainer.args.batch_eval_metrics, trainer.compute_metrics, seen = True, metric, []
    trainer.add_callback(Resets())
    trainer.train()
    assert seen == [metric]


def test_prefix_for_each_evaluation_makes_only_so_many_sets(cpu):
    class Evaluates(TrainerCallback):
        def on_step_end(self, _args, state, *_, **__):
            trainer.evaluate(Sentences(2), metric_key_prefix=f"step_{state.global_step}")

    trainer, timer = planted(Sentences(80))
    trainer.add_callback(Evaluates())
    trainer.train()
    keys = " ".join(trainer.state.log_history[-1])
    assert timer.summary().stages["train"].iterations > 16
    assert set(re.findall(r"dataloader_idx_(\d+)", keys)) == set(map(str, range(16)))


def test_update_inside_deepspeeds_backward_is_the_optimizers(cpu):
    class Engine:
        def step(self):
            gpu(40)

    def backward(loss, **_):
        loss.backward()
        trainer.accelerator.deepspeed_engine_wrapped.engine.step()

    def wrap(*_, **__):
        trainer.accelerator.deepspeed_engine_wrapped = SimpleNamespace(engine=Engine())
        trainer.accelerator.backward = backward

    trainer, timer = planted(Sentences(8))
    sets_up = type("SetsUp", (TrainerCallback,), {"on_train_begin": wrap})
    trainer.callback_handler.callbacks.insert(0, sets_up())
    trainer.train()
    phases = timer.summary().stages["train"].phases
    assert (phases["backward_time"].mean, phases["optimizer_time"].mean) == (ms(20), ms(45))


@pytest.mark.slow
def test_slow_rank_of_two_is_named():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = subprocess.run(
        [*launch, transformers_job.__file__, "run"], capture_output=True, text=True
    )
    assert (job.returncode, "lightning-cudatime:" in job.stderr) == (0, False), job.stderr
    summary = load("run")
    assert {name: it.iterations for name, it in summary.stages.items()} == {
        "train": 60,
        "validation": 4,
    }
    assert (summary.findings[0].kind, summary.findings[0].rank) == ("straggler", 1)
    assert "read_slowly_on_rank_1" in summary.findings[0].message
    assert summary.ranks[0].stages["train"].device_clock["data_time"] < 0.01


def test_accelerate_loop_of_the_manual(cpu):
    manual = (Path(__file__).parents[1] / "docs/loops.md").read_text()
    code = manual.partition("## Accelerate")[2].split("```")[1].removeprefix("python")
    model = torch.nn.Linear(4, 1)
    model.register_forward_pre_hook(lambda *_: gpu(10))
    names = {
        "accelerator": Accelerator(cpu=True, gradient_accumulation_steps=2),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "loader": torch.utils.data.DataLoader(torch.ones(120, 4), batch_size=2),
        "LoopTimer": LoopTimer,
    }
    exec(code, names)
    stage = load("runs/first").stages["train"]
    assert (stage.iterations, stage.phases["forward_time"].mean) == (60, ms(10))


@pytest.mark.parametrize("name", ["_run_epoch", "_save_checkpoint"])
def test_timing_goes_on_without_a_private_name(cpu, monkeypatch, name):
    monkeypatch.setattr(faults, "PROBES", [adapter])
    faults.remove_name(monkeypatch, name)
    trainer, timer = planted(Sentences(8))
    with pytest.warns(RuntimeWarning, match=f"has no {name}_gone"):
        trainer.train()
    assert timer.summary().stages["train"].phases["iter_time"].sum == ms(140)


@pytest.mark.parametrize(
    "schedule", [{"eval_strategy": "epoch"}, {"eval_strategy": "steps", "eval_steps": 5}]
)
def test_model_card_is_the_same(cpu, schedule):
    cards = []
    for callbacks in ([], [CudaIterationCallback()]):
        arguments = {"eval_dataset": Sentences(4), "num_train_epochs": 2, "logging_steps": 5}
        trainer = make_trainer(Sentences(20), *callbacks, **arguments, **schedule)
        trainer.train()
        trainer.create_model_card()
        cards.append(Path("output/README.md").read_text())
    assert cards[0] == cards[1]


@pytest.mark.parametrize("hook", ["on_step_begin", "on_substep_end", "on_step_end"])
def test_callback_that_evaluates_loses_no_step(cpu, hook):
    evaluates = type(
        "Evaluates", (TrainerCallback,), {hook: lambda *_, **__: trainer.evaluate() and None}
    )
    timer, arguments = CudaIterationCallback(), {"gradient_accumulation_steps": 2}
    trainer = make_trainer(
        Sentences(24), evaluates(), timer, eval_dataset=Sentences(4), **arguments
    )
    trainer.train()
    assert [it.iterations for it in timer.summary().stages.values()] == [6, 12]
