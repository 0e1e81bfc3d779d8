"""The training loop of every recipe. Each federated client runs it, and client 0 writes."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.recipes import generators, measurements, storage
from benchmarks.recipes.arms import build_optimizer, exact_weights
from benchmarks.recipes.config import Run
from benchmarks.recipes.data import Data
from benchmarks.recipes.hardware import stamp
from benchmarks.recipes.models import build_model
from benchmarks.recipes.schedules import scheduled
from benchmarks.recipes.storage import BEST, LATEST, RECORD, Stored


class Training:
    """The state of one run: as it starts, until `load` gives it a checkpoint's."""

    def __init__(self, run: Run, data: Data, device: torch.device) -> None:
        self.run, self.data, self.device = run, data, device
        self.settings = settings = run.settings
        self.folder = storage.run_folder(run)
        self.client = dist.get_rank() if settings.clients else 0
        generators.seed_all(run.seed)
        self.model = build_model(settings, data.input_shape)
        hidden = self.model.by_role()["hidden"] if settings.log_gain else {}
        self.initial = {name: weight.detach().clone() for name, weight in hidden.items()}
        self.optimizer: Any = build_optimizer(run, self.model.to(device))
        self.sampler = data.sampler(run.seed, self.client)

        self.step = 0
        if settings.epochs:  # the sampler joins a lone last image to the batch before it
            self.period = max(1, math.ceil((data.description["train"] - 1) / settings.batch))
            self.total = settings.epochs * self.period
        else:
            assert settings.steps
            assert settings.eval_every
            self.period, self.total = settings.eval_every, settings.steps
        self.traffic = {"bytes_sent": 0, "bytes_received": 0}
        self.record: Stored = storage.identity(run, data.description) | {
            "hardware": stamp(device),
            "parameters": self.model.parameter_counts(),
            "finished": False,
            "best_step": 0,
            "history": {},
            "spectra": [],
            "corrections": [],
        }

    def train(self, save_every: int, on_step: Callable[["Training"], None]) -> None:
        """Go on from where the run stands to its end."""
        if not self.record["history"]:
            self._schedule()
            self.save(best=self.evaluate())
        while self.step < self.total:
            self.update()
            if self.step % self.period == 0 or self.step == self.total:
                self.save(best=self.evaluate())
            elif self.step % save_every == 0:
                self.save(best=False)
            on_step(self)

    def update(self) -> None:
        settings, optimizer = self.settings, self.optimizer
        self._schedule()
        self.model.train(not settings.clients)  # the clients' batch norm stays in inference mode
        optimizer.zero_grad()
        batch = [tensor.to(self.device) for tensor in self.sampler.draw(settings.batch)]
        size = len(batch[0])
        parts = (tensor.split(settings.micro_batch or size) for tensor in batch)
        for inputs, targets in zip(*parts, strict=True):
            with self._autocast():
                logits = self.model(inputs)
            loss = measurements.cross_entropy(logits, targets, settings.label_smoothing)
            (loss * (len(inputs) / size)).backward()
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip)
        if settings.clients:
            self._counted_step()
        else:
            optimizer.step()
        self.step += 1
        if self.run.optimization.trace_log:
            self.record["corrections"] += [
                {key: row[key] for key in measurements.CORRECTION_COLUMNS}
                for row in optimizer.pop_step_stats()
            ]

    def _counted_step(self) -> None:
        before = self.optimizer.traffic
        self.optimizer.step()
        self.traffic["bytes_sent"] += self.optimizer.traffic.sent - before.sent
        self.traffic["bytes_received"] += self.optimizer.traffic.received - before.received

    def _schedule(self) -> None:
        for group in self.optimizer.param_groups:
            declared = self.run.optimization.groups[group["role"]]
            group.update(scheduled(self.run, declared, self.step, self.total))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.settings.bfloat16)

    def _from_all_clients(self, value: Any) -> list[Any]:
        """Every client's `value` on client 0, and nothing on the others."""
        if not self.settings.clients:
            return [value]
        values = [None] * self.settings.clients if self.client == 0 else None
        dist.gather_object(value, values)
        return values or []

    def evaluate(self) -> bool:
        """Add a point to the record, and say whether its validation loss is the lowest yet."""
        traffic = self._from_all_clients(self.traffic)
        with generators.undisturbed(self.device), exact_weights(self.optimizer):
            if self.client:
                return False
            point = self._measure()
            if self.settings.spectra:
                rows = measurements.spectra(self.model)
                self.record["spectra"] += [{"step": self.step, **row} for row in rows]
            if self.run.optimization.trace_log:
                self.optimizer.refresh_ranks()
        if self.settings.clients:
            point |= {key: sum(counts[key] for counts in traffic) for key in self.traffic}

        history = self.record["history"]
        lowest = min(filter(math.isfinite, history.get("val_loss", ())), default=math.inf)
        for key, value in point.items():
            history.setdefault(key, []).append(value)
        if is_best := point["val_loss"] < lowest:
            self.record["best_step"] = self.step
        return is_best

    def _measure(self) -> dict[str, float]:
        point: dict[str, float] = {"steps": self.step}
        if self.settings.epochs:
            point["epochs"] = self.step // self.period
        self.model.eval()
        chunk = self.settings.micro_batch or self.settings.batch
        for split, probe in self.data.probes.items():
            with self._autocast():
                scores = measurements.loss_and_accuracy(self.model, probe, chunk, self.device)
            point[f"{split}_loss"], point[f"{split}_acc"] = scores
        point |= {f"lr_{group['role']}": group["lr"] for group in self.optimizer.param_groups}
        return point | (measurements.gains(self.model, self.initial) if self.initial else {})

    def save(self, best: bool) -> None:
        clients = self._from_all_clients(
            {
                "optimizer": self.optimizer.state_dict(),
                "sampler": self.sampler.state_dict(),
                "generators": generators.get_states(self.device),
                "traffic": self.traffic,
            }
        )
        exact = self._exact_model()
        if self.client:
            return
        self.record["finished"] = self.step == self.total
        checkpoint = {
            **{key: self.record[key] for key in ("format", "fingerprint", "config")},
            "step": self.step,
            "model": self.model.state_dict(),
            "exact_model": exact,
            "initial": self.initial,
            "clients": clients,
            "record": self.record,
        }
        # In this order a kill between two files loses nothing: a resume rewrites the later ones.
        for name in (BEST, LATEST) if best else (LATEST,):
            storage.write_checkpoint(self.folder / name, checkpoint)
        storage.write_record(self.folder / RECORD, self.record)

    def _exact_model(self) -> dict[str, torch.Tensor] | None:
        """The weights that are evaluated, where they are not the ones that train."""
        if self.run.optimization.optimizer != "EF21MuonSign":
            return None
        with exact_weights(self.optimizer):
            return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def load(self, checkpoint: Stored) -> None:
        storage.check_same_run(checkpoint, self.record, self.folder)
        own, hardware = checkpoint["clients"][self.client], self.record["hardware"]
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(own["optimizer"])
        self.sampler.load_state_dict(own["sampler"])
        generators.set_states(own["generators"], self.device)
        self.step, self.initial = checkpoint["step"], checkpoint["initial"]
        self.record, self.traffic = checkpoint["record"], own["traffic"]
        if hardware != self.record["hardware"]:
            self.record.setdefault("resumed_on", []).append({"step": self.step, **hardware})
