"""The private and undocumented APIs of Numba, threadpoolctl and CPython that the backends use.

Each failure names the API that changed. Numba's are all used in backends/numba/internals.py, and
the others in backends/threads/blas.pyx. This module imports the Numba backend only inside tests, so
that an API that has gone fails its own test, and not the collection.
"""

import ast
import ctypes
import inspect
import pkgutil
import threading
from pathlib import Path

import numba
import numpy as np
import pytest
from numba import types
from threadpoolctl import ThreadpoolController

import logit_kernels as lk

PACKAGE_DIRECTORY = Path(lk.__file__).parent
INTERNALS_PATH = PACKAGE_DIRECTORY / "backends" / "numba" / "internals.py"
DOCUMENTED_MODULES = {"numba", "numba.types", "numba.extending", "llvmlite.ir"}

# The value is the start of a function's parameter list, or None if only existence matters.
NUMBA_APIS = {
    "numba:config.DISABLE_JIT": None,
    "numba.core.base:BaseContext.add_linking_libs": "self libs",
    "numba.core.base:BaseContext.call_internal": "self builder fndesc sig args",
    "numba.core.base:BaseContext.cast": "self builder val fromty toty",
    "numba.core.base:BaseContext.get_constant_generic": "self builder ty val",
    "numba.core.base:BaseContext.get_dummy_value": "self",
    "numba.core.base:BaseContext.get_value_type": "self ty",
    "numba.core.base:BaseContext.make_array": "self typ",
    "numba.core.cgutils:alloca_once": "builder ty size",
    "numba.core.cgutils:get_or_insert_function": "module fnty name",
    "numba.core.cgutils:intp_t": None,
    "numba.core.cgutils:voidptr_t": None,
    "numba.core.codegen:JITCodeLibrary.__init__": "self codegen name",
    "numba.core.codegen:JITCodeLibrary._finalize_final_module": "self",
    "numba.core.codegen:JITCodeLibrary._optimize_final_module": "self",
    "numba.core.codegen:JITCodeLibrary._optimize_functions": "self ll_module",
    "numba.core.codegen:JITCodeLibrary.add_ir_module": "self ir_module",
    "numba.core.compiler:CompileResult.fndesc": None,
    "numba.core.compiler:CompileResult.library": None,
    "numba.core.compiler:CompileResult.signature": None,
    "numba.core.compiler:Flags.no_compile": None,
    "numba.core.compiler:compile_extra": (
        "typingctx targetctx func args return_type flags locals library"
    ),
    "numba.core.datamodel:DataModelManager.lookup": "self fetype",
    "numba.core.dispatcher:Dispatcher.get_overload": "self sig",
    "numba.core.registry:cpu_target.options._nrt": None,
    "numba.core.registry:cpu_target.options.no_cfunc_wrapper": None,
    "numba.core.registry:cpu_target.options.no_cpython_wrapper": None,
    "numba.core.registry:cpu_target.options.parse_as_flags": "flags options",
    "numba.core.registry:cpu_target.target_context.codegen": None,
    "numba.core.registry:cpu_target.typing_context": None,
    "numba.core.typing.templates:AbstractTemplate": None,
    "numba.core.typing.templates:infer_global": "val typ",
    "numba.extending:models.PrimitiveModel.__init__": "self dmm fe_type be_type",
    "numba:types.unliteral": "lit_type",
}


def list_imported_modules(path):
    """Return `(module, name)` for each absolute import in `path`. `name` may be None."""
    imports = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imports += [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            imports += [(node.module, alias.name) for alias in node.names]
    return imports


@pytest.mark.parametrize("api", NUMBA_APIS)
def test_a_numba_api_exists_with_the_expected_parameters(api):
    try:
        value = pkgutil.resolve_name(api)
    except (ImportError, AttributeError) as error:
        pytest.fail(f"Numba {numba.__version__} has no {api}, which internals.py uses: {error}")
    if NUMBA_APIS[api] is not None:
        expected = NUMBA_APIS[api].split()
        actual = list(inspect.signature(value).parameters)
        assert actual[: len(expected)] == expected, f"The parameters of {api} have changed."


def test_only_one_module_imports_undocumented_numba_modules():
    for path in set(PACKAGE_DIRECTORY.rglob("*.py")) - {INTERNALS_PATH}:
        for module, name in list_imported_modules(path):
            if module.partition(".")[0] in ("numba", "llvmlite"):
                is_documented = module in DOCUMENTED_MODULES or f"{module}.{name}" == "llvmlite.ir"
                assert is_documented and name != "core", f"{path.name} imports from {module}."


def test_every_import_from_numba_core_is_listed():
    listed = [api.replace(":", ".") + "." for api in NUMBA_APIS]
    for module, name in list_imported_modules(INTERNALS_PATH):
        if module.startswith("numba.core"):
            is_listed = any(api.startswith(f"{module}.{name}.") for api in listed)
            assert is_listed, f"Add {module}.{name} to NUMBA_APIS."


def test_a_code_library_has_the_private_state_that_the_subclass_uses():
    from numba.core.codegen import JITCodeLibrary
    from numba.core.registry import cpu_target

    library = JITCodeLibrary(cpu_target.target_context.codegen(), "test")
    assert getattr(library, "_finalized", None) is False, "JITCodeLibrary._finalized has changed."
    assert hasattr(library, "_codegen"), "JITCodeLibrary._codegen has gone."
    assert hasattr(library._codegen, "_data_layout"), "JITCPUCodegen._data_layout has gone."


@pytest.mark.parametrize(
    "method", ["_optimize_functions", "_optimize_final_module", "_finalize_final_module"]
)
def test_numba_calls_each_method_that_a_subroutine_overrides(monkeypatch, method):
    from logit_kernels.backends.numba import internals

    libraries = []
    original = getattr(internals.LinkOnlyLibrary, method)

    def record_call(library, *arguments):
        libraries.append(library)
        return original(library, *arguments)

    monkeypatch.setattr(internals.LinkOnlyLibrary, method, record_call)
    add_one = internals.subroutine(lambda value: value + 1)
    assert numba.njit(lambda value: add_one(value))(1) == 2
    assert libraries, f"Numba no longer calls JITCodeLibrary.{method}."


def test_a_subroutine_is_inlined_only_on_request():
    from logit_kernels.backends.numba import internals

    @internals.subroutine
    def compute_square(value):
        return value * value

    @internals.inline_subroutine
    def compute_cube(value):
        return value * value * value

    caller = numba.njit(lambda value: compute_square(value) + compute_cube(value))
    assert caller(2.0) == 12
    lines = caller.inspect_llvm(caller.signatures[0]).splitlines()
    calls = " ".join(line for line in lines if " call " in line)
    message = "JITCodeLibrary.add_ir_module no longer lets a subclass set the attribute {}."
    assert "compute_square" in calls, message.format("noinline")
    assert "compute_cube" not in calls, message.format("alwaysinline")


def test_a_kernel_is_cached_under_its_name_and_has_an_entry_point(monkeypatch, tmp_path):
    from logit_kernels.backends.numba import internals

    def add_one(value):
        return value + 1

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    dispatcher = internals.compile_kernel(add_one, (types.intp,), "chosen_name")
    assert list(tmp_path.rglob("*chosen_name*")), "Numba's cache no longer uses __qualname__."
    entry_point = internals.get_entry_point(dispatcher)
    assert inspect.isbuiltin(entry_point), "Dispatcher.get_overload no longer returns C code."
    assert entry_point(1) == 2


def test_literal_and_omitted_types_hold_their_values():
    from logit_kernels.backends.numba.internals import get_constant_value

    assert get_constant_value(types.literal("sum")) == "sum", "Literal.literal_value has changed."
    assert get_constant_value(types.Omitted("mean")) == "mean", "Omitted.value has changed."
    assert get_constant_value(types.unicode_type) is None


def test_llvm_has_the_intrinsics_that_vectors_call():
    from logit_kernels.backends.numba.vectors import absolute, load_first, prefetch, sum_lanes

    def sum_first_magnitude(values):
        prefetch(values)
        return sum_lanes(absolute(load_first(values, 1)))

    result = numba.njit(sum_first_magnitude)(np.array([-2.0, 5.0]))
    assert result == 2, "llvm.prefetch, llvm.masked.load or llvm.fabs has changed."


def test_a_lock_can_be_reinitialized_after_fork():
    lock = threading.RLock()
    assert hasattr(lock, "_at_fork_reinit"), "CPython's RLock._at_fork_reinit has gone."
    lock.acquire()
    lock._at_fork_reinit()
    assert not lock.locked(), "CPython's RLock._at_fork_reinit no longer releases the lock."


def test_threadpoolctl_calls_openblas_through_one_shared_handle(monkeypatch):
    def list_controllers():
        return ThreadpoolController().select(internal_api="openblas").lib_controllers

    controllers = list_controllers()
    if not controllers:
        pytest.skip("needs OpenBLAS")
    library = controllers[0]
    for name in ("dynlib", "check_symbols", "filepath", "threading_layer"):
        assert hasattr(library, name), f"threadpoolctl's OpenBLASController.{name} has gone."
    handle = library.dynlib
    assert isinstance(handle, ctypes.CDLL), "LibController.dynlib is no longer a ctypes.CDLL."
    getter_name = next((name for name in library.check_symbols if hasattr(handle, name)), "")
    assert "_get_num_threads" in getter_name, "OpenBLASController.check_symbols has changed."
    setter_name = getter_name.replace("_get_", "_set_")
    assert hasattr(handle, setter_name), f"OpenBLAS has no {setter_name}."
    if library.threading_layer == "openmp":
        return

    requested_counts = []
    monkeypatch.setattr(handle, getter_name, lambda: 17)
    monkeypatch.setattr(handle, setter_name, requested_counts.append)
    (other,) = (each for each in list_controllers() if each.filepath == library.filepath)
    assert other.dynlib is handle, "threadpoolctl's controllers no longer share their dynlib."
    assert other.get_num_threads() == 17, f"get_num_threads no longer calls dynlib.{getter_name}."
    with ThreadpoolController().select(filepath=library.filepath).limit(limits=1):
        assert requested_counts == [1], f"A limit no longer calls dynlib.{setter_name}."
