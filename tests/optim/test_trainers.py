"""Under each trainer, with accumulation and clipping, a resumed run equals an unbroken one."""

import accelerate
import lightning
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rgkernels.optim import EF21MuonSign, Muon, param_groups
from tests.optim.stepping import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")
two_methods = pytest.mark.parametrize("method", [Muon, EF21MuonSign])

CLIP = 0.05


def tiny_gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50))


def distilgpt2():
    return hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


@pytest.mark.parametrize("load", [tiny_gpt2, pytest.param(distilgpt2, marks=pytest.mark.slow)])
def test_hugging_face_trainer_fine_tunes_and_resumes(load, tmp_path):
    tokens = torch.randint(50, (12,))

    def train(checkpoint=None):
        torch.manual_seed(0)
        model = load()
        optimizer = Muon(param_groups(model), lr=0.005)
        arguments = hf.TrainingArguments(
            tmp_path,
            max_steps=5,
            save_steps=3,
            logging_steps=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_grad_norm=CLIP,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        data = [{"input_ids": tokens, "labels": tokens}] * 10
        trainer = hf.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
        trainer.train(resume_from_checkpoint=checkpoint)
        return snapshot(optimizer), [log["loss"] for log in trainer.state.log_history[:5]]

    unbroken, losses = train()
    assert losses[-1] < losses[0]
    assert_same(train(str(tmp_path / "checkpoint-3"))[0], unbroken)


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def batches():
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(2))
    return DataLoader(TensorDataset(inputs, inputs[:, :1].sin()), batch_size=4)


def optimizer_and_scheduler(method, model):
    optimizer = method(param_groups(model), lr=0.02)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def by_hand(method, epochs):
    model = network()
    optimizer, scheduler = optimizer_and_scheduler(method, model)
    for _ in range(epochs):
        for number, (inputs, targets) in enumerate(batches()):
            (nn.functional.mse_loss(model(inputs), targets) / 2).backward()
            if number % 2:
                assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    return snapshot(optimizer)


class Regression(lightning.LightningModule):
    def __init__(self, method):
        super().__init__()
        self.method, self.network = method, network()

    def training_step(self, batch):
        return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self.method, self)
        return [optimizer], [scheduler]


@two_methods
def test_lightning_resumes_and_equals_a_plain_loop(method, tmp_path):
    def fit(epochs, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=CLIP,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Regression(method), batches(), ckpt_path=checkpoint)
        return trainer

    fit(1).save_checkpoint(tmp_path / "first.ckpt")
    resumed = snapshot(fit(2, tmp_path / "first.ckpt").optimizers[0])
    assert_same(resumed, snapshot(fit(2).optimizers[0]))
    # Lightning sums the gradients' norm in the optimizer's order, which rounds differently.
    torch.testing.assert_close(resumed, by_hand(method, 2))


@two_methods
def test_accelerate_resumes_and_equals_a_plain_loop(method, tmp_path):
    for resume in (False, True):
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, step_scheduler_with_optimizer=False
        )
        model = network()
        model, loader, optimizer, scheduler = accelerator.prepare(
            model, batches(), *optimizer_and_scheduler(method, model)
        )
        if resume:
            accelerator.load_state(tmp_path)
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        accelerator.save_state(tmp_path)
    assert_same(snapshot(optimizer), by_hand(method, 2))


def test_merged_rates_are_caught_after_accelerate_has_reloaded_the_optimizer():
    model = network()
    optimizer = accelerate.Accelerator(cpu=True).prepare(Muon(param_groups(model), lr=0.02))
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10)
    model(torch.ones(8)).backward()
    with pytest.raises(ValueError, match="the method's rate"):
        optimizer.step()
