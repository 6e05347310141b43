"""The built-in operator builders, one module a family. Importing a module registers its builders."""

from vkdelegate.runtime.ops import (  # noqa: F401
    attention,
    convolution,
    creation,
    gathering,
    matmul,
    normalization,
    pointwise,
    pooling,
    reduction,
    resizing,
    scattering,
    sorting,
    views,
)
