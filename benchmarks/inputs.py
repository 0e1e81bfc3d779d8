"""Lists of matrices that nothing was tuned for."""

import torch

from rgkernels.bench.workloads import CPU_WORKLOADS, Shape, workload

UNTUNED: dict[str, list[Shape]] = {
    **{
        f"{name}, off the tiles": [(m + 3, n - 5) for m, n in workload(name, torch.device("cpu"))]
        for name in CPU_WORKLOADS
    },
    "one 8x8": [(8, 8)],
    "one 32x32": [(32, 32)],
    "one 512x512": [(512, 512)],
    "200 of 16x16": [(16, 16)] * 200,
    "500 distinct small": [(8 + i % 25 * 3, 8 + i // 25 * 5) for i in range(500)],
    "LoRA, rank 8": [(8, 4096), (4096, 8)] * 16,
    "LoRA, rank 64": [(64, 4096), (4096, 64)] * 4,
    "96x30000": [(96, 30000)],
    "1600x1600": [(1600, 1600)],
    "4096x4096": [(4096, 4096)],
}
# Where a GPU is hard to fill, and where the size of tile matters most.
HARD_ON_A_GPU: dict[str, list[Shape]] = {
    "one 64x262144": [(64, 262144)],
    "two 50304x768": [(50304, 768)] * 2,
    "three 256x65536": [(256, 65536)] * 3,
    "2048 of 64x512": [(2048, 64, 512)],
    "1024 of 128x1024": [(1024, 128, 1024)],
    "512 of 192x192": [(512, 192, 192)],
    "256 of 320x1280": [(256, 320, 1280)],
    "256 of 512x512": [(256, 512, 512)],
    "128 of 2048x512": [(128, 2048, 512)],
}
