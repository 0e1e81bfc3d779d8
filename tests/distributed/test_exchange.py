"""The one-bit exchange against a plain simulation of all the ranks in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rgkernels
from rgkernels import optim
from tests.distributed import models
from tests.distributed.models import EIGHT, NINE, assert_same, feed, gradient, optimizer, slow, zoo
from tests.distributed.pool import Pool

LR, DECAY, MU = 0.05, 0.1, 0.9
VOTING = ["SignSGD", "SignMuon", "MuonUSign", "MuonSign"]


def polar(y):
    x = y / y.norm().clamp(min=1e-7)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x


def compress(y):
    return y.abs().mean() * y.sign()


class Simulation:
    """One matrix under the table of methods, with lambda = 1."""

    def __init__(self, name, weight, ranks):
        self.name, self.w, self.x = name, weight.clone(), weight.clone()
        self.buffers, self.e = (torch.zeros(ranks, *weight.shape).double() for _ in range(2))
        self.pooled = torch.zeros_like(weight)

    def step(self, grads):
        sent = [self.send(j, grad) for j, grad in enumerate(grads) if grad is not None]
        if not sent:
            return
        name, mean = self.name, sum(sent) / len(grads)
        if name.startswith("EF21"):
            self.pooled += mean
            d = self.pooled if name == "EF21SignMuon" else polar(self.pooled)
        elif name == "Muon":
            d = mean
        else:
            assert mean.all(), "a tie has no one answer"
            d = polar(mean.sign()) if name.startswith("Muon") else mean
            d = d if name == "MuonUSign" else d.sign()
        self.x = (1 - LR * DECAY) * self.x - LR * d
        self.w = self.w + compress(self.x - self.w) if name == "EF21MuonSign" else self.x

    def send(self, j, grad):
        self.buffers[j] = MU * self.buffers[j] + (1 - MU) * grad
        m = (1 - MU) * grad + MU * self.buffers[j]
        if self.name in ("Muon", "SignMuon", "EF21SignMuon"):
            m = polar(m)
        if not self.name.startswith("EF21"):
            return m if self.name == "Muon" else m.sign()
        c = compress(m - self.e[j])
        self.e[j] += c
        return c


# Each kind of parameter, with its independent matrices.
KINDS = [
    ((18, 13), {}, lambda t: [t]),
    ((5, 3, 3, 3), {}, lambda t: [t.flatten(1)]),
    ((24, 21), {"split": (13, 11)}, lambda t: t.split((13, 11))),
    ((21, 24), {"split": (11, 13), "transposed": True}, lambda t: t.split((11, 13), 1)),
    ((3, 13, 15), {"batch_dims": 1}, list),
]


def local_optimizer(name, params, group, kinds=models.ZOO, **options):
    return optimizer(name, params, kinds, process_group=group, gradients="local", **options)


def _simulated(group, names, backend, picked):
    ranks, kinds = group.size(), [KINDS[number][:2] for number in picked]

    def grad(param, step, number, rank):
        # Every rank lacks one at step 1, and all but one at step 2. An even vote loses a voter.
        voters = ranks - (name in VOTING and ranks % 2 == 0)
        if (step, number) == (1, 0) or ((step, number) == (2, 0) and rank != ranks - 1):
            return None
        if (step, number) != (2, 0) and (rank + step + number) % ranks >= voters:
            return None
        return gradient(param, step, number, rank)

    for name in names:
        params = zoo(torch.float64, kinds)
        options = {"momentum": MU, "adjust_lr_fn": "none"}
        opt = local_optimizer(name, params, group, kinds, **options)
        cuts = [KINDS[number][2] for number in picked]
        simulations = [
            [Simulation(name, matrix, ranks) for matrix in cut(param.detach())]
            for param, cut in zip(params, cuts, strict=True)
        ]
        for step in range(4):
            for number, (param, cut) in enumerate(zip(params, cuts, strict=True)):
                grads = [grad(param, step, number, rank) for rank in range(ranks)]
                param.grad = grads[group.rank()]
                for part, simulation in enumerate(simulations[number]):
                    simulation.step([g if g is None else cut(g)[part] for g in grads])
            with rgkernels.use_backend(backend), models.small_buckets(300):
                opt.step()

        def check(model, params=params, cuts=cuts, simulations=simulations):
            for param, cut, parts in zip(params, cuts, simulations, strict=True):
                assert_same(cut(param), [getattr(part, model) for part in parts], 1e-10)

        check("w")
        if name == "EF21MuonSign":
            with opt.using_exact():
                check("x")
            check("w")
            opt.restore_exact()
            check("x")
        models.assert_replicas_identical(params, group)


@pytest.mark.parametrize(
    ("ranks", "backend"), [(2, "cpu"), (3, "torch"), slow(3, "cpu"), slow(4, "cpu")]
)
def test_each_method_equals_the_simulation(on_ranks, ranks, backend):
    on_ranks(ranks, _simulated, EIGHT, backend, range(len(KINDS)))


def _sent(group, name, shapes):
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    opt = getattr(optim, name)(params, process_group=group, gradients="local")
    assert opt.traffic == (0, 0)
    feed(opt, params, [0], group.rank())
    return opt.traffic


def test_many_ranks_match_the_simulation_and_add_no_traffic(tmp_path):
    pool = Pool(8, tmp_path)
    try:
        # One large matrix makes its owner a bottleneck, so its bits take the way round.
        assert pool.run(5, _simulated, ["MuonSign", "EF21MuonSign"], "cpu", [2]) == [None] * 5
        for name in VOTING:
            two, eight = (
                max(sent for sent, _ in pool.run(ranks, _sent, name, [(128, 128)] * 8))
                for ranks in (2, 8)
            )
            assert eight / (7 / 8) <= 1.01 * two / (1 / 2)
        lone = pool.run(8, _sent, "MuonSign", [(256, 256)])
        assert max(map(max, lone)) < 3 * 256 * 256 / 8
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("name", "up", "down"),
    [("Muon", 32, 32), ("EF21SignMuon", 1, 32), ("EF21MuonUSign", 1, 32), ("EF21MuonSign", 1, 1)]
    + [(name, 1, 1) for name in VOTING],
)
def test_traffic_is_the_bits_of_the_table(on_ranks, name, up, down):
    # Each of two ranks sends half the entries up, and the other half down.
    expected = 2 * 128 * 128 / 2 * (up + down) / 8
    for traffic in on_ranks(2, _sent, name, [(128, 128)] * 2):
        assert expected <= traffic.sent == traffic.received < expected + 100


def _one_rank(group):
    for name in NINE:
        for options in {}, {"decoupled_weight_decay": False}, {"cautious_weight_decay": True}:
            alone, params = zoo(), zoo()
            feed(optimizer(name, alone, **options), alone, range(4))
            feed(local_optimizer(name, params, group, **options), params, range(4))
            assert_same(params, alone, 1e-6)


def test_one_rank_equals_the_single_process_form(on_ranks):
    on_ranks(1, _one_rank)


def _long_run(group, name, dtype):
    kinds = [((9, 8), {}), ((8, 9), {}), ((7,), {"use_muon": False})]
    params = zoo(dtype, kinds)
    with torch.no_grad():
        params[0].add_(group.rank())
    opt = local_optimizer(name, params, group, kinds, lr=0.01)
    assert_same(params, zoo(dtype, kinds))
    feed(opt, params, range(200), group.rank())
    assert all(param.isfinite().all() for param in params)
    models.assert_replicas_identical(params, group)


@pytest.mark.parametrize(
    ("name", "ranks", "dtype"),
    [("EF21MuonSign", 2, torch.bfloat16), *(slow(name, 4, torch.float32) for name in EIGHT)],
)
def test_replicas_start_equal_and_stay_identical_over_200_steps(on_ranks, name, ranks, dtype):
    on_ranks(ranks, _long_run, name, dtype)


def _sixteen_bits(group):
    for name in EIGHT:
        params, exact = zoo(torch.bfloat16), zoo(torch.bfloat16).float()
        for model in params, exact:
            opt = local_optimizer(name, model, group, lr=1e-3)
            feed(opt, model, range(3), group.rank())
        models.assert_replicas_identical(params, group)
        assert_same([param.float() for param in params], exact, 0.02)
        assert not torch.equal(params[0], zoo(torch.bfloat16)[0])


def test_16_bit_replicas_round_alike(on_ranks):
    on_ranks(3, _sixteen_bits)


def _ties(group):
    def moves(grad, seed):
        params = [nn.Parameter(torch.zeros(64, 64)) for _ in range(2)]
        options = {"momentum": 0, "weight_decay": 0, "adjust_lr_fn": "none", "seed": seed}
        opt = optim.SignSGD(params, 1.0, process_group=group, gradients="local", **options)
        for _ in range(2):
            for param in params:
                param.data.zero_()
                param.grad = grad
            opt.step()
            models.assert_replicas_identical(params, group)
            yield from (param.detach().flatten().clone() for param in params)

    tied = torch.full((64, 64), group.rank() - 0.5)
    sparse = torch.zeros(64, 64)
    sparse[0, 0] = 1
    for grad in tied, sparse:
        signs = torch.stack([*moves(grad, 0), *moves(grad, 1), torch.ones(64 * 64)])
        assert (signs.abs() == 1).all()
        # No lean, and no likeness between parameters, steps, seeds or the two servers' halves.
        signs = signs.view(-1, 64 * 32)[:-1]
        assert (signs @ signs.T / (64 * 32) - torch.eye(len(signs))).abs().max() < 0.1
        assert_same(moves(grad, 0), moves(grad, 0))


def test_ties_and_zeros_get_fair_and_repeatable_signs(on_ranks):
    on_ranks(2, _ties)


def _sent_signs_are_kept(group):
    params = [nn.Parameter(torch.zeros(8, 8))]
    opt = optim.EF21MuonUSign(params, momentum=0, process_group=group, gradients="local")
    params[0].grad = torch.eye(8)
    opt.step()
    state = opt.state[params[0]]
    assert (state["grad_estimator"].abs() == 1 / 8).all()
    mean = state["grad_estimator"] / 2
    assert (mean != mean.T).any()
    dist.all_reduce(mean, group=group)
    assert (mean == 0).any()  # the ranks tossed different coins
    if "server_estimator" in state:
        assert_same([state["server_estimator"]], [mean])
    return "server_estimator" in state


def test_a_sender_keeps_the_signs_that_it_sent_for_its_zeros(on_ranks):
    assert on_ranks(2, _sent_signs_are_kept) == [True, False]


def _zeros_and_nans(group):
    kinds = [((6, 7), {})] * 4 + [((3, 6, 7), {"batch_dims": 1}), ((7,), {"use_muon": False})]
    for name in EIGHT:
        params, start = zoo(kinds=kinds), zoo(kinds=kinds)
        opt = local_optimizer(name, params, group, kinds, weight_decay=0)
        for number, param in enumerate(params):
            param.grad = gradient(param, number, group.rank())
        params[0].grad.zero_()
        if group.rank() == 1:
            params[1].grad[2, 3] = torch.nan
            params[2].grad[2, 3] = torch.inf
            params[4].grad[1, 0, 0] = params[5].grad[0] = torch.nan
        opt.step()
        assert_same(params[:1], start[:1])
        assert params[1].isnan().all()
        assert params[2].isnan().all()
        assert params[3].isfinite().all()
        assert params[4].isnan().flatten(1).any(1).tolist() == [False, True, False]
        assert params[5][0].isnan()


def test_zeros_move_nothing_and_a_nan_reaches_all_ranks_but_no_other_matrix(on_ranks):
    on_ranks(3, _zeros_and_nans)


def _abstention(group):
    params = [nn.Parameter(torch.zeros(6, 7))]
    opt = optim.SignSGD(params, 1.0, adjust_lr_fn="none", process_group=group, gradients="local")
    params[0].grad = gradient(params[0]) * (group.rank() == 1) * 1e-30
    opt.step()
    assert_same(params, [-gradient(params[0]).sign()])


def test_a_rank_of_zeros_abstains_and_a_tiny_gradient_votes(on_ranks):
    on_ranks(3, _abstention)


def _odd_shapes(group):
    kinds = [
        ((), {}),
        ((0, 3), {}),
        ((5,), {}),
        ((), {"use_muon": False}),
        ((0,), {"use_muon": False}),
    ]
    params, alone = zoo(kinds=kinds), zoo(kinds=kinds)
    for model in params, alone:
        model[2].data = model[2].data.double()
    feed(local_optimizer("SignSGD", params, group, kinds), params, range(3))
    feed(optimizer("SignSGD", alone, kinds), alone, range(3))
    assert_same(params, alone, 1e-6)


def test_scalars_empty_tensors_and_mixed_dtypes_are_exchanged(on_ranks):
    on_ranks(3, _odd_shapes)


def _auxiliary(group):
    kinds = [((7,), {"use_muon": False}), ((30, 4), {"use_muon": False}), ((4, 4), {})]
    params, alone = zoo(kinds=kinds), zoo(kinds=kinds)[:2]
    opt = local_optimizer("SignMuon", params, group, kinds)
    adamw = torch.optim.AdamW(alone, 3e-4, (0.9, 0.95), weight_decay=0)
    for step in range(3):
        for number, (param, other) in enumerate(zip(params, alone, strict=False)):
            grads = [gradient(param, step, number, rank) for rank in range(3)]
            senders = range(number, 3)  # the first rank has no gradient for the table
            other.grad = sum(grads[rank] for rank in senders) / 3
            param.grad = grads[group.rank()].clone() if group.rank() in senders else None
        with models.small_buckets():
            opt.step()
        adamw.step()
        assert_same([params[0].grad], [gradient(params[0], step, 0, group.rank())])
    moments = [opt.state[p]["exp_avg"] for p in params[:2]]
    assert_same(moments, [adamw.state[p]["exp_avg"] for p in alone], 1e-6)
    assert_same(params[:2], alone, 1e-6)
    assert params[2] not in opt.state


def test_auxiliary_gradients_are_averaged_and_left_unwritten(on_ranks):
    on_ranks(3, _auxiliary)


def _scaled(group):
    params, plain = zoo(), zoo()
    opt, other = (local_optimizer("EF21MuonUSign", model, group) for model in (params, plain))
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        loss = sum((p * gradient(p, step, n, group.rank())).sum() for n, p in enumerate(params))
        scaler.scale(loss * (torch.inf if (step, group.rank()) == (1, 1) else 1)).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    feed(other, plain, [0, 2], group.rank())
    assert_same(params, plain)


def test_an_overflow_under_one_ranks_grad_scaler_skips_the_step_on_all(on_ranks):
    on_ranks(2, _scaled)


def _added_and_copied(group):
    params = zoo()
    opt = local_optimizer("EF21MuonSign", params, group)
    feed(opt, params, [0], group.rank())
    params.append(torch.full((5, 5), float(group.rank())))
    opt.add_param_group({"params": params[-1:]})
    assert not params[-1].any()
    twins, twin = copy.deepcopy((params, opt))
    for model, optimizer_ in (params, opt), (twins, twin):
        feed(optimizer_, model, [2, 3], group.rank())
    assert_same(twins, params)
    models.assert_replicas_identical(params, group)


def test_a_new_group_and_a_deep_copy_join_the_exchange(on_ranks):
    on_ranks(2, _added_and_copied)
