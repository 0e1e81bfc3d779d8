"""What the three examples share: a small network learns to label points as a random one does."""

import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

STEPS = 100


def join() -> torch.device:
    """Join the ranks that `torchrun` started, and return this one's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def network(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(128, 128), nn.GELU())]
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), *hidden, nn.Linear(128, 10))


def batches(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each rank draws its own points."""
    teacher = torch.randn(32, 10, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        points = torch.randn(64, 32, generator=generator)
        yield points.to(device), (points @ teacher).argmax(1).to(device)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    for step, (points, labels) in enumerate(batches(device), 1):
        loss = nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 25 == 0):
            print(f"step {step}: loss {loss.item():.3f}")
