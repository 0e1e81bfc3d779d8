"""Describing layers to a compiled module as csrc/common/trace_log_binding.h reads them."""

from collections.abc import Sequence

from rgkernels.backends.native import DTYPE_CODE, Row
from rgkernels.operands import present
from rgkernels.trace_log import Layer


def layer_rows(layers: Sequence[Layer]) -> list[Row]:
    return [
        (
            *layer.before.shape,
            layer.rank,
            DTYPE_CODE[layer.before.dtype],
            layer.before.data_ptr(),
            0 if layer.param is None else layer.param.data_ptr(),
            0 if layer.normal is None else layer.normal.data_ptr(),
            present(layer.record).data_ptr(),
            layer.key,
        )
        for layer in layers
    ]
