"""Reads what a compiled kernel needs from the device."""

from collections.abc import Iterator

_OP_CAPABILITY = 17
_SPIRV_HEADER_WORDS = 5
_FEATURE_OF_SPIRV_CAPABILITY = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    22: "shaderInt16",
    39: "shaderInt8",
    4433: "storageBuffer16BitAccess",
    4448: "storageBuffer8BitAccess",
    5345: "vulkanMemoryModel",
    6022: "cooperativeMatrix",
}


def needed_features(spirv: bytes) -> Iterator[str]:
    words = memoryview(spirv).cast("I")
    position = _SPIRV_HEADER_WORDS
    while words[position] & 0xFFFF == _OP_CAPABILITY:
        if feature := _FEATURE_OF_SPIRV_CAPABILITY.get(words[position + 1]):
            yield feature
        position += 2
