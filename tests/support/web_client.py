"""Clients for the web interface: plain HTTP, and a real browser."""

import base64
import html
import re
import shutil
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest
lazy from playwright.sync_api import expect, sync_playwright

from tests.support.wait_utils import TIMEOUT_SECONDS

_CHAT_MESSAGE_PATTERN = re.compile(
    r'<article class="bubble[^>]*data-message="(\d+)"([^>]*)>(.*?)</article>', re.DOTALL
)
_BUTTON_PATTERN = re.compile(r'data-tap="([^"]*)"[^>]*>([^<]*)<')
_CHROMIUM_FLAGS = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync")


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def parse_buttons(markup):
    return {html.unescape(label): html.unescape(data) for data, label in _BUTTON_PATTERN.findall(markup)}


def find_button_data(markup, label):
    return next(data for text, data in parse_buttons(markup).items() if label in text)


@dataclass
class WebChatMessage:
    id: int
    for_team: bool
    html: str

    @property
    def text(self):
        return extract_text(self.html)


def parse_chat_messages(transcript):
    return [
        WebChatMessage(int(id), "data-team" in attributes, body)
        for id, attributes, body in _CHAT_MESSAGE_PATTERN.findall(transcript)
    ]


class WebClient:
    """Sends the same requests as the page's script. Keeps working if the board restarts on another port."""

    def __init__(self, board):
        self.board, self.cookie, self.key = board, "", ""

    @classmethod
    def create_signed_in(cls, member):
        web_client = cls(member.board)
        assert web_client.submit_sign_in_link(member("open")["link"]).is_success
        return web_client

    def submit_sign_in_link(self, link):
        response = self.post("/signin", {"code": link.partition("#")[2]})
        if response.is_success:
            self.cookie, self.key = next(iter(response.cookies.values())), response.json()["data"]["key"]
        return response

    def _build_headers(self, extra_headers):
        cookie = f"crewboard_{httpx.URL(self.board.url).port}={self.cookie}"
        return {
            name: value for name, value in ({"Cookie": cookie} | extra_headers).items() if value is not None
        }

    def get(self, path, headers=None):
        return self.board.http.get(self.board.url + path, headers=self._build_headers(headers or {}))

    def get_page(self, path):
        response = self.get(path)
        assert response.status_code == 200, extract_text(response.text)
        return response.text

    def post(self, path, body, headers=None):
        headers = self._build_headers({"Origin": self.board.url, "Crewboard-Key": self.key} | (headers or {}))
        return self.board.http.post(self.board.url + path, json=body, headers=headers)

    @contextmanager
    def open_event_stream(self, path, headers=None):
        """Yield an iterator of server-sent events, each a dict of its fields."""

        def parse_events(lines):
            event = {}
            for line in lines:
                if line:
                    name, _, value = line.partition(": ")
                    event[name] = value
                elif "event" in event:
                    yield event
                    event = {}

        with self.board.http.stream(
            "GET", self.board.url + path, headers=self._build_headers(headers or {})
        ) as stream:
            assert stream.status_code == 200
            yield parse_events(stream.iter_lines())

    def get_chat_messages(self):
        return parse_chat_messages(self.get_page("/chat"))

    def send_message(self, text, *, reply_to=None, file=None, key=None):
        """Send a chat message and return the bot's reply."""
        attachment = file and {"name": "plan.yaml", "content": base64.b64encode(file).decode()}
        return self._post_chat_action(
            "/chat/say", {"text": text, "message": reply_to and reply_to.id, "file": attachment}, key
        )

    def click_button(self, target, label):
        """Click a button in `target`, a message or a page's HTML. Return the alert text or the latest reply."""
        markup, message = (target.html, target.id) if isinstance(target, WebChatMessage) else (target, None)
        return self._post_chat_action(
            "/chat/tap", {"data": find_button_data(markup, label), "message": message}
        )

    def _post_chat_action(self, path, body, key=None):
        response_body = self.post(path, body | {"key": key or uuid.uuid4().hex}).json()
        assert response_body["ok"], response_body
        private_messages = [
            chat_message
            for chat_message in parse_chat_messages(response_body["data"]["transcript"])
            if not chat_message.for_team
        ]
        return response_body["data"]["alert"] or private_messages[-1]


@contextmanager
def launch_chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS)


def sign_in_browser(tab, member):
    tab.goto(member("open")["link"])
    tab.get_by_role("button", name="Sign in").click()
    tab.get_by_role("heading", name="Board", exact=True).wait_for()
