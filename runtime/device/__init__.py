"""The layer that knows Vulkan and no operator. Only `capabilities` can be imported without a Vulkan loader."""
