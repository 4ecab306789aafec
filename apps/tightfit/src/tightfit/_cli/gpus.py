"""The GPUs that `plan --gpu` knows, described by their makers' published figures."""

from dataclasses import dataclass
from typing import Literal

from tightfit._cli.options import OptionError, one_of

_MIB, _GIB = 2**20, 2**30
_CHECK_BITS = 1 / 16
"""The share of memory that ECC takes on a data-centre GPU without HBM."""
_UNSEEN = 0.02
"""The share that torch does not report, which firmware takes. It is at least half a GiB."""
_CONTEXT = 0.5
"""The GiB that a process's CUDA context takes of the rest, before it loads any library."""


@dataclass(frozen=True)
class Gpu:
    name: str
    gigabytes: int
    teraflops: float
    """The rate in float32."""
    half_teraflops: float
    """The rate of dense 16-bit matrix products with 32-bit accumulation."""
    gigabytes_a_second: int
    capability: int
    """Its compute capability, such as 89 for 8.9."""
    has_check_bits: bool = False
    pcie: int = 4
    """The PCIe generation whose x16 speed equals this GPU's link to the host."""

    @property
    def attention(self) -> Literal["cudnn", "flash", "efficient"]:
        """The attention kernel that torch prefers. A GPU with only `efficient` has no bfloat16."""
        if self.capability < 80:
            return "efficient"
        return "cudnn" if self.capability in (90, 100) else "flash"

    @property
    def total(self) -> int:
        """The bytes that torch can allocate, rounded down to a quarter of a GiB."""
        size = self.gigabytes * (1 - _CHECK_BITS * self.has_check_bits)
        return int(4 * (size - max(_UNSEEN * size, 0.5) - _CONTEXT)) * _GIB // 4

    @property
    def link(self) -> float:
        """The speed of the link to the host, in bytes a second in one direction."""
        return 15.75e9 * 2.0 ** (self.pcie - 3)

    @property
    def blas_workspace(self) -> int:
        """The bytes of cuBLAS's workspace. Torch gives it more on Hopper and later GPUs."""
        return 32 * _MIB if self.capability >= 90 else 8 * _MIB + 2**17


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("t4", 16, 8.1, 65, 320, 75, has_check_bits=True, pcie=3),
        Gpu("v100", 16, 15.7, 125, 900, 70, pcie=3),
        Gpu("v100-32gb", 32, 15.7, 125, 900, 70, pcie=3),
        Gpu("rtx3060", 12, 12.7, 25.5, 360, 86),
        Gpu("rtx3090", 24, 35.6, 71, 936, 86),
        Gpu("rtx4060ti-16gb", 16, 22.1, 44.1, 288, 89, pcie=3),
        Gpu("rtx4070", 12, 29.1, 58.3, 504, 89),
        Gpu("rtx4080", 16, 48.7, 97.5, 717, 89),
        Gpu("rtx4090", 24, 82.6, 165, 1008, 89),
        Gpu("rtx5060ti-16gb", 16, 23.7, 47.4, 448, 120),
        Gpu("rtx5070", 12, 30.9, 61.7, 672, 120, pcie=5),
        Gpu("rtx5070ti", 16, 43.9, 87.9, 896, 120, pcie=5),
        Gpu("rtx5080", 16, 56.3, 112.6, 960, 120, pcie=5),
        Gpu("rtx5090", 32, 104.8, 209.5, 1792, 120, pcie=5),
        Gpu("a6000", 48, 38.7, 154.8, 768, 86),
        Gpu("rtx6000ada", 48, 91.1, 364, 960, 89),
        Gpu("rtxpro6000", 96, 125, 500, 1792, 120, pcie=5),
        Gpu("l4", 24, 30.3, 121, 300, 89, has_check_bits=True),
        Gpu("a10", 24, 31.2, 125, 600, 86, has_check_bits=True),
        Gpu("a10g", 24, 35, 70, 600, 86, has_check_bits=True),
        Gpu("a40", 48, 37.4, 149.7, 696, 86, has_check_bits=True),
        Gpu("l40s", 48, 91.6, 362, 864, 89, has_check_bits=True),
        Gpu("a100-40gb", 40, 19.5, 312, 1555, 80),
        Gpu("a100", 80, 19.5, 312, 2039, 80),
        Gpu("h100-pcie", 80, 51, 756, 2000, 90, pcie=5),
        Gpu("h100", 80, 67, 989, 3350, 90, pcie=5),
        Gpu("h200", 141, 67, 989, 4800, 90, pcie=5),
        Gpu("b200", 180, 75, 2250, 7700, 100, pcie=5),
    )
}


def read_gpu(written: str, device: str | None) -> Gpu:
    gpu = GPUS[one_of(GPUS, written, "--gpu")]
    if device is not None:
        raise OptionError(
            f"--gpu {gpu.name} plans for a simulated GPU, and --device {device} for a device of "
            "this machine. Leave one of them out."
        )
    return gpu


def check_bfloat16(gpu: Gpu) -> None:
    if gpu.attention == "efficient":
        raise OptionError(
            f"The weights are in bfloat16, which a {gpu.name} does not support. "
            "Give --dtype float16 or float32."
        )


def check_total(gpu: Gpu, total: int, written: object) -> None:
    if total > gpu.gigabytes * _GIB:
        raise OptionError(
            f"A total of {written} is more than the {gpu.gigabytes} GB that one {gpu.name} has. "
            "Lower it, leave it out, or choose a larger card."
        )
