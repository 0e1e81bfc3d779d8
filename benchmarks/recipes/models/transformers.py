"""The vision transformer and the one-block GPT."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.recipes.models.base import CLASSES, Model


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None = None) -> Tensor:
    """Attention over (batch, position, head, channel), with the heads joined again."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None)
    return mixed.transpose(1, 2).flatten(2)


class ViTBlock(nn.Module):
    def __init__(self, width: int, heads: int, drop_rate: float) -> None:
        super().__init__()
        self.heads, self.drop_rate = heads, drop_rate
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        x = x + self._dropped(self.out(attend(q, k, v, causal=False)))
        return x + self._dropped(self.down(F.gelu(self.up(self.mlp_norm(x)))))

    def _dropped(self, branch: Tensor) -> Tensor:
        """Stochastic depth: an image keeps or loses the whole branch."""
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_rate, self.training)


class ViT(Model):
    def __init__(self, channels: int, side: int, width: int = 192, depth: int = 6) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(channels, width, 4, stride=4)
        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, 1 + (side // 4) ** 2, width))
        self.blocks = nn.Sequential(
            *(ViTBlock(width, 3, drop_rate=0.1 * i / (depth - 1)) for i in range(depth))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, CLASSES)
        linears = [module for module in self.modules() if isinstance(module, nn.Linear)]
        for weight in (self.class_token, self.positions, *(layer.weight for layer in linears)):
            nn.init.trunc_normal_(weight, std=0.02)
        for layer in linears:
            nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embedding(images).flatten(2).mT
        x = torch.cat([self.class_token.expand(len(images), -1, -1), patches], 1) + self.positions
        return self.head(self.norm(self.blocks(x)[:, 0]))


class NanoGPT(Model):
    def __init__(self, vocabulary: int, context: int, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.position_embedding = nn.Embedding(context, width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        self.attention_norm, self.mlp_norm, self.norm = (
            nn.LayerNorm(width, bias=False) for _ in range(3)
        )
        for name, param in self.named_parameters():
            if param.ndim == 2:
                is_output = name in ("out.weight", "down.weight")
                nn.init.normal_(param, std=0.02 / 2**0.5 if is_output else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position_embedding.weight[: tokens.shape[1]]
        one_head = self.attention_norm(x).unsqueeze(2)
        x = x + self.out(attend(self.q(one_head), self.k(one_head), self.v(one_head), causal=True))
        x = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return F.linear(self.norm(x), self.embedding.weight)
