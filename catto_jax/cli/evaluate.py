"""Predictions to metrics with intervals, and a report."""

from typing import Any

from catto_jax.options import EvaluateOptions

OPTIONS = EvaluateOptions
EXAMPLE = "catto evaluate --predictions=scores.jsonl --report=report.html"


def run(options: EvaluateOptions) -> dict[str, Any]:
    from catto_jax.api.evaluation import evaluate

    return evaluate(**options.flags())
