"""tc: an ahead-of-time compiler and profiler for PyTorch models.

`build` compiles a model to one file, and `load` runs that file. `inspect`, `provenance`, `profile`, `diff`, `check`,
`verify`, `report`, `repro`, `list_weights` and `replace_weights` do what the `tc` commands do, and return typed
results. Only `build` and `verify` need PyTorch.
"""

import importlib
from typing import TYPE_CHECKING

from toolchain.errors import (
    ArtifactError,
    BuildError,
    InputError,
    OptionError,
    QueryError,
    RunError,
    ToolchainError,
    UnsupportedError,
)
from toolchain.version import VERSION as __version__

# Each is imported when it is first used, so that no tool waits for what the others need.
_MODULES = {
    "Model": "toolchain.runtime.model",
    "NativeOperator": "toolchain.compiler.custom_operators",
    "load": "toolchain.runtime.model",
    "build": "toolchain.tools.build",
    "check": "toolchain.tools.check",
    "diff": "toolchain.tools.diff",
    "inspect": "toolchain.tools.inspect",
    "list_weights": "toolchain.tools.weights",
    "replace_weights": "toolchain.tools.weights",
    "profile": "toolchain.tools.profile",
    "provenance": "toolchain.tools.provenance",
    "report": "toolchain.tools.report",
    "repro": "toolchain.tools.repro.repro",
    "verify": "toolchain.tools.verify.verify",
}

if TYPE_CHECKING:
    from toolchain.compiler.custom_operators import NativeOperator
    from toolchain.runtime.model import Model, load
    from toolchain.tools.build import build
    from toolchain.tools.check import check
    from toolchain.tools.diff import diff
    from toolchain.tools.inspect import inspect
    from toolchain.tools.profile import profile
    from toolchain.tools.provenance import provenance
    from toolchain.tools.report import report
    from toolchain.tools.repro.repro import repro
    from toolchain.tools.verify.verify import verify
    from toolchain.tools.weights import list_weights, replace_weights
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ArtifactError",
    "BuildError",
    "InputError",
    "Model",
    "NativeOperator",
    "OptionError",
    "QueryError",
    "RunError",
    "ToolchainError",
    "UnsupportedError",
    "__version__",
    "build",
    "check",
    "diff",
    "inspect",
    "list_weights",
    "load",
    "profile",
    "provenance",
    "replace_weights",
    "report",
    "repro",
    "verify",
]
