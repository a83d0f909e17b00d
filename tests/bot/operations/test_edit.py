from tests.support.tasks import add_claimed_slice, complete_slice, get_item_ids


def test_edit_replaces_only_specified_fields(owner):
    owner("add", title="Old", plan="Steps", tag="a")
    task = owner("edit", id=1, title="New", tag="b")
    assert (task["title"], task["plan"], task["tags"]) == ("New", "Steps", ["b"])
    assert [get_item_ids(owner("list", search=word)) for word in ("old", "new", "steps")] == [[], [1], [1]]
    assert "No field to change" in owner.assert_error("edit", id=1).message


def test_none_clears_after_tag_and_due(owner):
    owner("add", title="One")
    owner("add", title="Two", after=1, tag="a", due="fri")
    task = owner.run_cli_json("edit", 2, "--after", "none", "--tag", "None", "--due", "none")["data"]
    assert (task["after"], task["tags"], task["due"], task["waiting_on"]) == ([], [], None, 0)


def test_edit_cannot_change_status(owner, coder):
    assert "no option" in owner.assert_error("edit", id=add_claimed_slice(coder), status="completed").message


def test_worker_can_edit_only_own_proposals(board, owner, coder):
    coder("add", title="Idea")
    assert coder("edit", id=1, title="Better idea")["title"] == "Better idea"
    assert board.add_agent("peer").assert_error("edit", id=1, title="Mine").code == "FORBIDDEN"
    owner("accept", id=1)
    assert coder.assert_error("edit", id=1, plan="Something else").code == "FORBIDDEN"


def test_requirements_of_completed_task_cannot_be_edited(owner, coder):
    complete_slice(coder, owner("add", title="One")["id"])
    assert owner.assert_error("edit", id=1, acceptance="More").code == "INVALID_STATUS"
    assert owner("edit", id=1, tag="shipped")["tags"] == ["shipped"]
