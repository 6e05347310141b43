"""Every error that the library raises. They live in the lowest layer so that all layers can use them."""


class Error(Exception):
    """Base of every error that vkdelegate raises."""


class UnsupportedError(Error):
    """An operator, argument or feature that cannot run on Vulkan. The message is the reason in the report."""


class InputError(Error):
    """A call's arguments do not fit the program."""


class DeviceError(Error):
    """Vulkan is missing, or the device failed."""


class FileError(Error):
    """A program file cannot be read or written."""
