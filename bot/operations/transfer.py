"""The server side of `import` and `export`. The client reads and writes the files."""

from typing import Annotated

from pydantic import Field

from crewboard.bot.operations.framework import (
    Arg,
    Interface,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.project_options import ProjectOption
from crewboard.models.core.enums import Role
from crewboard.models.core.field_types import MAX_ID, Tag
from crewboard.models.transfer import importer
from crewboard.models.transfer.importer import BulkAcceptResult, ImportResult
from crewboard.models.transfer.schema import (
    IMPORT_BATCH_SIZE,
    ExportPage,
    ImportedTask,
    TaskLink,
    export_tasks,
)


class AdmitParams(Params):
    tag: Annotated[Tag | None, Arg("Only those that have this tag, or whose story has")] = None


@operation("admit", "POST /api/imports/admit", role=Role.ORCHESTRATOR, aliases=("accept --imported",))
def admit_imported_tasks(call: OperationCall, params: AdmitParams) -> BulkAcceptResult:
    """Accept all imported proposals.

    It skips those that had checks or a command, and those that come after cancelled work.
    """
    return importer.accept_proposal_batch(call.tx, call.actor, params.tag, BulkAcceptResult())


@admit_imported_tasks.register_wait_step(condition=lambda request, result: result.cursor is not None)
async def admit_remaining_batches(
    request: OperationRequest[AdmitParams, BulkAcceptResult], result: BulkAcceptResult | None
) -> BulkAcceptResult:
    assert result
    while result.cursor is not None:
        result = await request.services.store.write(
            lambda tx, progress: importer.accept_proposal_batch(
                tx, request.authorize_call(tx).actor, request.params.tag, progress
            ),
            result,
        )
    return result


class TransferAddParams(Params):
    tasks: Annotated[
        list[ImportedTask],
        Field(max_length=IMPORT_BATCH_SIZE),
        Arg("The tasks, each story before its slices"),
    ]
    project: ProjectOption = None
    dry_run: Annotated[bool, Arg("Only count them")] = False


@operation("transfer add", "POST /api/imports/tasks", role=Role.ORCHESTRATOR, interfaces=Interface.HTTP)
def add_import_batch(call: OperationCall, params: TransferAddParams) -> ImportResult:
    """For programs: add one batch of an import. Tasks whose keys are known are skipped."""
    return importer.import_tasks(call.tx, call.actor, params.tasks, params.project, dry_run=params.dry_run)


class TransferLinkParams(Params):
    links: Annotated[
        list[TaskLink], Field(max_length=IMPORT_BATCH_SIZE), Arg("Each task's key, and those it comes after")
    ]


@operation("transfer link", "POST /api/imports/links", role=Role.ORCHESTRATOR, interfaces=Interface.HTTP)
def link_imported_tasks(call: OperationCall, params: TransferLinkParams) -> ImportResult:
    """For programs: finish imported tasks, once all have been added."""
    return importer.link_imported_tasks(call.tx, call.actor, params.links)


class TransferReadParams(Params):
    after: Annotated[int, Field(ge=0, le=MAX_ID), Arg("The last task of the previous page", metavar="ID")] = 0


@operation("transfer read", "GET /api/export", role=Role.WORKER, interfaces=Interface.HTTP)
def read_export_page(call: OperationCall, params: TransferReadParams) -> ExportPage:
    """For programs: read one page of an export. An empty page is the end."""
    return export_tasks(call.tx, params.after)
