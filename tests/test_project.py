"""The package as a whole: its layers, its wheel, and the examples in its manual."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import check

ROOT = Path(__file__).parent.parent
LAYERS = ["delegate", "partitioner", "runtime", "shaders"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_only_go_down(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for name in imports(path):
            package, second, *_ = [*name.split("."), ""]
            if package == "vkdelegate":
                assert LAYERS.index(second if second in LAYERS else "delegate") >= LAYERS.index(layer), (path, name)
            if package == "torch":
                assert layer in LAYERS[:2], (path, name)
                assert "._" not in name or path.name == "torch_private.py", (path, name)
            assert package != "vulkan" or path.parent.name == "device", (path, name)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the page describes torch 2.13")
def test_the_operator_page_is_current():
    table = runpy.run_path(str(ROOT / "scripts/operator_table.py"))
    assert table["PAGE"].read_text(encoding="utf-8") == table["page"](), "run scripts/operator_table.py"
    assert len(table["core_coverage"]()["In PyTorch"]) <= 193 - 170


def test_core_operators_without_a_builder_are_delegated():
    aten = torch.ops.aten

    def model(x, image):
        normal = aten._native_batch_norm_legit.no_stats(image, None, None, True, 0.1, 1e-5)[0]
        sampled = torch.nn.functional.grid_sample(image, x.view(1, 3, 2, 2), align_corners=False)
        size = aten.sym_numel(x) + aten.sym_stride(x, 0) + aten.sym_storage_offset(x)
        return (
            normal,
            sampled,
            aten._pdist_forward(x),
            (x * size).resize_(5),
            torch.atan2(x, x.exp(), out=torch.empty(3, 4)),
        )

    check(model, torch.rand(3, 4), torch.randn(1, 2, 4, 4))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()],
    ids=lambda path: path.name,
)
def test_the_examples_in_the_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in re.findall(r"```(python|console)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for command, *arguments in map(shlex.split, code.splitlines() if language == "console" else ()):
            subprocess.run([Path(sys.executable).with_name(command), *arguments], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["classify.py"], r"(cat|tabby).*\n.* in 1 partition, 0 in PyTorch\n.* ms a call"),
        (["generate.py", "What is the capital of France?", "--tokens", "10"], "Paris"),
        (["custom_pass.py"], "moved by"),
        (["custom_operator.py"], "1 dispatch"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_example(arguments, printed):
    assert re.search(
        printed,
        subprocess.run(
            [sys.executable, *arguments], cwd=ROOT / "examples", check=True, capture_output=True, text=True
        ).stdout,
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    pip, clone = [sys.executable, "-m", "pip", "-q"], tmp_path / "clone"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, clone], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement], check=True)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    elsewhere = "assert all('/site/' in part.__file__ for part in (vkdelegate, vkdelegate.runtime, vkdelegate.shaders))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "VKDELEGATE_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", example + elsewhere], cwd=tmp_path, env=environment, check=True)
