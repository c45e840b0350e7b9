import os
from logging.handlers import BufferingHandler
from pathlib import Path

import av
import numpy as np
import pytest

from acclimate import Preprocessing
from acclimate.errors import InputError
from acclimate.runtime.sources import files as sources
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.prefetch import decoded_batches
from acclimate.runtime.sources.streams import streams

AS_IS = Preprocessing(size_hw=(32, 32), resize_hw=(32, 32))


def write_video(path, frames, codec="mjpeg", rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=10)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = "yuvj444p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def read_all(path):
    return [item for batch in decoded_batches(Source(path).frames(AS_IS), 5) for item in batch]


def unreadable(items):
    return [place.frame for place, frame in items if isinstance(frame, InputError)]


def test_a_folder_is_read_in_natural_order_without_its_clutter(tmp_path):
    wanted = ["a.png", "a1.png", "A2.JPG", "a10.jpeg", "day2/x.png", "day10/x.MP4"]
    for name in [*wanted, "README.md", ".DS_Store", "._a1.png", "Thumbs.db", ".git/x.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "day2/loop").symlink_to(tmp_path)
    assert [str(Path(file).relative_to(tmp_path)) for file in Source(tmp_path).files] == wanted


def test_a_folder_says_once_what_it_passed_over(stills, monkeypatch):
    monkeypatch.setattr(sources._log, "handlers", [log := BufferingHandler(10)])
    for name in ["a.txt", "b.TXT", "c.cr2", ".hidden"]:
        (stills / name).touch()
    source = Source(stills)
    assert len([*source.frames(AS_IS), *source.frames(AS_IS)]) == 24
    assert [record.getMessage() for record in log.buffer] == [
        f"{stills}: passed over 3 other files (2 .txt, 1 .cr2)"
    ]


def test_broken_links_and_pipes_are_errors_that_cost_no_other_file(stills):
    (stills / "a-loop").symlink_to("a-loop")
    (stills / "b-gone").symlink_to("nowhere")
    (stills / "c-gone.jpg").symlink_to("nowhere")
    os.mkfifo(stills / "d.jpg")
    os.mkfifo(stills / "e.mp4")
    items = read_all(stills)
    assert (len(items), unreadable(items)) == (17, [0, 1, 2, 3, 4])
    assert Source(stills).frame_count() is None
    with pytest.raises(InputError, match="symbolic links"):
        Source(stills / "a-loop")


def test_a_subfolder_that_cannot_be_listed_is_an_error_in_its_place(stills, monkeypatch):
    (stills / "closed").mkdir()
    scandir = os.scandir

    def refuse(folder):  # permissions would not stop root
        if folder.endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        items = read_all(stills)
    assert (len(items), unreadable(items)) == (13, [0])
    assert "Permission denied" in str(items[0][1])


def test_stills_arrive_in_order_with_errors_in_their_place(stills, frames):
    (stills / "frame3.png").write_bytes(b"")
    items = read_all(stills)
    assert [place.frame for place, _ in items] == list(range(12))
    assert unreadable(items) == [3]
    np.testing.assert_array_equal(items[10][1], frames[10])


def test_stills_named_in_a_row_are_one_stream(stills):
    still = stills / "frame0.png"
    grouped = streams([still, still, stills, stills, still])
    assert [len(stream.addresses) for stream in grouped] == [2, 1, 1, 1]


def test_video_frames_are_rgb_and_timed(tmp_path):
    colours = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]], np.uint8)
    write_video(tmp_path / "12:30.mp4", np.tile(colours[:, None, None], (1, 32, 32, 1)), "libx264")
    items = read_all(tmp_path / "12:30.mp4")
    assert [place.time for place, _ in items] == pytest.approx([0, 0.1, 0.2])
    np.testing.assert_allclose([frame[0, 0] for _, frame in items], colours, atol=5)
    assert Source(tmp_path / "12:30.mp4").frame_count() == 3


def test_a_title_that_is_not_utf_8_is_no_obstacle(tmp_path, frames):
    write_video(path := tmp_path / "a.mkv", frames[:3])
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    items = read_all(path)
    assert (len(items), unreadable(items)) == (3, [])


def test_a_phones_rotation_is_honoured(tmp_path):
    upright = np.zeros((2, 32, 32, 3), np.uint8)
    upright[:, :16] = 255
    write_video(tmp_path / "a.mov", np.rot90(upright, 1, (1, 2)).copy(), rotation=-90)
    np.testing.assert_allclose(read_all(tmp_path / "a.mov")[0][1], upright[0], atol=20)


def test_a_damaged_video_frame_is_reported_and_the_rest_follow(tmp_path, frames):
    path = tmp_path / "a.mov"
    write_video(path, frames[:10])
    with av.open(str(path)) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][4]
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])
    items = read_all(path)
    assert (len(items), unreadable(items)) == (10, [4])


@pytest.mark.parametrize("movflags", ["faststart", "disable_chpl"])
def test_a_cut_off_video_never_ends_in_silence(tmp_path, frames, movflags):
    path = tmp_path / "a.mp4"
    write_video(path, frames, "libx264", movflags=movflags)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert unreadable(read_all(path))
