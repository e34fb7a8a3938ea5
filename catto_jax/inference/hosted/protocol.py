"""What goes to an OpenAI-compatible endpoint, and what comes back."""

from typing import Any, NamedTuple

from catto_jax.data.records import Prompt, Request

Json = dict[str, Any]

# These turn off what a server would apply unasked. OpenAI's own API knows none of them.
NO_TRUNCATION: Json = {"top_k": -1, "min_p": 0.0}
NO_PENALTY: Json = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}  # vLLM's name; llama.cpp's.


class Refusal(NamedTuple):
    """The endpoint would not answer one request."""

    reason: str


class Reply(NamedTuple):
    body: Json
    left_out: tuple[str, ...] = ()  # Fields of the request that the server would not take.

    @property
    def is_from_ollama(self) -> bool:
        return self.body.get("system_fingerprint") == "fp_ollama"

    def message(self) -> str | Refusal:
        """The text that a chat model wrote."""
        try:
            return str(self.body["choices"][0]["message"]["content"] or "")
        except (LookupError, TypeError):
            return Refusal("the reply holds no message")

    def lacks_logprobs(self, wanted: str = "log-probabilities") -> Refusal:
        if self.is_from_ollama:
            return Refusal(
                "Ollama lists no log-probabilities here: it does so only from version 0.12.11, on "
                "your own machine, and for chat, so not with `plain` or a string 'prompt'"
            )
        return Refusal(f"the server lists no {wanted} in its reply")


def prompt_fields(prompt: Prompt) -> Json:
    """A plain string goes to the completions API, and all else to the chat API."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages": prompt.as_messages() if isinstance(prompt, Request) else prompt}
