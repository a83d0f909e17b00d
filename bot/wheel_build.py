"""A build command, used only to build the wheel. `pyproject.toml` refers to it."""

import shutil

from setuptools.command.bdist_wheel import bdist_wheel


class FreshWheel(bdist_wheel):  # type: ignore[misc, unused-ignore]
    """Cleans `build/` first, because setuptools would package stale files, such as a deleted migration."""

    def run(self) -> None:
        for directory in (self.get_finalized_command("build").build_lib, self.bdist_dir):
            shutil.rmtree(directory, ignore_errors=True)
        super().run()
