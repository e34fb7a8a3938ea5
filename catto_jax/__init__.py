"""Preference tuning in JAX that keeps a language model's confidence honest.

Each name is imported when it is first used, so `import catto_jax` loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from catto_jax import calibrators, confidence, decisions, losses, metrics, tasks
    from catto_jax.confidence import Answers, Estimator
    from catto_jax.experiments.sweep.run import sweep
    from catto_jax.experiments.table.run import table
    from catto_jax.inference.estimate import estimate
    from catto_jax.inference.load import load
    from catto_jax.inference.predict import generate, score
    from catto_jax.methods.dca.run import dca
    from catto_jax.methods.litcab.claims import claims
    from catto_jax.methods.litcab.run import litcab
    from catto_jax.methods.task_calibration.compare import compare
    from catto_jax.methods.task_calibration.decide import decide
    from catto_jax.predictions.calibrate import calibrate
    from catto_jax.reports.evaluate import evaluate
    from catto_jax.runtime.errors import UserError
    from catto_jax.training.pairs import Pairs
    from catto_jax.training.run import train
    from catto_jax.training.terms import Term
    from catto_jax.training.trainer import Trainer

__version__ = "0.3.0"

__all__ = [
    "load",
    "train",
    "score",
    "generate",
    "estimate",
    "evaluate",
    "calibrate",
    "decide",
    "compare",
    "dca",
    "litcab",
    "claims",
    "sweep",
    "table",
    "Trainer",
    "Term",
    "Pairs",
    "Estimator",
    "Answers",
    "UserError",
    "losses",
    "metrics",
    "calibrators",
    "confidence",
    "decisions",
    "tasks",
]

_MODULES = {
    "load": "inference.load",
    "train": "training.run",
    "score": "inference.predict",
    "generate": "inference.predict",
    "estimate": "inference.estimate",
    "evaluate": "reports.evaluate",
    "calibrate": "predictions.calibrate",
    "decide": "methods.task_calibration.decide",
    "compare": "methods.task_calibration.compare",
    "dca": "methods.dca.run",
    "litcab": "methods.litcab.run",
    "claims": "methods.litcab.claims",
    "sweep": "experiments.sweep.run",
    "table": "experiments.table.run",
    "Trainer": "training.trainer",
    "Term": "training.terms",
    "Pairs": "training.pairs",
    "Estimator": "confidence",
    "Answers": "confidence",
    "UserError": "runtime.errors",
}


if not TYPE_CHECKING:  # A type checker would take any name to exist.

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"catto_jax has no {name!r}. It has {', '.join(__all__)}.")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
