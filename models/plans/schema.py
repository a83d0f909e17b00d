"""The schema of a plan file. Parsing needs neither the store nor a repository."""

import json
import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from crewboard.models.core.enums import Priority
from crewboard.models.core.errors import InvalidInputError, format_validation_error, quote_value
from crewboard.models.core.field_types import (
    DelimitedList,
    NonEmptyText,
    Tag,
    Text,
    Title,
    UniqueList,
    make_enum_annotations,
)
from crewboard.models.plans import loader
from crewboard.models.verification.schema import Glob, RepoPath, ShellCommand

MAX_NAME_LENGTH = 64
# The queue name that denotes the pool.
NO_QUEUE = "none"

# A valid name is safe to embed in a command.
_NAME_PATTERN = re.compile(rf"\w[\w.-]{{0,{MAX_NAME_LENGTH - 1}}}")

MAX_SLICES = 200
_MAX_REPORTED_ERRORS = 5
_FORMAT_HINT = "`help plan add` lists the fields."


def make_slug(text: str) -> str:
    """Derive a name from `text`, short enough to take a numeric suffix."""
    return "-".join(re.findall(r"\w+", text.lower()))[: MAX_NAME_LENGTH - 24].strip("-")


def _parse_name(text: str) -> str:
    name = text.strip()
    if not _NAME_PATTERN.fullmatch(name):
        example = f", such as {make_slug(text)}" if make_slug(text) else ""
        raise ValueError(
            f"{quote_value(text)} is not a name. Use up to {MAX_NAME_LENGTH} letters, digits, dots and dashes{example}"
        )
    return name


PlanName = Annotated[str, AfterValidator(_parse_name)]
# A plan's name, or its story's number.
PlanReference = Annotated[str, AfterValidator(lambda text: _parse_name(text.strip().removeprefix("#")))]
QueueName = Annotated[PlanName, AfterValidator(str.lower)]


def _split_paths(value: Any) -> Any:
    """Split a string `value` at commas only, since a path may contain spaces."""
    return [part for part in value.split(",") if part.strip()] if isinstance(value, str) else value


_PathList = Annotated[UniqueList[RepoPath], BeforeValidator(_split_paths)]
_PriorityField = Annotated[Priority, *make_enum_annotations(Priority)]


class _SpecModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: json.dumps(value) if isinstance(value, bool) else value
            for name, value in fields.items()
            if value not in (None, "")
        }


class SliceSpec(_SpecModel):
    # Derived from the title if omitted.
    key: PlanName = ""
    title: Title
    plan: Text = ""
    acceptance: Text = ""
    # Keys of slices in this plan, or other tasks in the form "#12".
    after: DelimitedList[str] = []
    reads: _PathList = []
    edits: _PathList = []
    creates: _PathList = []
    run: ShellCommand | None = None
    cwd: NonEmptyText | None = None
    proves: UniqueList[ShellCommand] = []
    keeps: UniqueList[ShellCommand] = []
    protect: Annotated[UniqueList[Glob], BeforeValidator(_split_paths)] = []
    priority: _PriorityField | None = None
    tags: DelimitedList[Tag] = []


class PlanSpec(_SpecModel):
    name: PlanName
    title: Title | None = None
    intent: Text = ""
    project: Title | None = None
    cwd: NonEmptyText | None = None
    priority: _PriorityField | None = None
    slices: list[SliceSpec] = Field(min_length=1)

    def sort_slices(self) -> list[SliceSpec]:
        """Return the slices in topological order, each after its prerequisites."""
        slices_by_key = {slice_spec.key: slice_spec for slice_spec in self.slices}
        graph = TopologicalSorter({slice_spec.key: slice_spec.after for slice_spec in self.slices})
        return [slices_by_key[key] for key in graph.static_order() if key in slices_by_key]


def parse_plan(source: str | Mapping[str, Any]) -> PlanSpec:
    """Parse a plan from its text or its decoded JSON. Errors name the slice and the field."""
    fields = loader.load_document(source) if isinstance(source, str) else source
    if not fields:
        raise InvalidInputError("The plan is empty.", _FORMAT_HINT)
    if not isinstance(fields, Mapping):
        raise InvalidInputError("That is not a plan, which has the fields name and slices.", _FORMAT_HINT)
    slices = _normalize_slices(fields.get("slices"))
    try:
        spec = PlanSpec.model_validate({**fields, "slices": slices})
    except ValidationError:
        raise InvalidInputError(
            " ".join(_collect_validation_errors(fields, slices)[:_MAX_REPORTED_ERRORS]), _FORMAT_HINT
        ) from None
    spec = spec.model_copy(update={"slices": _assign_slice_keys(spec.slices)})
    try:
        spec.sort_slices()
    except CycleError as error:
        cycle = " after ".join(reversed(error.args[1]))
        raise InvalidInputError(
            f"The slices wait for each other in a cycle: {cycle}.", "Remove one of them from an after field."
        ) from None
    return spec


def _normalize_slices(slices: Any) -> list[Any]:
    """Return `slices` as a list. A single slice needs no list, and a string is a slice's title."""
    if not slices:
        return []
    raw_slices = slices if isinstance(slices, list) else [slices]
    if len(raw_slices) > MAX_SLICES:
        raise InvalidInputError(
            f"The plan has {len(raw_slices):,} slices, and the limit is {MAX_SLICES}.",
            "Split it into several plans.",
        )
    return [
        {"title": raw_slice} if isinstance(raw_slice, str) else raw_slice
        for raw_slice in raw_slices
        if raw_slice is not None
    ]


def _collect_validation_errors(fields: Mapping[str, Any], slices: list[Any]) -> list[str]:
    messages = [_get_validation_error(PlanSpec, {**fields, "slices": [{"title": "Any"}]})]
    if not slices:
        messages.append("The plan has no slices.")
    for slice_number, raw_slice in enumerate(slices, 1):
        if not (message := _get_validation_error(SliceSpec, raw_slice)):
            continue
        slice_fields = raw_slice if isinstance(raw_slice, dict) else {}
        name = slice_fields.get("key") or slice_fields.get("title")
        label = (
            f"Slice {slice_number}, {quote_value(name)}" if isinstance(name, str) else f"Slice {slice_number}"
        )
        # YAML parses an unquoted title such as `Fix: the cart` as a mapping with one unknown field.
        if len(slice_fields) == 1 and not slice_fields.keys() & SliceSpec.model_fields:
            message += " A title that contains “: ” needs quotes."
        messages.append(f"{label}: {message}")
    return [message for message in messages if message]


def _get_validation_error(model: type[_SpecModel], fields: Any) -> str:
    try:
        model.model_validate(fields)
    except ValidationError as error:
        return format_validation_error(error, model, "field")
    return ""


def _assign_slice_keys(slices: list[SliceSpec]) -> list[SliceSpec]:
    slice_numbers_by_key: dict[str, int] = {}
    for slice_number, slice_spec in enumerate(slices, 1):
        if slice_spec.key and slice_numbers_by_key.setdefault(slice_spec.key, slice_number) != slice_number:
            first_number = slice_numbers_by_key[slice_spec.key]
            raise InvalidInputError(
                f"Slices {first_number} and {slice_number} have a duplicate key: {quote_value(slice_spec.key)}.",
                "Give each slice a key of its own.",
            )
    keyed_slices = []
    for slice_number, slice_spec in enumerate(slices, 1):
        key = base_key = slice_spec.key or make_slug(slice_spec.title) or "slice"
        suffix = 1
        while slice_numbers_by_key.setdefault(key, slice_number) != slice_number:
            suffix += 1
            key = f"{base_key}-{suffix}"
        keyed_slices.append(slice_spec.model_copy(update={"key": key}))
    return keyed_slices
