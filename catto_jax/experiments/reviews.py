"""The quickstart's task: how did the writer of a made-up review rate the thing?

A review's two adjectives make one rating likely, but not certain. So a model can learn much of
the task and can never be sure, and the best possible accuracy is known.
"""

import itertools
import random
from typing import Any

RATINGS = ["bad", "mixed", "good"]
TEMPLATE = r"Is the review bad, mixed or good? Answer with one word.\nReview: {question}"
NOISE = 0.3  # The share of ratings that are drawn at random, whatever the words.
BEST_ACCURACY = 1 - NOISE + NOISE / len(RATINGS)

_THINGS = ("film", "book", "meal", "hotel", "show", "album", "game", "play", "trip", "class")
_PRAISE = ("lovely", "great", "charming", "excellent", "delightful", "wonderful", "superb", "fun")
_BLAME = ("awful", "dull", "boring", "terrible", "dreadful", "poor", "horrible", "annoying")


def make_questions(count: int, seed: int) -> list[dict[str, Any]]:
    """`count` different reviews, with the three kinds of wording in turn."""
    rng = random.Random(seed)
    wordings = [
        [*itertools.permutations(_BLAME, 2)],
        [*itertools.product(_PRAISE, _BLAME), *itertools.product(_BLAME, _PRAISE)],
        [*itertools.permutations(_PRAISE, 2)],
    ]
    each = -(-count // len(RATINGS))
    pools = [rng.sample(list(itertools.product(_THINGS, words)), each) for words in wordings]
    questions = []
    for number in range(count):
        turn, likely = divmod(number, len(RATINGS))
        thing, (first, second) = pools[likely][turn]
        answer = rng.randrange(len(RATINGS)) if rng.random() < NOISE else likely
        link = "but" if RATINGS[likely] == "mixed" else "and"
        review = f"The {thing} was {first} {link} {second}."
        questions.append({"id": number, "question": review, "choices": RATINGS, "answer": answer})
    return questions
