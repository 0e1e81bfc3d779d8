"""The wrapper's own analyses, logged from the callbacks of real trainers."""

import io

import pandas as pd
import pytest
import torch

from rgkernels.cli import main
from rgkernels.optim import TraceLogRG
from tests.optim.test_trace_log import loss_of, network

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_a_trainer_callback_gets_the_spectra_that_its_checkpoints_have(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    schedulefree = pytest.importorskip("schedulefree")

    class Spectra(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            tables.append(optimizer.optimizer.pop_spectra())

    def trainer(base, **arguments):
        opt = TraceLogRG(base, model, watch_every_steps=2)
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=5, use_cpu=True, report_to=[], disable_tqdm=True, **arguments
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 12))]
        return transformers.Trainer(
            model, settings, train_dataset=data, optimizers=(opt, None), callbacks=[Spectra()]
        )

    config = transformers.GPT2Config(vocab_size=50, n_positions=12, n_embd=32, n_layer=1, n_head=2)
    model, tables = transformers.GPT2LMHeadModel(config), []
    trainer(torch.optim.AdamW(model.parameters(), lr=0.01), save_steps=2, warmup_steps=2).train()
    logged = pd.concat(tables)
    assert logged.step.tolist() == [0] * 4 + [2] * 4 + [4] * 4

    capsys.readouterr()
    assert main(["spectrum", "--csv", str(tmp_path)]) == 0
    saved = pd.read_csv(io.StringIO(capsys.readouterr().out), index_col="parameter")
    for step in (2, 4):
        ours, theirs = (table[table.step == step].alpha.to_dict() for table in (logged, saved))
        assert ours == pytest.approx(theirs)

    base = schedulefree.AdamWScheduleFree(model.parameters())  # it refuses to step before train()
    assert trainer(base, save_strategy="no").train().global_step == 5


def test_a_lightning_callback_logs_them_and_its_checkpoint_reads(tmp_path, capsys):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, width=24):
            super().__init__()
            self.save_hyperparameters()
            self.model = network()

        def training_step(self, _):
            return loss_of(self.model)

        def configure_optimizers(self):
            return TraceLogRG(torch.optim.AdamW(self.parameters()), self, watch_every_steps=2)

    class Spectra(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            for step, table in trainer.optimizers[0].pop_spectra().groupby("step"):
                trainer.logger.log_metrics(table.alpha.dropna().to_dict(), int(step))

    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    trainer = lightning.Trainer(
        max_steps=5,
        accelerator="cpu",
        logger=logger,
        callbacks=Spectra(),
        enable_progress_bar=False,
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(range(2)))
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert logged.step.tolist() == [0, 2, 4]
    assert logged["model.0.weight"].notna().all()

    capsys.readouterr()
    assert main(["spectrum", "--csv", trainer.checkpoint_callback.best_model_path]) == 0
    saved = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert saved.parameter.tolist() == ["model.0.weight", "model.2.weight", "model.4.weight"]
