import pytest

from tests.support.repos import Repo, submit_slice, wait_for_idle_task

DONE_FILES = {"done.txt": "yes\n"}
PROVES = "test -f done.txt"


@pytest.fixture
def claimed_task(board, worker):
    board.owner("add", title="Work", proves=PROVES)
    return worker("claim")


@pytest.mark.parametrize(
    ("commit", "cause"),
    [
        (None, "must name a commit"),
        ("0123456789abcdef", "has no commit"),
        ("no-such-branch", "has no commit"),
        ("--upload-pack=touch x", "looks like an option"),
        ("main..main", "neither a commit"),
        ("main:notes.txt", "neither a commit"),
        ("HEAD", "every checkout"),
    ],
)
def test_report_with_invalid_commit_is_rejected_and_consumes_no_attempt(claimed_task, worker, commit, cause):
    assert cause in worker.assert_error("report", id=1, evidence="Done.", commit=commit).message
    task = worker("show", id=1)
    assert (task["status"], task["attempts_used"]) == ("in_progress", 0)


def test_cli_resolves_head_in_workers_checkout(claimed_task, worker, repo):
    checkout = repo.add_worktree(claimed_task["base"])
    commit = checkout.commit_files(DONE_FILES)
    result = worker.run_cli(
        "report", 1, "--evidence", "Done.", "--commit", "HEAD", "--wait", "30s", cwd=checkout.path
    )
    assert f"Landed as {commit[:10]}" in result.stdout


def test_reported_commit_survives_branch_deletion_and_gc(claimed_task, worker, repo):
    repo.run_git("branch", "try", commit := repo.create_detached_commits({"wrong.txt": ""}))
    assert worker("report", id=1, evidence="Done.", commit="try")["commit"] == commit
    wait_for_idle_task(worker, 1)
    repo.run_git("branch", "-D", "try")
    repo.run_git("-c", "gc.reflogExpireUnreachable=now", "gc", "--prune=now")
    assert repo.run_git("cat-file", "-t", commit) == "commit"


def test_commit_of_late_report_is_preserved(claimed_task, board, worker, repo):
    board.owner("unclaim", id=1, reason="Too slow.")
    commit = repo.create_detached_commits(DONE_FILES)
    assert worker.assert_error("report", id=1, evidence="Done.", commit=commit).code == "INVALID_STATUS"
    assert commit in worker("show", id=1)["comments"][0]["text"]
    assert commit in repo.run_git("for-each-ref", "refs/crewboard")


@pytest.mark.parametrize("ref_form", ["hash", "short hash", "work", "origin/work"])
def test_reported_commit_is_fetched_from_remote(new_board, repo, ref_form):
    bot_clone = repo.create_clone()
    worker_clone = repo.create_clone()
    board = new_board(projects=bot_clone.build_settings())
    commit = worker_clone.commit_files(DONE_FILES)
    worker_clone.run_git("push", "origin", "HEAD:refs/heads/work")
    ref = {"hash": commit, "short hash": commit[:8]}.get(ref_form, ref_form)
    assert submit_slice(board, board.add_agent("coder"), ref, proves=PROVES)["status"] == "completed"
    assert bot_clone.resolve_ref() == commit
    assert not repo.has_landed(commit), "Nothing is pushed unless that is configured."


def test_branch_differing_from_remote_is_ambiguous(new_board, repo):
    bot_clone = repo.create_clone()
    repo.run_git("branch", "work", repo.create_detached_commits(DONE_FILES))
    bot_clone.run_git("branch", "work", bot_clone.create_detached_commits({"other.txt": ""}))
    board = new_board(projects=bot_clone.build_settings())
    board.owner("add", title="Work")
    board.owner("claim")
    assert "differs" in board.owner.assert_error("report", id=1, evidence="Done.", commit="work").message


@pytest.mark.parametrize(
    ("files", "settings", "cause"),
    [(None, {}, "has no commits"), (DONE_FILES, {"branch": "trunk"}, "has no branch “trunk”")],
)
def test_unusable_repository_error_names_cause(new_board, tmp_path, files, settings, cause):
    board = new_board(projects=Repo.create(tmp_path / "odd", files).build_settings(**settings))
    assert cause in board.owner.assert_error("add", title="Work").message
    assert board.owner("add", title="Work", project="none")["project"] is None


def test_missing_repository_error_names_cause(new_board, tmp_path):
    board = new_board(projects=Repo(tmp_path / "gone").build_settings())
    assert "is not a git repository" in board.owner.assert_error("story", title="Work").message


def test_default_branch_is_independent_of_checked_out_branch(board, worker, repo):
    repo.run_git("switch", "--create", "experiment")
    board.owner("add", title="Work")
    assert worker("claim")["branch"] == "main"


def test_project_filters_claims_and_lists_and_is_inherited_from_story(new_board, repo):
    board = new_board(projects=repo.build_settings() | {"site": {"repo": str(repo.path)}})
    owner = board.owner
    assert owner("add", title="Loose")["project"] is None
    story = owner("story", title="Pages", body="- One", project="site", now=True)
    assert "Did you mean site?" in owner.assert_error("add", title="Work", project="stie").message
    assert [task["id"] for task in owner("list", project="site", kind="slice")["items"]] == [
        story["slices"][0]["id"]
    ]
    assert [task["title"] for task in owner("list", project="none")["items"]] == ["Loose"]
    assert owner.assert_error("claim", project="app").code == "NOT_CLAIMABLE"
    assert owner("claim", project="site")["title"] == "One"


@pytest.mark.parametrize("glob", ["../secrets", "/etc/passwd", "!tests", ".git/config", "*.{js,ts}", "[z-a]"])
def test_unmatchable_protect_glob_is_rejected(board, glob):
    assert board.owner.assert_error("add", title="Work", protect=glob).code == "INVALID_INPUT"


@pytest.mark.parametrize("glob", ["docs", "docs/", "./docs/**", "docs\\**", "*.md", "docs/deep/ä b.md"])
def test_protect_accepts_common_glob_forms(board, worker, repo, glob):
    task = submit_slice(board, worker, repo.create_detached_commits({"docs/deep/ä b.md": ""}), protect=glob)
    assert "protected: docs/deep/ä b.md" in task["attempts"][0]["note"]


def test_protect_matches_bracketed_name_literally(board, worker, repo):
    commit = repo.create_detached_commits({"app/[id]/page.tsx": ""})
    task = submit_slice(board, worker, commit, protect="app/[id]")
    assert "protected: app/[id]/page.tsx" in task["attempts"][0]["note"]
