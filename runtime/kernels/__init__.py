"""From a fused graph to kernels: one module a family, over a shared expression writer."""
