"""The fused vote and the mean of packed signs, against sums in float64."""

import pytest
import torch

from rgkernels.backends import fallback
from rgkernels.ops.dispatch import backend_on

SIZES = [1, 7, 8, 9, 63, 65, 20_003]


def ballots_of(voters, size, dtype, device):
    """Signs, and those as the exchange holds them: unaligned columns of wider tensors."""
    count = (size + 7) // 8
    ballots = torch.randint(256, (voters, count + 3), dtype=torch.uint8).to(device)[:, 1:-2]
    scales = (torch.rand(voters, 3, dtype=dtype) + 0.1).to(device)[:, 1]
    scales[1::3] = 0
    return signs_of(ballots), ballots, scales


def signs_of(bits):
    return (bits.cpu().unsqueeze(-1) >> torch.arange(8) & 1).flatten(-2).double() * 2 - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("voters", [1, 3, 4, 300])
def test_a_vote_is_the_majority_of_those_who_do_not_abstain(kernel_device, voters, dtype):
    sizes = SIZES if voters < 10 else [65]
    signs, ballots, scales = zip(
        *(ballots_of(voters, n, dtype, kernel_device) for n in sizes), strict=True
    )
    keys = [2**32 - 1 - size for size in sizes]
    rooms = [rows.new_full((rows.shape[1] + 2,), 77) for rows in ballots]
    votes, expected = (
        [room[1:-1] for room in rooms],
        [torch.empty_like(rows[0]) for rows in ballots],
    )
    backend_on(kernel_device).vote_signs(ballots, scales, votes, keys)
    fallback.vote_signs(ballots, scales, expected, keys)
    for number, vote in enumerate(votes):
        total = signs[number][scales[number].cpu() != 0].sum(0)
        assert torch.equal(signs_of(vote)[total != 0], total.sign()[total != 0])
        assert torch.equal(vote, expected[number])  # ties fall alike on every back end
        assert rooms[number][[0, -1]].tolist() == [77, 77]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("voters", [1, 3, 4])
def test_the_mean_of_scaled_signs_is_added(kernel_device, voters, dtype, tolerance):
    signs, ballots, scales = zip(
        *(ballots_of(voters, n, dtype, kernel_device) for n in SIZES), strict=True
    )
    starts = [torch.randn(size + 1, dtype=dtype) for size in SIZES]
    rooms = [start.to(kernel_device, copy=True) for start in starts]
    backend_on(kernel_device).add_signs(ballots, scales, [room[:-1] for room in rooms])
    for number, size in enumerate(SIZES):
        expected = starts[number].double()
        expected[:-1] += (signs[number] * scales[number].cpu()[:, None]).mean(0)[:size]
        torch.testing.assert_close(rooms[number].cpu().double(), expected, rtol=0, atol=tolerance)


def test_a_scale_that_is_not_a_number_poisons_the_mean(kernel_device):
    _, ballots, scales = ballots_of(3, 21, torch.float32, kernel_device)
    scales[2] = torch.nan
    target = torch.zeros(21, device=kernel_device)
    backend_on(kernel_device).add_signs([ballots], [scales], [target])
    assert target.isnan().all()
