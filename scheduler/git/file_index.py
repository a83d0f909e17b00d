"""List the repository files that plans are validated against."""

import asyncio
from collections.abc import Iterable

from crewboard.models.core.errors import CrewboardError
from crewboard.models.plans.records import list_open_plans
from crewboard.models.plans.validation import RepositoryFileIndex
from crewboard.models.store import Store, Transaction
from crewboard.scheduler.git.repository import RepositoryRegistry


async def read_file_index(
    store: Store, repositories: RepositoryRegistry, extra_projects: Iterable[str | None] = ()
) -> RepositoryFileIndex:
    """List the files of `extra_projects` and of every project with an open plan.

    An unreadable repository blocks only its own plans.
    """

    async def list_project_files(project: str) -> frozenset[str] | CrewboardError:
        try:
            return await repositories.get_repository(project).list_files()
        except CrewboardError as error:
            return error

    read_at = store.clock()
    projects = list(filter(None, {*await store.read(_list_projects_with_open_plans), *extra_projects}))
    listings = await asyncio.gather(*map(list_project_files, projects))
    return RepositoryFileIndex(read_at, dict(zip(projects, listings, strict=True)))


def _list_projects_with_open_plans(tx: Transaction) -> set[str | None]:
    return {plan.project for plan in list_open_plans(tx)}
