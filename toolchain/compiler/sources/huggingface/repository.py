"""The files of a model, on the hub or in a folder."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import orjson
import torch

from toolchain.errors import BuildError

Settings = dict[str, Any]  # the object in a JSON file


@dataclass(frozen=True)
class Repository:
    name: str  # ORG/NAME, or a folder
    revision: str | None = None
    subfolder: str = ""

    @staticmethod
    def parse(text: str) -> "Repository":
        """`text` is what follows `hf:`."""
        if not text:
            raise BuildError("hf: must be followed by a model's name, as in hf:ORG/NAME")
        folder = Path(text).expanduser()  # the shell leaves the ~ of hf:~ alone
        if (folder / "config.json").is_file() or (folder / "modules.json").is_file():
            return Repository(str(folder))
        name, separator, revision = text.partition("@")
        if separator and not (name and revision):
            raise BuildError(f"hf:{text}: expected NAME@REVISION, with a branch, a tag or a commit")
        if separator and Path(name).expanduser().is_dir():
            raise BuildError(f"hf:{text}: {name} is a folder, and only a model on the hub has revisions")
        if name.startswith((".", "/", "~")) or folder.is_dir():  # no name on the hub starts so
            raise BuildError(f"hf:{folder} is not a folder with a config.json, as save_pretrained writes")
        return Repository(name, revision or None)

    def __str__(self) -> str:
        return f"hf:{self.name}@{self.revision}" if self.revision else f"hf:{self.name}"

    def inside(self, subfolder: str) -> "Repository":
        path = PurePosixPath(subfolder)
        if path.is_absolute() or ".." in path.parts:
            raise BuildError(f"{self} names the folder {subfolder!r}, which is outside the model")
        return replace(self, subfolder="/".join(path.parts))

    @property
    def options(self) -> Settings:
        """The keywords for transformers' `from_pretrained`. Code that comes with a model is never run."""
        return {"revision": self.revision, "subfolder": self.subfolder, "trust_remote_code": False}

    def find(self, file: str) -> Path | None:
        """Returns the file's path on this machine, downloading it if need be, or None if the model lacks it."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        if Path(self.name).is_dir():
            path = Path(self.name, self.subfolder, file)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, file, subfolder=self.subfolder, revision=self.revision))
        except EntryNotFoundError:
            return None

    def read_json(self, file: str) -> Any:
        """Returns what a JSON file holds, or None if the model has no such file."""
        if (path := self.find(file)) is None:
            return None
        try:
            return orjson.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise BuildError(f"{self}: {PurePosixPath(self.subfolder, file)} is not valid JSON: {error}") from error

    def settings(self, file: str) -> Settings:
        """Returns the object in a JSON file. It is empty if the model has no such file."""
        found = self.read_json(file)
        if not isinstance(found, dict | None):
            raise BuildError(f"{self}: {PurePosixPath(self.subfolder, file)} does not hold a JSON object")
        return found or {}

    def weights(self) -> dict[str, torch.Tensor]:
        """Returns the tensors of a checkpoint that is a single file."""
        from safetensors.torch import load_file

        if path := self.find("model.safetensors"):
            return load_file(path)
        if path := self.find("pytorch_model.bin"):
            return torch.load(path, "cpu", weights_only=True)
        raise BuildError(f"{self} has no {PurePosixPath(self.subfolder, 'model.safetensors')}")

    def weight_names(self) -> list[str]:
        """Returns the names in the checkpoint, as they were saved."""
        from safetensors import safe_open

        if path := self.find("model.safetensors"):
            with safe_open(path, "pt") as file:
                return list(file.keys())
        for index in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
            if shards := self.settings(index):
                return list(shards["weight_map"])
        return list(self.weights())
