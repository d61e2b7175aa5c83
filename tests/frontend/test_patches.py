"""Why each patch of PyTorch is needed, and that none is seen by another thread or outlives its export.

A test of a patch first shows PyTorch's own behaviour. If that part fails on a new release, the patch can go.
"""

import ast
import contextlib
import inspect
import io
import logging
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.support import ROOT, Function
from toolchain.compiler.export import patches
from toolchain.compiler.export.export import export_program
from toolchain.compiler.export.origins import OriginFinder
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.pytorch.export_notes import ASSIGNMENT_NAME
from toolchain.compiler.pytorch.module_paths import recorded_module
from toolchain.compiler.pytorch.size_ranges import shape_env_of
from toolchain.errors import BuildError

X = torch.ones(4)
aten = torch.ops.aten


def export(model, *args, dim=None):
    """PyTorch's own export. `dim` makes the first argument's dimension of that number dynamic."""
    shapes = None if dim is None else ({dim: Dim.AUTO},)
    if not isinstance(model, nn.Module):
        model, shapes = Function(model), shapes and (shapes,)
    return torch.export.export(model, args, dynamic_shapes=shapes)


def without_and_with(patch, observe):
    before = observe()
    with patch():
        return before, observe()


def node_of(program, op):
    graphs = (module.graph for module in program.graph_module.modules())
    return next(node for graph in graphs for node in graph.nodes if node.target is op)


def origins(model):
    return OriginFinder(model, sys._getframe(1))


def test_whole_stack_traces():
    def helper(x):
        return x.exp()

    model = Function(helper)
    finder = origins(model)
    assert without_and_with(
        lambda: patches.whole_stack_traces(finder),
        lambda: "in helper" in node_of(export(model, X), aten.exp.default).stack_trace,
    ) == (False, True)


def test_true_module_paths():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.ReLU(), nn.Tanh()])
            self.first = self.second = nn.ReLU()

        def forward(self, x):
            return self.blocks[1:][0](x)

    model = Model()
    finder = origins(model)
    assert without_and_with(
        lambda: patches.true_module_paths(finder),
        lambda: recorded_module(node_of(export(model, X), aten.tanh.default))[0],
    ) == ("blocks.slice(1, None, None).0", "blocks.1")


def test_modules_in_bodies():
    model = Function(lambda x: torch.cond(x.sum() > 0, lambda: model.yes(x), lambda: x.cos()))
    model.yes = nn.Tanh()
    finder = origins(model)
    assert without_and_with(
        lambda: patches.modules_in_bodies(finder),
        lambda: recorded_module(node_of(export(model, X), aten.tanh.default))[0],
    ) == ("", "yes")


def test_kept_guard_stacks():
    def keeps_stacks():
        env = ShapeEnv()
        torch._check(env.create_unbacked_symint() != 5)
        env.cleanup()
        (check,) = (item for items in env.deferred_runtime_asserts.values() for item in items)
        return bool(check.stack.summary())

    assert without_and_with(patches.kept_guard_stacks, keeps_stacks) == (False, True)


def test_reported_branches():
    reported = []
    with patches.reported_branches(lambda condition, frame: reported.append(frame.f_code.co_name)):
        program = export(lambda x: x + 1 if x.shape[0] == 1 else x - 1, X, dim=0)
    assert not program._guards_code
    assert reported == ["<lambda>"]


def test_recorded_contiguous():
    def is_recorded():
        return aten.contiguous.default in {node.target for node in export(lambda x: x.contiguous() + 1, X).graph.nodes}

    assert without_and_with(patches.recorded_contiguous, is_recorded) == (False, True)


def stays_dynamic(model, x, dim):
    size = export(model, x, dim=dim).graph.find_nodes(op="placeholder")[-1].meta["val"].shape[dim]
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


@pytest.mark.filterwarnings("ignore:.*assigned during export")
def test_dynamic_recurrent_layers():
    assert without_and_with(
        patches.dynamic_recurrent_layers, lambda: stays_dynamic(nn.GRU(2, 2), torch.ones(3, 1, 2), 0)
    ) == (False, True)


def test_dynamic_max_pool1d():
    assert without_and_with(
        patches.dynamic_max_pool1d, lambda: stays_dynamic(lambda x: F.max_pool1d(x, 2), torch.ones(1, 2, 9), 2)
    ) == (False, True)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_dynamic_block_masks():
    def attend(x):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, x.shape[2], x.shape[2], "cpu")
        return flex_attention(x, x, x, block_mask=mask)

    def takes_one_block():
        program = export(attend, torch.ones(1, 1, 300, 16), dim=2)
        return all(allowed.lower < 128 for allowed in program.range_constraints.values())

    assert without_and_with(patches.dynamic_block_masks, takes_one_block) == (False, True)


def test_integer_unique_counts():
    def dtype_of_counts():
        return node_of(export(lambda x: x.unique(return_counts=True), X), aten._unique2.default).meta["val"][2].dtype

    unpatched, patched = without_and_with(patches.integer_unique_counts, dtype_of_counts)
    assert patched is torch.int64
    assert unpatched is torch.float32 or torch.__version__ >= "2.12"


def test_unwritten_constants():
    def count_after_an_export():
        count = torch.zeros(2)
        export(lambda x: x[:2] + count.add_(1), X)
        return count.tolist()

    assert without_and_with(patches.unwritten_constants, count_after_an_export) == ([1, 1], [0, 0])


def test_traced_data_attribute():
    def notices_an_assignment():
        def rebind(x):
            y = x * 1
            y.data = x + 1
            return y

        try:
            assert export(rebind, X).module()(X).equal(X)  # eager gives X + 1
        except RuntimeError as error:
            return "assignment to .data" in str(error)
        return False

    assert without_and_with(patches.traced_data_attribute, notices_an_assignment) == (False, True)


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.total = self.total + x
        return x * 2


def test_reported_buffer_assignments():
    def writes(program):
        return [node.name for node in program.graph.nodes if node.target is aten.copy_.default]

    assert writes(export(Assigning(), X)) == [ASSIGNMENT_NAME]
    nested, reported = nn.Sequential(Assigning()), []
    assert writes(export(nested, X)) == []
    with patches.reported_buffer_assignments(lambda owner, name, value: reported.append((owner, name))):
        export(nested, X)
    assert (nested[0], "total") in reported


@contextlib.contextmanager
def log_of(name):
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    logging.getLogger(name).addHandler(handler)
    try:
        yield records
    finally:
        logging.getLogger(name).removeHandler(handler)


def fail(function, *args):
    """Exports a function that cannot be. PyTorch's own export then leaves a hook behind, which is removed here."""
    with mock.patch.dict(nn.modules.module._global_buffer_registration_hooks), pytest.raises(RuntimeError):
        export(function, *args)


def branch_on_data(x):
    return x + 1 if x.sum() > 0 else x


def test_no_printed_graph(capsys):
    def prints():
        fail(branch_on_data, X)
        return "def forward" in capsys.readouterr().err

    assert without_and_with(patches.no_printed_graph, prints) == (True, False)


def test_no_logged_search_for_user_code():
    def logs():
        with log_of(ShapeEnv.__module__) as records:
            fail(branch_on_data, X)
        return any("Unable to find user code" in record.getMessage() for record in records)

    assert without_and_with(patches.no_logged_search_for_user_code, logs) == (True, False)


def test_no_logged_shape_errors():
    def logs():
        with log_of("torch._subclasses.fake_tensor") as records:
            fail(torch.mm, torch.ones(2, 3), torch.ones(2, 3))
        return any(record.exc_info for record in records)

    assert without_and_with(patches.no_logged_shape_errors, logs) == (True, False)


def test_reported_load_errors():
    file, causes = io.BytesIO(), []
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("folder/other", "")
    file.seek(0)
    with patches.reported_load_errors(causes.append), pytest.raises(RuntimeError, match="check the warnings above"):
        torch.export.load(file)
    assert len(causes) == 1


def slope_of_a_sine(x):
    return torch.func.grad(lambda x: x.sin().sum())(x)


def test_interrupted_by_autograd():
    program = None
    with contextlib.suppress(RuntimeError, AssertionError):  # some releases notice
        program = export(slope_of_a_sine, X)
    assert program is None or program.constants
    with patches.interrupted_by_autograd(KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        export(slope_of_a_sine, X)
    assert torch.equal(slope_of_a_sine(X), X.cos())


def test_traced_below_autograd():
    noted = []
    with patches.traced_below_autograd(), patches.noted_operators(noted.append):
        program = export(slope_of_a_sine, X)
    assert aten.cos.default in [node.target for node in noted]
    assert torch.equal(program.module()(2 * X), (2 * X).cos())


def test_dynamic_pooling():
    def is_unguarded():
        with patches.traced_below_autograd():
            program = export(lambda x: F.max_pool2d(x, 2), torch.ones(1, 1, 12, 4), dim=2)
        return not any("Mod" in str(guard.expr) for guard in shape_env_of(program).guards)

    assert without_and_with(patches.dynamic_pooling, is_unguarded) == (torch.__version__ >= "2.13", True)


def test_noted_operators():
    noted = []
    with patches.noted_operators(noted.append):
        export(torch.sin, X)
    assert aten.sin.default in [node.target for node in noted]


def test_watched_backward():
    seen, loss = [], X.clone().requires_grad_().sum()
    with patches.watched_backward(lambda results: contextlib.nullcontext(seen.extend(results))):
        loss.backward()
    assert len(seen) == 1 and seen[0] is loss


def test_reported_fixed_sizes():
    fixed = []
    with patches.reported_fixed_sizes(lambda: fixed.append(True)), pytest.raises(RuntimeError) as raised:
        torch.export.export(Function(lambda x: x.view(2, 2)), (X,), dynamic_shapes=(({0: Dim("n")},),))
    assert fixed and "x.view" not in str(raised.value)


def test_whole_resizing():
    def is_whole():
        with patches.traced_below_autograd():
            program = export(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), torch.ones(1, 1, 4, 4))
        return aten.upsample_bilinear2d.default in [node.target for node in program.graph.nodes]

    assert without_and_with(patches.whole_resizing, is_whole) == (False, True)


def test_every_patch_has_a_test():
    functions = (
        name for name, f in inspect.getmembers(patches, inspect.isfunction) if f.__module__ == patches.__name__
    )
    assert {f"test_{name}" for name in functions if not name.startswith(("_", "replace_"))} <= globals().keys()


def patched_names():
    owners = torch.Tensor, torch.SymBool, ShapeEnv, torch.fx.proxy.TracerBase, torch.export._trace
    patched = [name for owner in owners for name, x in vars(owner).items() if isinstance(x, patches._PerThread)]
    return patched + list(nn.modules.module._global_buffer_registration_hooks)


def test_other_threads_see_pytorch_as_it_is():
    def use_data():
        x = torch.zeros(2)
        x.data = torch.ones(3)
        x.data.add_(1)
        return x.tolist(), x._version, torch.Tensor.data is torch._C.TensorBase.data

    seen = []

    def model(x):
        assert "data" in patched_names()
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(use_data).result())
        return x + 1

    with torch.no_grad():  # pytest's asserts lead to this file's gradients, which would cost a second trace
        export_program((Function(model), (X,)))
    assert seen == [use_data()] == [([2.0] * 3, 0, True)]


def test_overlapping_exports_take_turns_and_leave_nothing_patched():
    before, events, second_started = patched_names(), [], threading.Event()

    def second():
        second_started.set()
        with pytest.raises(BuildError, match="on purpose"):
            export_program((Function(failing), (X,)))

    def failing(x):
        events.append("second traces")
        raise ValueError("on purpose")

    def first(x):
        started.append(pool.submit(second))
        second_started.wait()
        with pytest.raises(TimeoutError):
            started[0].result(0.2)
        events.append("first ends")
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        started = []
        export_program((Function(first), (X,)))
        started[0].result()
    assert events == ["first ends", "second traces"]
    assert patched_names() == before


def test_a_renamed_attribute_of_a_program_is_an_error():
    program = export(lambda x: x + 1, X, dim=0)
    del program._guards_code
    with pytest.raises(BuildError, match=r"relies on ExportedProgram._guards_code.*tested with: 2\.11"):
        import_program(program)


@pytest.mark.parametrize("name", ["guards", "deferred_runtime_asserts", "var_to_sources", "source_name_to_debug_name"])
def test_a_renamed_attribute_of_a_shape_environment_is_an_error(name):
    program = export(lambda x: x + 1, X, dim=0)
    delattr(shape_env_of(program), name)
    with pytest.raises((BuildError, AttributeError), match=name):
        import_program(program)


def test_a_renamed_target_of_a_patch_is_an_error(monkeypatch):
    monkeypatch.delattr(torch.fx.proxy.TracerBase, "_filter_traceback_frames")
    with pytest.raises(BuildError, match=r"relies on TracerBase._filter_traceback_frames"):
        export_program((nn.ReLU(), (X,)))
    assert "data" not in patched_names()


def test_no_private_name_is_read_with_a_default_or_patched_elsewhere():
    found = []
    for path in (ROOT / "toolchain/compiler").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "unittest" and path.name != "patches.py":
                found.append((path.name, "imports unittest"))
            elif isinstance(node, ast.Call):
                function = ast.unparse(node.func)
                lenient = function == "hasattr" or (function == "getattr" and len(node.args) == 3)
                name = node.args[1].value if lenient and isinstance(node.args[1], ast.Constant) else ""
                if name.startswith("_") and not name.startswith("__"):
                    found.append((path.name, name))
    assert not found
