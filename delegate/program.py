"""A lowered program. It names no device."""

import os

from vkdelegate.module import Module
from vkdelegate.partitioner.report import Report
from vkdelegate.runtime import file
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

    def module(self, device: int | str | None = None, **unknown: object) -> Module:
        """Load onto the device with this index, or with this text in its name. The default is the best GPU."""
        refuse_unknown("module", unknown, "device")
        return Module(self.saved, device)


def load(path: str | os.PathLike[str]) -> Program:
    return Program(file.read(path))
