"""`.vkd` files: old ones open, and damaged or hostile ones give a clear error."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from fuzz_loader import resealed
from helpers import assert_matches, lower, operators
from torch import nn

import vkdelegate
from vkdelegate.runtime import file

R = torch.randn
DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="module")
def program():
    layer = nn.Linear(8, 4).requires_grad_(False)
    return lower(lambda x: layer(x).lgamma(), R(3, 8))


def test_a_file_of_format_version_1_opens():
    """The file and its expected results are never made again. A later format must migrate it."""
    program, expected = vkdelegate.load(DATA / "version1.vkd"), np.load(DATA / "version1.npz")
    assert {"conv2d", "dequantize", "cond", "lgamma"} <= set(operators(program))
    run = program.module()
    for call in range(2):
        results = run(torch.from_numpy(expected[f"image{call}"]), gain=2)
        assert_matches(
            results, {name: torch.from_numpy(expected[f"{name}{call}"]) for name in ("scores", "total")}, "fp16"
        )


def test_the_container_is_safetensors_with_tied_weights_once(tmp_path):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)).bfloat16()
    model[1].weight, tokens = model[0].weight, torch.tensor([1, 9])
    lower(model, tokens, strict=True).save(tmp_path / "model.vkd")
    with safetensors.safe_open(tmp_path / "model.vkd", "pt") as opened:
        assert [opened.get_tensor(name).dtype for name in opened.keys()] == [torch.bfloat16]  # noqa: SIM118
    assert_matches(vkdelegate.load(tmp_path / "model.vkd").module()(tokens), model(tokens))


def test_a_failed_save_leaves_the_old_file(program, tmp_path, monkeypatch):
    program.save(path := tmp_path / "model.vkd")
    before = path.read_bytes()

    def run_out_of_space(weights, target, metadata):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", run_out_of_space)
    with pytest.raises(vkdelegate.FileError, match="No space left"):
        program.save(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["model.vkd"])


def test_a_loaded_program_can_be_saved_over_its_own_file(program, tmp_path):
    program.save(path := tmp_path / "model.vkd")
    loaded, x = vkdelegate.load(path), R(3, 8)
    loaded.save(path)
    assert torch.equal(loaded.module()(x), vkdelegate.load(path).module()(x))


def test_every_truncation_and_changed_byte_is_refused(program, tmp_path):
    program.save(tmp_path / "model.vkd")
    whole = (tmp_path / "model.vkd").read_bytes()
    for position in range(len(whole)):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :]):
            with pytest.raises(vkdelegate.FileError):
                file.parse(memoryview(damaged), "model.vkd")


def test_foreign_missing_and_newer_files(tmp_path):
    safetensors.numpy.save_file({"w": np.zeros(1)}, tmp_path / "weights")
    safetensors.numpy.save_file({}, tmp_path / "newer", {"vkdelegate": "2"})
    (tmp_path / "empty").touch()
    (tmp_path / "huge").write_bytes((2**62).to_bytes(8, "little") + b"{}")
    messages = {
        "weights": "no program",
        "newer": "version 2.*Upgrade",
        "empty": "not a vkdelegate",
        "huge": "header",
        "none": "No such file",
        "": "directory",
    }
    for name, message in messages.items():
        with pytest.raises(vkdelegate.FileError, match=message):
            vkdelegate.load(tmp_path / name)


@pytest.mark.parametrize(
    "operator",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.add_.Tensor",
        "aten._reshape_alias.default",
        "python.eval",
        "os.system.default",
        "c10d.send.default",
        "prim.Print.default",
        "higher_order.wrap",
        "__class__.__init__.__globals__",
    ],
)
def test_host_nodes_are_limited_to_pure_tensor_operators(operator, program):
    def edit(record):
        record["steps"][1]["operator"] = operator

    with pytest.raises(vkdelegate.Error, match=r"not a pure tensor operator|not registered"):
        resealed(program.saved, edit).module()


def test_a_file_cannot_choose_a_module_to_import(program):
    def edit(record):
        record["output_tree"] = {"kind": "object", "keys": ["scores"], "children": [{}], "type_name": "this:Zen"}

    assert resealed(program.saved, edit).module()(R(3, 8)).scores.shape == (3, 4)
    assert "this" not in sys.modules


def test_no_text_from_a_file_reaches_shader_source():
    saved = lower(lambda x, at: x[at] * 2, R(5, 3), torch.tensor([1]), dynamic=({0: torch.export.Dim("n")}, None)).saved
    (symbol,) = saved.record.symbols

    def edit(record):
        record |= json.loads(json.dumps(record).replace(symbol, "intruder"))
        for node in record["steps"][0]["nodes"]:
            node |= dict.fromkeys(("name", "module", "source"), "intruder")

    ((_, executable),) = resealed(saved, edit).module().session.executables
    assert executable.pipelines
    assert not any("intruder" in source for source in executable.pipelines)


def test_limits_are_refused(program):
    def nested(depth, wrap, inner):
        return inner if not depth else nested(depth - 1, wrap, wrap(inner))

    edits = [
        lambda record: record["values"][0].update(shape=[1] * 33),
        lambda record: record["values"][0].update(shape=[2**31, 8]),
        lambda record: record["values"][0].update(shape=[-3, -8]),
        lambda record: record["values"][0].update(shape=[nested(200, lambda size: ["+", size, 0], 3), 8]),
        lambda record: record.update(symbols={f"s{n}": {"low": 1, "high": 9, "hint": 1} for n in range(300)}),
        lambda record: record.update(
            symbols={name: {"low": 1, "high": 9, "hint": 1} for name in "abc"},
            conditions=[nested(10, lambda size: ["*", size, size], ["+", "a", ["+", "b", "c"]])],
        ),
    ]
    for edit in edits:
        with pytest.raises(vkdelegate.Error):
            resealed(program.saved, edit).module()


@pytest.mark.slow
def test_fuzzed_records_never_crash():
    subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzz_loader.py"), "--cases", "400"], check=True, timeout=600
    )
