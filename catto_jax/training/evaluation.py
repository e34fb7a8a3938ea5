"""Measuring a model on held-out sets, and keeping the results."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float

from catto_jax.data.packing import Batch, Example, Shape, fingerprint
from catto_jax.inference.answering import QuestionsToAnswer, count_faults
from catto_jax.inference.batching import device_batches
from catto_jax.inference.forward import (
    by_response,
    forward,
    in_groups,
    require_finite,
    response_logps,
    stacked,
)
from catto_jax.inference.language_model import OtherWeights
from catto_jax.inference.local_scoring import scored_options
from catto_jax.inference.scoring import RowsToScore
from catto_jax.inference.trunk import Trunk
from catto_jax.models import identity
from catto_jax.models.decoder import Model
from catto_jax.models.statistics import TokenStats
from catto_jax.models.temperature import with_temperature
from catto_jax.predictions import origins
from catto_jax.predictions.arrays import Outcomes, outcomes_of_answers, outcomes_of_options
from catto_jax.predictions.returned import Line
from catto_jax.reports import drift
from catto_jax.reports.summary import Summary, summarize, with_undefined
from catto_jax.runtime import files, hosts
from catto_jax.store import NO_STORE, Arrays, key_of
from catto_jax.training.eval_sets import EvalSet
from catto_jax.training.job import Job
from catto_jax.training.objective import Coefficients, Metrics, Programs, pair_metrics
from catto_jax.training.reference import Reference
from catto_jax.training.trained import merged_weights
from catto_jax.training.unpacking import PairTable, mean_counts, packed_sides, tabulate, unpack

_START_VERSION = 2  # Raise it whenever the same pairs would give other statistics, or other slots.

Results = dict[int, dict[str, Summary]]  # By step and set.
Predictions = dict[tuple[str, int], list[Line]]  # By set and step.


def stored_results(folder: Path, job: Job, last_step: int) -> Results:
    """Those are left out whose set has changed, or whose temperature the run no longer has."""
    results: Results = {}
    matched_at = job.settings.max_steps if job.settings.match_confidence else None
    for each in job.eval_sets:
        data = each.fingerprint
        for stored in map(files.read_json, (folder / each.name).glob("[0-9]*.json")):
            is_alike = ("temperature" in stored) == ((step := stored["step"]) == matched_at)
            if step <= last_step and stored["data"] == data and is_alike:
                results.setdefault(step, {})[each.name] = job.with_ties(stored["metrics"], step)
    return results


def stored_predictions(folder: Path, name: str, step: int) -> list[Line]:
    """A set of pairs has none."""
    if "pairs" in files.read_json(folder / name / f"{step}.json")["metrics"]:
        return []
    lines = files.read_text(folder / name / f"{step}.jsonl").split("\n")
    return [json.loads(line) for line in lines if line]


class Evaluations:
    """With a folder, each result is computed once and kept in `NAME/STEP.json`.

    It takes up the folder's results of these same sets, as far as the checkpoint at `start`.
    The starting model's predictions are also kept in the store, for other runs.
    """

    def __init__(self, job: Job, start: int, reference: Reference, trunk: Trunk) -> None:
        self._job, self._reference, self._trunk = job, reference, trunk
        self._folder = folder = job.folder.evaluations if job.folder else None
        stored = hosts.on_leader(lambda: stored_results(folder, job, start)) if folder else {}
        # Between processes, keys become text.
        self.results: Results = {int(step): by_set for step, by_set in stored.items()}
        self.predictions: Predictions = {}  # Those that no folder keeps.

    def lacking(self, step: int) -> list[EvalSet]:
        return [each for each in self._job.eval_sets if each.name not in self.results.get(step, ())]

    def run(
        self, trained: Model, step: int, temperature: float | None = None
    ) -> dict[str, Summary]:
        """Returns the results that are new."""
        new, model = {}, with_temperature(trained, temperature or 1)
        for each in self.lacking(step):
            lines: list[Line] = []
            if isinstance(each.content, QuestionsToAnswer):
                lines, summary = self._measure_answers(model, each.content, step)
            elif each.holds_pairs:
                summary = self._job.with_ties(self._measure_pairs(model, each, step), step)
            else:
                lines, summary = self._measure_options(model, each, each.content, step)
            if lines:
                known_as = identity.of_trained(trained) if step else self._job.start.identity
                known_as = identity.with_temperature(known_as, temperature or 1)
                lines = origins.stamped(lines, each.content.origins(known_as))
            if self._folder:
                at = {"step": step} | ({"temperature": temperature} if temperature else {})
                hosts.on_leader(functools.partial(_store, self._folder, each, at, summary, lines))
            elif step in (0, self._job.settings.max_steps):
                self.predictions[each.name, step] = lines
            self.results.setdefault(step, {})[each.name] = new[each.name] = summary
        return new

    def fill_reference(self, model: Model) -> None:
        """Of the sets of pairs. Only the model's spec counts."""
        with_rejected = self._job.schedule.held_out_objective.reads_rejected
        for each in (each for each in self._job.eval_sets if each.holds_pairs):
            (spec, _), trunk = self._reaching(model, each)
            self._reference.fill(spec, packed_sides(each.examples, with_rejected), trunk)

    def _measure_answers(
        self, model: Model, content: QuestionsToAnswer, step: int
    ) -> tuple[list[Line], Summary]:
        """Sampled from the weights that an export would now hold, as `generate` samples."""
        start = self._job.start
        # Only the starting model's answers are stored, so no other fingerprint is ever read.
        now = OtherWeights(
            start.name, lambda: merged_weights(model), lambda: start.fingerprint, str
        )
        store = NO_STORE if step else self._job.store / "start"
        lines = content.predict(start.with_weights(now), store)
        graded = [line for line in lines if "correct" in line]
        return lines, summarize(outcomes_of_answers(graded)) | count_faults(content.records, lines)

    def _measure_options(
        self, model: Model, held_out: EvalSet, content: RowsToScore, step: int
    ) -> tuple[list[Line], Summary]:
        found = iter(self._logps(model, held_out, step))
        logps = [next(found) if example else None for example in held_out.tokens]
        norm, limit = content.settings.length_norm, held_out.limit
        lines = content.lines(
            scored_options(content.askings(), held_out.tokens, logps, norm, limit)
        )
        scored = [line for line in lines if line["logits"]]
        logits, labels = ([line[name] for line in scored] for name in ("logits", "label"))
        skipped = {"skipped": len(lines) - len(scored)} if len(scored) < len(lines) else {}
        return lines, summarize(outcomes_of_options(logits, labels)) | skipped

    def _reaching(self, model: Model, held_out: EvalSet) -> tuple[Model, Trunk]:
        """Attention may skip what lies past the run's length limit, which a set may pass."""
        longest = max(len(x.prompt) + max(map(len, x.responses)) for x in held_out.examples)
        if longest <= model.spec.max_length:
            return model, self._trunk
        spec = dataclasses.replace(model.spec, max_length=held_out.limit)
        return Model(spec, model.weights), self._trunk.limited_to(held_out.limit)

    def _logps(self, model: Model, questions: EvalSet, step: int) -> list[list[float]]:
        def compute() -> list[list[float]]:
            reaching, trunk = self._reaching(model, questions)
            return response_logps(reaching, questions.examples, questions.name, with_states=trunk)

        if step or not self._job.store.keeps:
            return compute()
        key = key_of(self._job.start, questions.fingerprint)
        return (self._job.store / "start").cached(key, compute)

    def _measure_pairs(self, model: Model, held_out: EvalSet, step: int) -> Summary:
        """The run's terms, and the calibration of the chosen responses' next-token predictions."""
        objective, count = self._job.schedule.held_out_objective, len(held_out.examples)
        coefficients = objective.coefficients(objective.weights_at(0))
        model, trunk = self._reaching(model, held_out)
        whole = iter(held_out.examples)
        packed = packed_sides(held_out.examples, objective.reads_rejected)
        answers_only, shares, chosen = self._job.settings.answer_tokens_only, [], []
        of_whole_set = mean_counts(held_out.examples, answers_only)
        for group, shape in in_groups(model.spec, packed, held_out.name):
            batches = device_batches(model.spec, group, shape)
            values = self._pair_stats(model, trunk, group, shape, step)
            table = tabulate(
                list(itertools.islice(whole, len(group))),
                shape,
                with_rejected=objective.reads_rejected,
                answer_tokens_only=answers_only,
                reference=self._reference.table(group, batches),
                means=of_whole_set,
            )
            chosen += [responses[0] for responses in by_response(group, batches, values)]
            for own, batch in zip(values, batches, strict=True):
                stats = TokenStats(*np.moveaxis(own, -1, 0))
                share = _pair_metrics(objective.programs, coefficients, stats, batch, table)
                shares.append({k: hosts.to_numpy(v) * len(group) for k, v in share.items()})
        self._reference.flush()

        target, rival, squares, _, entropy, *_ = np.concatenate(chosen, dtype=float).T
        tokens = Outcomes(
            np.exp(np.maximum(target, rival)), 1.0 * (target > rival), target, squares
        )
        means = {k: sum(each[k] for each in shares) / count for k in shares[0]}
        means = objective.named(means, held_out=True)
        reference = drift.token_figures(drift.chosen(packed, self._reference.values(packed)))
        means |= {"entropy": float(entropy.mean())} | drift.of_reference(reference)
        undefined = {k: "it is not finite on some pair" for k in means if not np.isfinite(means[k])}
        counts = {"pairs": count}
        if skipped := held_out.tally.rows - count:
            counts["skipped"] = skipped
        return with_undefined(summarize(tokens) | counts | means, undefined)

    def _pair_stats(
        self, model: Model, trunk: Trunk, group: Sequence[Example], shape: Shape, step: int
    ) -> Float[np.ndarray, "batches rows targets stats"]:
        """Afterwards the reference's values for these pairs are known too."""
        job, reference = self._job, self._reference
        plain = device_batches(model.spec, group, shape)

        def compute(batches: Iterable[Batch]) -> Arrays:
            return {"stats": require_finite([stacked(forward(*model, each)) for each in batches])}

        if step or not job.drifts_from_start:
            batches = list(map(trunk, plain))
            reference.table(group, batches)
            reads_kl = job.schedule.held_out_objective.reads_kl
            return compute(map(reference.with_head, batches) if reads_kl else batches)["stats"]
        start = job.start if job.store.keeps else None  # Hashing its weights takes time.
        key = key_of(_START_VERSION, start, fingerprint(group), shape, model.spec.trunk_layers)
        values = (job.store / "start").cached(key, lambda: compute(map(trunk, plain)))["stats"]
        for pair, own in zip(group, by_response(group, plain, values), strict=True):
            reference.learn(pair, TokenStats(*np.concatenate(own).T))
        return values


@functools.partial(jax.jit, static_argnums=0)
def _pair_metrics(
    programs: Programs,
    coefficients: Coefficients,
    stats: TokenStats,
    batch: Batch,
    table: PairTable,
) -> Metrics:
    return pair_metrics(programs, coefficients, *unpack(stats, batch, table), table.answers)


def _store(
    folder: Path, held_out: EvalSet, at: dict[str, float], summary: Summary, lines: Sequence[Line]
) -> None:
    """`at` is the step, and any temperature."""
    step = at["step"]
    if lines:
        files.write_jsonl(folder / held_out.name / f"{step}.jsonl", lines)
    stored = {"format_version": 1, **at, "data": held_out.fingerprint, "metrics": summary}
    files.write_json(folder / held_out.name / f"{step}.json", stored)
