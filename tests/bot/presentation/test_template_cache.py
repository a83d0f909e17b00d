"""Compiled templates are cached across restarts, and rendering works without the cache."""

import shutil

import pytest
from jinja2 import Environment

from crewboard.bot.presentation import Renderer, renderer
from crewboard.models.core.datetimes import get_system_time
from crewboard.models.settings import Settings


@pytest.fixture
def compiled_names(monkeypatch):
    names, original_compile = [], Environment.compile

    def record_compile(self, source, name=None, *args):
        names.append(name)
        return original_compile(self, source, name, *args)

    monkeypatch.setattr(Environment, "compile", record_compile)
    return names


def render_with_new_renderer(cache_directory):
    renderer = Renderer(Settings(timezone="UTC"), get_system_time, cache_directory)
    data = {"code": "FORBIDDEN", "message": "Not <you>.", "hint": "Try `whoami`."}
    return renderer.render_chat("error", data).html, renderer.render_terminal("error", data)


def test_cached_templates_are_reused_until_program_changes(tmp_path, compiled_names, monkeypatch):
    expected, compiles_per_start = render_with_new_renderer(None), len(compiled_names)
    assert (
        render_with_new_renderer(tmp_path / "cache")
        == render_with_new_renderer(tmp_path / "cache")
        == expected
    )
    assert len(compiled_names) == 2 * compiles_per_start > 0
    monkeypatch.setattr(renderer, "_CACHE_VERSION", 1)
    assert (render_with_new_renderer(tmp_path / "cache"), len(compiled_names)) == (
        expected,
        3 * compiles_per_start,
    )


def test_truncated_cache_file_or_unwritable_directory_does_not_affect_rendering(tmp_path):
    cache_directory = tmp_path / "cache"
    expected = render_with_new_renderer(cache_directory)
    for length in (200, 30, 15, 0):
        for file in cache_directory.iterdir():
            file.write_bytes(file.read_bytes()[:length])
        assert render_with_new_renderer(cache_directory) == expected
    shutil.rmtree(cache_directory)
    cache_directory.touch()
    assert render_with_new_renderer(cache_directory) == expected
