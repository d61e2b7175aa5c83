"""Derives the JSON Schemas from the documents' types. A field's description is the comment that follows it."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import msgspec.inspect

from toolchain.artifact.manifest import Manifest
from toolchain.tools.build import BuildResult
from toolchain.tools.builds import Inspection
from toolchain.tools.cache import CacheContents
from toolchain.tools.check import CheckResult
from toolchain.tools.diff import DiffResult
from toolchain.tools.doctor import DoctorResult
from toolchain.tools.generate import GenerateResult
from toolchain.tools.ops import OperatorList
from toolchain.tools.provenance import ProvenanceResult
from toolchain.tools.repro.result import ReproResult
from toolchain.tools.verify.result import VerifyResult
from toolchain.tools.weights import Replacement, WeightList
from toolchain.trace.inductor.summary import ForeignInspection
from toolchain.trace.profile.document import Profile, Timing
from toolchain.trace.record.json_io import encode_indented

Schema = dict[str, Any]

# The types that each document may have.
DOCUMENTS: dict[str, tuple[type, ...]] = {
    "manifest": (Manifest,),
    "build": (BuildResult,),
    "run": (Profile, Timing),
    "generate": (GenerateResult,),
    "inspect": (Inspection, ForeignInspection),
    "provenance": (ProvenanceResult,),
    "verify": (VerifyResult,),
    "diff": (DiffResult,),
    "check": (CheckResult,),
    "repro": (ReproResult,),
    "weights": (WeightList, Replacement),
    "ops": (OperatorList,),
    "cache": (CacheContents,),
    "doctor": (DoctorResult,),
}

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_COMMON = "common.schema.json"
_COMMENTED_FIELD = re.compile(r"^    (\w+): .*?  # (?!type: )(.*)$", re.MULTILINE)


def schema_files() -> dict[str, bytes]:
    """Returns the text of each file, by name. What several documents use is defined in common.schema.json."""
    definitions = {name: _definitions(types) for name, types in DOCUMENTS.items()}
    uses = Counter(type_name for own in definitions.values() for type_name in own)
    shared = {
        type_name: schema for own in definitions.values() for type_name, schema in own.items() if uses[type_name] > 1
    }
    title = "Parts that tc's documents share. Every object may gain fields in a later release."
    files = {_COMMON: _text({"$schema": _DIALECT, "title": title, "$defs": dict(sorted(shared.items()))})}
    for name, types in DOCUMENTS.items():
        own = {type_name: schema for type_name, schema in definitions[name].items() if type_name not in shared}
        schema: Schema = {
            "$schema": _DIALECT,
            "title": "manifest.json of a tc artifact" if name == "manifest" else f"tc {name} --json",
        }
        if len(types) == 1:
            root = own.pop(types[0].__name__)
            schema |= {key: value for key, value in root.items() if key != "title"}
        else:
            schema |= {"type": "object", "anyOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in types]}
        if name == "run":  # a profile that is malformed must not pass as a plain timing
            schema["dependentSchemas"] = {"profile_version": {"$ref": f"#/$defs/{Profile.__name__}"}}
        if own:
            schema["$defs"] = own
        text = _text(schema)
        for type_name in shared:
            text = text.replace(f'"#/$defs/{type_name}"'.encode(), f'"{_COMMON}#/$defs/{type_name}"'.encode())
        files[f"{name}.schema.json"] = text
    return files


def _text(schema: Schema) -> bytes:
    return encode_indented(schema) + b"\n"


def _definitions(types: tuple[type, ...]) -> dict[str, Schema]:
    """Returns the schema of these types and of every class in them, by the name of the class."""
    _, definitions = msgspec.json.schema_components(types)
    seen: set[type] = set()
    for info in msgspec.inspect.multi_type_info(types):
        for kind in _classes(info, seen):
            properties = definitions[kind.__name__]["properties"]
            for field, comment in _field_comments(kind).items():
                if field in properties:
                    properties[field] = {**properties[field], "description": comment}
    return definitions


def _classes(info: object, seen: set[type]) -> Iterator[type]:
    """Yields each class with named fields that is reachable from a description made by `msgspec.inspect`."""
    if isinstance(info, msgspec.inspect.StructType | msgspec.inspect.DataclassType | msgspec.inspect.TypedDictType):
        if info.cls in seen:
            return
        seen.add(info.cls)
        yield info.cls
    if isinstance(info, msgspec.Struct):
        info = msgspec.structs.astuple(info)
    if isinstance(info, tuple):
        for part in info:
            yield from _classes(part, seen)


def _field_comments(kind: type) -> dict[str, str]:
    comments: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("toolchain."):
            comments.update(_COMMENTED_FIELD.findall(inspect.getsource(base)))
    return comments
