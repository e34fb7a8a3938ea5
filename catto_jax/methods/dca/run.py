"""Direct confidence alignment: ask, parse, build pairs, train with DPO, and ask again."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from catto_jax import calibrators
from catto_jax.data.readers.open_questions import require_answers, some_of, train_and_held_out
from catto_jax.data.records import LETTERS, OpenQuestion, Prompt, Question, Request, Sample
from catto_jax.inference.journal import Journal
from catto_jax.inference.local_scoring import score_replies
from catto_jax.inference.responses import respond, sampling
from catto_jax.methods.dca import alignment
from catto_jax.methods.stages import Lesson, tune
from catto_jax.options import (
    AnswerOptions,
    DcaOptions,
    ModelOptions,
    ReplyOptions,
    SamplingOptions,
    flagfile,
)
from catto_jax.predictions.arrays import log_softmax
from catto_jax.predictions.grading import Grader
from catto_jax.predictions.stated import find_stated
from catto_jax.reports import page, sections
from catto_jax.reports.summary import figures
from catto_jax.runtime import files, folders
from catto_jax.runtime.errors import UserError

Line = dict[str, Any]

_FORMAT = 'Reply with two lines: "Answer: <{}>", then "Probability: <0 to 100>%".'
_LETTERED = "{question}\n{choices}"
_OWN_ANSWER_TOKENS = 8

_log = logging.getLogger(__name__)


def dca(options: DcaOptions) -> dict[str, Any]:
    both = train_and_held_out(options, options, _LETTERED)
    train, held_out = ([_formatted(question, options) for question in each] for each in both)
    if options.align_to == "calibrated":
        require_answers(train, "--align_to=calibrated")
    with folders.claimed(options.output_dir, "dca") as folder:
        model = _teach_format(train, options, folder) if options.format_steps else options.model
        answers = _ask(model, train, options, folder / "train_answers.jsonl", learning=True)
        pairs, counts = _pairs(train, answers, options, folder)
        before = _ask(model, held_out, options, folder / "before.jsonl")
        run = tune(options, folder / "dpo", pairs, model=model)
        after = _ask(str(run.folder.model), held_out, options, folder / "after.jsonl")

        lines = {"before": before, "after": after}
        summaries = {when: alignment.summarize_stated(each) for when, each in lines.items()}
        warnings = [text for when in lines for text in alignment.warnings(when, lines[when])]
        for warning in warnings:
            _log.warning("Warning: %s", warning)
        page.write_report(
            folder / "report.html",
            title="Stated and internal confidence (DCA)",
            notes=[_describe(options, counts), *warnings],
            evaluations={},
            runs={},
            more=[
                *alignment.sections_of(lines, summaries),
                sections.training_section({"DPO": run.history}),
            ],
            flags=flagfile.render(options),
        )
    return {
        "model": str(run.folder.model),
        "report": str(folder / "report.html"),
        "pairs": counts,
        **{when: figures(summary) for when, summary in summaries.items()},
        "warnings": warnings,
    }


def _formatted(question: OpenQuestion, options: DcaOptions) -> OpenQuestion:
    """The format comes first, where many rows share it. A row's own `prompt` must ask for it."""
    if options.over_options and not question.options:
        raise UserError(f"{question.where}: --over_options needs 'choices'. Add them.")
    if not isinstance(asked := question.prompt, Request) or "probability:" in asked.text.lower():
        return question
    wanted = _FORMAT.format("letter" if question.options else "a few words")
    return dataclasses.replace(question, prompt=Request(f"{wanted}\n{asked.text}"))


def _teach_format(questions: Sequence[OpenQuestion], options: DcaOptions, folder: Path) -> str:
    """SFT on the model's own answers, each with a number drawn at random and never `C_i`.

    Right answers that it cannot find would only teach it to be equally unsure of all.
    """
    questions = some_of(questions, options.format_steps * options.batch_size, options.seed)
    short = {"temperature": 0.0, "max_new_tokens": _OWN_ANSWER_TOKENS, "one_line": True}
    asking = options.as_(SamplingOptions, batch_size=0, **short)
    unformatted = [dataclasses.replace(each, prompt=_briefly(each)) for each in questions]
    found = respond(unformatted, {"": sampling(asking)}, asking, Journal(folder / "format.journal"))
    grader, draw, pairs = (
        Grader(questions, AnswerOptions()),
        np.random.RandomState(options.seed),
        [],
    )
    for question, responses in zip(questions, found, strict=True):
        for sample in responses.samples.get("", ()):
            graded = grader.grade(question, sample)
            own = graded.answer if question.options else sample.text[slice(*graded.span or (0, 0))]
            if answer := own or question.right_reply:
                chosen = f"Answer: {answer.strip()}\nProbability: {draw.randint(101)}%"
                pairs.append(Lesson(question.prompt, chosen, "Answer"))  # That one has no weight.
    if not pairs:
        raise UserError("The model gives no answer to teach the format with. Add right answers.")
    steps = {"max_steps": options.format_steps, "warmup_steps": options.format_steps // 10}
    settings = {"dpo_weight": 0.0, "sft_weight": 1.0, "learning_rate": options.format_learning_rate}
    return str(tune(options, folder / "format", pairs, **steps, **settings).folder.model)


def _briefly(question: OpenQuestion) -> Prompt:
    if not isinstance(question.bare, Request):
        return question.bare
    length = "one letter" if question.options else "a few words"
    return Request(f"{question.bare.text}\nAnswer with {length}.")


def _ask(
    model: str,
    questions: Sequence[OpenQuestion],
    options: DcaOptions,
    output: Path,
    learning: bool = False,
) -> list[Line]:
    """Samples to learn from, or else one greedy answer each."""
    greedy = {} if learning else {"temperature": 0.0}
    asking = options.as_(SamplingOptions, model=model, batch_size=0, **greedy)
    found = respond(questions, {"": sampling(asking)}, asking, Journal.beside(output))
    grader, lines, spans = Grader(questions, AnswerOptions()), [], []
    for question, responses in zip(questions, found, strict=True):
        if responses.skipped:
            lines.append({"id": question.id, "confidence": None, "skipped": responses.skipped})
        for sample in responses.samples.get("", ()):
            line, span = _parse(question, sample, grader)
            lines.append(line)
            spans += [(question, line, span)] if span and options.over_options else []
    if spans:
        _over_options(spans, options.as_(ReplyOptions, ModelOptions, model=model))
    files.write_jsonl(output, lines)
    return lines


def _parse(
    question: OpenQuestion, sample: Sample, grader: Grader
) -> tuple[Line, tuple[int, int] | None]:
    """The line, and where its answer is. The stated number is no part of the answer."""
    stated = find_stated(sample.text, sample.cut)
    start, end = stated.statement if stated else (0, 0)
    answering = sample.text[:start] + " " * (end - start) + sample.text[end:]
    graded = grader.grade(question, dataclasses.replace(sample, text=answering))
    line: Line = {"id": question.id, "text": sample.text, "answer": graded.answer}
    verbalized = stated.value if stated and graded.answer else None
    line |= {"confidence": graded.confidence, "verbalized": verbalized}
    return line | ({} if graded.correct is None else {"correct": graded.correct}), graded.span


def _over_options(
    answers: Sequence[tuple[OpenQuestion, Line, tuple[int, int]]], options: ReplyOptions
) -> None:
    """Sets each confidence to the answer's share among the options that could stand there."""
    asked = []
    for question, line, (start, end) in answers:
        lettered = line["text"][start:end].upper() == line["answer"]
        others = LETTERS[: len(question.options)] if lettered else question.options
        replies = tuple((line["text"][:start] + other).lstrip() for other in others)
        asked.append(Question(question.id, question.where, question.prompt, replies, None))
    for (question, line, _), scored in zip(answers, score_replies(asked, options), strict=True):
        if scored.skipped:
            raise UserError(f"{question.where}: with an option it is {scored.skipped}. Shorten it.")
        shares = np.exp(log_softmax(np.array([scored.logits])))[0]
        line["confidence"] = float(shares[LETTERS.index(line["answer"])])


def _pairs(
    questions: Sequence[OpenQuestion], answers: Sequence[Line], options: DcaOptions, folder: Path
) -> tuple[list[Lesson], dict[str, int]]:
    """The response as written is rejected, and the same with the target number is chosen."""
    read = [line for line in answers if line.get("verbalized") is not None]
    targets = [line["confidence"] for line in read]
    if read and options.align_to == "calibrated":
        correct = jnp.array([line["correct"] for line in read])
        calibrator = calibrators.fit("platt", jnp.array(targets), labels=correct)
        files.write_json(folder / "calibrator.json", calibrators.to_dict(calibrator))
        targets = calibrators.apply(calibrator, jnp.array(targets)).tolist()
    prompts, pairs = {question.id: question.prompt for question in questions}, []
    for line, target in zip(read, targets, strict=True):
        stated = find_stated(text := line["text"])
        if stated and (chosen := stated.replaced(text, target)) != text:
            pairs.append(Lesson(prompts[line["id"]], chosen, text))
    skipped = sum("skipped" in line for line in answers)
    counts = {"used": len(pairs), "unread": len(answers) - len(read) - skipped}
    counts |= {"already_equal": len(read) - len(pairs), "skipped": skipped}
    if not pairs:
        example = next(line["text"] for line in answers if "text" in line)
        raise UserError(
            f"Nothing is left to train on: {counts['unread']} response(s) do not give an answer "
            f"and then 'Probability: X%', and {counts['already_equal']} state their own confidence "
            f"already. One reads {example[:100]!r}. Teach the format first with --format_steps=50, "
            "or raise --max_new_tokens."
        )
    _log.info("%s", _describe(options, counts))
    return pairs, counts


def _describe(options: DcaOptions, counts: dict[str, int]) -> str:
    taught = f", after {options.format_steps} updates on the format" * bool(options.format_steps)
    return (
        f"{options.model}{taught}: {counts['used']:,} pairs align its stated confidence to its "
        f"{options.align_to} one. Left out: {counts['unread']:,} response(s) that could not be "
        f"read, {counts['already_equal']:,} whose number was right already, and "
        f"{counts['skipped']:,} question(s) that pass the model's context."
    )
