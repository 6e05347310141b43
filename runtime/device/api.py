"""The Vulkan bindings, with their failures turned into our errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vkdelegate.shaders.errors import DeviceError

INSTALL_HINT = "Install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU."

try:
    import vulkan
except (ImportError, OSError) as error:
    raise DeviceError(f"The Vulkan loader library was not found. {INSTALL_HINT}") from error

vk: Any = vulkan


@contextlib.contextmanager
def vulkan_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (vk.VkError, vk.VkException) as error:
        raise DeviceError(f"Vulkan could not {action}: {type(error).__name__}.") from error


def check(result: int, action: str) -> None:
    """For the raw functions in `vk.lib`, which return a code."""
    if result != vk.VK_SUCCESS:
        name = vk.exception_codes[result].__name__ if result in vk.exception_codes else result
        raise DeviceError(f"Vulkan could not {action}: {name}.")


def chain(head: Any, *structures: Any) -> Any:
    """Link structures through pNext. The caller keeps them alive."""
    for first, second in zip((head, *structures), structures, strict=False):
        first.pNext = vk.ffi.addressof(second)
    return head


def text(characters: Any) -> str:
    return characters if isinstance(characters, str) else str(vk.ffi.string(characters).decode(errors="replace"))
