"""The HTTP layer of the fake: paths, form and multipart bodies, and Telegram's response envelope."""

import json
import re
import threading
from email.parser import BytesParser
from email.policy import HTTP
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

from tests.support.telegram.api import BotApi
from tests.support.telegram.messages import ApiError

# All other fields are JSON-encoded.
_PLAIN_FIELDS = {"text", "caption", "parse_mode", "callback_query_id", "file_id"}


class FakeTelegram(BotApi):
    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.api = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Ignore connection errors, since tests kill the bot in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        api = self.server.api
        content = api.files.get(unquote(self.path).removeprefix(f"/file/bot{api.token}/"))
        self._send_body(404 if content is None else 200, content or b"")

    def do_POST(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        path = re.fullmatch(r"/bot([^/]+)/(\w+)", unquote(self.path))
        try:
            if not path:
                raise ApiError(404, "Not Found")
            result = self.server.api.call_method(*path.groups(), self._parse_params(body))
            status, response = 200, {"ok": True, "result": result}
        except ApiError as error:
            if error.code is None:
                self.close_connection = True
                return
            status = error.code
            response = {"ok": False, "error_code": error.code, "description": error.description}
            response |= {"parameters": error.parameters} if error.parameters else {}
        self._send_body(status, json.dumps(response).encode())

    def _parse_params(self, body):
        content_type = self.headers.get("Content-Type", "")
        if not content_type.startswith("multipart/"):
            return {
                name: _decode_field(name, value)
                for name, value in parse_qsl(body.decode(), keep_blank_values=True)
            }
        params = {}
        message = BytesParser(policy=HTTP).parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
        for part in message.iter_parts():
            name = part.get_param("name", header="content-disposition")
            content = part.get_payload(decode=True)
            if filename := part.get_filename():
                params[name] = Upload(content, filename)
            else:
                params[name] = _decode_field(name, content.decode())
        return params

    def _send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Upload(bytes):
    def __new__(cls, content, name):
        upload = super().__new__(cls, content)
        upload.name = name
        return upload


def _decode_field(name, text):
    return text if name in _PLAIN_FIELDS else json.loads(text)
