import copy
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

from rgkernels import use_backend
from rgkernels.ops import signatures
from rgkernels.optim import EF21MuonSign, Muon, NorMuon, SignSGD, checks
from tests.optim.stepping import (
    assert_same,
    every_method,
    mixed,
    parameters,
    params_of,
    run,
    set_gradients,
    snapshot,
)

HALF = [torch.bfloat16, torch.float16]


@every_method
def test_a_parameter_without_a_gradient_is_skipped(method):
    optimizer = mixed(method)
    before = snapshot(optimizer)
    set_gradients(params_of(optimizer)[1:2])
    optimizer.step()
    after = snapshot(optimizer)
    assert_same(after[::2], before[::2])
    assert not torch.equal(after[1]["param"], before[1]["param"])
    assert len(optimizer.state) == 1


def test_hooks_run_once_around_a_step():
    optimizer, calls = mixed(Muon), []
    optimizer.register_step_pre_hook(lambda o, *_: calls.append(("pre", len(o.state))))
    optimizer.register_step_post_hook(lambda o, *_: calls.append(("post", len(o.state))))
    run(optimizer, [0])
    assert calls == [("pre", 0), ("post", 3)]


@every_method
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_goes_on_alone_and_alike(method, duplicate):
    optimizer = run(mixed(method, torch.bfloat16), [0])
    twin = duplicate(optimizer)
    assert_same(snapshot(run(twin, [1, 2])), snapshot(run(optimizer, [1, 2])))
    twin.add_param_group({"params": [("late", *parameters((3, 3)))]})
    assert len(run(twin, [3]).state) == 4


def test_a_refused_group_is_not_added_and_can_be_corrected():
    optimizer = Muon(parameters((3, 3)), lr=0.02)
    group = {"params": parameters((3,))}
    with pytest.raises(ValueError, match=r"parameter 0 of group 1.*Muon\(model, .*adamw_lr"):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1
    group["use_muon"] = False
    optimizer.add_param_group(group)
    assert optimizer.param_groups[1] is group
    assert group["lr"] == 3e-4


@every_method
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.float32, "exact")],
)
def test_a_bad_gradient_shows_in_its_parameter_and_no_other(method, bad, dtype, precision, device):
    results = []
    for poisoned in (False, True):
        params = parameters(*[(6, 10)] * 3, dtype=dtype, device=device)
        set_gradients(params)
        if poisoned:
            params[1].grad[2, 3] = bad
        method(params, precision=precision).step()
        results.append(params)
    assert results[1][1][2, 3].isnan()
    assert_same(results[1][::2], results[0][::2])


def _sparse_gradient(param, state):
    param.grad = param.grad.to_sparse()


def _freed_data(param, state):
    param.untyped_storage().resize_(0)


def _freed_gradient(param, state):
    param.grad.untyped_storage().resize_(0)


def _gradient_past_its_buffer(param, state):
    param.grad = param.new_ones(2 * param.numel())[param.numel() :].view_as(param)
    param.grad.untyped_storage().resize_(param.nbytes)


def _reshaped_data(param, state):
    param.data = param.data.repeat_interleave(2, dim=0)


def _expanded_data(param, state):
    param.data = param.data[:1].expand_as(param)


def _shrunk_state(param, state):
    moment = state.get("exp_avg_sq", state.get("exact_residual"))
    moment.untyped_storage().resize_(moment.nbytes - 1)


def _misshapen_state(param, state):
    key = "exp_avg" if "exp_avg" in state else "grad_estimator"
    state[key] = state[key].reshape(2, -1) if param.ndim == 2 else state[key][1:]


def _misshapen_count(param, state):
    state["step"] = state["step"].new_zeros(0)


@pytest.fixture(params=["compiled", "python"])
def _each_signature_reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(signatures, "extension", lambda: "it was not built")


@pytest.mark.usefixtures("_each_signature_reader")
@pytest.mark.parametrize("victim", ["tall", "bias"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_sparse_gradient, "sparse=False"),
        (_freed_data, "its data was freed"),
        (_freed_gradient, "its gradient was freed"),
        (_gradient_past_its_buffer, "its gradient was freed or shrunk"),
        (_reshaped_data, "zero_grad"),
        (_expanded_data, "expanded view"),
        (_shrunk_state, "freed or shrunk"),
        (_misshapen_state, "has shape"),
        (_misshapen_count, "its step has shape"),
    ],
)
def test_a_step_that_raises_names_the_parameter_and_changes_nothing(victim, spoil, message, device):
    optimizer = run(mixed(EF21MuonSign, torch.bfloat16, device), [0])
    named = dict(zip(["wide", "tall", "bias"], params_of(optimizer), strict=True))
    spoil(named[victim], optimizer.state[named[victim]])
    del optimizer.state[named.pop("wide")]  # state that is yet to be made must not appear either
    bystanders = [p for p in params_of(optimizer) if p is not named[victim]]
    before = copy.deepcopy([(p.data, optimizer.state.get(p, {})) for p in bystanders])
    with pytest.raises((ValueError, RuntimeError), match=f"'{victim}'.*{message}"):
        optimizer.step()
    assert_same([(p.data, optimizer.state.get(p, {})) for p in bystanders], before)


@pytest.mark.parametrize(
    ("number", "key", "value", "message"),
    [
        (0, "lr", -1.0, "Learning rate"),
        (0, "lr", torch.nan, "Learning rate"),
        (0, "momentum", 1.0, "momentum"),
        (0, "weight_decay", -0.1, "weight decay"),
        (0, "ns_steps", 2.5, "ns_steps"),
        (0, "precision", "half", "precision"),
        (0, "split", 4, "'wide'.*split=4"),
        (0, "maximize", True, "negate the loss"),
        (1, "lr", -1.0, "Learning rate"),
        (1, "betas", (0.9, 1.0), r"betas\[1\]"),
        (1, "betas", 0.9, "two numbers"),
        (1, "eps", -1.0, "eps"),
    ],
)
def test_a_bad_hyperparameter_is_refused_when_built_and_when_set_later(number, key, value, message):
    optimizer = run(mixed(Muon), [0])
    before = snapshot(optimizer)
    optimizer.param_groups[number][key] = value
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    with pytest.raises(ValueError, match=message):
        Muon(optimizer.param_groups)


@pytest.mark.parametrize(
    ("variable", "value"), [("RGKERNELS_BACKEND", "cuda"), ("RGKERNELS_CPU_ISA", "none")]
)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_back_end_that_cannot_run_changes_nothing(variable, value, steps, monkeypatch):
    monkeypatch.setenv("RGKERNELS_BACKEND", "cpu")
    optimizer = run(mixed(Muon, torch.bfloat16), range(steps))
    optimizer.param_groups.reverse()
    before = snapshot(optimizer)
    monkeypatch.setenv(variable, value)
    with pytest.raises(RuntimeError, match="cannot run"):
        run(optimizer, [1])
    assert_same(snapshot(optimizer), before)


@pytest.mark.usefixtures("_each_signature_reader")
@pytest.mark.parametrize("key", ["momentum_buffer", "second_momentum_buffer", "step"])
@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.double, lambda t: torch.stack([t, t], dim=-1)[..., 0]],
    ids=["dtype", "strides"],
)
def test_state_in_another_form_is_converted_and_not_misread(key, convert, device):
    odd, plain = (run(mixed(NorMuon, torch.float16, device), [0]) for _ in range(2))
    state = odd.state[params_of(odd)[0]]
    state[key] = convert(state[key])
    assert_same(snapshot(run(odd, [1])), snapshot(run(plain, [1])))


@pytest.mark.usefixtures("_each_signature_reader")
@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_have_not_changed_are_not_checked_again(method, dtype, monkeypatch):
    optimizer = run(mixed(method, dtype), [0])
    optimizer.state[params_of(optimizer)[0]].setdefault("step", 7)  # as other Muons save it
    monkeypatch.setattr(checks, "check_memory", None)
    run(optimizer, [1])
    optimizer.state.clear()
    with pytest.raises(TypeError, match="not callable"):
        optimizer.step()


@pytest.mark.parametrize(
    "edit",
    [
        lambda group: group["split"].reverse(),
        lambda group: group.update(split=None),
        lambda group: group.update(transposed=True),
        lambda group: group.update(adjust_lr_fn="match_rms_adamw"),
        lambda group: group.update(split=None, batch_dims=1),
        lambda group: group["params"].reverse(),
        lambda group: group["ns_coefficients"].reverse(),
        lambda group: group["momentum"].mul_(0.5),
    ],
)
def test_an_edited_group_steps_as_in_a_copy_that_remembers_nothing(edit):
    params = parameters((6, 2, 3), (6, 3, 2), (6, 6, 1))
    optimizer = Muon([{"params": params, "batch_dims": 0, "split": [2, 4]}])
    optimizer.param_groups[0].update(
        ns_steps=2, ns_coefficients=[(3, -4, 2), (2, -1.5, 0.5)], momentum=torch.tensor(0.9)
    )
    run(optimizer, [0, 1])
    edit(optimizer.param_groups[0])
    twin = copy.deepcopy(optimizer)
    assert_same(snapshot(run(optimizer, [2])), snapshot(run(twin, [2])))


def test_a_step_keeps_no_gradient_or_state_alive(device):
    optimizer = run(mixed(EF21MuonSign, torch.bfloat16, device), [0, 1])
    held = [weakref.ref(param.grad) for param in params_of(optimizer)]
    held += [weakref.ref(entry) for state in optimizer.state.values() for entry in state.values()]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert all(reference() is None for reference in held)


def test_a_complex_matrix_is_refused_with_the_fix():
    optimizer = Muon([("filter", *parameters((3, 3), dtype=torch.complex64))])
    with pytest.raises(RuntimeError, match=r"'filter'.*complex.*use_muon=False"):
        run(optimizer, [0])


@pytest.mark.parametrize("use_muon", [True, False])
def test_a_parameter_listed_twice_takes_one_step(use_muon):
    (twice,), (once,) = parameters((4, 4)), parameters((4, 4))
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = Muon([{"params": [twice, twice], "use_muon": use_muon}])
    for each in (optimizer, Muon([{"params": [once], "use_muon": use_muon}])):
        for seed in (0, 1):
            set_gradients(params_of(each)[:1], seed)
            each.step()
    assert_same(twice, once)


def test_two_matrices_on_one_memory_are_refused():
    (first,) = parameters((4, 4))
    optimizer = Muon([("first", first), ("second", nn.Parameter(first.data))])
    with pytest.raises(RuntimeError, match=r"'second'.*shares its memory"):
        run(optimizer, [0])
    assert not optimizer.state


def test_a_matrix_that_moves_onto_another_is_refused():
    optimizer = run(Muon(zip(["first", "second"], parameters((4, 4), (4, 4)), strict=True)), [0, 1])
    first, second = params_of(optimizer)
    second.data = first.data
    with pytest.raises(RuntimeError, match=r"'second'.*shares its memory"):
        optimizer.step()


@pytest.mark.usefixtures("_each_signature_reader")
def test_autograds_zeros_without_memory_count_as_zeros(device):
    lazy, plain = (run(mixed(Muon, device=device), [0]) for _ in range(2))
    lazy.zero_grad()
    sum(param.sgn().sum() for param in params_of(lazy)).backward()
    plain.zero_grad(set_to_none=False)
    lazy.step()
    plain.step()
    assert_same(snapshot(lazy), snapshot(plain))


@every_method
def test_an_empty_matrix_is_harmless(method, device):
    params = parameters((0, 4), (4, 4), (4, 0), device=device)
    alone = parameters((4, 4), device=device)
    run(method(params), [0, 1])
    run(method(alone), [0, 1])
    assert_same(params[1], alone[0])


def test_a_stale_graph_raises_after_a_step(device):
    optimizer = mixed(Muon, device=device)
    loss = params_of(optimizer)[0].square().sum()
    run(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_method
def test_it_follows_new_storage(method, device):
    moved, still = (run(mixed(method, device=device), [0, 1]) for _ in range(2))
    old = [param.data for param in params_of(moved)]
    kept = copy.deepcopy(old)
    for param in params_of(moved):
        param.data = param.data.clone()
        moved.state[param] = copy.deepcopy(moved.state[param])
    assert_same(snapshot(run(moved, [2])), snapshot(run(still, [2])))
    assert_same(old, kept)


@every_method
@pytest.mark.parametrize("dtype", [torch.float64, *HALF])
def test_it_follows_a_new_dtype_and_keeps_its_state(method, dtype, device):
    optimizer = run(mixed(method, device=device, momentum=0.5), [0])
    matrix, _, bias = params_of(optimizer)
    momentum = optimizer.state[matrix]["momentum_buffer"].clone()
    for param in params_of(optimizer):
        param.data = param.data.to(dtype)
    run(optimizer, [1])
    expected = (momentum.double() + matrix.grad.double()) / 2
    state = optimizer.state[matrix]["momentum_buffer"]
    assert state.dtype == torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(state.double(), expected, rtol=0, atol=1e-6)
    assert optimizer.state[bias]["exp_avg"].dtype == state.dtype
    assert optimizer.state[bias]["step"] == 2


@pytest.mark.parametrize("target", ["meta", "cuda"])
def test_it_follows_a_new_device(target):
    if target == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    optimizer = run(mixed(SignSGD, torch.bfloat16), [0])
    optimizer.param_groups[1]["params"] = []  # AdamW reads its count, which "meta" has not got
    for param in params_of(optimizer):
        param.grad = None
        torch.utils.swap_tensors(param, nn.Parameter(param.detach().to(target)))
    with use_backend("torch"):
        run(optimizer, [1])
    for param in params_of(optimizer):
        assert {entry.device.type for entry in optimizer.state[param].values()} == {target}


@every_method
def test_gradients_may_be_views_into_a_flat_buffer(method, device):
    viewed, plain = mixed(method, device=device), mixed(method, device=device)
    params = params_of(viewed)
    sizes = [1, *(param.numel() for param in params)]  # the 1 leaves them all unaligned
    for seed in (0, 1):
        run(plain, [seed])
        flat = torch.cat([params[0].new_zeros(1), *(p.grad.flatten() for p in params_of(plain))])
        kept = flat.clone()
        for param, view in zip(params, flat.split(sizes)[1:], strict=True):
            param.grad = view.view_as(param)
        viewed.step()
        assert_same(flat, kept)
    assert_same(snapshot(viewed), snapshot(plain))


def test_a_strided_parameter_moves_only_its_own_entries(device):
    (whole,) = parameters((6, 10), device=device)
    before = whole.detach().clone()
    view, packed = nn.Parameter(whole.data[:, ::2]), nn.Parameter(before[:, ::2].clone())
    run(Muon([view]), [0, 1])
    run(Muon([packed]), [0, 1])
    assert_same(view, packed)
    assert_same(whole.data[:, 1::2], before[:, 1::2])


def test_a_float32_gradient_of_a_bfloat16_matrix_is_not_rounded(device):
    (param,) = parameters((4, 4), dtype=torch.bfloat16, device=device)
    optimizer = EF21MuonSign([param], momentum=0.0)
    param.grad_dtype = torch.float32
    param.grad = torch.full((4, 4), 1 + 2**-12, device=device)
    optimizer.step()
    assert_same(optimizer.state[param]["grad_estimator"], param.grad)


def test_two_optimizers_step_in_two_threads(set_threads):
    set_threads(2)

    def build(method):
        return method(parameters((96, 200), *[(24, 24)] * 6), lr=0.02)

    def train(optimizer):
        torch.set_num_threads(2)
        with use_backend("cpu"):
            start.wait()
            run(optimizer, range(20))

    start = threading.Barrier(2)
    optimizers = [build(Muon), build(EF21MuonSign)]
    threads = [threading.Thread(target=train, args=(each,)) for each in optimizers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for each in optimizers:
        assert_same(snapshot(each), snapshot(run(build(type(each)), range(20))))


@pytest.mark.parametrize("dtype", HALF)
def test_updates_below_the_spacing_of_16_bits_add_up(dtype, device):
    param = nn.Parameter(torch.full((64, 64), 1.5, dtype=dtype, device=device))
    param.grad = torch.ones_like(param)
    optimizer = SignSGD([param], lr=1e-4, weight_decay=0, adjust_lr_fn="none")
    generator = torch.get_rng_state()
    for _ in range(50):
        optimizer.step()
    # The mean of 4,096 roundings has a deviation of 1e-4 in bfloat16.
    assert param.double().mean().item() == pytest.approx(1.5 - 50e-4, abs=4e-4)
    assert torch.equal(torch.get_rng_state(), generator)


def test_rounding_depends_on_the_seed_and_on_the_parameters_index(device):
    def rounded(seed):
        params = [nn.Parameter(torch.ones(16, 16, device=device).bfloat16()) for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        SignSGD(params, lr=2e-3, adjust_lr_fn="none", seed=seed).step()
        return params

    assert_same(rounded(0), rounded(0))
    assert not torch.equal(*rounded(0))
    assert not torch.equal(rounded(0)[0], rounded(1)[0])


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALF])
def test_matrix_state_is_float32_or_better_but_for_bfloat16_momentum(method, dtype):
    optimizer = run(mixed(method, dtype), [0])
    wide = torch.promote_types(dtype, torch.float32)
    special = {"step": torch.int64, "momentum_buffer": dtype if dtype == torch.bfloat16 else wide}
    for key, value in optimizer.state[params_of(optimizer)[0]].items():
        assert value.dtype == special.get(key, wide), key


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@every_method
def test_a_captured_step_replays_with_the_current_tensor_rate(method):
    def build():
        optimizer = mixed(method, torch.bfloat16, "cuda")
        for group in optimizer.param_groups:
            group["lr"] = torch.tensor(group["lr"], device="cuda")
        return run(optimizer, [0])

    captured, eager = build(), build()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        for group in captured.param_groups + eager.param_groups:
            group["lr"] *= 0.5
        graph.replay()
        eager.step()
    assert_same(snapshot(captured), snapshot(eager))
