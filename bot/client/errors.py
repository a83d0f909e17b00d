"""Client errors and their exit statuses."""

import json
import sys
lazy from difflib import get_close_matches

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_UNREACHABLE = 3


class ClientError(Exception):
    def __init__(self, code: str, message: str, hint: str, status: int) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.status = status

    def print_report(self, *, as_json: bool) -> int:
        """Print the error, and return its exit status."""
        if as_json:
            error = {"code": self.code, "message": self.message, "hint": self.hint}
            print(json.dumps({"ok": False, "error": error}))
        else:
            text = f"Error: {self.message}\nHint: {self.hint}"
            print("".join(char for char in text if char.isprintable() or char == "\n"), file=sys.stderr)
        return self.status


def get_exit_status(code: str) -> int:
    return EXIT_USAGE if code == "INVALID_INPUT" else EXIT_FAILURE


def make_usage_error(message: str, hint: str) -> ClientError:
    return ClientError("INVALID_INPUT", message, hint, EXIT_USAGE)


def make_unreachable_error(
    message: str, hint: str = "Start the bot with `crewboard run`, or set CREWBOARD_URL and CREWBOARD_TOKEN."
) -> ClientError:
    return ClientError("UNREACHABLE", message, hint, EXIT_UNREACHABLE)


def make_unexpected_response_error(url: object, http_status: int, retry_hint: str) -> ClientError:
    """Return the error for a response that came from a proxy or another server instead of the bot."""
    if http_status == 413:
        return make_usage_error(
            f"A proxy at {url} rejected the request as too large (HTTP 413).",
            "Raise its request size limit to 2 MiB. In nginx: client_max_body_size 2m.",
        )
    if http_status in (502, 503, 504):
        return make_unreachable_error(
            f"A proxy at {url} got no response from the bot (HTTP {http_status}).", retry_hint
        )
    return make_unreachable_error(f"The server at {url} is not a Crewboard bot (HTTP {http_status}).")


def format_suggestion(word: str, candidates: list[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, candidates, n=1))
