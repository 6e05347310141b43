"""A call's tensors for the tools: made up, read from files, or written to them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from vkdelegate.partitioner.torch_private import pytree
from vkdelegate.runtime.containers import Fields
from vkdelegate.runtime.graph.index import typical
from vkdelegate.runtime.schema import ProgramRecord, Ref, SizeArgument, decode_size, decode_symbols, literal
from vkdelegate.shaders.errors import FileError, InputError
from vkdelegate.trees import PytreeContainers

Call = tuple[Sequence[Any], Mapping[str, Any]]


def as_call(record: ProgramRecord, tensors: Iterator[torch.Tensor]) -> Call:
    """The arguments, from the tensors in order. Other inputs are as they were exported."""
    symbols = decode_symbols(record.symbols)
    leaves = [
        next(tensors)
        if isinstance(argument, Ref)
        else typical(decode_size(argument.size, symbols))
        if isinstance(argument, SizeArgument)
        else literal(argument)
        for argument in record.inputs
    ]
    args, kwargs = PytreeContainers().packer(record.input_tree)(iter(leaves))
    return args, kwargs


def _made_up(record: ProgramRecord) -> Iterator[torch.Tensor]:
    """Normal floats.

    Integers are 0 or 1, which is a valid index into nearly anything, and masks let everything through.
    """
    symbols, generator = decode_symbols(record.symbols), torch.Generator().manual_seed(0)
    for name, argument in zip(record.input_names, record.inputs, strict=True):
        if isinstance(argument, Ref):
            value = record.values[argument.id]
            shape, dtype = (
                [typical(decode_size(size, symbols)) for size in value.shape or ()],
                getattr(torch, str(value.dtype).split()[-1]),
            )
            if "mask" in name and not dtype.is_floating_point:
                yield torch.ones(shape, dtype=dtype)
            else:
                yield (
                    torch.randn(shape, generator=generator)
                    if dtype.is_floating_point
                    else torch.randint(0, 2, shape, generator=generator)
                ).to(dtype)


def given_or_made_up(record: ProgramRecord, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Call:
    if isinstance(args, torch.Tensor):
        args = (args,)
    return as_call(record, _made_up(record)) if args is None and kwargs is None else (args or (), kwargs or {})


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        loaded = np.load(path)
        arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()}
    except Exception as error:  # the three readers raise many kinds
        raise FileError(f"Cannot read tensors from {path}: {error}") from error


def from_files(record: ProgramRecord, paths: Sequence[Path]) -> Call:
    """Tensors go to the inputs of the same name.

    If none has such a name, those of .npy files and unnamed ones go in order.
    """
    wanted = [
        name for name, argument in zip(record.input_names, record.inputs, strict=True) if isinstance(argument, Ref)
    ]
    found = [(name, tensor, path) for path in paths for name, tensor in _read(path).items()]
    names = [name for name, _, _ in found]
    if sorted(names) == sorted(wanted):
        return as_call(record, (found[names.index(name)][1] for name in wanted))
    has_order = len(found) == 1 or all(
        name not in wanted and (path.suffix.lower() == ".npy" or name.startswith("arr_")) for name, _, path in found
    )
    if len(found) != len(wanted) or not has_order:
        raise InputError(
            f"The program's inputs are {', '.join(wanted)}, but the files hold {', '.join(names) or 'nothing'}."
        )
    return as_call(record, (tensor for _, tensor, _ in found))


def named_results(results: Any) -> dict[str, torch.Tensor]:
    """Each result under its path in the containers: `logits`, `1.0`, or `output` for a lone one."""

    def name(entry: Any) -> str:
        return str(dataclasses.astuple(entry)[0])

    leaves = pytree.tree_flatten_with_path(dict(results) if isinstance(results, Fields) else results)[0]
    return {
        ".".join(map(name, path)) or "output": torch.as_tensor(leaf)
        for path, leaf in leaves
        if not isinstance(leaf, str | None)
    }


def save_results(results: dict[str, torch.Tensor], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".npz", ".npy") or (suffix == ".npy" and len(results) != 1):
        raise FileError(
            f"Cannot save {len(results)} results as {path.name}. Use .npz or .safetensors, or .npy for one."
        )
    with path.open("wb") as file:
        if suffix == ".safetensors":
            file.write(safetensors.torch.save({name: tensor.contiguous() for name, tensor in results.items()}))
            return
        # NumPy's formats have no bfloat16, and float32 holds it exactly.
        arrays: Any = {
            name: (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()
            for name, tensor in results.items()
        }
        if suffix == ".npy":
            np.save(file, *arrays.values())
        else:
            np.savez(file, **arrays)
