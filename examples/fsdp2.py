"""FSDP2 shards the model. The optimizer needs no argument, and steps on whole matrices.

torchrun --nproc-per-node 2 examples/fsdp2.py
"""

import torch.distributed as dist
from task import join, network, train
from torch import nn
from torch.distributed.fsdp import fully_shard

from rgkernels.optim import Muon, param_groups

device = join()
model = network().to(device)
for layer in model:
    if isinstance(layer, nn.Linear):
        fully_shard(layer)
fully_shard(model)
optimizer = Muon(param_groups(model, adamw_lr=3e-3), lr=0.02)  # after sharding
train(model, optimizer, device)
dist.destroy_process_group()
