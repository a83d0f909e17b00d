from itertools import product

from crewboard.models.core.enums import BOT_ACTOR, Priority
from crewboard.models.members import members
from crewboard.models.tasks import edits, lifecycle
from crewboard.models.tasks.records import MAX_POINT_LOOKUPS
from tests.support.tasks import add_claimed_slice, add_reported_slice, complete_slice, get_item_ids


def test_list_orders_by_status_and_excludes_closed_tasks_by_default(owner, coder):
    complete_slice(coder, owner("add", title="Done")["id"])
    owner("add", title="Free")
    add_claimed_slice(coder)
    add_reported_slice(coder)
    assert get_item_ids(owner("list")) == [4, 3, 2]
    assert get_item_ids(owner("list", all=True)) == [4, 3, 2, 1]
    assert get_item_ids(owner("list", status=["In Progress", "completed"])) == [3, 1]
    assert get_item_ids(coder("list", mine=True)) == [4, 3]
    board = owner("board")
    assert {status: count for status, count in board["counts"].items() if count} == dict.fromkeys(
        ("pending", "in_progress", "review", "completed"), 1
    )
    assert (board["in_progress"][0]["id"], board["review"][0]["id"]) == (3, 4)


def test_pagination_returns_every_task_once(owner, coder):
    owner("story", title="Many", body="- x\n" * 6, now=True)
    coder("claim")
    pages = [owner("list", limit=3, page=page) for page in (1, 2, 3, 4)]
    assert [task for page in pages for task in get_item_ids(page)] == get_item_ids(owner("list"))
    assert [(len(page["items"]), page["total"]) for page in pages] == [(3, 7), (3, 7), (1, 7), (0, 7)]
    assert owner.request_text("list", limit=3, page=4) == "The last page is 3.\n"


def test_search_matches_words_in_any_script(owner):
    searches_by_title = {
        "Fix the Café's LOGIN": ["cafe log", "CAFÉ"],
        "Починить корзину": ["КОРЗИН"],
        "로그인을 고치기": ["로그인"],
        "修复购物车的错误": ["购物车"],
        "データベースを直す": ["ベース"],
        "แก้ไขตะกร้าสินค้า": ["ตะกร้า"],
        "भुगतान ठीक करें": ["भुगतान"],
        "Rename user_id in 100% of Straße": ["user_id", "100%", "strasse"],
    }
    tasks = {owner("add", title=title)["id"]: searches for title, searches in searches_by_title.items()}
    for task, searches in tasks.items():
        for search in searches:
            assert get_item_ids(owner("list", search=search)) == [task], search
    assert get_item_ids(owner("list", search="cafe корзину")) == get_item_ids(owner("list", search="%")) == []


def test_search_covers_plans_tags_and_comments(owner):
    owner("add", title="One", plan="alpha", acceptance="beta", tag="gamma")
    owner("comment", id=1, text="delta alpha")
    owner("edit", id=1, plan="")
    assert get_item_ids(owner("list", search="alpha beta gamma delta")) == [1]


def test_invalid_status_or_story_filter_is_reported(owner):
    assert "Did you mean review?" in owner.assert_error("list", status="reveiw").message
    assert [owner.assert_error("list", story=story).code for story in (0, 7)] == ["TASK_NOT_FOUND"] * 2


def _populate_tasks(tx):
    """Add enough tasks for filters to match many or few, spread through the list or clustered at its end."""
    actor = members.to_actor(members.get_member(tx, "owner"))
    for number in range(3 * MAX_POINT_LOOKUPS):
        has_word = {"Work": True, "half": number % 2, "rare": number % 50 == 0, "last": number % 5 < 2}
        title = " ".join(word for word, is_present in has_word.items() if is_present)
        columns = {"priority": Priority.LOW if number % 5 < 2 else Priority.HIGH, "tags": title.split()[1:]}
        if number % 90 == 1:
            task = edits.add_story(tx, BOT_ACTOR, title, **columns)
        else:
            task = edits.add_slice(tx, BOT_ACTOR, title, **columns)
        if number % 7 == 2:
            lifecycle.transition_task(tx, BOT_ACTOR, task, lifecycle.CANCEL)
        elif number % 9 == 3:
            task = lifecycle.transition_task(tx, actor, task, lifecycle.CLAIM, assignee=actor.name)
            if number % 4 == 0:
                task = lifecycle.transition_task(tx, actor, task, lifecycle.REPORT)
                lifecycle.transition_task(tx, BOT_ACTOR, task, lifecycle.APPROVE)


def test_filter_preserves_order_and_total_at_any_selectivity(board, owner):
    board.write_store(_populate_tasks)
    all_tasks = owner("list", all=True, limit=1000)["items"]
    scopes = [
        ({}, lambda task: task["status"] not in ("completed", "cancelled")),
        ({"all": True}, lambda task: True),
        ({"status": "cancelled"}, lambda task: task["status"] == "cancelled"),
        ({"all": True, "kind": "story"}, lambda task: task["kind"] == "story"),
        ({"claimable": True}, lambda task: (task["kind"], task["status"]) == ("slice", "pending")),
        ({"mine": True, "all": True}, lambda task: task["assignee"] == "owner"),
    ]
    filters = [{"search": "wo"}, {"search": "last"}, {"tag": "rare"}, {"tag": "half", "search": "work la"}]
    for (scope, is_in_scope), filter_params in product(scopes, filters):
        search_terms = " ".join(filter_params.values()).split()
        expected = [
            task["id"]
            for task in all_tasks
            if is_in_scope(task) and all(word in task["title"].lower() for word in search_terms)
        ]
        for page in (1, 4):
            result = owner("list", **scope, **filter_params, limit=100, page=page)
            assert get_item_ids(result) == expected[(page - 1) * 100 : page * 100], (
                scope,
                filter_params,
                page,
            )
            assert result["total"] == len(expected), (scope, filter_params, page)
    assigned_ids = [task["id"] for task in all_tasks if task["assignee"] == "owner"]
    assert {"completed", "in_progress"} <= {
        task["status"] for task in all_tasks if task["id"] in assigned_ids
    }
    for limit in (5, 1000):
        result = owner("list", all=True, mine=True, limit=limit)
        assert (get_item_ids(result), result["total"]) == (assigned_ids[:limit], len(assigned_ids))
    for tag in ("half", "rare"):
        first_claimable_id = get_item_ids(owner("list", claimable=True, tag=tag))[0]
        assert owner("claim", tag=tag)["id"] == first_claimable_id


def test_closed_task_counts_follow_close_reopen_and_import(owner, coder):
    def count_closed_tasks():
        counts = owner("board")["counts"]
        return counts["completed"], counts["cancelled"], owner("list", status="completed,cancelled")["total"]

    owner("story", title="Shop", body="- Cart\n- Till", now=True)
    complete_slice(coder, 2)
    owner("cancel", id=3)
    assert count_closed_tasks() == (1, 1, 3)
    owner("reopen", id=2)
    assert count_closed_tasks() == (0, 1, 1)
    owner("transfer add", tasks=[{"key": "a", "source": "a", "title": "Old", "status": "completed"}])
    assert count_closed_tasks() == (1, 1, 2)
