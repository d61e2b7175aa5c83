"""Tells PyTorch's own source files from those of the model and of other libraries."""

import os
import re
from functools import lru_cache
from pathlib import Path

_PYTORCH_PATH = re.compile(r"-packages/torch/|(^|/)torch/(_\w+|nn|fx|export|utils|amp|ao|autograd|functional)[/.]")


@lru_cache(maxsize=4096)
def is_pytorch_file(file: str) -> bool:
    """Returns whether a source file is part of PyTorch.

    The answer is exact for a file on this machine, as every file is during a build. A path that was recorded
    elsewhere can be judged only by its spelling.
    """
    if os.path.isabs(file) and os.path.isfile(file):
        folders = (folder for folder in Path(file).parents if folder.name == "torch")
        return any(os.path.isfile(folder / "torch_version.py") for folder in folders)
    return bool(_PYTORCH_PATH.search(file.replace("\\", "/")))
