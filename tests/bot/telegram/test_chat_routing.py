"""Routing to private chats, groups and topics, and the messages that the bot must ignore."""

from tests.support.telegram.users import Group


def add_proposal(board, title="An idea"):
    board.add_agent(f"agent{next(board.telegram.ids)}")("add", title=title)
    board.wait_until_idle()


def test_notices_go_to_owner_until_team_chat_is_set(telegram, chat_board, owner):
    add_proposal(chat_board)
    owner.assert_messages("proposes #1")
    team = Group(telegram)
    assert "This is the team's chat now" in owner.send_message("/here", team).text
    add_proposal(chat_board)
    team.assert_messages("proposes #2")
    owner.assert_messages()


def test_only_owner_can_set_team_chat(telegram, worker):
    assert "Only an owner" in worker.send_message("/here", Group(telegram)).text


def test_replies_stay_in_topic_and_notices_go_only_to_team_topic(telegram, chat_board, owner):
    forum = Group(telegram)
    team_topic, other_topic = forum.create_topic(), forum.create_topic()
    assert "to this topic" in owner.send_message("/here", team_topic).text
    assert "Added #1" in owner.send_message("/add Fix it", other_topic).text
    assert owner.send_message("just talking", team_topic) is None
    add_proposal(chat_board)
    team_topic.assert_messages("proposes #2")
    other_topic.assert_messages()
    forum.assert_messages()


def test_reply_thread_in_non_forum_group_is_not_topic(owner, team):
    assert owner.send_message("/whoami", team, message_thread_id=77).thread_id is None


def test_reply_in_group_quotes_command(owner, team):
    assert owner.send_message("/whoami", team).params["reply_parameters"]["allow_sending_without_reply"]
    assert "reply_parameters" not in owner.send_message("/whoami").params


def test_group_messages_not_addressed_to_bot_are_ignored(owner, team):
    for text in ("/add@other_bot Fix it", "/weather", "good morning", "try /add Fix it"):
        assert owner.send_message(text, team) is None
    assert "no command “weather”" in owner.send_message("/weather@crew_test_bot", team).text
    assert "Added #1 Fix it" in owner.send_message("/ADD@Crew_Test_Bot Fix it", team).text


def test_subscriber_gets_private_digest_until_unsubscribed(chat_board, worker, team):
    subscribed = worker.send_message("/subscribe")
    chat_board.advance_clock("1d")
    team.assert_messages("nothing needs you")
    worker.assert_messages("nothing needs you")
    worker.click_button(subscribed, "Stop")
    chat_board.advance_clock("1d")
    worker.assert_messages()


def test_command_not_sent_directly_by_member_is_ignored(chat_board, owner, team):
    ignored_variants = {
        "edited": {"kind": "edited_message"},
        "forwarded": {"forward_origin": {"type": "hidden_user", "date": 1, "sender_user_name": "Someone"}},
        "anonymous": {"sender_chat": team.info},
        "from a bot": {"from": owner.user | {"is_bot": True}},
        "through a bot": {"via_bot": {"id": 7, "is_bot": True, "first_name": "Other"}},
        "quoted as code": {"entities": [{"type": "code", "offset": 0, "length": 11}]},
    }
    for name, fields in ignored_variants.items():
        assert owner.send_message("/add Fix it", team, **fields) is None, name
    assert chat_board.owner("list")["total"] == 0
