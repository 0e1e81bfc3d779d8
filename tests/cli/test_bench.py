import math
import platform
import statistics
from itertools import chain

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import rgkernels
from rgkernels import optim
from rgkernels.bench import machine, muon, peers, race
from rgkernels.bench.contestants import Contestant, Entry, eager, ours
from rgkernels.bench.memory import peak_extra_bytes
from rgkernels.bench.methods import METHODS, OPTIMIZERS
from rgkernels.bench.workloads import (
    WORKLOADS,
    Data,
    gram_operations,
    library_operations,
    plain_operations,
    workload,
)
from rgkernels.cli import setting
from tests.accuracy import relative_error

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
TINY = "--shapes 48x32:2 2x16x24"


measured_rate = machine.matmul_rate.__wrapped__


@pytest.fixture
def rates(monkeypatch):
    """Stands in for the measured matmul rates, so that no test depends on this machine's speed."""
    rates = {torch.bfloat16: 2e15, torch.float16: 2e15, torch.float32: 1e15}
    for module in (machine, muon):
        monkeypatch.setattr(module, "matmul_rate", lambda device, dtype: rates[dtype])
    return rates


pytestmark = pytest.mark.usefixtures("rates")


@pytest.mark.parametrize(
    ("name", "device", "count", "entries"),
    [
        ("mlp3", CPU, 2, 663_552),
        ("small", CPU, 48, 786_432),
        ("vit", CPU, 24, 2_654_208),
        ("resnet18", CPU, 19, 11_157_504),
        ("gpt2", CPU, 8, 14_155_776),
        ("gpt2", CUDA, 48, 84_934_656),
        ("nanochat-d12", CPU, 12, 14_155_776),
        ("nanochat-d12", CUDA, 72, 84_934_656),
        ("llama-1b", CUDA, 112, 973_078_528),
        ("moe", CUDA, 4, 402_653_184),
    ],
)
def test_workloads_have_the_size_of_their_models(name, device, count, entries):
    shapes = workload(name, device)
    assert (len(shapes), sum(map(math.prod, shapes))) == (count, entries)


def test_operation_counts_follow_the_aspect_ratio():
    assert plain_operations([(3, 40, 10)]) == 3 * 90 * 10**3
    assert gram_operations([(10, 10), (10, 40)]) == (20 + 38) * 10**3


def test_gradients_have_singular_values_that_fall_as_one_over_i():
    _, gradients = Data(CPU).draw([(64, 256), (64, 256), (3, 50, 50), (70, 9)])
    for gradient in gradients:
        values = torch.linalg.svdvals(gradient)
        expected = (1 / torch.arange(1, values.shape[-1] + 1)).expand_as(values)
        torch.testing.assert_close(values, expected)
    assert relative_error(*gradients[:2]) > 1
    assert relative_error(gradients[2][0], gradients[2][0].T) > 1


def test_a_speed_up_lies_within_its_spread():
    # Four of the five rounds have a ratio of 3.
    result = race.compared([3, 3, 9, 9, 9], [1, 1, 3, 3, 1])
    assert result["spread"][0] < result["ratio"] == 9 <= result["spread"][1]
    for theirs, mine in torch.rand(50, 2, 4).tolist():
        result = race.compared(theirs, mine)
        assert result["ratio"] == pytest.approx(statistics.median(theirs) / statistics.median(mine))
        assert result["spread"][0] <= result["ratio"] <= result["spread"][1]


def three_steps(contestant, dtype=torch.float32):
    """Weights so large that the decay moves them as far as the steps do."""
    shapes = [(48, 24), (48, 24), (2, 16, 40), (20, 20), (3, 600)]
    start, _ = Data(CPU).draw(shapes)
    weights = [10 * weight.to(dtype) for weight in start]
    grads = [torch.empty_like(weight) for weight in weights]
    entry = Entry(contestant, weights, grads)
    torch.manual_seed(0)
    for gradients in [[torch.randn(shape) for shape in shapes] for _ in range(3)]:
        torch._foreach_copy_(grads, gradients)
        entry.attach_gradients()
        entry.step()
    return [weight - 10 * first for weight, first in zip(weights, start, strict=True)]


@pytest.mark.parametrize("name", list(peers.peers(CPU, compile=False)))
def test_every_peer_does_the_same_work(name):
    exact = three_steps(ours("Muon"), torch.float64)
    moves = three_steps(peers.peers(CPU, compile=False)[name])
    # heavyball fixes its own coefficients, and bfloat16 is too short for the Gram form.
    limit = {"heavyball": 0.3, "gram": 0.1, "gram-f32": 1e-3}.get(name, 0.03)
    assert max(map(relative_error, moves, exact)) < limit


@pytest.mark.parametrize("name", ["batched-f32", "gram-f32", "timm"])
def test_peers_take_polar_express(name):
    exact = three_steps(ours("Muon", "polar_express"), torch.float64)
    moves = three_steps(peers.peers(CPU, False, "polar_express")[name])
    assert max(map(relative_error, moves, exact)) < (0.06 if name == "timm" else 1e-3)


def test_polar_express_is_measured_against_its_own_iteration(command):
    report = command.json(f"bench {TINY} --polar-express --peers torch")
    assert report["options"]["polar_express"]
    (result,) = report["results"]
    assert result["ours"]["error"] < 0.02
    assert result["peers"]["torch"]["error"] < 0.06  # it keeps the default schedule


@pytest.mark.parametrize(("cols", "cubes"), [(64, 60), (16, 30)])
def test_the_gram_peer_restarts_once_and_leaves_squares_to_the_plain_form(cols, cubes):
    entry = Entry(peers.peers(CPU, False)["gram"], *Data(CPU).draw([(16, cols), (cols, 16)]))
    with FlopCounterMode(display=False) as counter:
        entry.step()
    assert counter.get_total_flops() == 2 * cubes * 16**3 == library_operations([(2, 16, cols)])


def test_the_gram_peer_multiplies_in_float16_on_a_gpu():
    found = {name: p.products for name, p in peers.peers(CUDA, True).items() if p.gram_form}
    assert found["gram"] == found["gram-compiled"] == torch.float16
    assert set(found.values()) == {torch.float16}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [("compiled", 0.03), ("gram-compiled-f32", 1e-3)])
def test_the_compiled_peers_do_the_same_work(name, limit):
    exact = three_steps(ours("Muon"), torch.float64)
    moves = three_steps(peers.peers(CPU, compile=True)[name])
    assert max(map(relative_error, moves, exact)) < limit


def test_the_report_is_consistent(command, device):
    report = command.json(f"bench {TINY} --peers torch batched --device {device} --no-compile")
    (result,) = report["results"]
    assert result["shapes"] == {"48x32": 2, "2x16x24": 1}
    assert report["hardware"]["backend"] == rgkernels.backend_for(torch.empty(0, device=device))
    assert report["versions"]["torch"] == torch.__version__
    medians = {name: statistics.median(p["steps_ms"]) for name, p in result["peers"].items()}
    assert medians.keys() == {"torch", "batched"}
    assert result["fastest_peer"] == min(medians, key=medians.get)
    speed_up = min(medians.values()) / statistics.median(result["ours"]["steps_ms"])
    assert result["speed_up"] == pytest.approx(speed_up)
    assert report["geometric_mean"]["fastest peer"] == pytest.approx(speed_up)
    assert 0 < result["ours"]["error"] < 0.03
    assert 1e-3 < result["peers"]["torch"]["error"] < 0.1
    assert "[1/1] shapes" in command.stderr
    assert sorted(chain(*result["engines"].values())) == ["2x16x24", "48x32"]


def test_it_says_which_engine_ran_and_why(command, monkeypatch):
    assert "Engines: int16." in command(f"bench {TINY} --seconds 0.01 --peers torch")
    monkeypatch.setenv("RGKERNELS_ENGINE", "float32")
    out = command(f"bench {TINY} --seconds 0.01 --peers torch")
    assert "RGKERNELS_ENGINE asks for the float32 engine. Tuning table: none." in out
    assert "Engines: float32." in out


@pytest.mark.parametrize(("option", "dtype"), [("", "bfloat16"), ("--dtype float32", "float32")])
def test_a_checkpoint_is_timed_in_its_own_dtype(command, tmp_path, option, dtype):
    torch.save({"w": torch.ones(8, 12, dtype=torch.bfloat16)}, tmp_path / "w.pt")
    report = command.json(
        f"bench --peers torch {option} --exclude= --checkpoint", tmp_path / "w.pt"
    )
    assert report["options"]["dtype"] == dtype
    assert (report["results"][0]["ours"]["error"] > 1e-3) == (dtype == "bfloat16")


@pytest.mark.parametrize("kind", ["mps", "xpu", "cuda"])
def test_any_accelerator_that_torch_has_is_taken(monkeypatch, capsys, kind):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert [str(setting._device(name)) for name in (kind, f"{kind}:1")] == [
        f"{kind}:0",
        f"{kind}:1",
    ]
    with pytest.raises(ValueError, match="torch sees 2"):
        setting._device(f"{kind}:2")
    assert setting._device(None) == CPU
    assert f"--device {kind}" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_every_dtype_runs(command, dtype):
    (result,) = command.json(f"bench {TINY} --dtype {dtype} --peers torch batched")["results"]
    assert not result["failed"]
    assert result["ours"]["error"] < (1e-12 if dtype == "float64" else 0.01)


def test_threads_and_the_instruction_set_are_applied(command, set_threads, monkeypatch):
    monkeypatch.setenv("RGKERNELS_CPU_ISA", "portable")
    hardware = command.json("bench --shapes 8x8 --threads 3 --peers torch-f32")["hardware"]
    assert (hardware["threads"], hardware["instruction_set"]) == (3, "portable")


def test_no_arguments_means_the_cpu_workloads_in_80_columns(command, monkeypatch):
    monkeypatch.setattr(setting, "workload", lambda name, device: [(16, 24)])
    monkeypatch.setattr(race, "MAX_ROUNDS", 3)
    out = command("bench")
    rows = [line.split() for line in out.splitlines() if line.startswith(WORKLOADS)]
    assert [row[0] for row in rows] == 2 * list(WORKLOADS[:6])
    assert {len(row) for row in rows} == {7, 11}  # no cell was wrapped or left empty
    assert "geometric mean" in out
    assert "failed" not in out


def test_a_workload_may_follow_a_list_of_names(command, monkeypatch):
    monkeypatch.setattr(setting, "workload", lambda name, device: [(16, 24)])
    for arguments in ("--method Muon vit", "--peers torch batched vit"):
        assert [r["workload"] for r in command.json(f"bench {arguments}")["results"]] == ["vit"]


def test_a_peer_that_fails_is_reported_and_the_rest_run(command, monkeypatch):
    def broken(*arguments):
        print("a peer's banner")
        raise ImportError("no module named quack\nand more")

    monkeypatch.setattr(peers, "_timm", broken)
    (result,) = command.json(f"bench {TINY} --peers timm torch")["results"]
    assert result["failed"] == {"timm": "ImportError: no module named quack"}
    assert result["fastest_peer"] == "torch"
    out = command(f"bench {TINY} --seconds 0.01 --peers timm")
    assert "timm failed on shapes: ImportError" in out


def test_emulated_bfloat16_gives_way_to_float32(command, rates):
    rates[torch.bfloat16] = 1e3
    (result,) = command.json(f"bench {TINY}")["results"]
    assert result["peers"].keys() == {"torch-f32", "batched-f32", "gram-f32"}
    assert result["left_out"]["torch"] > 100
    assert "no time for torch" in command(f"bench {TINY} --seconds 0.01")


def test_a_stall_does_not_pass_for_a_slow_matmul(monkeypatch):
    stalls = [0.02] * 20

    def seconds_of(work, device):
        return stalls.pop() if stalls else 4 * len(work()) ** 3 / 2e9

    monkeypatch.setattr(machine, "seconds_of", seconds_of)
    assert measured_rate(CPU, torch.float32) == pytest.approx(2e9)


def test_contestants_alternate_and_always_see_the_same_gradients():
    turns = []

    class Vandal:
        def __init__(self, name, params):
            self.name, (self.param,) = name, params

        def step(self):
            turns.append((self.name, float(self.param.grad.sum())))
            self.param.grad.zero_()
            self.param.grad = None

    field = [Contestant(name, lambda params, n=name: Vandal(n, params)) for name in "abc"]
    race.Race(field, [(4, 4)], Data(CPU)).run(0)
    names, sums = zip(*turns, strict=True)
    assert [sorted(names[i : i + 3]) for i in range(0, len(names), 3)] == [list("abc")] * 4
    assert len(set(sums)) == 1


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.33"), reason="needs glibc's mallinfo2")
def test_extra_memory_includes_a_workspace_that_earlier_steps_allocated():
    entry = Entry(ours("Muon"), *Data(CPU).draw([(384, 1536)]))
    with rgkernels.use_backend("cpu"):
        entry.step()
        assert 1e6 < peak_extra_bytes(entry.step, CPU) < 30e6


def test_every_method_is_timed_beside_its_eager_form(command):
    assert len({getattr(optim, name) for name in OPTIMIZERS}) == 9
    results = command.json(f"bench {TINY} --method {' '.join(OPTIMIZERS)}")["results"]
    assert [result["method"] for result in results] == list(OPTIMIZERS)
    for result in results:
        extra = {"fused AdamW"} if result["method"] == "SignSGD" else set()
        assert result["baselines"].keys() == {"eager"} | extra
        assert result["times_muon"] > 0


@pytest.mark.parametrize("method", OPTIMIZERS)
def test_an_eager_form_takes_the_methods_own_steps(method):
    moved = []
    for contestant in (ours(method), eager(method, torch.float64)):
        weights, grads = Data(CPU, torch.float64).draw([(9, 20), (20, 9)])
        entry = Entry(contestant, weights, grads)
        for _ in range(3):
            entry.step()
        moved.append(weights)
    torch.testing.assert_close(*moved, rtol=0, atol=1e-10)


def test_method_names_ignore_case_and_hyphens(command):
    out = command(f"bench {TINY} --seconds 0.01 --method sign-sgd ef21muonsign")
    assert [name for name in METHODS if f"\n{name} " in out] == ["SignSGD", "EF21MuonSign"]
    assert "fused AdamW" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt3", "no workload 'gpt3': choose from mlp3"),
        ("--method adam", "no method 'adam'"),
        ("--peers adam", "no peer 'adam'"),
        ("--peers gram-compiled", "needs --compile"),
        ("--method all --polar-express", "not for --method"),
        ("--method all --peers torch", "not allowed with"),
        ("--shapes 768", "'768' is not a shape"),
        ("--shapes 0x4", "'0x4' is not a shape"),
        ("--shapes ,", "',' is not a shape"),
        ("--device tpu", "takes cpu, cuda"),
        ("--device cuda:99", "CUDA devices"),
        ("--device meta", "0 META devices"),
        ("--batch 4", "--batch needs --model"),
        ("--model resnet18 --sequence 0", "at least 1"),
        ("--threads 0", "at least 1"),
        ("--seconds nan", "must be positive"),
        ("--dtype int8", "invalid choice"),
        ("--exclude wte", "need --checkpoint"),
        ("--checkpoint missing.pt", "No such file"),
    ],
)
def test_bad_arguments_give_one_line(command, arguments, message):
    assert message in command.error(f"bench {arguments}")
