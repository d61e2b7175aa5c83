"""What a call leaves in its module is kept, or does not matter, or is refused with its line."""

import copy
from collections import OrderedDict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.frontend.reference import Evaluated, exported
from tests.support import assert_same, compiled
from toolchain.compiler.export.export import export_program
from toolchain.compiler.export.state.module_snapshot import Snapshot
from toolchain.compiler.frontend.importer import import_program
from toolchain.errors import BuildError, RunError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:.*assigned during export")


@dataclass(slots=True)
class Slotted:
    total: Any = 0


class Guarded(OrderedDict):
    def update(self, *_):
        raise TypeError


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.ones(2))
        self.count = nn.Buffer(torch.zeros(2, dtype=torch.long))
        self.register_buffer("unset", None)
        self.number, self.nothing = 0, None
        self.queue, self.helper = deque([0] * 7), SimpleNamespace(total=0)
        self.slotted, self.array, self.table = Slotted(), np.zeros(1), Guarded(first=1, second=2)
        self.weight = nn.Parameter(torch.ones(2))


class Summing(Holder):
    def forward(self, x):
        self.a = self.a + x
        return self.a * 2


class Delaying(Holder):
    def forward(self, x):
        oldest, self.b, self.a = self.b, self.a, x
        return oldest


class Updating(Holder):
    def forward(self, x):
        old = self.a.add_(1)
        self.a = self.a * 2 + x
        return old


class Legacy(Holder):
    def forward(self, x):
        self.a.data += x.data
        return self.a.data * 2


class Recording(Holder):
    def forward(self, x):
        self.number += 1
        self.nothing, self.a, self.count = x * 2, x * 3, x.sum()
        self.queue.append(x)
        self.table["first"] = x
        self.table.move_to_end("first")
        return x + 1


class Decaying(Holder):
    def forward(self, x):
        self.number += 1
        return x * self.weight.mul_(0.5)


class Splitting(Holder):
    def forward(self, x):
        self.a, self.b = torch.cat([self.b + x, self.a * x]).chunk(2)
        self.nothing = self.a
        return self.a - self.b


class Branching(Holder):
    def forward(self, x):
        self.a = torch.cond(x.sum() > 0, lambda a: a + torch.tensor([1.0, 2.0]), lambda a: a * 2, (self.a,))
        return self.a + x


class Caching(Holder):
    def forward(self, x):
        if self.nothing is None:
            self.nothing = torch.arange(2)
        self.b = self.b.to(x.dtype)
        self.a.data = self.a.to(x.dtype)
        return x * self.nothing + self.b + self.a


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "kind", [Summing, Delaying, Updating, Legacy, Decaying, Splitting, Branching, Recording, Caching]
)
@torch.no_grad()
def test_calls_in_a_row_give_eagers_results(kind, nested):
    eager = (nn.Sequential(kind(), nn.Tanh(), kind()) if nested else kind()).eval()
    before, values = Snapshot(eager), copy.deepcopy(eager.state_dict())
    model = compiled(eager, torch.ones(2))
    assert not before.changes()
    assert all(list(m.table) == ["first", "second"] for m in eager.modules() if isinstance(m, Holder))
    assert_same(eager.state_dict(), values)
    assert bool(model.manifest.state_bytes) == (kind not in (Recording, Caching))
    for x in torch.randn(4, 2):
        assert_same(model(x), eager(x))


def test_a_module_that_has_already_run_goes_on_from_there():
    eager, x = Splitting().eval(), torch.randn(2)
    with torch.inference_mode():
        eager(x)
    model = compiled(eager, x)
    for x in torch.randn(3, 2):
        assert_same(model(x), eager(x))


def test_a_module_under_two_names_has_one_state():
    eager = nn.Sequential(*[Summing()] * 2).eval()
    model = compiled(eager, torch.ones(2))
    for x in torch.randn(3, 2):
        assert_same(model(x), eager(x))


def test_an_assignment_belongs_to_its_line_and_its_module():
    program = Evaluated(exported(nn.Sequential(Summing()), torch.ones(2))).program
    assignment = program.pre_grad[-1]
    assert (assignment.module, assignment.stack[-1].text) == ("0", "self.a = self.a + x")


def test_a_dynamic_size_that_is_assigned_must_stay_the_buffers():
    class Remembering(Holder):
        def forward(self, x):
            y, self.a = x + self.a.sum(), x * 2
            return y

    eager = Remembering()
    model = compiled(eager, torch.ones(2), dynamic=({0: Dim("n", max=9)},))
    for x in torch.randn(3, 2):
        assert_same(model(x), eager(x))
    with pytest.raises(RunError, match="must be equal"):
        model(torch.ones(3))


def test_a_branch_on_a_size_of_one_that_only_later_state_shows_is_refused():
    class Decoding(Holder):
        def forward(self, x):
            self.a = x.sum(0) + (0 if x.shape[0] > 1 else self.a) + self.a * 0
            return self.a

    model = compiled(Decoding(), torch.ones(3, 2), dynamic=({0: Dim("n", min=1, max=9)},))
    with pytest.raises(RunError, match="n must not be 1"):
        model(torch.ones(1, 2))


class Peaking(Holder):
    def forward(self, x):
        self.nothing = x * 1 if self.nothing is None else self.nothing.maximum(x)
        return self.nothing


class Slotting(Holder):
    def forward(self, x):
        self.slotted.total = self.slotted.total + x
        return self.slotted.total


class Arraying(Holder):
    def forward(self, x):
        self.array += 1
        return x * self.array.item()


class Counting(Holder):
    def forward(self, x):
        self.number += 1
        return x * self.number


class Starting(Holder):
    def forward(self, x):
        y = x if self.nothing is None else x - self.nothing
        self.nothing = x
        return y


class Unset(Holder):
    def forward(self, x):
        self.unset = x * 1 if self.unset is None else self.unset.maximum(-x)
        return self.unset


class Queueing(Holder):
    def forward(self, x):
        self.queue.append(x)
        return x + self.queue.popleft()


class Helped(Holder):
    def forward(self, x):
        self.helper.total = self.helper.total + x
        return self.helper.total


class Widening(Holder):
    def forward(self, x):
        self.count = self.count + x / 4
        return self.count


class Growing(Holder):
    def forward(self, x):
        self.a = torch.cat([self.a, x])
        return self.a.sum()


class Sharing(Holder):
    def forward(self, x):
        self.a.add_(x)
        y, self.b = self.b * 2, self.a
        return y


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Peaking, "nothing"),
        (Slotting, "slotted"),
        (Arraying, "array"),
        (Counting, "number"),
        (Starting, "nothing"),
        (Unset, "unset"),
        (Queueing, "queue"),
        (Helped, "helper"),
        (Widening, "count"),
        (Growing, "a"),
        (Sharing, "b"),
    ],
)
def test_state_that_would_be_lost_is_refused_with_its_line(kind, name):
    eager = nn.Sequential(kind()).eval()
    before = Snapshot(eager)
    with pytest.raises(UnsupportedError, match=rf"self\.0\.{name} at \S+test_state.py:\d+ \(.*self\.{name}"):
        exported(eager, torch.ones(2))
    assert not before.changes()
    assert not eager[0].a.any()


class LateCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = torch.zeros(())

    def forward(self, x):
        self.steps = self.steps + 1
        return x * (self.steps < 100)


def test_state_that_shows_only_after_many_calls_is_found_in_the_source():
    program = export_program((LateCounter(), (torch.ones(3),)))  # a few calls in eager show nothing
    with pytest.raises(UnsupportedError, match=r"assigns to self.steps at .*test_state.py:\d+"):
        import_program(program)


def test_an_assignment_to_data_is_refused_with_its_line():
    class Rebinding(Holder):
        def forward(self, x):
            self.a.data = self.a + x
            return self.a * 1

    with pytest.raises(BuildError, match=r"test_state.py:\d+ \(self.a.data = self.a \+ x\).*copy_"):
        exported(Rebinding(), torch.ones(2))


@pytest.mark.parametrize("kind", [Widening, Growing])
def test_a_program_exported_elsewhere_may_not_change_a_buffers_type(kind):
    with pytest.raises(UnsupportedError, match=r"must keep its type and its shape(.|\n)*test_state.py:\d+"):
        Evaluated(torch.export.export(kind(), (torch.ones(2),)))


def test_a_build_does_not_write_to_tensors_outside_the_modules_tables():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.level = torch.zeros(2), nn.Buffer(torch.ones(2))
            self.levels = [self.level]

        def forward(self, x):
            self.steps += 1
            self.levels[0].mul_(0.5)
            return x + self.steps + self.level

    module, x = Decaying(), torch.zeros(2)
    model = Evaluated(exported(module, x))
    assert (module.steps.tolist(), module.level.tolist()) == ([0, 0], [1, 1])
    assert [model(x)[0][0] for _ in range(2)] == [1.5, 2.25]
