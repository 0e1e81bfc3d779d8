"""Hugging Face's `Trainer`, and the trainers of TRL."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from rgkernels.optim.callers import local_of_caller
from rgkernels.optim.methods import Muon
from rgkernels.optim.optimizer import MatrixOptimizer


def for_trainer(
    args: Any, method: type[MatrixOptimizer] = Muon, **options: Any
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The value for a trainer's `optimizer_cls_and_kwargs`.

    The trainer then builds the optimizer from the model that it will train, adapters included.
    Under `"match_rms_adamw"`, the hyperparameters of a tuned AdamW run carry over.

    Args:
        args: the `TrainingArguments`, which give the rate, the decay, and Adam's betas and epsilon.
        method: the optimizer's class.
        options: its keywords, which overrule those. `process_group` shares the work under DDP.
    """
    if not hasattr(args, "learning_rate"):
        raise TypeError(f"for_trainer takes the TrainingArguments, not a {type(args).__name__}")
    if not (isinstance(method, type) and issubclass(method, MatrixOptimizer)):
        raise TypeError(f"method must be a class of rgkernels.optim, such as Muon, not {method!r}")
    return partial(_build, args, method), options


def _build(args: Any, method: type[MatrixOptimizer], model: Any = None, /, **options: Any) -> Any:
    """transformers calls a factory with nothing, and then what that returns with the model."""
    if model is None:
        return partial(_build, args, method)
    if not isinstance(model, nn.Module):  # releases without factories pass groups of their own
        model = local_of_caller("create_optimizer", "opt_model") or model
    # Read only now, since a search for hyperparameters changes the arguments between trials.
    keywords = {
        "lr": args.learning_rate,
        "adjust_lr_fn": "match_rms_adamw",
        "weight_decay": args.weight_decay,
        "adamw_weight_decay": args.weight_decay,
        "adamw_betas": (args.adam_beta1, args.adam_beta2),
        "adamw_eps": args.adam_epsilon,
    } | options
    matches = keywords["adjust_lr_fn"] == "match_rms_adamw"
    keywords.setdefault("adamw_lr", keywords["lr"] if matches else args.learning_rate)
    return method(model, **keywords)
