"""Measuring a model on held-out sets, and keeping the results."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from catto_jax import losses
from catto_jax.inference.forward import BatchTransform, response_logps, token_stats, total_logp
from catto_jax.inference.scoring import prediction
from catto_jax.models.decoder import Model
from catto_jax.predictions.arrays import Outcomes, outcomes_of_options
from catto_jax.reports.summary import Summary, summarize
from catto_jax.runtime import caches, files, hosts
from catto_jax.training.eval_sets import EvalSet
from catto_jax.training.reference import Reference


def stored_results(
    folder: Path, sets: Sequence[EvalSet], last_step: int
) -> dict[str, dict[int, Summary]]:
    """By set and step. Those of a set whose content has changed are left out."""

    def of_set(each: EvalSet) -> dict[int, Summary]:
        stored, data = (
            map(files.read_json, (folder / each.name).glob("[0-9]*.json")),
            each.fingerprint,
        )
        return {
            s["step"]: s["metrics"] for s in stored if s["step"] <= last_step and s["data"] == data
        }

    return {each.name: of_set(each) for each in sets}


class Evaluations:
    """Results by set and step, each computed once and kept in `NAME/STEP.json`.

    The starting model's answers to questions are also kept in `cache`, for other runs.
    """

    def __init__(
        self,
        folder: Path,
        sets: Sequence[EvalSet],
        reference: Reference,
        beta: float,
        enter: BatchTransform,
        cache: Path,
    ) -> None:
        self._enter, self._cache = enter, cache
        self._folder, self._sets, self._reference, self._beta = folder, sets, reference, beta
        self.results: dict[str, dict[int, Summary]] = {each.name: {} for each in sets}

    def load(self, last_step: int) -> None:
        """Takes up the results of these same sets, as far as the checkpoint."""
        stored = hosts.on_leader(lambda: stored_results(self._folder, self._sets, last_step))
        for name, by_step in stored.items():  # Between processes, keys become text.
            self.results[name] = {int(step): summary for step, summary in by_step.items()}

    def lacks(self, step: int) -> bool:
        return any(step not in by_step for by_step in self.results.values())

    def at(self, step: int) -> dict[str, Summary]:
        return {name: by_step[step] for name, by_step in self.results.items() if step in by_step}

    def steps(self) -> list[int]:
        return sorted({step for by_step in self.results.values() for step in by_step})

    def run(self, model: Model, step: int) -> None:
        for each in self._sets:
            if step in self.results[each.name]:
                continue
            path = self._folder / each.name / f"{step}.json"
            if each.questions:
                scores = zip(each.questions, self._logits(model, each, step), strict=True)
                logits = [question.without_empty(own) for question, own in scores]
                lines = [prediction(*both) for both in zip(each.questions, logits, strict=True)]
                hosts.on_leader(
                    functools.partial(files.write_jsonl, path.with_suffix(".jsonl"), lines)
                )
                summary = summarize(outcomes_of_options(logits, [line["label"] for line in lines]))
            else:
                summary = self._measure_pairs(model, each)
            stored = {
                "format_version": 1,
                "step": step,
                "data": each.fingerprint,
                "metrics": summary,
            }
            hosts.on_leader(functools.partial(files.write_json, path, stored))
            self.results[each.name][step] = summary

    def _logits(self, model: Model, questions: EvalSet, step: int) -> list[list[float]]:
        def stored() -> list[list[float]] | None:
            arrays = caches.load(self._cache / f"{questions.fingerprint}{caches.SUFFIX}")
            return (
                [row.tolist() for row in np.split(arrays["logits"], ends)[:-1]] if arrays else None
            )

        ends = np.cumsum([len(question.replies) for question in questions.questions])
        if not step and (logits := hosts.on_leader(stored)):
            return logits
        logits = list(response_logps(model, questions.examples, questions.name, enter=self._enter))
        if not step:
            arrays = {"logits": np.concatenate(logits)}
            hosts.on_leader(lambda: caches.save(self._cache, questions.fingerprint, arrays))
        return logits

    def _measure_pairs(self, model: Model, pairs: EvalSet) -> Summary:
        """DPO's figures, and the calibration of the chosen responses' next-token predictions."""
        reference = self._reference.for_evaluation(pairs.examples, self._enter)
        self._reference.flush()
        stats = list(token_stats(model, pairs.examples, pairs.name, enter=self._enter))
        logps = np.array(
            [[total_logp(response) for response in pair] for pair in stats], np.float32
        )
        target, rival, squares, _ = np.concatenate(
            [chosen for chosen, _ in stats], axis=1, dtype=float
        )
        tokens = Outcomes(
            np.exp(np.maximum(target, rival)), 1.0 * (target > rival), target, squares
        )
        dpo = losses.dpo_loss(
            chosen=jnp.asarray(logps[:, 0]),
            rejected=jnp.asarray(logps[:, 1]),
            ref_chosen=jnp.asarray(reference[:, 0]),
            ref_rejected=jnp.asarray(reference[:, 1]),
            beta=self._beta,
        )
        margins = self._beta * ((logps - reference) @ [1, -1])
        return summarize(tokens) | {
            "pairs": len(logps),
            "dpo_loss": float(dpo.mean()),
            "rewards/accuracies": float((margins > 0).mean()),
            "rewards/margins": float(margins.mean()),
        }
