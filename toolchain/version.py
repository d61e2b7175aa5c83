"""The release. It is the same in a checkout and in an installation, so both build the same bytes."""

VERSION = "0.1.0"

# The releases of PyTorch, as (major, minor), that the test suite has passed on. The front end relies on private parts
# of PyTorch, so any other release may be refused.
TESTED_TORCH = ((2, 11), (2, 13), (2, 14))

# Likewise for Triton. A later release may bring a ptxas with faults of its own.
TESTED_TRITON = ((3, 6), (3, 9))
