"""Where the timer listens to a Trainer.

No callback hook brackets the fetch or the transfer, and those that exist depend on the timer's
place among the callbacks. The trainer's profiler is told of nearly everything, so the timer listens
there. Nothing is put on the module or the datamodule, where it would be saved, copied and taken for
an override.

Each function yields a tap as it is installed, so that the caller can remove all after any failure.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

from packaging.version import Version

from lightning_cudatime.failures import Fuse
from lightning_cudatime.phases import Stage
from lightning_cudatime.probes import of_torch, of_trainer
from lightning_cudatime.probes.actions import Activity, activity_of, payer_of
from lightning_cudatime.probes.namespaces import package_of
from lightning_cudatime.probes.removed import IF_PRESENT
from lightning_cudatime.probes.taps import (
    MOST_KNOWN_ACTIONS,
    ActionTap,
    ArgumentTap,
    CallTap,
    Listener,
    ProfileBypass,
    Tap,
    Watch,
)
from lightning_cudatime.summary import Payer

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_FIRST_WITH_A_BROADCAST = (2, 5, 2)


class MakeWatch(Protocol):
    def __call__(
        self, activity: Activity | None = None, payer: Payer | None = None, name: str = ""
    ) -> Watch: ...


def tap_profiler(trainer: Trainer, watch: MakeWatch, fuse: Fuse) -> Iterator[Tap]:
    def make_watch(action: str) -> Watch:
        return watch(activity_of(str(action)), payer_of(trainer, str(action)), action)

    @lru_cache(MOST_KNOWN_ACTIONS)
    def watch_for(action: str) -> Watch:
        return fuse.run(make_watch, action) or Watch((), (), action)

    profiler = trainer.profiler  # type: ignore[attr-defined]
    does_nothing = type(profiler) is package_of(trainer).profilers.PassThroughProfiler and not (
        vars(profiler).keys() & {"start", "stop", "profile"}
    )
    yield ActionTap(profiler, "start", watch_for)
    yield ActionTap(profiler, "stop", watch_for)
    if does_nothing:
        yield ProfileBypass(profiler, watch_for)


def tap_calls_without_action(trainer: Trainer, watch: MakeWatch) -> Iterator[Tap]:
    loop = trainer.fit_loop.epoch_loop
    yield CallTap(loop.val_loop, "run", watch(Activity.VALIDATION_IN_FIT))
    release = Version(package_of(trainer).__version__).release
    if trainer.world_size > 1 and release >= _FIRST_WITH_A_BROADCAST:
        with IF_PRESENT:
            yield CallTap(loop, "_broadcast_sigterm_tensor", watch(Activity.BROADCAST))
    for owner, methods, payer in _payers_without_action(trainer):
        for method in methods:
            with IF_PRESENT:
                yield CallTap(owner, method, watch(payer=payer))


def _payers_without_action(trainer: Trainer) -> Iterator[tuple[object, list[str], Payer]]:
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
    with IF_PRESENT:  # Where Lightning gathers what was logged, and reads it from the device
        yield (
            trainer._logger_connector,
            ["on_batch_end", "log_metrics"],
            Payer("logger", "self.log"),
        )
    if trainer.world_size > 1:
        # `max_time` broadcasts in each step, and a checkpoint has a barrier.
        yield trainer.strategy, ["broadcast", "barrier"], Payer("wait", "other ranks")
    for logger in trainer.loggers:
        yield logger, ["log_metrics", "save"], Payer("logger", type(logger).__name__)


def tap_batches(trainer: Trainer, listener: Callable[..., int | None]) -> Iterator[Tap]:
    """No hook is given a batch that is still in the host's memory."""
    yield ArgumentTap(trainer.strategy, "batch_to_device", listener)


def tap_stage(trainer: Trainer, watch: Watch) -> Iterator[Tap]:
    """All that follows the setup, up to the teardown."""
    with IF_PRESENT:
        yield CallTap(trainer, "_run_stage", watch)


def tap_step(trainer: Trainer, watch: MakeWatch) -> Iterator[Tap]:
    """For what exists only once the strategy is set up."""
    if model := of_trainer.ddp_model(trainer):
        yield from of_torch.tap_buffer_broadcast(model, watch(Activity.BUFFER_BROADCAST))
    if not trainer.lightning_module.automatic_optimization:
        # A compiled step holds these calls, and can swallow the profiler's. Both end in a graph
        # break, so their taps do run.
        of_torch.keep_uncompiled(CallTap.call)
        yield CallTap(trainer.precision_plugin, "backward", watch(Activity.MANUAL_BACKWARD))
        with IF_PRESENT:
            yield CallTap(trainer.precision_plugin, "_wrap_closure", watch(Activity.MANUAL_CLOSURE))


def tap_evaluation_loaders(trainer: Trainer, on_start: Listener) -> Iterator[Tap]:
    """Hears each later loader start, inside the fetch that has found the one before empty."""

    def unless_past_the_last() -> None:
        with IF_PRESENT:
            if iterator._iterator_idx < len(iterator.iterables):
                on_start()

    with IF_PRESENT:
        iterator: Any = trainer._active_loop._combined_loader._iterator  # type: ignore[union-attr]
        if trainer._active_loop._combined_loader._mode == "sequential":  # type: ignore[union-attr]
            yield CallTap(iterator, "_load_current_iterator", Watch([unless_past_the_last], []))
