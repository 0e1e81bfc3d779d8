"""An optimizer around another, which schedulers, scalers and trainers take for a whole one."""

from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer, StateDict

Closure = Callable[[], Any] | None

# Calls that change which weights the parameters hold, and take no step: those of schedule-free
# optimizers, and of EF21MuonSign.
_BASES_CALLS = ("train", "eval", "using_exact", "restore_exact")


def _forwarded(name: str) -> Any:
    """An attribute that is the base's. Loading a checkpoint replaces the objects."""
    return property(
        lambda self: getattr(self.base, name), lambda self, value: setattr(self.base, name, value)
    )


class OptimizerWrapper(Optimizer):
    """It has the groups and state of `base`, and hooks of its own.

    A subclass defines `_step`, `_save` and `_load`, which run between those hooks.
    """

    defaults = _forwarded("defaults")
    param_groups = _forwarded("param_groups")
    state = _forwarded("state")

    def __init__(self, base: Optimizer) -> None:
        self.base = base
        self.__setstate__({})  # the tables of hooks; Optimizer.__init__ would make new groups

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, hooks stay behind, and so does a scheduler's patch of `step`.
        return {k: v for k, v in vars(self).items() if not k.startswith(("_optimizer_", "step"))}

    def __getattr__(self, name: str) -> Any:
        """Trainers ask whether there is a `train`, so there is one only if the base has it."""
        if name in _BASES_CALLS:
            return getattr(self.base, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.base.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base.add_param_group(param_group)

    def step(self, closure: Closure = None) -> Any:
        """Take a step, and return what the base's returned."""
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks:
            return self._step_with_hooks(closure)
        return self._step(closure)

    # torch would wrap `step` in a profiler range, which alone is 5% of a small model's fused step.
    step.hooked = True  # type: ignore[attr-defined]

    @Optimizer.profile_hook_step
    def _step_with_hooks(self, closure: Closure = None) -> Any:
        return self._step(closure)

    def state_dict(self) -> StateDict:
        """The base's checkpoint, which also holds the wrapper's own state."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = self._save()
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume. A checkpoint of the base alone loads too, and leaves the wrapper as it is."""
        saved = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        self._load(saved)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _step(self, closure: Closure) -> Any:
        raise NotImplementedError

    def _save(self) -> StateDict:
        raise NotImplementedError

    def _load(self, saved: StateDict) -> None:
        raise NotImplementedError
