"""How far a model has sharpened beside its reference, in figures and in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from catto_jax.data.packing import Example
from catto_jax.reports import columns
from catto_jax.reports.columns import AGREED, Row

# Each token's log-probability, its likeliest rival's, and the entropy.
Tokens = Float[np.ndarray, "3 tokens"]
Figures = Mapping[str, float]

_HEADINGS = {"confidence": "Confidence", "token_accuracy": "Token accuracy", "entropy": "Entropy"}
_NOTICED = 0.005  # Of confidence.
_LATEST_SHARE, _MOST_UPDATES = 4, 100  # The last quarter of the updates, and no more than so many.


def token_figures(tokens: Tokens) -> dict[str, float]:
    own, rival, entropy = tokens.astype(float)
    means = np.exp(np.maximum(own, rival)).mean(), (own > rival).mean(), entropy.mean()
    return dict(zip(_HEADINGS, map(float, means), strict=True))


def of_reference(figures: Figures) -> dict[str, float]:
    return {f"ref_{name}": value for name, value in figures.items()}


def chosen(pairs: Sequence[Example], values: Sequence[Tokens]) -> Tokens:
    """From the values of each pair's responses, end to end."""
    both = zip(pairs, values, strict=True)
    return np.concatenate([own[:, : pair.target_counts[0]] for pair, own in both], axis=1)


def agreed_share(pairs: Sequence[Example], values: Sequence[Tokens]) -> float:
    both = zip(pairs, values, strict=True)
    sides = (np.split(own[0], pair.target_counts[:1]) for pair, own in both)
    return float(np.mean([first.mean() > second.mean() for first, second in sides]))


def of_history(history: Sequence[Mapping[str, Any]]) -> tuple[dict[str, float], str] | None:
    """The means of the latest updates, and where they are from, if the log has the reference's."""
    latest = history[-min(-(-len(history) // _LATEST_SHARE), _MOST_UPDATES) :]
    if not latest or "ref_confidence" not in latest[-1]:
        return None
    latest = [line for line in latest if "ref_confidence" in line]
    names = (*_HEADINGS, *of_reference(dict.fromkeys(_HEADINGS, 0.0)))
    figures = {name: float(np.mean([line[name] for line in latest])) for name in names}
    if agreed := [line[AGREED] for line in history if AGREED in line]:
        figures[AGREED] = float(np.mean(agreed))
    first, last = latest[0]["step"], latest[-1]["step"]
    span = f"updates {first} to {last}" if first < last else f"update {last}"
    return figures, f"answers in {span}"


def sentences(figures: Figures, where: str) -> list[str]:
    """The first says how far the model has sharpened."""
    change = figures["confidence"] - figures["ref_confidence"]
    verdict = f"has {'sharpened' if change > 0 else 'softened'} by {abs(change):.3f}"
    beside = {
        name: f"{figures[name]:.3f} against {figures[f'ref_{name}']:.3f}" for name in _HEADINGS
    }
    found = [
        f"The model {verdict if abs(change) >= _NOTICED else 'has not sharpened'}: on the chosen "
        f"{where}, its confidence is {beside['confidence']} for the reference, its token "
        f"accuracy {beside['token_accuracy']}, and its entropy {beside['entropy']}."
    ]
    if (temperature := figures.get("temperature")) == 1:
        found.append(
            "On its first training pairs it is no surer than the reference, so it was given no "
            "temperature."
        )
    elif temperature:
        found.append(
            f"A temperature of {temperature:.3f} makes it as sure as the reference, and is in the "
            "trained model and its last evaluation."
        )
    return found + ([agreement(figures[AGREED], "The reference")] if AGREED in figures else [])


def agreement(share: float, model: str) -> str:
    return (
        f"{model} already prefers the chosen response in {share:.0%} of the pairs. The further "
        "that is above a half, the more DPO gains by sharpening alone."
    )


def section(figures: Figures, where: str) -> tuple[str, list[Any]]:
    reference = {name: figures[f"ref_{name}"] for name in _HEADINGS}
    label = "trained, before its temperature" if figures.get("temperature", 1) != 1 else "trained"
    rows = [Row(["reference"], reference), Row([label], figures)]
    return "Drift", [" ".join(sentences(figures, where)), columns.table([""], [rows], _HEADINGS)]
