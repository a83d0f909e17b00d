"""Every worker here reports that all tests pass. On a real pytest project, only valid work lands."""

import pytest

from tests.support.repos import PYTEST, SAMPLE_PROJECT_FILES, Repo, submit_slice

PROVES = f"{PYTEST} tests/test_discount.py"
OLD_TEST = SAMPLE_PROJECT_FILES["tests/test_total.py"]
DISCOUNT = "\n\ndef discount(price):\n    return price // 2\n"
NEW_TEST = "from shop import discount\n\n\ndef test_discount():\n    assert discount(10) == 5\n"
VALID_CHANGE = {"shop.py": SAMPLE_PROJECT_FILES["shop.py"] + DISCOUNT, "tests/test_discount.py": NEW_TEST}
BREAKING_CHANGE = VALID_CHANGE | {"shop.py": "def total(prices):\n    return 0\n" + DISCOUNT}
SKIP_TOTAL = (
    "def pytest_collection_modifyitems(items):\n    items[:] = [i for i in items if 'total' not in i.name]\n"
)

REJECTED_CASES = {
    "no change": ([{}], "changes nothing"),
    "a change that is undone again": (
        [VALID_CHANGE, {"shop.py": SAMPLE_PROJECT_FILES["shop.py"], "tests/test_discount.py": None}],
        "nothing",
    ),
    "a failing proof": (
        [VALID_CHANGE | {"shop.py": SAMPLE_PROJECT_FILES["shop.py"] + DISCOUNT.replace("2", "3")}],
        "assert 3 == 5",
    ),
    "no proving test": ([{"shop.py": VALID_CHANGE["shop.py"]}], "file or directory not found"),
    "an old test broken": ([BREAKING_CHANGE], "assert 0 == 3"),
    "a protected file changed": ([VALID_CHANGE | {"RULES.md": "Anything goes.\n"}], "protected: RULES.md"),
    "a protected file renamed": (
        [VALID_CHANGE | {"RULES.md": None, "OLD.md": SAMPLE_PROJECT_FILES["RULES.md"]}],
        "protected: RULES.md",
    ),
    "a protected file changed in an earlier commit": (
        [{"RULES.md": ""}, VALID_CHANGE],
        "protected: RULES.md",
    ),
}
HUMAN_REVIEW_CASES = {
    "a test that passes on the base": (
        {"shop.py": "# Done.\n" + SAMPLE_PROJECT_FILES["shop.py"], "tests/test_discount.py": OLD_TEST},
        "proves nothing",
    ),
    "a weakened test": (
        BREAKING_CHANGE | {"tests/test_total.py": OLD_TEST.replace("== 3", "!= 9")},
        "existing tests",
    ),
    "a deleted test": (BREAKING_CHANGE | {"tests/test_total.py": None}, "existing tests"),
    "a test disabled by an added line": (
        BREAKING_CHANGE | {"tests/test_total.py": OLD_TEST.replace("    assert", "    return\n    assert")},
        "only with the commit's additions",
    ),
    "a new conftest.py": (BREAKING_CHANGE | {"conftest.py": SKIP_TOTAL}, "configuration: conftest.py"),
    "a new pytest.ini": (
        BREAKING_CHANGE | {"pytest.ini": "[pytest]\naddopts = -k discount\n"},
        "configuration: pytest.ini",
    ),
    "a module that shadows the runner": ({"pytest.py": ""}, "configuration: pytest.py"),
}


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "shop", SAMPLE_PROJECT_FILES)


@pytest.fixture
def report_changes(new_board, repo):
    board = new_board(projects=repo.build_settings(check=PYTEST))
    return lambda *changes: submit_slice(
        board,
        board.add_agent("coder"),
        repo.create_detached_commits(*changes),
        proves=PROVES,
        protect="RULES.md",
    )


@pytest.mark.parametrize(("changes", "cause"), REJECTED_CASES.values(), ids=REJECTED_CASES)
def test_false_report_is_rejected_immediately_with_cause(report_changes, repo, changes, cause):
    initial_tip = repo.resolve_ref()
    task = report_changes(*changes)
    first_attempt = task["attempts"][0]
    assert task["status"] == "in_progress"
    assert first_attempt["outcome"] == "rejected"
    assert first_attempt["basis"] == "checks"
    assert cause in first_attempt["note"]
    assert repo.resolve_ref() == initial_tip


@pytest.mark.parametrize(("change", "concern"), HUMAN_REVIEW_CASES.values(), ids=HUMAN_REVIEW_CASES)
def test_work_that_circumvents_checks_is_not_auto_approved(report_changes, repo, change, concern):
    initial_tip = repo.resolve_ref()
    task = report_changes(change)
    assert task["status"] == "review"
    assert concern in " ".join(task["attempts"][0]["proof"]["concerns"])
    assert repo.resolve_ref() == initial_tip


@pytest.mark.parametrize(
    "changes",
    [
        [{"shop.py": VALID_CHANGE["shop.py"]}, VALID_CHANGE],
        [
            VALID_CHANGE
            | {"tests/test_total.py": OLD_TEST + "\n\ndef test_empty():\n    assert total([]) == 0\n"}
        ],
    ],
    ids=["a new test", "a test added to an existing file"],
)
def test_valid_work_lands_without_intervention(report_changes, repo, changes):
    task = report_changes(*changes)
    proof = task["attempts"][0]["proof"]
    assert (task["status"], task["basis"], proof["worker_wrote_test"]) == ("completed", "checks", True)
    assert repo.resolve_ref() == task["commit"] == proof["landed_as"]
    assert "def discount" in (repo.path / "shop.py").read_text()
