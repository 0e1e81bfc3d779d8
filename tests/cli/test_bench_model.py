"""`rgkernels bench --model`, on small models of real architectures."""

import pytest
import torch

from rgkernels.bench import training
from rgkernels.bench.models import Task, build_model, muon_layers
from rgkernels.optim import Muon, param_groups
from tests.accuracy import relative_error

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {**SIZES, "intermediate_size": 24}
CONFIGS = {
    "GPT2LMHeadModel": ("gpt2", {**SIZES, "vocab_size": 50, "n_positions": 32}),
    "T5ForConditionalGeneration": ("t5", {**SIZES, "vocab_size": 50, "d_ff": 24, "d_kv": 8}),
    "MixtralForCausalLM": ("mixtral", {**WIDE, "vocab_size": 50, "num_key_value_heads": 1}),
    "ViTForImageClassification": ("vit", {**WIDE, "image_size": 32, "num_channels": 1}),
    "Wav2Vec2Model": ("wav2vec2", {**WIDE, "conv_dim": [4] * 7}),
}


@pytest.fixture
def folder_of(tmp_path):
    def save(architecture):
        kind, sizes = CONFIGS[architecture]
        config = transformers.AutoConfig.for_model(kind, architectures=[architecture], **sizes)
        config.save_pretrained(tmp_path)
        return tmp_path

    return save


@pytest.mark.parametrize("architecture", list(CONFIGS)[:4])
def test_a_whole_step_is_the_pass_and_each_optimizer(command, folder_of, architecture):
    images = "Image" in architecture
    line = f"bench --batch 3 {'' if images else '--sequence 5'} --model"
    result = command.json(line, folder_of(architecture))["training"]
    assert (result["unit"], result["units_a_step"]) == (("images", 3) if images else ("tokens", 15))
    adamw, theirs, ours = result["optimizers"].values()
    for times in (adamw, theirs, ours):
        assert times["median_ms"] == pytest.approx(result["pass_ms"] + times["optimizer_ms"])
        assert times["units_a_second"] == pytest.approx(
            1e3 * result["units_a_step"] / times["median_ms"]
        )
    assert theirs["ratio"] == pytest.approx(theirs["median_ms"] / ours["median_ms"])
    assert adamw["state_mb"] == pytest.approx(8 * result["parameters"] / 1e6, rel=0.02)
    assert theirs["state_mb"] == pytest.approx(ours["state_mb"], rel=0.02)
    assert ours["state_mb"] < 0.9 * adamw["state_mb"]


def test_the_last_line_says_how_much_faster_training_gets(command, folder_of):
    out = command(
        "bench --seconds 0.01 --sequence 8 --autocast --model", folder_of("GPT2LMHeadModel")
    )
    assert "under bfloat16 autocast" in " ".join(out.split())
    assert out.splitlines()[-1].startswith("Training is ")


def test_torchs_muon_moves_the_stacks_of_experts_as_ours_does(folder_of):
    def moves(build):
        torch.manual_seed(0)
        model = build_model(str(folder_of("MixtralForCausalLM")), CPU)
        before = {name: model.get_parameter(name).clone() for name in muon_layers(model)}
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer = build(model)
        getattr(optimizer, "attach_gradients", tuple)()
        optimizer.step()
        return [model.get_parameter(name) - weight for name, weight in before.items()]

    ours = moves(lambda model: Muon(param_groups(model), **training.HYPERPARAMETERS))
    assert max(map(relative_error, moves(training.TorchMuon), ours)) < 0.05


def test_a_timm_name_is_built_and_fed_at_its_own_size():
    pytest.importorskip("timm")
    model = build_model("test_resnet", CPU)
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape))
    Task(model, 2, 128).loss().backward()
    assert sizes == [(2, 3, 160, 160)]
    assert all(param.grad is not None for param in model.parameters())


def test_with_peers_it_races_the_models_matrices(command, folder_of):
    (result,) = command.json("bench --peers torch --model", folder_of("GPT2LMHeadModel"))["results"]
    assert result["shapes"] == {"48x16": 1, "16x16": 1, "64x16": 1, "16x64": 1}


def test_what_cannot_be_timed_gives_one_line(command, folder_of, tmp_path):
    assert "cannot read its configuration" in command.error("bench --model", tmp_path)
    assert "over the model's 32 tokens" in command.error(
        "bench --model", folder_of("GPT2LMHeadModel")
    )
    assert "reads input_values" in command.error("bench --model", folder_of("Wav2Vec2Model"))
