"""CUPTI's PC sampling: where the warps of the running kernels are, and what they wait for."""

import ctypes
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from toolchain.errors import RunError

_RECORDS = 4096  # instructions that one call hands over
_NAME_BYTES = 128
_OLDEST_VERSION = 22  # CUDA 12.4, from which on a record has the size of `_Record`
_REASON_PREFIX = "smsp__pcsamp_warps_issue_stalled_"
_SAMPLING_PERIOD, _STALL_REASONS, _SCRATCH_BYTES, _HARDWARE_BYTES, _MODE, _START_STOP, _BUFFER = 1, 2, 3, 4, 5, 6, 8
_CONTINUOUS = 1
_NO_PRIVILEGES = (35, 40)


class Stall(NamedTuple):
    cubin: int  # its CRC
    offset: int  # from the kernel's first instruction
    reason: str  # such as "long_scoreboard", or "selected" for a warp that is issuing


class _Reason(ctypes.Structure):  # CUpti_PCSamplingStallReason
    _fields_ = (("index", ctypes.c_uint32), ("samples", ctypes.c_uint32))


class _Record(ctypes.Structure):  # CUpti_PCSamplingPCData
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("cubin", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("function", ctypes.c_uint64),
        ("function_name", ctypes.c_void_p),
        ("reason_count", ctypes.c_size_t),
        ("reasons", ctypes.POINTER(_Reason)),
        ("correlation", ctypes.c_uint32),
    )


class _Data(ctypes.Structure):  # CUpti_PCSamplingData
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("samples", ctypes.c_uint64),
        ("dropped", ctypes.c_uint64),
        ("count", ctypes.c_size_t),
        ("remaining", ctypes.c_size_t),
        ("range", ctypes.c_uint64),
        ("records", ctypes.POINTER(_Record)),
        ("library_samples", ctypes.c_uint64),
        ("overflowed", ctypes.c_uint8),
    )


def _words(*values: int) -> ctypes.Array[ctypes.c_uint64]:
    return (ctypes.c_uint64 * len(values))(*values)


def _candidates(newest: int) -> Iterator[str]:
    """Yields the places of libcupti: the system's, NVIDIA's Python packages, a CUDA toolkit, and Triton's copy."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")

    def installed(pattern: str) -> list[str]:
        return [str(found) for folder in sys.path for found in sorted(Path(folder).glob(pattern))]

    for major in range(newest, 11, -1):
        name = f"libcupti.so.{major}"
        yield name
        yield from installed(f"nvidia/*/lib/{name}")
        yield from (str(toolkit / folder / name) for folder in ("lib64", "extras/CUPTI/lib64"))
        yield from installed(f"triton/backends/nvidia/lib/cupti*/{name}")


class Cupti:
    """Opens $TC_CUPTI, or else the newest libcupti for a driver of that major release. Every failure is a RunError."""

    def __init__(self, cuda_major: int) -> None:
        chosen = os.environ.get("TC_CUPTI")
        for name in [chosen] if chosen else _candidates(cuda_major):
            with suppress(OSError, AttributeError):
                self._library, version = ctypes.CDLL(name), ctypes.c_uint32()
                if not self._library.cuptiGetVersion(ctypes.byref(version)) and version.value >= _OLDEST_VERSION:
                    return
        raise RunError(
            f"TC_CUPTI names {chosen}, which is no libcupti of CUDA 12.4 or newer"
            if chosen
            else "there is no libcupti of CUDA 12.4 or newer: install nvidia-cuda-cupti, or name one with TC_CUPTI"
        )

    def call(self, name: str, *fields: int) -> list[int]:
        """Calls a function that takes a structure of 64-bit fields, after its own size. Returns their new values."""
        parameters = _words(8 + 8 * len(fields), *fields)
        if status := getattr(self._library, name)(parameters):
            if status in _NO_PRIVILEGES:
                raise RunError("the driver lets only administrators read the GPU's performance counters")
            text = ctypes.c_char_p()
            self._library.cuptiGetResultString(status, ctypes.byref(text))
            hint = "; another profiler may be using the GPU's counters" if name == "cuptiPCSamplingStart" else ""
            raise RunError(f"{name} failed: {(text.value or b'unknown error').decode(errors='replace')}{hint}")
        return parameters[1:]

    def crc(self, cubin: bytes) -> int:
        """Returns the number by which samples name this cubin."""
        image = ctypes.create_string_buffer(cubin)
        return self.call("cuptiGetCubinCrc", len(cubin), ctypes.addressof(image), 0)[-1]


class PcSampler:
    """Samples a CUDA context until it is closed. CUPTI writes to this object's memory for that long.

    Each multiprocessor samples one warp every 2**`period` cycles.
    """

    def __init__(self, cupti: Cupti, context: int, period: int) -> None:
        self._cupti, self._context = cupti, context
        self.stalls: Counter[Stall] = Counter()
        self.library_samples = 0  # in NVIDIA's own kernels, whose instructions CUPTI does not list
        self._call("Enable")
        self._reasons = self._reason_names()
        self._counts = (_Reason * len(self._reasons) * _RECORDS)()
        self._records = (_Record * _RECORDS)(*(_Record(ctypes.sizeof(_Record), reasons=row) for row in self._counts))
        self._data = _Data(ctypes.sizeof(_Data), _RECORDS, records=self._records)
        self._indices = (ctypes.c_uint32 * len(self._reasons))(*self._reasons)
        self._configure(
            (_STALL_REASONS, len(self._indices), ctypes.addressof(self._indices)),
            (_SAMPLING_PERIOD, period, 0),
            (_HARDWARE_BYTES, 128 << 20, 0),
            (_SCRATCH_BYTES, 16 << 20, 0),
            (_BUFFER, ctypes.addressof(self._data), 0),
            (_START_STOP, 1, 0),
            (_MODE, _CONTINUOUS, 0),
        )

    def close(self) -> None:
        with suppress(RunError):  # it fails after an earlier call has, whose error says more
            self._call("Disable")

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Adds the samples of the kernels that run in the block, which must wait for them."""
        self._call("Start")
        try:
            yield
        finally:
            self._call("Stop")
        self._take()  # stopping may have filled the buffer
        while True:
            self._call("GetData", ctypes.addressof(self._data))
            if not self._take() and not self._data.remaining:
                return

    def _call(self, action: str, *fields: int) -> None:
        self._cupti.call(f"cuptiPCSampling{action}", 0, self._context, *fields)

    def _configure(self, *settings: tuple[int, int, int]) -> None:
        # Each is a CUpti_PCSamplingConfigurationInfo: its type and its status in one word, and then three of data.
        infos = _words(*(word for setting in settings for word in (*setting, 0)))
        self._call("SetConfigurationAttribute", len(settings), ctypes.addressof(infos))

    def _reason_names(self) -> dict[int, str]:
        count = ctypes.c_size_t()
        self._call("GetNumStallReasons", ctypes.addressof(count))
        indices, names = (ctypes.c_uint32 * count.value)(), (ctypes.c_char * _NAME_BYTES * count.value)()
        pointers = _words(*map(ctypes.addressof, names))
        self._call("GetStallReasons", count.value, ctypes.addressof(indices), ctypes.addressof(pointers))
        named = {index: name.value.decode() for index, name in zip(indices, names)}
        return {k: name.removeprefix(_REASON_PREFIX) for k, name in named.items() if name.startswith(_REASON_PREFIX)}

    def _take(self) -> int:
        """Empties the buffer, and returns how many instructions it held."""
        data, count = self._data, self._data.count
        for record in self._records[:count]:
            for reason in record.reasons[: record.reason_count]:
                self.stalls[Stall(record.cubin, record.offset, self._reasons.get(reason.index, ""))] += reason.samples
        self.library_samples += data.library_samples
        data.count = data.library_samples = 0
        return count
