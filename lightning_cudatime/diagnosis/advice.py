"""The change that each cause calls for, in a newcomer's words."""

from __future__ import annotations

from dataclasses import asdict
from typing import Final, NamedTuple

from lightning_cudatime.diagnosis import causes, legs
from lightning_cudatime.diagnosis.causes import Cause
from lightning_cudatime.summary import (
    USERS_CODE,
    Input,
    LoaderSettings,
    PayerKind,
    StepSettings,
    Summary,
)
from lightning_cudatime.words import counted, duration, listed


class Wording(NamedTuple):
    """What is put differently for a Trainer and for a loop of the user's own."""

    loop: str
    for_loop: str
    augmentation: str
    transfer: str
    accumulation: str
    compression: str
    last_sync: str
    in_update: str
    no_tuning: str
    for_validation: str


_FOR_TRAINER = Wording(
    loop="Lightning's loop",
    for_loop="Drop the callbacks that you can do without, or use larger batches.",
    augmentation="on_after_batch_transfer",
    transfer="transfer_batch_to_device",
    accumulation="Trainer(accumulate_grad_batches=...)",
    compression="DDPStrategy(ddp_comm_hook=bf16_compress_hook)",
    last_sync="self.log of a Python number",
    in_update=".item() on a gradient norm, or in the optimizer's own code",
    no_tuning="Trainer(benchmark=False)",
    for_validation="Validate on less, with limit_val_batches, or less often, with "
    "val_check_interval or check_val_every_n_epoch.",
)
_FOR_OWN_LOOP = Wording(
    loop="The code outside the phase blocks",
    for_loop="Do that work less often. To see which part it is, put each in a region(...).",
    augmentation="The augment block",
    transfer="the transfer block",
    accumulation="gradient accumulation under no_sync()",
    compression="register_comm_hook(None, bf16_compress_hook)",
    last_sync="logging a tensor",
    in_update="a GradScaler, which bfloat16 does not need, and .item() on a gradient norm",
    no_tuning="torch.backends.cudnn.benchmark = False",
    for_validation="Validate on fewer batches, or less often.",
)


def wording(summary: Summary) -> Wording:
    return _FOR_OWN_LOOP if summary.method == "loop" else _FOR_TRAINER


FOR_AUGMENTATION: Final = "Make it cheaper, or move it into the dataset, where workers hide it."
FOR_CROWDED_CORES: Final = (
    "The ranks often wait for a free core: give the job more cores, or fewer threads and workers."
)

FOR_SLOW_HOST: Final = "Look for Python work that only this rank does, and check its host's load."
FOR_PINNING: Final = (
    "The workers keep up, but their batches queue for the one thread that pins them, so more "
    "would not help. Give it less to do: fewer bytes, such as images as uint8, in a few large "
    "tensors. Or try pin_memory=False."
)
FOR_LAUNCHES: Final = (
    "Use larger batches, which cost no more launches, or else launch less with torch.compile or "
    "CUDA graphs (mode='reduce-overhead'). Python's own work in the step, or a sync in the middle "
    "of a pass, has the same effect."
)
FOR_GAPS: Final = (
    "So either its kernels are too small to fill it, which larger batches or torch.compile would "
    "cure, or the step copies memory, as in offloading, or waits for a copy on another stream."
)
FOR_SMALL_KERNELS: Final = (
    "If it launches one for each parameter, as an EMA does, those fill the launch queue: work on "
    "all tensors at once with a foreach operation, such as torch._foreach_lerp_. If it reads from "
    "the GPU instead, and goes on on the host, do that less often or on a background thread."
)
FOR_A_FULL_QUEUE: Final = (
    "Over 1,000 small kernels, as of an EMA, fill the launch queue and look the same: use foreach "
    "operations for those."
)
FOR_PAGEABLE: Final = "Pin the batches, with pin_memory=True in the DataLoader."
FOR_SCALER: Final = (
    "The gradient scaler of precision='16-mixed' reads from the GPU before each update. Use "
    "'bf16-mixed', or an optimizer with fused=True, which checks on the GPU."
)

_FOR_THROTTLE: Final[dict[str | None, str]] = {
    "heat": "Check its cooling, or move the job off it.",
    "power_brake": "Check the machine's power supply, or move the job off it.",
    "hardware_slowdown": "Check its cooling and power supply, or move the job off it.",
    "power_cap": "Compare its power limit with the others', in nvidia-smi -q -d POWER.",
    None: "See whether its clocks were locked, in nvidia-smi -q -d CLOCK, or move the job off it.",
}
_FOR_HOOK: Final[dict[PayerKind | None, str]] = {
    "progress_bar": "Raise the bar's refresh_rate, or set Trainer(enable_progress_bar=False).",
    "checkpoint": "Save less often. If the disk is slow, the AsyncCheckpointIO plugin hides it.",
    "logger": "Log less often, with a higher Trainer(log_every_n_steps=...). The timer writes a "
    "row of its own beside each of yours, unless it has on_step=False.",
    "garbage_collection": "Call gc.freeze() once the model and the dataset are built.",
}
_FOR_OWN_CODE: Final = "Do that work less often, or hand it to a background thread."

_MOST_KEYS: Final = 4
_SYNC_FINDER: Final = "torch.cuda.set_sync_debug_mode('warn')"
_IN_ANY_CODE: Final = ".item(), .cpu(), print(tensor), `if tensor`"
_SYNCS_IN_HOOK: Final[dict[PayerKind | None, str]] = {
    "progress_bar": "values logged with prog_bar=True, of which only prog_bar=False rids a step",
    "logger": "a low Trainer(log_every_n_steps=...), and values logged with prog_bar=True",
}


def name_of(kind: PayerKind | None, name: str) -> str:
    return f"checkpointing by {name}" if kind == "checkpoint" else name


def describe_loaders(input: Input) -> str:
    described = dict.fromkeys(map(_as_call, input.loaders))
    subject = "loader is" if len(described) == 1 else "loaders are"
    return f"The {subject} {listed(described) if described else 'not known'}."


def _as_call(loader: LoaderSettings) -> str:
    (_, name), *settings = asdict(loader).items()
    arguments = ", ".join(f"{key}={value}" for key, value in settings if value is not None)
    return f"{name}({arguments})" if arguments else name


def for_workers(input: Input, batch_time: float, needed: int, cores: float) -> str:
    has_setting = any(loader.num_workers is not None for loader in input.loaders)
    change = f"{'set' if has_setting else 'use a DataLoader with'} num_workers={needed}"
    has = f"the job has {cores:g} core{'s' * (cores != 1)} for each device"
    text = f"A batch takes {duration(batch_time)}, so {counted(needed, 'worker')} would keep up"
    if needed <= max(cores - 1, 1):
        text += f", and {has}: {change}."
    else:
        text += (
            f", but {has}, training included. If loading mostly waits for storage, {change} "
            "all the same. If it computes, ask for more cores or make each sample cheaper."
        )
    if (work := _work_after_the_fetch(input)) and not input.workers:
        text += f" Workers hide {work} only if that moves into the collate_fn."
    return text


def for_handover(input: Input) -> str:
    text = "The workers keep up, so more would not help."
    if work := _work_after_the_fetch(input):
        return f"{text} Move {work} into the collate_fn."
    return (
        f"{text} The time goes into taking their batch over: collate it into a few large tensors, "
        "not many small ones or Python objects."
    )


def _work_after_the_fetch(input: Input) -> str | None:
    """It is in data_time, but on the loop's own thread."""
    parts = ["the work of on_before_batch_transfer"] * input.has_before_transfer_hook
    parts += [f"any cast of floats for precision={input.cast_for!r}"] * bool(input.cast_for)
    return listed(parts) if parts else None


def for_transfer(summary: Summary, input: Input) -> str:
    if summary.clock != "cuda":
        return f"Look at what {wording(summary).transfer} does, and send less."
    if input.pinned:
        return (
            "Send fewer bytes, such as images as uint8 that the GPU converts, or copy the next "
            "batch on a stream of its own."
        )
    if not (input.loaders and all(loader.pin_memory for loader in input.loaders)):
        return "Set pin_memory=True in the DataLoader."
    if work := _work_after_the_fetch(input):
        return f"The loader pins, but a later copy is not pinned: move {work} into the collate_fn."
    return "The loader cannot pin this kind of batch. Give its class a pin_memory method."


def for_hook(kind: PayerKind | None) -> str:
    return _FOR_HOOK.get(kind, _FOR_OWN_CODE)


def for_sync(summary: Summary, leg: str, hook: PayerKind | None, place: str) -> str:
    words = wording(summary)
    anywhere = f"{_IN_ANY_CODE} and {words.last_sync}"
    in_legs = {
        legs.TRANSFER: "memory that is not pinned, and .to() without non_blocking=True",
        legs.FORWARD: f"{anywhere}, or indexing with a mask",
        legs.OPTIMIZER: words.in_update,
    }
    usual = _SYNCS_IN_HOOK.get(hook, anywhere) if hook else in_legs.get(leg, anywhere)
    text = f"Drop the sync in {place}. The usual causes there are {usual}. {_SYNC_FINDER} shows "
    if hook in USERS_CODE or leg == legs.OPTIMIZER:
        return f"{text}the line. {FOR_A_FULL_QUEUE}"
    return f"{text}the line; if it shows none, the host is slow there by itself."


def for_bar_values(keys: list[str]) -> str:
    names = listed([*map(repr, keys[:_MOST_KEYS]), *["the others"] * (len(keys) > _MOST_KEYS)])
    return (
        f"Log {names} with prog_bar=False. Lightning reads such a value from the GPU in every "
        "step, whatever the bar's refresh_rate, and also without a bar."
    )


def for_update(summary: Summary, step: StepSettings) -> str:
    cure = "Give it foreach=True or fused=True"
    queue = "a few kernels for each parameter, which fill the launch queue"
    if step.scaler_syncs:
        return (
            f"It has foreach=False, and so launches {queue}. The gradient scaler also reads from "
            "the GPU there. Give the optimizer fused=True, which cures both."
        )
    if step.optimizer_is_batched is False:
        return f"It has foreach=False, and so launches {queue}. {cure}."
    return (
        f"Most likely it launches {queue}. {cure}, or use one that has those. A sync looks the "
        f"same, and {_SYNC_FINDER} would show it: the usual causes are "
        f"{wording(summary).in_update}."
    )


def for_throttle(reason: str | None) -> str:
    return _FOR_THROTTLE[reason]


def for_no_lead(leg: str) -> str:
    return (
        f"The host gets no head start in {leg}, so either it waits for the GPU there, which "
        f"{_SYNC_FINDER} would show, or the GPU waits for it, which larger batches would cure."
    )


def for_exchange(summary: Summary) -> str:
    words = wording(summary)
    compress = f", or half as much with {words.compression}" * (summary.clock == "cuda")
    return f"Exchange less often with {words.accumulation}{compress}."


def for_stall(leg: str, hook: PayerKind | None) -> str:
    if hook:
        return for_hook(hook)
    if leg == legs.DATA:
        return "Prefetch enough batches to outlast a stall: num_workers times prefetch_factor."
    if leg in legs.WAITS:
        return "No rank was late, so look at the network at those steps, with NCCL_DEBUG=INFO."
    return (
        "Look at what is special there: a new input shape, which is compiled or tuned "
        "again, or work that is done every so many steps."
    )


def for_straggler(leg: str) -> str:
    if leg == legs.DATA:
        return "Check that host's storage and free cores, and what its share of the data holds."
    if leg == legs.TRANSFER:
        return "Check that device's PCIe link, and that the rank runs on the cores nearest to it."
    return (
        "Check whether its batches are larger than the others', and whether its device is "
        "throttled or shared. If it is the hardware, move the job off it."
    )


def for_imbalance(cause: Cause) -> str:
    if cause == causes.INPUT:
        return "Give the DataLoader workers (num_workers), which fetch ahead and even that out."
    if cause == causes.IMBALANCE:
        return "Give all ranks the same work in each step, as by batching samples of like length."
    return "Take that work out of the iteration, or hand it to a background thread."
