"""The script that a worker process runs: it executes methods of one host object on request.

It imports only the standard library and runs on Python 3.12, as the isolated rivals require.

A request is `(method_name, arguments)`. The first one is `(host_name, search_path)`, and creates
the host. A response is `(True, result)` or `(False, (message, exception_types, frames))`.
"""

import faulthandler
import importlib
import pickle
import signal
import socket
import struct
import sys
import traceback
import warnings
from typing import Any

HEADER = struct.Struct("!Q")  # The length of the pickle that follows, in bytes.


def send_message(connection: socket.socket, payload: bytes) -> None:
    connection.sendall(HEADER.pack(len(payload)) + payload)


def _read_bytes(connection: socket.socket, byte_count: int) -> bytearray:
    buffer = bytearray(byte_count)
    remaining = memoryview(buffer)
    while remaining:
        received_count = connection.recv_into(remaining)
        if received_count == 0:
            raise EOFError
        remaining = remaining[received_count:]
    return buffer


def receive_message(connection: socket.socket) -> bytearray:
    """Return the next pickle. Raise EOFError if the other process has closed the connection."""
    (byte_count,) = HEADER.unpack(_read_bytes(connection, HEADER.size))
    return _read_bytes(connection, byte_count)


def _create_host(host_name: str, search_path: list[str]) -> object:
    sys.path[:0] = search_path
    module_name, class_name = host_name.split(":")
    return getattr(importlib.import_module(module_name), class_name)()


def _describe_exception(error: BaseException) -> tuple[str, list[str], list[tuple[str, Any]]]:
    """Return built-in types only, because the client may be unable to import the error's class."""
    first_line = str(error).partition("\n")[0][:200]
    exception_types = [base.__name__ for base in type(error).__mro__]
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    return f"{type(error).__name__}: {first_line}", exception_types, frames[::-1]


def handle_requests(connection: socket.socket) -> None:
    host = None
    while True:
        request = receive_message(connection)
        try:
            name, arguments = pickle.loads(request)
            result = None
            if host is None:
                host = _create_host(name, arguments)
            else:
                result = getattr(host, name)(*arguments)
            response = pickle.dumps((True, result))
        except BaseException as error:
            response = pickle.dumps((False, _describe_exception(error)))
        send_message(connection, response)


def main() -> None:
    socket_descriptor, stack_descriptor = map(int, sys.argv[1:])
    # The client reads the Python stack from this file after a crash, or after SIGUSR1.
    faulthandler.enable(stack_descriptor, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_descriptor, all_threads=False)
    # Ctrl-C reaches the whole process group, and the client then terminates this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    connection = socket.socket(fileno=socket_descriptor)
    connection.set_inheritable(False)
    try:
        handle_requests(connection)
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main()
