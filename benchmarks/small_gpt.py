"""Do bfloat16 momentum and `split_heads` change what a small GPT learns?

Run it as `python -m benchmarks.small_gpt`. It downloads nothing: the text is the language
reference that comes with Python, read as bytes.
"""

import argparse
import random
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from rgkernels.optim import Muon

ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    "bfloat16_momentum": {"momentum_dtype": torch.bfloat16},
    "split_heads": {"split_heads": True},
}
CONTEXT, BATCH = 128, 16


def texts() -> tuple[Tensor, Tensor]:
    """For training, and a tenth held out. Topics repeat paragraphs, which are kept only once."""
    paragraphs = sorted({part for text in topics.values() for part in text.split("\n\n")})
    random.Random(0).shuffle(paragraphs)
    tokens = torch.tensor(list("\n\n".join(paragraphs).encode()))
    held_out, training = tokens.tensor_split([len(tokens) // 10])
    return training, held_out


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def held_out_loss(options: dict[str, Any], seed: int, steps: int) -> float:
    """In nats a byte. A seed gives every arm the same start and the same batches."""
    training, held_out = texts()
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4}
    config = GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, use_cache=False)
    model = GPT2LMHeadModel(config).eval()  # which turns dropout off
    optimizer = Muon(model, lr=0.02, adamw_lr=3e-3, **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 2 * (1 - step / steps))
    )
    windows = training.unfold(0, CONTEXT + 1, 1)
    for starts in torch.randint(len(windows), (steps, BATCH)):
        loss_of(model, windows[starts]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    with torch.no_grad():
        return loss_of(model, held_out.unfold(0, CONTEXT + 1, CONTEXT)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"Python {sys.version.split()[0]}: {sum(map(len, texts())):,} bytes of text")
    for arm in args.arms:
        for seed in args.seeds:
            loss = held_out_loss(ARMS[arm], seed, args.steps)
            print(f"{arm}, seed {seed}: {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
