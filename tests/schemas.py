"""Holds a document against one of the JSON Schemas that ship with the package."""

import json
from importlib import resources

from jsonschema import Draft202012Validator


def load(name):
    return json.loads((resources.files("toolchain") / "schemas" / f"{name}.schema.json").read_text())


def validate(name, document):
    schema = load(name)
    Draft202012Validator.check_schema(schema)
    Draft202012Validator(schema).validate(document)
    return document
