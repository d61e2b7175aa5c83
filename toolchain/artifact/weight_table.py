"""weights.json: the module's `state_dict`, and the blocks of weights.bin that are made from each of its tensors."""

import msgspec

from toolchain.artifact.elements import ITEM_BYTES
from toolchain.errors import ArtifactError
from toolchain.trace.record.json_io import Count, NewerVersionError, decode_versioned

TABLE_VERSION = 1


class NamedWeight(msgspec.Struct, frozen=True):
    names: tuple[str, ...]  # tied weights have several
    dtype: str
    shape: tuple[Count, ...]
    crc32: int  # of its row-major bytes, as the module had them


class WeightBlock(msgspec.Struct, frozen=True):
    offset: Count  # in weights.bin
    bytes: Count
    weights: tuple[Count, ...]  # positions in the table
    is_separable: bool  # some of its weights can be replaced without the others


class WeightTable(msgspec.Struct, frozen=True):
    weights: tuple[NamedWeight, ...]
    blocks: tuple[WeightBlock, ...]  # by rising offset
    checksum_places: tuple[Count, ...]  # where model.so keeps the checksum of weights.bin
    version: int = TABLE_VERSION


def decode_weight_table(text: bytes, weight_bytes: int, library_bytes: int) -> WeightTable:
    """The two sizes are those of weights.bin and of model.so."""
    try:
        table = decode_versioned(text, WeightTable, "version", TABLE_VERSION)
    except NewerVersionError as error:
        raise ArtifactError(f"the table of weights {error}") from None
    except ValueError as error:
        raise ArtifactError(f"the table of weights is damaged ({error})") from error
    ends = [0, *(block.offset + block.bytes for block in table.blocks)]
    in_order = all(end <= block.offset for end, block in zip(ends, table.blocks)) and ends[-1] <= weight_bytes
    are_known = all(k < len(table.weights) for block in table.blocks for k in block.weights)
    are_typed = all(weight.names and weight.dtype in ITEM_BYTES for weight in table.weights)
    if not (in_order and are_known and are_typed and all(at + 8 <= library_bytes for at in table.checksum_places)):
        raise ArtifactError("the table of weights is damaged (it does not fit the artifact)")
    return table


def with_checksum(library: bytes, places: tuple[int, ...], weights_crc32: int) -> bytes:
    """Returns the library with that checksum of weights.bin, against which it checks the weights that it is given."""
    sealed = bytearray(library)
    for place in places:
        sealed[place : place + 8] = weights_crc32.to_bytes(8, "little")
    return bytes(sealed)
