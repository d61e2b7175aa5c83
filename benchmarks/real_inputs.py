"""Real text and photographs, which packages carry: Python's manual, and the samples of scikit-image.

Each function returns calls to calibrate on, and other calls to score.
"""

from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

Calls = list[tuple[torch.Tensor, ...]]

SCORED_TEXT = topics["execmodel"] + topics["objects"] + topics["types"]
CALIBRATION_TEXT = topics["specialnames"][:40000]
_PHOTOGRAPHS = (("astronaut", "rocket", "camera", "immunohistochemistry"), ("chelsea", "coffee", "coins", "clock"))
_MEAN, _DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def passages(repository: str, text: str, length: int, count: int) -> torch.Tensor:
    """Returns [count, length] tokens, or fewer rows. Each has the special tokens that the tokenizer adds."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    cut = tokenizer(text, max_length=length, truncation=True, return_overflowing_tokens=True).input_ids
    return torch.tensor([ids for ids in cut if len(ids) == length][:count])


def sentences(repository: str, count: int) -> Sequence[Calls]:
    """A call is 128 tokens and their mask."""
    sets = (passages(repository, text, 128, count) for text in (CALIBRATION_TEXT, SCORED_TEXT))
    return [[(ids, torch.ones_like(ids)) for ids in tokens.split(1)] for tokens in sets]


def photographs(count: int) -> Sequence[Calls]:
    """A call is a random square of a photograph, at 224 pixels and normalised as for ImageNet."""
    import skimage.data

    def square(name: str) -> tuple[torch.Tensor]:
        pixels = torch.from_numpy(getattr(skimage.data, name)()) / 255
        image = ((pixels.view(*pixels.shape[:2], -1) - _MEAN) / _DEVIATION).permute(2, 0, 1)
        side = int(min(image.shape[1:]) * (0.5 + 0.5 * torch.rand(())))
        top, left = (int(torch.randint(extent - side + 1, ())) for extent in image.shape[1:])
        part = image[None, :, top : top + side, left : left + side]
        return (F.interpolate(part, 224, mode="bilinear", antialias=True).contiguous(),)

    torch.manual_seed(0)
    return [[square(names[k % len(names)]) for k in range(count)] for names in _PHOTOGRAPHS]
