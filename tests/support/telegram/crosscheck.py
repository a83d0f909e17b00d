"""Cross-checks the bot's requests against the published Bot API specification and TDLib's parser.

Each check runs only if its dependency is present.
"""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

lazy import tdjson

from tests.support.telegram import markup

SPEC = Path(__file__).parents[4] / "shared" / "contracts" / "botapi-spec.json"
HAS_TDLIB = find_spec("tdjson") is not None

_SCALARS = {"Integer": int, "String": str, "Boolean": bool, "Float": int | float, "InputFile": bytes}


@cache
def _load_spec():
    return json.loads(SPEC.read_text(encoding="utf-8")) if SPEC.exists() else None


def find_spec_violations(method, params):
    if _load_spec() is None:
        return []
    if method not in _load_spec()["methods"]:
        return [f"{method} is not a method"]
    return _find_field_violations(method, _load_spec()["methods"][method], params)


def _find_field_violations(name, definition, values):
    fields = {field["name"]: field for field in definition.get("fields", [])}
    violations = [
        f"{name} lacks {key}" for key, field in fields.items() if field["required"] and key not in values
    ]
    for key, value in values.items():
        if key not in fields:
            violations.append(f"{name} has no field {key}")
        elif not any(_matches_type(type_name, value) for type_name in fields[key]["types"]):
            violations.append(f"{name}.{key} is not {fields[key]['types']}: {value!r}")
    return violations


def _matches_type(type_name, value):
    if type_name in _SCALARS:
        return isinstance(value, _SCALARS[type_name])
    if type_name.startswith("Array of "):
        return isinstance(value, list) and all(
            _matches_type(type_name.removeprefix("Array of "), item) for item in value
        )
    definition = _load_spec()["types"][type_name]
    if "subtypes" in definition:
        return any(_matches_type(subtype, value) for subtype in definition["subtypes"])
    return isinstance(value, dict) and not _find_field_violations(type_name, definition, value)


def execute_tdlib(request):
    """Call `td_execute`, which works offline. The package's other functions start a real client."""
    _disable_tdlib_logging()
    return json.loads(tdjson.td_execute(json.dumps(request).encode()))


@cache
def _disable_tdlib_logging():
    tdjson.td_execute(b'{"@type": "setLogVerbosityLevel", "new_verbosity_level": 0}')


def parse_with_tdlib(source):
    return execute_tdlib(
        {"@type": "parseTextEntities", "text": source, "parse_mode": {"@type": "textParseModeHTML"}}
    )


def find_tdlib_entities(text, spans=()):
    """Return the type and text of each entity that Telegram would auto-link, outside code and links."""
    exempt = [(start, end) for tag, start, end in spans if tag in ("code", "pre", "a")]
    entities = execute_tdlib({"@type": "getTextEntities", "text": text})["entities"]
    # A time such as 8:30 is clickable only in a message with media.
    entities = [entity for entity in entities if "MediaTimestamp" not in entity["type"]["@type"]]
    return [
        (type_name["@type"].removeprefix("textEntityType"), text[start:end])
        for type_name, start, end in (markup.convert_entity_to_span(text, entity) for entity in entities)
        if not any(start < last and first < end for first, last in exempt)
    ]


def find_tdlib_mismatches(source, text):
    if not HAS_TDLIB:
        return []
    parsed = parse_with_tdlib(source)
    return [] if parsed.get("text") == text else [f"TDLib reads {source!r} as {parsed}"]
