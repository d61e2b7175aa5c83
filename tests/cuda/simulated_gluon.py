"""The part of Gluon that the specialised kernels use, for Triton's interpreter, which has none of it.

Layouts are ignored. Each partition is a thread, and runs until it must wait. What is asynchronous on a GPU happens as
late as it may: a copy arrives when it is waited for, and a product reads its operands when it is waited for. So
a missing wait or an early release gives a wrong result, and a deadlock is an error.
"""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as ti

_NAN_BYTE = 0xFF
FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def _number(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(getattr(x, "value", x))


def _tensor(data, dtype):
    return tl.tensor(ti.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _widened(x):
    data, dtype = (x.data, x.dtype) if isinstance(x, _Memory) else (x.handle.data, x.dtype)
    if dtype.name in FLOAT8:
        return torch.tensor(data).view(FLOAT8[dtype.name]).float().numpy()
    if dtype == tl.bfloat16:
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float32 if dtype.is_floating() else np.int32)


def _in_tf32(x):
    return (np.ascontiguousarray(_widened(x)).view(np.int32) & -8192).view(np.float32)


def _sums(data):
    return _tensor(data, tl.float32 if data.dtype == np.float32 else tl.int32)


class _Barrier:
    def __init__(self, count):
        self.count = self.pending = count
        self.phase, self.bytes, self.copies = 0, 0, []

    def arrive(self):
        assert self.pending, "too many arrivals"
        self.pending -= 1

    def has_passed(self, phase):
        if self.phase % 2 == phase and self.pending == 0 and self.bytes == sum(to.nbytes for to, _ in self.copies):
            for to, box in self.copies:
                to[...] = box
            self.phase, self.pending, self.bytes, self.copies = self.phase + 1, self.count, 0, []
        return self.phase % 2 != phase


class _Memory:
    """A view of shared memory."""

    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape, self.layout = data, dtype, list(data.shape), "a layout"

    def index(self, k):
        assert 0 <= _number(k) < len(self.data)
        return _Memory(self.data[_number(k)], self.dtype)

    def slice(self, start, length):
        return _Memory(self.data[_number(start) : _number(start) + length], self.dtype)

    def reshape(self, shape):
        return _Memory(self.data.reshape(shape), self.dtype)

    def permute(self, order):
        return _Memory(self.data.transpose(order), self.dtype)

    def store(self, value):
        self.data[...] = value.handle.data

    def load(self, _layout):
        return _tensor(self.data.copy(), self.dtype)


class _Product:
    def __init__(self, compute):
        self.compute, self.result = compute, None

    def finish(self):
        if self.result is None:
            self.result = self.compute()
        return self.result


class _Descriptor:
    def __init__(self, base, sizes, strides, box, _layout):
        self.address, self.box = _number(base), box
        self.size = base.dtype.element_ty.primitive_bitwidth // 8
        self.sizes, self.strides = [list(map(_number, numbers)) for numbers in (sizes, strides)]
        assert self.address % 16 == 0 and len(box) <= 5 and max(box) <= 256 and min(self.sizes) > 0
        assert all(0 < self.size * stride < 2**40 and self.size * stride % 16 == 0 for stride in self.strides[:-1])

    def read(self, place, regions):
        """Returns the bits of a box."""
        size, bits = self.size, np.dtype(f"u{self.size}")
        points = np.ix_(*(_number(start) + np.arange(count) for start, count in zip(place, self.box, strict=True)))
        assert size * _number(place[-1]) % 16 == 0
        inside = sum((point < 0) | (point >= count) for point, count in zip(points, self.sizes)) == 0
        addresses = (self.address + size * sum(point * stride for point, stride in zip(points, self.strides)))[inside]
        box = np.zeros(self.box, bits)
        if addresses.size:
            first, end = int(addresses.min()), int(addresses.max()) + size
            assert any(start <= first and end <= start + length for start, length in regions), "out of bounds"
            box[inside] = np.frombuffer(ctypes.string_at(first, end - first), bits)[(addresses - first) // size]
        return box


class Gluon:
    """`names` has what a kernel's module imports."""

    def __init__(self, regions):
        self._regions, self._barriers, self._own = regions, {}, threading.local()
        self._changed, self._waiting, self._alive, self._failure = threading.Condition(), {}, 0, None
        layouts = ["NVMMADistributedLayout", "DistributedLinearLayout", "NVMMASharedLayout", "SwizzledSharedLayout"]
        layouts += ["BlockedLayout", "SliceLayout", "DotOperandLayout"]
        gl = SimpleNamespace(
            **{name: lambda *_: "a layout" for name in layouts},
            constexpr=tl.constexpr,
            static_range=range,
            allocate_shared_memory=self._allocate,
            arange=lambda start, stop, _layout: tl.arange(start, stop),
            full=lambda shape, value, dtype, _layout=None: tl.full(shape, value, dtype),
            convert_layout=lambda x, *_, **__: x,
            warp_specialize=self._start,
            **{
                name: lambda *args, name=name: getattr(tl, name)(*args)
                for name in ("max", "min", "sum", "split", "broadcast")
            },
        )
        hopper = SimpleNamespace(
            async_copy=SimpleNamespace(commit_group=self._commit_copies, wait_group=self._wait_for_copies),
            mma_v2=lambda a, b, total, _precision=None: _sums(_in_tf32(a) @ _in_tf32(b) + total.handle.data),
            fence_async_shared=lambda: None,
            warpgroup_mma_init=lambda total: total,
            warpgroup_mma=self._multiply,
            warpgroup_mma_wait=self._wait_for_products,
        )
        mbarrier = SimpleNamespace(
            MBarrierLayout=lambda: "a layout",
            init=lambda at, count: self._barriers.update({at.data.ctypes.data: _Barrier(count)}),
            expect=self._expect,
            arrive=lambda at, pred=True: _number(pred) and self._barrier(at).arrive(),
            wait=lambda at, phase: self._wait(lambda: self._barrier(at).has_passed(_number(phase))),
        )
        tma = SimpleNamespace(make_tensor_descriptor=_Descriptor)
        self.names = {"gl": gl, "hopper": hopper, "mbarrier": mbarrier, "tma": tma, "bulk_load": self._load}
        self.names["reinterpret"] = lambda memory, _dtype, shape, _layout: memory.reshape(shape)
        self.names["async_load"] = self._copy
        self._own.products, self._copies = [], [[]]  # the copies are in groups, of which the last is open

    @staticmethod
    def _allocate(dtype, shape, _layout):
        data = np.empty(shape, ti._get_np_dtype(dtype))
        data.view(np.uint8).fill(_NAN_BYTE)
        return _Memory(data, dtype)

    def _barrier(self, at):
        return self._barriers[at.data.ctypes.data]

    def _expect(self, at, size):
        self._barrier(at).bytes += size
        self._barrier(at).arrive()

    def _load(self, descriptor, place, at, to):
        bits = to.data.view(f"u{descriptor.size}")
        bits.view(np.uint8).fill(_NAN_BYTE)
        self._barrier(at).copies.append((bits, descriptor.read(place, self._regions)))

    def _copy(self, to, pointers, mask=None):
        data = (tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)).handle.data
        to.data.view(np.uint8).fill(_NAN_BYTE)
        self._copies[-1].append((to.data, data))

    def _commit_copies(self):
        self._copies.append([])

    def _wait_for_copies(self, left):
        while len(self._copies) - 1 > left:
            for to, data in self._copies.pop(0):
                to[...] = data

    def end_program(self):
        assert not any(self._copies), "a copy was never waited for"

    def _multiply(self, a, b, total, use_acc=True, is_async=False):
        assert is_async

        def compute():
            before = total.finish() if isinstance(total, _Product) else total.handle.data
            return _widened(a) @ _widened(b) + (before if use_acc else 0)

        self._own.products.append(_Product(compute))
        return self._own.products[-1]

    def _wait_for_products(self, left, values):
        while len(self._own.products) > left:
            self._own.products.pop(0).finish()
        done = [_sums(x.result) if getattr(x, "result", None) is not None else x for x in values]
        return done if len(done) > 1 else done[0]

    def _wait(self, is_ready):
        """The calling thread holds the lock, and so is the only one that runs."""
        self._waiting[threading.get_ident()] = is_ready
        while not is_ready():
            if len(self._waiting) == self._alive and not any(ready() for ready in self._waiting.values()):
                raise self._failure or AssertionError("deadlock")
            self._changed.notify_all()
            self._changed.wait()
        del self._waiting[threading.get_ident()]

    def _start(self, calls, _warps, _registers):
        def run(function, arguments):
            with self._changed, np.errstate(all="ignore"):
                self._own.products = []
                try:
                    function(*arguments)
                    assert not self._own.products, "a product was never waited for"
                except Exception as failure:
                    self._failure = self._failure or failure
                self._alive -= 1
                self._waiting.pop(threading.get_ident(), None)
                self._changed.notify_all()

        self._alive, threads = len(calls), [threading.Thread(target=run, args=call) for call in calls]
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)
        if self._failure:
            raise self._failure
        assert not any(barrier.copies for barrier in self._barriers.values()), "a box was never waited for"
