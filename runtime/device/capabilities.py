"""What a device offers. Kernels are chosen from this alone, so planning needs no driver."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    """The defaults are the least that a device which we accept may have."""

    name: str = "minimal device"
    kind: str = "discrete"  # or integrated, virtual, software, other
    driver: str = ""
    # The size that kernels can rely on, with every subgroup full. 1 when the device promises neither.
    subgroup_size: int = 1
    shared_bytes: int = 16384
    push_constant_bytes: int = 128
    max_threads: int = 128  # a power of two
    max_allocation: int = 1 << 30
    compute_units: int = 16
    cuts_loops_short: bool = False
    # M, N and K of the cooperative-matrix product of halves into floats.
    matrix_shape: tuple[int, int, int] | None = None
    # Optional features that are switched on, by their Vulkan names.
    features: frozenset[str] = frozenset({"bufferDeviceAddress"})
