"""Runs every test on the project's lavapipe, under the validation layer, which must stay silent.

Set VK_DRIVER_FILES to test another driver.
"""

import ctypes
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import pytest

TOOLS = Path(__file__).parent.parent / ".vulkan"
LAYER = TOOLS / "lib/libVkLayer_khronos_validation.so"
VALIDATES = LAYER.exists()
VALIDATION_LOG = Path(tempfile.mkdtemp(prefix="vkdelegate-tests-")) / "validation.log"

if VALIDATES:
    # The layer needs a newer C++ library than the system's, so it has to load before torch brings that one in.
    ctypes.CDLL(str(LAYER))
    # Its manifest names the library without a folder, and the system's loader would not find it.
    manifest = (TOOLS / "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json").read_text()
    VALIDATION_LOG.with_name("layer.json").write_text(manifest.replace(f'"{LAYER.name}"', json.dumps(str(LAYER))))
    os.environ.setdefault("VK_DRIVER_FILES", str(next(TOOLS.glob("share/vulkan/icd.d/lvp_icd*.json"))))
    os.environ |= {
        "VK_LAYER_PATH": str(VALIDATION_LOG.parent),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,warn",
        "VK_KHRONOS_VALIDATION_ENABLE_MESSAGE_LIMIT": "false",
        "VK_KHRONOS_VALIDATION_LOG_FILENAME": str(VALIDATION_LOG),
    }
# Apart from the user's own cache, whose tuned tiles would change what is tested.
os.environ.setdefault("VKDELEGATE_CACHE", str(Path(__file__).parent.parent / "build/test-cache"))


def pytest_addoption(parser):
    parser.addoption("--opinfo-share", type=float, default=0.03, help="the share of OpInfo cases to run; 1 runs all")
    parser.addoption("--opinfo-seed", type=int, default=0, help="picks the share")
    parser.addoption("--opinfo-samples", type=int, default=None, help="the most samples of each case")


def pytest_configure(config):
    import torch

    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


class ValidationLog:
    def __init__(self):
        self.position = 0

    def take(self):
        """What the layer has reported since the last call."""
        text = VALIDATION_LOG.read_bytes()[self.position :] if VALIDATION_LOG.exists() else b""
        self.position += len(text)
        return text.decode(errors="replace")


@pytest.fixture(scope="session")
def validation_log():
    return ValidationLog()


@pytest.fixture(autouse=True)
def seeded_and_valid(validation_log):
    import torch

    from vkdelegate.runtime.device.adapter import instance

    torch.manual_seed(0)
    # A child process would start the log afresh, and could not load the layer.
    with pytest.MonkeyPatch.context() as patch:
        if VALIDATES:
            instance()
            patch.delenv("VK_INSTANCE_LAYERS")
        yield
    assert validation_log.take() == ""


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, [])]
    whole = [value for report in reports for name, value in report.user_properties if name == "delegated_whole"]
    if whole:
        terminalreporter.write_line(f"OpInfo: {sum(whole)} of {len(whole)} float32 operators are delegated whole")


@pytest.fixture
def limit_device(monkeypatch):
    """Makes the device report other capabilities, for the modules that the test loads afterwards."""
    from vkdelegate.runtime.device.device import open_device

    device = open_device()

    def limit(without=(), **changes):
        reported = device.capabilities
        monkeypatch.setattr(
            device, "capabilities", dataclasses.replace(reported, features=reported.features - set(without), **changes)
        )
        return device.capabilities

    return limit
