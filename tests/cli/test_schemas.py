"""The shipped schemas. `Tc.json` holds every command's document against its own as well."""

import json
import zipfile

import pytest
from jsonschema import Draft202012Validator, ValidationError

from tests.schemas import registry, validate
from tests.support import ROOT
from toolchain.cli.main import COMMANDS, main
from toolchain.schemas.generate import schema_files


def test_the_schemas_are_those_of_the_types():
    stored = {file.name: file.read_bytes() for file in (ROOT / "toolchain" / "schemas").glob("*.json")}
    assert stored == schema_files(), "run `python -m toolchain.schemas`"


def test_every_json_option_has_a_schema():
    def has_json(command):
        parts = getattr(command, "commands", {}).values()
        return any("--json" in option.opts for option in command.params) or any(map(has_json, parts))

    with_json = {name for name in COMMANDS if has_json(main.get_command(None, name))}
    assert {name.removesuffix(".schema.json") for name in registry()} == with_json | {"manifest", "common"}
    for name in registry():
        Draft202012Validator.check_schema(registry().contents(name))


def test_manifests_of_today_and_of_the_first_format(net):
    for path in (net, ROOT / "tests" / "artifact" / "format1.tc"):
        with zipfile.ZipFile(path) as archive:
            manifest = validate("manifest", json.loads(archive.read("manifest.json")))
    with pytest.raises(ValidationError):
        validate("manifest", manifest | {"launches": [manifest["launches"][0] | {"handle": 0}]})
    with pytest.raises(AssertionError, match=r"manifest\.launches\.colour"):
        validate("manifest", manifest | {"launches": [manifest["launches"][0] | {"colour": 0}]})


@pytest.mark.parametrize("command", [["ops", "relu"], ["cache"]])
def test_commands_that_take_no_artifact(tc, command):
    assert tc.json(*command)
