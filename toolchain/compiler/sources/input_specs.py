"""The `--input`, `--dynamic` and `--dtype` options: their syntax, and what they do to a model's example."""

import difflib
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

from toolchain.compiler.export.examples import resized
from toolchain.errors import BuildError

_DTYPE_ALIASES = MappingProxyType(
    {"fp16": "float16", "f16": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32"}
    | {"fp64": "float64", "f64": "float64", "i64": "int64", "i32": "int32", "u8": "uint8"}
)


def is_convertible(dtype: torch.dtype) -> bool:
    """Whether `--dtype` converts tensors of this type, and to it. float8 holds a quantiser's codes."""
    return dtype.is_floating_point and dtype.itemsize > 1


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_DTYPE_ALIASES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise BuildError(f"{text!r} is not a dtype; use a name such as float32, bfloat16, int64 or bool")
    return dtype


@dataclass(frozen=True)
class InputSpec:
    input: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @staticmethod
    def parse(text: str) -> "InputSpec":
        match = re.fullmatch(r"([\w.]+)=[(\[]?(\d+(?:[xX,\u00d7]\d+)*)?,?[)\]]?(?::([\w.]+))?", "".join(text.split()))
        if not match:
            raise BuildError(f"--input {text}: expected NAME=SHAPE[:DTYPE], for example input_ids=1x128:int64")
        shape = tuple(map(int, re.findall(r"\d+", match[2] or "")))
        return InputSpec(match[1], shape, parse_dtype(match[3]) if match[3] else None)


@dataclass(frozen=True)
class DynamicSpec:
    input: str
    dim: int
    name: str
    limits: tuple[int, int | None] | None  # None takes the range from another use of the name

    @staticmethod
    def parse(text: str) -> "DynamicSpec":
        match = re.fullmatch(r"([\w.]+):(-?\d+)=([A-Za-z_]\w*)(?::(\d*)\.\.(\d*))?", "".join(text.split()))
        if not match:
            raise BuildError(
                f"--dynamic {text}: expected INPUT:DIM=NAME[:MIN..MAX], for example input_ids:1=seq:1..512"
            )
        limits = None if match[4] is None else (int(match[4] or 1), int(match[5]) if match[5] else None)
        if limits and limits[1] is not None and limits[1] <= limits[0]:
            raise BuildError(f"--dynamic {text}: the maximum must exceed the minimum; fix one size with --input")
        return DynamicSpec(match[1], int(match[2]), match[3], limits)


def unknown_input(option: str, name: str, known: Iterable[str]) -> BuildError:
    names = list(known)
    near = difflib.get_close_matches(name, names, 1)
    hint = f"did you mean {near[0]}?" if near else f"its inputs are {', '.join(names) or 'none'}"
    return BuildError(f"{option}: the model has no input named {name}; {hint}")


def example_for(spec: InputSpec, old: object) -> torch.Tensor:
    """Returns a tensor that fits `spec`. Integers and masks reuse the `old` values, which the model accepts."""
    like = old if isinstance(old, torch.Tensor) else torch.empty(0)
    dtype = spec.dtype or like.dtype
    is_mask = "mask" in spec.input
    if (dtype.is_floating_point or dtype.is_complex) and not is_mask:
        return torch.randn(spec.shape, generator=torch.Generator().manual_seed(0)).to(like.device, dtype)
    if like.numel() and like.dim() == len(spec.shape):
        return resized(like, spec.shape).to(dtype)
    return torch.full(spec.shape, 1 if is_mask else 0, dtype=dtype, device=like.device)


@dataclass(frozen=True)
class Example:
    """A module with the arguments of one call."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> dict[str, Any]:
        """Returns the arguments' leaves, by the names that the artifact gives them."""
        names: list[str] = []
        for p in inspect.signature(self.module.forward).parameters.values():
            names += [f"{p.name}_{k}" for k in range(len(self.args))] if p.kind is p.VAR_POSITIONAL else [p.name]
        if len(names) < len(self.args):
            raise BuildError(f"the example has {len(self.args)} arguments, but the model's forward takes {len(names)}")
        paths, _ = pytree.tree_flatten_with_path(dict(zip(names, self.args)) | self.kwargs)
        return {".".join(str(key).strip("[]'.") for key in path): leaf for path, leaf in paths}

    def with_leaves(self, changed: Mapping[str, object]) -> "Example":
        values = [changed.get(name, leaf) for name, leaf in self.leaves().items()]
        args, kwargs = pytree.tree_unflatten(values, pytree.tree_structure((self.args, self.kwargs)))
        return replace(self, args=args, kwargs=kwargs)

    def with_inputs(self, specs: Sequence[InputSpec]) -> "Example":
        """Applies `--input`. An input that the example lacks is added, by position where it comes next."""
        leaves = self.leaves()
        example = self.with_leaves({s.input: example_for(s, leaves[s.input]) for s in specs if s.input in leaves})
        parameters = inspect.signature(self.module.forward).parameters
        named = [name for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        added = {spec.input: example_for(spec, None) for spec in specs if spec.input not in leaves}
        for name in added:
            if name not in named or any(leaf.startswith(f"{name}.") for leaf in leaves):
                raise unknown_input("--input", name, dict.fromkeys([*leaves, *named]))
        args = list(example.args)
        for p in list(parameters.values())[len(args) :]:
            if p.name not in added or p.kind is p.KEYWORD_ONLY:
                break
            args.append(added.pop(p.name))
        return Example(self.module, tuple(args), example.kwargs | added)

    def with_dtype(self, dtype: torch.dtype) -> "Example":
        floats = {n: x for n, x in self.leaves().items() if isinstance(x, torch.Tensor) and is_convertible(x.dtype)}
        return self.with_leaves({name: x.to(dtype) for name, x in floats.items()})

    def with_dynamic(self, specs: Sequence[DynamicSpec]) -> tuple["Example", ShapesCollection]:
        """Applies `--dynamic`. Dimensions of one name get one size, inside their range."""
        leaves = {name: x for name, x in self.leaves().items() if isinstance(x, torch.Tensor)}
        dims: dict[str, tuple[object, int]] = {}
        chosen: dict[str, dict[int, str]] = {}
        for spec in specs:
            if spec.input not in leaves:
                raise unknown_input("--dynamic", spec.input, leaves)
            shape = leaves[spec.input].shape
            if not -len(shape) <= spec.dim < len(shape):
                raise BuildError(f"--dynamic: {spec.input} has shape {list(shape)}, so it has no dimension {spec.dim}")
            if chosen.setdefault(spec.input, {}).setdefault(spec.dim % len(shape), spec.name) != spec.name:
                raise BuildError(f"--dynamic: dimension {spec.dim} of {spec.input} is given two names")
            if spec.name not in dims:
                ranges = {other.limits for other in specs if other.name == spec.name and other.limits}
                if len(ranges) > 1:
                    raise BuildError(f"--dynamic: {spec.name} is given different ranges; one is enough")
                lo, hi = ranges.pop() if ranges else (1, None)
                size = max(shape[spec.dim], lo)
                dims[spec.name] = Dim(spec.name, min=lo, max=hi), size if hi is None else min(size, hi)
        shapes, changed = ShapesCollection(), {}
        for name, named in chosen.items():
            sizes = [dims[named[d]][1] if d in named else extent for d, extent in enumerate(leaves[name].shape)]
            changed[name] = resized(leaves[name], sizes).clone()
            shapes[changed[name]] = {d: dims[dim_name][0] for d, dim_name in named.items()}
        return self.with_leaves(changed), shapes
