"""A run's figures in Weights & Biases. No other module knows that package."""

import importlib.util
import os
import uuid
from collections.abc import Mapping
from typing import Any

from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.training.folder import RunFolder
from catto_jax.training.settings import TrainSettings

_RECORD = "wandb.json"
_AXIS = "update"  # W&B's own step may never go back, and a resumed run goes back to its checkpoint.


def check_installed(settings: TrainSettings) -> None:
    if settings.report_to == "wandb" and not importlib.util.find_spec("wandb"):
        raise UserError(
            "`report_to='wandb'` needs the wandb package. Install catto_jax with its [wandb] extra."
        )


class WandbRun:
    """For the leading process. The key, project and mode come from W&B's own settings."""

    def __init__(self, folder: RunFolder | None, settings: TrainSettings) -> None:
        import wandb

        record = folder.path / _RECORD if folder else None
        stored = files.read_json(record) if record and record.exists() else {}
        self.is_resumed = "id" in stored
        run_id = str(stored.get("id") or uuid.uuid4().hex[:12])
        try:
            self._run = wandb.init(
                id=run_id,
                resume="allow",
                reinit="create_new",  # A Python caller may have a run of their own.
                project=stored.get("project") or os.environ.get("WANDB_PROJECT") or "catto",
                entity=stored.get("entity"),
                name=folder.path.resolve().name if folder else None,
                dir=folder.path if folder and not files.is_remote(folder.path) else None,
                config=settings.recorded(),
                allow_val_change=True,
                settings=wandb.Settings(console="off"),
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(
                f"W&B did not start ({first_line(error)}). Run `wandb login`, set "
                "WANDB_MODE=offline, or leave out `report_to`."
            ) from None
        if record:
            where = {"project": self._run.project, "entity": self._run.entity or None}
            files.write_json(record, {"format_version": 1, "id": run_id, **where})
        self._run.define_metric("*", step_metric=_AXIS)

    def log(self, step: int, scalars: Mapping[str, Any]) -> None:
        self._run.log({_AXIS: step, **scalars})

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
