"""Holds a document against one of the JSON Schemas that ship with the package."""

import json
from functools import cache
from importlib import resources

from jsonschema import Draft202012Validator
from referencing import Registry, Resource


@cache
def registry():
    files = [file for file in resources.files("toolchain.schemas").iterdir() if file.name.endswith(".schema.json")]
    return Registry().with_resources(
        (file.name, Resource.from_contents(json.loads(file.read_text()))) for file in files
    )


def validate(name, document):
    """The schemas leave room for later fields. Today's must all be described."""
    schema = {"$ref": f"{name}.schema.json"}
    Draft202012Validator(schema, registry=registry()).validate(document)
    unknown = set(_undescribed(document, [(schema, registry().resolver())], name))
    assert not unknown, f"toolchain/schemas does not describe {sorted(unknown)}"
    return document


def _parts(schema, resolver):
    yield schema, resolver
    if "$ref" in schema:
        found = resolver.lookup(schema["$ref"])
        yield from _parts(found.contents, found.resolver)
    for option in schema.get("anyOf", ()):
        yield from _parts(option, resolver)


def _undescribed(value, schemas, path):
    if not isinstance(value, list | dict):
        return
    parts = [part for schema in schemas for part in _parts(*schema)]
    if isinstance(value, list):
        if inner := [(schema["items"], resolver) for schema, resolver in parts if schema.get("items")]:
            for item in value:
                yield from _undescribed(item, inner, path)
        return
    for key, item in value.items():
        found = [(s.get("properties", {}).get(key, s.get("additionalProperties")), r) for s, r in parts]
        if inner := [pair for pair in found if pair[0] is not None]:
            yield from _undescribed(item, inner, f"{path}.{key}")
        else:
            yield f"{path}.{key}"
