"""Whole patterns from deployed models, of the kinds that tensor compilers are known to get wrong."""

import torch
import torch.nn.functional as F
from casekit import Case, case
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrizations
from torch.utils import _pytree as pytree

INF = float("inf")
NAN = float("nan")


def _boxes(n):
    corner = torch.rand(n, 2) * 20
    return torch.cat([corner, corner + 4 + torch.rand(n, 2) * 12], 1)


def _overlaps(b):
    area = (b[:, 2:] - b[:, :2]).prod(1)
    side = torch.minimum(b[:, None, 2:], b[None, :, 2:]) - torch.maximum(b[:, None, :2], b[None, :, :2])
    both = side.clamp(min=0).prod(2)
    return both / (area[:, None] + area[None] - both)


def _trained(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    if norm.affine:
        norm.weight.normal_()
        norm.bias.normal_()
    return norm


class _Packed(torch.Tensor):
    """An int8 matrix with a scale for each row, which passes for a float matrix."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return f"_Packed{tuple(self.shape)}"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return _Packed(parts["codes"], parts["scale"])

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return _Packed(op(args[0].codes), op(args[0].scale))
        args, kwargs = pytree.tree_map_only(_Packed, lambda p: p.codes * p.scale, (args, kwargs or {}))
        return op(*args, **kwargs)


def _packed(rows, columns):
    return _Packed(torch.randint(-127, 128, (rows, columns), dtype=torch.int8), torch.rand(rows, 1) / 100)


@case
def weight_is_a_tensor_subclass():
    """A linear layer's weight is a wrapper subclass of codes and scales, as weight-only quantisers make."""
    net = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))
    net[0].weight = nn.Parameter(_packed(8, 16), requires_grad=False)
    return Case(net, (torch.randn(3, 16),))


@case
def quantise_dequantise_pairs_around_a_linear():
    """The operators that PyTorch's export-time quantiser leaves in a graph, on plain int8 and float tensors."""
    import torch.ao.quantization.fx._decomposed

    ops = torch.ops.quantized_decomposed

    def f(x, codes, scale):
        x = ops.quantize_per_tensor(x, 0.03125, 3, -128, 127, torch.int8)
        x = ops.dequantize_per_tensor(x, 0.03125, 3, -128, 127, torch.int8)
        zero = torch.zeros(5, dtype=torch.long)
        return F.linear(x, ops.dequantize_per_channel(codes, scale, zero, 0, -127, 127, torch.int8))

    return Case(f, (torch.randn(3, 16), torch.randint(-127, 128, (5, 16), dtype=torch.int8), torch.rand(5) / 50))


@case
def weight_only_int8_product():
    """The fused product of float activations, int8 weights and per-row scales that quantised language models call."""

    def f(x, codes, scale):
        return torch._weight_int8pack_mm(x, codes, scale).relu()

    return Case(f, (torch.randn(3, 32), torch.randint(-127, 128, (8, 32), dtype=torch.int8), torch.rand(8) / 50))


@case
def returned_cache_is_cut_to_its_window():
    """The cache is an argument that starts empty, grows, and is cut to its last six rows."""

    def f(past, new):
        both = torch.cat([past, new], 1)
        return (new @ both.mT).softmax(-1) @ both, both[:, torch.sym_max(both.shape[1] - 6, 0) :]

    shapes = {1: Dim.DYNAMIC(min=0, max=6)}, {1: Dim.DYNAMIC(min=1, max=16)}
    more = [(torch.randn(2, p, 8), torch.randn(2, n, 8)) for p, n in ((6, 1), (2, 9), (0, 7), (3, 4))]
    return Case(f, (torch.randn(2, 4, 8), torch.randn(2, 5, 8)), shapes, more)


@case
def jagged_rows_padded_and_packed_again():
    """Recommenders keep histories as values and offsets, pad them for dense work, and pack the result."""

    def f(values, offsets):
        dense = torch.ops.aten._jagged_to_padded_dense_forward(values, [offsets], [6], 0.0)
        return torch.ops.aten._padded_dense_to_jagged_forward(dense.cumsum(1), [offsets], values.shape[0]), dense.sum(1)

    values = torch.randn(10, 4)
    return Case(f, (values, torch.tensor([0, 3, 4, 10])), more_args=[(values, torch.tensor([0, 5, 5, 10]))])


@case
def greedy_suppression_keeps_at_most_ten():
    """Threshold, sort, suppress in a loop, keep the first ten: each count comes from the data, and may be 0."""

    def f(boxes, scores):
        good = scores > 0.5
        boxes, scores = boxes[good], scores[good]
        order = scores.argsort(descending=True)
        boxes, scores = boxes[order], scores[order]
        rank = torch.arange(boxes.shape[0])
        clash = (_overlaps(boxes) > 0.3) & (rank[None] > rank[:, None])
        count = good.sum()

        def step(i, alive):
            at = i.reshape(1)
            return i + 1, alive & ~(clash.index_select(0, at)[0] & alive.index_select(0, at))

        _, alive = torch.while_loop(lambda i, alive: i < count, step, (torch.tensor(0), rank >= 0))
        kept = alive.nonzero()[:, 0][:10]
        return boxes[kept], scores[kept]

    one = torch.zeros(60)
    one[17] = 0.9
    more = [(_boxes(60), one), (_boxes(60), torch.zeros(60)), (_boxes(60), torch.rand(60) / 2 + 0.5)]
    return Case(f, (_boxes(60), torch.rand(60)), more_args=more)


@case
def regions_pooled_from_their_own_level():
    """Each box is sampled from the pyramid level for its size; a level may get no box, and a box may stick out."""

    def pool(level, boxes, scale):
        steps = (torch.arange(6) + 0.5) / 6
        x = (boxes[:, :1] + steps * (boxes[:, 2:3] - boxes[:, :1])) * scale / level.shape[3] * 2 - 1
        y = (boxes[:, 1:2] + steps * (boxes[:, 3:] - boxes[:, 1:2])) * scale / level.shape[2] * 2 - 1
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
        cells = F.grid_sample(level, grid.reshape(1, -1, 36, 2), align_corners=False)
        return cells[0].transpose(0, 1).reshape(-1, 4, 3, 2, 3, 2).mean((3, 5))

    def f(fine, coarse, boxes):
        large = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt() > 10
        out = fine.new_zeros(boxes.shape[0], 4, 3, 3)
        for level, scale, mine in (fine, 0.5, ~large), (coarse, 0.25, large):
            (at,) = torch.where(mine)
            out[at] = pool(level, boxes[at], scale)
        return out

    maps = torch.randn(1, 4, 16, 16), torch.randn(1, 4, 8, 8)
    more = [(*maps, _boxes(5) / 4), (*maps, _boxes(7) * 3 - 20), (*maps, _boxes(1))]
    return Case(f, (*maps, _boxes(9)), (None, None, {0: Dim("n", max=100)}), more)


@case
def mask_head_with_no_detections():
    """A second stage of convolutions runs on however many crops pass the threshold, none included."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(
                nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.ConvTranspose2d(8, 3, 2, 2)
            )

        def forward(self, crops, scores):
            best, label = scores.max(1)
            keep = best > 0.7
            masks = self.head(crops[keep])
            masks = masks[torch.arange(masks.shape[0]), label[keep]].sigmoid()
            return F.interpolate(masks[:, None], size=(17, 19), mode="bilinear"), masks.sum(0)

    crops, one = torch.randn(6, 4, 5, 5), torch.zeros(6, 3)
    one[4, 2] = 1
    return Case(M(), (crops, torch.rand(6, 3)), more_args=[(crops, one * 0), (crops, one), (crops, one + 1)])


@case
def beam_search_reorders_its_state():
    """A beam search in one loop: the history and the recurrent state follow their beams, and it may stop early."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.cell, self.out = nn.Embedding(11, 8), nn.GRUCell(8, 8), nn.Linear(8, 11)

        def forward(self, start, limit):
            def going(t, tokens, score, h, done):
                return (t < limit) & ~done.all()

            def step(t, tokens, score, h, done):
                h = self.cell(self.embed(tokens.index_select(1, t.reshape(1))[:, 0]), h)
                logp = (self.out(h) * 4).log_softmax(1)
                stay = torch.where(torch.arange(11) == 0, 0.0, -INF)
                score, flat = (score[:, None] + torch.where(done[:, None], stay, logp)).flatten().topk(3)
                beam, word = flat // 11, flat % 11
                tokens = tokens[beam].index_copy(1, t.reshape(1) + 1, word[:, None])
                return t + 1, tokens, score, h[beam], done[beam] | (word == 0)

            first = torch.tensor(0), torch.ones(3, 9, dtype=torch.long), torch.tensor([0, -INF, -INF])
            return torch.while_loop(going, step, (*first, start.repeat(3, 1), torch.zeros(3, dtype=torch.bool)))

    more = [(torch.randn(1, 8), torch.tensor(n)) for n in (0, 1, 8)]
    return Case(M(), (torch.randn(1, 8), torch.tensor(6)), more_args=more)


@case
def experts_that_get_no_tokens():
    """Each expert takes the tokens routed to it, which may be none or all, and adds its results back."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 24), nn.SiLU(), nn.Linear(24, 8)) for _ in range(4))

        def forward(self, x, logits):
            share, who = logits.softmax(1).topk(2)
            out = torch.zeros_like(x)
            for e, expert in enumerate(self.experts):
                token, slot = torch.where(who == e)
                out.index_add_(0, token, expert(x[token]) * share[token, slot, None])
            return out

    n = Dim("n", max=64)
    more = [(torch.randn(7, 8), torch.arange(4.0).repeat(7, 1)), (torch.randn(1, 8), torch.randn(1, 4))]
    return Case(M(), (torch.randn(13, 8), torch.randn(13, 4)), ({0: n}, {0: n}), more)


@case
def packed_sequences_split_by_their_lengths():
    """Attention within pieces whose lengths are data. Lengths that do not add up are an error, not a wild read."""

    def f(x, ends):
        lengths = ends.diff().tolist()
        for n in lengths:
            torch._check(n >= 0)
        done = [(p @ p.T / 3).softmax(1) @ p for p in x.split(lengths)]
        return torch.cat(done), torch.stack([d.sum(0) for d in done])

    def args(*ends):
        return torch.randn(12, 8), torch.tensor(ends)

    more = [args(0, 1, 11, 12), args(0, 0, 12, 12)]
    return Case(f, args(0, 3, 8, 12), more_args=more, raises=[args(0, 3, 8, 14), args(0, 8, 3, 12)])


@case
def ring_cache_takes_chunks_that_wrap():
    """A sliding-window cache is written modulo its size, in chunks of any length, and masked by stored positions."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(1, 1, 8, 16))
            self.register_buffer("stamp", torch.full((8,), -100))
            self.register_buffer("seen", torch.tensor(0))

        def forward(self, q, k):
            now = self.seen + torch.arange(q.shape[2])
            self.keys[:, :, now % 8] = k
            self.stamp[now % 8] = now
            self.seen += q.shape[2]
            age = now[:, None] - self.stamp
            return F.scaled_dot_product_attention(q, self.keys, self.keys, (age >= 0) & (age < 4), enable_gqa=True)

    n = Dim("n", max=5)
    calls = [(torch.randn(1, 2, t, 16), torch.randn(1, 1, t, 16)) for t in (3, 1, 5, 1, 4, 5, 2)]
    return Case(M(), calls[0], ({2: n}, {2: n}), calls[1:])


@case
def vocoder_with_reparametrised_weights():
    """Weight norm on a transposed convolution, spectral norm, and an orthogonal map are all weights in the end."""
    net = nn.Sequential(
        parametrizations.weight_norm(nn.ConvTranspose1d(6, 4, 8, 4, 2)),
        nn.LeakyReLU(0.1),
        parametrizations.weight_norm(nn.Conv1d(4, 4, 3, dilation=3, padding=3), dim=None),
        parametrizations.spectral_norm(nn.Conv1d(4, 5, 1)),
        nn.AdaptiveAvgPool1d(7),
        parametrizations.orthogonal(nn.Linear(7, 7)),
        parametrizations.orthogonal(nn.Linear(7, 3)),
    )
    return Case(net, (torch.randn(2, 6, 9),))


@case
def spectrogram_of_any_length():
    """A log-mel front end over a dynamic number of samples, with a window shorter than the transform."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.hann_window(50))
            self.register_buffer("bands", torch.rand(10, 33))

        def forward(self, wave):
            wave = torch.cat([wave[:, :1], wave[:, 1:] - 0.97 * wave[:, :-1]], 1)
            power = torch.stft(wave, 64, 20, 50, self.window, return_complex=True)[..., :-1].abs() ** 2
            mel = (self.bands @ power).clamp(min=1e-10).log10()
            return torch.maximum(mel, mel.amax() - 8)

    more = [(torch.randn(2, n),) for n in (100, 119, 120, 1601)] + [(torch.zeros(2, 200),)]
    return Case(M(), (torch.randn(2, 410),), ({1: Dim.DYNAMIC(min=100, max=4000)},), more)


@case
def frames_repeated_by_predicted_durations():
    """Speech synthesis: durations from the data set the length that convolutions and upsampling then work on."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.up = nn.Conv1d(6, 6, 3, padding=1), nn.ConvTranspose1d(6, 1, 4, 2, 1)

        def forward(self, x, durations):
            frames = x.repeat_interleave(durations.round().clamp(1, 6).long(), 2)
            torch._check(frames.shape[2] >= 5)
            torch._check(frames.shape[2] <= 30)
            return self.up(F.interpolate(self.mix(frames).relu(), scale_factor=2.0))

    x = torch.randn(1, 6, 5)
    return Case(M(), (x, torch.rand(5) * 6), more_args=[(x, torch.zeros(5)), (x, torch.full((5,), 9.0))])


@case
def attention_over_the_images_that_are_real():
    """Padding images are dropped by a mask, the rest go through masked attention, and land in the text's slots."""

    def f(images, text, slots):
        real = images[images.flatten(1).abs().sum(1) > 0]
        q = real.reshape(-1, 4, 2, 4).transpose(1, 2)
        bias = real.new_zeros(real.shape[0], 1, 4, 4).masked_fill(real[:, None, None, :, 0] > 1.5, -9.0)
        seen = (q @ q.mT / 2 + bias).softmax(-1) @ q
        return text.masked_scatter(slots[:, None], seen.transpose(1, 2).reshape(-1, 8))

    def args(real, slots):
        return torch.randn(3, 4, 8) * torch.tensor(real)[:, None, None], torch.randn(14, 8), torch.randperm(14) < slots

    more = [args([0, 0, 0], 0), args([0, 1, 0], 4), args([1, 1, 1], 12)]
    return Case(f, args([1, 0, 1], 8), more_args=more, raises=[args([1, 0, 0], 8)])


@case
def branch_on_a_flag_that_is_set_afterwards():
    """The first call fills a cache and later ones read it; the flag flips after the branch, inside a nest of two."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(6, 6)
            self.register_buffer("ready", torch.tensor([False]))
            self.register_buffer("memory", torch.zeros(3, 6))

        def forward(self, x):
            def later(x):
                return torch.cond(x.sum() > 0, lambda: self.memory + x, lambda: self.memory * 0.5)

            y = torch.cond(self.ready, later, lambda x: self.project(x), (x,))
            self.ready.fill_(True)
            self.memory.copy_(y)
            return y * 2

    x = torch.rand(3, 6)
    return Case(M(), (x,), more_args=[(x,), (-x,), (x,)])


@case
def loop_with_a_python_counter_filters_inside():
    """A loop carries a plain integer, which indexes; its body selects by a mask, so a size changes each time round."""

    def f(x):
        def step(i, total):
            torch._check(i >= 0)
            torch._check(i < x.shape[0])
            row = x.select(0, i)
            return i + 1, total * 0.5 + row[row > total].square().sum() / (i + 1)

        return torch.while_loop(lambda i, total: i < x.shape[0], step, (0, x.new_zeros(())))[1]

    return Case(f, (torch.randn(5, 9),), ({0: Dim("n", max=20)},), [(-torch.rand(3, 9),), (torch.randn(11, 9),)])


@case
def branch_on_a_count_from_the_data():
    """A branch is chosen by how many rows passed, and takes those rows; one side reduces over them, so needs some."""

    def f(x):
        found = x[x[:, 0] > 0]

        def some(rows):
            return rows.softmax(0).transpose(0, 1) @ rows

        return torch.cond(found.shape[0] > 0, some, lambda rows: x.transpose(0, 1) @ x, (found,))

    return Case(f, (torch.randn(9, 4),), more_args=[(-torch.rand(9, 4),), (torch.rand(9, 4),)])


@case
def linear_recurrence_as_an_associative_scan():
    """A state-space layer's recurrence, forwards and in reverse, through associative_scan."""
    from torch._higher_order_ops.associative_scan import associative_scan

    def join(left, right):
        return left[0] * right[0], left[1] * right[0] + right[1]

    def f(decay, x):
        pair = decay.sigmoid(), x
        return [associative_scan(join, pair, 1, back, "generic")[1] for back in (False, True)]

    return Case(f, (torch.randn(2, 9, 4), torch.randn(2, 9, 4)))


@case
def autocast_with_a_full_precision_island():
    """Inside autocast, a region turns it off for position angles; dtypes and values follow each region's rule."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.q = nn.Linear(8, 8)
            self.register_buffer("rate", 100 ** -torch.linspace(0, 1, 8)[None])

        def forward(self, x, positions):
            with torch.autocast("cpu", torch.bfloat16):
                q = self.q(x)
                with torch.autocast("cpu", enabled=False):
                    angle = positions[:, None].float() @ self.rate
                y = (q * angle.cos()) @ x.mT
                return y, angle, torch.cat([y, x], 2)

    return Case(M(), (torch.randn(2, 6, 8), torch.arange(6) + 3001), tol=3e-2)


@case
def one_convolution_under_three_norms():
    """A head shared across pyramid levels has a batch norm for each, and its raw result is also returned."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 6, 3, padding=1)
            self.norms = nn.ModuleList(_trained(nn.BatchNorm2d(6, affine=i != 1)) for i in range(3))
            self.before = _trained(nn.BatchNorm2d(4))
            self.norms[0].weight[:2] = torch.tensor([0.0, -2.0])

        def forward(self, a, b):
            raw = self.conv(a)
            pooled = F.max_pool2d(self.conv(b), 2)
            return self.norms[0](raw), self.norms[1](raw), raw, self.norms[2](pooled), self.conv(self.before(b))

    return Case(M(), (torch.randn(2, 4, 8, 8), torch.randn(2, 4, 4, 4)))


@case
def dead_channel_in_a_half_precision_norm():
    """A channel with no variance has a huge scale: folded into float16 weights it would overflow; eager is finite."""
    conv, norm = nn.Conv2d(3, 4, 1, bias=False), _trained(nn.BatchNorm2d(4, eps=1e-10))
    conv.weight[1] = torch.tensor([2.0, 0, 0])[:, None, None]
    norm.running_var[1], norm.running_mean[1], norm.weight[1] = 0, 0, 1
    x = torch.randn(2, 3, 5, 5)
    x[:, 0] = 0
    return Case(nn.Sequential(conv, norm).half(), (x.half(),), tol=1e-2)


@case
def handwritten_norms_that_are_not_layer_norm():
    """The scale lies along another axis, or widens the result, or the mean and the variance use different axes."""

    def f(x, g):
        d = x - x.mean(-1, keepdim=True)
        n = d / (d.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()
        crossed = d / (d.pow(2).mean(-2, keepdim=True) + 1e-5).sqrt()
        rms = x[..., :1] * (x[..., :1].pow(2).mean(-1, keepdim=True) + 0.1).rsqrt()
        return n * g[:, None] + g, crossed * g, rms * g, n * g[:, None, None, None], d

    return Case(f, (torch.randn(2, 8, 8), torch.randn(8)))


@case
def parallel_projections_that_differ():
    """Products of one input differ in bias, width, rank and dtype, and one reads the input after it was changed."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 4, bias=False), nn.Linear(16, 16)
            self.late, self.wide = nn.Linear(16, 16), nn.Linear(16, 16).double()
            self.u, self.w = nn.Parameter(torch.randn(16)), nn.Parameter(torch.randn(16))

        def forward(self, x):
            x = x.tanh()
            q, k, v = self.q(x), self.k(x)[..., None, None], self.v(x)
            rest = x @ self.u, x @ self.w, self.wide(x.double()), torch.addmm(q, x, self.v.weight, beta=0.5, alpha=2)
            x[:, ::2] += 1
            q.relu_()
            return q, k, v, self.late(x), *rest

    return Case(M(), (torch.randn(5, 16),), strides=True)


@case
def zero_constants_do_not_erase_nan():
    """A zero gate, a zero weight or x - x still lets NaN and infinity through, and adding zero loses a minus sign."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.branch = nn.Parameter(torch.zeros(6)), nn.Linear(6, 6)
            self.branch.weight.zero_()

        def forward(self, x, y):
            zeros = torch.zeros_like(x)
            return y + self.gate * x, self.branch(x), x * 0, x - x, x / x, 1 / (x + zeros), 1 / (zeros - x), x == x

    x = torch.randn(4, 6)
    x[0, 1], x[1, 2], x[2, 3], x[2, 4] = NAN, INF, -0.0, 0.0
    return Case(M(), (x, torch.randn(4, 6)))


@case
def split_pieces_rejoined_out_of_order():
    """Pieces of a split are joined in another order, along another axis, with one twice, and with a stranger's."""

    def f(x, y):
        a, b, c = x.split([2, 2, 2], 1)
        d, e, _ = y.split([2, 2, 2], 1)
        same = torch.cat([a, b, c], 1)
        same[0] = 7
        return torch.cat([b, a, c], 1), torch.cat([a, b, c]), torch.cat([a, e, c], 1), torch.cat([d, d], 1), same, x + 0

    return Case(f, (torch.randn(6, 6), torch.randn(6, 6)))


@case
def hashes_of_positions_pass_two_to_the_31():
    """Arithmetic on arange is 64-bit when it is int64 and wraps when it is int32, also where it then indexes."""

    def f(table):
        i = torch.arange(table.shape[0])
        small = i.int() * 1_500_000_001
        big = i * 2_654_435_761
        wrapped = i * 6_364_136_223_846_793_005
        return big, small // 7, table[big % 13], table[(small % 13).long()], table[wrapped % 13], wrapped // 2**40

    return Case(f, (torch.randn(40, 3),), ({0: Dim("n", min=13, max=500)},), [(torch.randn(333, 3),)])


@case
def batch_recovered_from_a_multiple():
    """The batch is known only as rows / 49, whose reciprocal is inexact; rows that are no multiple are refused."""

    def f(x):
        images = x.reshape(-1, 49, 4)
        return images.mean(1) + torch.arange(images.shape[0])[:, None]

    more = [(torch.randn(49 * n, 4),) for n in (2, 6, 23, 32)]
    return Case(f, (torch.randn(147, 4),), ({0: 49 * Dim("b", max=32)},), more, raises=[(torch.randn(100, 4),)])


@case
def image_padded_to_whole_windows():
    """Pad any height and width to multiples of 4, shift, work in windows, and crop back."""

    def f(x):
        _, h, w = x.shape
        y = F.pad(x, (0, -w % 4, 0, -h % 4)).roll((-2, -2), (1, 2))
        windows = y.reshape(3, (h + 3) // 4, 4, (w + 3) // 4, 4)
        windows = windows - windows.mean((2, 4), keepdim=True)
        return windows.reshape(y.shape).roll((2, 2), (1, 2))[:, :h, :w] + x

    side = Dim.DYNAMIC(min=5, max=64)
    more = [(torch.randn(3, h, w),) for h, w in ((5, 7), (13, 30), (63, 6))]
    return Case(f, (torch.randn(3, 10, 15),), ({1: side, 2: side},), more)


@case
def subsampled_conformer_of_any_length():
    """Two strided convolutions shorten a dynamic length; relative scores are then shifted by a pad and a reshape."""

    def f(x, taps, table):
        y = F.conv1d(F.conv1d(x, taps, stride=2).relu(), taps, stride=2).mT
        t = y.shape[1]
        scores = y @ table[32 - t : 31 + t].T
        shifted = F.pad(scores, (1, 0)).reshape(1, 2 * t, t)[:, 1:].reshape(1, t, 2 * t - 1)[..., :t]
        return (y @ y.mT + shifted).softmax(-1) @ y

    rest = torch.randn(4, 4, 3) / 4, torch.randn(64, 4)
    more = [(torch.randn(1, 4, n), *rest) for n in (20, 21, 22, 23, 100)]
    return Case(f, (torch.randn(1, 4, 41), *rest), ({2: Dim.DYNAMIC(min=20, max=100)}, None, None), more)


@case
def saliency_of_a_small_classifier():
    """A saliency map is the gradient of a score with respect to the image, through a convolution and activations."""

    def f(image, w):
        with torch.enable_grad():
            x = image.clone().requires_grad_()
            score = F.avg_pool2d(F.gelu(F.conv2d(x, w, padding=1)), 2).square().sum()
            (slope,) = torch.autograd.grad(score, x)
        return slope.detach().abs().amax(1)

    return Case(f, (torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3) / 4))


@case
def forces_are_the_gradient_of_an_energy():
    """An interatomic potential returns its energy's gradient with respect to the positions, at inference."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(4, 8)), nn.Parameter(torch.randn(8))

        def forward(self, positions, i, j):
            with torch.enable_grad():
                p = positions.clone().requires_grad_()
                r = (p[i] - p[j]).square().sum(1, keepdim=True)
                energy = (F.silu((r - torch.arange(4.0)).cos() @ self.a) * self.b).sum()
                (slope,) = torch.autograd.grad(energy, p)
            return energy.detach(), -slope.detach()

    return Case(M(), (torch.randn(5, 3), torch.tensor([0, 0, 1, 2, 4]), torch.tensor([1, 2, 3, 4, 3])))


@case
def flex_attention_with_a_score_function():
    """flex_attention with a distance penalty for each head and a causal cut."""
    from torch.nn.attention.flex_attention import flex_attention

    def f(q, k, v):
        def penalty(score, batch, head, i, j):
            return torch.where(i >= j, score - (head + 1) * 0.25 * (i - j), -INF)

        return flex_attention(q, k, v, score_mod=penalty)

    return Case(f, tuple(torch.randn(1, 2, 12, 16) for _ in range(3)))
