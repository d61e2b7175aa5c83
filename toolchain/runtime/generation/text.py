"""Between text and tokens, with the tokenizer and the chat template that an artifact holds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import msgspec

from toolchain.artifact import members
from toolchain.artifact.members import ChatTemplate
from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError, InputError

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


@contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"text needs the package {error.name}: pip install 'toolchain[text]'. Token ids need none"
        ) from error


class Text:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact

    @cached_property
    def _tokenizer(self) -> Any:
        if members.TOKENIZER not in self._artifact.members:
            raise InputError(f"{self._artifact.path} has no tokenizer, since its model came with none: give token ids")
        with _needing_extra():
            from tokenizers import Tokenizer
        data = self._artifact.read(members.TOKENIZER)
        try:
            tokenizer = Tokenizer.from_buffer(data)
        except Exception as error:  # the library raises plain Exception
            raise ArtifactError(f"the tokenizer of {self._artifact.path} cannot be read: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def is_available(self) -> bool:
        try:
            return self._tokenizer is not None
        except InputError:
            return False

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}: save it as UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def longest_token(self) -> int:
        """Returns the most characters that one token stands for."""
        return max(map(len, self._tokenizer.get_vocab()), default=1)

    def chat(self, messages: Sequence[Mapping[str, object]]) -> str:
        """Returns a conversation as the model expects it, up to where its answer starts."""
        if members.CHAT_TEMPLATE not in self._artifact.members:
            raise InputError(f"{self._artifact.path} has no chat template: its model continues plain text")
        try:
            stored = msgspec.json.decode(self._artifact.read(members.CHAT_TEMPLATE), type=ChatTemplate)
        except msgspec.DecodeError as error:
            raise ArtifactError(f"the chat template of {self._artifact.path} is malformed: {error}") from error
        environment = _sandbox()
        try:
            template = environment.from_string(stored.template)
            given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
            return template.render({**stored.special_tokens, **given})
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template of {self._artifact.path} failed: {error}") from error


class TextStream:
    """Turns the tokens of one text, as they come, into pieces that add up to it."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._tokens: list[int] = []
        self._shown = 0  # how many of the tokens have been given out

    def add(self, token: int) -> str:
        self._tokens.append(token)
        piece = self.rest()
        if piece.endswith(_UNFINISHED) or not piece:
            return ""
        # A token's text may depend on those before it. This piece's stay, since they start with a whole character.
        self._tokens = self._tokens[self._shown :]
        self._shown = len(self._tokens)
        return piece

    def rest(self) -> str:
        return self._text.decode(self._tokens)[len(self._text.decode(self._tokens[: self._shown])) :]


def _sandbox() -> Any:
    """Returns a Jinja environment with what transformers gives to chat templates, and no way to reach Python."""
    with _needing_extra():
        from jinja2 import TemplateError, ext, sandbox

    class GenerationTag(ext.Extension):
        """`{% generation %}` marks the assistant's words for training. Here it stands for its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": lambda f: datetime.now().strftime(f)}
    return environment
