"""Detect which tracker's format a path holds."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TextIO

from crewboard.bot.transfer.drafts import Backlog
from crewboard.bot.transfer.files import NOTHING_IMPORTED_HINT, open_backlog_file
from crewboard.bot.transfer.formats import backlog_md, beads, crewboard, taskmaster
from crewboard.models.core.errors import InvalidInputError

_HEAD_LENGTH = 1 << 20
_SAMPLE_LINE_COUNT = 100
# Each tracker's file path, relative to a repository and to the tracker's own directory.
_DEFAULT_BACKLOG_PATHS = (
    (".beads/issues.jsonl", "issues.jsonl"),
    (".taskmaster/tasks/tasks.json", "tasks/tasks.json", "tasks.json"),
)
_SUPPORTED_INPUTS_HINT = (
    f"{NOTHING_IMPORTED_HINT} Give the output of bd export, a Backlog.md directory, Taskmaster's tasks.json, "
    "a repository that holds one of them, or a file from `export`."
)


def read_backlog(path: Path) -> Backlog:
    if not path.exists():
        raise InvalidInputError(f"There is no file or directory {path}.", _SUPPORTED_INPUTS_HINT)
    backlog = _read_directory(path) if path.is_dir() else _read_file(path)
    if backlog is None:
        raise InvalidInputError(
            f"{path} is not from beads, Backlog.md, Taskmaster or Crewboard.", _SUPPORTED_INPUTS_HINT
        )
    return backlog


def _read_directory(directory: Path) -> Backlog | None:
    backlogs_by_path = {root: backlog_md.read_backlog(root) for root in backlog_md.find_roots(directory)}
    for names in _DEFAULT_BACKLOG_PATHS:
        file = next((directory / name for name in names if (directory / name).is_file()), None)
        if file and (backlog := _read_file(file)):
            backlogs_by_path[file] = backlog
    if len(backlogs_by_path) > 1:
        relative_paths = ", ".join(str(path.relative_to(directory)) for path in backlogs_by_path)
        raise InvalidInputError(
            f"{directory} holds several backlogs: {relative_paths}.",
            f"{NOTHING_IMPORTED_HINT} Give the path of one.",
        )
    if not backlogs_by_path and (directory.name == ".beads" or (directory / ".beads").is_dir()):
        raise InvalidInputError(
            f"The beads tracker in {directory} has no issues.jsonl with an issue in it.",
            f"{NOTHING_IMPORTED_HINT} Run bd export -o issues.jsonl there, and import that file.",
        )
    return next(iter(backlogs_by_path.values()), None)


def _read_file(path: Path) -> Backlog | None:
    """Read the backlog in `path`. The format is detected from the head, to reject other files without a full read."""
    with open_backlog_file(path) as file:
        head = file.read(_HEAD_LENGTH)
        is_json = head.lstrip().startswith(("{", "["))
        if not is_json and backlog_md.is_task_file(path, head):
            return backlog_md.read_backlog(backlog_md.get_root(path.parent), [path])
        records = _parse_sample_records(head.split("\n"))
        decode_error = json.JSONDecodeError("Expecting value", head, len(head) - len(head.lstrip()))
        if is_json and not beads.is_issue(records[0]):
            try:
                return _read_document(path, _rewind_file(file).read())
            except json.JSONDecodeError as error:
                # It may still be JSON Lines whose first line is very long or malformed.
                decode_error, records = error, _parse_sample_records(_rewind_file(file))
        if any(map(beads.is_issue, records)):
            return beads.read_backlog(beads.parse_json_lines(_rewind_file(file)))
    is_json_expected = head.lstrip().startswith("{") or path.suffix.lower() == ".json"
    if is_json_expected and records and not isinstance(records[0], dict):
        cause = decode_error.msg.removesuffix(" at").lower()
        raise InvalidInputError(
            f"{path} is not valid JSON, at line {decode_error.lineno}: {cause}.",
            f"{NOTHING_IMPORTED_HINT} Fix it, or export it again.",
        )
    return None


def _rewind_file(file: TextIO) -> TextIO:
    file.seek(0)
    return file


def _parse_sample_records(lines: Iterable[str]) -> list[object]:
    return [record for _, record in islice(beads.parse_json_lines(lines), _SAMPLE_LINE_COUNT)]


def _read_document(path: Path, content: str) -> Backlog | None:
    try:
        # Python refuses to convert an integer with thousands of digits, and no field needs one.
        document = json.loads(content, parse_int=lambda digits: int(digits) if len(digits) < 100 else digits)
        del content
        return _parse_document(document)
    except RecursionError:
        raise InvalidInputError(
            f"{path} is nested too deeply.", f"{NOTHING_IMPORTED_HINT} Export it again."
        ) from None


def _parse_document(document: object) -> Backlog | None:
    if export := crewboard.extract_export(document):
        return crewboard.read_backlog(export)
    if isinstance(document, dict) and taskmaster.group_tasks_by_tag(document):
        return taskmaster.read_backlog(document)
    records = document if isinstance(document, list) else [document]
    if any(map(beads.is_issue, records)):
        return beads.read_backlog((f"item {number}", record) for number, record in enumerate(records, 1))
    return None
