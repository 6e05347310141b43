"""A loaded program as a torch.nn.Module."""

import functools
from typing import Any

import torch

from vkdelegate import tensors
from vkdelegate.interpreter import host_step
from vkdelegate.partitioner.records import type_name
from vkdelegate.partitioner.report import Report
from vkdelegate.runtime.driver import Driver
from vkdelegate.runtime.file import Saved
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.host import Host, Step
from vkdelegate.runtime.schema import Node
from vkdelegate.runtime.session import Session, SessionControls
from vkdelegate.runtime.signature import Given
from vkdelegate.shaders.errors import InputError
from vkdelegate.trees import PytreeContainers

_type_name = functools.cache(type_name)


class TorchHost(PytreeContainers, Host):
    def describe(self, name: str, given: Any) -> Given:
        if not isinstance(given, torch.Tensor):
            raise InputError(f"Input {name} must be a tensor, but it is a {type(given).__name__}.")
        if not given.is_cpu:
            raise InputError(f"Input {name} must be on the CPU, but it is on {given.device}.")
        return _type_name(given.dtype, given.layout), tuple(given.shape)

    def to_array(self, tensor: Any) -> Array:
        return tensors.to_array(tensor)

    def from_array(self, array: Array) -> Any:
        return tensors.from_array(array)

    def clone(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def overwrite(self, tensor: Any, contents: Any) -> None:
        with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
            tensor.copy_(contents)

    def step(self, node: Node) -> Step:
        return host_step(node)


class Module(SessionControls, torch.nn.Module):
    """Called as `exported.module()` is, with CPU tensors. It is for inference: results carry no gradient."""

    def __init__(self, saved: Saved, driver: Driver) -> None:
        super().__init__()
        self.session = Session(saved, driver, TorchHost())

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.session(args, kwargs)

    @property
    def report(self) -> Report:
        """The program's report, with the partitions that this device cannot run among the fallbacks."""
        return Report.of(self.session.saved.record, self.session.refused)

    def extra_repr(self) -> str:
        return self.device_name
