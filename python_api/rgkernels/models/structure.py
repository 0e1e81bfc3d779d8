"""How a model's layers hang together, as far as containers, names and widths show."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from rgkernels.models import names
from rgkernels.models.names import Path
from rgkernels.models.outline import Outline, Weight
from rgkernels.models.roles import Role

_NUMBERED = re.compile(r"\d[a-z]?$")
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "Module")
_HIDDEN_ACTIVATION = re.compile(r"LU|Mish|swish", re.IGNORECASE)  # not Sigmoid, Tanh or Softmax


def ancestors(path: Path) -> list[Path]:
    """The modules around `path`, from its parent out to the model."""
    return [path[:depth] for depth in reversed(range(len(path)))]


def is_inside(layer: Weight, module: Path) -> bool:
    return layer.path[: len(module)] == module


class Structure:
    """Questions about one layer's surroundings. Adapters have no part in them."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        own = [weight for weight in outline.weights if all(weight.shape) and not weight.adapter]
        self.tables = [weight for weight in own if weight.role is Role.TABLE]
        self.layers = [weight for weight in own if weight.role in (Role.HIDDEN, Role.DEPTHWISE)]
        self.under: dict[Path, list[Weight]] = defaultdict(list)  # each module's layers
        self.readers: dict[int, list[Weight]] = defaultdict(list)  # by width
        self.writers: dict[int, list[Weight]] = defaultdict(list)
        for layer in self.layers:
            for path in ancestors(layer.path):
                self.under[path].append(layer)
            for width in layer.shape if layer.bare else [layer.fan_in]:
                self.readers[width].append(layer)
            if layer.role is Role.HIDDEN:
                self.writers[layer.fan_out].append(layer)
        self.table_widths = {table.shape[-1] for table in self.tables}
        self._weighted = {*self.under, *(weight.path for weight in self.layers + self.tables)}
        self._norms = {
            (weight.path[:-1], max(weight.shape, default=1))
            for weight in own
            if weight.name.endswith("weight") and weight.path not in self._weighted
        }
        self.blocks = self._find_blocks()
        self._expert_counts = self._count_experts()

    def blocks_around(self, layer: Weight) -> list[Path]:
        """The repeated blocks that it is in, the innermost first."""
        return [path for path in ancestors(layer.path) if path in self.blocks]

    def beside(self, layer: Weight) -> list[Weight]:
        """The other layers under its parent."""
        return [other for other in self.under[layer.path[:-1]] if other is not layer]

    def is_inner(self, layer: Weight) -> bool:
        """Whether it is recurrent, or part of attention or of a mixture of experts."""
        if layer.stacked or layer.gates or any(map(names.INNER.search, layer.path)):
            return True
        return self._expert_counts.get(layer.path[:-1]) == layer.fan_out  # a router

    def is_normalised(self, layer: Weight) -> bool:
        """Whether a norm beside it has its fan-out, and is not some convolution's."""
        if (layer.path[:-1], layer.fan_out) not in self._norms:
            return False
        return layer.convolution or not any(
            other.convolution and other.fan_out == layer.fan_out for other in self.beside(layer)
        )

    def is_activated(self, layer: Weight) -> bool:
        """Whether a Sequential passes its output through ReLU or the like."""
        classes = (self.outline.classes.get(path, "") for path in self._neighbours(layer, True))
        return any(map(_HIDDEN_ACTIVATION.search, classes))

    def is_followed(self, layer: Weight) -> bool:
        """Whether a Sequential passes its output on to another layer."""
        return any(path in self._weighted for path in self._neighbours(layer, later=True))

    def is_preceded(self, layer: Weight) -> bool:
        """Whether a Sequential gives it another layer's output."""
        return any(path in self._weighted for path in self._neighbours(layer, later=False))

    def may_read(self, reader: Weight, writer: Weight) -> bool:
        """False if a Sequential runs `reader` first, or gives it the output of other layers."""
        if any(is_inside(reader, path) for path in self._neighbours(writer, later=False)):
            return False
        return not any(
            path in self._weighted and not is_inside(writer, path[:-1])
            for path in self._neighbours(reader, later=False)
        )

    def later_in_its_list(self, layer: Weight) -> list[Weight]:
        """The layers that come after it in a list of which it is itself a member."""
        if not (layer.path and layer.path[-1].isdecimal()):
            return []
        members = (other for other in self.beside(layer) if len(other.path) == len(layer.path))
        numbered = (other for other in members if other.path[-1].isdecimal())
        return [other for other in numbered if int(other.path[-1]) > int(layer.path[-1])]

    def ends_a_chain(self, layer: Weight, module: Path) -> bool:
        """Whether all the module's layers form one line that ends in `layer`, and none returns to
        the width that the line starts from, as those of a residual block do."""
        rest = [other for other in self.under[module] if other is not layer]
        first = layer
        while rest:
            feeding = [other for other in rest if other.fan_out == first.fan_in]
            if not feeding and not first.convolution:  # convolutions, flattened, may start it
                return all(other.convolution for other in rest)
            if not feeding:
                return False
            first = max(feeding, key=lambda other: other.fan_in == other.fan_out)
            rest.remove(first)
        return not any(w.fan_in != w.fan_out == first.fan_in for w in self.under[module])

    def is_concatenation(self, reader: Weight, part: int) -> bool:
        """Whether no layer writes what `reader` reads, but one writes the rest beside `part`."""
        rest = self.writers[reader.fan_in - part]  # for equal halves, the first is among these
        others = [w for w in rest if w is not reader and w.convolution == reader.convolution]
        return self.is_unfed(reader) and len(others) > (reader.fan_in == 2 * part)

    def is_unfed(self, layer: Weight) -> bool:
        """Whether no other layer or table has the width that it reads."""
        writers = self.writers[layer.fan_in]
        return layer.fan_in not in self.table_widths and all(w is layer for w in writers)

    def _neighbours(self, layer: Weight, later: bool) -> Iterator[Path]:
        """The modules that the Sequentials around `layer` run after it, or before it."""
        for path in ancestors(layer.path):
            children = self.outline.sequences.get(path, [])
            if layer.path[len(path)] in children:
                place = children.index(layer.path[len(path)])
                for child in children[place + 1 :] if later else children[:place]:
                    yield (*path, child)

    def _count_experts(self) -> dict[Path, int]:
        """How many experts each module has, in a stack or in a list."""
        lists = (path[:-1] for path in self.under if path[-2:-1] == ("experts",))
        counts = {path[:-1]: count for path, count in Counter(lists).items()}
        for stack in (layer for layer in self.layers if layer.stacked):
            counts |= dict.fromkeys(ancestors(stack.path)[:2], stack.shape[0])
        return counts

    def _find_blocks(self) -> set[Path]:
        """Numbered modules that have a sibling of the same class, or with the same layers.

        Siblings that have names instead, such as an actor and a critic, are models of their own.
        """
        marks: dict[Path, list[object]] = {}
        for path, layers in self.under.items():
            if path and _NUMBERED.search(path[-1]):
                family = names.without_numbers(path[:-1])  # every stage of a network is one
                marks[path] = [(family, frozenset(layer.path[len(path) :] for layer in layers))]
                if self.outline.classes.get(path, "Module") not in _CONTAINERS:
                    marks[path].append((family, self.outline.classes[path]))
        counts = Counter(mark for found in marks.values() for mark in found)
        twins = {path for path, found in marks.items() if any(counts[mark] > 1 for mark in found)}
        # A list of blocks may hold a few of another kind. A Sequential may also hold the head.
        lists = {path[:-1] for path in twins if path[-1].isdigit()} - self.outline.sequences.keys()
        return twins | {path for path in marks if path[:-1] in lists}
