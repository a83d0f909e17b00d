"""Project prompts in `init`, and project checks in `doctor`."""

import json
import tomllib

import pytest

from tests.support.clients import build_clean_environment
from tests.support.repos import Repo
from tests.support.terminal import Terminal


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "My Shop.v2", {"package-lock.json": "{}", "src/index.js": ""})


@pytest.fixture
def doctor(crewboard, home, monkeypatch):
    monkeypatch.setenv("CREWBOARD_SERVER__PORT", "0")

    def run_doctor(**project):
        home.create_directories()
        home.config_path.write_text(
            "[projects.app]\n" + "".join(f'{key} = "{value}"\n' for key, value in project.items())
        )
        findings = json.loads(crewboard("doctor", "--json")[1])["data"]["findings"]
        return {finding["code"]: finding for finding in findings if finding["check"] in ("git", "projects")}

    return run_doctor


def read_project_settings(home):
    return tomllib.loads(home.config_path.read_text())["projects"]


def test_init_defaults_to_current_repository_branch_and_check(home, repo, tmp_path, monkeypatch):
    monkeypatch.chdir(repo.path / "src")
    environment = build_clean_environment(tmp_path, CREWBOARD_HOME=str(home.directory))
    with Terminal(environment, "init", "--timezone", "UTC") as terminal:
        terminal.answer_prompt("without Telegram): ", "")
        terminal.answer_prompt(f"default: {repo.path}; type skip for none): ", "")
        terminal.answer_prompt("default: main): ", "mian")
        terminal.answer_prompt("default: main): ", "")
        terminal.answer_prompt("default: npm test; type skip for none): ", "")
        assert terminal.wait_for_exit() == 0
        assert "has no branch “mian”" in terminal.screen
        assert "Project:   my-shop-v2" in terminal.screen
    expected = {"repo": str(repo.path), "branch": "main", "check": "npm test", "setup": "npm ci"}
    assert read_project_settings(home) == {"my-shop-v2": expected}


def test_init_updates_existing_project_and_adds_another(crewboard, home, repo, tmp_path):
    assert crewboard("init", "--repo", str(repo.path))[0] == 0
    assert crewboard("init", "--check", "make check")[0] == 0
    assert crewboard("init", "--repo", str(repo.path / "src"), "--branch", "main")[0] == 0
    repo.run_git("clone", "--bare", ".", other := tmp_path / "my shöp v2.git")
    assert crewboard("init", "--repo", str(other))[0] == 0
    assert read_project_settings(home) == {
        "my-shop-v2": {"repo": str(repo.path), "check": "make check", "branch": "main"},
        "my-shop-v2-2": {"repo": str(other)},
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--repo", "missing"], "not in a git repository"),
        (["--repo", "empty"], "no commits yet"),
        (["--repo", "My Shop.v2", "--branch", "trunk"], "no branch “trunk”"),
        (["--repo", "My Shop.v2", "--branch=--all"], "looks like an option"),
        (["--check", "true"], "Add --repo"),
    ],
)
def test_init_rejects_unusable_project(crewboard, home, repo, tmp_path, monkeypatch, options, cause):
    Repo.create(tmp_path / "empty")
    monkeypatch.chdir(tmp_path)
    status, output = crewboard("init", *options)
    assert (status, cause in output, home.config_path.exists()) == (2, True, False), output


def test_doctor_passes_valid_project_and_warns_about_risky_configuration(doctor, repo, tmp_path):
    assert list(doctor(repo=repo.path, check="true")) == ["found", "usable"]
    repo.commit_files({".gitmodules": ""})
    repo.run_git("clone", "--depth=1", repo.path.as_uri(), shallow := tmp_path / "shallow")
    findings = doctor(repo=shallow)
    assert [code for code in findings if findings[code]["remedy"]] == ["unchecked", "shallow", "submodules"]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [({"branch": "trunk"}, "correct the project's branch"), ({"land": "push"}, "the project's remote")],
)
def test_doctor_gives_remedy_for_unusable_project(doctor, repo, settings, remedy):
    finding = doctor(repo=repo.path, **settings)["unusable"]
    assert (finding["level"], remedy in finding["remedy"]) == ("fault", True)


def test_doctor_queries_remote_without_fetching(doctor, repo):
    clone = repo.create_clone()
    assert "lands on main at origin" in doctor(repo=clone.path, land="push")["usable"]["message"]
    assert "no branch “trunk”" in doctor(repo=clone.path, land="push", branch="trunk")["unusable"]["message"]
    assert clone.run_git("for-each-ref", "refs/crewboard") == ""


def test_doctor_reports_missing_or_outdated_git(doctor, repo, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert doctor(repo=repo.path)["missing"]["level"] == "fault"
    (tmp_path / "git").write_text("#!/bin/sh\necho git version 2.9.5\n")
    (tmp_path / "git").chmod(0o755)
    assert doctor(repo=repo.path)["old"]["remedy"] == "Install git 2.31 or later."
