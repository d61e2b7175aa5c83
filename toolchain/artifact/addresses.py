"""addresses.json: which statement of its kernel each address of a CPU model's library belongs to."""

from bisect import bisect_right

import msgspec

from toolchain.errors import ArtifactError
from toolchain.trace.record.json_io import Count, NewerVersionError, decode_versioned

ADDRESSES_VERSION = 1

SHARED = -1  # a driver that kernels share, or a kernel's own loops
RUNTIME = -2  # the wrapper, the thread pool and all else


class AddressTable(msgspec.Struct, frozen=True):
    """Addresses are those in the file. It holds no names, since a launch's handle gives its statements their nodes."""

    anchor: Count  # the address of `tc_abi_version`, which shows where the library was loaded
    starts: list[Count]  # rising. The last is the end of the library's code
    owners: list[int]  # from each start on: a position among the kernel's statements, SHARED or RUNTIME
    version: int = ADDRESSES_VERSION

    def owner(self, address: int) -> int:
        run = bisect_right(self.starts, address)
        return self.owners[run - 1] if run else RUNTIME


def decode_addresses(text: bytes) -> AddressTable:
    try:
        table = decode_versioned(text, AddressTable, "version", ADDRESSES_VERSION)
    except NewerVersionError as error:
        raise ArtifactError(f"the address table {error}") from None
    except ValueError as error:
        raise ArtifactError(f"the address table is damaged ({error})") from error
    if not table.starts or len(table.starts) != len(table.owners):
        raise ArtifactError("the address table is damaged (it does not have an owner for each start)")
    return table
