import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from rgkernels.ops.signatures import signature_in_python, signature_reader


@pytest.fixture(params=["python", "compiled"])
def signature_of(request):
    assert signature_reader() is not signature_in_python
    return signature_in_python if request.param == "python" else signature_reader()


def _shrunk(x):
    x.untyped_storage().resize_(x.nbytes - 1)
    return x


def test_every_fact_that_a_check_reads_is_in_the_signature(signature_of):
    def base():
        return torch.zeros(4, 6)

    buffer = torch.zeros(30)
    tensors = [
        base(),
        *(base().to(dtype) for dtype in (torch.float64, torch.bfloat16, torch.float16)),
        *(base().to(dtype) for dtype in (torch.int32, torch.int64, torch.complex64)),
        base().view(6, 4),
        base().view(4, 6, 1),
        base().view(6, 4).T,
        base()[:1].expand(4, 6),
        buffer[:24].view(4, 6),
        buffer[6:].view(4, 6),
        _shrunk(base()),
        torch.zeros(()),
        None,
        *([base().cuda()] if torch.cuda.is_available() else []),
    ]
    signatures = {signature_of(first, second) for first in tensors for second in tensors}
    assert None not in signatures
    assert len(signatures) == len(tensors) ** 2


def test_values_and_addresses_are_not_in_the_signature(signature_of):
    assert signature_of(torch.zeros(4, 6), None) == signature_of(torch.ones(4, 6), None)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to("meta"),
        lambda x: torch.nested.nested_tensor([x, x]),
        lambda x: TwoTensor(x, x),
        lambda x: x.as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: torch._efficientzerotensor(x.shape)[1:],
        lambda x: x.numpy(),
        lambda x: 3,
    ],
)
def test_what_is_not_a_plain_tensor_has_no_signature(make, signature_of):
    x = torch.ones(4, 6)
    assert signature_of(x, make(x)) is None


def test_many_dimensions_are_told_apart_or_have_no_signature(signature_of):
    for ndim in range(60):
        tensors = [torch.zeros([1] * ndim)] * 6
        one, other = (signature_of(*tensors, torch.zeros(*[1] * ndim, n)) for n in (1, 2))
        assert one is None or one != other
