"""`for_trainer` and Accelerate on a pretrained model, in one process and in two."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers as hf

from rgkernels.distributed.dtensor import gathered, is_dtensor
from rgkernels.optim import Muon, NorMuon, TraceLogRG, for_trainer
from tests.distributed.conftest import _pools  # noqa: F401
from tests.distributed.pool import Pool
from tests.optim.stepping import assert_same
from tests.optim.test_trainers import tiny_gpt2

pytestmark = pytest.mark.filterwarnings("ignore")

VOCABULARY = 512
ROWS = torch.randint(VOCABULARY, (16, 12), generator=torch.Generator().manual_seed(0)).tolist()
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}


def built(folder, *method, **options):
    """The optimizer that a Trainer builds."""
    args = hf.TrainingArguments(
        folder,
        learning_rate=2e-4,
        weight_decay=0.03,
        adam_beta1=0.8,
        adam_beta2=0.99,
        adam_epsilon=1e-6,
        **QUIET,
    )
    optimizer = for_trainer(args, *method, **options)
    return hf.Trainer(tiny_gpt2(), args, optimizer_cls_and_kwargs=optimizer).create_optimizer()


def test_the_arguments_of_an_adamw_run_carry_over(tmp_path):
    hidden, tables, vectors = built(tmp_path).param_groups
    assert (hidden["method"], hidden["adjust_lr_fn"]) == ("Muon", "match_rms_adamw")
    assert [(g["lr"], g["weight_decay"]) for g in (hidden, tables)] == [(2e-4, 0.03)] * 2
    assert vectors["weight_decay"] == 0
    for group in (tables, vectors):
        assert (group["lr_ratio"], group["betas"], group["eps"]) == (1, (0.8, 0.99), 1e-6)


def test_options_overrule_them_and_another_rule_leaves_adamw_its_rate(tmp_path):
    options = {"lr": 0.02, "adjust_lr_fn": "original", "beta2": 0.5, "adamw_eps": 1e-9}
    hidden, tables, _ = built(tmp_path, NorMuon, **options).param_groups
    assert (hidden["method"], hidden["lr"], hidden["beta2"]) == ("NorMuon", 0.02, 0.5)
    assert (tables["lr"] * tables["lr_ratio"], tables["eps"]) == pytest.approx((2e-4, 1e-9), abs=0)


def test_a_model_or_a_foreign_optimizer_in_the_wrong_place_is_named(tmp_path):
    with pytest.raises(TypeError, match="TrainingArguments, not a GPT2LMHeadModel"):
        for_trainer(tiny_gpt2())
    with pytest.raises(TypeError, match="such as Muon"):
        built(tmp_path, torch.optim.AdamW)


def test_a_trainer_that_passes_its_own_groups_is_routed_by_its_model(tmp_path):
    def create_optimizer(opt_model):  # as in transformers 4
        build, keywords = for_trainer(hf.TrainingArguments(tmp_path, **QUIET))
        return build([{"params": list(opt_model.parameters())}], **keywords)

    assert "transformer.wte.weight" in create_optimizer(tiny_gpt2()).param_groups[1]["param_names"]


@pytest.mark.slow
def test_importing_the_optimizers_imports_no_trainer():
    trainers = {"transformers", "timm", "lightning"}
    code = f"import sys, rgkernels.optim; assert not {trainers} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The first block of DistilGPT-2, and the start of its vocabulary, in bfloat16."""
    folder, name = tmp_path_factory.mktemp("pretrained"), "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, n_layer=1, dtype=torch.bfloat16)
    model.resize_token_embeddings(VOCABULARY)
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(name, eos_token="!", pad_token='"').save_pretrained(folder)
    return folder


@pytest.fixture
def on_two_ranks(_pools, tmp_path_factory):  # noqa: F811
    if not _pools or not _pools[-1].processes:
        _pools.append(Pool(2, tmp_path_factory.mktemp("pool")))
    return lambda *call: _pools[-1].run(2, launched, *call)


def launched(group, function, sharded, *args):
    """Calls `function` as if torchrun had started this process."""
    ranks = dict.fromkeys(["RANK", "LOCAL_RANK"], str(group.rank()))
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    address = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with (
        mock.patch.dict(os.environ, ranks | sizes | address),
        fsdp_on_cpus() if sharded else contextlib.nullcontext(),
    ):
        return function(*args)


def fsdp_on_cpus():
    """Accelerate heeds its FSDP plugin only on accelerators, though all the rest runs on gloo."""
    state = accelerate.state.AcceleratorState
    start = state.__init__

    def start_sharded(self, *args, fsdp_plugin=None, **options):
        start(self, *args, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState().distributed_type = self.distributed_type

    return mock.patch.object(state, "__init__", start_sharded)


def trainable(model):
    named = model.named_parameters()
    return {name: gathered(p.detach()).clone() for name, p in named if p.requires_grad}


def everything(model, optimizer):
    states = [optimizer.state[param] for param in model.parameters() if param.requires_grad]
    return trainable(model), [{key: gathered(t) for key, t in state.items()} for state in states]


def assert_all_moved(model, before):
    assert [name for name, p in trainable(model).items() if torch.equal(p, before[name])] == []


def trainer_for(kind, pretrained, folder, fsdp_checkpoints):
    import datasets
    import peft
    import trl

    hf.set_seed(0)
    args = (hf.TrainingArguments if kind == "Trainer" else trl.SFTConfig)(
        folder,
        learning_rate=1e-3,
        weight_decay=0.01,
        max_steps=4,
        warmup_steps=1,
        save_steps=2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        bf16=False,
        fsdp=bool(fsdp_checkpoints) or None,
        fsdp_config=fsdp_checkpoints and {"version": 2, "state_dict_type": fsdp_checkpoints},
        **QUIET,
    )
    model = hf.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.bfloat16)
    shared = {} if fsdp_checkpoints else {"process_group": dist.group.WORLD}
    options = {"args": args, "optimizer_cls_and_kwargs": for_trainer(args, **shared)}
    if kind == "Trainer":
        return hf.Trainer(model, train_dataset=DATA, **options)
    if kind == "SFTTrainer with LoRA":
        options["peft_config"] = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    return trl.SFTTrainer(model, train_dataset=datasets.Dataset.from_list(DATA), **options)


def trains_and_resumes(kind, pretrained, folder, fsdp_checkpoints=None):
    unbroken = trainer_for(kind, pretrained, folder, fsdp_checkpoints)
    before = trainable(unbroken.model)
    assert all(("lora_" in name) == ("LoRA" in kind) for name in before)
    unbroken.train()
    assert_all_moved(unbroken.model, before)
    optimizer = unbroken.optimizer.optimizer
    assert any("momentum_buffer" in state for state in optimizer.state.values())
    if fsdp_checkpoints:
        assert all(map(is_dtensor, optimizer.state))
    elif dist.is_initialized():
        assert optimizer.traffic.sent > 0

    resumed = trainer_for(kind, pretrained, folder, fsdp_checkpoints)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert_same(everything(resumed.model, resumed.optimizer), everything(unbroken.model, optimizer))
    return [param.double().sum().item() for param in trainable(resumed.model).values()]


KINDS = ["Trainer", "SFTTrainer", "SFTTrainer with LoRA"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_in_one_process(kind, pretrained, tmp_path):
    trains_and_resumes(kind, pretrained, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_under_ddp_with_the_work_shared(kind, pretrained, tmp_path, on_two_ranks):
    first, second = on_two_ranks(trains_and_resumes, False, kind, pretrained, tmp_path)
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.parametrize("kind", KINDS[::2])
def test_under_fsdp2(kind, checkpoints, pretrained, tmp_path, on_two_ranks):
    on_two_ranks(trains_and_resumes, True, kind, pretrained, tmp_path, checkpoints)


def prepared_by_accelerate(pretrained, folder):
    def prepare():
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
        model = hf.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.bfloat16)
        return accelerator, *accelerator.prepare(model, Muon(model, lr=0.002, adamw_lr=1e-3))

    def train(accelerator, model, optimizer, steps):
        for step in steps:
            tokens = torch.tensor([ROWS[2 * step + accelerator.process_index]])
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
        assert all(map(is_dtensor, optimizer.state))
        return everything(model, optimizer)

    first = prepare()
    before = trainable(first[1])
    train(*first, range(2))
    assert_all_moved(first[1], before)
    first[0].save_state(folder)
    second = prepare()
    second[0].load_state(folder)
    assert_same(train(*second, [2]), train(*first, [2]))


@pytest.mark.slow
def test_accelerate_shards_the_model_under_its_optimizer(pretrained, tmp_path, on_two_ranks):
    on_two_ranks(prepared_by_accelerate, True, pretrained, tmp_path)


@pytest.mark.slow
def test_trace_log_around_a_models_muon_trains_and_resumes(tmp_path):
    def train(checkpoint=None):
        torch.manual_seed(0)
        config = hf.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=VOCABULARY)
        model = hf.GPT2LMHeadModel(config)
        before = trainable(model)
        optimizer = TraceLogRG(Muon(model, lr=0.02), model, watch_every_steps=2)
        args = hf.TrainingArguments(tmp_path, max_steps=5, save_steps=3, **QUIET)
        hf.Trainer(model, args, train_dataset=DATA, optimizers=(optimizer, None)).train(checkpoint)
        assert_all_moved(model, before)
        assert len(optimizer.pop_spectra())
        return trainable(model)

    assert_same(train(), train(str(tmp_path / "checkpoint-3")))


@pytest.mark.slow
def test_bfloat16_gains_move_as_in_float32_on_average(pretrained):
    def moves(dtype):
        model = hf.AutoModelForCausalLM.from_pretrained(pretrained, dtype=dtype)
        gains = [m.weight for m in model.modules() if isinstance(m, torch.nn.LayerNorm)]
        before = torch.stack(gains).double()
        optimizer = Muon(model, adamw_lr=5e-5)
        for _ in range(200):
            for gain in gains:
                gain.grad = torch.ones_like(gain)
            optimizer.step()
        return (before - torch.stack(gains).double()).mean(1)

    # A gain near 1 moves about once, by 2^-7, so the mean of 768 of them spreads by 3%.
    torch.testing.assert_close(moves(torch.bfloat16), moves(torch.float32), rtol=0.1, atol=0)
