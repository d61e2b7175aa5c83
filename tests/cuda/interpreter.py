"""Runs the shipped Triton source in Triton's interpreter, and mends the interpreter's gaps in this one place.

It lacks libdevice and inline assembly, gets bfloat16 rounding and products wrong, cannot take a run-time loop bound
under NumPy 2.4, broadcasts a scalar condition as an integer, and reduces one element at a time. On top of that, every
access here is checked against the known buffers.
"""

import contextlib
import functools
import hashlib
import linecache
import types
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter as ti
from triton.runtime.jit import JITFunction

from tests.cuda import ptx
from tests.cuda.simulated_gluon import FLOAT8, Gluon
from toolchain.compiler.codegen.triton.compile.worker import source_of

_BUILDER = ti.InterpreterBuilder


def _tensor(data, dtype, scalar):
    return tl.tensor(ti.TensorHandle(data, dtype), dtype if scalar else tl.block_type(dtype, list(data.shape)))


class _Libdevice:
    def __getattr__(self, name):
        def call(*args):
            data = [a.handle.data for a in args]
            if name in ("sinpi", "cospi"):
                angle = data[0].astype(np.float64) * np.pi
                return _tensor(getattr(np, name[:3])(angle).astype(data[0].dtype), args[0].dtype, False)
            result = getattr(np, name)(*data) if hasattr(np, name) else getattr(torch, name)(*map(torch.tensor, data))
            return _tensor(np.asarray(result), args[0].dtype, not any(a.type.is_block() for a in args))

        return call


def _from_bfloat16(handle):
    """Widens float8 too."""
    if handle.dtype.name in FLOAT8:
        return ti.TensorHandle(torch.tensor(handle.data).view(FLOAT8[handle.dtype.name]).float().numpy(), tl.float32)
    if handle.dtype != tl.bfloat16:
        return handle
    return ti.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(self, source, target, *_):
    data = _from_bfloat16(source).data
    if narrow := FLOAT8.get(target.scalar.name):  # a GPU's conversion saturates
        largest = torch.finfo(narrow).max
        data = torch.tensor(data.astype(np.float32)).clamp(-largest, largest).to(narrow).view(torch.uint8).numpy()
    if target.scalar == tl.bfloat16:
        data = torch.tensor(data.astype(np.float32)).bfloat16().view(torch.uint16).numpy()
    return ti.TensorHandle(data.astype(ti._get_np_dtype(target)), target.scalar)


def _dot(self, a, b, total, *_):
    a, b = (_from_bfloat16(x).data.astype(total.data.dtype) for x in (a, b))
    return ti.TensorHandle(a @ b + total.data, total.dtype.scalar)


def _assembly(regions, text, constraints, args, dtype, _is_pure, pack):
    """Waiting for the launch ahead needs nothing, since launches here run one after another."""
    if text.startswith("ex2.approx.ftz.f32"):
        result = np.exp2(args[0].handle.data)
        return _tensor(np.where(result < 2.0**-126, np.float32(0), result), dtype, not args[0].type.is_block())
    if text.startswith("cvt.rn.bf16x2.f32"):
        result = torch.tensor(args[0].handle.data).bfloat16().float().view(torch.int32).numpy()
        return _tensor(result, dtype, not args[0].type.is_block())
    if "f16x2" in (text := getattr(text, "value", text)):
        types = dtype if isinstance(dtype, tuple) else (dtype,)
        inputs = np.broadcast_arrays(*(arg.handle.data for arg in args))
        outputs = ptx.evaluate(text, inputs, list(map(ti._get_np_dtype, types)), pack)
        results = tuple(_tensor(data, kind, False) for data, kind in zip(outputs, types))
        return results if isinstance(dtype, tuple) else results[0]
    if "prefetch" in text:
        address, count = (int(arg.handle.data.item()) for arg in args)
        assert count <= 0 or address % 16 == count % 16 == 0
        assert count <= 0 or any(start <= address <= start + length - count for start, length in regions)
        return None
    assert text.startswith("griddepcontrol"), text


def _splat(self, block, scalar):
    return ti.TensorHandle(np.full(block.shape, scalar.data.item(), scalar.data.dtype), scalar.dtype.scalar)


def _combine(op, inputs, left, right):
    tensors = [_tensor(data, x.dtype, False) for side in (left, right) for data, x in zip(side, inputs)]
    result = op.combine_fn(*tensors)
    return [r.handle.data for r in (result if isinstance(result, tuple) else (result,))]


def _tree_reduce(op, inputs):
    inputs_1d, axis = op.unravel(inputs, op.axis)
    parts = [x.handle.data for x in inputs_1d]
    while parts[0].shape[axis] > 1:
        parts = _combine(op, inputs, *zip(*(np.split(part, 2, axis) for part in parts)))
    return [op.to_tensor(part if op.keep_dims else part.squeeze(axis), x.dtype) for part, x in zip(parts, inputs)]


def _doubling_scan(op, inputs):
    data, step = np.moveaxis(inputs[0].handle.data, op.axis, 0).copy(), 1
    while step < len(data):
        combined = _combine(op, inputs, [np.roll(data, step, 0)], [data])[0]
        data[step:], step = combined[step:], 2 * step
    return [op.to_tensor(np.moveaxis(data, 0, op.axis), inputs[0].dtype)]


def _range(*bounds, **_):
    numbers = [int(b.handle.data.item()) if isinstance(b, tl.tensor) else b for b in bounds]
    return (_tensor(np.array([i], np.int32), tl.int32, True) for i in range(*numbers))


def _checked(method, mask_position, regions):
    def access(self, *args, **kwargs):
        pointers = next(a for a in args if isinstance(a, ti.TensorHandle))
        addresses = pointers.data
        if mask_position is not None:
            addresses = addresses[np.broadcast_to(args[mask_position].data, addresses.shape)]
        size = pointers.get_element_ty().primitive_bitwidth // 8
        if addresses.size:
            first, end = int(addresses.min()), int(addresses.max()) + size
            assert any(start <= first and end <= start + length for start, length in regions), "out of bounds"
        return method(self, *args, **kwargs)

    return access


def _check_types(kernel, signature, warps):
    """Runs the front end of Triton's compiler, which refuses some things that the interpreter lets pass."""
    target = GPUTarget("cuda", 90, 32)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({"sanitize_overflow": False, "enable_fp_fusion": False, "num_warps": warps})
    ir.load_dialects(context)
    backend.load_dialects(context)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    source_of(kernel, dict(signature)).make_ir(target, options, *helpers, context)


class Interpreter:
    def __init__(self):
        self._modules = {}
        self._functions = {}

    def run(self, text, entry, signature, grid, arguments, regions, warps=4):
        """`arguments` are integers, addresses included. `regions` lists the (address, bytes) that may be touched."""
        module = self._load(text, entry, signature, warps)
        kernel = module[entry]
        gluon = Gluon(regions)
        if kernel.is_gluon():
            module.update(gluon.names)
        with self._mended(kernel, regions), np.errstate(all="ignore"):
            values = [_argument(kind, value) for (_, kind), value in zip(signature, arguments, strict=True)]
            grid = (grid, 1, 1) if isinstance(grid, int) else grid
            ti.interpreter_builder.set_grid_dim(*grid)
            for program in reversed(list(np.ndindex(grid))):  # a GPU promises no order, so the obvious one is avoided
                ti.interpreter_builder.set_grid_idx(*program)
                kernel(*values)
                gluon.end_program()

    def _load(self, text, entry, signature, warps):
        if text not in self._modules:
            name = f"<kernel {hashlib.sha256(text.encode()).hexdigest()}>"
            linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
            module = types.ModuleType("kernel").__dict__
            exec(compile(text, name, "exec"), module)
            self._modules[text] = module
            _check_types(module[entry], signature, warps)
            module.update(libdevice=_Libdevice(), range=_range)
        return self._modules[text]

    def _call(self, function, *args, **kwargs):
        if function.fn not in self._functions:
            self._functions[function.fn] = ti.FunctionRewriter(function.fn).rewrite_ast()
        return self._functions[function.fn](*args, **kwargs)

    @contextlib.contextmanager
    def _mended(self, kernel, regions):
        checks = {"create_masked_load": 1, "create_masked_store": 2, "create_atomic_rmw": 3, "create_atomic_cas": None}
        patches = [
            (JITFunction, "__call__", lambda function, *args, **kwargs: self._call(function, *args, **kwargs)),
            (_BUILDER, "cast_impl", _cast),
            (_BUILDER, "create_fp_to_fp", _cast),
            (_BUILDER, "create_dot", _dot),
            (_BUILDER, "create_splat", _splat),
            (ti.ReduceOps, "generic_reduce", _tree_reduce),
            (ti.ScanOps, "generic_scan", _doubling_scan),
            (ti.interpreter_builder, "options", ti.InterpreterOptions(sanitize_overflow=False)),
            (tl, "range", _range),
            (tl, "inline_asm_elementwise", functools.partial(_assembly, regions)),
            *((_BUILDER, name, _checked(getattr(_BUILDER, name), at, regions)) for name, at in checks.items()),
        ]
        with contextlib.ExitStack() as stack:
            for function in (kernel, triton.language.standard.sort):  # the second sees `tl.core`
                stack.callback(ti._patch_lang(function.fn).restore)
            for owner, name, replacement in patches:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            yield


def _argument(kind, value):
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(
        ti.TensorHandle(np.array([value % 2**64], np.uint64).astype(ti._get_np_dtype(dtype)), dtype), dtype
    )
