"""No DDP: each rank keeps its own gradients, and the matrices travel at one bit an entry.

torchrun --nproc-per-node 2 examples/one_bit.py
"""

import torch.distributed as dist
from task import STEPS, join, network, train

from rgkernels.optim import EF21MuonSign, param_groups

device = join()
model = network().to(device)
optimizer = EF21MuonSign(
    param_groups(model, adamw_lr=3e-3), lr=0.02, process_group=dist.group.WORLD, gradients="local"
)
train(model, optimizer, device)
optimizer.restore_exact()  # on every rank, before the model is saved
if dist.get_rank() == 0:
    print(f"sent {optimizer.traffic.sent / STEPS:,.0f} bytes a step")
dist.destroy_process_group()
