import pytest

from logit_bench.measure import machine


def remove_volatile_fields(machine_info):
    """Remove what differs between two runs on one machine, including the version under test."""
    description = machine_info.get("logit_kernels", {})
    description.pop("date", None)
    description.pop("load", None)
    description.get("versions", {}).pop("logit-kernels", None)
    cpu = machine_info.get("cpu", {})
    for name in [name for name in cpu if name.startswith("hz_")]:  # These follow the clock rate.
        del cpu[name]


def pytest_benchmark_update_machine_info(config, machine_info):
    """Make pytest-benchmark warn about a run with another instruction set or thread count."""
    machine_info["logit_kernels"] = machine.describe_machine()
    remove_volatile_fields(machine_info)


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_compare_machine_info(compared_benchmark):
    """Runs that were saved with the volatile fields must compare without a warning too."""
    remove_volatile_fields(compared_benchmark["machine_info"])
