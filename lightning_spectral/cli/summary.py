"""The summary that ``fit`` prints when it ends."""

import dataclasses
import math
import shlex
from pathlib import Path
from typing import override

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_spectral.analysis.auditing import audit
from lightning_spectral.analysis.report import AuditReport, format_table, get_layer_cells
from lightning_spectral.callbacks import MomentSharpCallback, TrueNormAuditCallback
from lightning_spectral.callbacks.base import ControlCallback
from lightning_spectral.callbacks.moment_sharp import get_caps
from lightning_spectral.layers.shards import is_sharded

_COLUMNS = {"layer": "layer", "shape": "shape", "cap": "cap", "bound": "bound", "true norm": "norm", "status": "status"}


class FitSummary(Callback):
    """Prints each layer's cap, proven bound and true norm, and where the run's results are."""

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Teardown follows every callback's last change to the weights, and runs in the training process.
        if stage != "fit" or not trainer.is_global_zero:
            return
        if trainer.progress_bar_callback:  # Otherwise it would be redrawn under the table.
            trainer.progress_bar_callback.teardown(trainer, pl_module, stage)
        lines = [""]
        if report := _get_final_report(trainer, pl_module):
            rows = [
                {heading: cells[key] for heading, key in _COLUMNS.items()} for cells in map(get_layer_cells, report)
            ]
            lines += [format_table(rows), ""]
        if (accuracy := trainer.callback_metrics.get("val/accuracy")) is not None:
            lines.append(f"Validation accuracy: {accuracy:.1%}")
        elif (loss := trainer.callback_metrics.get("val/loss")) is not None:
            lines.append(f"Validation loss: {loss:.3f}")
        if checkpoint := getattr(trainer.checkpoint_callback, "best_model_path", None):
            lines.append(f"Checkpoint: {_quote_path(checkpoint)}")
        loggers = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        lines += [f"See the run: tensorboard --logdir {_quote_path(logger.root_dir)}" for logger in loggers]
        print("\n".join(lines))


def _get_final_report(trainer: Trainer, model: LightningModule) -> AuditReport | None:
    callbacks, caps = trainer.callbacks, get_caps(trainer)  # type: ignore[attr-defined]
    cap_callbacks = [callback for callback in callbacks if isinstance(callback, MomentSharpCallback)]
    proofs = {name: bound for each in cap_callbacks if not each.uses_penalty for name, bound in each.bounds.items()}
    report = next((each.report for each in callbacks if isinstance(each, TrueNormAuditCallback) and each.report), None)
    has_spectral_callback = any(isinstance(each, ControlCallback | TrueNormAuditCallback) for each in callbacks)
    can_audit = has_spectral_callback and not any(map(is_sharded, model.parameters()))
    if can_audit and (report is None or not {layer.name for layer in report}.issuperset(caps)):
        # Embeddings count only when a pattern names them, as "*" does.
        report = audit(model, ks=(1,), include="*" if any(c.include for c in cap_callbacks) else None, caps=caps)
    if report is None:
        return None
    layers = [dataclasses.replace(x, bound=min(x.bound, proofs.get(x.name, math.inf))) for x in report]
    return dataclasses.replace(report, layers=layers)


def _quote_path(path: str) -> str:
    is_local = Path(path).is_relative_to(Path.cwd())
    return shlex.quote(str(Path(path).relative_to(Path.cwd())) if is_local else path)
