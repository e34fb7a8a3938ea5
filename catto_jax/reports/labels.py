"""Short names for settings and their values, as a figure's axes and legend show them."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from catto_jax.runtime.flag_files import INCLUDE, as_text

_SYMBOLS = {"beta": "β", "calibration_weight": "λ", "learning_rate": "rate", "lora_rank": "rank"}
_AXES = {"beta": "β", "calibration_weight": "Calibration weight λ", "flagfile": "Recipe"}
_CAPITALS = {"dpo": "DPO", "sft": "SFT", "kl": "KL", "rcft": "RCFT", "lora": "LoRA", "lr": "LR"}
_SELF_EVIDENT = ("flagfile", "model", "loss_type")  # Their values need no name beside them.
_MOST_SETTINGS = 3  # In each label. Of more, a label names those that are not as in most others.


def axis_name(setting: str) -> str:
    words = _words(setting)
    return _AXES.get(setting, words[0].upper() + words[1:])


def short_values(values: Iterable[Any]) -> dict[Any, str]:
    """A path by its last part and a number rounded, unless two values would then read alike."""
    whole = {value: as_text(value) for value in values}
    short = {
        value: f"{value:g}" if isinstance(value, float) else text.rstrip("/").rpartition("/")[2]
        for value, text in whole.items()
    }
    return short if len({*short.values()}) == len(short) else whole


def labels_of(settings: pd.DataFrame) -> list[str]:
    """For each row, such as "λ = 0.5, β = 0.1". Rows that differ get labels that differ."""
    names = _telling(settings)
    texts = {name: short_values(settings[name]) for name in names}
    usual = {n: _usual(settings[n]) for n in names if len(names) > _MOST_SETTINGS}

    def label(row: pd.Series) -> str:
        named = (name for name in names if name not in usual or row[name] != usual[name])
        parts = [_phrase(name, row[name], texts[name][row[name]]) for name in named]
        return ", ".join(parts) or ("As most others" if names else "Trained")

    return [label(row) for _, row in settings.astype(object).iterrows()]


def _telling(settings: pd.DataFrame) -> list[str]:
    """The columns that vary, but for those that a flag file stands for."""
    varying = [name for name in settings if settings[name].nunique() > 1]
    if INCLUDE not in varying:
        return varying
    within = settings.groupby(INCLUDE).nunique().max()
    return [name for name in varying if name == INCLUDE or within[name] > 1]


def _usual(values: pd.Series) -> Any:
    """A switch is named where it is on."""
    commonest = values.astype(object).value_counts().index.tolist()[0]
    return False if isinstance(commonest, bool) else commonest


def _phrase(setting: str, value: Any, text: str) -> str:
    name = _SYMBOLS.get(setting, _words(setting))
    if value is True:
        return name
    if value is False or text in ("", "none"):
        return f"no {name}" if value is False or text else f"{name} not set"
    if setting in _SELF_EVIDENT:
        return text
    return f"{name}: {text}" if isinstance(value, str) else f"{name} = {text}"


def _words(setting: str) -> str:
    return " ".join(_CAPITALS.get(word, word) for word in setting.split("_"))
