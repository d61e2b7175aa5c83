"""Pieces of real models, on which tc must be no slower than eager PyTorch. `benchmarks.cliffs` times them.

`PIECES[name](scale)` gives (module, args). The scale is 1 on the CPU and 16 on a GPU.
"""

import torch
import torch.nn.functional as F
from torch import nn, randn


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *args):
        return self.function(*args)


def randint(end, *shape):
    return torch.randint(end, shape)


def written_out_attention(q, k, v):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.transpose(-1, -2) / 8).masked_fill(hidden, float("-inf")).softmax(-1) @ v


def sliding_window(q, k, v):
    at = torch.arange(q.shape[2], device=q.device)
    return F.scaled_dot_product_attention(q, k, v, (at[:, None] >= at) & (at[:, None] - at < 128))


def top_p(scores):
    ordered = scores.softmax(-1).sort(-1, descending=True)[0]
    return torch.where(ordered.cumsum(-1) - ordered < 0.9, ordered, 0)


def messages(x, source, target):
    return torch.zeros_like(x).index_add(0, target, x[source])


def log_mel(wave, filters):
    window = torch.hann_window(400, device=wave.device)
    return (
        (filters @ torch.stft(wave, 400, 160, window=window, return_complex=True).abs() ** 2).clamp(min=1e-10).log10()
    )


def positional(points):
    angles = points[..., None] * 2.0 ** torch.arange(10, device=points.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


def kriging(points, values):
    kernel = (-torch.cdist(points, points)).exp() + torch.eye(len(points), device=points.device)
    return torch.cholesky_solve(values, torch.linalg.cholesky(kernel))


def lstm(scale):
    layers = nn.LSTM(256, 512, 2, batch_first=True)
    return Function(lambda x: layers(x)[0], layers), (randn(4 * scale, 100, 256),)


def experts(scale):
    rows = 256 * scale
    ends = (torch.arange(1, 17) * rows // 16).int()
    return Function(torch._grouped_mm), (randn(rows, 1024).bfloat16(), randn(16, 1024, 512).bfloat16(), ends)


def bags(scale):
    table = nn.EmbeddingBag(200000, 64, mode="mean")
    return table, (randint(200000, 40000 * scale), torch.arange(0, 40000 * scale, 20))


def gru(scale):
    layers = nn.GRU(128, 256, bidirectional=True)
    return Function(lambda x: layers(x)[0], layers), (randn(200, 2 * scale, 128),)


def uneven_experts(scale):
    """Many small experts, some of which get no rows, with weights that lie as a `Linear`'s do."""
    rows = 512 * scale
    ends = (torch.linspace(0, 1, 33)[1:] ** 3 * rows).round().int()
    weights = randn(32, 256, 512).bfloat16()
    return Function(lambda x, w, ends: F.silu(torch._grouped_mm(x, w.mT, ends))), (
        randn(rows, 512).bfloat16(),
        weights,
        ends,
    )


def biased_attention(q, k, v, bias):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5 + bias, -1) @ v


def grouped_query(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def spherical(points):
    x, y, z = points
    return torch.atan2(y, x), torch.acos(z.tanh()), torch.hypot(x, y).log1p() ** 1.7, x.expm1()


def small_solves(a, b):
    return torch.linalg.solve(a @ a.mT + 8 * torch.eye(8, device=a.device), b)


def fft_convolution(x, kernel):
    n = 2 * x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x, n) * torch.fft.rfft(kernel, n), n)[..., : n // 2]


def shrink(images):
    return F.interpolate(images, (224, 224), mode="bilinear", antialias=True)


def channels_last(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


def qkv(*shape):
    return tuple(randn(shape) for _ in "qkv")


PIECES = {
    "written_out_attention": lambda s: (Function(written_out_attention), qkv(s, 8, 1024, 64)),
    "sliding_window": lambda s: (Function(sliding_window), qkv(s, 4, 2048, 64)),
    "one_query": lambda s: (
        Function(F.scaled_dot_product_attention),
        (randn(1, 8, 1, 64), *qkv(1, 8, 4096 * s, 64)[:2]),
    ),
    "experts": experts,
    "lstm": lstm,
    "depthwise": lambda s: (nn.Conv2d(96, 96, 7, padding=3, groups=96), (randn(4 * s, 96, 56, 56),)),
    "conv3d": lambda s: (nn.Conv3d(32, 32, 3, padding=1), (randn(s, 32, 24, 32, 32),)),
    "transposed_conv": lambda s: (nn.ConvTranspose2d(128, 64, 4, 2, 1), (randn(s, 128, 64, 64),)),
    "thin_conv": lambda s: (nn.Conv2d(64, 3, 3, padding=1), (randn(s, 64, 256, 256),)),
    "positional": lambda s: (Function(positional), (randn(50000 * s, 3),)),
    "mish": lambda s: (nn.Mish(), (randn(s, 64, 160, 160),)),
    "top_p": lambda s: (Function(top_p), (randn(s, 128256),)),
    "top_k": lambda s: (Function(lambda x: x.topk(50)[0]), (randn(4 * s, 128256),)),
    "nearest_neighbours": lambda s: (
        Function(lambda x: torch.cdist(x, x).topk(16, largest=False)[0][..., 1:]),
        (randn(s, 2048, 3),),
    ),
    "cumulative_product": lambda s: (Function(lambda x: x.sigmoid().cumprod(-1)), (randn(8192 * s, 192),)),
    "messages": lambda s: (
        Function(messages),
        (randn(20000, 128), randint(20000, 100000 * s), randint(20000, 100000 * s)),
    ),
    "bags": bags,
    "unique": lambda s: (Function(torch.unique), (randint(50000, 200000 * s),)),
    "log_mel": lambda s: (Function(log_mel), (randn(s, 480000), randn(80, 201).abs())),
    "long_fft": lambda s: (Function(lambda x: torch.fft.fft(x).abs()), (randn(16 * s, 65536),)),
    "kriging": lambda s: (Function(kriging), (randn(384, 8), randn(384, s))),
    "warp": lambda s: (
        Function(lambda x, grid: F.grid_sample(x, grid.tanh(), align_corners=False)),
        (randn(s, 64, 128, 128), randn(s, 128, 128, 2)),
    ),
    "upsampling": lambda s: (nn.Upsample(scale_factor=4, mode="bilinear"), (randn(s, 21, 128, 128),)),
    "max_pool": lambda s: (nn.MaxPool2d(5, 1, 2), (randn(s, 256, 80, 80),)),
    "log_likelihood": lambda s: (Function(F.cross_entropy), (randn(128 * s, 50257), randint(50257, 128 * s))),
    "double_product": lambda s: (Function(torch.matmul), (randn(256 * s, 1024).double(), randn(1024, 1024).double())),
    "int8_product": lambda s: (
        Function(torch._int_mm),
        ((randint(200, 256 * s, 1024) - 100).char(), (randint(200, 1024, 1024) - 100).char()),
    ),
    "biased_attention": lambda s: (Function(biased_attention), (*qkv(4 * s, 12, 197, 64), randn(12, 197, 197))),
    "grouped_query": lambda s: (Function(grouped_query), (randn(1, 32, 1, 128), *qkv(1, 4, 2048 * s, 128)[:2])),
    "uneven_experts": uneven_experts,
    "gru": gru,
    "depthwise_last": lambda s: (nn.Conv2d(144, 144, 3, 2, 1, groups=144), (channels_last(4 * s, 144, 56, 56),)),
    "depthwise_1d": lambda s: (nn.Conv1d(512, 512, 31, padding=15, groups=512), (randn(2 * s, 512, 1000),)),
    "narrow_groups": lambda s: (nn.Conv2d(128, 128, 3, padding=1, groups=32), (randn(2 * s, 128, 56, 56),)),
    "conv1d": lambda s: (nn.Conv1d(64, 64, 7, padding=9, dilation=3), (randn(s, 64, 16000),)),
    "spherical": lambda s: (Function(spherical), (randn(3, 300000 * s),)),
    "double_math": lambda s: (
        Function(lambda x: x.sin() * (-x * x).exp() + x.erf().tanh()),
        (randn(400000 * s).double(),),
    ),
    "sort_rows": lambda s: (Function(lambda x: x.sort(stable=True)), (randn(64 * s, 4096),)),
    "top_1000": lambda s: (Function(lambda x: x.topk(1000)[0]), (randn(2 * s, 200000),)),
    "median": lambda s: (Function(lambda x: x.median(-1)[0]), (randn(256 * s, 1001),)),
    "long_cumsum": lambda s: (Function(lambda x: x.abs().cumsum(0)), (randn(1000000 * s),)),
    "boolean_mask": lambda s: (Function(lambda x: x[x > 0.5]), (randn(1000000 * s),)),
    "fft_convolution": lambda s: (Function(fft_convolution), (randn(2 * s, 64, 4096), randn(64, 4096))),
    "fft2": lambda s: (Function(lambda x: torch.fft.rfft2(x).abs()), (randn(s, 16, 256, 256),)),
    "small_solves": lambda s: (Function(small_solves), (randn(2000 * s, 8, 8), randn(2000 * s, 8, 1))),
    "antialiased": lambda s: (Function(shrink), (randn(s, 3, 720, 1280),)),
    "smoothed_loss": lambda s: (
        nn.CrossEntropyLoss(label_smoothing=0.1),
        (randn(2 * s, 21, 128, 128), randint(21, 2 * s, 128, 128)),
    ),
}
