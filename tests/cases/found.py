"""Programs that tc once refused or got wrong, each standing for its kind."""

import torch
import torch.nn.functional as F
from casekit import Case, case
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim

# Export accepts a write to the operand of a branch or a loop only in newer releases.
BODIES_MAY_WRITE = torch.__version__ >= "2.13"


@case
def buffers_that_overlap_see_each_others_writes():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(4, 3))
            self.register_buffer("column", self.table[:, 1])

        def _apply(self, move, recurse=True):
            self.table = move(self.table)
            self.column = self.table[:, 1]
            return self

        def forward(self, x):
            self.column.add_(x)
            self.table[2].mul_(2)
            return self.table * 2, self.column + 1

    return Case(Shared(), (torch.randn(4),), more_args=[(torch.randn(4),)] * 2)


@case
def as_strided_of_an_input_with_gaps():
    def f(x):
        return x.as_strided((2, 2), (20, 1)) + 1, x[1:].as_strided((2, 3), (20, 2)) * 2

    return Case(f, (torch.randn(10, 10)[2:8:2, 1:7],))


@case
def as_strided_of_a_reinterpreted_storage():
    def f(x, z):
        x.view(torch.int32)[1:].as_strided((2, 2), (4, 2)).zero_()
        return x.view(torch.int16).as_strided((3,), (5,), 1), z.as_strided((2, 2), (4, 2), 1) * 2

    return Case(f, (torch.randn(4, 4), torch.randn(3, 4, dtype=torch.cfloat)))


@case
def sizes_rounded_from_dimensions_with_no_maximum():
    def f(x):
        side = torch.sym_int(torch.sym_sqrt(x.shape[2]))
        return F.interpolate(x, scale_factor=1.7), x.new_ones(side)

    more = [(torch.randn(1, 2, n),) for n in (7, 250)]
    return Case(f, (torch.randn(1, 2, 10),), dynamic_shapes=({2: Dim.DYNAMIC},), more_args=more)


@case
def size_from_data_bounded_by_a_dynamic_size():
    def f(x, count):
        count = count.item()
        torch._check(count >= 1)
        torch._check(count < x.shape[0])
        return torch.arange(count, device=x.device) * 2, x.narrow(0, 1, count) + 1

    def inputs(size, count):
        return torch.randn(size), torch.tensor(count)

    dims = ({0: Dim.DYNAMIC}, None)
    return Case(f, inputs(6, 2), dims, more_args=[inputs(90, 89)], raises=[inputs(6, 6), inputs(6, 0)])


@case
def float_item_compared_with_zero():
    def f(x, scale):
        scale = scale.item()
        torch._check(scale != 0)
        return torch.cond(scale > 0, lambda t: t + 1, lambda t: t - 1, (x,)), x * torch.sym_max(scale, 0.0)

    x = torch.randn(3)
    return Case(f, (x, torch.tensor(1.5)), more_args=[(x, torch.tensor(-1.0))], raises=[(x, torch.tensor(0.0))])


@case
def set_makes_an_alias():
    def f(x):
        source, y = x * 2, x.new_empty(0)
        y.set_(source)
        y.add_(1)
        return source

    return Case(f, (torch.randn(4, 4),))


@case
def list_operators_in_place():
    def f(x, y):
        # Eager updates the tensors in turn on the CPU, but all at once on a GPU, where reading `x` would be a race.
        torch._foreach_add_([x, y], [y, x] if x.is_cpu else [y.clone(), x.clone()])
        torch._foreach_mul_([x, y], [2, 3])
        return torch._foreach_norm([x, y])

    return Case(f, (torch.randn(4, 3), torch.randn(4, 3)))


@case
def complex_products():
    z = torch.randn(3, 4, dtype=torch.cfloat)
    z[1, 2] = 0
    return Case(lambda z: (z.prod(), z.prod(1, keepdim=True), z.cumprod(0)), (z,))


@case
def branches_differ_in_a_size_with_no_maximum():
    def f(x):
        y = torch.cond(x.sum() > 0, lambda t: t[:, :2] + 1, lambda t: t.repeat(2, 2), (x,))
        return y.softmax(0), y[y > 0]

    more = [(-torch.rand(70, 3),), (torch.rand(2, 3),)]
    return Case(f, (torch.rand(4, 3),), ({0: Dim.DYNAMIC},), more_args=more)


@case
def slices_from_data_of_a_dimension_with_no_maximum():
    def f(x, at):
        at = at.item()
        return x[:at] * 2, x[at:] + 1

    more = [(torch.randn(30), torch.tensor(at)) for at in (22, -2, 99)]
    return Case(f, (torch.randn(6), torch.tensor(2)), ({0: Dim.DYNAMIC}, None), more_args=more)


@case
def pieces_from_data_of_a_dimension_with_no_maximum():
    def f(x, lengths):
        first, second = lengths.tolist()
        return *(part * 2 for part in x.split([first, second])), x.narrow(0, 0, second) + 1

    def inputs(size, *lengths):
        return torch.randn(size), torch.tensor(lengths)

    dims = ({0: Dim.DYNAMIC}, None)
    return Case(f, inputs(6, 2, 4), dims, more_args=[inputs(30, 22, 8)], raises=[inputs(6, 2, 5), inputs(6, 900, 1)])


@case
def repeats_bounded_by_a_dynamic_size():
    def f(x, times):
        y = x.repeat_interleave(times)
        torch._check(y.shape[0] <= 4 * x.shape[0])
        return y

    def inputs(*times):
        return torch.randn(len(times)), torch.tensor(times)

    dims = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    return Case(f, inputs(1, 0, 2, 3), dims, more_args=[inputs(4, 2, 6)], raises=[inputs(1, 2, 30)])


@case
def size_that_is_a_power_of_two():
    def f(x):
        return F.pad(x, (0, 2 ** (x.shape[0] // 4)))

    return Case(f, (torch.randn(9),), ({0: Dim("n", max=40)},), more_args=[(torch.randn(17),)])


def branches_write_to_buffers():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(4, 3))
            self.register_buffer("misses", torch.tensor(0))

        def hit(self, x):
            self.table[1].add_(x[0])
            return x * 2

        def miss(self, x):
            self.misses.add_(1)
            return x + self.table

        def forward(self, x):
            return torch.cond(x.sum() > 0, self.hit, self.miss, (x,)), self.table * self.misses

    x = torch.rand(4, 3)
    return Case(Counting(), (x,), more_args=[(-x,), (x,), (-x,)])


def loop_writes_to_an_input():
    def f(x):
        step = x * 2

        def body(i, total):
            x.add_(step)
            return i + 1, total + x

        return while_loop(lambda i, _: i < 3, body, (x.new_zeros((), dtype=torch.long), x * 3)), x + 1

    return Case(f, (torch.randn(4, 3),))


if BODIES_MAY_WRITE:
    case(branches_write_to_buffers)
    case(loop_writes_to_an_input)
