"""Lightning's callbacks, and the configs of LightningCLI and Hydra."""

import copy

import hydra
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning, LearningRateMonitor
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler as lrs

from rgkernels.optim import METHODS, Muon, param_groups
from tests.optim.stepping import assert_same, resumed, run, snapshot
from tests.optim.test_trainers import batches

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {
    "accelerator": "cpu",
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
USAGES = {
    "the model": lambda task: Muon(task, lr=0.02),
    "its groups": lambda task: Muon(param_groups(task), lr=0.02),
    "its parameters": lambda task: Muon(task.parameters(), lr=0.02, adamw_lr=3e-4),
    "those that train": lambda task: Muon(
        [param for param in task.parameters() if param.requires_grad], lr=0.02, adamw_lr=3e-4
    ),
    "the head": lambda task: Muon(task.head, lr=0.02),
}


class Transfer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(
            nn.Linear(8, 16), nn.Tanh(), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Tanh()
        )
        self.head = nn.Linear(16, 1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.head(self.backbone(batch[0])), batch[1])

    def train_dataloader(self):
        return batches()


class Finetuned(Transfer):
    def __init__(self, usage, schedule=None):
        super().__init__()
        self.usage, self.schedule, self.rates = usage, schedule, []

    def configure_optimizers(self):
        optimizer = self.usage(self)
        return [optimizer], [self.schedule(optimizer)] if self.schedule else []

    def on_train_start(self):
        if self.current_epoch > 1:  # Lightning freezes it anew for a resumed run
            self.backbone.requires_grad_()

    def on_train_epoch_start(self):
        """The rates of a matrix and a bias of the backbone, and of the head's bias."""
        groups = self.trainer.optimizers[0].param_groups
        rates = {p: g["lr"] * g.get("lr_ratio", 1) for g in groups for p in g["params"]}
        self.rates.append([rates.get(p) for p in (*self.backbone[3].parameters(), self.head.bias)])


def fit(task, epochs, folder, callback=None, checkpoint=None):
    callbacks = [callback or BackboneFinetuning(1), LearningRateMonitor("epoch")]
    logger = CSVLogger(folder)
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, logger=logger, **QUIET)
    trainer.fit(task, ckpt_path=checkpoint, weights_only=True)
    return trainer


def assert_all_moved(task):
    assert not any(map(torch.equal, task.parameters(), Transfer().parameters()))


@pytest.mark.parametrize("usage", USAGES)
def test_the_whole_backbone_follows_the_callbacks_rate(usage, tmp_path):
    task = Finetuned(USAGES[usage])
    trainer = fit(task, 6, tmp_path)
    assert_all_moved(task)
    assert task.rates[0] == [None, None, pytest.approx(3e-4)]
    expected = [[0.02 * share, 3e-4 * share, 3e-4] for share in (0.1, 0.2, 0.4, 0.8, 1)]
    torch.testing.assert_close(task.rates[1:], expected, rtol=1e-12, atol=0)
    (monitor,) = (c for c in trainer.callbacks if isinstance(c, LearningRateMonitor))
    groups = trainer.optimizers[0].param_groups
    assert [monitor.lrs[f"lr-Muon/{g['name']}"][-1] for g in groups] == [g["lr"] for g in groups]


@pytest.mark.parametrize(
    ("usage", "schedule", "epochs"),
    [
        *((usage, None, 3) for usage in USAGES),
        ("the model", None, 1),
        ("the model", lambda optimizer: lrs.LambdaLR(optimizer, lambda epoch: 0.8**epoch), 3),
        ("the model", lambda optimizer: lrs.OneCycleLR(optimizer, 0.02, total_steps=10), 3),
        ("the head", lambda optimizer: lrs.CyclicLR(optimizer, 0.002, 0.02, 2), 3),
    ],
)
def test_finetuning_resumes(usage, schedule, epochs, tmp_path):
    stopped, continued, unbroken = (Finetuned(USAGES[usage], schedule) for _ in range(3))
    fit(stopped, epochs, tmp_path).save_checkpoint(tmp_path / "stopped.ckpt")
    trainers = (
        fit(continued, 4, tmp_path, checkpoint=tmp_path / "stopped.ckpt"),
        fit(unbroken, 4, tmp_path),
    )
    assert_all_moved(unbroken)
    assert_same(*(snapshot(trainer.optimizers[0]) for trainer in trainers))


def test_a_callback_that_only_unfreezes_trains_at_the_scheduled_rate(tmp_path):
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, task):
            self.freeze(task.backbone)

        def finetune_function(self, task, epoch, optimizer):
            if epoch == 1:
                self.make_trainable(task.backbone)

    task = Finetuned(USAGES["the model"], lambda o: lrs.LambdaLR(o, lambda epoch: 0.5**epoch))
    fit(task, 3, tmp_path, Thaw())
    assert_all_moved(task)
    assert task.rates[2] == pytest.approx([0.005, 7.5e-5, 7.5e-5])


CONFIG = """
optimizer:
  class_path: rgkernels.optim.{method}
  init_args: {{lr: 0.02, adamw_lr: 0.001, adamw_betas: [0.8, 0.9], {more}}}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args: {{T_max: 3, eta_min: 0.002}}
"""


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("Muon", "ns_coefficients: [3, -4, 2], adjust_lr_fn: original"),
        ("NorMuon", "beta2: 0.8, momentum_dtype: bfloat16, ns_coefficients: polar_express"),
    ],
)
def test_lightning_cli_builds_it_from_a_config_and_resumes(method, more, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train"])
    (tmp_path / "given.yaml").write_text(CONFIG.format(method=method, more=more))

    def train(config, epochs, *more):
        arguments = ["fit", f"--config={config}", f"--trainer.max_epochs={epochs}", *more]
        return LightningCLI(Transfer, args=arguments, trainer_defaults=QUIET).trainer

    stopped, unbroken = train("given.yaml", 1), train("given.yaml", 3)
    stopped.save_checkpoint("stopped.ckpt")
    continued = train(f"{stopped.log_dir}/config.yaml", 3, "--ckpt_path=stopped.ckpt")
    assert_all_moved(unbroken.model)
    assert_same(snapshot(continued.optimizers[0]), snapshot(unbroken.optimizers[0]))
    hidden, vectors = continued.optimizers[0].param_groups
    assert (hidden["method"], vectors["betas"]) == (method, (0.8, 0.9))
    assert vectors["lr"] * vectors["lr_ratio"] == pytest.approx(1e-4)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("method", ["Muon", "NorMuon"])
def test_hydra_builds_it_from_a_config_and_resumes(method, partial):
    config = OmegaConf.create(
        f"""
        _target_: rgkernels.optim.{method}
        _partial_: {partial}
        lr: 0.02
        adamw_lr: 3e-4
        adamw_betas: [0.8, 0.9]
        ns_coefficients: [3, -4, 2]
        """
    )

    def build(task):
        if partial:
            return hydra.utils.instantiate(config)(params=task.parameters())
        return hydra.utils.instantiate(config, params=task.parameters())

    task = Transfer()
    first = run(build(task), [0])
    assert type(first) is METHODS[method]
    assert_all_moved(task)
    second = resumed(build(copy.deepcopy(task)), first)
    assert_same(snapshot(run(second, [1])), snapshot(run(first, [1])))
