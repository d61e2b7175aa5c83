"""Finds launches and nodes from whatever a user has in hand: a key, a kernel, a node, a module or a source line."""

import fnmatch
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from toolchain.errors import QueryError
from toolchain.trace.record.origins import Frame, PreGradNode
from toolchain.trace.record.record import LaunchRecord, Provenance

QueryKind = Literal["key", "kernel", "pre", "post", "module", "line"]


@dataclass(frozen=True)
class Answer:
    kinds: tuple[QueryKind, ...]  # each way in which the query matched: "relu" may be a node and a module
    launches: tuple[LaunchRecord, ...]  # in run order
    nodes: tuple[PreGradNode, ...]  # the pre-grad nodes asked about, whether or not they have a launch
    post_grad: tuple[str, ...]  # the post-grad nodes asked about by name


@dataclass(frozen=True)
class _Match:
    keys: set[str]
    nodes: set[str]
    post_grad: frozenset[str] = frozenset()


def answer(record: Provenance, query: str) -> Answer:
    """Returns all that the query can mean, unless it starts with a kind, as in `module:relu`."""
    text = query.strip()
    kinds = [kind for kind in _MATCHERS if text.startswith(f"{kind}:")]
    if kinds:
        text = text.partition(":")[2]
    matches = {kind: match for kind in kinds or _MATCHERS if (match := _MATCHERS[kind](record, text))}
    if "key" in matches and not any(f"{node.module}.".startswith(f"{text}.") for node in record.pre_grad.values()):
        matches = {"key": matches["key"]}  # 5 is a handle, not the end of `layers.5`
    if not matches:
        asked = query.strip() if text.isdecimal() else text  # `module:5` is a `text:N` too
        near = "".join(f"\n  {suggestion}" for suggestion in suggestions(record, asked))
        hint = f"Did you mean:{near}" if near else "`tc inspect` lists the launches with their modules and lines."
        raise QueryError(f"no launch, kernel, node, module or source line matches {query!r}. {hint}")
    keys = set().union(*(match.keys for match in matches.values()))
    nodes = set().union(*(match.nodes for match in matches.values()))
    post_grad = matches["post"].post_grad if "post" in matches else frozenset()
    return Answer(
        tuple(matches),
        tuple(launch for launch in record.launches if launch.key in keys),
        tuple(node for node in record.pre_grad.values() if node.name in nodes),
        tuple(name for name in record.post_grad if name in post_grad),
    )


def keys_of(record: Provenance, pre_grad_node: str) -> list[str]:
    """Returns the launches that compute a node, or read through it if it is a view."""
    return record.pre_to_keys.get(pre_grad_node, [])


class ConsumerIndex:
    """Finds the launches that use a value which no launch computes, such as a folded constant."""

    def __init__(self, record: Provenance) -> None:
        self._record = record

    @cached_property
    def _users(self) -> dict[str, list[str]]:
        """The post-grad nodes that take each node as an operand, from the printed graph."""
        users: dict[str, list[str]] = {}
        lines = self._record.post_grad_text.split("\n")
        for name, number in self._record.post_grad_lines.items():
            call = lines[number].partition(" = ")[2].partition("  # ")[0].partition(";  ")[0]
            for operand in re.findall(r"(?:\(|, |\[)(\w+)(?=[,)\]])", call):
                users.setdefault(operand, []).append(name)
        return users

    def launches_reading(self, post_grad_nodes: Iterable[str]) -> list[str]:
        """Returns their keys in run order. The search goes on through nodes that have no launch, such as views."""
        seen, keys = set(post_grad_nodes), set[str]()
        waiting = list(seen)
        while waiting:
            name = waiting.pop()
            keys.update(self._record.post_to_keys.get(name, ()))
            if name not in self._record.post_to_keys:
                unseen = [user for user in self._users.get(name, ()) if user not in seen]
                seen.update(unseen)
                waiting += unseen
        return [launch.key for launch in self._record.launches if launch.key in keys]


def _matching(pattern: str, names: Iterable[str]) -> set[str]:
    """Returns the names that match a glob. Only `*` and `?` are wildcards, since names may hold brackets."""
    glob = re.compile(fnmatch.translate(pattern.replace("[", "[[]")))
    return set(filter(glob.match, names))


def _of_launches(launches: Iterable[LaunchRecord]) -> _Match | None:
    keys = {launch.key for launch in launches}
    return _Match(keys, set()) if keys else None


def _of_nodes(record: Provenance, names: set[str]) -> _Match | None:
    return _Match({key for name in names for key in keys_of(record, name)}, names) if names else None


def _by_key(record: Provenance, text: str) -> _Match | None:
    return _of_launches(one for one in record.launches if text in (one.key, str(one.handle), f":{one.handle}"))


def _by_kernel(record: Provenance, text: str) -> _Match | None:
    names = _matching(text, {launch.name for launch in record.launches})
    return _of_launches(launch for launch in record.launches if launch.name in names)


def _by_pre_grad(record: Provenance, text: str) -> _Match | None:
    return _of_nodes(record, _matching(text, record.pre_grad))


def _by_post_grad(record: Provenance, text: str) -> _Match | None:
    names = _matching(text, record.post_grad)
    keys = {key for name in names for key in record.post_to_keys.get(name, ())}
    origins = {origin for name in names for origin in record.post_grad[name].origins}
    return _Match(keys, origins, frozenset(names)) if names else None


def _by_module(record: Provenance, text: str) -> _Match | None:
    """Matches a module with its submodules. A path that names nothing from the root may start further down."""
    # With a dot after each path, the glob `a.*` matches `a` and all below it, but not `ab`.
    known = {f"{node.module}.": node.module for node in record.pre_grad.values() if node.module or node.module_type}
    dotted = re.sub(r"\[([0-9]+|\*)\]", r".\1", text.removeprefix("self."))  # from `self.layers[0]`
    paths = {""} if text in ("", "(root)") else set()
    for pattern in (f"{text}.*", f"{dotted}.*", f"*.{text}.*", f"*.{dotted}.*"):
        if not paths:
            paths = {known[path] for path in _matching(pattern, known)}
    nodes = {node.name for node in record.pre_grad.values() if node.module in paths}
    if not (nodes and known):
        return None
    return _Match({launch.key for launch in record.launches if paths.intersection(record.modules(launch))}, nodes)


def _by_line(record: Provenance, text: str) -> _Match | None:
    """Matches any frame of a stack, so the line that calls a helper finds the helper's work."""
    file, first, last = text, 0, math.inf
    if found := re.fullmatch(r"(.+):([0-9]{1,9})(?:-([0-9]{1,9}))?", text):
        file, first, last = found[1], int(found[2]), int(found[3] or found[2])
    files = files_named(record, file)
    if not files:
        return None

    def is_asked(stack: tuple[Frame, ...]) -> bool:
        return any(frame.file in files and first <= frame.line <= last for frame in stack)

    nodes = {node.name for node in record.pre_grad.values() if is_asked(node.stack)}
    keys = {key for name in nodes for key in keys_of(record, name)}
    keys |= {launch.key for launch in record.launches if any(map(is_asked, launch.stacks))}
    return _Match(keys, nodes) if keys or nodes else None


_MATCHERS: dict[QueryKind, Callable[[Provenance, str], _Match | None]] = {
    "key": _by_key,
    "kernel": _by_kernel,
    "pre": _by_pre_grad,
    "post": _by_post_grad,
    "module": _by_module,
    "line": _by_line,
}


def _split_line(text: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.+):(\d{1,9})", text)
    return (found[1], int(found[2])) if found else (text, None)


def files_named(record: Provenance, name: str) -> set[str]:
    """Returns the recorded files whose path is `name`, or ends with it."""
    if "\0" in name:
        return set()
    known = {frame.file for frame in record.frames}
    here = os.path.realpath(name)
    exact = {file for file in known if os.path.isabs(file) and os.path.realpath(file) == here}
    tail = "/" + os.path.normpath(name).lstrip("/")
    return exact or {file for file in known if f"/{file}".endswith(tail) or here.endswith(f"/{file}")}


def suggestions(record: Provenance, text: str, count: int = 5) -> list[str]:
    """Returns queries that would match, nearest to `text` first.

    Kernel names change from build to build more often than handles do, so launch N leads for any `text:N`.
    """
    number = _split_line(text)[1]
    same_handle = [launch.key for launch in record.launches if launch.handle == number]
    return list(dict.fromkeys(same_handle + _similar_queries(record, text, count)))[:count]


def _similar_queries(record: Provenance, text: str, count: int) -> list[str]:
    import difflib

    name, number = _split_line(text)
    if number is not None and (files := files_named(record, name)):
        lines = {frame.line for frame in record.frames if frame.file in files}
        return [f"{name}:{line}" for line in sorted(lines, key=lambda line: (abs(line - number), line))[:count]]
    if number is None and text.isdecimal():
        return [launch.key for launch in record.launches[-count:]]
    if number is None:
        candidates = {launch.name for launch in record.launches} | record.pre_grad.keys() | record.post_grad.keys()
        for path in {node.module for node in record.pre_grad.values()}:
            parts = path.split(".")
            candidates.update(".".join(parts[: end + 1]) for end in range(len(parts)))
        similar = difflib.get_close_matches(text, sorted(candidates), count)
        containing = sorted((one for one in candidates if text and text in one), key=lambda one: (len(one), one))
        return list(dict.fromkeys(similar + containing))[:count]
    if name.endswith(".py"):
        known = sorted({os.path.basename(frame.file) for frame in record.frames})
        return difflib.get_close_matches(os.path.basename(name), known, count, cutoff=0)
    by_distance = sorted(record.launches, key=lambda launch: abs(launch.handle - number))
    same_kernel = [launch.key for launch in by_distance if launch.name == name]
    similar = difflib.get_close_matches(text, [launch.key for launch in record.launches], count, cutoff=0.4)
    return same_kernel[:2] + similar
