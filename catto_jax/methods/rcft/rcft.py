"""RCFT's rounds: each begins by measuring the model's accuracy in each bin of confidence."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from catto_jax import metrics
from catto_jax.data.examples import option_examples
from catto_jax.data.packing import Example
from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Question
from catto_jax.data.tokens import Encoder
from catto_jax.inference.forward import BatchTransform, response_logps
from catto_jax.metrics.binned import bin_centres
from catto_jax.models.decoder import Model
from catto_jax.options import TrainOptions
from catto_jax.predictions.arrays import outcomes_of_options
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.schedule import first_stage

_BINS = 10


class Questions(NamedTuple):
    """The training questions, with a response for each option."""

    examples: list[Example]
    answers: list[int]
    options: dict[bytes, Int[np.ndarray, " options"]]  # By prompt: each one's token, then -1.


def questions(
    records: Records, pairs: Sequence[Example], encoder: Encoder, cache: Path
) -> Questions:
    """Those behind the `pairs` that are trained on."""
    asked, used = cast(list[Question], records), {pair.prompt.tobytes() for pair in pairs}
    found, width = Questions([], [], {}), max(len(question.replies) for question in asked)
    for question, example in zip(asked, option_examples(asked, encoder, cache), strict=True):
        tokens = np.concatenate(example.responses)
        if not len(set(tokens.tolist())) == len(tokens) == len(example.responses):
            raise UserError(
                f"{question.where}: RCFT needs one token an option. Use --answer_by=letter."
            )
        if (prompt := example.prompt.tobytes()) in used:
            found.examples.append(example)
            found.answers.append(cast(int, question.answer))
            found.options[prompt] = np.pad(tokens, (0, width - len(tokens)), constant_values=-1)
    return found


class Rounds:
    """A round's bins are kept in `STEP.json`, since a resumed run may lack the weights of then."""

    def __init__(
        self, asked: Questions | None, options: TrainOptions, folder: Path, enter: BatchTransform
    ) -> None:
        self._asked, self._folder, self._enter = asked, folder, enter
        self._first = first_stage(options)
        self._length = math.ceil(options.rcft_steps / options.rcft_rounds)
        self._bins: Float[np.ndarray, " bins"] | None = None

    def options_of(self, pairs: Sequence[Example]) -> Int[np.ndarray, "pairs options"] | None:
        if not self._asked:
            return None
        return np.stack([self._asked.options[pair.prompt.tobytes()] for pair in pairs])

    def bins_at(self, step: int, model: Model) -> Float[np.ndarray, " bins"] | None:
        """For the update `step`, given the model before it."""
        if not self._asked:
            return None
        if step <= self._first:
            return np.asarray(bin_centres(_BINS), np.float32)
        into_round = (step - 1 - self._first) % self._length
        path = self._folder / f"{step - into_round}.json"
        if not into_round:
            stored = {"format_version": 1, "accuracies": self._measure(self._asked, model).tolist()}
            hosts.on_leader(lambda: files.write_json(path, stored))
        if not into_round or self._bins is None:
            self._bins = np.array(
                hosts.on_leader(lambda: files.read_json(path))["accuracies"], np.float32
            )
        return self._bins

    def _measure(self, asked: Questions, model: Model) -> Float[np.ndarray, " bins"]:
        """An empty bin is taken to be calibrated."""
        logits = list(response_logps(model, asked.examples, "RCFT's bins", enter=self._enter))
        confidence, correct, *_ = outcomes_of_options(logits, asked.answers)
        table = metrics.reliability(
            confidence=jnp.asarray(confidence), correct=jnp.asarray(correct), bins=_BINS
        )
        return np.where(table.counts > 0, table.accuracy, bin_centres(_BINS))
