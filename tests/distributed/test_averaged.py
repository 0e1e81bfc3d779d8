"""DDP and DTensors against one process, on the same averaged gradients."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rgkernels
from rgkernels import optim
from rgkernels.backends import cpu
from rgkernels.distributed import link
from rgkernels.distributed.link import Link
from rgkernels.optim import reference
from tests.accuracy import relative_error
from tests.distributed import models
from tests.distributed.models import NINE, assert_same, assert_same_run, feed, optimizer, slow, zoo
from tests.optim.own_methods import Damped, unfused

OPTIONS = {
    "Muon": {"cautious_weight_decay": True},
    "SignMuon": {"nesterov": False},
    "EF21MuonUSign": {"decoupled_weight_decay": False},
    "NorMuon": {"equilibrate": True, "renormalize": True},
}


def compare(name, spread, dtype=torch.float32, kinds=models.ZOO, tolerance=0.0, **options):
    """Three steps after `spread(params)`, which returns the options that make them distributed."""
    options = {**OPTIONS.get(name, {}), **options}
    alone, params = zoo(dtype, kinds), zoo(dtype, kinds)
    extra = spread(params)
    single = optimizer(name, alone, kinds, **options)
    opt = optimizer(name, params, kinds, **options, **extra)
    feed(single, alone, range(3))
    with models.small_buckets():
        feed(opt, params, range(3))
    assert_same_run(opt, params, single, alone, tolerance)
    return params


def under_ddp(group):
    return lambda params: {"process_group": group}


def under_fsdp(mesh):
    return lambda params: models.sharded(params, mesh) and {}


def _ddp(group, names, dtype, backend):
    with rgkernels.use_backend(backend):
        for name in names:
            tolerance = 0.0 if backend == "cpu" and dtype != torch.float64 else 1e-12
            params = compare(name, under_ddp(group), dtype, tolerance=tolerance)
            models.assert_replicas_identical(params, group)


@pytest.mark.parametrize("ranks", [1, slow(2), slow(3), 4])
def test_ddp_equals_one_process_bit_for_bit(on_ranks, ranks):
    on_ranks(ranks, _ddp, NINE, torch.float32, "cpu")


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [(torch.bfloat16, "cpu"), (torch.float64, "cpu"), (torch.float64, "torch")],
)
def test_ddp_equals_one_process_in_other_dtypes_and_back_ends(on_ranks, dtype, backend):
    on_ranks(3, _ddp, ["Muon", "EF21MuonSign", "NorMuon"], dtype, backend)


def _fsdp(group, names, dtype, backend, tolerance):
    with rgkernels.use_backend(backend):
        for name in names:
            compare(name, under_fsdp(models.mesh_of(group)), dtype, tolerance=tolerance)


@pytest.mark.parametrize("ranks", [1, slow(2), slow(3), 4])
def test_fully_shard_equals_one_process(on_ranks, ranks):
    on_ranks(ranks, _fsdp, NINE, torch.float32, "cpu", 1e-6)


def test_fully_shard_equals_one_process_on_the_fallback(on_ranks):
    on_ranks(3, _fsdp, ["SignSGD", "EF21MuonSign", "NorMuon"], torch.float64, "torch", 1e-12)


def _sixteen_bits(group):
    kinds = [((18, 12), {}), ((2, 9), {}), ((5, 6, 8), {"batch_dims": 1})]
    for name in ["Muon", "SignSGD", "EF21MuonSign"]:
        compare(name, under_fsdp(models.mesh_of(group)), torch.bfloat16, kinds)


def test_shards_of_16_bit_parameters_round_as_the_whole_does(on_ranks):
    on_ranks(3, _sixteen_bits)


def _coupled_downlink(group):
    spread = under_fsdp(models.mesh_of(group))
    compare("EF21MuonSign", spread, tolerance=1e-6, decoupled_weight_decay=False)


def test_coupled_decay_of_shards_acts_once_and_on_the_exact_model(on_ranks):
    on_ranks(2, _coupled_downlink)


def _one_matrix(group):
    for spread in under_ddp(group), under_fsdp(models.mesh_of(group)):
        compare("Muon", spread, kinds=[((3, 8), {})])


def test_more_ranks_than_matrices(on_ranks):
    on_ranks(4, _one_matrix)


def _meshes(group, names):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    kinds = models.ZOO[:-1]
    for placements in [
        (Shard(0), Shard(1)),
        (Shard(0), Shard(0)),
        (Shard(1), Replicate()),
        (Replicate(), Replicate()),
    ]:

        def spread(params, placements=placements):
            for number, param in enumerate(params):
                params[number] = nn.Parameter(models.placed(param.detach(), mesh, placements))
            return {}

        for name in names:
            compare(name, spread, kinds=kinds, tolerance=1e-6)
    for name in names:
        compare(name, under_fsdp(mesh), tolerance=1e-6)


@pytest.mark.parametrize("names", [["NorMuon"], slow(["Muon", "SignSGD", "EF21MuonSign"])])
def test_hybrid_and_two_dimensional_meshes_equal_one_process(on_ranks, names):
    on_ranks(4, _meshes, names)


def _tensor_parallel(group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    alone = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5)).double()
    model = copy.deepcopy(alone)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    data = torch.randn(3, 8, 6, dtype=torch.float64)
    for net in alone, model:
        matrices, biases = ([p for p in net.parameters() if p.ndim == n] for n in (2, 1))
        opt = optim.NorMuon([{"params": matrices}, {"params": biases, "use_muon": False}], lr=0.1)
        for batch in data:
            net(batch).square().mean().backward()
            opt.step()
            opt.zero_grad()
    assert_same(model.parameters(), alone.parameters(), 1e-10)


def test_fully_shard_over_tensor_parallelism_trains_as_one_process(on_ranks):
    on_ranks(4, _tensor_parallel)


def _channels_last(group):
    def convolution(**options):
        weight = zoo()[2].detach().contiguous(memory_format=torch.channels_last).double()
        params = [nn.Parameter(weight)]
        feed(optim.EF21MuonSign(params, lr=0.1, **options), params, range(3))
        assert params[0].is_contiguous(memory_format=torch.channels_last)
        return params

    assert_same(convolution(process_group=group), convolution(), 1e-12)
    assert_same(convolution(process_group=group, gradients="local"), convolution(), 1e-12)


def test_a_channels_last_convolution_takes_the_same_step(on_ranks):
    on_ranks(2, _channels_last)


def _reference(group):
    def run(preset):
        params = zoo(kinds=[((18, 12), {}), ((12, 12), {}), ((7,), {})])
        groups = [
            {"params": list(params[:2]), "use_muon": True},
            {"params": [params[2]], "use_muon": False},
        ]
        opt = preset(groups)
        feed(opt, params, range(3))
        return params, opt.traffic

    params, traffic = run(reference.MuonWithAuxAdam)
    assert_same(params, run(reference.SingleDeviceMuonWithAuxAdam)[0])
    assert traffic.sent + traffic.received >= 3 * 4 * (18 * 12 + 12 * 12)  # owners send to all


def test_the_reference_preset_shares_its_work_over_the_default_group(on_ranks):
    on_ranks(4, _reference)


def _stale_graph(group):
    params = zoo(kinds=[((4, 4), {})])
    loss = params[0].square().sum()
    feed(optim.Muon(params, process_group=group), params, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_weights_that_arrive_from_their_owner_make_a_stale_graph_raise(on_ranks):
    on_ranks(2, _stale_graph)


def _polar_work(group):
    kinds = [((32, 32), {}), ((6, 16, 16), {"batch_dims": 1}), ((32, 32), {})]
    params = zoo(kinds=kinds)
    opt = optimizer("Muon", params, kinds, process_group=group)
    with mock.patch.object(cpu, "step", wraps=cpu.step) as step:
        feed(opt, params, [0])
    layouts = [slot.layout for call in step.call_args_list for slot in call.args[0]]
    return sorted(each.rows * each.cols for each in layouts for _ in range(each.batch))


def test_each_polar_step_runs_on_one_rank_and_stacks_are_shared(on_ranks):
    assert on_ranks(2, _polar_work) == [[256, 256, 256, 1024]] * 2


def _collectives(group, kinds):
    params = models.sharded(zoo(kinds=kinds), models.mesh_of(group))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap:
        feed(optimizer("Muon", params, kinds), params, [0])
    return swap.call_count


def test_a_bucket_of_shards_travels_in_one_collective_each_way(on_ranks):
    assert on_ranks(2, _collectives, [((8, 8), {})] * 24) == [2, 2]


def test_experts_that_are_whole_where_they_are_do_not_travel(on_ranks):
    assert on_ranks(2, _collectives, [((5, 8, 8), {"batch_dims": 1})]) == [0, 0]


def _own_method(group, mode):
    spread = under_ddp(group) if mode == "ddp" else under_fsdp(models.mesh_of(group))
    for method in (Damped, unfused(optim.EF21MuonSign), unfused(optim.NorMuon)):
        with mock.patch.object(optim, "Own", method, create=True):
            compare("Own", spread, torch.float64, tolerance=1e-10)
    with pytest.raises(ValueError, match="direction of its own"):
        Damped(zoo()[:1], process_group=group, gradients="local")


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_method_of_ones_own_takes_the_single_process_step(on_ranks, mode):
    on_ranks(3, _own_method, mode)


def _in_float16(group):
    """Each parameter at a scale of its own, and with empty shards."""
    kinds = [
        ((70, 90), {}),
        ((2, 9), {}),
        ((66, 64), {"transposed": True}),
        ((12, 10), {"split": 2}),
    ]
    sent = []
    swap = Link.swap

    def spy(self, outgoing, incoming):
        sent.extend((t.shape[1], t.dtype) for tensors in outgoing for t in tensors)
        return swap(self, outgoing, incoming)

    for name, scale in (("Muon", 1e-12), ("NorMuon", 1e30), ("Muon", 1.0)):
        alone, params = zoo(kinds=kinds), models.sharded(zoo(kinds=kinds), models.mesh_of(group))
        for some in (alone, params):
            opt = optimizer(
                name, some, kinds, precision="float16", eps=0.0, lr=1.0, weight_decay=1.0
            )
            for param in some:
                param.grad = models.placed_like(models.gradient(param, 0) * scale, param)
            with mock.patch.object(Link, "swap", spy):
                opt.step()
        for param, expected in zip(params, alone, strict=True):
            assert relative_error(models.whole(param), expected) < 0.01
    assert set(sent) == {(10, torch.float32), *((cols, torch.float16) for cols in (90, 9, 64))}


def test_shards_travel_in_float16_to_an_engine_that_rounds_them_so(on_ranks):
    on_ranks(3, _in_float16)


def _rounded_and_narrow(group):
    spread = under_fsdp(models.mesh_of(group))
    compare("Muon", spread, torch.bfloat16, kinds=[((37,), {"use_muon": False})], lr=0.1)
    compare("Muon", spread, tolerance=1e-6, momentum_dtype=torch.bfloat16)
    with rgkernels.checking_steps():
        params = compare("NorMuon", spread, tolerance=1e-6)
    for opt in (optimizer("Muon", params), optimizer("Muon", zoo())):
        with pytest.raises(RuntimeError, match="DDP or FSDP2"), opt.in_backward():
            pass


def test_16_bit_adamw_and_the_memory_options_under_fsdp(on_ranks):
    on_ranks(3, _rounded_and_narrow)


def _swapped_for_dtensors(group):
    alone, params = zoo(), zoo()
    single, opt = optimizer("NorMuon", alone), optimizer("NorMuon", params)
    feed(opt, params, [0])
    models.sharded(params, models.mesh_of(group))
    for one, param in zip(opt.param_groups, params, strict=True):
        one["params"] = [param]
    feed(opt, params, [1, 2])
    feed(single, alone, range(3))
    assert_same_run(opt, params, single, alone, 1e-6)


def test_parameters_can_be_swapped_for_dtensors_between_steps(on_ranks):
    on_ranks(2, _swapped_for_dtensors)


def _offloaded(group):
    """As on NCCL, the group serves another device than the shards', so both detours are taken."""
    twins, elsewhere = [], torch.device("cpu", 0)
    gloo = dist.ProcessGroupGloo

    def offload(params):
        model = nn.Module()
        model.weights = params
        fully_shard(model, mesh=models.mesh_of(group), offload_policy=CPUOffloadPolicy(False))
        return {}

    with (
        mock.patch.object(link, "served_types", return_value=["cuda"]),
        mock.patch.object(link, "_carrier", return_value=elsewhere),
        mock.patch.object(dist, "ProcessGroupGloo", lambda *a: twins.append(gloo(*a)) or twins[-1]),
        mock.patch.object(cpu, "step", wraps=cpu.step) as kernels,
    ):
        compare("NorMuon", offload, tolerance=1e-6)
        compare("Muon", under_ddp(group))
    assert len(twins) == 1
    assert kernels.called


def test_offloaded_shards_travel_by_the_groups_device_and_the_check_over_gloo(on_ranks):
    on_ranks(2, _offloaded)


def _zero_redundancy(group):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))

    model, alone = network(), network()
    options = {"lr": 0.02, "eps": 1e-3}
    opt = ZeroRedundancyOptimizer(optim.param_groups(model), optim.Muon, group, **options)
    feed(opt, list(model.parameters()), range(3))
    feed(optim.Muon(optim.param_groups(alone), **options), list(alone.parameters()), range(3))
    assert_same(model.parameters(), alone.parameters())


def test_zero_redundancy_keeps_the_methods_eps_out_of_adamw(on_ranks):
    on_ranks(2, _zero_redundancy)
