"""`make generate`: rewrite the files that are generated from the code. Tests check that they are current."""

from pathlib import Path

from crewboard.bot.cli.manifest_generator import generate_manifest
from crewboard.bot.client import manifest
from tests.support import reference


def render_generated_files():
    return {
        Path(manifest.MANIFEST_PATH): generate_manifest(),
        reference.FILE: reference.render_reference_page(),
    }


if __name__ == "__main__":
    for path, text in render_generated_files().items():
        path.write_text(text, encoding="utf-8")
