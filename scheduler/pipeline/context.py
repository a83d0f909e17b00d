"""The context of one task action: its slice, its repository, and writes that apply only while it is current."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate

from crewboard.models.store import Store, Transaction
from crewboard.models.system import projects
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import actions
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.verification.records import get_proof
from crewboard.models.verification.schema import Proof
from crewboard.scheduler.git.repository import Repository, RepositoryRegistry
from crewboard.scheduler.jobs.runner import JobRunner
from crewboard.scheduler.pipeline.worktree_manager import WorktreeManager
from crewboard.scheduler.sandbox.sandbox import Sandbox


@dataclass(frozen=True)
class PipelineServices:
    """The services that all task actions share."""

    store: Store
    jobs: JobRunner
    repositories: RepositoryRegistry
    worktrees: WorktreeManager
    sandbox: Sandbox


@dataclass(frozen=True)
class ActionContext:
    services: PipelineServices
    # A snapshot from when the action began.
    task: Task
    # The attempt that the action works on. For a competition's candidate, it is not `task.attempt`.
    attempt_ref: AttemptRef
    # The action's results are discarded once the task has left this generation.
    generation: int

    @property
    def repository(self) -> Repository:
        assert self.task.project, f"task {self.task.id} has no project"
        return self.services.repositories.get_repository(self.task.project)

    @property
    def working_directory(self) -> Path:
        """Where the commands of a slice without a project run."""
        assert self.task.cwd, f"task {self.task.id} has no cwd"
        return Path(self.task.cwd)

    @property
    def keeps(self) -> list[str]:
        return projects.get_effective_keeps(self.services.store.settings, self.task.project, self.task.keeps)

    async def write_if_current[**P, R](
        self,
        transaction_function: Callable[Concatenate[Transaction, Task, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Run `transaction_function` in a write transaction.

        Raises StaleGenerationError, and changes nothing, if the action is no longer pending.
        """

        def run_if_current(tx: Transaction) -> R:
            task = actions.require_current_generation(tx, self.task.id, self.generation)
            return transaction_function(tx, task, *args, **kwargs)

        return await self.services.store.write(run_if_current)

    async def read_proof(self) -> Proof:
        return await self.services.store.read(get_proof, self.attempt_ref)

    async def create_worktree(self, commit: str, purpose: str) -> Path:
        worktrees = self.services.worktrees
        return await worktrees.create_worktree(
            self.repository, worktrees.get_action_path(self.task, self.attempt_ref, purpose), commit
        )
