"""A CUDA driver for machines with no GPU, so that the real wrapper and runtime can be tested there.

Its "cubins" are Triton source, which it runs in the interpreter; its device memory is the host's. It is as strict as
the real one about handles and the current context, and it notes the name of every call.
"""

import ctypes
import itertools
import json
import re
import subprocess
import threading
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from tests.cuda.interpreter import Interpreter
from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.triton.compile.cubins import Cubin

_CALLS = re.findall(r"X\((\w+), (cu\w+)", (native.RUNTIME_FOLDER / "cuda/driver.h").read_text())
_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
_CONTEXT = 7
_HELPERS = {"tc_empty": {"signature": []}, "tc_stamp": {"signature": ["to"]}, "tc_probe": {"signature": [], "warps": 8}}
_NEED_NO_CONTEXT = re.compile("init|version|error_text|.*device.*|.*_context")
EVENT_MICROSECONDS, EMPTY_MICROSECONDS, KERNEL_MICROSECONDS = 2.0, 1.0, 5.0
OUT_OF_MEMORY = 2


def sources_as_cubins(requests, progress, lenient=False):
    """Replaces `compile_cubins`."""

    def image(request):
        text = json.dumps(asdict(request))
        return cache.get_or_make("fake-cubins", cache.content_key(text), ".json", lambda path: path.write_text(text))

    return [Cubin(image(request), 32 * request.warps, 0, 32, 0, 0, "13.4") for request in requests]


def _put(address, value, kind=ctypes.c_int64):
    kind.from_address(address).value = value


def _get(address, kind=ctypes.c_int64):
    return kind.from_address(address).value


@dataclass
class _Graph:
    nodes: dict = field(
        default_factory=dict
    )  # handle: an event's handle, a list of copies, or (kernel, grid, arguments)
    edges: list = field(default_factory=list)


class FakeDriver:
    def __init__(self, folder: Path):
        self.path = folder / "libfakecuda.so"
        parameters = ", ".join(f"long a{i}" for i in range(5))
        source = 'extern "C" { int (*handler)(int, long*);\n' + "".join(
            f"int {symbol}({parameters}) {{ long a[] = {{a0, a1, a2, a3, a4}}; return handler({k}, a); }}\n"
            for k, (_, symbol) in enumerate(_CALLS)
        )
        command = [*native.find_compiler(), "-shared", "-fPIC", "-x", "c++", "-", "-o", self.path]
        subprocess.run(command, input=source + "}", text=True, check=True)
        self._library, self._handler = ctypes.CDLL(str(self.path)), _HANDLER(self._dispatch)
        ctypes.c_void_p.in_dll(self._library, "handler").value = ctypes.cast(self._handler, ctypes.c_void_p).value
        self._interpreter, self._handles, self._contexts = Interpreter(), itertools.count(100), threading.local()
        self._clock, self._text = 0.0, ctypes.create_string_buffer(b"a simulated failure")
        self.objects, self.memory, self._captures = {}, {}, {}
        self.reset()

    def reset(self):
        self.capability, self.capturing, self.refusing = 90, False, {}
        self.version, self.calls, self.faults = 13000, [], []
        self.function_attributes, self.launch_settings = [], []

    def _dispatch(self, number, arguments):
        name = _CALLS[number][0]
        self.calls.append(name)
        try:
            assert _NEED_NO_CONTEXT.fullmatch(name) or getattr(self._contexts, "depth", 0), "no current context"
            if name in self.refusing:
                return self.refusing[name]
            if method := getattr(self, "_" + name, None):
                method(*arguments[: method.__code__.co_argcount - 1])
            elif name.startswith(("destroy_", "unload_")):
                del self.objects[arguments[0]]
            return 0
        except Exception as fault:
            self.faults.append(fault)
            return 999

    def _new(self, out, thing=None):
        handle = next(self._handles)
        self.objects[handle] = thing
        _put(out, handle)

    def _error_text(self, _, out):
        _put(out, ctypes.addressof(self._text))

    def _version(self, out):
        _put(out, self.version, ctypes.c_int)

    def _device_count(self, out):
        _put(out, 1, ctypes.c_int)

    def _get_device(self, out):
        _put(out, 0, ctypes.c_int)

    def _device_name(self, out):
        ctypes.memmove(out, b"Simulated\0", 10)

    def _device_attribute(self, out, which):
        known = {16: 8, 75: self.capability // 10, 76: self.capability % 10, 81: 1 << 17, 97: 1 << 17}
        _put(out, known[which & 0xFFFF], ctypes.c_int)

    def _retain_context(self, out):
        _put(out, _CONTEXT)

    def _current_context(self, out):
        _put(out, _CONTEXT if getattr(self._contexts, "depth", 0) else 0)

    def _push_context(self):
        self._contexts.depth = getattr(self._contexts, "depth", 0) + 1

    def _pop_context(self):
        self._contexts.depth -= 1

    def _load_module(self, out, image):
        text = ctypes.string_at(image).decode()
        self._new(out, json.loads(text) if text[0] == "{" else None)

    def _get_function(self, out, module, name):
        name = ctypes.string_at(name).decode()
        assert name == self.objects[module]["entry"] if self.objects[module] else name in _HELPERS
        _put(out, module if self.objects[module] else list(_HELPERS).index(name))

    def _allocate(self, out, size):
        block = np.full(size + 260, 255, np.uint8)  # reads as NaN, so that unwritten results show
        address = -(-block.ctypes.data // 256) * 256
        self.memory[address] = (block, -(-size // 4) * 4)
        _put(out, address)

    def _free(self, address):
        del self.memory[address]

    _allocate_host, _free_host = _allocate, _free

    def _map_host(self, out, address):
        _put(out, address)

    def _upload(self, to, source, size, stream):
        copy = partial(ctypes.memmove, to, source, size)
        self._captures[stream].append(copy) if stream in self._captures else copy()

    _download = _upload

    def _begin_capture(self, stream):
        """Only copies can be captured."""
        self._captures[stream] = []

    def _end_capture(self, stream, out):
        self._new(out, self._captures.pop(stream))

    def _fill(self, to, value, size):
        ctypes.memset(to, value & 255, size)

    def _create_stream(self, out):
        self._new(out)

    _create_event = _create_stream

    def _is_capturing(self, _, out):
        _put(out, self.capturing, ctypes.c_int)

    def _record_event(self, event):
        self._clock += EVENT_MICROSECONDS
        self.objects[event] = self._clock

    def _elapsed_milliseconds(self, out, start, stop):
        _put(out, (self.objects[stop] - self.objects[start]) / 1e3, ctypes.c_float)

    def _call(self, function, shape, arguments):
        kernel = self.objects[function] if function >= len(_HELPERS) else list(_HELPERS.values())[function]
        values = [_get(_get(arguments + 8 * k)) for k in range(len(kernel["signature"]))]
        assert _get(shape + 12, ctypes.c_uint) == (32 * kernel["warps"] if "warps" in kernel else 1)
        return kernel, tuple(_get(shape + 4 * d, ctypes.c_uint) for d in range(3)), values

    def _node_call(self, params):
        return self._call(_get(params), params + 8, _get(params + 40))

    def _run(self, kernel, grid, values):
        self._clock += KERNEL_MICROSECONDS if "module" in kernel else EMPTY_MICROSECONDS
        if "module" in kernel:
            regions = [(address, size) for address, (_, size) in self.memory.items()]
            self._interpreter.run(
                kernel["module"], kernel["entry"], kernel["signature"], grid, values, regions, kernel["warps"]
            )
        elif values:
            _put(values[0], round(1e3 * self._clock))

    def _set_function_attribute(self, function, which, value):
        self.function_attributes.append((which & 0xFFFF, ctypes.c_int(value).value))

    def _launch(self, config, function, arguments):
        """Notes the shared memory, the stream and the attributes, each an id with its value."""
        attributes = [_get(config + 40) + 72 * k for k in range(_get(config + 48, ctypes.c_uint))]
        listed = [(_get(at, ctypes.c_int), _get(at + 8, ctypes.c_int)) for at in attributes]
        self.launch_settings.append((_get(config + 24, ctypes.c_uint), _get(config + 32), listed))
        self._run(*self._call(function, config, arguments))

    def _create_graph(self, out):
        self._new(out, _Graph())

    def _add_node(self, out, graph, after, count, node):
        handle = next(self._handles)
        self.objects[graph].nodes[handle] = node
        self.objects[graph].edges += [(_get(after + 8 * k), handle) for k in range(count)]
        _put(out, handle)

    def _add_kernel(self, out, graph, after, count, params):
        self._add_node(out, graph, after, count, self._node_call(params))

    _add_event = _add_node

    def _add_child(self, out, graph, after, count, child):
        self._add_node(out, graph, after, count, self.objects[child])

    def _patch_child(self, executable, node, child):
        self.objects[executable][node] = self.objects[child]

    def _add_edges(self, graph, before, after, data):
        nodes = self.objects[graph].nodes
        if _get(data + 2, ctypes.c_ubyte):
            assert "    wait_for_inputs()" in nodes[_get(after)][0]["module"], "it would race with the launch ahead"
        self.objects[graph].edges.append((_get(before), _get(after)))

    def _instantiate(self, out, graph):
        graph = self.objects[graph]
        assert graph.edges == list(itertools.pairwise(graph.nodes)), "the nodes are not one chain"
        self._new(out, dict(graph.nodes))

    def _patch_kernel(self, executable, node, params):
        assert node in self.objects[executable]
        self.objects[executable][node] = self._node_call(params)

    def _launch_graph(self, executable):
        for node in self.objects[executable].values():
            if isinstance(node, list):
                for copy in node:
                    copy()
            else:
                self._record_event(node) if isinstance(node, int) else self._run(*node)
