"""Parameter groups for a whole model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from rgkernels.optim.routing.router import Group, Router


def param_groups(
    model: nn.Module,
    *,
    adamw_lr: float | Tensor | None = None,
    adamw_betas: Sequence[float] = (0.9, 0.95),
    adamw_eps: float = 1e-8,
    adamw_weight_decay: float = 0.0,
    exclude: Iterable[str] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
    split_heads: bool = False,
) -> list[Group]:
    """Groups for a whole model, so that `Muon(param_groups(model), lr=0.02)` trains all of it.

    Hidden matrices and convolutions go to the method. Embeddings, output heads, the convolution
    that reads the input, depthwise convolutions and vectors go to AdamW. Frozen parameters are
    listed too, so they train as soon as they are unfrozen.

    Args:
        model: the model, which DDP, FSDP2, PEFT or `torch.compile` may have wrapped.
        adamw_lr: the learning rate of the AdamW groups; 3e-4 if None.
        adamw_betas: their betas.
        adamw_eps: their epsilon.
        adamw_weight_decay: the decay of the matrices among them. Vectors are not decayed.
        exclude: glob patterns of more names to send to AdamW.
        options: group keys for the names that match each glob pattern, as in
            `{"*.qkv.weight": {"split": 3}}`. Where patterns overlap, the later one wins.
        split_heads: orthogonalise each head of attention's query, key and value projections
            alone, and each half of a fused gate and up projection.

    Returns:
        The method's groups, then AdamW's for matrices, then AdamW's for vectors. None is empty,
        and each has a `name` of its own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes the model itself, not a {type(model).__name__}")
    router = Router(
        adamw_lr=adamw_lr,
        adamw_betas=adamw_betas,
        adamw_eps=adamw_eps,
        adamw_weight_decay=adamw_weight_decay,
        exclude=exclude,
        options=options,
        split_heads=split_heads,
    )
    if not (groups := router.model_groups(model)):
        raise ValueError(f"{type(model).__name__} has no floating-point parameter")
    return groups
