"""What `estimate`'s estimators need, from the rows or else from a model."""

import dataclasses
import logging
from collections.abc import Sequence

from catto_jax.data.readers.answered import AnsweredRow, Written
from catto_jax.data.records import OpenQuestion
from catto_jax.inference.estimation import Estimation
from catto_jax.inference.evidence import LOGPS, MODEL, SAMPLE_LOGPS, SAMPLES, Case, Reply
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.load import local_or_hosted
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import respond, sampling
from catto_jax.inference.settings import EstimateSettings
from catto_jax.predictions import origins
from catto_jax.store import Store

_FIELDS = {SAMPLES: "'samples'", LOGPS: "'logprobs'", SAMPLE_LOGPS: "'logprobs' in its samples"}
_OF_ROWS = "of_rows"  # In an origin: the needs that the rows met.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Supplies:
    """Where one row lacks something, the model supplies it for all, so that all scores compare."""

    settings: EstimateSettings
    rows: Sequence[AnsweredRow]
    model: LanguageModel | HostedModel | None
    of_rows: set[str]  # The needs that they meet.
    lacking: dict[str, str]  # For each that nothing meets, why and what to do.

    @classmethod
    def of(
        cls, settings: EstimateSettings, rows: Sequence[AnsweredRow], fitted: origins.Origin
    ) -> "Supplies":
        """Each need is met as it was for the rows that a calibrator was `fitted` on, if any."""
        model = local_or_hosted(settings) if settings.model else None
        answered = [row for row in rows if row.answer.text.strip()]
        absent = {
            need: [x.question.where for x in answered if not _has(x, need)] for need in _FIELDS
        }
        of_rows = {need for need, places in absent.items() if not places}
        unasked = [row.question.where for row in answered if not row.question.text]
        if model and origins.ESTIMATOR in fitted:
            of_rows &= {*fitted.get(_OF_ROWS, ())}

        def why_not(need: str) -> str:
            """Empty if the model can meet it."""
            where = f"{absent[need][0]} has no {_FIELDS[need]}. " if absent.get(need) else ""
            if need in fitted.get(_OF_ROWS, ()):
                return f"{where}Add them, since the calibrator was fitted on the rows' own."
            must_score = need == LOGPS or (need == SAMPLE_LOGPS and SAMPLES in of_rows)
            if not model or (must_score and isinstance(model, HostedModel)):
                named = "a local model with `model`" if must_score else "a model with `model`"
                return f"{where}Add them, or name {named}." if where else f"Name {named}."
            return f"The model cannot help: {unasked[0]} has no 'question'." if unasked else ""

        lacking = {need: why for need in {*_FIELDS, MODEL} - of_rows if (why := why_not(need))}
        return cls(settings, rows, model, of_rows, lacking)

    @property
    def at_hand(self) -> set[str]:
        """For a default estimator. Samples are drawn only for one that was asked for."""
        return self.of_rows | ({LOGPS} - self.lacking.keys())

    def checked(self, estimation: Estimation) -> "Supplies":
        """Without a model that it does not need."""
        estimation.refuse_lacking(self.lacking)
        needed = estimation.asks_the_model or any(
            map(estimation.wants, _FIELDS.keys() - self.of_rows)
        )
        if self.model and not needed:
            _log.info("The rows hold all that is needed, so the model is not used.")
        return dataclasses.replace(self, model=self.model if needed else None)

    def origin(self, estimation: Estimation) -> origins.Origin:
        count = self.settings.num_samples
        if SAMPLES in self.of_rows:
            count = max(len(row.samples) for row in self.rows)
        return estimation.origin(count) | {_OF_ROWS: sorted(filter(estimation.wants, self.of_rows))}

    def cases(
        self, questions: Sequence[OpenQuestion], estimation: Estimation, store: Store
    ) -> list[Case | str]:
        """Or why a row has none."""

        def replies(groups: Sequence[Sequence[Written]], need: str) -> list[list[Reply] | str]:
            if need in self.of_rows or not estimation.wants(need):
                # Listed values do not say which text each is of, so all of them count.
                return [
                    [estimation.reply(q, x.unscored())._replace(logps=x.logps or ()) for x in own]
                    for q, own in zip(questions, groups, strict=True)
                ]
            assert isinstance(self.model, LanguageModel)
            texts = [[each.text for each in own] or [""] for own in groups]
            scored = Rescorer(self.model).texts(questions, texts, store)
            return [
                [estimation.reply(q, x) for x in own] if own else "it passes the model's context"
                for q, own in zip(questions, scored, strict=True)
            ]

        answers = replies([[row.answer] for row in self.rows], LOGPS)
        if estimation.wants(SAMPLES) and SAMPLES not in self.of_rows:
            samples = self._drawn(questions, estimation, store)
        else:
            given = [row.samples if estimation.wants(SAMPLES) else () for row in self.rows]
            samples = replies(given, SAMPLE_LOGPS)
        return [*map(_case, questions, answers, samples)]

    def _drawn(
        self, questions: Sequence[OpenQuestion], estimation: Estimation, store: Store
    ) -> list[list[Reply] | str]:
        assert self.model
        settings = self.settings
        if held := sum(bool(row.samples) for row in self.rows):
            _log.warning("The model draws all samples, so those of %d row(s) go unread.", held)
        how = settings.num_samples, settings.temperature, settings.top_k, settings.top_p
        drawn = respond(
            self.model,
            questions,
            {"": sampling(settings.max_new_tokens, *how)},
            store,
            seed=settings.seed,
            one_line=settings.one_line,
            stop=settings.stop_text,
            batch_size=settings.batch_size,
        )
        return [
            own.skipped or [estimation.reply(question, each) for each in own.samples[""]]
            for question, own in zip(questions, drawn, strict=True)
        ]


def _has(row: AnsweredRow, need: str) -> bool:
    if need == LOGPS:
        return bool(row.answer.logps)
    is_listed = need == SAMPLES or all(x.logps or not x.text.strip() for x in row.samples)
    return bool(row.samples) and is_listed


def _case(question: OpenQuestion, own: list[Reply] | str, samples: list[Reply] | str) -> Case | str:
    if isinstance(own, str):
        return own
    return samples if isinstance(samples, str) else Case(question, own[0], samples)
