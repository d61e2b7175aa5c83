"""The import rules that DEVELOPERS.md states."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT

# Each may import itself and those before it.
LAYERS = ("version", "errors", "trace", "artifact", "runtime", "generation", "compiler", "tools", "cli")
# The same within compiler/. The modules that put the stages together come after them all.
STAGES = (
    ("custom_operators", "options", "target", "dump", "closeness"),
    ("ir",),
    ("pytorch",),
    ("export",),
    ("frontend",),
    ("sources",),
    ("passes",),
    ("lowering",),
    ("fusion",),
    ("planning",),
    ("codegen",),
    ("explain",),
    ("storage",),
)
HEAVY = {"torch", "triton", "transformers", "sympy"}
# Used where they are installed, so never at the top of a file. All but the first come with the extras.
OPTIONAL = {"ml_dtypes", "huggingface_hub", "packaging", "safetensors", "tokenizers", "jinja2"}
# `toolchain.verify` imports these only when it is called.
NEED_TORCH = {
    f"tools/verify/{name}.py"
    for name in (
        "blame",
        "distributions",
        "eager",
        "generation",
        "expected",
        "node_values",
        "ranking",
        "replay",
        "trials",
    )
}


def imports(source):
    """(module, whether it is imported as soon as the file is) for each import, those by a constant name too."""

    def walk(node, at_once):
        if isinstance(node, ast.Import):
            yield from ((alias.name, at_once) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{'.' * node.level}{node.module}.{alias.name}", at_once) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from ((name.value, at_once) for name in node.args[:1] if isinstance(name, ast.Constant))
        later = isinstance(node, ast.FunctionDef) or (
            isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        )
        for child in ast.iter_child_nodes(node):
            yield from walk(child, at_once and not later)

    return walk(ast.parse(source), True)


def stage(name):
    return next((rank for rank, names in enumerate(STAGES) if name in names), len(STAGES))


def faults(path, source):
    """`path` is relative to toolchain/."""
    layer, part, *_ = [*path.removesuffix(".py").split("/"), ""]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"[\w-]+", need)[0].replace("-", "_") for need in project["dependencies"]}
    if any(isinstance(node, ast.Attribute) and node.attr == "_inductor" for node in ast.walk(ast.parse(source))):
        yield "uses torch._inductor"
    for module, at_once in imports(source):
        top, their_layer, their_part, *_ = [*module.split("."), "", ""]
        if "_inductor" in module.split("."):
            yield f"imports {module}: Inductor is the peer"
        elif top in HEAVY:
            if layer == "trace" or (at_once and layer not in ("generation", "compiler") and path not in NEED_TORCH):
                yield f"imports {top}, which the light install lacks"
        elif top != "toolchain":
            if top not in declared and top not in sys.stdlib_module_names and (at_once or top not in OPTIONAL):
                yield f"imports {module}, which is not a dependency"
        elif layer in LAYERS and their_layer in LAYERS:
            later_stage = layer == their_layer == "compiler" and stage(their_part) > stage(part)
            if later_stage or LAYERS.index(their_layer) > LAYERS.index(layer):
                yield f"imports {module}, which comes after it"
        elif layer in LAYERS[: LAYERS.index("compiler")]:
            yield f"imports {module}, the whole package"


def cycle(sources):
    """A cycle of imports among the files and subfolders of one folder, or None. `sources` is by dotted module name.

    A subfolder stands for all that is inside it, so this finds any cycle between modules and any between folders.
    """
    order = graphlib.TopologicalSorter()
    for module, source in sources.items():
        for target, _ in imports(source):
            while target and target not in sources:
                target = target.rpartition(".")[0]
            if target and target != module:
                ours, theirs = module.split("."), target.split(".")
                depth = sum(ours[: k + 1] == theirs[: k + 1] for k in range(len(ours))) + 1
                order.add(".".join(ours[:depth]), ".".join(theirs[:depth]))
    try:
        order.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_imports_form_no_cycle():
    sources = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
        for path in (ROOT / "toolchain").rglob("*.py")
    }
    assert cycle(sources) is None


@pytest.mark.parametrize(
    "sources",
    [
        {"p.a": "from p.b import f", "p.b": "def f():\n    from p import a"},
        {"p.a": "import p.b", "p.b": "import p.c", "p.c": "if TYPE_CHECKING:\n    from p.a import A"},
        {"p.x.a": "import p.y.a", "p.y.a": "", "p.y.b": "import p.x.b", "p.x.b": ""},
        {"p": "from p.a import f", "p.a": "importlib.import_module('p')"},
    ],
)
def test_each_kind_of_cycle_is_seen(sources):
    assert cycle(sources)
    first = next(iter(sources))
    assert cycle(sources | {first: ""}) is None


def test_the_tree_keeps_to_the_rules():
    package = ROOT / "toolchain"
    assert {path.parent.name for path in package.glob("*/__init__.py")} <= {*LAYERS, "schemas"}
    found = {
        f"{path.relative_to(ROOT)} {fault}"
        for path in package.rglob("*.py")
        for fault in faults(str(path.relative_to(package)), path.read_text())
    }
    assert not found, "\n".join(sorted(found))


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("trace/a.py", "def f():\n    import torch"),
        ("trace/a.py", "from toolchain.artifact import members"),
        ("artifact/a.py", "from toolchain import runtime"),
        ("artifact/a.py", "import toolchain"),
        ("runtime/a.py", "def f():\n    importlib.import_module('toolchain.compiler.driver')"),
        ("cli/a.py", "import triton.language"),
        ("compiler/ir/a.py", "from toolchain.compiler.passes import cse"),
        ("compiler/export/a.py", "from toolchain.compiler.frontend import importer"),
        ("compiler/codegen/a.py", "from toolchain.compiler.driver import build"),
        ("compiler/a.py", "from torch import _inductor"),
        ("compiler/a.py", "torch._inductor.config.freezing = True"),
        ("compiler/a.py", "import scipy"),
        ("artifact/a.py", "import ml_dtypes"),
    ],
)
def test_each_kind_of_breach_is_seen(path, source):
    assert len(list(faults(path, source))) == 1


def test_nothing_heavy_comes_in_by_another_way():
    script = f"""if True:
        import importlib, pkgutil, sys, toolchain
        for layer in ("trace", "artifact", "runtime", "cli"):
            for module in pkgutil.walk_packages([f"{{toolchain.__path__[0]}}/{{layer}}"], f"toolchain.{{layer}}."):
                importlib.import_module(module.name)
        assert "toolchain.cli.commands.build" in sys.modules
        print(*sys.modules.keys() & {HEAVY})
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True).stdout == b"\n"
