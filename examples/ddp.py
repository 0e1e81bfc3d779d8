"""DDP averages the gradients, and the ranks share the polar steps.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import torch.distributed as dist
from task import join, network, train
from torch.nn.parallel import DistributedDataParallel

from rgkernels.optim import Muon, param_groups

device = join()
model = network().to(device)
optimizer = Muon(param_groups(model, adamw_lr=3e-3), lr=0.02, process_group=dist.group.WORLD)
train(DistributedDataParallel(model), optimizer, device)
dist.destroy_process_group()
