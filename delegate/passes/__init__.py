"""Graph passes. Importing a module registers its pass."""

from vkdelegate.passes import (  # noqa: F401
    anchor_strided_views,
    drop_open_mask,
    expand_embedding_bag,
    fold_batch_norm,
    fold_constants,
    group_heads,
    merge_duplicates,
    merge_projections,
    narrow_early,
    pack_quantized,
    quantize,
    recognize_attention,
    recognize_rms_norm,
    remove_copies,
    tensorize_size_math,
)
from vkdelegate.passes.model import Model, example, match
from vkdelegate.passes.registry import PassManager, Rewrite, register_pass

BUILT_IN = (
    "anchor_strided_views",
    "tensorize_size_math",
    "remove_copies",
    "expand_embedding_bag",
    "fold_constants",
    "merge_duplicates",
    "pack_quantized",
    "fold_batch_norm",
    "recognize_rms_norm",
    "absorb_rms_weight",
    "recognize_attention",
    "group_heads",
    "drop_open_mask",
    "narrow_early",
    "merge_projections",
)

__all__ = ["BUILT_IN", "Model", "PassManager", "Rewrite", "example", "match", "register_pass"]
