"""The services that all of a worker's runs share."""

from dataclasses import dataclass

from crewboard.bot.worker.api_client import WorkerApiClient
from crewboard.models.agents.worker_protocol import Assignment
from crewboard.models.settings import Settings
from crewboard.scheduler.agents.program import PromptRenderer
from crewboard.scheduler.git.repository import Repository, RepositoryRegistry
from crewboard.scheduler.git.worktrees import WorktreeDirectory
from crewboard.scheduler.jobs.standalone_runner import StandaloneJobRunner
from crewboard.scheduler.sandbox.sandbox import Sandbox


@dataclass(frozen=True)
class WorkerContext:
    settings: Settings
    client: WorkerApiClient
    jobs: StandaloneJobRunner
    repositories: RepositoryRegistry
    worktrees: WorktreeDirectory
    prompts: PromptRenderer
    sandbox: Sandbox

    def get_repository(self, assignment: Assignment) -> Repository:
        project = assignment.work_spec.task.project
        assert project, "The bot assigns only slices that have a project."
        return self.repositories.get_repository(project)
