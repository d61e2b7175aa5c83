"""Layers of real models that PyTorch's operator samples leave out or cover thinly, with dynamic sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.frontend.reference import Evaluated, exported
from tests.support import assert_same, check, planned
from toolchain.compiler.ir import graph as g

ANY = Dim.DYNAMIC


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def agrees(model, *args, more=(), dynamic=None):
    """As `check`, under the reference evaluator, which is far quicker than a build."""
    evaluated = Evaluated(exported(model, *args, dynamic=dynamic))
    with torch.no_grad():
        for inputs in (args, *more):
            assert_same(evaluated(*inputs), model(*inputs))


def nodes(model, *args, kind):
    return [node for node in planned(model, *args).graph.walk() if isinstance(node.op, kind)]


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 3, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 3, "bias": False, "num_layers": 2}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.GRU, {"bias": False, "batch_first": True}),
        (nn.RNN, {"num_layers": 2}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_recurrent_layers(layer, options):
    model = layer(5, 7, **options).eval()
    for shape in ((4, 3, 5), (1, 1, 5), (6, 5)):
        agrees(model, torch.randn(shape))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_serves_any_length_and_batch(layer):
    model = layer(5, 20, bidirectional=True, batch_first=True)
    more = [(torch.randn(1, 1, 5),), (torch.randn(2, 33, 5),)]
    check(model, torch.randn(3, 6, 5), more=more, dynamic=({0: Dim("batch"), 1: Dim("steps")},))


def test_an_lstm_starts_from_the_given_state():
    agrees(nn.LSTM(4, 6, 2).eval(), torch.randn(5, 2, 4), (torch.randn(2, 2, 6), torch.randn(2, 2, 6)))


def test_an_lstm_has_three_products_whatever_its_length():
    """One projects the inputs, and the loop takes two steps at a time."""
    assert len(nodes(nn.LSTM(8, 16), torch.randn(100, 2, 8), kind=g.Matmul)) == 3


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells(cell):
    agrees(cell(5, 7), torch.randn(3, 5))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1, "output_padding": 1},
        {"kernel_size": (4, 1), "stride": (2, 3), "padding": (1, 0), "groups": 2},
        {"kernel_size": 3, "stride": 2, "dilation": 2, "groups": 4, "bias": False},
        {"kernel_size": 3, "padding": 3},
    ],
)
def test_transposed_convolution_of_any_image_size(options):
    model, more = nn.ConvTranspose2d(4, 8, **options), [(torch.randn(3, 4, 9, 6),)]
    check(model, torch.randn(2, 4, 7, 8), more=more, dynamic=({0: ANY, 2: ANY, 3: ANY},))


@pytest.mark.parametrize("window", [16, 13])
def test_a_transposed_convolution_multiplies_no_inserted_zeros(window):
    (conv,) = nodes(nn.ConvTranspose1d(6, 5, window, stride=8), torch.randn(1, 6, 50), kind=g.Conv)
    assert math.prod(conv.args[1].shape) == 6 * 5 * window and conv.shape[-1] in (50, 51)


IMAGE_FUNCTIONS = {
    "antialiased bilinear": lambda x: F.interpolate(x, (5, 4), mode="bilinear", antialias=True),
    "antialiased bicubic": lambda x: F.interpolate(x, scale_factor=0.5, mode="bicubic", antialias=True),
    "antialiased corners": lambda x: F.interpolate(x, (6, 20), mode="bicubic", antialias=True, align_corners=True),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, (7, 9)),
    "area": lambda x: F.interpolate(x, (3, 4), mode="area"),
    "grid": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), "bilinear", "reflection", False),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
    "fold": lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "reflect": lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
    "fourier": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 0.5, x.shape[2:]),
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    "median": lambda x: x.median(-1).values + x.kthvalue(2, -1).values,
    "logcumsumexp": lambda x: (x * 200).logcumsumexp(-1),
    "searchsorted": lambda x: torch.searchsorted(x.sort().values, x),
}


@pytest.mark.parametrize("name", IMAGE_FUNCTIONS)
def test_any_image_size(name):
    more = [(torch.randn(3, 4, 21, 13),), (torch.randn(2, 4, 8, 9),)]
    if name == "unpool" and torch.__version__ < "2.13":  # this export holds the sizes to be even
        more = [(torch.randn(3, 4, 22, 14),), (torch.randn(2, 4, 8, 8),)]
    agrees(IMAGE_FUNCTIONS[name], torch.randn(2, 4, 12, 10), more=more, dynamic=[{0: ANY, 2: ANY, 3: ANY}])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_8_bit_images_resize_exactly(mode, antialias):
    def resize(x):
        return [F.interpolate(x, size, mode=mode, antialias=antialias) for size in ((7, 9), (40, 17), (20, 50))]

    agrees(resize, torch.randint(256, (1, 3, 20, 31), dtype=torch.uint8))


@pytest.mark.parametrize("factor", [1.15, 2.15])
@pytest.mark.parametrize(
    ("mode", "rank", "antialias"),
    [
        *(("nearest", rank, False) for rank in (1, 2, 3)),
        *((mode, 2, False) for mode in ("nearest-exact", "bilinear", "bicubic")),
        *((mode, 2, True) for mode in ("bilinear", "bicubic")),
        ("linear", 1, False),
        ("trilinear", 3, False),
    ],
)
def test_a_factor_is_ignored_just_where_eager_ignores_it(mode, rank, antialias, factor):
    def resize(x):
        layouts = [x, x.movedim(1, -1).contiguous().movedim(-1, 1)]
        factors = (*[1.0] * (rank - 1), factor)
        return [F.interpolate(y, scale_factor=factors, mode=mode, antialias=antialias) for y in layouts]

    def image(channels, height, width):
        return torch.randn(1, channels, *[2, height][3 - rank :], width)

    more = [(image(channels, height, 6),) for channels in (3, 4) for height in (5, 130)]
    agrees(resize, image(5, 9, 21), more=more, dynamic=[{1: ANY, rank: ANY, rank + 1: ANY}])
    for example in more[1:3]:
        agrees(resize, *example)


@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize("settings", [(2,), (2, 2, 1), (3, 2, 1), (1, 3), (2, 4, 1, 3)], ids=str)
def test_max_pooling_of_any_length(settings, ceil):
    layers = nn.Sequential(nn.MaxPool1d(*settings, ceil_mode=ceil))
    more = [(torch.randn(2, 3, n),) for n in range(12, 18)]
    agrees(layers, torch.randn(2, 3, 20), more=more, dynamic=({2: Dim("n", min=12, max=64)},))


def test_a_recurrent_layer_under_autocast_has_eagers_type():
    class Cast(nn.RNN):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    agrees(Cast(3, 4), torch.randn(5, 2, 3), more=[(torch.randn(7, 2, 3),)], dynamic=({0: ANY},))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_of_any_number_and_length(mode):
    model = nn.EmbeddingBag(9, 5, mode=mode, padding_idx=2)
    more = [(torch.tensor([2, 2, 8, 1, 1, 0, 3]), torch.tensor([0, 2, 2, 6, 7]))]
    check(model, torch.tensor([1, 2, 4, 5]), torch.tensor([0, 1, 3]), more=more, dynamic=({0: ANY}, {0: ANY}))


@pytest.mark.parametrize(("mode", "defined"), [(0, 3), (1, 3), (2, 4)])
def test_the_core_embedding_bag_says_where_each_row_went(mode, defined):
    def bags(*args):
        return torch.ops.aten._embedding_bag(*args, False, mode)[:defined]

    agrees(bags, torch.randn(9, 5), torch.tensor([1, 2, 4, 5, 8]), torch.tensor([0, 2, 2]))


def test_bags_of_one_length_need_no_scatter():
    assert not nodes(nn.EmbeddingBag(9, 5), torch.randint(9, (4, 3)), kind=g.Scatter)


class Padded(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x, hidden):
        return self.encoder(x, src_key_padding_mask=hidden)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_transformer_encoder(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first)
    model = Padded(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)).eval()
    agrees(model, torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]]))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(("mask_shape", "mask_type"), [((2, 5), 1), ((5, 5), 0), ((2, 2, 5, 5), 2)])
def test_the_attention_fast_paths(need_weights, mask_shape, mask_type):
    def attend(x, hidden, *w):
        heads = torch._native_multi_head_attention(x, x, x, 8, 2, *w[:4], hidden, need_weights, True, mask_type)
        layer = torch._transformer_encoder_layer_fwd(x, 8, 2, *w[:4], True, False, 1e-5, *w[4:], hidden, mask_type)
        return *heads[: 1 + need_weights], layer

    weights = [(24, 8), (24,), (8, 8), *[(8,)] * 5, (6, 8), (6,), (8, 6), (8,)]
    hidden = (torch.rand(mask_shape) < 0.4) & (torch.arange(5) > 0)
    agrees(attend, torch.randn(2, 5, 8), hidden, *(torch.randn(shape) * 0.4 for shape in weights))


@pytest.mark.parametrize("length", [400, 257, 3 * 5 * 7 * 11, 2**17])
def test_long_fourier_transforms(length):
    def transforms(x):
        return torch.view_as_real(torch.fft.rfft(x, norm="ortho")), torch.fft.irfft(torch.fft.rfft(x), length)

    agrees(transforms, torch.randn(2, length))


@pytest.mark.parametrize("length", [1, 2, 7, 8])
def test_windows_and_frequencies(length):
    def curves():
        windows = (torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window)
        found = [window(length, periodic) for window in windows for periodic in (False, True)]
        return *found, torch.fft.fftfreq(length, 0.5), torch.fft.rfftfreq(length)

    agrees(curves)


def test_operators_that_have_no_samples():
    def several(x, scales):
        return (
            F.rrelu(x),
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, torch.arange(3, dtype=torch.int32), 0, -8, 7),
            torch._foreach_add([x, scales], [x, scales], alpha=2),
            torch._foreach_pow([x, scales], 2),
            [torch.kaiser_window(length, periodic) for length in (1, 8) for periodic in (False, True)],
        )

    agrees(several, torch.randn(3, 20), torch.rand(3) + 0.1)


def test_a_spectrogram():
    def power(x):
        return torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs()

    check(power, torch.randn(2, 1600))


def test_solvers_serve_any_size():
    def solve(a, b):
        return torch.linalg.solve(a, b), torch.linalg.slogdet(a)[1], torch.linalg.cholesky(a @ a.mT), a.inverse()

    def system(n):
        return torch.randn(2, n, n).double(), torch.randn(2, n, 3).double()

    n = Dim("n", min=3)
    check(solve, *system(4), more=[system(9)], dynamic=[{1: n, 2: n}, {1: n}], tolerance=1e-9)
