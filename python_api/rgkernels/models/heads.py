"""Which layers write an output of the model.

A head is a layer outside the repeated blocks whose output no other layer can read. What a model
declares, and a layer's name, settle the cases in which a head is as wide as some hidden layer.
"""

import math
from collections import defaultdict

from rgkernels.models import names
from rgkernels.models.names import Path
from rgkernels.models.outline import Outline, Weight
from rgkernels.models.roles import Role
from rgkernels.models.structure import Structure, ancestors

_NARROWING = 8  # a hidden layer seldom cuts its width by this factor
_FEW_OUTPUTS = 4  # a score, a pixel or a box
# Fused projections, modulations and pixel shuffles write these multiples of what they read.
_FUSED_PARTS = (2, 3, 4, 6, 9)


class HeadFinder:
    def __init__(self, structure: Structure, stems: list[Weight]) -> None:
        self.structure, self.stems = structure, set(stems)
        self.layers = [layer for layer in structure.layers if layer not in self.stems]
        self.unfed = [layer for layer in self.layers if structure.is_unfed(layer)]
        self.declared_sizes = structure.outline.output_sizes
        self.vocabulary = max((table.shape[0] for table in structure.tables), default=0)
        self.with_stem = {path for stem in stems for path in ancestors(stem.path)}

    def heads(self) -> list[Weight]:
        alike = defaultdict(list)  # the same layer of each repeated block: all are heads, or none
        for layer in self.layers:
            if layer.role is Role.HIDDEN:
                place = names.without_numbers(layer.path[:-1]), layer.path[-1:], layer.shape
                alike[place if self._blocks_around(layer) else layer].append(layer)
        heads = [w for layers in alike.values() if all(map(self._is_head, layers)) for w in layers]
        return heads + self._closing_a_loop()

    def _is_head(self, layer: Weight) -> bool:
        structure = self.structure
        if layer.path in structure.outline.declared_heads:
            return True
        if self._is_passed_on(layer):
            return False
        declared = structure.outline.declared_heads.intersection(ancestors(layer.path))
        if any(self._ends(layer, module) for module in declared):
            return True
        blocks = self._blocks_around(layer)
        if not blocks and self._looks_like_a_head(layer):
            return True
        # Repeated heads and twin critics are chains that end in the open. A block is not.
        if not all(structure.ends_a_chain(layer, block) for block in blocks):
            return False
        if structure.is_inner(layer) or structure.is_normalised(layer):
            return False
        if _narrows(layer) and layer.fan_out <= _FEW_OUTPUTS:
            return True
        if layer.bare:
            return structure.readers[min(layer.shape)] == [layer]
        return not (self._is_read(layer) or self._is_reshaped(layer) or self._is_repeated(layer))

    def _blocks_around(self, layer: Weight) -> list[Path]:
        """To its classifier, a member of an ensemble, with a stem of its own, is no block."""
        blocks = self.structure.blocks_around(layer)
        return blocks if layer.convolution else [b for b in blocks if b not in self.with_stem]

    def _is_passed_on(self, layer: Weight) -> bool:
        """Whether a Sequential or a list shows that the model goes on after it."""
        structure = self.structure
        if structure.is_followed(layer):
            return True
        if structure.is_activated(layer):  # though some put a ReLU on their logits
            return not (_narrows(layer) or layer.fan_out in self.declared_sizes)
        later = structure.later_in_its_list(layer)
        return any(w.fan_in == layer.fan_out for w in later) and not self._is_repeated(layer)

    def _ends(self, layer: Weight, module: Path) -> bool:
        return all(w is layer or w.fan_in != layer.fan_out for w in self.structure.under[module])

    def _looks_like_a_head(self, layer: Weight) -> bool:
        """Whether it has a head's name, or as many outputs as there are classes or tokens."""
        structure = self.structure
        if layer.convolution and structure.is_normalised(layer):
            return False
        if names.HEAD.search(names.last_word(layer.path)):
            return True
        if layer.path[-2:-1] in [("head",), ("classifier",)] and not layer.convolution:
            return self._ends(layer, layer.path[:-1])
        if layer.fan_out not in {*self.declared_sizes, self.vocabulary} - {layer.fan_in}:
            return False
        beside = (other for other in structure.beside(layer) if not structure.blocks_around(other))
        return not structure.is_inner(layer) and all(w.fan_in != layer.fan_out for w in beside)

    def _is_repeated(self, layer: Weight) -> bool:
        """Whether it is one of a list of equal layers, each of which can feed the next."""
        beside = self.structure.beside(layer)
        is_square = layer.fan_in == layer.fan_out
        return is_square and bool(beside) and all(other.shape == layer.shape for other in beside)

    def _is_read(self, layer: Weight) -> bool:
        structure = self.structure
        if layer.fan_out in structure.table_widths and not structure.is_preceded(layer):
            return True  # it is added to the embeddings
        readers = [w for w in structure.readers[layer.fan_out] if w not in {layer, *self.stems}]
        if not layer.convolution and any(w.convolution for w in structure.writers[layer.fan_out]):
            readers = [reader for reader in readers if not reader.convolution]  # those are fed
        return any(structure.may_read(reader, layer) for reader in readers)

    def _is_reshaped(self, layer: Weight) -> bool:
        """Whether another layer reads its output after a change of shape."""
        structure, width = self.structure, layer.fan_out
        is_fused = any(width == parts * layer.fan_in for parts in _FUSED_PARTS)
        if is_fused and (layer.convolution or structure.blocks):
            return True
        if any(width == 2 * other.fan_in > 2 * layer.fan_in for other in structure.beside(layer)):
            return True  # a gated unit halves it
        return any(
            self._fits_reshaped(layer, reader) and structure.may_read(reader, layer)
            for reader in self.unfed
            if reader is not layer
        )

    def _fits_reshaped(self, layer: Weight, reader: Weight) -> bool:
        width = layer.fan_out
        if layer.convolution and not reader.convolution:  # flattened
            return reader.fan_in % width == 0 and not self._blocks_around(reader)
        if reader.convolution and not layer.convolution:  # folded into a square map
            return math.isqrt(width // reader.fan_in) ** 2 * reader.fan_in == width
        if reader.fan_in == 2 * width and self._blocks_around(layer):  # pooled to mean and spread
            return True
        return self.structure.is_concatenation(reader, width)

    def _closing_a_loop(self) -> list[Weight]:
        """An autoencoder writes the width that it reads, so its widths show neither end. There,
        the head is the last layer that writes what the first one reads."""
        structure = self.structure
        outer = [layer for layer in self.layers if not structure.blocks_around(layer)]
        if self.stems or structure.tables or any(layer in self.unfed for layer in outer):
            return []
        # The data's width is not one that blocks or square layers read.
        hidden_widths = {w.fan_in for w in self.layers if w.fan_in == w.fan_out or w not in outer}
        outer.sort(key=lambda layer: names.running_order(layer.path))
        width = next((layer.fan_in for layer in outer if layer.fan_in not in hidden_widths), None)
        last = [layer for layer in outer if layer.fan_out == width][-1:]
        return [w for w in last if not (structure.is_inner(w) or self._is_passed_on(w))]


def reads_one_hot(layer: Weight, outline: Outline) -> bool:
    """Whether it is a table kept as a Linear layer, with a column for each token."""
    if layer.role is not Role.HIDDEN or len(layer.shape) > 2 or any(map(str.isdigit, layer.path)):
        return False
    return layer.fan_in in outline.output_sizes and _narrows(layer)


def _narrows(layer: Weight) -> bool:
    return layer.fan_in >= _NARROWING * layer.fan_out
