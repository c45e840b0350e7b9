"""A region gives the model what a crop made by hand would."""

import threading
from contextlib import closing
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from skimage.transform import ProjectiveTransform, warp

from acclimate import Preprocessing
from acclimate.errors import InputError
from acclimate.runtime.sources.crops import crop_boxes, crop_regions
from acclimate.runtime.sources.files import PendingFrame, Place
from acclimate.runtime.sources.live import LiveFeed
from acclimate.runtime.sources.pictures import prepare, read_still
from acclimate.runtime.sources.prefetch import decode, decoded_batches
from acclimate.runtime.sources.regions import Regions
from acclimate.runtime.sources.shapes import Box, Quad
from acclimate.runtime.sources.streams import streams
from tests.running import eventually
from tests.runtime.sources.test_video import add_track, as_frame, encode, write

SMALL = Preprocessing(size_hw=(16, 16), resize_hw=(18, 18), interpolation="bicubic")
# So large that a whole frame would be shrunk while it is decoded.
NOISE = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)
BOXES = Box(10, 20, 31, 50), Box(100, 0, 320, 130)
REGIONS = Regions(("small", "large"), BOXES)


def load(path, regions=REGIONS):
    (stream,) = streams([path], regions)
    return [decode(frame)[1] for frame in stream.frames(SMALL)]


def by_hand(image, folder):
    for index, box in enumerate(BOXES):
        image.crop(box).save(folder / f"{index}.png")
    return [read_still(folder / f"{index}.png", SMALL) for index in range(len(BOXES))]


def test_a_turned_jpeg_gives_the_crops_made_by_hand(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(NOISE)).save(path := tmp_path / "a.jpg", exif=exif)
    shown = Image.fromarray(np.rot90(np.asarray(Image.open(path)), -1))
    np.testing.assert_array_equal(load(path), [by_hand(shown, tmp_path)])


def test_a_turned_video_gives_the_crops_made_by_hand(tmp_path):
    stored = as_frame(np.rot90(NOISE, -1), "rgb24")
    with av.open(str(path := tmp_path / "a.mov"), "w") as container:
        stream = add_track(container, stored, "png")
        stream.set_display_rotation(90)
        encode(container, stream, [stored])
    np.testing.assert_array_equal(load(path), [by_hand(Image.fromarray(NOISE), tmp_path)])


def test_regions_follow_the_resolution_and_the_pixel_aspect(tmp_path):
    picture = Image.new("RGB", (320, 240))
    picture.paste("white", (160, 120, 240, 180))
    parts = []
    for size, aspect in [((320, 240), 1), ((160, 120), 1), ((160, 240), 2)]:
        frames = [as_frame(np.asarray(picture.resize(size)))] * 2
        parts.append(write(tmp_path / "a.264", frames, sample_aspect_ratio=Fraction(aspect)))
        parts[-1] = parts[-1].read_bytes()
    (tmp_path / "a.264").write_bytes(b"".join(parts))
    shapes = Box(82, 62, 118, 88), Box(42, 62, 78, 88)
    crops = np.array(load(tmp_path / "a.264", Regions(("white", "black"), shapes, (160, 120))))
    assert len(crops) == 6 and crops[:, 0].min() > 230 and crops[:, 1].max() < 25


def test_a_live_camera_gives_crops(tmp_path, monkeypatch):
    path = write(tmp_path / "a.mov", [as_frame(NOISE, "rgb24")], "png")
    monkeypatch.setattr("acclimate.runtime.sources.capture._open_url", lambda _: av.open(str(path)))
    monkeypatch.setattr(
        "acclimate.runtime.sources.recordings.RecordingGuard.packets", lambda *a: a[-1].packets
    )
    (stream,) = streams(["gate=http://127.0.0.1/camera"], REGIONS)
    with closing(LiveFeed(stream, SMALL, threading.Event())) as feed:
        crops = eventually(feed.take).load()
    np.testing.assert_array_equal(crops, by_hand(Image.fromarray(NOISE), tmp_path))


@given(st.lists(st.integers(-25, 25), min_size=8, max_size=8))
def test_a_straightened_region_is_what_another_library_warps(shifts):
    smooth = np.asarray(Image.fromarray(NOISE[:12, :16]).resize((320, 240), Image.BICUBIC))
    corners = np.add([(60, 50), (260, 50), (260, 190), (60, 190)], np.reshape(shifts, (4, 2)))
    top, right, bottom, left = np.linalg.norm(corners - np.roll(corners, -1, 0), axis=1)
    width, height = round(max(top, bottom)), round(max(left, right))
    rectangle = np.array([(0, 0), (width, 0), (width, height), (0, height)])
    # Its pixel centres are whole numbers.
    equations = [
        row
        for (x, y), (u, v) in zip(rectangle - 0.5, corners - 0.5, strict=True)
        for row in ([x, y, 1, 0, 0, 0, -x * u, -y * u], [0, 0, 0, x, y, 1, -x * v, -y * v])
    ]
    matrix = np.append(np.linalg.solve(equations, (corners - 0.5).ravel()), 1).reshape(3, 3)
    straight = warp(smooth, ProjectiveTransform(matrix), output_shape=(height, width))
    expected = prepare((255 * straight).round().astype(np.uint8), SMALL)
    np.testing.assert_allclose(crop_boxes(smooth, [corners], SMALL)[0], expected, atol=2)


@pytest.mark.parametrize("period", [2, 3])
@pytest.mark.parametrize(
    "shape", [Box(0, 0, 600, 600), Quad((250, 0), (350, 0), (600, 600), (0, 600))]
)
def test_fine_stripes_in_a_large_region_become_flat(shape, period):
    stripes = np.zeros((600, 600, 3), np.uint8)
    stripes[::period] = 240
    (crop,) = crop_regions(
        stripes,
        Regions(("a",), (shape,)),
        Preprocessing(size_hw=(48, 48), resize_hw=(48, 48), keep_aspect=False),
    )
    np.testing.assert_allclose(crop[4:], 240 / period, atol=6)


@pytest.mark.parametrize(
    "boxes",
    [
        BOXES,
        np.float32(BOXES) + 0.3,
        torch.tensor(BOXES, dtype=torch.bfloat16, requires_grad=True),
        SimpleNamespace(xyxy=np.array(BOXES)),
        [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for x0, y0, x1, y1 in BOXES],
    ],
)
def test_boxes_come_in_a_detectors_forms(tmp_path, boxes):
    expected = by_hand(Image.fromarray(NOISE), tmp_path)
    np.testing.assert_array_equal(crop_boxes(NOISE, boxes, SMALL), expected)


def test_a_bad_box_costs_the_others_nothing():
    bad = [[400, 0, 500, 50], [30, 30, 30, 60], [50, 50, 20, 20], [0, np.nan, 9, 9]]
    clipped, *errors = crop_boxes(NOISE, [[-20, 200, 40, 999], *bad], SMALL)
    np.testing.assert_array_equal(clipped, prepare(NOISE[200:, :40], SMALL))
    assert [type(error) for error in errors] == [InputError] * 4
    # Only its bounding box reaches the frame.
    (beside,) = crop_boxes(NOISE, [[(-50, 10), (-90, -90), (10, -50), (-5, -5)]], SMALL)
    assert "no area" in str(beside)
    assert crop_boxes(NOISE, [], SMALL) == crop_boxes(NOISE, torch.empty(0, 4), SMALL) == []


@pytest.mark.parametrize(
    "boxes", [[1, 2, 30, 40], np.ones((2, 6)), [[1, 2, 3, 4], [1]], "box", [[0.1, 0.2, 0.5, 1.01]]]
)
def test_boxes_of_the_wrong_kind_raise(boxes):
    with pytest.raises(InputError, match="boxes"):
        crop_boxes(NOISE, boxes, SMALL)


@given(st.lists(st.floats(-400, 400) | st.floats(), min_size=8, max_size=8))
def test_any_numbers_give_a_crop_or_an_error(numbers):
    xs, ys = sorted(numbers[:4]), sorted(numbers[4:])
    diamond = [(xs[1], ys[0]), (xs[3], ys[1]), (xs[2], ys[3]), (xs[0], ys[2])]
    for boxes in ([BOXES[0], numbers[:4]], [[(0, 0), (9, 1), (9, 9), (0, 9)], diamond]):
        for crop in crop_boxes(NOISE, boxes, SMALL):
            assert isinstance(crop, InputError) or crop.shape == (16, 16, 3)


def test_few_frames_of_many_regions_are_loaded_ahead():
    many, read = Regions(tuple(map(str, range(1000))), BOXES[:1] * 1000), []

    def frames():
        for index in range(100):
            read.append(index)
            yield PendingFrame(Place("a", index, None), lambda: NOISE, many)

    for served, batch in enumerate(decoded_batches(frames(), 128), 1):
        assert len(batch) == 1 and len(read) <= served + 2
    assert served == 100
