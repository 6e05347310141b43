"""ExecuTorch's partitioner and backend interfaces, and running `.pte` files.

ExecuTorch's C++ runtime cannot call a Python backend, so a `.pte` made here runs only through `vkdelegate.load`.
"""

import importlib.util

from vkdelegate.shaders.errors import Error

if importlib.util.find_spec("executorch") is None:
    raise Error("This needs ExecuTorch. Install vkdelegate with its `executorch` extra.")

from vkdelegate.executorch.backend import VkdelegateBackend, VulkanPartitioner

__all__ = ["VkdelegateBackend", "VulkanPartitioner"]
