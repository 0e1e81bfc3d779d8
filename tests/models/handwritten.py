"""Models as people write them, which declare nothing and give their heads no telling names.

`MODELS` has each one's builder, and the layers at its ends (model-labelled).
"""

from itertools import pairwise

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)


class Block(Net):
    pass


def mlp(*widths, last=()):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1], *last)


def numbered(*widths):
    return Net(**{f"fc{i}": nn.Linear(*pair) for i, pair in enumerate(pairwise(widths), 1)})


def conv(fan_in, fan_out):
    return nn.Sequential(nn.Conv2d(fan_in, fan_out, 3), nn.BatchNorm2d(fan_out), nn.ReLU())


def double(fan_in, fan_out):
    return Block(body=nn.Sequential(*conv(fan_in, fan_out), *conv(fan_out, fan_out)))


def unet(channels, classes):
    return Net(
        enc1=double(channels, 16),
        enc2=double(16, 32),
        middle=double(32, 64),
        up2=nn.ConvTranspose2d(64, 32, 2),
        dec2=double(64, 32),
        up1=nn.ConvTranspose2d(32, 16, 2),
        dec1=double(32, 16),
        last=nn.Conv2d(16, classes, 1),
    )


def block(width=32):
    return Block(
        norm=nn.LayerNorm(width),
        qkv=nn.Linear(width, 3 * width),
        proj=nn.Linear(width, width),
        fc1=nn.Linear(width, 2 * 40),
        fc2=nn.Linear(40, width),
    )


def blocks(count=3):
    return nn.ModuleList(block() for _ in range(count))


def routed_block():
    experts = nn.ModuleList(mlp(32, 64, 32) for _ in range(4))
    return Block(mix=nn.MultiheadAttention(32, 2), ffns=experts, gate=nn.Linear(32, 4))


def residual(fan_in, width):
    return Block(
        conv1=nn.Conv2d(fan_in, width, 3),
        bn1=nn.BatchNorm2d(width),
        conv2=nn.Conv2d(width, width, 3),
        bn2=nn.BatchNorm2d(width),
    )


def resnet(classes):
    stages = nn.Sequential(residual(16, 16), residual(16, 32), residual(32, 64))
    return Net(
        conv1=nn.Conv2d(3, 16, 3), bn1=nn.BatchNorm2d(16), body=stages, fc=nn.Linear(64, classes)
    )


def dense_block():
    layers = (Block(a=nn.Conv2d(16 + 12 * i, 48, 1), b=nn.Conv2d(48, 12, 3)) for i in range(3))
    return Net(first=nn.Conv2d(3, 16, 3), layers=nn.ModuleList(layers), fc=nn.Linear(52, 10))


def tower(tokens):
    return Block(table=nn.Embedding(tokens, 24), net=mlp(24, 48, 20))


def gpt(tokens):
    return Net(emb=nn.Embedding(tokens, 32), layers=blocks(), last=nn.Linear(32, tokens))


def atari():
    convolutions = [nn.Conv2d(4, 32, 8), nn.Conv2d(32, 64, 4), nn.Conv2d(64, 64, 3)]
    trunk = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU())
    return Net(trunk=trunk, pi=nn.Linear(512, 4), vf=nn.Linear(512, 1))


MODELS = {
    "one layer": (lambda: Net(fc=nn.Linear(8, 8)), "fc"),
    "mlp": (lambda: mlp(784, 256, 128, 10), "4"),
    "mlp by attributes": (lambda: numbered(784, 256, 128, 10), "fc3"),
    "mlp of equal widths": (lambda: numbered(64, 64, 64, 64, 10), "fc4"),
    "mlp as wide as its output": (lambda: mlp(20, 64, 64, 64), "4"),
    "mlp whose output widens": (lambda: numbered(8, 16, 32), "fc2"),
    "mlp that returns to a width": (lambda: mlp(20, 64, 128, 64), "4"),
    "mlp with a ReLU on its logits": (lambda: mlp(784, 512, 10, last=[nn.ReLU()]), "2"),
    "mlp in a list": (lambda: nn.ModuleList(mlp(20, 64, 64, 30)[::2]), "2"),
    "mlp of bare matrices": (lambda: Net(a=torch.empty(784, 256), b=torch.empty(256, 10)), "b"),
    "equal layers": (lambda: mlp(64, 64, 64, 64), ""),
    "trunk": (lambda: mlp(20, 64, 128, last=[nn.ReLU()]), ""),
    "two heads": (
        lambda: Net(a=nn.Linear(17, 64), pi=nn.Linear(64, 6), v=nn.Linear(64, 1)),
        "pi v",
    ),
    "actor and critic": (
        lambda: Net(actor=mlp(17, 64, 64, 6), critic=mlp(17, 64, 64, 1)),
        "actor.4 critic.4",
    ),
    "as many actions as observations": (
        lambda: Net(actor=numbered(12, 64, 64, 12), critic=numbered(12, 64, 64, 1)),
        "actor.fc3 critic.fc3",
    ),
    "twin critics": (
        lambda: Net(q1=numbered(23, 256, 256, 51), q2=numbered(23, 256, 256, 51)),
        "q1.fc3 q2.fc3",
    ),
    "atari": (atari, "trunk.0 pi vf"),
    "a head for each task": (
        lambda: Net(
            trunk=mlp(30, 64, 64, last=[nn.ReLU()]),
            tasks=nn.ModuleList(mlp(64, 32, classes) for classes in (5, 12, 100)),
        ),
        "tasks.0.2 tasks.1.2 tasks.2.2",
    ),
    "two towers": (lambda: Net(user=tower(100), item=tower(200)), "user.net.2 item.net.2"),
    "two branches, concatenated": (
        lambda: Net(
            a=nn.Linear(30, 48), b=nn.Linear(9, 20), c=nn.Linear(68, 32), d=nn.Linear(32, 7)
        ),
        "d",
    ),
    "autoencoder": (lambda: Net(f=mlp(784, 128, 32), decode=mlp(32, 128, 784)), "decode.2"),
    "autoencoder in one piece": (lambda: mlp(784, 128, 32, 128, 784), "6"),
    "autoencoder by attributes": (lambda: numbered(784, 128, 32, 128, 784), "fc4"),
    "sparse autoencoder": (lambda: Net(enc=nn.Linear(64, 512), dec=nn.Linear(512, 64)), "dec"),
    "variational autoencoder": (
        lambda: Net(
            fc1=nn.Linear(784, 400),
            fc21=nn.Linear(400, 20),
            fc22=nn.Linear(400, 20),
            fc3=nn.Linear(20, 400),
            fc4=nn.Linear(400, 784),
        ),
        "fc4",
    ),
    "convolutional autoencoder": (
        lambda: Net(
            down=nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3)),
            up=nn.Sequential(
                nn.ConvTranspose2d(32, 16, 3), nn.ReLU(), nn.ConvTranspose2d(16, 1, 3)
            ),
        ),
        "down.0 up.2",
    ),
    "u-net": (lambda: unet(3, 21), "enc1.body.0 last"),
    "u-net from pixels to pixels": (lambda: unet(3, 3), "enc1.body.0 last"),
    "u-net on 13 bands": (lambda: unet(13, 2), "enc1.body.0 last"),
    "cnn": (
        lambda: Net(
            conv1=nn.Conv2d(1, 32, 3),
            conv2=nn.Conv2d(32, 64, 3),
            fc1=nn.Linear(9216, 128),
            fc2=nn.Linear(128, 10),
        ),
        "conv1 fc2",
    ),
    "a convolution as the head": (
        lambda: nn.Sequential(conv(3, 16), conv(16, 32), nn.Conv2d(32, 10, 1), nn.Flatten()),
        "0.0 2",
    ),
    "resnet": (lambda: resnet(10), "conv1 fc"),
    "resnet with as many classes as channels": (lambda: resnet(32), "conv1 fc"),
    "later stage of a resnet": (lambda: nn.Sequential(residual(32, 64), residual(64, 128)), ""),
    "ensemble": (lambda: nn.ModuleList([resnet(10), resnet(10)]), "0.conv1 0.fc 1.conv1 1.fc"),
    "dense block": (dense_block, "first fc"),
    "generator": (
        lambda: Net(
            fc=nn.Linear(100, 128 * 7 * 7),
            up=nn.Sequential(conv(128, 128), conv(128, 64), nn.Conv2d(64, 3, 3), nn.Tanh()),
        ),
        "up.2",
    ),
    "spectrogram": (
        lambda: Net(a=nn.Conv1d(80, 128, 3), rnn=nn.GRU(128, 96), fc=nn.Linear(96, 29)),
        "a fc",
    ),
    "gpt": (lambda: gpt(100), "last"),
    "gpt with as many tokens as a hidden width": (lambda: gpt(40), "last"),
    "gpt with twice as many tokens as its width": (lambda: gpt(64), "last"),
    "first stage of a gpt": (lambda: Net(emb=nn.Embedding(100, 32), layers=blocks()), ""),
    "middle stage of a gpt": (lambda: nn.Sequential(*blocks()), ""),
    "a single block": (block, ""),
    "last stage of a gpt": (lambda: Net(layers=blocks(1), last=nn.Linear(32, 100)), "last"),
    "routers that come last": (lambda: nn.ModuleList(routed_block() for _ in range(2)), ""),
    "one mixture of experts": (
        lambda: Net(
            gate=nn.Linear(32, 4),
            experts=nn.ModuleList(mlp(32, 64, 32) for _ in range(4)),
            fc=nn.Linear(32, 10),
        ),
        "fc",
    ),
    "denoiser": (lambda: Net(a=nn.Linear(6, 32), layers=blocks(), z=nn.Linear(32, 6)), "z"),
    "torch's transformer": (lambda: nn.Transformer(32, 2, 2, 2, 64, batch_first=True), ""),
}
