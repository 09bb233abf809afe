"""The words that several rules have in common."""

from __future__ import annotations

from typing import Final

from lightning_cudatime.analysis.places import at
from lightning_cudatime.model.phases import AFTER_STEP, FORWARD, OPTIMIZER, TRANSFER
from lightning_cudatime.model.schema import (
    LOOP,
    TRANSFORMERS,
    Input,
    LoaderSettings,
    RankRow,
    Summary,
)
from lightning_cudatime.model.stacks import COLLECTIONS
from lightning_cudatime.words import listed

SYNC_FINDER: Final = "torch.cuda.set_sync_debug_mode('warn')"
FOR_A_FULL_QUEUE: Final = (
    "Over 1,000 small kernels, as of an EMA, fill the launch queue and look the same: use foreach "
    "operations for those."
)
FOR_RELOADING: Final = (
    "The Trainer has reload_dataloaders_every_n_epochs, so it calls the dataloader hook again. Set "
    "that to 0, or build the dataset once, in setup."
)
_CALLS_PART = 0.4  # Of the time in garbage collections
_FOR_HOOK: Final[dict[str | None, str]] = {
    "progress_bar": "Raise the bar's refresh_rate, or set Trainer(enable_progress_bar=False).",
    "checkpoint": "Save less often, which ModelCheckpoint's arguments set. If the disk is slow, "
    "the AsyncCheckpointIO plugin hides it.",
    "logger": "Log less often, with a higher Trainer(log_every_n_steps=...). The timer writes a "
    "row of its own beside each of yours, unless it has on_step=False.",
    "garbage_collection": "Call gc.freeze() once the model and the dataset are built.",
}
_FOR_TRANSFORMERS_HOOK: Final = _FOR_HOOK | {
    "progress_bar": "Set disable_tqdm=True.",
    "checkpoint": "Save less often, with a higher save_steps, or less, with save_only_model=True.",
    "logger": "Log less often, with a higher logging_steps.",
}
_SYNCS: Final = {
    "progress_bar": "values logged with prog_bar=True, of which only prog_bar=False rids a step",
    "logger": "a low Trainer(log_every_n_steps=...), and values logged with prog_bar=True",
}
_TRANSFORMERS_SYNCS: Final = {
    "logger": "a low logging_steps",
    AFTER_STEP: "the Trainer's look at each loss, which logging_nan_inf_filter=False ends, and "
    "include_num_input_tokens_seen",
}


def by_framework(summary: Summary, *, trainer: str, loop: str, transformers: str = "") -> str:
    """Advice names what the user has: either Trainer's arguments, or the code of a loop."""
    return {LOOP: loop, TRANSFORMERS: transformers or loop}.get(summary.method, trainer)


def of_loader(summary: Summary, setting: str) -> str:
    """What the user calls one of DataLoader's arguments."""
    return "dataloader_" * (summary.method == TRANSFORMERS) + setting


def splitting_first(input: Input) -> str:
    """What must come before any advice of more workers. A sentence after a space, or nothing."""
    if not input.is_iterable:
        return ""
    return (
        " The dataset is an IterableDataset, so each worker would yield every sample. Add workers "
        "only once it gives each its own share, by torch.utils.data.get_worker_info()."
    )


def pinning(summary: Summary) -> str:
    """Only Lightning moves batches with non_blocking=True by itself."""
    return by_framework(
        summary,
        trainer="pin_memory=True in the DataLoader",
        loop="pin_memory=True in the DataLoader, and non_blocking=True where the batch is moved, "
        "which under Accelerate is in its DataLoaderConfiguration",
        transformers="dataloader_pin_memory=True and accelerator_config={'non_blocking': True}",
    )


def for_hook(summary: Summary, kind: str | None, row: RankRow, seconds: float) -> str:
    """`seconds` is what the hook has taken on that rank in all."""
    calls = row.profile(None, COLLECTIONS) if kind == "garbage_collection" else None
    if calls and calls.sites and calls.sites[0].seconds * calls.repeats >= _CALLS_PART * seconds:
        site = calls.sites[0]
        caller = f", under {at(site.caller)}" if site.caller else ""
        return f"gc.collect() is called from {at(site.line)}{caller}. Take that call out."
    cures = _FOR_TRANSFORMERS_HOOK if summary.method == TRANSFORMERS else _FOR_HOOK
    return cures.get(kind, "Do that work less often, or hand it to a background thread.")


def growing_lists(row: RankRow) -> str:
    """A sentence with a space before it, or nothing. Such a list need not be the cause."""
    lists = [f"`{name}`, now {length:,} long" for name, length in row.setup.growing.items()]
    return f" See whether it is {', or '.join(lists)}." if lists else ""


def syncs_in_update(summary: Summary) -> str:
    return by_framework(
        summary,
        trainer=".item() on a gradient norm, or in the optimizer's own code",
        loop="a GradScaler, which bfloat16 does not need, and .item() on a gradient norm",
    )


def usual_syncs(summary: Summary, place: str) -> str:
    """In that phase, or in a hook of that kind."""
    anywhere = ".item(), .cpu(), print(tensor), `if tensor` and " + by_framework(
        summary, trainer="self.log of a Python number", loop="logging a tensor"
    )
    usual = {
        TRANSFER: "memory that is not pinned, and .to() without non_blocking=True",
        FORWARD: f"{anywhere}, or indexing with a mask",
        OPTIMIZER: syncs_in_update(summary),
    }
    usual |= _TRANSFORMERS_SYNCS if summary.method == TRANSFORMERS else _SYNCS
    return usual.get(place, anywhere)


def describe_loaders(input: Input) -> str:
    described = dict.fromkeys(map(_as_call, input.loaders))
    subject = "loader is" if len(described) == 1 else "loaders are"
    return f"The {subject} {listed(described) if described else 'not known'}."


def _as_call(loader: LoaderSettings) -> str:
    (_, name), *settings = vars(loader).items()
    arguments = ", ".join(f"{key}={value}" for key, value in settings if value is not None)
    return f"{name}({arguments})" if arguments else name


def work_after_the_fetch(input: Input) -> str | None:
    """It is in data_time, but on the loop's own thread."""
    parts = ["the work of on_before_batch_transfer"] * input.has_before_transfer_hook
    parts += [f"any cast of floats for precision={input.cast_for!r}"] * bool(input.cast_for)
    return listed(parts) if parts else None
