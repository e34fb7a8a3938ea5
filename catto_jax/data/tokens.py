"""Text to tokens, as TRL does it: each response is tokenised together with its prompt."""

import copy
import datetime
import functools
import logging
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from catto_jax.data import replies
from catto_jax.data.packing import Example, Tokens, common_prefix
from catto_jax.data.records import Messages, Prompt, Request, Response, as_messages
from catto_jax.data.thought_tags import closing
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError, first_line

MAX_TEXT_CHARACTERS = 2_000_000

# Some templates print today's date, and tomorrow the same run would see other tokens.
_DATE = datetime.datetime(2024, 7, 26)  # The one that Llama 3.1's template always prints.
# Qwen 3 would answer only after a thought of its own, so its template is told to close one.
TEMPLATE_DEFAULTS = {"date_string": "26 Jul 2024", "enable_thinking": False}
# One of a tokenizer's settings, and saved with them: its model was never taught its template.
BASE_MODEL = "is_base_model"

_log = logging.getLogger(__name__)


class UnfitTokenizer(UserError):
    """It can encode no row of this kind."""


class Exchange(NamedTuple):
    """A prompt and its alternative responses, still as text."""

    prompt: Prompt
    responses: Sequence[Response]
    template_args: dict[str, Any]
    where: str
    spaced: bool = False  # Plain responses need a space before them, as option letters do.


class Encoder:
    """A transformers tokenizer with its chat template.

    With `verbatim`, chats are exactly as the template writes them, even where it loses a thought
    or prints today's date. Runs in format 2 and earlier began so, and go on so.
    """

    def __init__(self, tokenizer: Any, verbatim: bool = False) -> None:
        self.tokenizer, self.verbatim = tokenizer, verbatim
        self._told_of_system_turns = False

    @functools.cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else tokenizer.get_vocab()
        marks = [BASE_MODEL] if tokenizer.chat_template and not self.takes_chats else []
        return files.digest(rules, tokenizer.chat_template, tokenizer.special_tokens_map, *marks)

    @property
    def takes_chats(self) -> bool:
        """Whether a request becomes a chat. Messages go through any template that there is."""
        is_base = self.tokenizer.init_kwargs.get(BASE_MODEL) and not self.verbatim
        return bool(self.tokenizer.chat_template) and not is_base

    def taught_chats(self) -> "Encoder":
        """For the model that training on chats makes of this one."""
        if not self.tokenizer.init_kwargs.get(BASE_MODEL):
            return self
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.init_kwargs[BASE_MODEL] = False
        return Encoder(tokenizer, self.verbatim)

    @functools.cached_property
    def turn_end(self) -> int | None:
        """The token with which the chat template ends a reply, if it has one."""
        request = [{"role": "user", "content": "?"}]
        try:
            _, whole = self.render_chat(request, Exchange(request, [replies.MARK], {}, ""))
        except UserError:
            return None
        ending = self.tokenizer.encode(whole.partition(replies.MARK)[2], add_special_tokens=False)
        added = self.tokenizer.added_tokens_decoder
        return next((t for t in ending if t in added and added[t].content.strip()), None)

    def encode(self, exchanges: Sequence[Exchange]) -> list[Example]:
        return [self._split(*each) for each in self._sequences(exchanges)]

    def prompts(self, exchanges: Sequence[Exchange]) -> list[Tokens]:
        """Each prompt alone, for the model to continue."""
        unanswered = [exchange._replace(responses=()) for exchange in exchanges]
        alone = (sequences[0] for sequences, _ in self._sequences(unanswered))
        return [tokens if len(tokens) else self._opening() for tokens in alone]

    def prompt_text(self, exchange: Exchange) -> str:
        """The text from which `prompts` makes its tokens."""
        _, (text,) = self._render(exchange._replace(responses=()))
        return text

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {number: token.content for number, token in added if token.special}

    def spell(
        self, tokens: Sequence[int], one_line: bool = False, shown: Collection[int] = ()
    ) -> tuple[str, list[int]]:
        """The text of some tokens, and how much of it is written after each.

        Of the special tokens, only those that are `shown` have a text.
        """
        prefixes = [tokens[:count] for count in range(1, len(tokens) + 1)]
        if shown:
            hidden = self.special_tokens.keys() - shown
            prefixes = [[token for token in each if token not in hidden] for each in prefixes]
        texts = self.tokenizer.batch_decode(prefixes, skip_special_tokens=not shown)
        texts = [text.partition("\n")[0] for text in texts] if one_line else texts
        return texts[-1], np.minimum.accumulate([*map(len, texts[::-1])])[::-1].tolist()

    def _sequences(self, exchanges: Sequence[Exchange]) -> list[tuple[list[Tokens], bool]]:
        rendered = [self._render(exchange) for exchange in exchanges]
        # A template writes its own special tokens, and so does a text that opens with BOS.
        bos = self.tokenizer.bos_token
        adds = [plain and not (bos and texts[0].startswith(bos)) for plain, texts in rendered]
        encoded = {}
        for add in set(adds):
            batch = [
                t for (_, texts), a in zip(rendered, adds, strict=True) if a == add for t in texts
            ]
            ids = self.tokenizer(batch, add_special_tokens=add, verbose=False)["input_ids"]
            encoded[add] = (np.array(sequence, np.int32) for sequence in ids)
        return [
            ([next(encoded[add]) for _ in texts], plain)
            for (plain, texts), add in zip(rendered, adds, strict=True)
        ]

    def _split(self, sequences: list[Tokens], plain: bool) -> Example:
        """The prompt ends where any whole sequence parts from it: a token may span the join."""
        prompt, *wholes = sequences
        eos = self.tokenizer.eos_token_id
        if plain:
            wholes = [
                w if w[-1:].tolist() == [eos] else np.append(w, np.int32(eos)) for w in wholes
            ]
        shared = min(min(common_prefix(prompt, whole), len(whole) - 1) for whole in wholes)
        start = prompt[:shared] if shared > 0 else self._opening()
        return Example(start, tuple(whole[max(shared, 0) :] for whole in wholes))

    def _opening(self) -> Tokens:
        """The first response token needs a token before it."""
        bos = self.tokenizer.bos_token_id
        return np.array([self.tokenizer.eos_token_id if bos is None else bos], np.int32)

    def _render(self, exchange: Exchange) -> tuple[bool, list[str]]:
        """Whether the text is plain; and the prompt alone, then with each response."""
        prompt, spaced = exchange.prompt, exchange.spaced
        if isinstance(prompt, Request):
            if self.takes_chats:
                prompt = prompt.as_messages()
            else:
                prompt, spaced = prompt.as_text(), True
        if isinstance(prompt, str):
            if self.tokenizer.eos_token_id is None:
                raise UnfitTokenizer(
                    "The tokenizer has no EOS token. Set its eos_token, and save it."
                )
            gap = " " if spaced and prompt[-1:].strip() else ""
            texts = [prompt, *(f"{prompt}{gap}{response}" for response in exchange.responses)]
        else:
            texts = self.render_chat(prompt, exchange)
        for text in texts:
            _check(text, exchange.where)
        return isinstance(prompt, str), texts

    def render_chat(self, prompt: Messages, exchange: Exchange) -> list[str]:
        """The text of the prompt, ready for a reply, and then of the prompt with each response."""
        if not self.tokenizer.chat_template:
            raise UnfitTokenizer(
                f"{exchange.where} holds messages, but the tokenizer has no chat template. "
                "Give `tokenizer` one that has, such as the model's Instruct version."
            )
        try:
            return self._chat_texts(prompt, exchange)
        except replies.UnwrittenReply:
            raise replies.UnwrittenReply(
                f"{exchange.where}: the chat template does not write all of a response's text. "
                "Give `tokenizer` one with another template."
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            if [turn["role"] for turn in prompt[:2]] != ["system", "user"]:
                raise UserError(
                    f"{exchange.where}: the chat template refuses these messages "
                    f"({first_line(error)}). Correct their roles and order."
                ) from None
        if not self._told_of_system_turns:
            _log.info("The chat template has no system role: system text opens the user's turn.")
            self._told_of_system_turns = True
        opening = f"{prompt[0]['content']}\n\n{prompt[1]['content']}"
        return self.render_chat([prompt[1] | {"content": opening}, *prompt[2:]], exchange)

    def _chat_texts(self, prompt: Messages, exchange: Exchange) -> list[str]:
        args = TEMPLATE_DEFAULTS | exchange.template_args
        template = self.tokenizer.get_chat_template(args.get("chat_template"), args.get("tools"))
        args["chat_template"] = template if self.verbatim else fixed_date(template) + template
        render = functools.partial(self.tokenizer.apply_chat_template, tokenize=False, **args)
        alone, thinks = render(prompt, add_generation_prompt=True), bool(args["enable_thinking"])
        responses = [as_messages(response, "assistant") for response in exchange.responses]

        def after(prompt: Messages) -> list[str]:
            def with_reply(reply: Messages) -> str:
                return render(prompt + reply)

            if self.verbatim:
                return list(map(with_reply, responses))
            return [replies.written(with_reply, alone, reply, thinks) for reply in responses]

        wholes = after(prompt)
        if not all(text.startswith(alone) for text in wholes):
            # Mistral's puts the system text in the last turn, and loses it if a reply follows.
            joined = _system_in_last_turn(prompt)
            if render(joined, add_generation_prompt=True) == alone:
                wholes = after(joined)
        only_answers = responses and all(map(replies.is_bare_answer, responses))
        if only_answers and not thinks and not self.verbatim:
            alone += closing(alone)  # As a template that heeds `enable_thinking` would.
        return [alone, *wholes]


@functools.cache
def fixed_date(template: str) -> str:
    """What goes before a template to stop its clock, if it reads one.

    transformers hands a template no function of ours, so this is a macro of the same name.
    """
    if "strftime_now" not in template:
        return ""
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFfHIjmMpSTwxXyYzZ]", template)))
    filters = "".join(f" | replace('{code}', '{_DATE.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}\n"


def _system_in_last_turn(prompt: Messages) -> Messages:
    if not prompt or (prompt[0]["role"], prompt[-1]["role"]) != ("system", "user"):
        return prompt
    system, *earlier, last = prompt
    return [*earlier, last | {"content": f"{system['content']}\n\n{last['content']}"}]


def _check(text: str, where: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UserError(
            f"{where}: {len(text):,} characters, over the limit of {MAX_TEXT_CHARACTERS:,}. "
            "Shorten or remove that row."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{where}: half of a \\u surrogate pair. Correct that escape.") from None
