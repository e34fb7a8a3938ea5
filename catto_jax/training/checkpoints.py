"""Asynchronous checkpoints. No other module knows Orbax."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from catto_jax.models.decoder import Weights
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import NO_ROOM, CannotSave, UserError, first_line
from catto_jax.training.step import TrainState


def saved_steps(folder: Path) -> list[int]:
    """The complete checkpoints: renamed on a disk, and marked as committed in a bucket."""
    return sorted(ocp.utils.checkpoint_steps(_for_orbax(folder)))


def _for_orbax(folder: Path) -> str:
    return str(folder if files.is_remote(folder) else folder.resolve())


class Saver:
    """Copies the state, then writes it while training goes on."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(_for_orbax(folder), options=options)

    def save(self, step: int, state: TrainState) -> None:
        # Separate items, so that an export reads the weights without the optimiser's moments.
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        with self._writing():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Also waits, so a run that stops on an error keeps the checkpoint that it was writing."""
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            if hosts.means_lost(error):
                raise
            raise CannotSave(
                f"Could not write a checkpoint in {self._folder} ({_cause(error)}). "
                "Earlier ones are intact: make room, and run the same command again."
            ) from None


def restore_state(folder: Path, step: int, shapes: TrainState) -> TrainState:
    """Laid out as `shapes` is, whatever mesh saved it."""
    items = {name: _restore(folder, step, name, like) for name, like in _items(shapes).items()}
    return TrainState(items["optimizer"].pop("step"), items["weights"], items["optimizer"])


def restore_weights(folder: Path, step: int, spec: ModelSpec) -> Weights:
    return _restore(folder, step, "weights", trainable_shapes(spec))


def _items(state: TrainState) -> dict[str, Any]:
    return {"weights": state.weights, "optimizer": {"step": state.step, **state.optimizer}}


def _restore(folder: Path, step: int, item: str, like: Any) -> Any:
    path = f"{_for_orbax(folder)}/{step}"
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(f"{path}/{item}", like)
    except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
        if hosts.means_lost(error):
            raise RuntimeError(str(error)) from None
        raise UserError(
            f"The checkpoint {path} cannot be read ({_cause(error)}). "
            "Move it away to use the one before it."
        ) from None


def _cause(error: BaseException) -> str:
    """The innermost error, without TensorStore's attachments. Orbax's own quote Python objects."""
    while error.__cause__:
        error = error.__cause__
    for reason in map(os.strerror, NO_ROOM):
        if reason in str(error):
            return reason
    return re.split(r" \[\w[\w ]*='", first_line(error))[0][:300]
