"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "key-for-the-stand-in"


def written(*pieces, reason="stop"):
    """A reply of tokens, each with its probability."""
    logprobs = {"content": [{"token": token, "logprob": math.log(p)} for token, p in pieces]}
    message = {"content": "".join(token for token, _ in pieces)}
    return 200, {"choices": [{"message": message, "logprobs": logprobs, "finish_reason": reason}]}


def chat_reply(probs):
    listed = [{"token": token, "logprob": math.log(p)} for token, p in probs.items()]
    logprobs = {"content": [listed[0] | {"top_logprobs": listed}]}
    return 200, {"choices": [{"message": {"content": listed[0]["token"]}, "logprobs": logprobs}]}


def failure(status, message="no"):
    return status, {"error": {"message": message}}


class Endpoint(ThreadingHTTPServer):
    """`answer(request)` gives a status and a body, or None to hang up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.answer = [], None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request |= {"path": self.path, "key": self.headers["Authorization"]}
        self.server.requests.append(request)
        if (answer := self.server.answer(request)) is None:
            return
        body = answer[1] if isinstance(answer[1], bytes) else json.dumps(answer[1]).encode()
        self.send_response(answer[0])
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
