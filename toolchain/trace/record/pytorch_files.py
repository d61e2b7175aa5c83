"""Tells PyTorch's own source files from those of the model and of other libraries."""

import os
import re
from functools import lru_cache
from pathlib import Path

_PYTORCH_PATH = re.compile(r"-packages/torch(ao)?/|(^|/)torch/(_\w+|nn|fx|export|utils|amp|ao|autograd|functional)[/.]")

_LANDMARKS = {"torch": "torch_version.py", "torchao": "quantization/quant_api.py"}  # a file that only the package has


@lru_cache(maxsize=4096)
def is_pytorch_file(file: str) -> bool:
    """Returns whether a source file is part of PyTorch, or of torchao, which stands in for its operators.

    The answer is exact for a file on this machine, as every file is during a build. A path that was recorded
    elsewhere can be judged only by its spelling.
    """
    if os.path.isabs(file) and os.path.isfile(file):
        folders = (folder for folder in Path(file).parents if folder.name in _LANDMARKS)
        return any(os.path.isfile(folder / _LANDMARKS[folder.name]) for folder in folders)
    return bool(_PYTORCH_PATH.search(file.replace("\\", "/")))
