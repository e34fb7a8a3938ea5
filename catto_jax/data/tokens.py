"""Text to tokens, as TRL does it: each response is tokenised together with its prompt."""

import functools
import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from catto_jax.data.packing import Example, Tokens, common_prefix
from catto_jax.data.records import Messages, Prompt, Request, Response
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError, first_line

MAX_TEXT_CHARACTERS = 2_000_000

# Llama 3.2's template prints today's date unless it is given one, and a run resumed tomorrow would
# then see other tokens. This is the date that Llama 3.1's template always prints.
# Qwen 3 would answer only after a thought of its own, so its template is told to close one.
TEMPLATE_DEFAULTS = {"date_string": "26 Jul 2024", "enable_thinking": False}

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
    """A transformers tokenizer with its chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._told_of_system_turns = False

    @functools.cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else tokenizer.get_vocab()
        return files.digest(rules, tokenizer.chat_template, tokenizer.special_tokens_map)

    def encode(self, exchanges: Sequence[Exchange]) -> list[Example]:
        return [self._split(*each) for each in self._sequences(exchanges)]

    def prompts(self, exchanges: Sequence[Exchange]) -> list[Tokens]:
        """Each prompt alone, for the model to continue."""
        alone = (sequences[0] for sequences, _ in self._sequences(exchanges))
        return [tokens if len(tokens) else self._opening() for tokens in alone]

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
            if self.tokenizer.chat_template:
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
                "Name one that has with --tokenizer, such as the model's Instruct version."
            )
        args = TEMPLATE_DEFAULTS | exchange.template_args
        render = functools.partial(self.tokenizer.apply_chat_template, tokenize=False, **args)
        replies = [
            [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            for response in exchange.responses
        ]
        try:
            alone = render(prompt, add_generation_prompt=True)
            whole = [render(prompt + reply) for reply in replies]
            if not all(text.startswith(alone) for text in whole):
                # Mistral's puts the system text in the last turn, and loses it if a reply follows.
                joined = _system_in_last_turn(prompt)
                if render(joined, add_generation_prompt=True) == alone:
                    whole = [render(joined + reply) for reply in replies]
            return [alone, *whole]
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
