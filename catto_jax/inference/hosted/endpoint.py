"""One request to an OpenAI-compatible endpoint: retried, and reworded where the server asks."""

import json
import os
from typing import Any

import openai

from catto_jax.inference.hosted.protocol import NO_PENALTY, NO_TRUNCATION, Json, Refusal, Reply
from catto_jax.inference.settings import HostedSettings
from catto_jax.runtime.errors import UserError, first_line

_ROW_FAULTS = (400, 413, 422)  # Such as a prompt that is too long.
_REMEDIES = {
    401: "Check the key in {key_variable}.",
    403: "Check the key in {key_variable}, and that it may use this model.",
    404: "Check `model`, and that `base_url` ends as the API's root does, often in /v1.",
    429: "Lower `concurrency`, raise `max_retries`, or check your quota.",
}
_TRUE_STATUS = "x-catto-true-status"


class Endpoint:
    """The client retries rate limits, server errors and lost connections, with growing waits."""

    def __init__(self, settings: HostedSettings, key_variable: str) -> None:
        if not settings.base_url.lower().startswith(("http://", "https://")):
            raise UserError("`base_url` must begin with http:// or https://.")
        self._key, self._key_variable = os.environ.get(key_variable, "").strip(), key_variable
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{key_variable} holds characters that no key has. Set it again.")
        self._rewording: Json = {}  # That the server has needed so far; None leaves a field out.
        self._accepted: set[str] = set()
        try:
            self._client = openai.OpenAI(
                base_url=settings.base_url,
                api_key=self._key or "none",  # A local server needs none, but the client does.
                max_retries=settings.max_retries,
                timeout=settings.timeout,
                http_client=openai.DefaultHttpxClient(event_hooks={"response": [_expose_failure]}),
            )
        except Exception as error:  # The HTTP library's own.
            raise UserError(f"`base_url` cannot be used ({self._gist(error)}).") from None

    def close(self) -> None:
        self._client.close()

    def send(self, request: Json) -> Reply | Refusal:
        rewording = dict(self._rewording)
        while True:
            body = _reworded(request, rewording)
            reply = self._post(body)
            if not isinstance(reply, Refusal):
                self._rewording |= rewording
                self._accepted |= set(body)
                return Reply(reply, tuple(name for name in request if name not in body))
            optional = [name for name in _optional(request) if name in body]
            untried = [name for name in optional if name not in self._accepted]
            if not (change := _next_rewording(body, untried, reply.reason)):
                return reply
            rewording |= change

    def _post(self, body: Json) -> Json | Refusal:
        path = "/chat/completions" if "messages" in body else "/completions"
        try:
            return dict(json.loads(self._client.post(path, body=body, cast_to=str)))
        except openai.APIStatusError as error:
            status = error.response.headers.get(_TRUE_STATUS, error.status_code)
            is_json = _json_object(error.response.content) is not None
            remedy = _REMEDIES.get(error.status_code, "Try again later, or raise `max_retries`.")
            remedy = remedy.format(key_variable=self._key_variable)
            if not is_json and _TRUE_STATUS in error.response.headers:
                raise UserError(
                    f"The endpoint's reply is not a JSON object. Check `base_url`. {remedy}"
                ) from None
            reason = f"HTTP {status}, {self._gist(error)}"
            if error.status_code in _ROW_FAULTS:
                return Refusal(reason)
            raise UserError(f"The endpoint answered {reason}. {remedy}") from None
        except openai.APIConnectionError as error:
            raise UserError(
                f"No reply from the endpoint ({self._gist(error)}). Check `base_url` and that the "
                "server runs, or raise `timeout`."
            ) from None
        except (TypeError, ValueError):
            raise UserError(
                "The endpoint's reply is not a JSON object. Check `base_url`."
            ) from None

    def _gist(self, error: Exception) -> str:
        """Servers quote a wrong key back, and this text is logged and saved."""
        body = getattr(error, "body", None)
        text = str(body["message"]) if isinstance(body, dict) and "message" in body else str(error)
        text = text.replace(self._key, "[key]") if self._key else text
        return first_line(Exception(text))[:300].rstrip(".")


def _optional(request: Json) -> list[str]:
    """The fields that only ask for the model's own distribution. A user's `top_k` is not one."""
    neutral = NO_TRUNCATION | NO_PENALTY | {"top_p": 1.0}
    return [name for name, value in neutral.items() if request.get(name) == value]


def _next_rewording(body: Json, optional: list[str], reason: str) -> Json:
    """What to change in a request that was refused; nothing, if its wording is not at fault."""
    # vLLM names both fields when a prompt is too long, which no rewording mends.
    wants_new_name = "max_completion_tokens" in reason and "too large" not in reason
    if wants_new_name and "max_tokens" in body and "messages" in body:
        return {"max_tokens": None}
    named = [name for name in optional if name in reason]
    unknown_to_openai = [name for name in optional if name != "top_p"]
    change: Json = dict.fromkeys(named or unknown_to_openai)
    if "top_k" in named and body["top_k"] == -1:  # Some servers write "all" as 0.
        change["top_k"] = 0
    return change


def _reworded(request: Json, rewording: Json) -> Json:
    body = dict(request)
    if "max_tokens" in rewording and "max_tokens" in body and "messages" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    for name in _optional(request):
        body[name] = rewording.get(name, body[name])
    return {name: value for name, value in body.items() if value is not None}


def _expose_failure(response: Any) -> None:
    """Gateways send error pages, and errors with the status 200. Has the client retry them."""
    if response.is_redirect:
        return
    body = _json_object(response.read())
    if not response.is_success:
        is_page = response.content.lstrip().startswith(b"<")
        if is_page and response.status_code not in (404, 413):  # Those two would come again.
            response.headers["x-should-retry"] = "true"
    elif body is None or _error_in(body):
        error = _error_in(body or {})
        code = str(error.get("code")) if isinstance(error, dict) else ""
        response.headers[_TRUE_STATUS] = str(response.status_code)
        response.status_code = int(code) if code in map(str, _ROW_FAULTS) else 503


def _error_in(body: Json) -> Any:
    match body:
        case {"error": error} if error:
            return error
        case {"object": "error"}:
            return body
        case {"choices": [dict(choice), *_]}:
            return choice.get("error") or choice.get("finish_reason") == "error"
    return None


def _json_object(content: bytes) -> Json | None:
    try:
        value = json.loads(content)
    except (RecursionError, ValueError):
        return None
    return value if isinstance(value, dict) else None
