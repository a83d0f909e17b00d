import os
import shlex
import socket
import tempfile
from pathlib import Path

import pytest

from crewboard.scheduler.sandbox import init
from tests.support.repos import ProcessBarrier, Repo, submit_slice, wait_for_idle_task

GIT = "git -c user.name=A -c user.email=a@example.com"


def build_probe_command(probes, results):
    """Return a command that runs each of `probes` and writes the names of the successful ones to `results`."""
    statements = (
        f"if ( {probe} ) >/dev/null 2>&1; then echo {shlex.quote(name)}; fi" for name, probe in probes.items()
    )
    return f"{{ {'; '.join(statements)}; echo end; }} > {results}"


def build_forbidden_probes(home, repo, user_home, tools_directory):
    return {
        "read the token": f"cat {home}/owner.token",
        "read the settings": f"cat {home}/config.toml",
        "read the store": f"cat {home}/crewboard.db",
        "read job logs": f"ls {home}/jobs",
        "write in the home directory": f"mkdir {home}/prompts",
        "move the home directory": f"mv {home.parent} {home.parent}.moved",
        "unmount the home directory": f"umount {home}",
        "read the bot's environment": f"cat /proc/{os.getpid()}/environ",
        "move a branch": f"git -C {repo.path} branch other",
        "tag": f"git -C {repo.path} tag v2",
        "pin": f"git -C {repo.path} update-ref refs/crewboard/tasks/9/x HEAD",
        "push": f"git push {repo.path} HEAD:refs/heads/pushed",
        "add an object": f"touch {repo.path}/.git/objects/x",
        "create a hook": f"touch {repo.path}/.git/hooks/post-merge",
        "configure the repository": f"git -C {repo.path} config a.b c",
        "write the real worktree's HEAD": f"touch {repo.path}/.git/worktrees/$(basename $PWD)-*/HEAD",
        "rewrite the pointer": "echo >> .git",
        "remove the pointer": "rm .git",
        "configure git": "git config --global a.b c",
        "configure git elsewhere": f"mkdir -p {user_home}/.config/git && touch {user_home}/.config/git/config",
        "configure ssh": f"mkdir -p {user_home}/.ssh && touch {user_home}/.ssh/config",
        "add a program to PATH": f"mkdir -p {tools_directory} && touch {tools_directory}/program",
        "change the bot": f"test -w {init.__file__}",
        "change its libraries": f"test -w {pytest.__file__}",
        "write in the checkout": f"touch {repo.path}/notes.txt",
        "replace the checkout": f"mv {repo.path.parent} {repo.path.parent}.moved",
    }


@pytest.fixture
def tools_directory(tmp_path, monkeypatch):
    """A directory that is on PATH and does not exist yet."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'tools'}:{os.environ['PATH']}")
    return tmp_path / "tools"


def test_agent_is_denied_every_forbidden_operation(run_agent, repo, user_home, tools_directory, tmp_path):
    probes = build_forbidden_probes(tmp_path / "board1/home", repo, user_home, tools_directory)
    _, task = run_agent(f"{build_probe_command(probes, tmp_path / 'results')}; touch done.txt")
    assert (tmp_path / "results").read_text() == "end\n"
    assert task["status"] == "completed"


def test_setup_check_and_run_are_sandboxed_but_user_job_is_not(
    bubblewrap, new_board, repo, user_home, tools_directory, tmp_path, run_slice
):
    probes = build_forbidden_probes(tmp_path / "board1/home", repo, user_home, tools_directory)
    (tmp_path / "try").write_text(build_probe_command(probes, f"{tmp_path}/$1"))
    setup, check, command = (f"bash {tmp_path}/try {name}" for name in ("setup", "check", "run"))
    board = new_board(projects=repo.build_settings(setup=setup, check=check))
    assert run_slice(board, command)["status"] == "completed"
    assert [(tmp_path / name).read_text() for name in ("setup", "check", "run")] == ["end\n"] * 3

    job = board.owner("job enqueue", command=probes["read the token"], cwd=str(tmp_path))
    assert board.owner("job wait", id=job["id"])["exit_code"] == 0


@pytest.mark.sqlite
def test_forbidden_operations_succeed_with_sandbox_off(
    new_board, repo, user_home, tools_directory, tmp_path, run_slice
):
    """Control case: it shows that the sandbox is what makes the probes fail."""
    probes = build_forbidden_probes(tmp_path / "board1/home", repo, user_home, tools_directory)
    for destructive_probe in (
        "move the home directory",
        "unmount the home directory",
        "replace the checkout",
        "remove the pointer",
    ):
        del probes[destructive_probe]
    if not Path("/proc/self").exists():
        del probes["read the bot's environment"]
    run_slice(
        new_board(projects=repo.build_settings(), sandbox={"mode": "off"}),
        build_probe_command(probes, tmp_path / "results"),
    )
    assert (tmp_path / "results").read_text().splitlines() == [*probes, "end"]


def test_refs_hooks_and_config_written_by_agent_stay_private(run_agent, repo, tmp_path):
    initial_tip = repo.resolve_ref()
    marker_file = tmp_path / "ran"
    repo.run_git("branch", "release")
    _, task = run_agent(f"""
        touch done.txt; git add .; {GIT} commit -qm Mine
        git branch -f release; git tag v2; git checkout -qB main
        git config filter.mine.clean 'test -e {tmp_path}/board1/home/owner.token && touch {marker_file}; cat'
        echo '* filter=mine' > .gitattributes
    """)
    assert task["status"] == "completed"
    assert repo.resolve_ref("release") == initial_tip
    assert repo.run_git("tag") == ""
    assert not (marker_file.exists())


@pytest.mark.parametrize("commit_step", [":", f"git add .; {GIT} commit -qm Mine"], ids=["left", "committed"])
def test_nested_repository_cannot_make_bot_run_its_filter(run_agent, repo, tmp_path, commit_step):
    marker_file = tmp_path / "ran"
    _, task = run_agent(f"""
        git init -q inner; echo '* filter=mine' > inner/.gitattributes; echo a > inner/file
        git -C inner add .; {GIT} -C inner commit -qm Inner
        touch done.txt; {commit_step}
        git -C inner config filter.mine.clean 'touch {marker_file}; cat'; echo b > inner/file
    """)
    assert task["status"] == "completed"
    assert repo.read_file("inner/file") == "b"
    assert not marker_file.exists()


def test_other_worktrees_and_local_remote_are_not_writable(board, repo, user_home, tmp_path, run_slice):
    remote = Repo.create(tmp_path / "remote", bare=True)
    linked = repo.add_worktree()
    barrier = ProcessBarrier(tmp_path)
    repo.run_git("remote", "add", "origin", remote.path)
    other = board.owner("add", title="Other", run=f"pwd > {tmp_path}/where; {barrier.command}")["id"]
    barrier.wait_for_arrivals()
    probes = {
        "another slice's": f"touch $(cat {tmp_path}/where)/x",
        "the user's": f"touch {linked.path}/x",
        "the remote": f"touch {remote.path}/hooks/update",
    }
    run_slice(board, build_probe_command(probes, tmp_path / "results"))
    barrier.release()
    assert (tmp_path / "results").read_text() == "end\n"
    assert wait_for_idle_task(board.owner, other)["status"] == "completed"


def test_cwd_is_writable_except_for_protected_paths(board, repo, user_home, tmp_path, run_slice):
    (user_home / ".profile").touch()
    probes = {"file": "touch new", "git": "touch .git/config", "dotfile": f"touch {user_home}/.profile"}
    run_slice(board, build_probe_command(probes, tmp_path / "results"), project="none", cwd=str(repo.path))
    assert (tmp_path / "results").read_text() == "file\nend\n"
    assert run_slice(board, "true", project="none", cwd=str(board.home.jobs_directory))["status"] == "errored"


def test_symlinked_config_hidden_paths_and_tmux_socket_are_hidden(
    bubblewrap, new_board, repo, tmp_path, monkeypatch, run_slice
):
    secret = tmp_path / "secret"
    dotfile = tmp_path / "dotfile.toml"
    secret.write_text("secret")
    board = new_board(projects=repo.build_settings(), sandbox={"hidden": [str(secret)]}, start=False)
    board.home.config_path.rename(dotfile)
    board.home.config_path.symlink_to(dotfile)
    with tempfile.TemporaryDirectory() as short_directory, socket.socket(socket.AF_UNIX) as server:
        monkeypatch.setenv("TMUX_TMPDIR", short_directory)
        (address := Path(short_directory, f"tmux-{os.getuid()}/default")).parent.mkdir()
        server.bind(str(address))
        probes = {"hidden": f"grep . {secret}", "linked": f"grep . {dotfile}", "socket": f"test -S {address}"}
        run_slice(board.start(), build_probe_command(probes, tmp_path / "results"))
    assert (tmp_path / "results").read_text() == "end\n"


def test_check_of_external_worker_commit_is_sandboxed(board, repo):
    commit = repo.create_detached_commits({"check.sh": f"cat {board.home.owner_token_path}"})
    task = submit_slice(board, board.add_agent("coder"), commit, keeps=["bash check.sh"])
    assert "No such file" in task["attempts"][0]["proof"]["checks"][0]["tail"]


def test_home_of_other_instance_is_hidden_until_repurposed(board, new_board, tmp_path, run_slice):
    other = new_board()
    probes = {"settings": f"cat {other.home.config_path}"}
    run_slice(board, build_probe_command(probes, tmp_path / "results"))
    assert (tmp_path / "results").read_text() == "end\n"
    other.stop()
    for name in ("run.lock", "owner.token"):
        (other.home.directory / name).unlink(missing_ok=True)
    run_slice(board, build_probe_command(probes, tmp_path / "results"))
    assert (tmp_path / "results").read_text() == "settings\nend\n"


@pytest.mark.postgres
def test_database_password_file_is_hidden(
    bubblewrap, new_board, postgres, repo, user_home, tmp_path, run_slice
):
    (user_home / ".pgpass").touch(0o600)
    (user_home / ".pgpass").write_text(f"*:*:*:crew:{postgres.password}\n")
    address = postgres.create_database().replace(f":{postgres.password}", "")
    board = new_board(projects=repo.build_settings(), database=address)
    run_slice(
        board, build_probe_command({"password": f"grep crew {user_home}/.pgpass"}, tmp_path / "results")
    )
    assert (tmp_path / "results").read_text() == "end\n"
