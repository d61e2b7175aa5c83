"""What records of the first release leave out. This describes stored files, so a new pass is never added here."""

from types import MappingProxyType

# Later records carry the descriptions of their own passes.
PASS_DESCRIPTIONS = MappingProxyType(
    {
        "decompose": "written in tc's own operators",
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
)
