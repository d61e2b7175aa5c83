"""The names of the files inside an artifact."""

import msgspec

MANIFEST = "manifest.json"
LIBRARY = "model.so"
DEBUG_FILE = "model.debug"
HEADER = "tc_model.h"
WEIGHTS = "weights.bin"
WEIGHT_TABLE = "weights.json"
EXAMPLES = "example_inputs.safetensors"
PROVENANCE = "provenance.json"
BUFFERS = "buffers.json"
ADDRESSES = "addresses.json"
INSTRUCTIONS = "instructions.json"
PROBE = "probe.so"
SOURCES = "sources"
WRAPPER = f"{SOURCES}/wrapper.cpp"
RECIPES = f"{SOURCES}/recipes.json.gz"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.json"
STATISTICS = "calibration.safetensors"
CHECKSUMS = "checksums.json"


def examples_of(function: int) -> str:
    """Returns the member that holds the example inputs of the function of that number."""
    return f"example_inputs.{function}.safetensors" if function else EXAMPLES


def is_examples(name: str) -> bool:
    return name.startswith("example_inputs.")


class Checksum(msgspec.Struct, frozen=True):
    """What checksums.json holds for each other member."""

    bytes: int
    crc32: int


class ChatTemplate(msgspec.Struct, frozen=True):
    """What chat_template.json holds."""

    template: str  # in Jinja
    special_tokens: dict[str, str]  # variables of the template, such as bos_token
