"""REST and chat clients that keep retrying while the bot is killed and restarted."""

import time
from contextlib import suppress

import httpx

from crewboard.bot.operations import get_catalog
from tests.support.clients import Client, OperationError
from tests.support.telegram.users import Group

_POLL_SECONDS = 0.2


class WaitTimeoutError(Exception):
    pass


class RetryingClients:
    """Construct this while the bot is running and Telegram fault injection is off."""

    def __init__(self, board, journal, is_up):
        self._board, self._journal, self._is_up = board, journal, is_up
        self._deadline = None
        board.owner = Client(board, "owner", board.home.owner_token_path.read_text())
        self.owner, self.worker = board.owner, board.add_agent("external")
        self.person = board.add_person("owner")
        self.team_chat = Group(board.telegram)
        # In a group, each reply quotes its command. This group receives no notifications.
        self.command_chat = Group(board.telegram)
        self.person.send_message("/here", self.team_chat)

    def set_deadline(self, seconds):
        """Make waits time out in `seconds`. Until this is called, they have no timeout."""
        self._deadline = time.monotonic() + seconds

    def wait_until(self, condition, description):
        while not (value := condition()):
            if self._deadline and time.monotonic() > self._deadline:
                raise WaitTimeoutError(description)
            time.sleep(_POLL_SECONDS)
        return value

    def call_rest(self, client, operation, /, **params):
        """Retry the request with one idempotency key until it gets a response."""
        headers = {}
        if get_catalog()[operation].writes:
            headers["Idempotency-Key"] = self._journal.generate_key("request")
            self._journal.writes += headers.values()

        def try_request():
            if self._is_up.wait(1):
                with suppress(httpx.TransportError):
                    return client.request_operation(operation, params, headers)
                self._journal.retried_writes += headers.values()
            return None

        response = self.wait_until(try_request, f"a response to {operation}")
        # Few kills occur between a commit and its response, so every fifth response is discarded on purpose.
        if headers and headers["Idempotency-Key"].endswith(("0", "5")):
            self._journal.retried_writes += headers.values()
            response = self.wait_until(try_request, f"a second response to {operation}")
        if not (body := response.json())["ok"]:
            raise OperationError(response.status_code, **body["error"])
        return body["data"]

    def push_message(self, text, chat=None, **options):
        """Send a chat message without waiting, and return its id."""
        message_id = next(self._board.telegram.ids)
        self._journal.chat_messages[message_id] = text
        self.person.push_message(text, chat or self.command_chat, message_id=message_id, **options)
        return message_id

    def wait_for_reply(self, message_id):
        return self.wait_for_message(
            self.command_chat,
            lambda sent: get_quoted_message_id(sent) == message_id,
            f"a reply to {message_id}",
        )

    def wait_for_message(self, chat, predicate, description):
        """Return the first message that matches `predicate`, since a user would see the first duplicate."""
        return self.wait_until(lambda: next(filter(predicate, chat.messages), None), description)

    def click_button(self, message, label):
        self._journal.button_clicks.append((message, label))
        self.person.push_callback_query(
            message, next(data for text, data in message.buttons.items() if label in text)
        )


def get_quoted_message_id(message):
    return message.params.get("reply_parameters", {}).get("message_id")
