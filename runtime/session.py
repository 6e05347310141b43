"""A program that is loaded on a device. The PyTorch and the NumPy modules are thin layers over it."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from vkdelegate.runtime.build import build_graph
from vkdelegate.runtime.containers import leaf_count
from vkdelegate.runtime.driver import Driver, Runner, Stats
from vkdelegate.runtime.file import Saved, malformed
from vkdelegate.runtime.graph.dtypes import Array, numpy_dtype
from vkdelegate.runtime.graph.index import evaluate
from vkdelegate.runtime.host import Host, Step, Values
from vkdelegate.runtime.schema import (
    Argument,
    Partition,
    Ref,
    SizeArgument,
    decode_size,
    decode_symbols,
    literal,
    node_inputs,
    references,
)
from vkdelegate.runtime.signature import Given, Signature
from vkdelegate.shaders.errors import Error, InputError, UnsupportedError

if TYPE_CHECKING:
    from vkdelegate.runtime.executable import Executable


class Session:
    def __init__(self, saved: Saved, driver: Driver, host: Host) -> None:
        self.saved, self._host, self._lock = saved, host, threading.RLock()
        self.driver = driver
        self.executables: list[tuple[Partition, Runner]] = []
        self.refused: list[tuple[Partition, str]] = []
        self._closed = self._needs_reset = False
        record = saved.record
        with malformed("The program"):
            self._symbols = decode_symbols(record.symbols)
            self._signature = Signature(record, self._symbols)
            self._pack = host.packer(record.output_tree)
            self._positional, self._keywords = record.input_tree.children
            if (leaf_count(record.input_tree), leaf_count(record.output_tree)) != (
                len(record.inputs),
                len(record.outputs),
            ):
                raise ValueError("its containers do not fit its inputs and outputs")
            self._updates = list(record.updates)
            self._load_steps()
        self._has_device_state = any(partition.updates for partition, _ in self.executables)
        self._load_host_weights()

    def _load_steps(self) -> None:
        record = self.saved.record
        steps: list[tuple[Step, Sequence[int], Sequence[int]]] = []
        for step in record.steps:
            if isinstance(step, Partition) and (on_device := self._device_step(step)):
                steps.append((on_device, step.inputs, step.outputs))
            else:
                nodes = step.nodes if isinstance(step, Partition) else [step]
                self._updates += step.updates if isinstance(step, Partition) else []
                steps += [(self._host.step(node), node_inputs(node), node.results) for node in nodes]

        kept = [value for argument in record.outputs for value in references(argument)]
        kept += [value for pair in self._updates for value in pair]
        known = {*record.weights, *(value for argument in record.inputs for value in references(argument))}
        last_use: dict[int, int] = {}
        for number, (_, inputs, results) in enumerate([*steps, (None, kept, ())]):
            if not known.issuperset(inputs):
                raise ValueError("a value is used before it is made")
            known.update(results)
            last_use.update(dict.fromkeys(inputs, number))
        self._steps = [
            (run, [value for value in set(inputs) if last_use[value] == number])
            for number, (run, inputs, _) in enumerate(steps)
        ]
        self._host_weight_ids = [value for value in last_use if value in record.weights]
        # Only these are sure to share memory with nothing else that the caller or the session holds.
        self._fresh = {value for partition, _ in self.executables for value in partition.outputs}
        self._fresh -= {value for _, inputs, _ in steps for value in inputs} | {new for _, new in self._updates}
        self._fresh -= {value for value in set(kept) if kept.count(value) > 1}

    def _device_step(self, partition: Partition) -> Step | None:
        graph, host = build_graph(self.saved, partition, self._symbols), self._host
        # A decoder has state, and spends nearly all its calls on a length of 1.
        ranges, single_step = self.saved.record.symbols, None
        if partition.updates and ranges and all(limits.low <= 1 for limits in ranges.values()):
            with contextlib.suppress(UnsupportedError):
                single_step = build_graph(self.saved, partition, dict.fromkeys(ranges, 1))
        try:
            executable = self.driver.load(graph, single_step)
        except UnsupportedError as error:
            warnings.warn(f"A partition runs in PyTorch because {error}.", stacklevel=2)
            self.refused.append((partition, str(error)))
            return None
        self.executables.append((partition, executable))

        def run(values: Values, symbols: Mapping[str, int]) -> None:
            results = executable([host.to_array(values[value]) for value in partition.inputs], symbols)
            values.update(zip(partition.outputs, map(host.from_array, results), strict=True))

        return run

    def _load_host_weights(self) -> None:
        record = self.saved.record
        self._host_weights = {
            value: self._host.from_array(
                self.saved.weights[record.weights[value]].astype(numpy_dtype(record.values[value].dtype or ""))
            )
            for value in self._host_weight_ids
        }

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """A call's arguments in the order of the program's inputs."""
        leaves: list[Any] = []
        self._host.unpack(self._positional, args, leaves, "the positional arguments")
        if kwargs or self._keywords.keys:
            self._host.unpack(self._keywords, kwargs, leaves, "the keyword arguments")
        return leaves

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Values, dict[str, int]]:
        """A call's tensors by value id, and its sizes."""
        record, leaves, values = self.saved.record, self.leaves(args, kwargs), dict(self._host_weights)
        described: list[Given] = []
        for name, argument, given in zip(record.input_names, record.inputs, leaves, strict=True):
            if isinstance(argument, Ref):
                described.append(self._host.describe(name, given))
                values[argument.id] = given
            elif isinstance(argument, SizeArgument):
                described.append(("int", (given,)) if isinstance(given, int) else (type(given).__name__, ()))
            else:
                described.append(None)
                wanted = literal(argument)
                if not isinstance(given, bool | int | float | str | None) or (
                    given != wanted and repr(given) != repr(wanted)
                ):
                    raise InputError(f"Input {name} was fixed at {wanted!r} by the export, but it is {given!r}.")
        return values, self._signature.bind(tuple(described))

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.driver.check_process()
        with self._lock:
            if self._closed:
                raise Error("The module is closed.")
            if self._needs_reset:
                raise Error("An earlier call failed after it had changed part of the state. Call reset() first.")
            values, symbols = self._bind(args, kwargs)
            self._needs_reset = self._has_device_state
            for run, released in self._steps:
                run(values, symbols)
                for value in released:
                    del values[value]
            results = [self._result(argument, values, symbols) for argument in self.saved.record.outputs]
            # All are copied before any is written, since one target may be another's source.
            for target, contents in [(target, self._host.clone(values[new])) for target, new in self._updates]:
                if target in self._host_weights:
                    self._host_weights[target] = contents
                else:
                    self._host.overwrite(values[target], contents)
            self._needs_reset = False
        return self._pack(iter(results))

    def _result(self, argument: Argument, values: Values, symbols: Mapping[str, int]) -> Any:
        if isinstance(argument, Ref):
            value = values[argument.id]
            return value if argument.id in self._fresh or not hasattr(value, "shape") else self._host.clone(value)
        if isinstance(argument, SizeArgument):
            return evaluate(decode_size(argument.size, self._symbols), symbols)
        return literal(argument)

    def partition_calls(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[tuple["Executable", list[Array], Mapping[str, int]]]:
        """Make a call, and return what each partition was given, for timing it."""
        from vkdelegate.runtime.executable import Executable

        with self._lock:
            self(args, kwargs)
            calls = []
            for _, executable in self.executables:
                if not isinstance(executable, Executable) or not executable.last:
                    raise Error("Only the default driver can time kernels.")
                calls.append((executable, *executable.last_call()))
            return calls

    def reset(self) -> None:
        with self._lock:
            for _, executable in self.executables:
                executable.reset()
            self._load_host_weights()
            self._needs_reset = False

    def close(self) -> None:
        with self._lock:
            for _, executable in self.executables:
                executable.settle()
            self._closed, self._steps, self.executables = True, [], []

    @property
    def stats(self) -> Stats:
        parts = [dataclasses.astuple(executable.stats) for _, executable in self.executables]
        return Stats(*map(sum, zip(*parts, strict=True)))


class SessionControls:
    """What both kinds of module offer besides a call."""

    session: Session

    def reset(self) -> None:
        """Put mutated buffers back to their saved values."""
        self.session.reset()

    def close(self) -> None:
        """Free the device's memory now, without waiting for collection."""
        self.session.close()

    @property
    def stats(self) -> Stats:
        return self.session.stats

    def __reduce__(self) -> NoReturn:
        raise Error("A module holds device memory, so it cannot be copied or pickled. Make another from its program.")

    @property
    def device_name(self) -> str:
        return self.session.driver.capabilities.name
