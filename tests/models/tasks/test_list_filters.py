"""Lists use several query strategies for speed, and all must return the same result."""

import random
from collections import Counter
from itertools import product

import pytest

from crewboard.models.tasks import queries

WORDS = ("login", "logout", "invoice", "cache")


def build_mixed_board(board):
    rng, worker = random.Random(1), board.add_agent("coder")
    story = board.owner("story", title="Login story")["id"]
    for number in range(36):
        task_id = board.owner(
            "add",
            title=" ".join(rng.sample(WORDS, 2)),
            tag=rng.choice([[], ["bug"]]),
            priority=rng.choice(["low", "high"]),
            story=rng.choice([None, story]),
        )["id"]
        steps = [
            (worker, "claim", {}),
            (worker, "report", {"evidence": "passed"}),
            (board.owner, "verify", {"approve": True}),
            (board.owner, "reopen", {}),
            (board.owner, "assign", {"name": "coder"}),
            (board.owner, "cancel", {}),
        ]
        for member, operation, params in steps[: number % 7]:
            member(operation, id=task_id, **params)
    return worker, story


@pytest.mark.parametrize("match_threshold", [1, 1000])
def test_filtered_list_equals_full_list_filtered_in_memory(board, monkeypatch, match_threshold):
    monkeypatch.setattr(queries, "MAX_POINT_LOOKUPS", match_threshold)
    worker, story = build_mixed_board(board)
    filters = [
        ({"search": "log"}, lambda task: "log" in task["title"].lower()),
        ({"search": "cache inv"}, lambda task: {"cache", "invoice"} == set(task["title"].split())),
        ({"tag": "bug"}, lambda task: "bug" in task["tags"]),
        ({"story": story}, lambda task: task["story_id"] == story),
        ({"mine": True}, lambda task: "coder" in (task["assignee"], task["reserved_for"])),
    ]
    for scope in ({}, {"all": True}, {"status": "completed"}, {"claimable": True}):
        all_tasks = worker("list", **scope)["items"]
        for (first_filter, matches_first), (second_filter, matches_second) in product(filters, repeat=2):
            if first_filter is second_filter or first_filter.keys() != second_filter.keys():
                expected = [task for task in all_tasks if matches_first(task) and matches_second(task)]
                for page, items in ((1, expected[:3]), (2, expected[3:6])):
                    result = worker("list", **scope | first_filter | second_filter, limit=3, page=page)
                    assert (result["items"], result["total"]) == (items, len(expected))


def test_comments_stay_searchable_after_close_and_reopen(board):
    task_id = board.owner("add", title="Export")["id"]
    board.owner("comment", id=task_id, text="before")
    board.owner("cancel", id=task_id)
    board.owner("comment", id=task_id, text="after")
    assert board.owner("list", search="export before after", all=True)["total"] == 1
    assert board.owner("list", search="export")["total"] == 0
    board.owner("reopen", id=task_id)
    assert board.owner("list", search="export before after")["total"] == 1


def test_board_counts_match_slice_statuses(board):
    build_mixed_board(board)
    board.owner("story", title="Another story")
    slices = board.owner("list", all=True, kind="slice")["items"]
    assert +Counter(board.owner("board")["counts"]) == Counter(task["status"] for task in slices)
