"""The guard's probes.

Triton runs at the real size, beside the library engine. The CUDA kernels run on a small input, and
the fallback on a copy on the CPU. A sign turns a rounding error into a wrong answer, so those
inputs keep every sign far from a tie.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from rgkernels.backends import fallback
from rgkernels.backends.cuda import unguarded
from rgkernels.backends.cuda.engine_rule import LIBRARY, Policy
from rgkernels.backends.cuda.families import Family, family_of
from rgkernels.backends.cuda.iterate import iterate
from rgkernels.backends.cuda.workspace import Pile, place_slots, place_stacks
from rgkernels.backends.float16 import UNIT, stretches
from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.correction import Correction, Layer, Record
from rgkernels.core.iteration import Iteration
from rgkernels.core.layout import Layout
from rgkernels.core.operands import COMPUTE_DTYPE, Settings, Slot, Stage, Stages
from rgkernels.core.plans import steps_of

# Several blocks of whole octets; then a stack, with strided parts whose rows are not aligned.
_LAYOUTS = (
    Layout(1, 72, 136, (72,), (1.25,)),
    Layout(2, 11, 41, (34, 7), (1.0, 0.75), transposed=True),
)
# Normalises and no more, so that the stages around polar can be checked entry by entry.
_NO_STEPS = Iteration((), 1.01, 1e-7, "float32")
_NO_TRITON = Policy(_NO_STEPS, None)
# Of an entry's error over the tensor's largest entry: a few roundings in the dtype.
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_ENGINE_TOLERANCE = 0.03


class Mismatch(ArithmeticError):
    """A kernel's result is not what it was compared with."""


def prepare(device: torch.device, stages: Stages, moves: bool, *dtypes: Any) -> None:
    for slots, settings in _cases(stages, moves, dtypes):
        _check("prepare", device, slots, settings)


def apply(device: torch.device, stages: Stages, moves: bool, *dtypes: Any) -> None:
    for slots, settings in _cases(stages, moves, dtypes):
        spent = [slot.direction for slot in slots]
        _check("apply", device, slots, settings, through=dtypes[:1], ignore=spent)


def step(device: torch.device, stages: Stages, moves: bool, *dtypes: Any) -> None:
    through = (dtypes[0], torch.float16) if stages.polar else dtypes[:1]
    for slots, settings in _cases(stages, moves, dtypes):
        slots = [replace(slot, direction=None) for slot in slots]
        _check(
            "step", device, slots, settings, through=through, places=place_slots(slots, _NO_TRITON)
        )


def normalization(device: torch.device, dtype: torch.dtype) -> None:
    inputs = _Inputs()
    stacks = [inputs.eighths(dtype, layout.batch, layout.rows, layout.cols) for layout in _LAYOUTS]
    targets = [torch.zeros_like(stack) for stack in stacks]
    iteration = _NO_STEPS._replace(eps=50.0)  # which only the first stack's norm exceeds
    places = place_stacks(stacks, Policy(iteration, None))
    _check("polar", device, stacks, targets, iteration, through=[torch.float16], places=places)


def triton_family(
    device: torch.device, family: Family, piles: Sequence[Pile], policy: Policy
) -> None:
    """On made-up matrices, since real ones may be zero, or too ill-conditioned to compare.

    Each stretch of the plan starts afresh. A long schedule amplifies rounding errors until two
    sound engines disagree.
    """
    generator = torch.Generator(device).manual_seed(0)

    def gaussian(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    def made_up(batch: int, rows: int, cols: int) -> Tensor:
        """Noise under a few large singular values, on which every term tells."""
        y = gaussian(batch, rows, cols).baddbmm_(gaussian(batch, rows, 3), gaussian(batch, 3, cols))
        return y.mul_(0.5 * UNIT / y.norm(dim=(1, 2), keepdim=True)).half()

    def results(family: Family, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
        owed = [stack.new_ones(len(stack), dtype=torch.float32) for stack in stacks]
        spares = [torch.full_like(stack, torch.nan) for stack in stacks]
        return iterate(family, stacks, spares, owed, policy)

    for stretch in dict.fromkeys(stretches(family.plan)):
        inputs = [made_up(*pile[2:]) for pile in piles]
        iteration = policy.iteration._replace(steps=tuple(steps_of(*stretch)))
        trusted = results(family_of(piles[0][3:], LIBRARY, iteration), [*map(torch.clone, inputs)])
        ours = results(family._replace(plan=stretch), inputs)
        for result, expected in zip(ours, trusted, strict=True):
            error, peak = result.sub_(expected).abs_().max(), expected.abs().max()
            if not error <= _ENGINE_TOLERANCE * peak:
                raise Mismatch(f"it is off by {error:.2g} in values of up to {peak:.2g}")


def adamw_step(device: torch.device, dtype: torch.dtype) -> None:
    inputs, slots = _Inputs(), []
    for size, amsgrad in ((9001, False), (13, True)):
        param, grad = (inputs.eighths(dtype, size) for _ in range(2))
        mean, square, peak = (inputs.eighths(torch.float32, size).abs() + 0.125 for _ in range(3))
        step = mean.new_tensor(3.0)
        slots.append(AdamWSlot(1, param, grad, mean, square, step, peak if amsgrad else None, True))
    for lr in (0.5, mean.new_tensor(0.25)):
        _check(
            "adamw_step", device, slots, AdamWSettings(lr, 0.5, 0.75, 1e-8, 0.5), through=[dtype]
        )


def ef21_update(device: torch.device, dtype: torch.dtype, target_dtype: torch.dtype) -> None:
    inputs = _Inputs()
    shapes = [(layout.batch, layout.rows, layout.cols) for layout in _LAYOUTS]
    estimators = [inputs.estimator(dtype, *shape) for shape in shapes]
    _check("ef21_update", device, estimators, [inputs.eighths(target_dtype, *s) for s in shapes])


def signs(device: torch.device, dtype: torch.dtype) -> None:
    inputs = _Inputs()
    values = [inputs.eighths(dtype, size) for size in (9001, 13)]
    bits = [torch.zeros((len(v) + 7) // 8, dtype=torch.uint8, device="cpu") for v in values]
    scales = [v.new_zeros((), dtype=COMPUTE_DTYPE[dtype]) for v in values]
    _check("pack_signs", device, values, bits, scales, [1, 0xFEDCBA98])
    _check("unpack_signs", device, bits, scales, values)


def tallies(device: torch.device, dtype: torch.dtype) -> None:
    inputs = _Inputs()
    targets = [inputs.eighths(dtype, size) for size in (9001, 13)]
    ballots = [inputs.choice(range(256), torch.uint8, 5, (len(t) + 7) // 8) for t in targets]
    scales = [targets[0].new_tensor([1.0, 0.5, 0.0, 2.0, 0.25])] * 2  # the abstainer allows ties
    bits = [torch.zeros_like(rows[0]) for rows in ballots]
    _check("vote_signs", device, ballots, scales, bits, [1, 0xFEDCBA98])
    _check("add_signs", device, ballots, scales, targets)


def trace_log_project(device: torch.device, dtype: torch.dtype) -> None:
    inputs = _Inputs()
    layers = []
    for layout in _LAYOUTS:
        before, step = (inputs.eighths(dtype, layout.rows, layout.cols) for _ in range(2))
        normal = (step - before).to(COMPUTE_DTYPE[dtype])
        record = torch.ones(len(Record._fields), dtype=torch.float64, device="cpu")
        layers.append(Layer(before, 3, before + step, 0xFEDCBA98, normal, record))
    _check("trace_log_project", device, layers, Correction("tracking"), through=[dtype])


class _Inputs:
    """Random tensors on the CPU, which leave the global generator and defaults alone."""

    def __init__(self) -> None:
        self.generator = torch.Generator("cpu").manual_seed(0)

    def eighths(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Values in [-1, 1] on which the momentum's arithmetic is exact."""
        return torch.randint(-8, 9, shape, generator=self.generator, device="cpu").to(dtype) / 8

    def choice(self, values: Sequence[float], dtype: torch.dtype, *shape: int) -> Tensor:
        picks = torch.randint(len(values), shape, generator=self.generator, device="cpu")
        return torch.tensor(values, dtype=dtype, device="cpu")[picks]

    def estimator(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Mostly nearer to zero than any target but zero, and else beyond every target."""
        return self.choice([-(2**-20), 2**-20] * 4 + [-1.5, 1.5], dtype, *shape)

    def slot(self, index: int, stages: Stages, dtypes: tuple[Any, ...]) -> Slot:
        layout = _LAYOUTS[index]
        shape, dtype = (layout.batch, layout.rows, layout.cols), COMPUTE_DTYPE[dtypes[0]]
        param, grad = (self.eighths(each, *shape) for each in dtypes[:2])
        momentum = dtypes[2] and self.eighths(dtypes[2], *shape)
        slot = Slot(layout, index, param / 16, grad, momentum, origin=5)
        slot.direction = self.eighths(dtype, *shape)
        if Stage.EF21 in (stages.before, stages.after):
            slot.estimator = self.estimator(dtype, *shape)
        if stages.downlink:
            slot.residual = self.choice([-2.5, -1.0, 1.0, 2.5], dtype, *shape)
        if stages.after == Stage.NEURONS:
            slot.second_moment = self.choice([1e-4, 3e-4], dtype, layout.batch, sum(layout.neurons))
        if dtype != param.dtype:
            slot.step = torch.tensor(3, device="cpu")
        return slot


def _cases(
    stages: Stages, moves: bool, dtypes: tuple[Any, ...]
) -> Iterator[tuple[list[Slot], Settings]]:
    """Fresh slots, with settings that between them take every branch."""
    plain = Settings(
        stages, _NO_STEPS, 0.25, weight_decay=0.25, momentum=0.5, beta2=0.5, seed=7, moves=moves
    )
    lr = torch.tensor(0.25, dtype=torch.float32, device="cpu")
    options = plain._replace(lr=lr, nesterov=True, cautious=True, renormalize=True)
    for settings in (plain, options, plain._replace(coupled=True)):
        inputs = _Inputs()
        yield [inputs.slot(index, stages, dtypes) for index in range(len(_LAYOUTS))], settings


def _check(
    op: str,
    device: torch.device,
    *arguments: Any,
    through: Sequence[torch.dtype] = (),
    ignore: Sequence[Tensor | None] = (),
    places: Any = None,
) -> None:
    """Compare every tensor after `op`, whose values are rounded to the dtypes `through`."""
    copies: dict[Tensor, Tensor] = {}

    def to_device(tensor: Tensor) -> Tensor:
        return copies.setdefault(tensor, tensor.to(device, copy=True))

    moved = _map_tensors(to_device, arguments)
    getattr(unguarded, op)(*moved if places is None else (*moved[:2], places))
    getattr(fallback, op)(*arguments)
    for expected in copies.keys() - set(ignore):
        dtypes = (expected.dtype, *through) if expected.is_floating_point() else ()
        _compare(copies[expected], expected, max((_TOLERANCE[d] for d in dtypes), default=0))


def _compare(result: Tensor, expected: Tensor, tolerance: float) -> None:
    expected = expected.double()
    error, peak = (result.cpu().double() - expected).abs().max(), expected.abs().max()
    if not error <= tolerance * peak:
        raise Mismatch(f"it is off by {error:.2g} in values of up to {peak:.2g}")


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Settings | AdamWSettings):
        return value._replace(lr=_map_tensors(function, value.lr))
    if isinstance(value, Slot | AdamWSlot | Layer):
        mapped = {f.name: _map_tensors(function, getattr(value, f.name)) for f in fields(value)}
        return replace(value, **mapped)
    if type(value) in (list, tuple):
        return [_map_tensors(function, item) for item in value]
    return value
