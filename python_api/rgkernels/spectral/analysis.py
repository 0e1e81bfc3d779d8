"""The analysis of a model in memory, whose tensors may be sharded."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from rgkernels.core.correction import DEFAULT_RIDGE
from rgkernels.distributed.dtensor import is_dtensor
from rgkernels.distributed.gather import map_gathered
from rgkernels.spectral.layers import (
    NO_LAYERS,
    UNKNOWN_LAYOUT,
    Index,
    Model,
    has_rows,
    left_out,
    matrix_indices,
    matrix_name,
    parameters_of,
    reusable,
)
from rgkernels.spectral.progress import progress_bar
from rgkernels.spectral.table import Spectrum, rows_of, table

if TYPE_CHECKING:
    import pandas as pd
    from torch.distributed import ProcessGroup


class Selection(NamedTuple):
    """The matrices of one tensor that are to be analysed."""

    name: str
    indices: Sequence[Index]  # with none, the tensor gets one row that says `why_not`
    why_not: str = UNKNOWN_LAYOUT


def analyze(model: Model, randomize: bool = True, *, progress: bool = True) -> "pd.DataFrame":
    """WeightWatcher's diagnostics of each layer's matrix, and of each expert in a stack.

    No value is ever substituted: a layer that fails has a `status` that says why, and missing
    values. Logging, warnings, output and random generators are left as they were.

    Args:
        model: a module, its named parameters or a state dict. If it is sharded, every process
            must make this call.
        randomize: also shuffle each matrix to count `num_traps`, which takes far longer.
        progress: show a bar on a terminal or in a notebook, unless the model is sharded.

    Returns:
        A table with a row for each matrix, indexed by parameter name. Its `attrs["left_out"]`
        names the matrices that are no layers, such as embeddings.
    """
    params = parameters_of(reusable(model))
    layers = [param for param in params if has_rows(param.reading)]
    if not layers:
        raise ValueError(f"There is nothing to analyze: {NO_LAYERS}.")
    selections = [Selection(layer.names[0], matrix_indices(layer.reading)) for layer in layers]
    tensors = [layer.tensor for layer in layers]
    total = sum(len(selection.indices) for selection in selections)
    with progress_bar(total, progress and not any(map(is_dtensor, tensors))) as advance:
        spectra = shared_spectra(selections, tensors, randomize, advance=advance)
    result = table(rows_of(spectra), num_traps=randomize)
    result.attrs["left_out"] = left_out({param.names[0]: param.reading for param in params})
    return result


def shared_spectra(
    selections: Sequence[Selection],
    tensors: Sequence[Tensor],
    randomize: bool = False,
    ridge: float = DEFAULT_RIDGE,
    process_group: "ProcessGroup | None" = None,
    advance: Callable[[], None] = lambda: None,
) -> dict[str, Spectrum]:
    """Each matrix's analysis, by name. Processes share the work, and all get the same result."""
    wanted = [(one, t.detach()) for one, t in zip(selections, tensors, strict=True) if one.indices]

    def work(numbers: Sequence[int], wholes: Sequence[tuple[Tensor, ...]]) -> list[list[Spectrum]]:
        owned = [wanted[number][0] for number in numbers]
        return _spectra_of_each(owned, (whole for (whole,) in wholes), randomize, ridge, advance)

    found = map_gathered(work, [(tensor,) for _, tensor in wanted], process_group=process_group)
    return _named(selections, found)


def streamed_spectra(
    selections: Sequence[Selection],
    read: Callable[[str], Tensor],
    randomize: bool,
    advance: Callable[[], None],
) -> dict[str, Spectrum]:
    """The same for tensors that are read by name, each when its turn comes."""
    wanted = [selection for selection in selections if selection.indices]
    tensors = (read(selection.name) for selection in wanted)
    return _named(selections, _spectra_of_each(wanted, tensors, randomize, DEFAULT_RIDGE, advance))


def _spectra_of_each(
    selections: Sequence[Selection],
    tensors: Iterable[Tensor],
    randomize: bool,
    ridge: float,
    advance: Callable[[], None],
) -> list[list[Spectrum]]:
    from rgkernels.spectral.matrices import spectra

    pairs = zip(selections, tensors, strict=True)
    matrices = (tensor[at] if at else tensor for one, tensor in pairs for at in one.indices)
    stream = spectra(matrices, randomize, ridge)
    found: list[list[Spectrum]] = [[] for _ in selections]
    for selection, own in zip(selections, found, strict=True):
        for _ in selection.indices:
            own.append(next(stream))
            advance()
    return found


def _named(selections: Sequence[Selection], found: list[list[Spectrum]]) -> dict[str, Spectrum]:
    """`found` has an entry for each selection that has matrices."""
    remaining = iter(found)
    spectra: dict[str, Spectrum] = {}
    for name, indices, why_not in selections:
        if indices:
            names = (matrix_name(name, index) for index in indices)
            spectra.update(zip(names, next(remaining), strict=True))
        else:
            spectra[name] = Spectrum({"status": why_not})
    return spectra
