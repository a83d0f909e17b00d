"""Helpers that send oversized input to a memory-limited process and count the bytes that it accepts."""

import itertools
import json
import os
import resource
import select
import socket
import subprocess
import tempfile
from contextlib import suppress
from http.client import HTTPResponse
from typing import NamedTuple
from urllib.parse import urlsplit

MIB = 1 << 20
# Limits on heap and thread stacks. An idle bot has about 190 MiB of those, mostly untouched.
BOT_MEMORY_LIMIT = 512 * MIB
CLIENT_MEMORY_LIMIT = 192 * MIB
# Far above both memory limits. A process that accepts all of it has no input limit.
UNBOUNDED_SIZE = 4096 * MIB
_CHUNK_SIZE = 1 << 16


class SendResult(NamedTuple):
    # An HTTP status or an exit status.
    status: int
    output: str
    # Includes bytes that reached only the kernel's buffers.
    bytes_sent: int


def set_memory_limit(pid, size=BOT_MEMORY_LIMIT):
    """Limit the data segment of `pid` to `size` bytes. Its child processes inherit the limit."""
    resource.prlimit(pid, resource.RLIMIT_DATA, (size, size))


def generate_repeated_chunks(text, size=UNBOUNDED_SIZE):
    chunk = text * (_CHUNK_SIZE // len(text))
    return itertools.repeat(chunk, size // len(chunk))


def encode_chunked(chunks):
    return itertools.chain((b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks), [b"0\r\n\r\n"])


def create_sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def build_nested_yaml_aliases(levels):
    """Return a few lines of YAML that expand to 10 ** `levels` values."""
    lines = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, levels + 1))
    return "\n".join(["a0: &a0 x", *lines])


def build_request_head(method, path, headers):
    """Return the request line and headers, without the terminating blank line."""
    return "".join([f"{method} {path} HTTP/1.1\r\n", *(f"{n}: {v}\r\n" for n, v in headers.items())]).encode()


def send_raw_request(url, request_head, chunks=(), *, stop_on_response=True):
    """Send `chunks` until a response arrives or, without `stop_on_response`, until disconnected."""
    address, bytes_sent = urlsplit(url), 0
    with socket.create_connection((address.hostname, address.port), timeout=90) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK_SIZE)
        with suppress(ConnectionError):
            connection.sendall(request_head)
            for chunk in chunks:
                if stop_on_response and select.select([connection], [], [], 0)[0]:
                    break
                connection.sendall(chunk)
                bytes_sent += len(chunk)
        with HTTPResponse(connection) as response:
            response.begin()
            error = json.loads(response.read()).get("error", {})
            return SendResult(response.status, " ".join(error.values()), bytes_sent)


def write_stdin(process, chunks):
    """Write `chunks` until `process` stops reading, and return the number of bytes written."""
    bytes_sent = 0
    with process.stdin, suppress(BrokenPipeError):
        for chunk in chunks:
            bytes_sent += os.write(process.stdin.fileno(), chunk)
    return bytes_sent


def run_with_memory_limit(command, environment, chunks=(), size=CLIENT_MEMORY_LIMIT):
    """Run `command` with a memory limit, writing `chunks` to its stdin until it exits."""
    limited_command = ["sh", "-c", f'ulimit -d {size >> 10}; exec "$@"', "sh", *map(str, command)]
    with (
        tempfile.TemporaryFile("w+") as output_file,
        subprocess.Popen(
            limited_command, env=environment, stdin=subprocess.PIPE, stdout=output_file, stderr=output_file
        ) as process,
    ):
        bytes_sent = write_stdin(process, chunks)
        process.wait(90)
        output_file.seek(0)
        return SendResult(process.returncode, output_file.read(), bytes_sent)
