"""The CUDA kernels' chunks, tails, alignment and tables."""

import mmap
from dataclasses import replace

import pytest
import torch

import rgkernels
from rgkernels.backends import cuda, fallback, staged
from rgkernels.backends.cuda import runtime, workspace
from rgkernels.core.random_bits import stream_key
from tests.ops.slots import METHODS, copy_slot, dyadic, make_settings, make_slot, tensors_of
from tests.ops.test_stages import assert_stage_matches_float64

FENCE = 77


def fenced(tensor, offset, device):
    """A copy that starts `offset` entries past an aligned address, and the memory around it."""
    memory = torch.full((tensor.numel() + 32,), FENCE, dtype=tensor.dtype, device=device)
    view = memory[16 + offset :][: tensor.numel()].view(tensor.shape).copy_(tensor)
    return view, [memory[: 16 + offset], memory[16 + offset + tensor.numel() :]]


def assert_same_slots(slots, others):
    for slot, other in zip(slots, others, strict=True):
        for name, tensor in tensors_of(slot).items():
            assert torch.equal(tensor, getattr(other, name)), name


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_alignment_changes_no_bit_and_nothing_outside_is_written(gpu, name, dtype):
    shapes = [(8, 16), (5, 7), (1, 1), (3, 2)]
    aligned = [copy_slot(make_slot(shape, METHODS[name], dtype), gpu) for shape in shapes]
    shifted, fences = [replace(slot) for slot in aligned], []
    for number, slot in enumerate(shifted):
        for offset, (field, tensor) in enumerate(tensors_of(slot).items(), number):
            view, around = fenced(tensor, offset % 8, gpu)
            setattr(slot, field, view)
            fences += around
    for slots in (aligned, shifted):
        for op in (cuda.prepare, cuda.apply, cuda.step):
            op(slots, make_settings(METHODS[name]))
    assert_same_slots(shifted, aligned)
    assert all((fence == FENCE).all() for fence in fences)


@pytest.mark.parametrize("name", ["EF21MuonSign", "EF21SignMuon", "NorMuon"])
@pytest.mark.parametrize("stage", ["prepare", "apply"])
def test_every_edge_of_a_warp_block_and_band_matches_float64(gpu, name, stage):
    # A block takes 4096 entries, 2048 at a time; a band is 32 columns; rows go 8 or 64 at a time.
    shapes = [(1, size) for size in (2047, 2048, 2049, 4095, 4097)]
    shapes += [(1025, 1), (257, 3), (33, 127), (31, 129), (9, 1028), (65, 64), (64, 65)]
    slots = [make_slot(shape, METHODS[name], transposed=shape[0] % 3 == 0) for shape in shapes]
    assert_stage_matches_float64(stage, slots, make_settings(METHODS[name]), gpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [("EF21MuonSign", (2051, 2053)), ("NorMuon", (8203, 3)), ("NorMuon", (2, 32807))],
)
def test_a_matrix_beyond_its_most_blocks_matches_float64(gpu, name, shape):
    for stage in ("prepare", "apply"):
        slot = make_slot(shape, METHODS[name])
        assert_stage_matches_float64(stage, [slot], make_settings(METHODS[name]), gpu)


def test_a_list_beyond_one_table_of_mixed_dtypes_matches_float64(gpu):
    method, dtypes = METHODS["EF21MuonSign"], [torch.float32, torch.bfloat16, torch.float64]
    slots = [make_slot((1 + i % 5, 1 + i % 7), method, dtypes[i % 3], i) for i in range(120)]
    slots.append(make_slot((90, 2, 3), method, batch_dims=1))
    for stage in ("prepare", "apply"):
        assert_stage_matches_float64(stage, slots, make_settings(method), gpu)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_takes_the_fallbacks_bits_at_any_position(gpu, dtype):
    method = METHODS["Muon"]
    slot = make_slot((2, 9, 31), method, dtype, 5, batch_dims=1, split=(30, 1), transposed=True)
    slot.direction /= 2048  # far below the spacing of the weights, and still exact in float32
    slot.origin = 2**32 - 100
    ours = copy_slot(slot, gpu)
    cuda.apply([ours], make_settings(method))
    fallback.apply([slot], make_settings(method))
    assert torch.equal(ours.param.cpu(), slot.param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_signs_of_any_length_and_alignment_pack_and_unpack(gpu, dtype):
    for offset, size in enumerate([*range(1, 18), 2047, 2049, 4097, 8199]):
        x = dyadic(size, dtype)
        with rgkernels.use_backend("torch"):
            expected = rgkernels.pack_signs(x, seed=3)
            unpacked = rgkernels.unpack_signs(expected, scaled=True).to(dtype)
        source, around_source = fenced(x, offset % 8, gpu)
        bits, around_bits = fenced(~expected.bits, offset % 8, gpu)
        scale = torch.empty_like(expected.scale, device=gpu)
        cuda.pack_signs([source], [bits], [scale], [stream_key(3, 0, 0)])
        cuda.unpack_signs([bits], [scale], [source])
        assert torch.equal(bits.cpu(), expected.bits)
        torch.testing.assert_close(source.cpu(), unpacked)
        assert all((fence == FENCE).all() for fence in around_source + around_bits)


def test_offsets_beyond_32_bits_are_reached(emulated):
    stride = 2**32 + 4
    memory = mmap.mmap(-1, 4 * (stride + 8), mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    flat = torch.frombuffer(memory, dtype=torch.float32)
    for shape, strides in [((1, 2, 5), (0, stride, 1)), ((2, 1, 5), (stride, 5, 1))]:
        target, expected = dyadic(shape, torch.float32), torch.zeros(shape)
        estimator = flat.as_strided(shape, strides).zero_()
        cuda.ef21_update([estimator], [target])
        fallback.ef21_update([expected], [target])
        torch.testing.assert_close(estimator, expected)


@pytest.mark.parametrize("name", ["EF21MuonSign", "NorMuon"])
def test_a_bounded_workspace_changes_no_bit(gpu, name, monkeypatch):
    method, sizes = METHODS[name], []
    stack = make_slot((7, 9, 12), method, torch.bfloat16, batch_dims=1, split=(5, 4))
    slots = [stack, make_slot((40, 70), method), make_slot((3, 3), method)]
    whole, cut = ([copy_slot(slot, gpu) for slot in slots] for _ in range(2))
    cuda.step(whole, make_settings(method))

    allocate = workspace.Workspace.__init__

    def spy(self, plan, *rest):
        sizes.append(plan.size)
        allocate(self, plan, *rest)

    monkeypatch.setattr(workspace.Workspace, "__init__", spy)
    monkeypatch.setattr(staged, "DEVICE_BUCKET", 7 * 64 * 64)
    cuda.step(cut, make_settings(method))
    assert sizes == [7 * 32 * 32, 6 * 32 * 32, 2 * 32 * 32 + 128 * 128]
    assert_same_slots(cut, whole)


def test_a_workspace_for_other_matrices_is_refused(emulated):
    with runtime.queue(emulated) as queue, pytest.raises(ValueError, match="other matrices"):
        queue.narrow([torch.ones(1, 2, 2)], (0, 0, b"", 1.0, 0.0, 1.0))
