"""The HTTP server of the scripted model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.fake_model.response_formats import BUILDERS_BY_PATH_SUFFIX
from tests.support.fake_model.steps import ErrorResponse, ToolCall


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict


class ScriptedModel(ThreadingHTTPServer):
    """`set_steps(ToolCall(...), "text")` serves one step per request, and repeats the last step."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.supports_streaming = True
        # The API key that the model list requires, if any.
        self.key = None
        self.requests = []
        self._steps = ["Nothing is scripted."]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def set_steps(self, *steps):
        self._steps = list(steps)

    @property
    def received_text(self):
        return json.dumps([request.body for request in self.requests], ensure_ascii=False)

    def get_next_step(self, body):
        # A request with no tools is an auxiliary request, such as one for a title.
        if isinstance(self._steps[0], ToolCall) and not body.get("tools"):
            return "An aside."
        return self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/v1/models":
            return self._send_body(404, "There is no such route.")
        if self.server.key and self.headers.get("Authorization") != f"Bearer {self.server.key}":
            return self._send_body(401, {"error": {"message": "Incorrect API key provided"}})
        return self._send_body(200, {"data": [{"id": "scripted"}]})

    def do_POST(self):
        path = urlsplit(self.path).path
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        suffix = next(filter(path.endswith, BUILDERS_BY_PATH_SUFFIX), None)
        if suffix is None:
            return self._send_body(404, {"error": {"message": "There is no such route."}})
        body = json.loads(content)
        self.server.requests.append(Request(path, dict(self.headers), body))
        step = self.server.get_next_step(body)
        if isinstance(step, ErrorResponse):
            return self._send_body(step.status, step.body, step.headers)
        streamed = self.server.supports_streaming and (body.get("stream") or ":stream" in path)
        return self._send_body(200, BUILDERS_BY_PATH_SUFFIX[suffix](step, body, streamed))

    def _send_body(self, status, body, headers=None):
        if isinstance(body, list):
            content_type, text = "text/event-stream", "".join(map(_format_sse_event, body))
        elif isinstance(body, dict):
            content_type, text = "application/json", json.dumps(body)
        else:
            content_type, text = "text/html", body
        content = text.encode()
        self.send_response(status)
        for name, value in (
            {"Content-Type": content_type, "Content-Length": len(content)} | (headers or {})
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def _format_sse_event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n"
