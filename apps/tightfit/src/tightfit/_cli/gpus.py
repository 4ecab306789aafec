"""The cards that `plan --gpu` knows, by their makers' published figures."""

from dataclasses import dataclass
from typing import Literal

from tightfit._cli.options import OptionError, one_of

_MIB, _GIB = 2**20, 2**30
_CHECK_BITS = 1 / 16
"""The share of its memory in which a data-centre card without HBM keeps them."""
_UNSEEN = 0.02
"""The share that firmware and the CUDA context take, though at least half a GiB."""


@dataclass(frozen=True)
class Gpu:
    name: str
    gigabytes: int
    teraflops: float
    """In float32."""
    half_teraflops: float
    """Of dense products in 16 bits, summed in 32."""
    gigabytes_a_second: int
    attention: Literal["cudnn", "flash", "efficient"]
    """The best kernel that torch has for it. One with only the last has no bfloat16 either."""
    has_check_bits: bool = False
    pcie: int = 4
    """The generation of its sixteen lanes to the host."""

    @property
    def total(self) -> int:
        """What torch can have of it, in whole quarters of a GiB."""
        size = self.gigabytes * (1 - _CHECK_BITS * self.has_check_bits)
        return int(4 * (size - max(_UNSEEN * size, 0.5))) * _GIB // 4

    @property
    def link(self) -> float:
        """Bytes a second in one direction."""
        return 15.75e9 * 2.0 ** (self.pcie - 3)

    @property
    def blas_workspace(self) -> int:
        """Torch gives cuBLAS more from Hopper on."""
        return 32 * _MIB if self.attention == "cudnn" else 8 * _MIB + 2**17


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("t4", 16, 8.1, 65, 320, "efficient", has_check_bits=True, pcie=3),
        Gpu("l4", 24, 30.3, 121, 300, "flash", has_check_bits=True),
        Gpu("a10", 24, 31.2, 125, 600, "flash", has_check_bits=True),
        Gpu("rtx3090", 24, 35.6, 71, 936, "flash"),
        Gpu("rtx4090", 24, 82.6, 165, 1008, "flash"),
        Gpu("l40s", 48, 91.6, 362, 864, "flash", has_check_bits=True),
        Gpu("a100-40gb", 40, 19.5, 312, 1555, "flash"),
        Gpu("a100", 80, 19.5, 312, 2039, "flash"),
        Gpu("h100", 80, 67, 989, 3350, "cudnn", pcie=5),
        Gpu("h200", 141, 67, 989, 4800, "cudnn", pcie=5),
        Gpu("b200", 180, 75, 2250, 7700, "cudnn", pcie=5),
    )
}


def read_gpu(written: str, device: str | None) -> Gpu:
    gpu = GPUS[one_of(GPUS, written, "--gpu")]
    if device is not None:
        raise OptionError(
            f"--gpu {gpu.name} plans for a card that need not be here, and --device {device} for "
            "one that is. Leave one of them out."
        )
    return gpu


def check_bfloat16(gpu: Gpu) -> None:
    if gpu.attention == "efficient":
        raise OptionError(
            f"The weights are in bfloat16, for which a {gpu.name} has no arithmetic. "
            "Give --dtype float16 or float32."
        )


def check_total(gpu: Gpu, total: int, written: object) -> None:
    if total > gpu.gigabytes * _GIB:
        raise OptionError(
            f"A total of {written} is more than the {gpu.gigabytes} GB that one {gpu.name} has. "
            "Lower it, leave it out, or choose a larger card."
        )
