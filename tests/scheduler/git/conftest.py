from tests.scheduler.pipeline.conftest import board, repo, worker  # noqa: F401
