"""Runs that release 0.1.0 stopped halfway, and then finished. tests/data/release.pt holds both.

`python release.py FILE`, with that release installed, writes the file.
"""

import copy
import sys

import torch
from torch import nn

from rgkernels import optim

CASES = [(name, dtype) for name in optim.METHODS for dtype in ("float32", "bfloat16")]
CASES += [("Muon", "float16")]


def network(dtype):
    """That release took the last Linear for the head, and left the frozen layer out."""
    torch.manual_seed(0)
    model = nn.Module()
    model.table, model.head = nn.Embedding(4, 6), nn.Linear(6, 2)
    model.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
    model.blocks[0].requires_grad_(False)
    return model.to(getattr(torch, dtype))


def build(name, model):
    optimizer = optim.METHODS[name](optim.param_groups(model), lr=0.02)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            if param.requires_grad:
                param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        optimizer.step()
        scheduler.step()


def record(name, dtype):
    model = network(dtype)
    parts = model, *build(name, model)
    train(*parts, range(2))
    halfway = copy.deepcopy([part.state_dict() for part in parts])
    train(*parts, range(2, 4))
    return halfway, model.state_dict()


if __name__ == "__main__":
    torch.save({case: record(*case) for case in CASES}, sys.argv[1])
