"""The worker protocol: every way in which a call can fail ends in an error that names the cause."""

import os
import re
import signal
import sys

import pytest

from logit_bench.workers.client import Worker, WorkerError, WorkerTimeout

HOST_SOURCE = """\
import os, time
class Host:
    def echo(self, value): return value
    def divide(self, value): return 1 / value
    def abort(self): os.abort()
    def exit(self): os._exit(3)
    def sleep(self): time.sleep(600)
    def close_connection(self): os.closerange(3, 256); time.sleep(600)
    def return_lambda(self): return lambda: None
    def print_text(self): print("from the host", flush=True)
    def get_variable(self, name): return os.environ[name]
"""


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "example_host.py").write_text(HOST_SOURCE)
    with Worker("example_host:Host", [str(tmp_path)], 60, environment={"NAME": "value"}) as worker:
        yield worker


def test_arguments_results_and_the_environment_arrive(worker):
    payload = os.urandom(5_000_000)  # This is far more than a socket's buffer holds.
    assert worker.call("echo", payload) == payload
    assert worker.call("get_variable", "NAME") == "value"


@pytest.mark.parametrize(
    ("request_arguments", "message", "exception_type"),
    [
        (("divide", 0), r"raised ZeroDivisionError: .*example_host.py, line 4", "ArithmeticError"),
        (("missing",), "raised AttributeError", "AttributeError"),
        (("return_lambda",), "raised .*lambda", "Exception"),
        (("echo", FailsToUnpickle()), "raised ValueError", "ValueError"),
    ],
)
def test_an_exception_leaves_the_worker_usable(worker, request_arguments, message, exception_type):
    with pytest.raises(WorkerError) as raised:
        worker.call(*request_arguments)
    assert re.search(message, raised.value.describe())
    assert exception_type in raised.value.exception_types
    assert worker.call("echo", 1) == 1


@pytest.mark.parametrize(
    ("method_name", "description"),
    [
        ("abort", "died of SIGABRT at {}, line 5"),
        ("exit", "exited with 3"),
        ("sleep", "hung for 2 s at {}, line 7"),
        ("close_connection", "closed its connection"),
    ],
)
def test_a_failed_process_is_described_and_terminated(worker, tmp_path, method_name, description):
    worker.timeout = 2
    with pytest.raises(WorkerError) as raised:
        worker.call(method_name)
    assert raised.value.describe() == description.format(tmp_path / "example_host.py")
    assert not worker.is_running
    with pytest.raises(WorkerError, match="already terminated"):
        worker.call("echo", 1)


def test_sending_to_a_worker_that_does_not_read_times_out(worker):
    worker.call("echo", 1)
    worker.process.send_signal(signal.SIGSTOP)
    worker.timeout = 0.2
    with pytest.raises(WorkerTimeout):
        worker.call("echo", bytes(50_000_000))
    assert not worker.is_running


def test_an_interrupted_call_terminates_the_worker(worker, monkeypatch):
    def raise_interrupt(connection):
        raise KeyboardInterrupt

    worker.call("echo", 1)
    monkeypatch.setattr("logit_bench.workers.server.receive_message", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        worker.call("sleep")
    assert not worker.is_running


@pytest.mark.parametrize(
    ("command", "message"),
    [([sys.executable], "raised ModuleNotFoundError"), (["false"], "exited with 1")],
)
def test_a_worker_that_cannot_start_fails_its_first_call(command, message):
    with Worker("missing_module:Host", [], 60, command) as worker:
        with pytest.raises(WorkerError, match=message):
            worker.call("echo", 1)
        assert not worker.is_running


def test_printed_text_goes_to_standard_error(capfd, tmp_path):
    (tmp_path / "example_host.py").write_text(HOST_SOURCE)
    with Worker("example_host:Host", [str(tmp_path)], 60) as worker:
        worker.call("print_text")
    assert capfd.readouterr() == ("", "from the host\n")
