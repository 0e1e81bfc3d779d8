"""Which convolutions read an input of the model."""

from rgkernels.models.outline import Weight
from rgkernels.models.roles import Role
from rgkernels.models.structure import Structure, ancestors, is_inside

_PIXEL_CHANNELS = 4  # grey, colour with alpha, or a diffusion model's latents
# A repeated block that reads more is taken for a later stage of a pipeline.
_MOST_CHANNELS_IN_A_BLOCK = 15


def find_stems(structure: Structure) -> list[Weight]:
    convolutions = [w for w in structure.layers if w.convolution and w.role is Role.HIDDEN]
    convolutions = [w for w in convolutions if w.fan_in > 1 or w.fan_out > 1]  # not a mere filter
    outer = [w for w in convolutions if not (structure.is_inner(w) and structure.blocks_around(w))]
    narrowest = min((layer.fan_in for layer in outer), default=0)
    return [layer for layer in outer if _is_stem(structure, layer, narrowest)]


def _is_stem(structure: Structure, layer: Weight, narrowest: int) -> bool:
    writers = [w for w in structure.writers[layer.fan_in] if w is not layer]
    if structure.is_preceded(layer) or any(_may_feed(structure, w, layer) for w in writers):
        return False
    widens = layer.fan_in < layer.fan_out
    if structure.blocks_around(layer):
        return widens and layer.fan_in == narrowest <= _MOST_CHANNELS_IN_A_BLOCK
    if widens and layer.fan_in <= _PIXEL_CHANNELS:
        return True
    # A spectrogram has many channels. So has a concatenation, but narrower layers come before it.
    if layer.fan_in in structure.table_widths or structure.is_inner(layer):
        return False
    if any(
        structure.is_concatenation(layer, width) for width in {w.fan_out for w in structure.layers}
    ):
        return False
    around = (structure.under[path] for path in ancestors(layer.path))
    near = next((layers for layers in around if len(layers) > 1), [])
    is_narrowest = all(layer.fan_in < w.fan_in for w in near if w.convolution and w is not layer)
    return (widens and is_narrowest) or layer.fan_in == narrowest


def _may_feed(structure: Structure, writer: Weight, layer: Weight) -> bool:
    """Whether `writer`, whose fan-out is the layer's fan-in, can be where those channels come
    from. A U-Net's head and a squeeze in some later block cannot."""
    blocks = structure.blocks_around(writer)
    if blocks and is_inside(layer, blocks[0]):
        return True
    if not structure.may_read(layer, writer):
        return False
    if layer.fan_in <= _PIXEL_CHANNELS:
        return not blocks and writer.fan_in < writer.fan_out
    return not structure.is_inner(writer)
