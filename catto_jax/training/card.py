"""A model card: the prompt, and lines of transformers that give the calibrated confidence."""

import html
from collections.abc import Sequence
from typing import Any

import jinja2

from catto_jax.data.readers import rotations
from catto_jax.data.readers.cells import field_name
from catto_jax.data.readers.questions import TEMPLATES
from catto_jax.data.readers.wording import PLACEHOLDER
from catto_jax.data.thought_tags import ANY_TAG, closing
from catto_jax.data.tokens import TEMPLATE_DEFAULTS, Encoder, Exchange, fixed_date
from catto_jax.inference.settings import GenerateSettings, ScoreSettings
from catto_jax.models.adapters import Base
from catto_jax.predictions import origins
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.runtime.errors import UserError

# The first group, in the last match, is the answer. Far fewer forms than grading knows.
_ANSWERS = {
    "letter": r"(?:^\W*|(?i:answer)(?: is|:)\W*)([A-Z])\b",
    "number": r"(-?\d+(?:[,.]\d+)*)",
    "contains": r"(?i)\banswer(?: is\b|:)[\s:*_]*(.*\w)",
}
_BEYOND_TRANSFORMERS = {"litcab": "a LitCab layer", "contrastive": "contrastive decoding"}


def check_can_ship(fitted: FittedCalibrator) -> None:
    if not fitted.calibrator.kind.numpy_code:
        raise UserError(
            f"{fitted.name} has the method {fitted.method}, which a model card cannot show. Give "
            "that method its numpy_code, or fit a calibrator by another."
        )
    if fitted.estimators != ["mean_token"]:
        raise UserError(
            f"{fitted.name} was fitted on the estimator {','.join(fitted.estimators)}, which a "
            "model card cannot show. Give it to `catto generate` or `catto estimate` instead."
        )
    is_scored = fitted.fitted_on.get("models") and "grade" not in fitted.asked
    if is_scored and fitted.fitted_on.get("form") == "confidence":
        raise UserError(
            f"{fitted.name} was fitted on confidences that were taken from `score`'s lines. Fit it "
            "on the lines themselves."
        )
    for key, what in _BEYOND_TRANSFORMERS.items():
        if fitted.asked.get(key):
            raise UserError(
                f"{fitted.name} was fitted on predictions made with {what}, which transformers "
                f"lacks. Fit it on predictions made without `{key}`."
            )


def render(
    fitted: FittedCalibrator,
    asked: origins.Origin,
    tokenizer: Any,
    end_tokens: Sequence[int],
    base: Base | None,
) -> str:
    """`asked` is how the model is to be asked, and `base` what an adapter belongs to."""
    generates = fitted.fitted_on.get("form") == "confidence"
    settings = _checked_settings(fitted.name, asked)
    if asked.get("prompt"):
        template = "{prompt}"
    elif generates:
        template = settings["question_template"]
        template = template or TEMPLATES["letter" if asked.get("lists_options") else "text"]
    else:
        template = settings["question_template"] or TEMPLATES[settings["answer_by"]]
    template = PLACEHOLDER.sub(lambda m: f"{{{field_name(m[1])}}}", template.replace(r"\n", "\n"))
    named = set(PLACEHOLDER.findall(template))
    is_plain = settings["plain"] or not Encoder(tokenizer).takes_chats
    counts = fitted.fitted_on.get("classes") or [fitted.calibrator.classes or 4]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("catto_jax.training", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"literal": _literal, "shown": _shown}
    return environment.get_template("card.md.jinja").render(
        settings,
        base=base,
        method=fitted.method,
        kind=fitted.calibrator.kind,
        maps_confidence=fitted.calibrator.kind.takes == "probability",
        positive_class=fitted.calibrator.positive_class,
        form=fitted.fitted_on.get("form"),
        is_known=bool(fitted.fitted_on.get("models")),
        counts=counts,
        is_counted=bool(fitted.fitted_on.get("classes") or fitted.calibrator.classes),
        is_per_class=bool(fitted.calibrator.classes)
        or fitted.calibrator.positive_class is not None,
        generates=generates,
        template=template,
        lists_options="choices" in named,
        chat=asked.get("prompt") == "messages" or not (is_plain or asked.get("prompt")),
        continues=asked.get("prompt") == "text",
        cue=settings["answer_cue"].replace(r"\n", "\n"),
        ending=settings["stop"].replace(r"\n", "\n"),
        worked=asked.get("worked", []),
        template_args=TEMPLATE_DEFAULTS,
        clock=fixed_date(tokenizer.get_chat_template()) if tokenizer.chat_template else "",
        no_thought=None if generates else _no_thought(tokenizer),
        names_options=rotations.NAMES_OPTIONS.pattern,
        above=rotations.ABOVE.pattern,
        end_tokens=sorted({*end_tokens, tokenizer.eos_token_id} - {None}),
        pattern=_ANSWERS.get(str(asked.get("grade")), _ANSWERS["contains"]),
        example=_example(named),
        options=[str(4 + i) for i in range(max(counts) if not generates else 4)],
    )


def _checked_settings(name: str, asked: origins.Origin) -> dict[str, Any]:
    """With the defaults. They go into code, so each must be of its setting's type."""
    defaults = ScoreSettings.of({}).recorded() | GenerateSettings.of({}).recorded()
    settings = {key: asked.get(key, defaults[key]) for key in (*origins.ASKING, *origins.DECODING)}
    faulty = [key for key, value in settings.items() if type(value) is not type(defaults[key])]
    if settings["answer_by"] not in list(TEMPLATES):
        faulty.append("answer_by")
    if faulty:
        raise UserError(f"{name} holds an impossible `{faulty[0]}`. Fit it again.")
    if settings["shots"] and not asked.get("worked"):
        raise UserError(
            f"{name} was fitted on questions with `shots`, but without the first line of their "
            "predictions, which holds the shots for the model card. Fit it on rows with that line."
        )
    return settings


def _no_thought(tokenizer: Any) -> str | None:
    """What we put between the prompt and an answer, if the template would put something else."""
    if not tokenizer.chat_template:
        return None
    request = [{"role": "user", "content": "?"}]
    probe = Exchange(request, ["A"], {}, "")
    ours, verbatim = (
        Encoder(tokenizer, each).render_chat(request, probe) for each in (False, True)
    )
    return closing(verbatim[0]) if ours != verbatim and ANY_TAG.search("".join(verbatim)) else None


def _example(named: set[str]) -> dict[str, str]:
    known = {"question": "What is 2 + 2?", "prompt": "What is 2 + 2?", "answer": "4"}
    return {name: known.get(name, f"Your {name}") for name in sorted(named - {"choices"})}


def _literal(value: Any) -> str:
    """As Python, on one line, and with nothing that could end the block of code."""
    return ascii(value).replace("`", r"\x60")


def _shown(text: str) -> str:
    """For a `<pre>`, in which Markdown is not read."""
    return html.escape(text, quote=False).replace("`", "&#96;")
