"""`crewboard import` and `export`: commands that transfer tasks through the running bot."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

lazy from tqdm import tqdm

from crewboard.bot.cli.commands.output import print_result
from crewboard.bot.cli.parser import Options
from crewboard.bot.client.api_client import ApiClient
from crewboard.bot.operations.framework import Arg, Params
from crewboard.bot.transfer import format_detection, normalizer
from crewboard.bot.transfer.files import NOTHING_IMPORTED_HINT, create_private_file
from crewboard.models.core.errors import InvalidInputError
from crewboard.models.core.field_types import Name
from crewboard.models.transfer.schema import EXPORT_FORMAT, EXPORT_VERSION

_COUNT_FIELDS = ("created", "proposed", "completed", "skipped")
_IMPORT_RETRY_HINT = "Run the same import again to resume it."


class ImportParams(Params):
    path: Annotated[
        Path, Arg("A file, the tracker's directory, or a repository", positional=True, directory=True)
    ]
    project: Annotated[Name | None, Arg("The tasks' project, or none. Default: the only project")] = None
    dry_run: Annotated[bool, Arg("Show what would be imported, and change nothing")] = False


def run_import(params: ImportParams, options: Options) -> int:
    """Import a backlog from beads, Backlog.md, Taskmaster or `export`.

    Open tasks are imported as proposals, and finished tasks as not verified here. Importing again adds only new
    tasks. Nothing in a file is ever executed. The bot must be running, and you must be an orchestrator.
    """
    try:
        backlog = format_detection.read_backlog(params.path)
        structure = normalizer.normalize_structure(backlog)
        task_records = list(normalizer.iter_task_records(backlog, structure))
        links = [] if params.dry_run else normalizer.build_dependency_records(structure)
    except MemoryError:
        raise InvalidInputError(
            f"{params.path} does not fit in the memory that this command may use.",
            f"{NOTHING_IMPORTED_HINT} Split the file, or raise the memory limit to ten times its size.",
        ) from None

    add_tasks = ApiClient("transfer add", retry_hint=_IMPORT_RETRY_HINT, verbose=options.verbose)
    link_tasks = ApiClient("transfer link", retry_hint=_IMPORT_RETRY_HINT, verbose=options.verbose)
    counts = Counter[str]()
    # With `disable=None`, tqdm shows the bar only on a terminal.
    disable_progress = options.quiet or options.json or None
    bar_format = "Importing {percentage:3.0f}% {bar} {remaining} left"
    # Linking a task takes about a quarter as long as adding it.
    step_count = len(task_records) + len(links) // 4
    with tqdm(
        total=step_count, ncols=60, nrows=20, disable=disable_progress, leave=False, bar_format=bar_format
    ) as progress_bar:
        for batch in normalizer.split_into_batches(task_records):
            response = add_tasks(tasks=batch, project=params.project, dry_run=params.dry_run)
            counts.update({name: response[name] for name in _COUNT_FIELDS})
            backlog.warnings += response["warnings"]
            progress_bar.update(len(batch))
        for batch in normalizer.split_into_batches(links):
            backlog.warnings += link_tasks(links=batch)["warnings"]
            progress_bar.update(len(batch) // 4)

    result = {name: counts[name] for name in _COUNT_FIELDS} | {
        "format": backlog.format,
        "dry_run": params.dry_run,
        "ignored": backlog.ignored_count,
        "warnings": list(dict.fromkeys(backlog.warnings)),
    }
    return print_result(options, "import", result)


class ExportParams(Params):
    file: Annotated[
        Path | None, Arg("The file to write, instead of standard output", positional=True, directory=True)
    ] = None
    force: Annotated[bool, Arg("Replace the file if it exists")] = False


def run_export(params: ExportParams, options: Options) -> int:
    """Write every task as JSON, with its comments and attempts, for `import` or your own programs."""
    read_page = ApiClient("transfer read", retry_hint="Run the export again.", verbose=options.verbose)
    lines = _iter_export_lines(read_page)
    if not params.file:
        if options.json:
            lines = iter(['{"ok": true, "data": ', *(line.rstrip() for line in lines), "}\n"])
        sys.stdout.writelines(lines)
        return 0
    with (
        create_private_file(params.file, replace=params.force) as temporary_path,
        temporary_path.open("w") as file,
    ):
        line_count = 0
        for line in lines:
            file.write(line)
            line_count += 1
    # Every line but the first and the last is a task.
    task_count = line_count - 2
    return print_result(options, "export", {"file": str(params.file), "tasks": task_count})


def _iter_export_lines(read_page: ApiClient) -> Iterator[str]:
    """Yield one JSON document, one task per line, so that it diffs well and is invalid if truncated."""
    page = read_page()["items"]
    separator = " "
    yield f'{{"format": "{EXPORT_FORMAT}", "version": {EXPORT_VERSION}, "tasks": [\n'
    while page:
        for task in page:
            yield f"{separator}{json.dumps(task)}\n"
            separator = ","
        page = read_page(after=page[-1]["id"])["items"]
    yield "]}\n"
