"""The budgets of `tc check`: flags, over `[tool.tc]` in pyproject.toml."""

import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import click

from toolchain.trace.record.decoding import read_limited

_LARGEST_CONFIG = 1 << 20
# tomllib takes quadratic time and memory over the parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*){32}""")


class _Size(click.ParamType):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i)?)?b?", str(value).strip().lower())
        if not found:
            self.fail(f"{value!r} is not a size. Write it like 4096, 500kB or 1.5GiB.", param, ctx)
        power = " kmgt".index(found[2] or " ")
        return math.floor(round(float(found[1]) * (1024 if found[3] else 1000) ** power, 3))


class _Count(click.ParamType):
    name = "N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not re.fullmatch("[0-9]{1,18}", str(value).strip()):
            self.fail(f"{value!r} is not a count. Write it like 0 or 60.", param, ctx)
        return int(value)


class _Percent(click.ParamType):
    name = "percent"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)\s*%?", str(value).strip())):
            self.fail(f"{value!r} is not a percentage. Write it like 5 or 2.5%.", param, ctx)
        return float(found[1])


SIZE, COUNT, PERCENT = _Size(), _Count(), _Percent()

# The figure of `documents.totals` that each budget limits.
FIGURES = MappingProxyType(
    {
        "max_launches": "launches",
        "max_fallbacks": "fallbacks",
        "max_arena": "arena_bytes",
        "max_weights": "weight_bytes",
        "max_size": "file_bytes",
    }
)
_TYPES = MappingProxyType(
    {name: SIZE if figure.endswith("_bytes") else COUNT for name, figure in FIGURES.items()} | {"max_growth": PERCENT}
)


def find_settings(artifact: Path, folders: Iterable[Path], given: Path | None) -> tuple[Path | None, dict[str, Any]]:
    """The `given` file, else the first pyproject.toml in `folders` with a [tool.tc], and `artifact`'s settings."""
    for file in [given] if given else (folder / "pyproject.toml" for folder in folders):
        try:
            if (table := _table(file) if given or file.is_file() else None) is not None:
                return file, _settings(file, table, artifact)
        except RecursionError:
            raise click.UsageError(f"{file} is nested too deeply") from None
    if given:
        raise click.UsageError(f"{given} has no [tool.tc] table")
    return None, {}


def _table(file: Path) -> Any:
    try:
        text = read_limited(file, _LARGEST_CONFIG).decode("utf-8-sig")
        if _DEEP_KEY.search(text):
            raise click.UsageError(f"{file} is nested too deeply: a key has more than 32 parts")
        tools = tomllib.loads(text).get("tool")
    except ValueError as error:
        raise click.UsageError(f"{file} is not valid TOML: {error}") from error
    return tools.get("tc") if isinstance(tools, dict) else None


def _settings(file: Path, table: Any, artifact: Path) -> dict[str, Any]:
    """Every table is checked, so that a misspelt budget cannot pass unseen."""
    common = dict(_entries(file, "tool.tc", table))
    special = _entries(file, "tool.tc.artifacts", common.pop("artifacts", {}))
    settings = _converted(file, "tool.tc", common)
    for pattern, own in special.items():
        converted = _converted(file, f'tool.tc.artifacts."{pattern}"', own)
        if pattern.strip("./") and artifact.absolute().match(pattern):
            settings |= converted
    return settings


def _entries(file: Path, title: str, table: Any) -> Mapping[str, Any]:
    if not isinstance(table, dict):
        raise click.UsageError(f"{file}: {title} must be a table, not {table!r}")
    return table


def _converted(file: Path, title: str, table: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in _entries(file, title, table).items():
        name = key.replace("-", "_")
        if name == "baseline":
            if not isinstance(value, str):
                raise click.UsageError(f"{file}: [{title}] baseline: {value!r} is not a path")
            settings[name] = file.parent / value
        elif name in _TYPES:
            try:
                settings[name] = _TYPES[name].convert(value, None, None)
            except click.BadParameter as error:
                raise click.UsageError(f"{file}: [{title}] {key}: {error.message}") from error
        else:
            known = ", ".join(one.replace("_", "-") for one in (*_TYPES, "baseline"))
            raise click.UsageError(f"{file}: [{title}] has the unknown key {key!r}. The keys are {known}.")
    return settings
