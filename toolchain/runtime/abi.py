"""native/tc_model.h in ctypes, and loading a model's library."""

import _ctypes
import atexit
import ctypes
import hashlib
import os
import tempfile
from contextlib import ExitStack
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path

from toolchain.artifact import members
from toolchain.artifact.atomic import replacing
from toolchain.artifact.elements import ELEMENTS

ABI_VERSION = 4
MAX_RANK = 16
DYNAMIC = -1

CREATE_COPY_WEIGHTS = 1
CREATE_NO_CUDA_GRAPHS = 2
CREATE_NO_CHECKSUM = 4
RUN_WAIT = 1

DTYPE_CODES = {name: element.abi_code for name, element in ELEMENTS.items()}
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}


class Status(IntEnum):
    OK = 0
    USAGE = 1
    INPUT = 2
    ASSERTION = 3
    INDEX = 4
    CALLBACK = 5
    MEMORY = 6
    WEIGHTS = 7
    DEVICE = 8
    STOPPED = 9


class Error(ctypes.Structure):
    _fields_ = (
        ("status", c_int32),
        ("handle", c_int32),
        ("key", c_char_p),
        ("node", c_char_p),
        ("message", ctypes.c_char * 1000),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_int64),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


class NamedTensor(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("tensor", Tensor))


class ModelInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("arch", c_char_p),
        ("inputs", c_void_p),
        ("outputs", c_void_p),
        ("launch_keys", POINTER(c_char_p)),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("launch_count", c_int32),
        ("needs_fallback", c_int32),
        ("weight_bytes", c_int64),
        ("state_bytes", c_int64),
        ("weights_crc32", c_int64),
        ("optional_input_count", c_int32),
        ("optional_output_count", c_int32),
        ("name", c_char_p),
        ("function_count", c_int32),
        ("state_count", c_int32),
        ("states", c_void_p),
        ("weights", c_void_p),
        ("weight_count", c_int32),
        ("is_replaceable", c_int32),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("key", c_char_p),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("handle", c_int32),
        ("reserved", c_int32),
        ("grid", c_int64 * 3),
        ("stream", c_void_p),
        ("integers", POINTER(c_int64)),
        ("integer_count", c_int64),
    )


class FallbackCall(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("key", c_char_p),
        ("call", c_char_p),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("stream", c_void_p),
    )


Fallback = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(FallbackCall), c_void_p, c_size_t)
Profiler = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p, c_int64, c_double)
LaunchBegin = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(Launch))
LaunchEnd = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Launch), c_void_p)
ShouldStop = ctypes.CFUNCTYPE(c_int32, c_void_p)


class CreateOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("weights_path", c_char_p),
        ("weights_offset", c_int64),
        ("threads", c_int32),
        ("device_index", c_int32),
        ("flags", c_uint64),
        ("fallback", Fallback),
        ("fallback_user", c_void_p),
    )


class RunOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("stream", c_void_p),
        ("flags", c_uint64),
        ("profiler", Profiler),
        ("profiler_user", c_void_p),
        ("launch_begin", LaunchBegin),
        ("launch_end", LaunchEnd),
        ("launch_user", c_void_p),
        ("should_stop", ShouldStop),
        ("should_stop_user", c_void_p),
    )


# The calls that run are left out: their callers pass ready-made ctypes objects, which spares all conversions.
_SIGNATURES = {
    "tc_model_describe": (POINTER(ModelInfo), []),
    "tc_model_layout": (c_int32, [c_void_p, c_int32, c_void_p, c_void_p, c_int32, c_void_p]),
    "tc_model_create": (c_int32, [c_void_p, c_void_p, c_void_p]),
    "tc_model_destroy": (None, [c_void_p]),
    "tc_model_wait": (c_int32, [c_void_p, c_void_p]),
    "tc_model_reset": (c_int32, [c_void_p, c_void_p]),
    "tc_model_threads": (c_int32, [c_void_p]),
    "tc_model_timing_method": (c_char_p, [c_void_p]),
    "tc_model_allocate": (c_int32, [c_void_p, c_int64, c_void_p, c_void_p]),
    "tc_model_free": (None, [c_void_p, c_void_p]),
    "tc_model_upload": (c_int32, [c_void_p, c_void_p, c_void_p, c_int64, c_void_p]),
    "tc_model_download": (c_int32, [c_void_p, c_void_p, c_void_p, c_int64, c_void_p]),
}


_SIGNATURES_SINCE_3 = {
    "tc_model_layout_function": (c_int32, [c_int32, c_void_p, c_int32, c_void_p, c_void_p, c_int32, c_void_p]),
    "tc_model_create_instance": (c_int32, [c_void_p, c_void_p, c_void_p, c_void_p]),
    "tc_model_read_state": (c_int32, [c_void_p, c_void_p, c_int32, c_void_p]),
    "tc_model_write_state": (c_int32, [c_void_p, c_void_p, c_int32, c_void_p]),
    "tc_model_seed": (c_int32, [c_void_p, c_uint64, c_void_p]),
    "tc_model_load_weights": (c_int32, [c_void_p, c_void_p, c_int32, c_void_p]),
    "tc_model_prepare_block": (c_int32, [c_int32, c_void_p, c_int32, c_void_p, c_void_p]),
}


def load_image(image: bytes, debug_file: bytes = b"") -> ctypes.CDLL:
    """Loads a library from its bytes, under a path that this process has never seen. Raises OSError.

    `dlopen` answers a path that it knows with the library that it loaded from there before. A debugger that is
    attached finds `debug_file` beside it.
    """
    try:
        return _open_from_file(image, debug_file)
    except OSError:  # no temporary folder, or one that forbids running code
        return _open_from_memory(image)


def open_library(image: bytes, debug_file: bytes = b"") -> ctypes.CDLL:
    """Loads a model's library, and declares its functions."""
    library = (_open_for_perf if "PERF_BUILDID_DIR" in os.environ else load_image)(image, debug_file)
    return _declared(library)


def reopen_library(library: ctypes.CDLL) -> ctypes.CDLL:
    """Returns one more reference to a loaded library, to be closed on its own."""
    return _declared(ctypes.CDLL(library._name, os.RTLD_NOLOAD))


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, (result, arguments) in (
        _SIGNATURES | (_SIGNATURES_SINCE_3 if library.tc_abi_version() >= 3 else {})
    ).items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def close_library(library: ctypes.CDLL) -> None:
    _ctypes.dlclose(library._handle)  # type: ignore[attr-defined,unused-ignore]


def _open_for_perf(image: bytes, debug_file: bytes) -> ctypes.CDLL:
    """Loads from a file that stays, since `perf` reads names and lines after the process has ended.

    `perf record` tells the program that it starts where its own cache of libraries is.
    """
    folder = Path(os.environ["PERF_BUILDID_DIR"], "tc", hashlib.sha256(image).hexdigest()[:24]).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in ((folder / members.LIBRARY, image), (folder / members.DEBUG_FILE, debug_file)):
            if data and not (path.exists() and path.read_bytes() == data):
                with replacing(path) as file:
                    file.write(data)
        return ctypes.CDLL(str(folder / members.LIBRARY))
    except OSError:  # the folder cannot be written
        return load_image(image, debug_file)


def _open_from_file(image: bytes, debug_file: bytes) -> ctypes.CDLL:
    with ExitStack() as removal:
        folder = removal.enter_context(tempfile.TemporaryDirectory(prefix=f"tc-model-{os.urandom(8).hex()}-"))
        if b"\nTracerPid:\t0\n" not in Path("/proc/self/status").read_bytes():  # a debugger reads the files later too
            atexit.register(removal.pop_all().close)
        Path(folder, members.LIBRARY).write_bytes(image)
        if debug_file:
            Path(folder, members.DEBUG_FILE).write_bytes(debug_file)
        return ctypes.CDLL(os.path.join(folder, members.LIBRARY))


def _open_from_memory(image: bytes) -> ctypes.CDLL:
    with open(os.memfd_create("tc-model"), "wb") as file:
        file.write(image)
        file.flush()
        # Descriptor numbers are reused, so the path is made unique by how it is spelt.
        spelling = "".join("./" if byte & 1 else "/" for byte in os.urandom(64))
        return ctypes.CDLL(f"/proc/self/fd/{spelling}{file.fileno()}")
