"""The seven recipes. Their constants differ on purpose.

Changing one changes the runs' fingerprints, so migration.py must then give stored runs the old one.
docs/recipe-results.md has the sources of the published accuracies.
"""

from benchmarks.recipes.arms import adamw, muon, plain_method, sgd, with_trace_log
from benchmarks.recipes.config import Arm, Settings
from benchmarks.recipes.nanochat import VOCABULARY, NanochatRecipe
from benchmarks.recipes.recipe import Recipe

MNIST_MLP3 = Recipe(
    "mnist-mlp3",
    Settings("mlp3", "mnist", batch=128, epochs=30, clip=1.0),
    seeds=(1337, 2027, 31415),
    arms={
        "sgd_momentum": sgd(0.05, 5e-4, decay=1e-4, warmup_epochs=2),
        "adamw": adamw(1e-3, 1e-5, beta2=0.999, decay=0.01, warmup_epochs=1),
        "sgd_momentum_muon": muon(warmup_epochs=2),
    },
    published={"sgd_momentum": 98.4, "adamw": 98.5, "sgd_momentum_muon": 98.6},
)

_CONTROL = adamw(1e-3, 1e-3, beta2=0.999, decay=0.01)
MNIST_TRACE_LOG = Recipe(
    "mnist-trace-log",
    Settings("mlp3", "mnist", batch=128, epochs=20, schedule="constant", clip=1.0),
    seeds=(1337,),
    arms={"adamw": _CONTROL, "TraceLogRG": with_trace_log(_CONTROL)},
)

CIFAR_VIT = Recipe(
    "cifar-vit",
    Settings(
        "vit",
        "cifar10",
        batch=128,
        epochs=300,
        schedule="cosine_by_epoch",
        clip=1.0,
        label_smoothing=0.1,
        augmentation="strong",
        cifar_deviation=(0.2470, 0.2435, 0.2616),
    ),
    seeds=(17, 29, 43),
    arms={
        "sgd_momentum": sgd(0.1, 0.001, decay=5e-4, warmup_epochs=5),
        "adamw": adamw(1.25e-4, 1e-5, beta2=0.999, decay=0.05, warmup_epochs=5),
        "sgd_momentum_muon": muon(warmup_epochs=5),
    },
)

NANOGPT = Recipe(
    "nanogpt",
    Settings(
        "nanogpt",
        "fineweb-edu",
        batch=32,
        micro_batch=8,
        steps=1221,
        eval_every=250,
        eval_size=256,
        context=256,
        tokenizer="openai-community/gpt2",
        vocabulary=50_257,
        rows="windows",
        train_tokens=10_000_000,
        held_out_tokens=1_000_000,
    ),
    seeds=(1337, 2027, 4099),
    arms={
        "sgd_momentum": sgd(0.05, 0.005, decay=0.01, warmup_fraction=0.10),
        "adamw": adamw(6e-4, 6e-5, beta2=0.95, decay=0.1, warmup_fraction=0.01),
        "sgd_momentum_muon": muon(warmup_fraction=0.05),
    },
)

NANOCHAT = NanochatRecipe(
    "nanochat",
    Settings(
        "d12",
        "climbmix",
        batch=256,
        micro_batch=4,
        steps=2520,
        eval_every=250,
        eval_size=256,
        schedule="nanochat",
        context=2048,
        vocabulary=VOCABULARY,
        rows="best_fit",
        held_out_tokens=4_000_000,
    ),
    seeds=(17, 29, 43),
    arms={"NorMuon": Arm("NorMuon", {})},  # its groups depend on the size
    version="92d63d4e8bb4df75c3b71618f31ddde2378b2bcd",
)

# method: rate, published test accuracy
_CENTRALIZED = {
    "SignMuon": (0.02, 94.60),
    "Muon": (0.1, 94.35),
    "EF21SignMuon": (0.02, 94.31),
    "EF21MuonUSign": (0.05, 94.14),
    "EF21MuonSign": (0.005, 94.04),
    "MuonUSign": (0.02, 93.98),
    "SignSGD": (0.002, 93.37),
    "MuonSign": (0.1, 93.31),
}
_FEDERATED = {
    "SignMuon": (0.1, 85.72),
    "Muon": (0.1, 85.98),
    "EF21SignMuon": (0.02, 84.71),
    "EF21MuonUSign": (0.01, 83.56),
    "EF21MuonSign": (0.05, 83.99),
    "MuonUSign": (0.05, 84.56),
    "SignSGD": (0.01, 81.44),
    "MuonSign": (0.02, 82.94),
}
_CONVNET_DEVIATION = (0.2023, 0.1994, 0.2010)

CIFAR_RESNET = Recipe(
    "cifar-resnet",
    Settings(
        "resnet18",
        "cifar10",
        batch=128,
        epochs=75,
        schedule="annealing_by_epoch",
        augmentation="crop_flip",
        cifar_deviation=_CONVNET_DEVIATION,
    ),
    seeds=(0, 1, 2),
    arms={name: plain_method(name, lr) for name, (lr, _) in _CENTRALIZED.items()},
    other_models=("resnet9", "cnn2"),
    published={name: accuracy for name, (_, accuracy) in _CENTRALIZED.items()},
)

FEDERATED = Recipe(
    "federated",
    Settings(
        "cnn2",
        "cifar10",
        batch=3 * 64,
        micro_batch=64,
        steps=2000,
        eval_every=100,
        schedule="annealing",
        augmentation="crop_flip",
        cifar_deviation=_CONVNET_DEVIATION,
        clients=11,
        shards="equal",
    ),
    seeds=(0, 1, 2, 3, 4),
    arms={name: plain_method(name, lr) for name, (lr, _) in _FEDERATED.items()},
    published={name: accuracy for name, (_, accuracy) in _FEDERATED.items()},
)

RECIPES = {
    recipe.name: recipe
    for recipe in (
        MNIST_MLP3,
        MNIST_TRACE_LOG,
        CIFAR_VIT,
        NANOGPT,
        NANOCHAT,
        CIFAR_RESNET,
        FEDERATED,
    )
}
