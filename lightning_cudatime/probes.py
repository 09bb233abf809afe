"""The only module that wraps anything of Lightning or torch, or uses their private names.

No callback hook brackets the fetch or the transfer, and those that exist depend on the timer's
place among the callbacks. The trainer's profiler is told of nearly everything, so the timer listens
there. Nothing is put on the module or the datamodule, where it would be saved, copied and taken for
an override.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import lru_cache, partial
from importlib import import_module
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_cudatime.failures import Fuse
from lightning_cudatime.namespaces import package_of
from lightning_cudatime.phases import Stage
from lightning_cudatime.summary import Payer
from lightning_cudatime.taps import (
    ActionTap,
    ArgumentTap,
    CallTap,
    Listener,
    ProfileBypass,
    Tap,
    Watch,
)

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Activity(Enum):
    """Something that Lightning does, whose start and stop can be heard."""

    TRAINING_LOOP = auto()  # From after the last epoch-start hook to before the first epoch-end one
    VALIDATION_ZERO_GRAD = auto()  # The first sign of validation in `fit`, unless accumulating
    VALIDATION_IN_FIT = auto()  # With the start of its loaders, which no hook precedes
    BROADCAST = auto()  # Of the SIGTERM flag, before each training fetch under DDP
    FETCH = auto()
    TRANSFER = auto()  # transfer_batch_to_device and on_after_batch_transfer
    AUGMENT = auto()
    BATCH_START_HOOK = auto()  # Each callback's, as with all hooks below
    STEP = auto()
    TRAINING_STEP_METHOD = auto()  # Once for each run of an automatic optimizer's closure
    BUFFER_BROADCAST = auto()
    BEFORE_BACKWARD_HOOK = auto()
    AFTER_BACKWARD_HOOK = auto()
    MANUAL_BACKWARD = auto()
    MANUAL_OPTIMIZER_STEP = auto()
    MANUAL_CLOSURE = auto()  # With the hooks before the update
    BEFORE_OPTIMIZER_STEP_HOOK = auto()
    TRAIN_BATCH_END_HOOK = auto()
    LAST_TRAIN_BATCH_END_HOOK = auto()  # The module's, after which Lightning writes its row
    EVALUATION_END_HOOK = auto()


_ACTIONS = {
    Activity.TRAINING_LOOP: r"run_training_epoch",
    Activity.VALIDATION_ZERO_GRAD: r"\[LightningModule\].*\.on_validation_model_zero_grad",
    Activity.FETCH: r"\[\w+\]\.(train_dataloader|val|test|predict)_next",
    Activity.TRANSFER: r"\[Strategy\].*\.batch_to_device",
    Activity.AUGMENT: r"\[Lightning(Data)?Module\].*\.on_after_batch_transfer",
    Activity.BATCH_START_HOOK: r"\[Callback\].*\.on_(train|validation|test|predict)_batch_start",
    Activity.STEP: r"run_training_batch|\[Strategy\].*\.(validation|test|predict)_step",
    Activity.TRAINING_STEP_METHOD: r"\[Strategy\].*\.training_step",
    Activity.BEFORE_BACKWARD_HOOK: r"\[Callback\].*\.on_before_backward",
    Activity.AFTER_BACKWARD_HOOK: r"\[Callback\].*\.on_after_backward",
    Activity.MANUAL_OPTIMIZER_STEP: r"optimizer_step",
    Activity.BEFORE_OPTIMIZER_STEP_HOOK: r"\[Callback\].*\.on_before_optimizer_step",
    Activity.TRAIN_BATCH_END_HOOK: r"\[Callback\].*\.on_train_batch_end",
    Activity.LAST_TRAIN_BATCH_END_HOOK: r"\[LightningModule\].*\.on_train_batch_end",
    Activity.EVALUATION_END_HOOK: r"\[Callback\].*\.on_(validation|test|predict)_epoch_end",
}

_HOOK_ACTION = re.compile(r"\[(Callback|LightningModule|LightningDataModule)\](.*)\.(\w+)", re.S)
# These are the work of a phase, and no overhead on top of it.
_PHASE_HOOK = re.compile(r".*batch_transfer|transfer_batch_to_device|optimizer_.*|.*_clipping")

# Users may make up action names without end.
_MOST_CACHED_ACTIONS = 4096


class MakeWatch(Protocol):
    def __call__(
        self, activity: Activity | None = None, payer: Payer | None = None, name: str = ""
    ) -> Watch: ...


# Each `tap_*` yields a tap as it is installed, so that the caller can remove all after any failure.


def tap_trainer(trainer: Trainer, watch: MakeWatch, fuse: Fuse) -> Iterator[Tap]:
    @lru_cache(_MOST_CACHED_ACTIONS)
    def watch_for(action: str) -> Watch:
        payer = fuse.run(_payer_of, trainer, str(action))
        return watch(_activity_of(str(action)), payer, action)

    profiler = trainer.profiler  # type: ignore[attr-defined]
    does_nothing = type(profiler) is package_of(trainer).profilers.PassThroughProfiler and not (
        vars(profiler).keys() & {"start", "stop", "profile"}
    )
    yield ActionTap(profiler, "start", watch_for)
    yield ActionTap(profiler, "stop", watch_for)
    if does_nothing:
        yield ProfileBypass(profiler, watch_for)

    loop = trainer.fit_loop.epoch_loop
    yield CallTap(loop.val_loop, "run", watch(Activity.VALIDATION_IN_FIT))
    if hasattr(loop, "_broadcast_sigterm_tensor"):  # Since Lightning 2.5.2
        yield CallTap(loop, "_broadcast_sigterm_tensor", watch(Activity.BROADCAST))

    for owner, methods, payer in _calls_without_action(trainer):
        for method in methods:
            yield CallTap(owner, method, watch(payer=payer))


def tap_batches(trainer: Trainer, listener: Callable[[Any], object]) -> Tap:
    """No hook is given a batch that is still in the host's memory."""
    return ArgumentTap(trainer.strategy, "batch_to_device", listener)


def tap_step(trainer: Trainer, watch: MakeWatch) -> Iterator[Tap]:
    """For what exists only once the strategy is set up."""
    if model := ddp_model(trainer):
        yield CallTap(model, "_sync_buffers", watch(Activity.BUFFER_BROADCAST))
    if not trainer.lightning_module.automatic_optimization:
        # A compiled step holds these calls, and can swallow the profiler's. Both end in a graph
        # break, so their taps do run.
        keep_uncompiled(CallTap.call)
        yield CallTap(trainer.precision_plugin, "backward", watch(Activity.MANUAL_BACKWARD))
        yield CallTap(trainer.precision_plugin, "_wrap_closure", watch(Activity.MANUAL_CLOSURE))


def tap_evaluation_loaders(trainer: Trainer, on_start: Listener) -> Iterator[Tap]:
    """Hears each later loader start, inside the fetch that has found the one before empty."""
    iterator: Any = trainer._active_loop._combined_loader._iterator  # type: ignore[union-attr]

    def unless_past_the_last() -> None:
        if iterator._iterator_idx < len(iterator.iterables):
            on_start()

    if hasattr(iterator, "_load_current_iterator"):  # The loaders run one after the other.
        yield CallTap(iterator, "_load_current_iterator", Watch([unless_past_the_last], []))


def _calls_without_action(trainer: Trainer) -> Iterator[tuple[object, list[str], Payer]]:
    evaluation_loops: list[tuple[Stage, object]] = [
        ("validation", trainer.fit_loop.epoch_loop.val_loop),
        ("validation", trainer.validate_loop),
        ("test", trainer.test_loop),
        ("predict", trainer.predict_loop),
    ]
    for stage, loop in evaluation_loops:
        yield loop, ["setup_data", "reset"], Payer("loader_start", stage)
    yield trainer.fit_loop, ["setup_data"], Payer("loader_start", "train")
    yield trainer, ["_run_sanity_check"], Payer("sanity_check", "sanity check")
    # Where Lightning gathers what `self.log` was given, and reads it from the device.
    yield trainer._logger_connector, ["on_batch_end", "log_metrics"], Payer("logger", "self.log")
    if (
        trainer.world_size > 1
    ):  # `max_time` broadcasts in each step, and a checkpoint has a barrier.
        yield trainer.strategy, ["broadcast", "barrier"], Payer("wait", "other ranks")
    for logger in trainer.loggers:
        yield logger, ["log_metrics", "save"], Payer("logger", type(logger).__name__)


def _activity_of(action: str) -> Activity | None:
    for activity, pattern in _ACTIONS.items():
        if re.fullmatch(pattern, action, re.DOTALL):
            return activity
    return None


def _payer_of(trainer: Trainer, action: str) -> Payer | None:
    if action == "save_checkpoint":
        return Payer("checkpoint", action)
    if not (match := _HOOK_ACTION.fullmatch(action)):
        return None
    kind, owner, hook = match.groups()
    if kind == "Callback":
        return _callback_payer(trainer, owner, hook)
    if _PHASE_HOOK.fullmatch(hook) or (hook.startswith("on_") and not overrides(trainer, hook)):
        return None
    return Payer("module", f"{owner}.{hook}")


def _callback_payer(trainer: Trainer, state_key: str, hook: str) -> Payer | None:
    package = package_of(trainer)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if callback.state_key == state_key and _replaces(callback, package.Callback, hook):
            name = type(callback).__name__
            if isinstance(callback, package.callbacks.ProgressBar):
                return Payer("progress_bar", name)
            if isinstance(callback, package.callbacks.Checkpoint):
                return Payer("checkpoint", name)
            return Payer("callback", name)
    return None


def _replaces(owner: object, base: type, hook: str) -> bool:
    """Unlike Lightning's `is_overridden`, this does not raise on a hook that is no function."""
    if (method := getattr(owner, hook, None)) is None:
        return False
    return not hasattr(base, hook) or getattr(method, "__func__", None) is not getattr(base, hook)


def _data_hook_owners(trainer: Trainer) -> list[Any]:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    return [owner for owner in owners if owner is not None]


def has_callback(trainer: Trainer, callback: object) -> bool:
    return any(each is callback for each in trainer.callbacks)  # type: ignore[attr-defined]


def overrides(trainer: Trainer, hook: str) -> bool:
    """Whether the module or the datamodule does."""
    base = package_of(trainer).LightningModule
    return any(_replaces(owner, base, hook) for owner in _data_hook_owners(trainer))


def ddp_model(trainer: Trainer) -> DistributedDataParallel | None:
    """The wrapper that trains in step with other ranks, if there is one."""
    model = trainer.model
    return model if isinstance(model, DistributedDataParallel) and trainer.world_size > 1 else None


def hider_of_waits(trainer: Trainer) -> str | None:
    """Names what makes ranks wait for each other where no tap is, as sharded weights do."""
    if trainer.world_size == 1:
        return None
    strategy, strategies = trainer.strategy, package_of(trainer).strategies
    if (
        not isinstance(strategy, strategies.DDPStrategy)
        or isinstance(strategy, strategies.DeepSpeedStrategy)
        or (trainer.state.fn == "fit" and ddp_model(trainer) is None)
    ):
        return type(strategy).__name__
    if trainer.state.fn != "fit":
        return None
    if any(isinstance(it, torch.nn.SyncBatchNorm) for it in trainer.lightning_module.modules()):
        return "SyncBatchNorm"
    logged = trainer.fit_loop.epoch_loop._results.values()
    if any(it.meta.on_step and it.meta.sync.should for it in logged):
        return "self.log(on_step=True, sync_dist=True)"
    return None


def stop_progress_bar(trainer: Trainer) -> None:
    """Until its own teardown, which comes last, the Rich bar redraws itself below all output."""
    if stop := getattr(trainer.progress_bar_callback, "_stop_progress", None):
        stop()


def logger_directory(trainer: Trainer) -> str | None:
    """Not `trainer.log_dir`, which is a broadcast and names a directory even with no logger."""
    logger = trainer.logger
    if logger is None or not (logger.log_dir or logger.save_dir):
        return None
    # Where ModelCheckpoint saves. MLflow takes any other folder in `save_dir` for an experiment.
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return logger.log_dir or f"{logger.save_dir}/{logger.name}/{version}"


def peak_flops(trainer: Trainer) -> int | None:
    """One device's FLOP/s at the trainer's precision, as `ThroughputMonitor` has it."""
    monitor = import_module(f"{package_of(trainer).__name__}.callbacks.throughput_monitor")
    dtype = monitor._plugin_to_compute_dtype(trainer.precision_plugin)
    return monitor.get_available_flops(trainer.strategy.root_device, dtype)  # type: ignore[no-any-return]


def allows_empty_loaders(trainer: Trainer) -> bool:
    """If so, a rank whose evaluation loaders are empty skips every hook of that stage."""
    owners = _data_hook_owners(trainer)
    return any(owner.allow_zero_length_dataloader_with_multiple_devices for owner in owners)


def active_loaders(trainer: Trainer) -> list[object]:
    combined = trainer._active_loop._combined_loader  # type: ignore[union-attr]
    return [] if combined is None else combined.flattened


def workers_are_ahead(trainer: Trainer) -> bool | None:
    """Whether each worker has a batch ready. If they cannot keep up, no such stock builds up."""
    loop: Any = trainer._active_loop
    iterators = loop._combined_loader._iterator.iterators
    try:
        stocked = [
            it._data_queue.qsize() >= it._num_workers
            for it in iterators
            # Not while the first batches are made, nor once the last have been ordered.
            if getattr(it, "_prefetch_factor", 0) > 1
            and it._rcvd_idx >= it._send_idx - it._rcvd_idx >= it._prefetch_factor * it._num_workers
        ]
    except (AttributeError, NotImplementedError):  # Another library's loader, or macOS
        return None
    return all(stocked) if stocked else None


def validation_schedule(trainer: Trainer) -> dict[str, int | float | str | None]:
    names = ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches")
    values = {name: getattr(trainer, name, None) for name in names}
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: object) -> int | float | str | None:
    """Also of NumPy's numbers, and of a bool, which a file's reader takes for no number."""
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return None if value is None else str(value)


def validates_by_the_clock(trainer: Trainer) -> bool:
    """If so, each rank goes by its own watch, and they may validate after different batches."""
    has_interval = getattr(trainer, "_val_check_time_interval", None) is not None
    return has_interval and trainer.state.fn == "fit"


def logger_step(trainer: Trainer) -> int:
    """The x-axis of Lightning's rows. With two optimizers it is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def row_interval(trainer: Trainer) -> int:
    """0 if Lightning writes no rows."""
    return trainer.log_every_n_steps  # type: ignore[attr-defined, no-any-return]


def writes_training_row(trainer: Trainer) -> bool:
    """Whether Lightning, if it writes rows, writes one for the training batch that is ending."""
    due = (logger_step(trainer) + 1) % row_interval(trainer) == 0 or trainer.should_stop
    return due and not (
        trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization
    )


# The public properties of these two recompute every metric, which is slow and can be a collective.
def callback_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    return trainer._logger_connector._callback_metrics


def progress_bar_metrics(trainer: Trainer) -> dict[str, float]:
    return trainer._logger_connector._progress_bar_metrics


def loader_result(trainer: Trainer, loader: int) -> dict[str, torch.Tensor]:
    """What the ending evaluation will log, print and return for one of several loaders.

    `self.log` cannot add to it from an epoch-end hook. Older releases reject the key's suffix, and
    newer ones copy the value to every loader, so that all columns of their table show the last.
    """
    results = trainer._active_loop._logged_outputs  # type: ignore[union-attr]
    return results[min(loader, len(results) - 1)]  # An empty loader has no entry.


def current_stream_getter(device_index: int) -> Callable[[], int]:
    """Returns a function that gives the handle of this thread's current stream on the device."""
    # 0.08 us a call on an H200, against 4.6 for the public way.
    if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        torch.cuda.init()  # type: ignore[no-untyped-call]
        return partial(raw_stream, device_index)
    return lambda: torch.cuda.current_stream(device_index).cuda_stream


def own_store_connection() -> Any:
    """To the store that the ranks found each other through. Older torch can only share its own."""
    store = torch.distributed.distributed_c10d._get_default_store()
    return store.clone() if hasattr(store, "clone") else store


def is_in_backward() -> bool:
    """Whether autograd is running this thread, as it does with one for each GPU."""
    return torch._C._current_graph_task_id() != -1


def keep_uncompiled(function: Callable[..., object]) -> None:
    """torch.compile would take it for new code to compile when it runs after a graph break.

    Unlike `torch.compiler.disable`, this breaks no graph where the function is traced through.
    """
    import_module("torch._dynamo.eval_frame").skip_code(function.__code__)
