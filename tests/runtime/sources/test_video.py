"""Video comes out as a player shows it, and what damage has lost is reported."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from acclimate import Preprocessing
from acclimate.errors import InputError
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.prefetch import decode
from acclimate.runtime.sources.video_frames import DecodedFrame, prepare_frame

SMALL = Preprocessing(size_hw=(32, 32), resize_hw=(32, 32))
COLOUR = np.array([190, 110, 50])
LUMA_WEIGHTS = {601: (0.299, 0.114), 709: (0.2126, 0.0722), 2020: (0.2627, 0.0593)}
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)


def read(path):
    return [decode(frame)[1] for frame in Source(path).frames(SMALL)]


def errors(items):
    return [index for index, item in enumerate(items) if isinstance(item, InputError)]


def add_track(container, like, codec="libx264", **settings):
    stream = container.add_stream(codec, rate=25)
    settings = {"width": like.width, "height": like.height, "pix_fmt": like.format.name} | settings
    for name, value in settings.items():
        setattr(stream.codec_context, name, value)
    return stream


def encode(container, stream, frames):
    for frame in [*frames, None]:
        container.mux(stream.encode(frame))


def write(path, frames, codec="libx264", **settings):
    with av.open(str(path), "w") as container:
        encode(container, add_track(container, frames[0], codec, **settings), frames)
    return path


def as_frame(rgb, pixels="yuv420p"):
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24").reformat(format=pixels)


def as_yuv(signal, size, matrix, full_range=False):
    """A 10-bit frame of R'G'B' from 0 to 1, by the standards' formulas and not by FFmpeg."""
    red, green, blue = np.moveaxis(np.broadcast_to(signal, (size[1], size[0], 3)), 2, 0)
    kr, kb = LUMA_WEIGHTS[matrix]
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    black, luma_span, chroma_span = (0, 1023, 1023) if full_range else (64, 876, 896)
    planes = [
        black + luma_span * luma,
        512 + chroma_span * (blue - luma) / (2 - 2 * kb),
        512 + chroma_span * (red - luma) / (2 - 2 * kr),
    ]
    frame = av.VideoFrame(*size, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.frombuffer(plane, np.uint16).reshape(size[1], -1)
        rows[:, : size[0]] = values.round()
    return frame


def pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    display = light * 203 / 1000
    scene = display * (display @ [0.2627, 0.678, 0.0593])[..., None] ** (1 / 1.2 - 1)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def square_on_black(width, height):
    picture = np.zeros((height, width, 3), np.uint8)
    picture[height // 4 : -height // 4, (width - height // 2) // 2 :][:, : height // 2] = 255
    return picture


def assert_shows_a_square(frame):
    assert np.abs(frame - square_on_black(32, 32).astype(int)).mean() < 12


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [
        ((720, 576), 601, {}),
        ((960, 720), 709, {}),
        ((1280, 544), 709, {}),
        ((960, 720), 601, {"colorspace": 6}),
        ((64, 48), 709, {"colorspace": 1}),
        ((64, 48), 709, {"colorspace": 1, "color_range": 2}),
        ((64, 48), 2020, {"colorspace": 9}),
    ],
)
def test_the_matrix_and_range_are_the_tagged_or_the_usual_ones(tmp_path, size, matrix, tags):
    frame = as_yuv(COLOUR / 255, size, matrix, full_range="color_range" in tags)
    (shown,) = read(write(tmp_path / "a.mp4", [frame], **tags))
    np.testing.assert_allclose(shown[16, 16], COLOUR, atol=3)


@pytest.mark.parametrize(
    ("tag", "transfer"), [(16, pq), (18, hlg), (14, lambda light: light ** (1 / 2.4))]
)
def test_hdr_and_wide_colours_become_sdr(tmp_path, tag, transfer):
    patches = np.array([COLOUR, [128] * 3, [300] * 3, [450] * 3])  # the last two are above white
    signal = transfer((patches / 255) ** 2.4 @ BT709_TO_BT2020.T).clip(0, 1)
    frame = as_yuv(signal.repeat(16, 0), (64, 64), 2020)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": tag}
    (shown,) = read(write(tmp_path / "a.mp4", [frame], options={"qp": "0"}, **tags))
    colour, grey, bright, brighter = shown[16, 4::8]
    np.testing.assert_allclose([colour, grey], patches[:2], atol=8)
    assert bright.min() > 235
    assert tag == 14 or brighter.min() > bright.max()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("aspect", [Fraction(2), Fraction(1, 2)])
def test_pixels_that_are_not_square(tmp_path, name, aspect):
    stored = Image.fromarray(square_on_black(96, 64)).resize((int(96 / aspect), 64))
    frames = [as_frame(np.asarray(stored))] * 10
    assert_shows_a_square(read(write(tmp_path / name, frames, sample_aspect_ratio=aspect))[0])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_display_matrix_turns_and_mirrors(tmp_path, turns, mirrored):
    stored = np.zeros((32, 32, 3), np.uint8)
    stored[:8, :16] = 255
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = add_track(container, as_frame(stored))
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        encode(container, stream, [as_frame(stored)])
    expected = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    np.testing.assert_allclose(read(tmp_path / "a.mov")[0], expected, atol=40)


def test_mjpeg_with_exif_data_is_read(tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "a camera's maker"
    Image.new("RGB", (64, 48), tuple(COLOUR)).save(jpeg := io.BytesIO(), "JPEG", exif=exif)
    (tmp_path / "a.mjpeg").write_bytes(jpeg.getvalue() * 3)
    np.testing.assert_allclose(
        [frame[0, 0] for frame in read(tmp_path / "a.mjpeg")], [COLOUR] * 3, atol=3
    )


def test_interlaced_video_shows_one_moment(tmp_path):
    woven = square_on_black(64, 64)
    woven[1::2] = np.roll(woven[1::2], 16, 1)
    path = write(tmp_path / "a.ts", [as_frame(woven)] * 10, options={"x264-params": "tff=1:qp=4"})
    assert_shows_a_square(read(path)[0])


def write_with_a_still_first(path, frames):
    with av.open(str(path), "w") as container:
        black = as_frame(np.zeros((64, 64, 3), np.uint8))
        still, video = add_track(container, black), add_track(container, frames[0])
        still.disposition = av.stream.Disposition.default
        encode(container, still, [black])
        encode(container, video, frames)
    return path


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_a_still_as_the_first_track_is_passed_over(tmp_path, name):
    items = read(write_with_a_still_first(tmp_path / name, [as_frame(square_on_black(64, 64))] * 5))
    assert len(items) == 5
    assert_shows_a_square(items[0])


@pytest.mark.parametrize(
    ("size", "aspect"),
    [((1, 1), 1), ((8000, 1), 1), ((1, 8000), 1), ((2, 2), 65535), ((8000, 2), 1 / 65535)],
)
def test_a_degenerate_frame_gets_an_answer(size, aspect):
    frame = as_frame(np.full((size[1], size[0], 3), 128, np.uint8), "yuv444p")
    np.testing.assert_allclose(prepare_frame(DecodedFrame(frame, aspect), SMALL), 128, atol=3)


def test_an_empty_frame_is_an_input_error():
    with pytest.raises(InputError, match="0 x 0"):
        prepare_frame(DecodedFrame(av.VideoFrame(), 1), SMALL)


def record(path, numbers):
    """Noise with sound. Frame n is shown n / 25 seconds in."""
    pictures = np.random.default_rng(0).integers(0, 256, (len(numbers), 48, 64, 3), np.uint8)
    frames = [as_frame(picture) for picture in pictures]
    with av.open(str(path), "w") as container:
        video = add_track(container, frames[0], options={"g": "10", "qp": "20"})
        audio = container.add_stream("mp2", rate=48000, layout="mono")
        for frame, number in zip(frames, numbers, strict=True):
            frame.pts = number
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 4 * 48000), np.int16), "s16", "mono")
        sound.sample_rate, sound.pts = 48000, 0
        encode(container, audio, [sound])
        encode(container, video, frames)
    return path


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.ts"])
@pytest.mark.parametrize("start", [0.3, 0.5, 0.7])
def test_a_gap_is_reported_in_its_place_and_the_rest_follow(tmp_path, name, start):
    path = record(tmp_path / name, range(100))
    whole, content = read(path), bytearray(path.read_bytes())
    position, size = int(start * len(content)), len(content) // 12
    content[position : position + size] = bytes(size)
    path.write_bytes(content)
    items = read(path)
    assert 70 < len(items) - len(errors(items)) < 100
    assert errors(items)
    assert all(abs(index - 100 * start) < 12 for index in errors(items))
    np.testing.assert_array_equal(items[-1], whole[-1])


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.ts", "a.mp4"])
@pytest.mark.parametrize("at_a_frame", [False, True])
def test_a_truncated_file_ends_with_an_error(tmp_path, name, at_a_frame):
    path = record(tmp_path / name, range(100))
    with av.open(str(path)) as container:
        position = [packet.pos for packet in container.demux(video=0)][90]
    # A transport stream that ends between two frames is a sound, shorter one.
    path.write_bytes(path.read_bytes()[: position + (name == "a.ts" if at_a_frame else 500)])
    assert isinstance(read(path)[-1], InputError)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.ts", "a.mp4", "a.asf"])
def test_a_variable_frame_rate_is_not_damage(tmp_path, name):
    numbers = [*range(20), 45, 46, *range(50, 70, 3), 99]
    items = read(record(tmp_path / name, numbers))
    assert (len(items), errors(items)) == (len(numbers), [])


def test_joined_transport_streams_are_not_damaged(tmp_path):
    path = record(tmp_path / "a.ts", range(100))
    path.write_bytes(path.read_bytes() * 2)
    items = read(path)
    assert (len(items), errors(items)) == (200, [])


def test_a_folder_holds_recorders_formats(tmp_path):
    codecs = {"a.264": "libx264", "b.hevc": "libx265", "c.asf": "wmv2", "d.mxf": "mpeg2video"}
    for name, codec in codecs.items():
        write(tmp_path / name, [as_frame(square_on_black(64, 64)) for _ in range(3)], codec)
    # Many recorders' .dav files are bare H.264. FFmpeg can read Dahua's own, but not write it.
    (tmp_path / "e.dav").write_bytes((tmp_path / "a.264").read_bytes())
    items = read(tmp_path)
    assert (len(items), errors(items)) == (15, [])
