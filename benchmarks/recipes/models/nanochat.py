"""A reimplementation of nanochat's model."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.recipes.models.base import Model
from benchmarks.recipes.models.transformers import attend

HEAD_SIZE = 128
GATE_CHANNELS = 12
SMEAR_CHANNELS = 24


def width_at(depth: int) -> int:
    """64 channels a layer, rounded up to whole heads."""
    return math.ceil(64 * depth / HEAD_SIZE) * HEAD_SIZE


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def _linear(fan_in: int, fan_out: int, low: float, high: float) -> nn.Linear:
    layer = nn.Linear(fan_in, fan_out, bias=False)
    nn.init.uniform_(layer.weight, low, high)
    return layer


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos + second * sin, second * cos - first * sin], -1)


class Block(nn.Module):
    def __init__(self, width: int, window: int | None, has_values: bool) -> None:
        super().__init__()
        bound = math.sqrt(3 / width)
        self.window = window
        self.q, self.k, self.v = (_linear(width, width, -bound, bound) for _ in range(3))
        self.out = _linear(width, width, 0, 0)
        self.up = _linear(width, 4 * width, -0.4 * bound, 0.4 * bound)
        self.down = _linear(4 * width, width, 0, 0)
        if has_values:
            self.value_gate = _linear(GATE_CHANNELS, width // HEAD_SIZE, 0, 0.02)

    def forward(self, x: Tensor, values: Tensor | None, angles: Tensor) -> Tensor:
        normed, heads = _norm(x), (-1, HEAD_SIZE)
        q, k, v = (layer(normed).unflatten(2, heads) for layer in (self.q, self.k, self.v))
        q, k = (1.2 * _norm(_rotated(each, angles)) for each in (q, k))
        if values is not None:
            gate = 3 * self.value_gate(normed[..., :GATE_CHANNELS]).sigmoid()
            v = v + gate[..., None] * values.unflatten(2, heads)
        mask = None
        if self.window is not None:
            mask = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-self.window)
        x = x + self.out(attend(q, k, v, causal=True, mask=mask))
        return x + self.down(self.up(_norm(x)).relu().square())


class Nanochat(Model):
    angles: Tensor

    def __init__(
        self, depth: int, vocabulary: int, context: int, window: int | None = None
    ) -> None:
        super().__init__()
        width = width_at(depth)
        with_values = range((depth - 1) % 2, depth, 2)
        sees_all = range(depth) if depth == 4 else (*range(3, depth, 4), depth - 1)
        self.embedding = nn.Embedding(vocabulary, width)
        self.value_embeddings = nn.ModuleDict(
            {str(i): nn.Embedding(vocabulary, width) for i in with_values}
        )
        self.blocks = nn.ModuleList(
            Block(width, None if i in sees_all else window or context // 4, i in with_values)
            for i in range(depth)
        )
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.stream_scales = nn.Parameter(torch.linspace(1.15, 1.05, depth))
        self.input_scales = nn.Parameter(torch.linspace(0.20, 0.05, depth))
        self.smear = nn.Parameter(torch.zeros(1))
        self.smear_gate = _linear(SMEAR_CHANNELS, 1, 0, 0.02)
        self.backout = nn.Parameter(torch.full((1,), 0.2))
        nn.init.normal_(self.embedding.weight, std=0.8)
        nn.init.normal_(self.head.weight, std=0.001)
        for table in self.value_embeddings.parameters():
            nn.init.uniform_(table, -math.sqrt(3 / width), math.sqrt(3 / width))
        frequencies = 100_000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.arange(context)[:, None, None] * frequencies
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = _norm(self.embedding(tokens))
        gate = self.smear * self.smear_gate(embedded[..., :SMEAR_CHANNELS]).sigmoid()
        x = start = embedded + gate * F.pad(embedded[:, :-1], (0, 0, 1, 0))
        for i, block in enumerate(self.blocks):
            values = None
            if str(i) in self.value_embeddings:
                values = self.value_embeddings[str(i)](tokens)
            x = self.stream_scales[i] * x + self.input_scales[i] * start
            x = block(x, values, self.angles[: tokens.shape[1]])
            if i == len(self.blocks) // 2:
                middle = x
        # 15 tanh(z / 15); dividing before the head spares a pass over the logits.
        return 15 * self.head(_norm(x - self.backout * middle) / 15).float().tanh()

    def role(self, name: str, param: Tensor) -> str:
        owner = name.partition(".")[0]
        if owner == "blocks":
            layer = name.split(".")[2]
            return {"up": "mlp_inputs", "value_gate": "value_gates"}.get(layer, "hidden")
        return "smear_and_backout" if owner.startswith(("smear", "backout")) else owner
