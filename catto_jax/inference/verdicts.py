"""A model's probabilities of No and of Yes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from catto_jax.data.readers.questions import TEMPLATES
from catto_jax.data.records import Question, Request
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.scoring import RowsToScore
from catto_jax.inference.settings import ScoreSettings
from catto_jax.store import Store


def is_it_right(question: str, answer: str) -> str:
    """P(True)'s question."""
    return TEMPLATES["yes_no"].format(question=question, answer=answer)


def verdict_logps(
    model: LanguageModel | HostedModel, texts: Sequence[str], store: Store
) -> Float[np.ndarray, "texts 2"]:
    """NaN for a text that could not be scored."""
    asked = [
        Question(i, f"the question {text[:40]!r}", Request(text), ("No", "Yes"), None)
        for i, text in enumerate(texts)
    ]
    lines = RowsToScore(ScoreSettings.of({}), asked, [{}] * len(asked)).predict(model, store)
    return np.array([line["logits"] or [np.nan] * 2 for line in lines])
