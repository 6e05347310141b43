"""The ComputeGraph that builders describe, and its fusion. Nothing here needs a device."""
