"""The crash test with a few kills. `make soak` runs the full version."""

import pytest

from tests.soak.runner import run_soak


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_kills_under_load_lose_and_duplicate_nothing(tmp_path, database_kind, request):
    settings = {}
    if database_kind == "postgres":
        settings["database"] = request.getfixturevalue("postgres").create_database()
    report = run_soak(tmp_path / "soak", seed=1, kills=5, **settings)
    print(report)
    assert report.violations == []
    assert all(check_result.checked_count for check_result in report.check_results)
