"""The releases of Triton and ptxas that compile a build's cubins, and the driver that those cubins need."""

from importlib import metadata

from toolchain.errors import BuildError
from toolchain.runtime.cuda_driver import OLDEST_DRIVER, CudaRelease


def triton_version() -> str:
    for name in ("triton", "pytorch-triton"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    raise BuildError("building for CUDA needs Triton, which runs on Linux: pip install triton")


def ptxas_version(capability: int) -> str:
    """The release of the ptxas that Triton chooses for that GPU, such as "13.4". Triton ships more than one."""
    from triton.backends.nvidia.compiler import get_ptxas

    return str(get_ptxas(capability).version)


def needed_driver(ptxas: str) -> CudaRelease:
    """Returns the oldest driver for a cubin from this ptxas: the first of its major release that tc supports."""
    return max(OLDEST_DRIVER, CudaRelease(int(ptxas.partition(".")[0]), 0))
