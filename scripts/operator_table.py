"""Writes docs/operators.md from the registry and the decomposition table."""

from collections import defaultdict
from pathlib import Path

import torch

from vkdelegate.decompositions import has_decomposition
from vkdelegate.runtime.registry import operators

PAGE = Path(__file__).parent.parent / "docs/operators.md"
# These have neither a builder nor an entry in the table.
HANDLED_BY_LOWERING = {
    "aten._embedding_bag.default",
    "aten.sym_is_contiguous.default",
    "aten.sym_numel.default",
    "aten.sym_size.int",
    "aten.sym_storage_offset.default",
    "aten.sym_stride.int",
}
TEXT = """\
# Operators

<!-- Written by scripts/operator_table.py. -->

A node is delegated when its builder accepts it. Builders take float32, float16, bfloat16, int64, int32, int16, int8,
uint8 and bool, at any rank up to 32, with PyTorch's type promotion. They refuse float64, complex and sparse tensors,
sizes that depend on data, and tensors of 2³¹ elements or more. A refused node runs in PyTorch, and `program.report`
gives the reason. Operators with no builder are decomposed first, so many more are delegated than this page lists.

## Core ATen

Of the {total} Core ATen overloads in torch 2.13, {covered} are delegated.

| How | Count | Overloads |
|---|---|---|
{core}

## Builders

| Family | Overloads |
|---|---|
{families}
"""


def core_overloads():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if (
            name.startswith("aten::")
            and torch.Tag.core in (found := getattr(getattr(torch.ops.aten, packet), overload or "default")).tags
        ):
            yield found


def core_coverage():
    groups = {"By a builder": [], "By decomposition": [], "At lowering": [], "In PyTorch": []}
    for overload in core_overloads():
        name = str(overload)
        # Functionalization gives an operator that writes its argument the plain operator's form.
        plain = {
            "aten.atan2.out": torch.ops.aten.atan2.default,
            "aten.resize_.default": torch.ops.aten.resize.default,
        }.get(name, overload)
        if str(plain) in operators():
            groups["By a builder"].append(name)
        elif name in HANDLED_BY_LOWERING:
            groups["At lowering"].append(name)
        else:
            groups["By decomposition" if has_decomposition(plain) and "backward" not in name else "In PyTorch"].append(
                name
            )
    return groups


def listed(names):
    return ", ".join(f"`{name.removeprefix('aten.').removesuffix('.default')}`" for name in sorted(names))


def page():
    families, groups = defaultdict(list), core_coverage()
    for name, builder in operators().items():
        if builder.__module__.startswith("vkdelegate."):
            families[builder.__module__.rpartition(".")[2]].append(name)
    total = sum(map(len, groups.values()))
    return TEXT.format(
        total=total,
        covered=total - len(groups["In PyTorch"]),
        core="\n".join(
            f"| {how} | {len(names)} | {'See below' if 'builder' in how else listed(names)} |"
            for how, names in groups.items()
        ),
        families="\n".join(f"| {family} | {listed(names)} |" for family, names in sorted(families.items())),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
