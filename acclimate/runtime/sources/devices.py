"""Opens a USB or built-in camera, with the settings in its address."""

import errno
import re
import sys

import av

from acclimate.errors import InputError
from acclimate.runtime.sources.addresses import Address
from acclimate.runtime.sources.video import open_container

_COMPRESSED_FORMATS = ("mjpeg", "h264", "hevc")
_EXAMPLE = "input_format=mjpeg&video_size=1280x720&framerate=30"


def device_settings(address: Address) -> dict[str, str]:
    """What follows the `?`, as FFmpeg's options."""
    settings: dict[str, str] = {}
    for setting in filter(None, address.target.partition("?")[2].split("&")):
        name, _, value = setting.partition("=")
        if name in settings or not _is_valid(name, value):
            raise InputError(
                f"the camera {address.name} can't take '{setting}'. Its settings, each given at "
                f"most once, are like ?{_EXAMPLE}"
            )
        settings[name] = value
    return settings


def open_device(address: Address, timeout: float) -> av.container.InputContainer:
    device, settings = address.target.partition("?")[0], device_settings(address)
    if sys.platform == "darwin":
        if "input_format" in settings:
            settings["pixel_format"] = settings.pop("input_format")
        options = {"framerate": "30"} | settings
        return open_container(device, format="avfoundation", container_options=options)
    path = f"/dev/video{int(device)}" if device.isdigit() else device
    # USB 2 carries only a few large raw frames a second.
    preferred = {"input_format": "mjpeg"} | settings
    try:
        return open_container(path, format="v4l2", container_options=preferred, timeout=timeout)
    except av.FFmpegError as error:
        # Video4Linux's answer when the device lacks a format.
        if error.errno != errno.EINVAL or "input_format" in settings:
            raise
    return open_container(path, format="v4l2", container_options=settings, timeout=timeout)


def _is_valid(name: str, value: str) -> bool:
    if name == "input_format":
        return value in _COMPRESSED_FORMATS or value in av.video.format.names
    if name == "video_size":
        return bool(re.fullmatch(r"[1-9][0-9]{0,4}x[1-9][0-9]{0,4}", value))
    return name == "framerate" and bool(
        re.fullmatch(r"[1-9][0-9]{0,5}(\.[0-9]+|/[1-9][0-9]*)?", value)
    )
