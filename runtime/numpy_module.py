"""Runs a wholly delegated program on NumPy arrays."""

import os
from typing import Any

from vkdelegate.runtime import file
from vkdelegate.runtime.driver import Stats, VulkanDriver
from vkdelegate.runtime.session import Host, Session


class NumpyModule:
    """Called as the exported model is, with arrays in place of tensors."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.session(args, kwargs)

    def reset(self) -> None:
        """Put mutated buffers back to their saved values."""
        self.session.reset()

    def close(self) -> None:
        """Free the device's memory now, without waiting for collection."""
        self.session.close()

    @property
    def stats(self) -> Stats:
        return self.session.stats


def load(path: str | os.PathLike[str], device: int | str | None = None) -> NumpyModule:
    return NumpyModule(Session(file.read(path), VulkanDriver(device), Host()))
