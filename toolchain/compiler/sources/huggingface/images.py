"""The size of the images that a vision model's own preprocessing gives it."""

from collections.abc import Mapping

from toolchain.compiler.sources.huggingface.repository import Repository, Settings


def preprocessing(repository: Repository) -> Settings:
    """Returns the image processor's settings, from wherever the model's release of transformers or timm keeps them."""
    combined = repository.settings("processor_config.json")
    for settings in (combined.get("image_processor"), combined.get("video_processor")):
        if isinstance(settings, dict):
            return settings
    for file in ("preprocessor_config.json", "video_preprocessor_config.json"):
        if settings := repository.settings(file):
            return settings
    if shape := repository.settings("config.json").get("pretrained_cfg", {}).get("input_size"):
        return {"num_channels": shape[0], "size": shape[1:]}
    return {}


def image_size(settings: Settings) -> tuple[int, int] | None:
    """Returns height and width after the last step that sets them. A step that keeps the aspect gives a square."""
    for step, key in (("do_pad", "pad_size"), ("do_center_crop", "crop_size"), ("do_resize", "size")):
        # A step that is not mentioned is on if it has a size. A `pad_size` that is a number is only a multiple.
        if settings.get(step, True) and (key != "pad_size" or isinstance(settings.get(key), Mapping)):
            size = _height_and_width(settings.get(key))
            if size is not None:
                return size
    return None


def _height_and_width(size: object) -> tuple[int, int] | None:
    if isinstance(size, int):
        return size, size
    if isinstance(size, list) and len(size) == 2:
        return size[0], size[1]
    if not isinstance(size, Mapping):
        return None
    if size.get("height") and size.get("width"):
        return size["height"], size["width"]
    limits = [size[key] for key in ("shortest_edge", "longest_edge", "max_height", "max_width") if size.get(key)]
    return (min(limits), min(limits)) if limits else None
