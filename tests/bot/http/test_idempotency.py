from concurrent.futures import ThreadPoolExecutor


def send_with_key(member, operation, key="key", **params):
    return member.request_operation(operation, params, {"Idempotency-Key": key}).json()


def test_claim_response_is_replayed_after_restart(board):
    coder = board.add_agent("coder")
    for title in ("One", "Two"):
        board.owner("add", title=title)
    first = send_with_key(coder, "claim")
    board.restart()
    assert send_with_key(coder, "claim") == first
    assert board.owner("board")["counts"]["in_progress"] == 1


def test_concurrent_duplicate_requests_are_applied_once(board):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: send_with_key(board.owner, "add", title="One"), range(8)))
    assert {response["data"]["id"] for response in responses} == {1}


def test_key_is_scoped_to_one_request_and_member(board):
    send_with_key(board.owner, "add", title="One")
    assert send_with_key(board.owner, "add", title="Two")["error"]["code"] == "CONFLICT"
    assert send_with_key(board.add_agent("coder"), "add", title="One")["data"]["id"] == 2
    assert "over 200" in send_with_key(board.owner, "add", "k" * 201, title="Three")["error"]["message"]


def test_failed_request_does_not_consume_key(board):
    assert not send_with_key(board.owner, "claim")["ok"]
    board.owner("add", title="One")
    assert send_with_key(board.owner, "claim")["ok"]


def test_response_with_secret_is_not_replayed(board):
    assert send_with_key(board.owner, "member add", name="coder")["ok"]
    assert "shown only once" in send_with_key(board.owner, "member add", name="coder")["error"]["message"]


def test_key_expires_after_one_week(board):
    send_with_key(board.owner, "add", title="One")
    board.advance_clock("6d")
    assert send_with_key(board.owner, "add", title="One")["data"]["id"] == 1
    board.advance_clock("2d")
    assert send_with_key(board.owner, "add", title="One")["data"]["id"] == 2
