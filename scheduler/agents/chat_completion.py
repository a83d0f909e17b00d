"""Call an OpenAI-compatible endpoint once, as a job: `python -m ... MODEL [KEY_VARIABLE] < prompt`.

The last output line is the result, as JSON.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import httpx

URL_VARIABLE = "CREWBOARD_ENDPOINT_URL"
# No read timeout: the job's own timeouts end a slow call.
_TIMEOUT = httpx.Timeout(None, connect=30)
_PROGRESS_INTERVAL_SECONDS = 5
_MAX_ANSWER_LENGTH = 1_000_000
# Applies to a non-streamed response body, or to one line of a streamed one.
MAX_BUFFER_BYTES = 8 << 20
_MAX_ERROR_LENGTH = 2000


class _ResponseTooLargeError(Exception):
    pass


def main(model: str, key_variable: str = "") -> int:
    api_key = os.environ.get(key_variable, "").strip()
    if key_variable and not (api_key and api_key.isascii() and api_key.isprintable()):
        result = {"error": f"The variable {key_variable} holds no API key.", "status": 401}
    else:
        result = _request_completion(model, api_key, sys.stdin.buffer.read().decode())
    if "error" in result:
        error_message = str(result["error"])
        if api_key:
            error_message = error_message.replace(api_key, "[hidden]")
        result["error"] = error_message[:_MAX_ERROR_LENGTH]
    print(json.dumps({"type": "result", **result}))
    return int("error" in result)


def _request_completion(model: str, api_key: str, prompt: str) -> dict[str, Any]:
    request = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with httpx.stream(
            "POST", os.environ[URL_VARIABLE], json=request, headers=headers, timeout=_TIMEOUT
        ) as response:
            if response.is_success:
                return _collect_answer(_iter_chunks(response))
            return {
                "error": f"The endpoint answered {response.status_code}: {_read_error_message(response)}",
                # Redirects are not followed with the API key. Like a 404, a redirect indicates a wrong base_url.
                "status": 404 if response.is_redirect else response.status_code,
                "retry_after": response.headers.get("Retry-After"),
            }
    except httpx.HTTPError as error:
        return {"error": f"Connection error: {str(error) or type(error).__name__}"}
    except _ResponseTooLargeError:
        return {"error": f"The endpoint sent a chunk of over {MAX_BUFFER_BYTES >> 20} MiB. Check base_url."}
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return {"error": "The endpoint's answer is not a chat completion. Check base_url."}


def _read_error_message(response: httpx.Response) -> str:
    body = _read_body(response)
    try:
        error = json.loads(body)["error"]
        return f"{error['message']} ({error['code']})" if error.get("code") else str(error["message"])
    except ValueError, LookupError, TypeError, AttributeError:
        return response.headers.get("Location") or body.decode(errors="replace")


def _read_body(response: httpx.Response) -> bytes:
    body = b""
    for data in response.iter_bytes():
        body = _append_within_limit(body, data)
    return body


def _append_within_limit(buffer: bytes, data: bytes) -> bytes:
    if len(buffer) + len(data) > MAX_BUFFER_BYTES:
        raise _ResponseTooLargeError
    return buffer + data


def _iter_chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    if "text/event-stream" not in response.headers.get("Content-Type", ""):
        yield json.loads(_read_body(response))
        return
    # Split as bytes: `iter_lines` would also split at a U+2028 inside a JSON string.
    partial_line = b""
    for data in response.iter_bytes():
        *lines, partial_line = _append_within_limit(partial_line, data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                yield json.loads(payload)


def _collect_answer(chunks: Iterator[dict[str, Any]]) -> dict[str, Any]:
    answer, usage, finish_reason, last_progress_at = "", None, None, time.monotonic()
    for chunk in chunks:
        if chunk.get("error"):
            return {"error": json.dumps(chunk["error"]), "usage": usage}
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            answer += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            finish_reason = choice.get("finish_reason") or finish_reason
        if len(answer) > _MAX_ANSWER_LENGTH:
            return {"error": f"The answer exceeds {_MAX_ANSWER_LENGTH:,} characters.", "usage": usage}
        if time.monotonic() - last_progress_at >= _PROGRESS_INTERVAL_SECONDS:
            print(f"{len(answer):,} characters so far", flush=True)
            last_progress_at = time.monotonic()
    if finish_reason in (None, "length", "content_filter"):
        return {"error": f"The answer is incomplete ({finish_reason or 'no finish_reason'}).", "usage": usage}
    return {"answer": answer, "usage": usage}


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
