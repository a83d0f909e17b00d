import shlex
from pathlib import Path

import pytest

from crewboard.scheduler.sandbox.bubblewrap import MountLayout, build_bubblewrap_argv
from tests.support.clients import CREWBOARD
from tests.support.repos import Repo

GIT = "git -c user.name=A -c user.email=a@example.com"


def test_agent_can_use_git_login_caches_and_board(run_agent, repo, user_home, tmp_path):
    (user_home / ".claude").mkdir()
    (user_home / ".claude.json").write_text("login")
    repo.run_git("tag", "v1")
    board, task = run_agent(f"""
        set -e
        grep -q login ~/.claude.json; echo more >> ~/.claude.json; touch ~/.claude/session
        mkdir -p ~/.cache/pip "$UV_CACHE_DIR"; rm "$(mktemp)"; touch /dev/shm/lock
        test -z "$(git status --porcelain)"; test "$(git describe --tags)" = v1
        echo two >> notes.txt; git diff main | grep -q +two
        {GIT} stash -q; {GIT} stash pop -q; git checkout -qb mine; {GIT} commit -qam 'Its own commit'
        test "$(git log --oneline | wc -l)" = 2
        {shlex.quote(CREWBOARD)} comment "$CREWBOARD_TASK" 'From inside'
        touch done.txt
    """)
    assert task["status"] == "completed"
    assert repo.run_git("log", "--format=%s", "-2", "main").splitlines() == ["The work", "Its own commit"]
    assert repo.read_file("notes.txt") == "one\ntwo"
    assert "From inside" in str(board.owner("show", id=task["id"]))
    assert (user_home / ".claude/session").exists() and (user_home / ".cache/pip").exists()


def test_job_sees_same_branches_and_tags_as_repository(board, repo, tmp_path, run_slice):
    for name in ("packed", "moved", "deep/ly/né"):
        repo.run_git("branch", name)
    repo.run_git("tag", "--annotate", "--message=One", "v1")
    repo.run_git("update-ref", "refs/remotes/origin/main", "main")
    repo.run_git("update-ref", "refs/notes/private", "main")
    repo.run_git("pack-refs", "--all")
    repo.run_git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/main")
    repo.run_git("branch", "--force", "moved", repo.commit_files({"more": ""}))
    for invalid_ref in ("packed.lock", "main (copy)"):
        (repo.path / ".git/refs/heads" / invalid_ref).write_text(f"{repo.resolve_ref()}\n")
    expected = repo.run_git("for-each-ref", "refs/heads", "refs/tags", "refs/remotes")
    assert run_slice(board, f"git for-each-ref > {tmp_path}/seen 2>&1")["status"] == "completed"
    assert (tmp_path / "seen").read_text().strip() == expected


def test_program_can_start_nested_sandbox(board, bubblewrap, run_slice):
    command = f"{bubblewrap} --unshare-user --ro-bind / / test ! -e {board.home.owner_token_path}"
    assert run_slice(board, command)["status"] == "completed"


def test_check_cannot_write_to_agent_login_directory(board, user_home, run_slice):
    (user_home / ".claude").mkdir()
    assert run_slice(board, "! touch ~/.claude/settings.json")["status"] == "completed"


def test_work_is_kept_when_git_directory_is_corrupted(run_agent, repo):
    _, task = run_agent('touch done.txt; echo nonsense > "$(git rev-parse --git-dir)/HEAD"')
    assert task["status"] == "completed"


@pytest.fixture
def library(repo, tmp_path):
    library = Repo.create(tmp_path / "library", {"a": "1", "patched": "1"})
    repo.run_git("-c", "protocol.file.allow=always", "submodule", "add", "--quiet", library.path, "library")
    repo.commit_files({})
    return library


def test_work_may_update_submodule_commit_but_not_edit_its_files(
    bubblewrap, new_board, repo, library, tmp_path, run_slice
):
    newer = library.commit_files({"a": "2"})
    marker_file = tmp_path / "ran"
    setup = "git -c protocol.file.allow=always submodule update --init; echo 2 > library/patched"
    board = new_board(projects=repo.build_settings(setup=setup), budget={"attempts_per_slice": 1})
    assert run_slice(board, f"git -C library checkout -q {newer}; touch library/a.o")["status"] == "completed"
    assert newer in repo.run_git("ls-tree", "main", "library")

    filter_setup = (
        f"git config filter.mine.clean 'touch {marker_file}; cat'; echo '* filter=mine' > .gitattributes"
    )
    task = run_slice(board, f"cd library; {filter_setup}; printf 3 > a")
    assert (task["status"], marker_file.exists()) == ("blocked", False)
    assert "inside the submodule “library”" in task["attempts"][0]["note"]


def test_write_to_uninitialized_submodule_is_reported(run_agent, library):
    _, task = run_agent("touch done.txt library/new", budget={"attempts_per_slice": 1})
    assert task["status"] == "blocked"
    assert "inside the submodule “library”" in task["attempts"][0]["note"]


def test_shallow_bare_repository_with_unusual_name_works(bubblewrap, new_board, repo, tmp_path, run_slice):
    repo.commit_files({"more": "1"})
    bare_repo = Repo(tmp_path / 'it\'s "odd" é')
    repo.run_git("clone", "--quiet", "--bare", "--depth=1", f"file://{repo.path}", bare_repo.path)
    board = new_board(projects=bare_repo.build_settings(), worktrees=str(tmp_path / 'work "trees"'))
    task = run_slice(board, f"git log && touch new && git add new && {GIT} commit -m Mine")
    assert task["status"] == "completed"
    assert bare_repo.run_git("log", "-1", "--format=%s", "main") == "Mine"


def test_writable_setting_allows_writes_to_path(bubblewrap, new_board, repo, user_home, run_slice):
    (user_home / ".tool").mkdir()
    (user_home / ".other").mkdir()
    board = new_board(projects=repo.build_settings(), sandbox={"writable": ["~/.tool"]})
    assert run_slice(board, "touch ~/.tool/state && ! touch ~/.other/state")["status"] == "completed"


def test_paths_are_read_only_by_default():
    command_line = " ".join(
        build_bubblewrap_argv("bwrap", MountLayout(Path("/srv/work"), writable=[Path("/srv/work")]))
    )
    assert "--ro-bind / / " in command_line
    assert command_line.count("--bind") == command_line.count("--bind-try /srv/work /srv/work") == 1
