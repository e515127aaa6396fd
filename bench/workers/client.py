"""A handle on a worker process. Every call has a timeout, and every failure is a WorkerError."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from . import server

PACKAGE_DIRECTORY = Path(__file__).parents[1]
STACK_DUMP_SECONDS = 0.2  # The time that a worker gets to write its stack after SIGUSR1.
EXIT_SECONDS = 1.0  # The time that a worker gets to exit after its connection has closed.
# Importing the host gets at least this many seconds, whatever the calls' timeout.
STARTUP_TIMEOUT = 60.0


class WorkerError(Exception):
    """A call raised, timed out or terminated its process. The message is a past-tense phrase.

    `frames` has the file and line of each Python frame, innermost first. `exception_types` has
    the names of the raised class and its bases, and is empty unless the call raised.
    """

    def __init__(
        self, message: str, exception_types: Sequence[str], frames: Sequence[tuple[str, int]]
    ) -> None:
        super().__init__(message)
        self.exception_types = exception_types
        self.frames = frames

    def describe(self, preferred_file: str | None = None) -> str:
        """Append the innermost line of `preferred_file`, or else of a file outside this package."""
        frames = [frame for frame in self.frames if frame[0] == preferred_file]
        frames += [
            frame for frame in self.frames if not Path(frame[0]).is_relative_to(PACKAGE_DIRECTORY)
        ]
        return f"{self} at {frames[0][0]}, line {frames[0][1]}" if frames else str(self)


class WorkerTimeout(WorkerError):
    """A call exceeded its timeout, and the process was terminated."""


def get_search_path() -> list[str]:
    """Return the import path on which a worker finds the modules that this process finds."""
    # asv imports this package through a hook, so its parent directory is not on sys.path.
    return [*sys.path, str(PACKAGE_DIRECTORY.parent)]


class Worker:
    """A process that holds one instance of the class `host_name`, given as `module:Class`.

    `command` starts Python, and `environment` is added to this process's variables. The worker
    imports the host while the caller continues, so several workers start concurrently.
    """

    def __init__(
        self,
        host_name: str,
        search_path: Sequence[str],
        timeout: float,
        command: Sequence[str] = (sys.executable,),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.timeout = timeout
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, worker_connection = socket.socketpair()
        with worker_connection:
            descriptors = worker_connection.fileno(), self._stack_file.fileno()
            self.process = subprocess.Popen(
                [*command, "-P", server.__file__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a host prints must not mix with the benchmark's own output.
                env={**os.environ, **(environment or {})},
                pass_fds=descriptors,
            )
            server.send_message(self._connection, pickle.dumps((host_name, list(search_path))))
        self._is_starting = True

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def call(self, method_name: str, *arguments: object) -> Any:
        """Return the result of a method of the host, or raise WorkerError.

        The worker survives an exception in the method, and is terminated after any other failure.
        """
        request = pickle.dumps((method_name, arguments), pickle.HIGHEST_PROTOCOL)
        if self._is_starting:
            self._is_starting = False
            try:
                self._send_request(None, max(self.timeout, STARTUP_TIMEOUT))
            except WorkerError:
                self.close()
                raise
        return self._send_request(request, self.timeout)

    def _send_request(self, request: bytes | None, timeout: float) -> Any:
        """Send `request`, unless it is None, and return the result in the next response."""
        if self._connection.fileno() < 0:
            raise WorkerError("was already terminated", (), ())
        try:
            self._connection.settimeout(timeout)
            if request is not None:
                server.send_message(self._connection, request)
            response = server.receive_message(self._connection)
        except BaseException as error:
            # After any interruption, a late response would be taken for that of the next call.
            with self:
                if isinstance(error, (EOFError, OSError)):
                    raise self._create_failure_error(error, timeout) from None
                raise
        has_succeeded, result = pickle.loads(response)
        if not has_succeeded:
            message, exception_types, frames = result
            raise WorkerError(f"raised {message}", exception_types, frames)
        return result

    def _create_failure_error(self, error: Exception, timeout: float) -> WorkerError:
        if isinstance(error, TimeoutError) and self.is_running:
            self.process.send_signal(signal.SIGUSR1)
            time.sleep(STACK_DUMP_SECONDS)
            return WorkerTimeout(f"hung for {timeout:g} s", (), self._read_frames())
        try:
            status = self.process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return WorkerError("closed its connection", (), ())
        cause = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        return WorkerError(cause, (), self._read_frames())

    def _read_frames(self) -> list[tuple[str, int]]:
        self._stack_file.seek(0)
        stack = self._stack_file.read().decode(errors="replace")
        return [(file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', stack)]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()
        self._stack_file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
