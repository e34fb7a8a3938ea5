"""Many requests to an OpenAI-compatible endpoint: a few at a time, retried, and never twice."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import openai
from tqdm import tqdm

from catto_jax.data.records import Prompt, Request
from catto_jax.inference.journal import Journal
from catto_jax.options import HostedOptions
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError, first_line

KEY_VARIABLE = "OPENAI_API_KEY"

_ROW_FAULTS = (400, 413, 422)  # Such as a prompt that is too long.
_MOST_REFUSALS = 20  # Before any reply: then the fault is in the flags, not in the rows.
_REMEDIES = {
    401: f"Check the key in {KEY_VARIABLE}.",
    403: f"Check the key in {KEY_VARIABLE}, and that it may use this model.",
    404: "Check --model, and that --base_url ends as the API's root does, often in /v1.",
    429: "Lower --concurrency, raise --max_retries, or check your quota.",
}

Json = dict[str, Any]


class Refusal(NamedTuple):
    """The endpoint would not answer one request."""

    reason: str


def prompt_fields(prompt: Prompt) -> Json:
    """A plain string goes to the completions API, and all else to the chat API."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages": prompt.as_messages() if isinstance(prompt, Request) else prompt}


def send_all(
    requests: Sequence[Json], read: Callable[[Json], Any], options: HostedOptions, journal: Journal
) -> list[Any]:
    """For each request in order, `read(reply)` or a `Refusal`.

    Args:
        requests: Bodies for the chat API if they have `messages`, and else for completions.
        read: Takes the JSON values that are needed from a reply, or gives a `Refusal`.
        options: The endpoint, and how hard to press it.
        journal: Gets each result as it comes. The results that it holds are not asked for again.
    """
    keys = [files.digest(options.base_url.rstrip("/"), request) for request in requests]
    results = journal.read(set(keys))
    waiting = {
        key: request for key, request in zip(keys, requests, strict=True) if key not in results
    }
    endpoint, refusals, lock, failed = _Endpoint(options), {}, threading.Lock(), threading.Event()

    def ask(key: str) -> None:
        if failed.is_set():
            return
        try:
            reply = endpoint.send(waiting[key])
            result = reply if isinstance(reply, Refusal) else read(reply)
            with lock:
                if not isinstance(result, Refusal):
                    results[key] = result
                    journal.add({key: result})
                    return
                refusals[key] = result
                if not results and len(refusals) >= min(_MOST_REFUSALS, len(waiting)):
                    raise UserError(f"No request was accepted: {result.reason}. Check the flags.")
        except BaseException:
            failed.set()
            raise

    pool = ThreadPoolExecutor(options.concurrency)
    try:
        list(tqdm(pool.map(ask, waiting), "asking", len(waiting), leave=False, disable=None))
    except UserError as error:
        pool.shutdown(cancel_futures=True)
        kept = f" {len(results)} replies are kept, and the same command goes on from them."
        raise UserError(f"{error}{kept if results else ''}") from None
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[key] if key in results else refusals[key] for key in keys]


class _Endpoint:
    """The client retries rate limits, server errors and lost connections, with growing waits."""

    def __init__(self, options: HostedOptions) -> None:
        if not options.base_url.lower().startswith(("http://", "https://")):
            raise UserError("--base_url must begin with http:// or https://.")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
        try:
            self._client = openai.OpenAI(
                base_url=options.base_url,
                api_key=self._key or "none",  # A local server needs none, but the client does.
                max_retries=options.max_retries,
                timeout=options.timeout,
            )
        except Exception as error:  # The HTTP library's own.
            raise UserError(f"--base_url cannot be used ({self._gist(error)}).") from None

    def send(self, request: Json) -> Json | Refusal:
        path = "/chat/completions" if "messages" in request else "/completions"
        try:
            reply = dict(json.loads(self._client.post(path, body=request, cast_to=str)))
        except openai.APIStatusError as error:
            reason = f"HTTP {error.status_code}, {self._gist(error)}"
            if error.status_code in _ROW_FAULTS:
                return Refusal(reason)
            remedy = _REMEDIES.get(error.status_code, "Try again later, or raise --max_retries.")
            raise UserError(f"The endpoint answered {reason}. {remedy}") from None
        except openai.APIConnectionError as error:
            raise UserError(
                f"No reply from the endpoint ({self._gist(error)}). Check --base_url and that the "
                "server runs, or raise --timeout."
            ) from None
        except (TypeError, ValueError):
            raise UserError(
                "The endpoint's reply is not a JSON object. Check --base_url."
            ) from None
        if error_body := reply.get("error"):  # Some gateways send these with the status 200.
            return Refusal(self._gist(Exception(error_body)))
        return reply

    def _gist(self, error: Exception) -> str:
        """Servers quote a wrong key back, and this text is logged and saved."""
        body = getattr(error, "body", None)
        text = str(body["message"]) if isinstance(body, dict) and "message" in body else str(error)
        text = text.replace(self._key, "[key]") if self._key else text
        return first_line(Exception(text))[:300].rstrip(".")
