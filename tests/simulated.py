"""Predictions whose truth is known. The golden files hold the peers' outputs on these rows."""

import numpy as np


def softmax(logits):
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def predictions(count=2000, seed=0, temperature=2.5, bias=(0.8, 0, -0.5, 0)):
    """Logits and labels. The labels are drawn from `softmax((logits - bias) / temperature)`."""
    rng = np.random.RandomState(seed)
    true = rng.normal(size=(count, len(bias))) * 1.3
    labels = (true + rng.gumbel(size=true.shape)).argmax(axis=1)
    return true * temperature + np.array(bias), labels


def top(logits, labels):
    """Confidence and correctness."""
    return softmax(logits).max(axis=1), (logits.argmax(axis=1) == labels) * 1.0


def lines(logits, labels=None, **fields):
    """The rows of a predictions file."""
    columns = fields if labels is None else fields | {"label": labels.tolist()}
    return [
        {"id": f"q{i}", "logits": list(row)} | {name: each[i] for name, each in columns.items()}
        for i, row in enumerate(logits)
    ]


def pair(skill, reference_skill, shared_noise, count=20_000, seed=0):
    """An overconfident model's logits, a calibrated reference's, and the labels.

    Each model sees `skill` added to the right option, under Gaussian noise of which the two share a
    part. Its true log-odds are then `skill` times what it sees.
    """
    rng = np.random.RandomState(seed)
    labels, (common, *own) = rng.randint(4, size=count), rng.normal(size=(3, count, 4))
    ours, theirs = (
        s * (s * np.eye(4)[labels] + shared_noise**0.5 * common + (1 - shared_noise) ** 0.5 * noise)
        for s, noise in zip((skill, reference_skill), own, strict=True)
    )
    return 3 * ours, theirs, labels


def answers(count=12, samples=7, seed=0):
    """Each answer's tokens, and what its samples give. `supports[i, j, k]`: sample j implies k."""
    rng = np.random.RandomState(seed)
    return {
        "token_logps": [-rng.exponential(size=rng.randint(1, 6)) for _ in range(count)],
        "sample_logps": -rng.exponential(2, (count, samples)),
        "similarities": rng.uniform(size=(count, samples)),
        "supports": rng.uniform(size=(count, samples, samples)) < 0.6,
    }
