"""The command line, and `verify`, `profile` and `tune` behind it."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_matches, export, kernel_names, lower
from torch import nn

import vkdelegate
from vkdelegate import cli
from vkdelegate.passes import Rewrite, match, register_pass

R = torch.randn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x, shift):
        hidden = self.first(x).tanh()
        return {"scores": self.second(hidden) - shift, "rest": hidden.lgamma()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model, inputs = tmp_path_factory.mktemp("with spaces"), Model(), {"x": R(5, 8), "shift": R(4)}
    torch.export.save(export(model, *inputs.values()), folder / "model.pt2")
    return folder, inputs, model(**inputs)


@pytest.fixture
def command(saved, monkeypatch, capsys):
    monkeypatch.chdir(saved[0])

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["vkdelegate", *line.split()])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        code, printed = exit_.value.code, capsys.readouterr()
        assert (1 if isinstance(code, str) else code) == status, (code, printed)
        return (
            json.loads(printed.out)
            if "--json" in line
            else code
            if isinstance(code, str)
            else printed.out + printed.err
        )

    return run


def test_the_installed_command_lists_devices():
    listed = subprocess.run(
        [Path(sys.executable).with_name("vkdelegate"), "devices", "--json"], capture_output=True, check=True
    )
    assert sum(device["default"] for device in json.loads(listed.stdout)) == 1


def test_lower_and_inspect(command):
    assert "1 partition, 1 in PyTorch" in command("lower model.pt2 -o half.vkd --precision fp16")
    inspection = command("inspect half.vkd --json --picture graph.svg")
    assert (inspection["precision"], inspection["inputs"]) == ("fp16", {"x": "float32 [5, 8]", "shift": "float32 [4]"})
    assert inspection["partitions"][0]["weight_bytes"] == 2 * (128 + 64) + 4 * 20
    assert "lgamma" in inspection["report"]["fallbacks"][0]["source"]
    assert {"Vulkan 0", "PyTorch"} <= {text.text for text in ElementTree.parse("graph.svg").iter()}
    assert "tanh is on the blocklist" in command("inspect model.pt2 --block aten.tanh")


def test_run_reads_and_writes_each_format(command, saved):
    _, inputs, expected = saved
    np.savez("named.npz", shift=inputs["shift"], x=inputs["x"])
    safetensors.torch.save_file(inputs, "named.safetensors")
    np.save("a.npy", np.asfortranarray(inputs["x"]))
    np.save("b.npy", inputs["shift"].numpy().astype(">f4"))
    command("lower model.pt2")
    for files in ("named.npz", "named.safetensors", "a.npy b.npy"):
        assert_matches(torch.tensor(command(f"run model.vkd {files} --json")["scores"]["values"]), expected["scores"])
    command("run model.vkd named.npz -o out.safetensors")
    command("run model.vkd named.npz -o out.npz")
    for results in (safetensors.torch.load_file("out.safetensors"), np.load("out.npz")):
        assert_matches({name: torch.as_tensor(results[name]) for name in expected}, expected)
    assert "inputs are x, shift" in command("run model.vkd a.npy", 1)
    assert "must have the shape" in command("run model.vkd b.npy a.npy", 1)


def test_verify_bench_and_profile(command):
    assert command("verify model.pt2 --json")["ok"]
    assert "first node to diverge is linear" in command("verify model.pt2 --precision fp16 --tolerance 1e-6", 1)
    figures = command("bench model.pt2 --seconds 0 --json")
    assert (figures["submits"], figures["median_ms"] > 0) == (1, True)
    assert {"gemm", "first", "second"} <= set(command("profile model.pt2 --trace trace.json").split())
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["args"]["module"] for event in events] == ["first", "second"]
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)


def test_errors_are_one_message(command):
    for name in ("junk.pt2", "junk.vkd", "junk.npy"):
        Path(name).write_text("junk" * 9)
    for line, message in (
        ("lower junk.pt2", "PyTorch cannot read junk.pt2"),
        ("inspect junk.vkd", "not a vkdelegate program"),
        ("run model.pt2 junk.npy", "Cannot read tensors from junk.npy"),
        ("verify junk.vkd", "takes a .pt2 file"),
        ("lower model.pt2 --strict", "lgamma"),
        ("lower model.pt2 -o missing/model.vkd", "Cannot write"),
        ("bench model.pt2 --device 7", "No Vulkan device matches 7"),
    ):
        printed = command(line, 1)
        assert message in printed
        assert "Traceback" not in printed


@register_pass("tests_break_tanh")
class BreakTanh(Rewrite):
    def verify(self, node):
        return bool(match(node, torch.ops.aten.tanh.default))

    def rewrite(self, node):
        return self.model.call(node, torch.ops.aten.sin.default, *node.args)


def test_verify_names_the_first_wrong_node_and_its_line():
    verdict = vkdelegate.verify(export(Model(), R(5, 8), R(4)), passes_after=["tests_break_tanh"])
    assert not verdict
    assert verdict.first_divergence.operator == "aten.tanh.default"
    assert "hidden = self.first(x).tanh()" in verdict.first_divergence.source


def test_tuned_tiles_are_used_by_later_loads(command, tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    layer, x = nn.Linear(200, 40), R(30, 200)
    program = lower(layer, x)
    (tuned,) = vkdelegate.tune(program, tries=4)
    assert tuned.seconds <= tuned.estimated_best_seconds
    run = program.module()
    assert_matches(run(x), layer(x))
    assert tuned.tile in kernel_names(run)[0]
    assert len(command("tune model.pt2 --tries 2 --json")) == 2


def test_the_numpy_runtime_needs_no_torch(tmp_path):
    layer, x = nn.Linear(8, 3).requires_grad_(False), R(5, 8)
    lower(lambda x: {"y": layer(x), "z": x.bfloat16()}, x).save(tmp_path / "model.vkd")
    lower(torch.lgamma, x).save(tmp_path / "partial.vkd")
    np.save(tmp_path / "x.npy", x)
    script = """
import sys; sys.modules["torch"] = None
import numpy, vkdelegate, vkdelegate.runtime
results = vkdelegate.runtime.load("model.vkd")(numpy.load("x.npy"))
assert results["z"].dtype.name == "bfloat16"
numpy.save("y.npy", results["y"])
try: vkdelegate.runtime.load("partial.vkd")
except vkdelegate.Error as error: print(error)
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout
    assert "aten.lgamma.default needs PyTorch" in printed
    assert_matches(torch.from_numpy(np.load(tmp_path / "y.npy")), layer(x))
