"""Other implementations of Muon, each set to do our work as fast as it can."""

from functools import partial
from importlib import metadata
from itertools import product
from typing import Any

import torch
from torch.nn import Parameter

from rgkernels.bench.batched import Batched, gram_newton_schulz
from rgkernels.bench.contestants import HYPERPARAMETERS, Contestant, eager, five_steps
from rgkernels.bench.plain import muon_gain, newton_schulz
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients

TORCH = "torch"
# The plain iteration in float32, for devices that only emulate bfloat16.
STAND_INS = ("torch-f32", "batched-f32", "compiled-f32")
PACKAGES = (
    "timm",
    "muon-optimizer",
    "heavyball",
    "emerging-optimizers",
    "dion",
    "gram-newton-schulz",
)


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def peers(
    device: torch.device, compile: bool, coefficients: Coefficients = DEFAULT_COEFFICIENTS
) -> dict[str, Contestant]:
    """Every peer that can run on `device`. Without `compile`, none calls `torch.compile`.

    One that cannot take the `coefficients` keeps its own, which cost it the same.
    """
    found = [
        Contestant(TORCH, lambda params: torch.optim.Muon(params, **HYPERPARAMETERS)),
        eager("Muon", torch.float32, "torch-f32"),
        *_batched_peers(device, compile, coefficients),
        *_packaged_peers(device, compile, coefficients),
    ]
    return {peer.name: peer for peer in found}


def _batched_peers(
    device: torch.device, compile: bool, coefficients: Coefficients
) -> list[Contestant]:
    found = []
    for compiled, gram, wide in product((False, True)[: 1 + compile], *[(False, True)] * 2):
        gram_on_gpu = gram and device.type != "cpu"
        if gram_on_gpu and wide:
            continue
        products = torch.float32 if wide else torch.float16 if gram_on_gpu else torch.bfloat16
        form = ["gram"] * gram + ["compiled"] * compiled or ["batched"]
        build = partial(
            Batched,
            polar=gram_newton_schulz if gram else newton_schulz,
            products=products,
            iteration=five_steps(coefficients),
            compile=compiled,
        )
        name = "-".join(form + ["f32"] * wide)
        found.append(Contestant(name, build, True, products, coefficients, gram))
    return found


def _packaged_peers(
    device: torch.device, compile: bool, coefficients: Coefficients
) -> list[Contestant]:
    def taking(name: str, build: Any, *arguments: Any, **fields: Any) -> Contestant:
        build = partial(build, *arguments, coefficients)
        return Contestant(name, build, coefficients=coefficients, **fields)

    found = [
        taking("timm", _timm),
        Contestant("muon-optimizer", _muon_optimizer, takes_stacks=True),
        Contestant("heavyball", partial(_heavyball, compile)),
        taking("emerging-optimizers", _emerging, False),
    ]
    if compile:  # it has no eager mode
        found.append(taking("dion", dion_muon, takes_stacks=True))
    if device.type == "cuda":
        found.append(taking("emerging-optimizers+syrk", _emerging, True))
    if device.type == "cuda" and compile:  # nor has this
        fields = {"takes_stacks": True, "products": torch.float16, "gram_form": True}
        found.append(taking("gram-newton-schulz", _gram_newton_schulz, **fields))
    return [peer for peer in found if installed_version(peer.name.partition("+")[0])]


def _timm(coefficients: Coefficients, params: list[Parameter]) -> Any:
    from timm.optim import Muon

    return Muon(
        [{"params": params, "use_muon": True}],  # or it gives thin matrices to AdamW
        nesterov=True,
        ns_coefficients=list(five_steps(coefficients).steps),
        safety_factor=five_steps(coefficients).margin,
        adjust_lr_fn="original",
        **HYPERPARAMETERS,
    )


def _muon_optimizer(params: list[Parameter]) -> Any:
    from muon import SingleDeviceMuon

    return SingleDeviceMuon(params, **HYPERPARAMETERS)


def _heavyball(compile: bool, params: list[Parameter]) -> Any:
    import heavyball

    heavyball.utils.compile_mode = "max-autotune-no-cudagraphs" if compile else None
    options = dict(HYPERPARAMETERS)
    return heavyball.Muon(params, betas=(options.pop("momentum"), 0.99), **options)


def _emerging(use_syrk: bool, coefficients: Coefficients, params: list[Parameter]) -> Any:
    from emerging_optimizers.orthogonalized_optimizers import Muon

    return Muon(
        params,
        nesterov=True,
        coefficient_type=coefficients if isinstance(coefficients, str) else "simple",
        scale_mode="shape_scaling",
        use_syrk=use_syrk,
        **HYPERPARAMETERS,
    )


def dion_muon(coefficients: Coefficients, params: list[Parameter], mesh: Any = None) -> Any:
    """Its five steps are Polar Express or a schedule of its own. `mesh` may be a process group."""
    from dion import Muon

    options = dict(HYPERPARAMETERS)
    return Muon(
        params,
        distributed_mesh=mesh,
        mu=options.pop("momentum"),
        nesterov=True,
        use_triton=params[0].is_cuda,
        use_polar_express=coefficients == "polar_express",
        **options,
    )


def _gram_newton_schulz(coefficients: Coefficients, params: list[Parameter]) -> Any:
    from gram_newton_schulz import Muon

    return Muon(
        params,
        adjust_lr=lambda lr, shape: lr * muon_gain(*shape[-2:]),
        ns_coefficients=list(five_steps(coefficients).steps),
        ns_use_kernels=installed_version("quack-kernels") is not None,
        gram_newton_schulz_restart_iterations=[2],
        **HYPERPARAMETERS,
    )
