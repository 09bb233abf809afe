"""Runs the demo on two ranks, over NCCL if there is a card, and checks its summary."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from lightning_cudatime import Summary, load

DEMO = Path(__file__).resolve().parents[1] / "examples" / "byte_transformer.py"


def as_its_own_host(node: int) -> dict[str, str]:
    """NCCL refuses two ranks of one host on one card. They then share it in time slices."""
    return {"NCCL_HOSTID": f"node{node}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def run_demo(folder: str, nodes: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    torchrun += [
        f"--nproc-per-node={2 // nodes}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    with ExitStack() as stack:
        agents = []
        for node in range(nodes):
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            environment |= as_its_own_host(node) if nodes > 1 else {}
            command = [*torchrun, f"--node-rank={node}", DEMO]
            agents.append(
                stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment))
            )
            stack.callback(agents[-1].terminate)
        if any(agent.wait() for agent in agents):
            sys.exit("The demo has failed; its error is above.")


def failures_in(run: Summary) -> list[str]:
    """Other notes may tell of the machine, as that the job sped up when a neighbour ended."""
    return [note for note in run.notes if "has failed" in note]


def main() -> None:
    cards = torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as folder:
        run_demo(folder, nodes=1 if cards > 1 else 2)
        run = load(folder)
    train = run.stages["train"]
    backend = "nccl" if "cuda:nccl" in run.backend else "gloo"
    checks = {
        "The clock": (run.clock, "cuda" if cards else "host"),
        "The backend": (backend, "nccl" if cards else "gloo"),
        "Ranks": (len(run.ranks), 2),
        "Iterations": (train.iterations, 600),
        "Dropped iterations": (train.dropped, 0),
        "All waits are seen": (run.sees_all_waits, True),
        "The timer's failures": (failures_in(run), []),
    }
    if cards == 1:
        print("The ranks shared one card, so this shows that the job works, and not its speed.")
    for name, (found, wanted) in checks.items():
        print(f"{name}: {found}" + f", and should be {wanted}" * (found != wanted))
    sys.exit(any(found != wanted for found, wanted in checks.values()))


if __name__ == "__main__":
    main()
