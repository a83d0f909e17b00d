"""Runs the installed command in a pseudo-terminal and answers its prompts."""

import os
import pty
import select
import subprocess
from contextlib import suppress

from tests.support.clients import CREWBOARD
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until


class Terminal:
    def __init__(self, environment, *arguments):
        self._master_fd, slave_fd = pty.openpty()
        # In a new session, the command cannot access the terminal that started the tests.
        self.process = subprocess.Popen(
            [CREWBOARD, *arguments],
            env=environment,
            stdin=slave_fd,
            stdout=slave_fd,
            stderr=slave_fd,
            start_new_session=True,
        )
        os.close(slave_fd)
        self._buffer, self._read_offset = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master_fd)

    @property
    def screen(self):
        # The read fails once the command has exited and all of its output has been read.
        with suppress(OSError):
            while select.select([self._master_fd], [], [], 0)[0] and (
                chunk := os.read(self._master_fd, 65536)
            ):
                self._buffer += chunk
        return self._buffer.decode(errors="replace")

    def wait_for_prompt(self, prompt):
        wait_until(
            lambda: prompt in self.screen[self._read_offset :] or self.process.poll() is not None, prompt
        )
        assert prompt in self.screen[self._read_offset :], self.screen
        self._read_offset = len(self.screen)

    def answer_prompt(self, prompt, text):
        self.wait_for_prompt(prompt)
        os.write(self._master_fd, f"{text}\n".encode())

    def wait_for_exit(self):
        return self.process.wait(TIMEOUT_SECONDS)
