"""RCFT's term, and its rounds: each begins by measuring the accuracy in each bin of confidence."""

import math
from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from catto_jax import losses, metrics
from catto_jax.data.examples import option_examples
from catto_jax.data.packing import Example
from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Question
from catto_jax.data.tokens import Encoder
from catto_jax.metrics.binned import bin_centres, bin_index
from catto_jax.predictions.arrays import outcomes_of_options
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store
from catto_jax.training.builtin.terms import sft
from catto_jax.training.pairs import Pairs, PerPair
from catto_jax.training.stages import Stage, StageContext
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import StageInputs

_BINS = 10


def rcft(pairs: Pairs) -> PerPair:
    probs, accuracies = pairs.option_probs, pairs.extra["accuracies"]
    assert probs is not None and pairs.option_mask is not None
    accuracy = accuracies[bin_index(probs.max(axis=1), len(accuracies))]
    return losses.rcft_loss(probs=probs, bin_accuracy=accuracy, where=pairs.option_mask)


class RcftStage(Stage):
    """A round's bins are kept in `rcft/STEP.json`: a resumed run may lack the weights of then."""

    example_inputs = StageInputs(
        np.zeros((1, 2), np.int32), {"accuracies": np.zeros(_BINS, np.float32)}
    )

    def __init__(self, steps: int, weight: float, rounds: int, sft_smoothing: float) -> None:
        terms = [Term("sft", sft, 1.0, {"smoothing": sft_smoothing}), Term("rcft", rcft, weight)]
        super().__init__("RCFT's stage", terms, steps)
        self._round_length = math.ceil(steps / rounds)
        self.identity = self._round_length if weight else None
        self._examples: list[Example] = []  # The questions, with a response for each option.
        self._answers: list[int] = []
        self._options: dict[bytes, Int[np.ndarray, " options"]] = {}  # Tokens, by the prompt.
        self._accuracies: list[float] = []

    def check(self, records: Records) -> None:
        if not isinstance(records[0], Question):
            raise UserError(f"{records[0].where}: RCFT needs questions with options, not pairs.")

    def prepare(
        self, records: Records, pairs: Sequence[Example], encoder: Encoder, store: Store
    ) -> None:
        asked, used = cast(list[Question], records), {pair.prompt.tobytes() for pair in pairs}
        width = max(len(question.replies) for question in asked)
        for question, example in zip(asked, option_examples(asked, encoder, store), strict=True):
            tokens = np.concatenate(example.responses)
            if not len(set(tokens.tolist())) == len(tokens) == len(example.responses):
                raise UserError(
                    f"{question.where}: RCFT needs one token an option. Use `answer_by='letter'`."
                )
            if (prompt := example.prompt.tobytes()) in used:
                self._examples.append(example)
                self._answers.append(cast(int, question.answer))
                self._options[prompt] = np.pad(tokens, (0, width - len(tokens)), constant_values=-1)

    def inputs(self, context: StageContext) -> StageInputs:
        into_round = context.done % self._round_length
        path = context.folder and context.folder / "rcft" / f"{context.step - into_round}.json"
        if not into_round:
            self._accuracies = self._measure(context).tolist()
            if path:
                stored = {"format_version": 1, "accuracies": self._accuracies}
                hosts.on_leader(lambda: files.write_json(path, stored))
        elif path and not self._accuracies:
            self._accuracies = hosts.on_leader(lambda: files.read_json(path))["accuracies"]
        options = np.stack([self._options[pair.prompt.tobytes()] for pair in context.pairs])
        return StageInputs(options, {"accuracies": np.array(self._accuracies, np.float32)})

    def _measure(self, context: StageContext) -> Float[np.ndarray, " bins"]:
        """An empty bin is taken to be calibrated."""
        logits = context.logps(self._examples, "RCFT's bins")
        confidence, correct, *_ = outcomes_of_options(logits, self._answers)
        table = metrics.reliability(
            confidence=jnp.asarray(confidence), correct=jnp.asarray(correct), bins=_BINS
        )
        return np.where(table.counts > 0, table.accuracy, bin_centres(_BINS))
