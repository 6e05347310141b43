"""A lowered program. It names no device."""

import os
from typing import Any

from vkdelegate.module import Module
from vkdelegate.partitioner.report import Report
from vkdelegate.partitioner.steps import regroup
from vkdelegate.runtime import file, kompute
from vkdelegate.runtime.driver import VulkanDriver
from vkdelegate.shaders.errors import Error


def refuse_unknown(function: str, unknown: dict[str, object], known: str) -> None:
    if unknown:
        raise Error(f"{function}() has no option {min(unknown)!r}. Its options are {known}.")


class Program:
    def __init__(self, saved: file.Saved) -> None:
        self.saved = saved
        self.report = Report.of(saved.record)

    def save(self, path: str | os.PathLike[str]) -> None:
        file.save(self.saved, path)

    def module(
        self, device: int | str | None = None, *, driver: str = "vulkan", manager: Any = None, **unknown: object
    ) -> Module:
        """Load onto the device with this index, or with this text in its name. The default is the best GPU.

        With `driver="kompute"` it runs through `kp`: on `manager`, or else on a new one for the device with this index.
        """
        refuse_unknown("module", unknown, "device, driver and manager")
        if driver == "kompute":
            record = regroup(self.saved.record, kompute.refusal)
            return Module(file.Saved(record, self.saved.weights), kompute.KomputeDriver(device, manager))
        if driver != "vulkan" or manager is not None:
            raise Error(f"driver must be 'vulkan' or 'kompute', and only 'kompute' takes a manager. It is {driver!r}.")
        return Module(self.saved, VulkanDriver(device))


def load(path: str | os.PathLike[str]) -> Program:
    """Open a `.vkd` file, or an ExecuTorch `.pte` file."""
    if os.fspath(path).lower().endswith(".pte"):
        from vkdelegate.executorch.pte import load_pte

        return load_pte(path)
    return Program(file.read(path))
