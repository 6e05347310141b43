"""Runs a wholly delegated program on NumPy arrays."""

import os
from typing import Any

from vkdelegate.runtime import file
from vkdelegate.runtime.driver import VulkanDriver
from vkdelegate.runtime.host import Host
from vkdelegate.runtime.session import Session, SessionControls


class NumpyModule(SessionControls):
    """Called as the exported model is, with arrays in place of tensors."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.session(args, kwargs)


def load(path: str | os.PathLike[str], device: int | str | None = None) -> NumpyModule:
    return NumpyModule(Session(file.read(path), VulkanDriver(device), Host()))
