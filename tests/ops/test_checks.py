import pytest
import torch

import rgkernels

PACKED = rgkernels.pack_signs(torch.ones(6, 8))


def _unpack(bits, scale):
    return rgkernels.unpack_signs(PACKED._replace(bits=bits, scale=scale))


# Each tensor that a public function reads: its name there, an example, and a call that passes it.
ARGUMENTS = {
    "polar": ("x", torch.ones(6, 8), rgkernels.polar),
    "polar of a list": (
        r"x\[1\]",
        torch.ones(6, 8),
        lambda x: rgkernels.polar([x.new_ones(2, 2), x]),
    ),
    "pack_signs": ("x", torch.ones(6, 8), rgkernels.pack_signs),
    "bits": ("bits", PACKED.bits, lambda x: _unpack(x, PACKED.scale.to(x.device))),
    "scale": ("scale", PACKED.scale, lambda x: _unpack(PACKED.bits.to(x.device), x)),
    "estimator": (
        "estimator",
        torch.ones(6, 8),
        lambda x: rgkernels.ef21_update(x, x.new_ones(6, 8)),
    ),
    "target": ("target", torch.ones(6, 8), lambda x: rgkernels.ef21_update(x.new_ones(6, 8), x)),
    "trace_log_normal": ("weight", torch.eye(6, 8), lambda x: rgkernels.trace_log_normal(x, 2)),
}


def _at_an_offset(x):
    return torch.stack([x, x])[1]


def _with_gaps(x):
    return torch.stack([x, x], dim=-1)[..., 1]


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize("place", [torch.clone, _at_an_offset, _with_gaps])
def test_a_tensor_that_ends_past_its_storage_is_refused(argument, place, device):
    name, example, call = ARGUMENTS[argument]
    tensor = place(example.to(device))
    call(tensor)
    for size in (tensor.untyped_storage().nbytes() - 1, 0):
        tensor.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match=f"storage of {name} was freed or shrunk"):
            call(tensor)


@pytest.mark.parametrize("argument", [a for a in ARGUMENTS if a != "estimator"])
def test_an_expanded_view_is_read_as_its_values(argument, device):
    _, example, call = ARGUMENTS[argument]
    expanded = example.to(device).flatten()[0].expand(example.shape)
    torch.testing.assert_close(call(expanded), call(expanded.contiguous()), rtol=0, atol=0)


def test_an_expanded_view_is_not_written(device):
    row = torch.zeros(8, device=device)
    with pytest.raises(RuntimeError, match="estimator is an expanded view"):
        rgkernels.ef21_update(row.expand(6, 8), row.new_ones(6, 8))
    assert not row.any()
