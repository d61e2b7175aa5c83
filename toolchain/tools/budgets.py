"""The budgets of `check`, and how `[tool.tc]` in pyproject.toml states them."""

import re
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from toolchain.errors import OptionError
from toolchain.tools.arguments import as_path
from toolchain.tools.quantities import parse_count, parse_percent, parse_size
from toolchain.trace.record.json_io import decode_text, read_limited

# The figure of `artifact_totals` that each budget limits.
LIMITED_FIGURES = MappingProxyType(
    {
        "max_launches": "launches",
        "max_fallbacks": "fallbacks",
        "max_arena": "arena_bytes",
        "max_weights": "weight_bytes",
        "max_size": "file_bytes",
    }
)

_LARGEST_CONFIG = 1 << 20
# tomllib takes quadratic time and memory over the parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*){32}""")


@dataclass
class Budgets:
    limits: dict[str, int] = field(default_factory=dict)  # by figure
    baseline: Path | None = None
    max_growth: float = 0  # percent
    max_slowdown: float | None = None  # percent
    profiles: tuple[Path, Path] | None = None  # the baseline's and the artifact's
    file: Path | None = None  # the one that gave budgets

    def set(self, name: str, value: object, folder: Path = Path()) -> None:
        """Takes one setting by its name in Python. A path is relative to `folder`."""
        if name in LIMITED_FIGURES:
            figure = LIMITED_FIGURES[name]
            self.limits[figure] = parse_size(value) if figure.endswith("_bytes") else parse_count(value)
        elif name == "max_growth":
            self.max_growth = parse_percent(value)
        elif name == "max_slowdown":
            self.max_slowdown = parse_percent(value)
        elif name == "profiles":
            if not (isinstance(value, list) and len(value) == 2):
                raise OptionError("expected two paths: the baseline's profile and the artifact's")
            self.profiles = folder / as_path("profiles", value[0]), folder / as_path("profiles", value[1])
        else:
            self.baseline = folder / as_path("baseline", value)


def configured_budgets(artifact: Path, folders: Iterable[Path], config: Path | None) -> Budgets:
    """Returns an artifact's budgets from `config`, or else from the first pyproject.toml that has a [tool.tc]."""
    for file in [config] if config else (folder / "pyproject.toml" for folder in folders):
        try:
            if (config or file.is_file()) and (table := _read_table(file)) is not None:
                return _budgets(file, table, artifact)
        except RecursionError:
            raise OptionError(f"{file} is nested too deeply") from None
    if config:
        raise OptionError(f"{config} has no [tool.tc] table")
    return Budgets()


def _read_table(file: Path) -> object:
    """Returns the value of `tool.tc`, or None."""
    try:
        text = decode_text(read_limited(file, _LARGEST_CONFIG))
        document = None if _DEEP_KEY.search(text) else tomllib.loads(text)
    except ValueError as error:
        raise OptionError(f"{file} is not valid TOML: {error}") from error
    if document is None:
        raise OptionError(f"{file} is nested too deeply: a key has more than 32 parts")
    tools = document.get("tool")
    return tools.get("tc") if isinstance(tools, dict) else None


def _budgets(file: Path, table: object, artifact: Path) -> Budgets:
    budgets = Budgets(file=file)
    common = dict(_as_table(file, "tool.tc", table))
    by_pattern = _as_table(file, "tool.tc.artifacts", common.pop("artifacts", {}))
    _apply(budgets, file, "tool.tc", common)
    for pattern, own in by_pattern.items():
        matches = bool(pattern.strip("./")) and artifact.absolute().match(pattern)
        # The tables of other artifacts are checked too, so that a misspelt budget cannot pass unseen.
        _apply(budgets if matches else Budgets(), file, f'tool.tc.artifacts."{pattern}"', own)
    return budgets


def _apply(budgets: Budgets, file: Path, title: str, table: object) -> None:
    names = (*LIMITED_FIGURES, "max_growth", "baseline", "max_slowdown", "profiles")
    for key, value in _as_table(file, title, table).items():
        name = key.replace("-", "_")
        if name not in names:
            known = ", ".join(one.replace("_", "-") for one in names)
            raise OptionError(f"{file}: [{title}] has the unknown key {key!r}. The keys are {known}.")
        try:
            budgets.set(name, value, file.parent)
        except OptionError as error:
            raise OptionError(f"{file}: [{title}] {key}: {error}") from None


def _as_table(file: Path, title: str, value: object) -> Mapping[str, object]:
    if not isinstance(value, dict):
        raise OptionError(f"{file}: {title} must be a table, not {reprlib.repr(value)}")
    return value
