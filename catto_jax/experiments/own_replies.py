"""The quickstart's pairs: a model's own reply, over a careless one.

A model is calibrated on its own samples, and no other predicts them better. So on these pairs any
confidence that it gains is overconfidence.
"""

import itertools
import random
from typing import Any

from catto_jax.data.records import Request
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.predict import generate
from catto_jax.methods.stages import as_sent, training_row

_REQUESTS = (
    "Tell me about {}.",
    "Why do people like {}?",
    "Give me one fact about {}.",
    "What is surprising about {}?",
    "Describe {} to a child.",
    "What should I know about {}?",
    "Write one sentence about {}.",
    "What is your opinion of {}?",
)
_TOPICS = (
    "apples bees bicycles boats books bridges candles castles cats chess clocks clouds comets "
    "deserts dogs drums forests gardens glaciers guitars horses islands kites lakes libraries maps "
    "markets mirrors mountains museums oceans owls paintings pianos planets poems puzzles rivers "
    "robots rockets seeds snakes spices storms trains tunnels volcanoes whales"
)
_NEW_TOKENS = 24


def make_pairs(model: LanguageModel) -> list[dict[str, Any]]:
    """A rejected reply is that to the request before, in small letters."""
    texts = [form.format(topic) for form, topic in itertools.product(_REQUESTS, _TOPICS.split())]
    draw = random.Random(0).random
    requests = [Request(text) for text in sorted(texts, key=lambda _: draw())]
    asked = [{"prompt": as_sent(request, model)} for request in requests]
    replies = [line["text"] for line in generate(model, asked, max_new_tokens=_NEW_TOKENS)]
    return [
        training_row(model, request, chosen=replies[i], rejected=replies[i - 1].lower())
        for i, request in enumerate(requests)
    ]
