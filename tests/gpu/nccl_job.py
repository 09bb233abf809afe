"""Run under torchrun by test_two_ranks.py, as two nodes of one rank each."""

import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import spinning
from jobs import hooks, make_trainer
from lightning_cudatime import CudaIterationTimer, LoopTimer, load
from saved_runs import wait_until
from spinning import DEVICE, HAS_CARD, Spins, batches

RANK = int(os.environ.get("RANK", "0"))
TWO_NODES = {"accelerator": DEVICE, "devices": 1, "num_nodes": 2, "use_distributed_sampler": False}


def ddp():
    timer = CudaIterationTimer(reduce_fx=("mean", "sum", "min", "max", "p50"))
    late = hooks(on_before_backward=lambda _: time.sleep(0.1 * RANK))
    trainer = make_trainer(timer, late, strategy="ddp", **TWO_NODES)
    trainer.fit(Spins(10, eval_ms=5), batches(12), batches(3 + RANK))
    return {
        "backend": dist.get_backend(),
        "ranks": [  # Without the first backward, which loads its kernels
            {name: times.device for name, times in row.stages["train"].steady.legs.items()}
            for row in timer.summary().ranks
        ],
        "metrics": {k: v.item() for k, v in trainer.callback_metrics.items() if "_step" not in k},
    }


def fsdp():
    timer, weights = CudaIterationTimer(), []
    for callback in (hooks(), timer):
        torch.manual_seed(0)
        model = Spins(10)
        make_trainer(callback, strategy="fsdp", **TWO_NODES).fit(model, batches(12))
        weights.append([shard.tolist() for shard in model.parameters()])
    return {"weights": weights, "summary": timer.summary().to_dict()}


def offloaded_weights():
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    with LoopTimer(torch.nn.Linear(1, 1), process_group=group) as timer:
        list(timer.wrap(range(3)))
    return timer.summary().clock


def hang_in(folder):
    """The finding on it, once this rank has saved that."""

    def hangs():
        is_saved = any(Path(folder).glob("*.hang.json")) and any(Path(folder).glob("*.gz"))
        return is_saved and [it for it in load(folder).findings if it.kind == "hang"]

    wait_until(hangs, 30)
    return vars(hangs()[0])


def own_code_after_batched_sends():
    folder, finding = f"sends-{RANK}", None
    out, back = torch.ones(4, device=DEVICE), torch.ones(4, device=DEVICE)
    exchange = [dist.P2POp(dist.isend, out, 1 - RANK), dist.P2POp(dist.irecv, back, 1 - RANK)]
    with LoopTimer(Spins(), device=DEVICE, dirpath=folder, hang_after=2) as timer:
        for step in timer.wrap(range(9)):
            for work in dist.batch_isend_irecv(exchange):
                work.wait()
            if (RANK, step) == (1, 5):
                finding = hang_in(folder)
            dist.all_reduce(out)
            out.sum().item()
    return finding


def different_collectives():
    """It never ends, so a thread ends the process."""

    def report_and_exit():
        play("different_collectives", lambda: hang_in(folder))
        wait_until(lambda: len(list(RESULTS.glob("different_collectives-*"))) == 2)
        os._exit(0)

    folder, groups = f"different-{RANK}", [dist.new_group(), dist.new_group()]
    numbers = torch.ones(4, device=DEVICE)
    calls = (
        lambda: dist.all_reduce(numbers, group=groups[0]),
        lambda: dist.broadcast(numbers, 0, group=groups[1]),
    )
    threading.Thread(target=report_and_exit).start()
    with LoopTimer(Spins(), device=DEVICE, dirpath=folder, hang_after=2) as timer:
        for step in timer.wrap(range(9)):
            for call in calls if step < 5 else [calls[RANK]]:
                call()
            numbers.sum().item()


def play(name, scenario):
    try:
        result = scenario()
    except Exception:  # noqa: BLE001
        result = {"error": traceback.format_exc()}
    (RESULTS / f"{name}-{RANK}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    RESULTS = Path(sys.argv[1])
    os.chdir(RESULTS)
    if not HAS_CARD:
        spinning.spin = lambda ms: time.sleep(ms / 1000)
    on_a_card = [fsdp, offloaded_weights] if HAS_CARD else []
    for scenario in [ddp, *on_a_card, own_code_after_batched_sends]:
        play(scenario.__name__, scenario)
    different_collectives()
