"""Many requests to an OpenAI-compatible endpoint: a few at a time, retried, and never twice."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

from catto_jax.data.records import Prompt, Request
from catto_jax.inference.hosted_endpoint import KEY_VARIABLE, Endpoint, Json, Refusal, Reply
from catto_jax.inference.settings import HostedSettings
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store

_JOURNAL_VERSION = 2  # Raise it whenever the same reply would be stored otherwise.
_MOST_REFUSALS = 20  # Before any reply: then the fault is in the flags, not in the rows.


def prompt_fields(prompt: Prompt) -> Json:
    """A plain string goes to the completions API, and all else to the chat API."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages": prompt.as_messages() if isinstance(prompt, Request) else prompt}


def send_all(
    requests: Sequence[Json],
    read: Callable[[Reply], Any],
    options: HostedSettings,
    store: Store,
    *,
    key_variable: str = KEY_VARIABLE,
    may_fail: bool = False,
) -> list[Any]:
    """For each request in order, `read(reply)` or a `Refusal`.

    Args:
        requests: Bodies for the chat API if they have `messages`, and else for completions.
        read: Takes the JSON values that are needed from a reply, or gives a `Refusal`.
        options: The endpoint, and how hard to press it.
        store: Gets each result as it comes. The results that it holds are not asked for again.
        key_variable: The environment variable that holds the endpoint's key.
        may_fail: A failure is a `Refusal` too, and no error. After many in a row, no more is sent.
    """
    server = options.base_url.rstrip("/")
    keys = [files.digest(_JOURNAL_VERSION, server, request) for request in requests]
    results = store.get_many(keys)
    waiting = {
        key: request for key, request in zip(keys, requests, strict=True) if key not in results
    }
    endpoint, refusals = Endpoint(options, key_variable), {}
    lock, failed = threading.Lock(), threading.Event()
    failures: list[Refusal] = []  # Since the last reply.

    def send(request: Json) -> Reply | Refusal:
        if latest := failures[_MOST_REFUSALS - 1 :]:
            return latest[-1]
        try:
            reply = endpoint.send(request)
        except UserError as error:
            if not may_fail:
                raise
            failures.append(failure := Refusal(str(error).rstrip(".")))
            return failure
        failures.clear()
        return reply

    def ask(key: str) -> None:
        if failed.is_set():
            return
        try:
            reply = send(waiting[key])
            result = reply if isinstance(reply, Refusal) else read(reply)
            with lock:
                if not isinstance(result, Refusal):
                    results[key] = result
                    store.put_many({key: result})
                    return
                refusals[key] = result
                is_hopeless = not results and len(refusals) >= min(_MOST_REFUSALS, len(waiting))
                if is_hopeless and not may_fail:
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
        endpoint.close()
    return [results[key] if key in results else refusals[key] for key in keys]
