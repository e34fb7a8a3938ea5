"""Preference tuning in JAX that keeps a language model's confidence honest.

Each name is imported when it is first used, so `import catto_jax` loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from catto_jax import calibrators, decisions, losses, metrics, tasks
    from catto_jax.api.calibration import calibrate
    from catto_jax.api.evaluation import evaluate
    from catto_jax.api.generation import generate
    from catto_jax.api.models import load
    from catto_jax.api.scoring import score
    from catto_jax.api.trainer import Trainer
    from catto_jax.api.training import train
    from catto_jax.runtime.errors import UserError
    from catto_jax.training.pairs import Pairs
    from catto_jax.training.terms import Term

__version__ = "0.3.0"

__all__ = [
    "load",
    "train",
    "score",
    "generate",
    "evaluate",
    "calibrate",
    "Trainer",
    "Term",
    "Pairs",
    "UserError",
    "losses",
    "metrics",
    "calibrators",
    "decisions",
    "tasks",
]

_MODULES = {
    "load": "api.models",
    "train": "api.training",
    "score": "api.scoring",
    "generate": "api.generation",
    "evaluate": "api.evaluation",
    "calibrate": "api.calibration",
    "Trainer": "api.trainer",
    "Term": "training.terms",
    "Pairs": "training.pairs",
    "UserError": "runtime.errors",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"catto_jax has no {name!r}. It has {', '.join(__all__)}.")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
