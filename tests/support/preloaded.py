"""Imports and caches that the fork server loads once for every forked process."""

import gc

import crewboard.bot.cli.commands.server
import crewboard.bot.cli.commands.worker
import crewboard.models.store.postgres  # noqa: F401
import tests.support.clocked_run
import tests.support.forks  # noqa: F401
from crewboard.bot.operations import get_catalog
from crewboard.scheduler import http_client

for operation in get_catalog().values():
    operation.params.model_rebuild()
http_client.get_ssl_context()
gc.freeze()
