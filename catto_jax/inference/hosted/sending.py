"""Many requests to an OpenAI-compatible endpoint: a few at a time, retried, and never twice."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from catto_jax.inference.hosted.protocol import Json, Refusal, Reply
from catto_jax.inference.language_model import HostedModel
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import progress
from catto_jax.store import Store, key_of

_MOST_REFUSALS = 20  # Before any reply: then the fault is in the settings, not in the rows.


def send_all(
    model: HostedModel,
    requests: Sequence[Json],
    read: Callable[[Reply], Any],
    store: Store,
    *,
    version: int = 0,
    may_fail: bool = False,
) -> list[Any]:
    """For each request in order, `read(reply)` or a `Refusal`.

    Args:
        model: With its endpoint, and how hard to press that.
        requests: Bodies for the chat API if they have `messages`, and else for completions.
        read: Takes the JSON values that are needed from a reply, or gives a `Refusal`.
        store: Gets each result as it comes. The results that it holds are not asked for again.
        version: Raise it whenever `read` would take other values from the same reply.
        may_fail: A failure is a `Refusal` too, and no error. After many in a row, no more is sent.
    """
    from catto_jax.inference.hosted.endpoint import Endpoint  # Its client is slow to import.

    server = model.settings.base_url.rstrip("/")
    asked = (server, version) if version else (server,)  # So a release's journal is still found.
    keys = [key_of(*asked, request) for request in requests]
    results = store.get_many(keys)
    waiting = {
        key: request for key, request in zip(keys, requests, strict=True) if key not in results
    }
    endpoint, refusals = Endpoint(model.settings, model.key_variable), {}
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
                    raise UserError(
                        f"No request was accepted: {result.reason}. Check the settings."
                    )
        except BaseException:
            failed.set()
            raise

    pool = ThreadPoolExecutor(model.settings.concurrency)
    try:
        with progress("asking", len(waiting), unit="request") as advance:
            for _ in pool.map(ask, waiting):
                advance(1)
    except UserError as error:
        pool.shutdown(cancel_futures=True)
        kept = f" {len(results)} replies are kept, and running it again goes on from them."
        raise UserError(f"{error}{kept if results else ''}") from None
    finally:
        pool.shutdown(cancel_futures=True)
        endpoint.close()
    return [results[key] if key in results else refusals[key] for key in keys]
