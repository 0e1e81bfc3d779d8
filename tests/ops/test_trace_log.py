import ctypes
import math

import pytest
import torch

import rgkernels
from rgkernels import trace_log_normal
from rgkernels.backends.cpu import gram_normals
from rgkernels.backends.fallback import geometry as fallback
from rgkernels.core.correction import MODES, NORMALIZATIONS, Correction, Layer, Record
from rgkernels.core.operands import COMPUTE_DTYPE
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.trace_log import trace_log_correct
from tests import trace_log_reference as reference
from tests.accuracy import degenerate_matrices, relative_error, trained_network

SHAPES = [(1, 1), (1, 9), (7, 2), (16, 16), (17, 33), (48, 31), (65, 300), (530, 97), (9, 4, 3, 3)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def corrected(before, step, rank, rule, key=0):
    layer = Layer(before, rank, before + step, key)
    trace_log_correct([layer], rule)
    return layer.param, Record(*layer.record.tolist())


def assert_accurate_wherever_there_is_a_gap(weight, ranks):
    """The tangent correction of a step that has a drift, against a float64 SVD's."""
    matrix = weight.detach().cpu().double()
    svd = torch.linalg.svd(matrix, full_matrices=False)
    values = [*svd.S.tolist(), 0.0]
    ranks = [rank for rank in ranks if values[rank] < (1 - 1e-4) * values[rank - 1]]
    assert ranks
    for rank in ranks:
        expected = reference.normal_from(svd, matrix, rank)
        step = torch.randn_like(matrix) / matrix.numel() ** 0.5 - expected / expected.norm()
        step = (step * matrix.norm()).to(weight)
        after, _ = corrected(
            weight, step, rank, Correction("tangent", max_correction_ratio=math.inf)
        )
        correction = -expected * (expected * step.cpu()).sum() / expected.square().sum()
        assert relative_error(after - (weight + step), correction) < 1e-3, rank


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_normal_is_that_of_a_float64_svd(kernel_device, dtype):
    tolerance = 1e-9 if dtype == torch.float64 else 2e-4
    for shape in SHAPES:
        weight = torch.randn(shape).to(kernel_device, dtype)
        most = min(weight.flatten(1).shape)
        for rank, normalization in ((most // 3 + 1, NORMALIZATIONS[most > 1]), (most, "raw")):
            normal, value = trace_log_normal(weight, rank, normalization=normalization)
            assert (normal.dtype, normal.device) == (COMPUTE_DTYPE[dtype], weight.device)
            assert relative_error(normal, reference.normal(weight, rank, normalization)) < tolerance
            expected = reference.coordinate(weight.cpu(), rank, normalization)
            assert float(value) == pytest.approx(float(expected), abs=tolerance)


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("shape", [(20, 12), (12, 20)])
def test_the_normal_is_autograds_gradient(device, normalization, shape):
    weight = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    reference.coordinate(weight, 5, normalization).backward()
    normal, _ = trace_log_normal(weight.to(device), 5, normalization=normalization)
    assert relative_error(normal, weight.grad) < 1e-10


def test_the_normalised_normal_is_orthogonal_to_the_weight(device):
    weight = torch.randn(90, 50, device=device)
    normal, _ = trace_log_normal(weight, 20)
    assert abs(torch.cosine_similarity(normal.flatten(), weight.flatten(), 0)) < 1e-5


@pytest.mark.parametrize("ridge", [0.0, 1e-6, 1e-2])
def test_small_singular_values_are_floored(device, ridge):
    weight = reference.with_singular_values(torch.logspace(0, -5, 12), 30, 12).to(device)
    for rank in (6, 12):
        normal, value = trace_log_normal(weight, rank, ridge_relative=ridge)
        assert relative_error(normal, reference.normal(weight, rank, ridge=ridge)) < 1e-4
        expected = reference.coordinate(weight.cpu(), rank, ridge=ridge)
        assert float(value) == pytest.approx(float(expected), abs=1e-4)


def test_trained_weights_are_accurate_at_every_rank(device):
    model, _ = trained_network()
    for weight in (model[0].weight, model[2].weight):
        most = min(weight.shape)
        ranks = {*range(1, most, most // 20), *range(most - 4, most + 1)}
        assert_accurate_wherever_there_is_a_gap(weight.detach().to(device), sorted(ranks))


@pytest.mark.parametrize("decades", [1, 2, 3, 7])
def test_steep_spectra_are_accurate_at_every_rank(device, decades):
    weight = reference.with_singular_values(torch.logspace(0, -decades, 40), 40, 40)
    assert_accurate_wherever_there_is_a_gap(weight.to(device), range(1, 41))


@pytest.mark.parametrize("outlier", [15, 30])
def test_one_large_singular_value_does_not_blur_the_others(device, outlier):
    weight = torch.randn(160, 96)
    weight[:, 7] *= outlier
    assert_accurate_wherever_there_is_a_gap(weight.to(device), range(1, 97))


def test_a_nearly_orthogonal_weight_is_accurate_at_full_rank(device):
    weight = reference.with_singular_values(1 + 1e-4 * torch.randn(40), 60, 40)
    assert_accurate_wherever_there_is_a_gap(weight.to(device), [40])


def test_repeated_singular_values_within_the_rank_do_no_harm(device):
    values = torch.tensor([3.0] * 30 + [2.0] * 10 + [1.0] * 24)
    weight = reference.with_singular_values(values, 80, 64)
    assert_accurate_wherever_there_is_a_gap(weight.to(device), [30, 40, 64])
    assert_accurate_wherever_there_is_a_gap(values.diag().to(device), [30, 40, 64])


@pytest.mark.slow
def test_gpt2s_weights_are_accurate_at_every_rank():
    transformers = pytest.importorskip("transformers")
    blocks = transformers.AutoModel.from_pretrained("openai-community/gpt2").h
    # At 309 and 654, LAPACK's float32 eigenvectors of two of these layers are off by 5e-3.
    ranks = [1, 3, 10, 30, *range(64, 768, 64), 309, 654, 740, 760, 766, 767, 768]
    for block in (blocks[0], blocks[11]):
        for layer in (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj):
            with rgkernels.use_backend("cpu"):
                assert_accurate_wherever_there_is_a_gap(layer.weight.detach(), ranks)


@pytest.mark.parametrize("scale", [1e-25, 1e-7, 1e-5, 1e5, 1e25])
def test_the_weights_scale_only_scales_the_normal(device, scale):
    weight = torch.randn(40, 24, device=device)
    normal, _ = trace_log_normal(weight * scale, 8)
    assert relative_error(normal.double() * scale, reference.normal(weight, 8)) < 1e-4


@pytest.mark.parametrize("mode", MODES)
def test_degenerate_weights_stay_finite_and_within_the_cap(device, mode):
    for name, weight in {**degenerate_matrices(40, 24), "zero": torch.zeros(40, 24)}.items():
        for rank in (3, 12, 24):
            weight, step = weight.to(device), 0.1 * torch.randn(40, 24, device=device)
            after, record = corrected(weight, step, rank, Correction(mode))
            moved = float((after - (weight + step)).norm())
            assert moved <= 0.2501 * step.norm(), name
            claimed = abs(record.factor) * record.normal_sq**0.5
            assert moved == pytest.approx(claimed, abs=1e-7 * float(weight.norm() + 10)), name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
def test_the_projection_matches_the_fallback(kernel_device, dtype, mode):
    def layers(device):
        torch.manual_seed(0)
        for key, shape in enumerate([(1, 1), (3, 5), (33, 17), (130, 300)] * 2):
            before, step, normal = torch.randn(3, *shape, dtype=torch.float64)
            step = 0.1 * step + (0.2 if key > 3 else -0.01) * normal
            record = torch.full((len(Record._fields),), 0.5, dtype=torch.float64, device=device)
            param, normal = (before + step).to(device, dtype), normal.to(COMPUTE_DTYPE[dtype])
            yield Layer(before.to(device, dtype), 1, param, key, normal.to(device), record)

    ours, theirs, rule = list(layers(kernel_device)), list(layers("cpu")), Correction(mode)
    backend_on(kernel_device).trace_log_project(ours, rule)
    fallback.trace_log_project(theirs, rule)
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one.record.cpu(), other.record, rtol=1e-9, atol=1e-12)
        if dtype.itemsize == 2:  # a fused multiply-add may tip a rare entry the other way
            assert (one.param.cpu() != other.param).float().mean() < 1e-3
        torch.testing.assert_close(one.param.cpu(), other.param)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tiny_correction_survives_in_16_bits(device, dtype):
    before = torch.randn(300, 200).to(device, dtype)
    step = torch.zeros_like(before)
    rule = Correction("tracking", gamma=torch.finfo(dtype).eps / 30, max_correction_ratio=math.inf)
    after, record = corrected(before, step, 60, rule, key=5)
    moved = (reference.normal(before, 60) * (after.double() - before.double()).cpu()).sum()
    assert float(moved) == pytest.approx(-rule.gamma * record.coordinate, rel=0.1)


def test_strides_do_not_change_the_correction(device):
    before, step = torch.randn(2, 24, 6, 3, 3, device=device)
    expected, _ = corrected(before, step, 8, Correction("tangent"))
    strided = before.contiguous(memory_format=torch.channels_last)
    after, _ = corrected(strided, step, 8, Correction("tangent"))
    assert not after.is_contiguous()
    assert torch.equal(after, expected)


def test_the_bits_depend_on_neither_threads_nor_company(set_threads):
    pairs = [torch.randn(2, *shape) for shape in [(400, 260), (64, 500), (30, 30), (200, 200)]]

    def run(threads, pairs):
        set_threads(threads)
        layers = [Layer(before, 25, before + step) for before, step in pairs]
        with rgkernels.use_backend("cpu"):
            trace_log_correct(layers, Correction("tangent"))
        return layers

    for pair, one, many in zip(pairs, run(1, pairs), run(3, pairs), strict=True):
        for other in (many, *run(2, [pair])):
            assert torch.equal(one.param, other.param)
            assert torch.equal(one.record, other.record)


def test_the_kernel_itself_serves_ordinary_weights(monkeypatch):
    monkeypatch.setattr(fallback, "_write_normal", None)
    steep = reference.with_singular_values(torch.logspace(0, -3, 64), 64, 64)  # needs float64
    wide = torch.randn(1040, 1100)  # its reduction is cut into tasks
    for weight, rank in ((trained_network()[0][4].weight, 64), (steep, 56), (wide, 1040)):
        with rgkernels.use_backend("cpu"):
            normal, _ = trace_log_normal(weight, rank, normalization="raw")
        if weight is wide:  # at full rank, G W^T = (2/m) I
            assert relative_error(normal @ wide.T * rank / 2, torch.eye(rank)) < 1e-3
        else:
            assert relative_error(normal, reference.normal(weight, rank, "raw")) < 2e-4


def test_a_lapack_with_64_bit_integers_is_not_called(monkeypatch):
    from scipy.linalg import cython_lapack

    signature = gram_normals._STEDC.replace("int", "int64_t").encode()
    new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    monkeypatch.setitem(cython_lapack.__pyx_capi__, "dstedc", new_capsule(1, signature, None))
    monkeypatch.setattr(gram_normals, "_lapack", gram_normals._lapack.__wrapped__)
    weight = torch.randn(40, 24, dtype=torch.float64)
    with rgkernels.use_backend("cpu"), pytest.warns(RuntimeWarning, match="dstedc.*int64_t"):
        normal, _ = trace_log_normal(weight, 8)
    assert relative_error(normal, reference.normal(weight, 8)) < 1e-9


def test_autocast_does_not_lower_the_precision(device):
    weight = torch.randn(64, 48, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        normal, _ = trace_log_normal(weight, 16)
    assert relative_error(normal, reference.normal(weight, 16)) < 1e-4


def test_zeros_have_no_normal_and_nan_is_not_hidden(device):
    weight = torch.zeros(8, 6, device=device)
    normal, value = trace_log_normal(weight, 3)
    assert not normal.any()
    assert value.isnan()
    weight[2, 3] = math.inf
    assert trace_log_normal(weight, 3).normal.isnan().all()


@pytest.mark.parametrize(
    ("shape", "rank", "options", "message"),
    [
        ((5,), 1, {}, "must be a matrix"),
        ((5, 3), 4, {}, "rank from 1 to 3, not 4"),
        ((5, 3), 0, {}, "rank from 1 to 3"),
        ((5, 3), 2.0, {}, "integer rank"),
        ((5, 3), 2, {"normalization": "ww"}, "normalization must be one of"),
        ((5, 3), 2, {"ridge_relative": math.nan}, "ridge_relative must be"),
    ],
)
def test_bad_arguments_are_named(shape, rank, options, message):
    with pytest.raises(ValueError, match=message):
        trace_log_normal(torch.ones(shape), rank, **options)
