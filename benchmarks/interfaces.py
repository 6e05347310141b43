"""Times one model through each way in: the module, NumPy, torch.compile, and both kinds of .pte (with ExecuTorch)."""

import argparse
import importlib.util
import statistics
import tempfile
from functools import partial
from pathlib import Path

import models
import torch
from timing import TOLERANCE, milliseconds, relative_error

import vkdelegate
import vkdelegate.runtime


def pte_files(exported: torch.export.ExportedProgram, precision: str, folder: Path) -> None:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner as Theirs
    from executorch.exir import to_edge_transform_and_lower

    from vkdelegate.executorch import VulkanPartitioner as Ours

    for name, partitioner in (("ours", Ours), ("executorch", Theirs)):
        lowered = to_edge_transform_and_lower(exported, partitioner=[partitioner({"force_fp16": precision == "fp16"})])
        (folder / f"{name}.pte").write_bytes(lowered.to_executorch().buffer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", choices=models.CASES)
    parser.add_argument("--precision", default="fp16", choices=["fp32", "fp16"])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each of five rounds")
    options = parser.parse_args()
    model, inputs = models.make(options.model, 1)
    exported = torch.export.export(model, inputs)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        vkdelegate.lower(exported, precision=options.precision, strict=True).save(folder / "model.vkd")
        if importlib.util.find_spec("executorch"):
            pte_files(exported, options.precision, folder)
        calls = {
            "module": partial(vkdelegate.load(folder / "model.vkd").module(), *inputs),
            "NumPy": partial(vkdelegate.runtime.load(folder / "model.vkd"), *(tensor.numpy() for tensor in inputs)),
            "torch.compile": partial(
                torch.compile(model, backend="vkdelegate", options={"precision": options.precision}), *inputs
            ),
            **{path.name: partial(vkdelegate.load(path).module(), *inputs) for path in sorted(folder.glob("*.pte"))},
        }
        for name, call in calls.items():
            if not relative_error(torch.as_tensor(call()), model(*inputs)) <= TOLERANCE[options.precision]:
                raise SystemExit(f"{name} gives a wrong result.")
        # In turns, so that drift affects all alike.
        rounds = [{name: milliseconds(call, options.seconds) for name, call in calls.items()} for _ in range(5)]
    times = {name: statistics.median(each[name] for each in rounds) for name in calls}
    for name, time in times.items():
        print(
            f"{name:16} {time:9.3f} ms  {(time - min(times.values())) * 1e3:+9.0f} "
            f"µs  {time / min(times.values()) - 1:+6.1%}"
        )


if __name__ == "__main__":
    main()
