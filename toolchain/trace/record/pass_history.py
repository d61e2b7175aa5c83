"""The pass history of a pre-grad node, and what each pass does in a user's words."""

import msgspec

DECOMPOSE = "decompose"

PASS_MEANINGS = {
    DECOMPOSE: "written in tc's own operators",
    "dead_code": "removed, since no output depends on it",
    "cse": "merged into an equal node",
    "simplify": "simplified by an exact identity",
    "fold_constants": "evaluated at build time",
    "sink_weights": "its weights moved into a branch or loop",
    "fold_sunk": "evaluated at build time, inside a branch or loop",
    "fold_ranges": "its value follows from the ranges of its operands",
    "simplify_folded": "simplified, now that its operands are known",
    "fold_affine": "a per-channel scale and shift went into a convolution's weights",
    "merge_projections": "products of the same input became one",
    "pad_channels": "its input channels were padded to whole vectors",
    "narrow_biases": "its bias is stored in 16 bits, which hold it exactly",
    "quantize_weights": "its weights were rounded to 8 bits, with a scale for each output",
    "pack_weights": "its weights were laid out for the kernel",
}


class Rewrite(msgspec.Struct, frozen=True, array_like=True):
    """What one pass did to the graph nodes of one pre-grad node."""

    name: str  # the pass, as `tc build --dump` names it
    removed: tuple[str, ...]  # operators of the tensor graph
    added: tuple[str, ...]
    partners: tuple[str, ...]  # a few other calls of the same operator, with which it now shares a node
