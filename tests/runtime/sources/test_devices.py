"""A USB camera's settings. There is no device here, so a stand-in answers for Video4Linux."""

import errno

import av
import pytest

from acclimate.errors import InputError
from acclimate.runtime.sources import devices
from acclimate.runtime.sources.addresses import parse_address
from acclimate.runtime.sources.capture import check_available


@pytest.fixture
def opened(monkeypatch):
    """The path and options with which a camera that has these formats is opened."""

    def open_camera(text, formats):
        def open_container(path, container_options, **_):
            if container_options.get("input_format", formats[0]) not in formats:
                av.error.err_check(-errno.EINVAL)
            return path, container_options

        monkeypatch.setattr(devices.sys, "platform", "linux")
        monkeypatch.setattr(devices, "open_container", open_container)
        return devices.open_device(parse_address(text), 1)

    return open_camera


def test_mjpeg_is_preferred_where_the_camera_has_it(opened):
    assert opened("2", ["yuyv422", "mjpeg"]) == ("/dev/video2", {"input_format": "mjpeg"})
    assert opened("2?framerate=7.5", ["yuyv422"]) == ("/dev/video2", {"framerate": "7.5"})


def test_the_users_choice_is_kept(opened):
    text = "/dev/video1?input_format=yuyv422&video_size=1280x720&framerate=30000/1001"
    options = {"input_format": "yuyv422", "video_size": "1280x720", "framerate": "30000/1001"}
    assert opened(text, ["yuyv422", "mjpeg"]) == ("/dev/video1", options)
    with pytest.raises(av.FFmpegError):
        opened("0?input_format=h264", ["yuyv422"])


@pytest.mark.parametrize(
    "settings",
    [
        "fps=30",
        "framerate=0",
        "framerate",
        "video_size=720",
        "input_format=mjpg",
        "framerate=5&framerate=6",
    ],
)
def test_wrong_settings_are_refused_at_the_start(settings):
    with pytest.raises(InputError, match="can't take"):
        check_available(parse_address(f"0?{settings}"))
