"""Times a plain DDP loop.

torchrun --standalone --nproc-per-node 2 examples/plain_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_cudatime import LoopTimer


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    points = torch.randn(8192, 256)
    dataset = TensorDataset(points, points[:, :10].argmax(1))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=128, sampler=sampler, pin_memory=device.type == "cuda")
    network = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
    model = DistributedDataParallel(network.to(device))
    optimizer = torch.optim.AdamW(model.parameters())

    with LoopTimer(model, dirpath="lightning_logs/plain_ddp") as timer:
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for batch in timer.wrap(loader):
                with timer.phase("transfer"):
                    inputs, labels = (part.to(device, non_blocking=True) for part in batch)
                with timer.phase("forward"):
                    loss = nn.functional.cross_entropy(model(inputs), labels)
                with timer.phase("backward"):
                    loss.backward()
                with timer.phase("optimizer"):
                    optimizer.step()
                    optimizer.zero_grad()
            times = timer.finish_epoch()  # On every rank
            if dist.get_rank() == 0:
                print(f"Epoch {epoch}: {times.get('train/iter_time')} s an iteration")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
