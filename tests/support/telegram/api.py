"""The Bot API methods, the update queue, and fault injection."""

import itertools
import re
import threading
from dataclasses import dataclass

from tests.support.telegram import crosscheck, markup
from tests.support.telegram.messages import (
    BOT_USER,
    ApiError,
    SentMessage,
    build_bad_request,
    validate_keyboard,
    validate_text,
)

_OPT_IN_UPDATE_TYPES = ("chat_member", "message_reaction", "message_reaction_count")
_NOT_MODIFIED = (
    "message is not modified: specified new message content and reply markup are exactly the same "
    "as a current content and reply markup of the message"
)


@dataclass
class InjectedFault:
    method: str
    error: ApiError
    times: float
    chat_id: int | None
    # The call takes effect and only its response fails, as when a connection drops.
    after_effect: bool
    # The number of calls that succeed before the first failure.
    skip: int


class BotApi:
    token = f"{BOT_USER['id']}:not-a-real-token_for-the-tests-only"

    def __init__(self, *, cross_check=True):
        self.sent, self.calls, self.menus, self.callback_answers = [], [], {}, {}
        # Invalid requests from the bot. A test fails if any remain at its end.
        self.violations = []
        self.chats, self.topics, self.files = {}, set(), {}
        # The error that sending to a chat raises, by chat id.
        self.chat_errors = {}
        self.faults = []
        self.webhook = self.revoked = False
        self.privacy_mode = True
        # The bot's getChatMember result, by group id; and the groups whose members cannot send messages.
        self.bot_membership, self.read_only_chats = {}, set()
        self.next_update_id = 1000
        self.ids = itertools.count(1)
        self.changed = threading.Condition()
        self._cross_check = cross_check
        self._updates, self._allowed_update_types, self._poll_token = [], None, object()

    def push_update(self, kind, content):
        with self.changed:
            allowed_types = self._allowed_update_types
            is_subscribed = kind in allowed_types if allowed_types else kind not in _OPT_IN_UPDATE_TYPES
            if is_subscribed:
                self._updates.append({"update_id": self.next_update_id, kind: content})
                self.next_update_id += 1
                self.changed.notify_all()

    def are_updates_confirmed(self):
        return not self._updates

    def inject_fault(
        self, method, code, description="", *, times=1, chat_id=None, after_effect=False, skip=0, **parameters
    ):
        """Make the next `times` calls of `method` fail. If `code` is None, drop the connection."""
        fault = InjectedFault(
            method, ApiError(code, description, **parameters), times, chat_id, after_effect, skip
        )
        with self.changed:
            self.faults.append(fault)
            self.changed.notify_all()
        return fault

    def revoke_token(self):
        with self.changed:
            self.revoked = True
            self.changed.notify_all()

    def close(self):
        with self.changed:
            self._poll_token = None
            self.changed.notify_all()

    def call_method(self, token, method, params):
        with self.changed:
            self.calls.append((method, params))
            self._check_token(token)
            if self._cross_check:
                self.violations += crosscheck.find_spec_violations(method, params)
            self._raise_injected_fault(method, params, after_effect=False)
            if (chat_error := self.chat_errors.get(params.get("scope", params).get("chat_id"))) is not None:
                raise chat_error
            handler_name = re.sub("^|(?=[A-Z])", "_", method).lower()
            try:
                result = getattr(self, handler_name, self._raise_method_not_found)(**params)
            except ApiError as error:
                if error.code in (400, 404) and not re.search(
                    "not modified|(edit|thread) not found", str(error)
                ):
                    self.violations.append(f"{method}: {error.description} in {params}")
                raise
            self.changed.notify_all()
            self._raise_injected_fault(method, params, after_effect=True)
            return result

    def _check_token(self, token):
        if token != self.token or self.revoked:
            raise ApiError(401, "Unauthorized")

    def _raise_injected_fault(self, method, params, *, after_effect):
        for fault in self.faults:
            applies = fault.method == method and fault.chat_id in (None, params.get("chat_id"))
            if applies and fault.times > 0 and fault.after_effect == after_effect:
                fault.skip -= 1
                if fault.skip < 0:
                    fault.times -= 1
                    raise fault.error

    def _raise_method_not_found(self, **_):
        raise ApiError(404, "Not Found: method not found")

    def _get_me(self):
        return BOT_USER | {"can_join_groups": True, "can_read_all_group_messages": not self.privacy_mode}

    def _get_webhook_info(self):
        url = "https://example.invalid/hook" if self.webhook else ""
        return {"url": url, "has_custom_certificate": False, "pending_update_count": len(self._updates)}

    def _delete_webhook(self, drop_pending_updates=False):
        self.webhook = False
        self._updates = [] if drop_pending_updates else self._updates
        return True

    def _get_updates(self, offset=0, limit=100, timeout=0, allowed_updates=None):
        if self.webhook:
            raise ApiError(
                409,
                "Conflict: can't use getUpdates method while webhook is active; "
                "use deleteWebhook to delete the webhook first",
            )
        self._allowed_update_types = (
            self._allowed_update_types if allowed_updates is None else allowed_updates
        )
        if offset < 0:
            self._updates = self._updates[offset:]
        elif offset <= self.next_update_id + 10:
            self._updates = [update for update in self._updates if update["update_id"] >= offset]
        poll = self._poll_token = self._poll_token and object()
        self.changed.notify_all()

        def must_answer():
            failing = any(fault.method == "getUpdates" and fault.times > 0 for fault in self.faults)
            return self._updates or self._poll_token is not poll or not poll or self.revoked or failing

        self.changed.wait_for(must_answer, min(timeout, 50))
        if self._poll_token is not poll:
            raise ApiError(
                409,
                "Conflict: terminated by other getUpdates request; make sure that only one bot instance is running",
            )
        return self._updates[:limit]

    def _require_chat(self, chat_id):
        if chat_id not in self.chats:
            raise build_bad_request("chat not found")
        return self.chats[chat_id]

    def _get_chat_member(self, chat_id, user_id):
        self._require_chat(chat_id)
        return {"status": "member", "user": BOT_USER | {"id": user_id}} | self.bot_membership.get(chat_id, {})

    def _get_chat(self, chat_id):
        gifts = "unlimited_gifts limited_gifts unique_gifts premium_subscription gifts_from_channels"
        return self._require_chat(chat_id) | {
            "accent_color_id": 0,
            "max_reaction_count": 11,
            "accepted_gift_types": dict.fromkeys(gifts.split(), False),
            "permissions": {"can_send_messages": chat_id not in self.read_only_chats},
        }

    def _parse_content(self, text="", parse_mode=None, entities=(), **_):
        text, spans = validate_text(text, parse_mode, cross_check=self._cross_check)
        return text, spans + [markup.convert_entity_to_span(text, entity) for entity in entities]

    def _send_message(self, **params):
        return self._store_message(self._parse_content(**params), params)

    def _send_document(self, caption="", parse_mode=None, **params):
        if not params["document"]:
            raise build_bad_request("file must be non-empty")
        if len(params["document"]) > 50 * 1024**2:
            raise ApiError(413, "Request Entity Too Large")
        return self._store_message(validate_text(caption, parse_mode, is_caption=True), params)

    def _store_message(self, content, params):
        chat, thread = self._require_chat(params.get("chat_id")), params.get("message_thread_id")
        if thread and (chat["id"], thread) not in self.topics:
            raise build_bad_request("message thread not found")
        keyboard = validate_keyboard(params.get("reply_markup"))
        message = SentMessage(chat, next(self.ids), params)
        message.set_content(*content, keyboard)
        self.sent.append(message)
        return message.as_json()

    def _edit_message_text(self, **params):
        return self._apply_edit(self._parse_content(**params), params)

    def _edit_message_reply_markup(self, **params):
        return self._apply_edit(None, params)

    def _apply_edit(self, content, params):
        message_key = (params["chat_id"], params["message_id"])
        message = next(
            (sent for sent in reversed(self.sent) if (sent.chat["id"], sent.id) == message_key), None
        )
        if message is None:
            raise build_bad_request("message to edit not found")
        if content and message.document:
            raise build_bad_request("there is no text in the message to edit")
        current = (message.text, message.spans, message.reply_markup)
        new = (*(content or current[:2]), validate_keyboard(params.get("reply_markup"), editing=True))
        if new == current:
            raise build_bad_request(_NOT_MODIFIED)
        message.set_content(*new)
        return message.as_json()

    def _answer_callback_query(self, callback_query_id, text="", **_):
        if len(text) > 200:
            raise build_bad_request("MESSAGE_TOO_LONG")
        self.callback_answers[callback_query_id] = text
        return True

    def _set_my_commands(self, commands, scope=None):
        names = [command["command"] for command in commands]
        has_valid_names = all(re.fullmatch("[a-z0-9_]{1,32}", name) for name in names)
        has_valid_descriptions = all(0 < len(command["description"]) <= 256 for command in commands)
        if not (has_valid_names and has_valid_descriptions and len(set(names)) == len(names) <= 100):
            raise build_bad_request("BOT_COMMAND_INVALID")
        self.menus[(scope or {}).get("chat_id"), (scope or {}).get("user_id")] = names
        return True

    def _get_file(self, file_id):
        if len(self.files[file_id]) > 20 * 1024**2:
            raise build_bad_request("file is too big")
        return {"file_id": file_id, "file_unique_id": file_id, "file_path": file_id}
