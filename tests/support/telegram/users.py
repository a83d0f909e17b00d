"""Users and groups on the fake Telegram server: the updates that they send and the messages they receive."""

import time

from tests.support.telegram import markup
from tests.support.telegram.messages import BOT_USER, ApiError
from tests.support.wait_utils import wait_until


class Chat:
    def __init__(self, telegram, info, thread_id=None):
        self.telegram, self.info, self.id, self.thread_id = telegram, info, info["id"], thread_id
        self._read_messages = set()
        telegram.chats[self.id] = info

    @property
    def messages(self):
        return [
            sent
            for sent in self.telegram.sent
            if (sent.chat["id"], sent.thread_id) == (self.id, self.thread_id)
        ]

    def read_new_messages(self):
        """Return the bot's messages in this chat that no earlier call has returned."""
        new_messages = [message for message in self.messages if message not in self._read_messages]
        self._read_messages.update(new_messages)
        return new_messages

    def assert_messages(self, *fragments):
        """Assert that the new messages match `fragments`, one each and in order. Return the last message."""
        new_messages = self.read_new_messages()
        assert len(new_messages) == len(fragments), new_messages
        for message, fragment in zip(new_messages, fragments, strict=True):
            assert fragment in message.text, message
        return new_messages[-1] if new_messages else None

    def wait_for_message(self, fragment):
        return wait_until(
            lambda: next((m for m in self.messages if fragment in m.text), None),
            f"a message with {fragment!r}",
        )

    def _revoke_bot_access(self, actor, description):
        self.telegram.chat_errors[self.id] = ApiError(403, f"Forbidden: {description}")
        old = {"status": "member", "user": BOT_USER}
        new = {"status": "kicked", "user": BOT_USER, "until_date": 0}
        if actor:
            change = {
                "chat": self.info,
                "from": actor.user,
                "date": 1,
                "old_chat_member": old,
                "new_chat_member": new,
            }
            self.telegram.push_update("my_chat_member", change)


class Group(Chat):
    def __init__(self, telegram, kind="supergroup"):
        base = -1_001_000_000_000 if kind == "supergroup" else -4_000_000
        super().__init__(telegram, {"id": base - next(telegram.ids), "type": kind, "title": "Team"})

    def create_topic(self):
        topic = Chat(self.telegram, self.info | {"is_forum": True}, next(self.telegram.ids))
        self.telegram.topics.add((self.id, topic.thread_id))
        return topic

    def upgrade_to_supergroup(self, *, announced=True):
        """Convert this group to a supergroup, which has a new id."""
        new = Group(self.telegram)
        description = "Bad Request: group chat was upgraded to a supergroup chat"
        self.telegram.chat_errors[self.id] = ApiError(400, description, migrate_to_chat_id=new.id)
        if announced:
            self.telegram.push_update(
                "message", {"message_id": 1, "date": 1, "chat": self.info, "migrate_to_chat_id": new.id}
            )
        return new

    def remove_bot(self, actor=None):
        self._revoke_bot_access(actor, "bot was kicked from the supergroup chat")


class TelegramUser(Chat):
    """A user, which is also its private chat with the bot. `wait_until_idle` blocks until the bot is idle."""

    def __init__(self, telegram, name, wait_until_idle=lambda: None):
        self.name, self._wait_until_idle = name, wait_until_idle
        self.user = {"id": 5_000_000_000 + next(telegram.ids), "is_bot": False, "first_name": name}
        super().__init__(telegram, {"id": self.user["id"], "type": "private", "first_name": name})

    def push_message(self, text, chat=None, *, reply_to=None, file=None, kind="message", **fields):
        """Send a message without waiting. `file` is a (name, bytes) pair, and makes `text` its caption."""
        chat = chat or self
        message = {
            "message_id": next(self.telegram.ids),
            "date": int(time.time()),
            "chat": chat.info,
            "from": self.user,
        }
        entities = [
            {
                "type": "bot_command",
                "offset": markup.get_utf16_length(text[: match.start()]),
                "length": len(match[0]),
            }
            for match in markup.find_commands(text)
        ]
        if file:
            file_id = f"file{next(self.telegram.ids)}"
            self.telegram.files[file_id] = file[1]
            document = {
                "file_id": file_id,
                "file_unique_id": file_id,
                "file_name": file[0],
                "file_size": len(file[1]),
            }
            message |= {"document": document, "caption": text, "caption_entities": entities}
        else:
            message |= {"text": text, "entities": entities}
        if chat.thread_id:
            topic_message = {"message_id": chat.thread_id, "date": 1, "chat": chat.info, "from": BOT_USER}
            topic_message["forum_topic_created"] = {"name": "Work", "icon_color": 0}
            message |= {
                "message_thread_id": chat.thread_id,
                "is_topic_message": True,
                "reply_to_message": topic_message,
            }
        if reply_to:
            message["reply_to_message"] = reply_to.as_json()
        self.telegram.push_update(kind, message | fields)

    def send_message(self, text, chat=None, **options):
        """Send a message and return the bot's reply in that chat, or None. Marks the chat's messages as read."""
        chat = chat or self
        self._wait_until_idle()
        chat.read_new_messages()
        self.push_message(text, chat, **options)
        self._wait_until_idle()
        return next(iter(chat.read_new_messages()), None)

    def send_reply(self, message, text):
        """Reply to the bot's `message`. The bot's response stays unread, for `assert_messages`."""
        self.push_message(text, Chat(self.telegram, message.chat, message.thread_id), reply_to=message)
        self._wait_until_idle()

    def push_callback_query(self, message, data):
        """Press a button without waiting, and return the callback query id."""
        query = {"id": str(next(self.telegram.ids)), "from": self.user, "chat_instance": "1", "data": data}
        self.telegram.push_update("callback_query", query | {"message": message.as_json()})
        return query["id"]

    def click_button(self, message, label=None, *, data=None):
        """Press the button whose label contains `label`, and return the callback answer's text, if any."""
        matching = [data] if data else [data for text, data in message.buttons.items() if label in text]
        assert len(matching) == 1, f"{label!r} does not name one button of {message}"
        query_id = self.push_callback_query(message, matching[0])
        wait_until(lambda: query_id in self.telegram.callback_answers, "the button's spinner to stop")
        self._wait_until_idle()
        return self.telegram.callback_answers[query_id]

    def block_bot(self, *, announced=True):
        self._revoke_bot_access(self if announced else None, "bot was blocked by the user")

    def unblock_bot(self):
        del self.telegram.chat_errors[self.id]
