"""A test cannot simulate power loss, so this one records the fsync calls."""

import os

from tests.support.repos import wait_for_idle_task


def test_commit_pin_ref_and_branch_are_fsynced(new_board, repo, tmp_path, monkeypatch):
    synced_inodes = set()
    original_fsync = os.fsync

    def record_fsync(descriptor):
        synced_inodes.add(os.fstat(descriptor).st_ino)
        original_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    board = new_board(projects=repo.build_settings())
    fsync_setting_file = tmp_path / "setting"
    repo.commit_files({".gitattributes": "*.new filter=spy\n"})
    repo.run_git("config", "filter.spy.clean", f"git config core.fsync > {fsync_setting_file}; cat")
    repo.run_git("update-ref", "refs/crewboard/tasks/0/earlier", "main")
    board.owner("add", title="Write", run="echo a > a.new")
    assert wait_for_idle_task(board.owner, 1)["status"] == "completed"
    expected_refs = [
        "crewboard/tasks",
        "crewboard/tasks/1",
        f"crewboard/tasks/1/{repo.resolve_ref()}",
        "heads",
        "heads/main",
    ]
    assert [
        name for name in expected_refs if (repo.path / ".git/refs" / name).stat().st_ino not in synced_inodes
    ] == []
    assert "loose-object" in fsync_setting_file.read_text()
