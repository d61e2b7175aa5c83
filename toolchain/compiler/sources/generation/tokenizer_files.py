"""A tokenizer and its chat template, as members of an artifact."""

import warnings
from typing import Any

from toolchain.artifact import members
from toolchain.artifact.members import ChatTemplate
from toolchain.compiler.sources.huggingface.repository import Repository
from toolchain.compiler.sources.huggingface.tokenizer_inputs import load_tokenizer
from toolchain.errors import BuildError
from toolchain.trace.record.json_io import encode


def source_tokenizer(source: object) -> bytes | None:
    """Returns the tokenizer.json of an `hf:` SOURCE that has one."""
    if not (isinstance(source, str) and source.startswith("hf:")):
        return None
    tokenizer = load_tokenizer(Repository.parse(source.removeprefix("hf:")), "It takes no text.")
    return tokenizer_files(tokenizer).get(members.TOKENIZER)


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    if tokenizer is None:
        return {}
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        if not hasattr(tokenizer, "special_tokens_map"):
            raise BuildError(f"a tokenizer is one of transformers or of tokenizers, not a {type(tokenizer).__name__}")
        warnings.warn(
            f"the tokenizers library cannot run a {type(tokenizer).__name__}, so the artifact takes only token ids",
            stacklevel=1,
        )
        return {}
    files = {members.TOKENIZER: backend.to_str().encode()}
    template = getattr(tokenizer, "chat_template", None)
    if isinstance(template := template.get("default") if isinstance(template, dict) else template, str):
        special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        files[members.CHAT_TEMPLATE] = encode(ChatTemplate(template, special))
    return files
