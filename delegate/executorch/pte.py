"""Opens a `.pte` file by replaying it in PyTorch under export, and lowering that.

Delegates of this package and of ExecuTorch's Vulkan backend go to the device. What the file leaves undelegated stays
in PyTorch.
"""

import os
from pathlib import Path

from executorch.exir._serialize._program import deserialize_pte_binary

from vkdelegate.executorch.method import Method
from vkdelegate.lowering import lower
from vkdelegate.partitioner.torch_private import pytree
from vkdelegate.program import Program
from vkdelegate.retrace import retrace
from vkdelegate.shaders.errors import Error, FileError
from vkdelegate.trees import tree_of


def load_pte(path: str | os.PathLike[str]) -> Program:
    try:
        method = Method(deserialize_pte_binary(Path(path).read_bytes()))
        plan, examples = method.plan, [method.example(number) for number in method.plan.inputs]
        containers = plan.container_meta_type
        input_spec, output_spec = map(pytree.treespec_loads, (containers.encoded_inp_str, containers.encoded_out_str))
        exported = retrace(
            method,
            dict(enumerate(method.weights.values())),
            [each for each, _ in examples],
            [axes for _, axes in examples],
        )
    except Error:
        raise
    except Exception as error:  # ExecuTorch's reader and the replay raise many kinds
        raise FileError(
            f"Cannot read {os.fspath(path)} as an ExecuTorch program ({type(error).__name__}: {error})."
        ) from error
    precision = "fp16" if any(delegate.is_fp16 for delegate in method.delegates) else "fp32"
    saved = lower(exported, precision=precision, passes_before=["keep_undelegated_on_host"]).saved
    # Outputs that report mutated inputs and buffers come first, and are not the model's own.
    del saved.record.outputs[: len(plan.outputs) - output_spec.num_leaves]
    saved.record.input_tree, saved.record.output_tree = tree_of(input_spec), tree_of(output_spec)
    return Program(saved)
