import struct
import zlib

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from acclimate import Preprocessing
from acclimate.bundle.reference import probe_frames
from acclimate.errors import InputError
from acclimate.runtime.sources import pictures
from acclimate.runtime.sources.pictures import prepare, read_still

PICTURE = Image.fromarray(probe_frames((48, 64), 1)[0])
AS_IS = Preprocessing(size_hw=(48, 64), resize_hw=(48, 64))


def difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float))


@given(
    st.integers(20, 300),
    st.integers(20, 300),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from(["center", "squash"]),
)
def test_resizing_matches_timm(width, height, interpolation, mode):
    image = PICTURE.resize((width, height))
    transform = timm.data.create_transform(
        56, interpolation=interpolation, crop_pct=0.875, crop_mode=mode, normalize=False
    )
    ours = Preprocessing(
        size_hw=(56, 56),
        resize_hw=(64, 64),
        interpolation=interpolation,
        keep_aspect=mode == "center",
    )
    expected = torch.as_tensor(transform(image)).permute(1, 2, 0).numpy()
    assert difference(prepare(image, ours), expected).max() <= 2


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (8, "ROTATE_270"),
    ],
)
def test_exif_rotation(tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = PICTURE.transpose(Image.Transpose[stored])
    image.save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert difference(read_still(tmp_path / "a.jpg", AS_IS), PICTURE).mean() < 2


def test_colour_modes_give_the_picture_that_a_viewer_shows(tmp_path):
    grey = ImageOps.grayscale(PICTURE)
    half_clear, on_white = np.array(PICTURE.convert("RGBA")), np.array(PICTURE)
    half_clear[:24, :, 3], on_white[:24] = 0, 255
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for name, form, image, expected in [
        ("cmyk.jpg", "JPEG", PICTURE.convert("CMYK"), PICTURE),
        ("grey.png", "PNG", grey, grey.convert("RGB")),
        ("16-bit.png", "PNG", deep, grey.convert("RGB")),
        ("16-bit.tif", "TIFF", deep, grey.convert("RGB")),
        ("alpha.png", "PNG", Image.fromarray(half_clear), on_white),
        ("really-a-png.JPEG", "PNG", PICTURE, PICTURE),
    ]:
        image.save(tmp_path / name, form, quality=100) if form == "JPEG" else image.save(
            tmp_path / name, form
        )
        assert difference(read_still(tmp_path / name, AS_IS), expected).mean() < 1, name


GREY = np.asarray(ImageOps.autocontrast(ImageOps.grayscale(PICTURE))).astype(np.uint16)


def save_16_bit_colour(path, samples, orientation=1):
    """Pillow can't write these."""
    height, width, _ = samples.shape
    data = samples.astype(">u2").tobytes()
    if path.suffix == ".ppm":
        path.write_bytes(f"P6 {width} {height} 65535\n".encode() + data)
    elif path.suffix == ".png":
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
        with path.open("wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            PngImagePlugin.putchunk(
                file, b"IHDR", struct.pack(">2I5B", width, height, 16, 2, 0, 0, 0)
            )
            PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(rows))
            PngImagePlugin.putchunk(file, b"IEND")
    else:
        tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 274: orientation, 277: 3}
        tags |= {278: height, 279: len(data)}
        entries = b"".join(struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
        directory = struct.pack(">H", len(tags)) + entries + bytes(4)
        path.write_bytes(b"MM\0*" + struct.pack(">I", 8 + len(data)) + data + directory)


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm"])
def test_fewer_bits_in_a_16_bit_file(tmp_path, name, bits):
    Image.fromarray(GREY << bits - 8).save(tmp_path / name)
    assert difference(read_still(tmp_path / name, AS_IS), GREY[..., None]).max() <= 1
    save_16_bit_colour(tmp_path / name, np.asarray(PICTURE).astype(np.uint16) << bits - 8)
    assert difference(read_still(tmp_path / name, AS_IS), PICTURE).max() <= 1


def test_a_12_bit_colour_tiff_is_turned_once(tmp_path):
    save_16_bit_colour(tmp_path / "a.tif", np.rot90(PICTURE).astype(np.uint16) << 4, orientation=6)
    assert difference(read_still(tmp_path / "a.tif", AS_IS), PICTURE).max() <= 1


def test_a_dark_picture_stays_dark_where_its_file_gives_the_range(tmp_path):
    dark = Image.fromarray(GREY << 2)
    for chunk, data in [(b"sBIT", b"\x10"), (b"gAMA", struct.pack(">I", 45455))]:
        (info := PngImagePlugin.PngInfo()).add(chunk, data)
        dark.save(tmp_path / f"{chunk.decode()}.png", pnginfo=info)
    dark.save(tmp_path / "16.tif", tiffinfo={281: 65535})
    dark.save(tmp_path / "12.tif", tiffinfo={281: 4095})
    (tmp_path / "a.pgm").write_bytes(b"P5 64 48 16383\n" + (GREY << 1).astype(">u2").tobytes())
    brightest = {path.name: read_still(path, AS_IS).max() for path in tmp_path.iterdir()}
    assert brightest == {"sBIT.png": 3, "gAMA.png": 3, "16.tif": 3, "12.tif": 63, "a.pgm": 7}


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
def test_white_is_zero_tiff(tmp_path, dtype):
    # Pillow inverts 8 bits itself as it saves them.
    stored = GREY if dtype == "u1" else 65535 - GREY * 257
    Image.fromarray(stored.astype(dtype)).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert difference(read_still(tmp_path / "a.tif", AS_IS), GREY[..., None]).max() <= 1


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def icc_profile(kind, space, connection, tag, content):
    """A version 2 profile with one tag."""
    header = struct.pack(">I4xI", 144 + len(content), 2 << 24) + kind + space + connection
    table = struct.pack(">I4s2I", 1, tag, 144, len(content))
    return header + SRGB[24:128] + table + content


def test_an_rgb_profile_is_applied_whatever_its_name(tmp_path):
    swapped = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    stored = np.array(PICTURE.convert("RGBA"))[..., [2, 1, 0, 3]]
    stored[:8, :, 3] = 0
    Image.fromarray(stored).save(tmp_path / "a.png", icc_profile=swapped)
    shown = read_still(tmp_path / "a.png", AS_IS)
    assert difference(shown[8:], np.asarray(PICTURE)[8:]).max() <= 2
    assert shown[:8].min() == 255


@pytest.mark.parametrize("stored", [np.uint8(55), np.uint16(55 * 257)])
def test_a_grey_profile_is_applied(tmp_path, stored):
    linear = icc_profile(b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    Image.fromarray(np.full((48, 64), stored)).save(tmp_path / "a.png", icc_profile=linear)
    assert difference(read_still(tmp_path / "a.png", AS_IS), 128).max() <= 2


def test_a_cmyk_profile_is_applied(tmp_path):
    # This press's cyan is a grey whose L* is 50. No ink is white, and any other is black.
    ramp, identity = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    lab = b"".join(bytes([{0: 255, 8: 128}.get(inks, 0), 128, 128]) for inks in range(16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + lab + ramp * 3
    press = icc_profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", table)
    Image.new("CMYK", (64, 48), (255, 0, 0, 0)).save(tmp_path / "a.tif", icc_profile=press)
    assert difference(read_still(tmp_path / "a.tif", AS_IS), 119).max() <= 3


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("profile", [SRGB, SRGB[:200], b"junk"], ids=["sRGB", "cut", "junk"])
def test_srgb_and_unusable_profiles_are_tried_once_and_left_out(tmp_path, mode, profile):
    PICTURE.convert(mode).save(tmp_path / "a.tif", icc_profile=profile)
    pictures._to_srgb.cache_clear()
    for _ in range(2):
        np.testing.assert_array_equal(read_still(tmp_path / "a.tif", AS_IS), PICTURE)
    assert pictures._to_srgb(profile, mode) is None
    assert pictures._to_srgb.cache_info().misses == 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 60_001), (60_001, 1)])
def test_a_sliver_gets_an_answer(shape):
    assert (prepare(Image.new("L", shape, 77), Preprocessing()) == 77).all()


def test_real_exif_samples_all_come_out_upright(sample_data):
    first, *others = (
        read_still(path, Preprocessing())
        for path in sorted((sample_data / "formats/exif").iterdir())
    )
    assert len(others) == 7
    assert all(difference(frame, first).mean() < 3 for frame in others)


def test_pngsuite_matches_an_independent_decoder(sample_data):
    import av

    paths = sorted((sample_data / "formats/pngsuite").glob("*.png"))
    paths.remove(sample_data / "formats/pngsuite/s01i3p01.png")  # FFmpeg can't convert this one
    assert len(paths) > 150
    wrong = []
    for path in paths:
        with av.open(str(path)) as container:
            rgba = next(container.decode(video=0)).to_ndarray(format="rgba") / 255
        expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        same_size = Preprocessing(size_hw=rgba.shape[:2], resize_hw=rgba.shape[:2])
        if difference(read_still(path, same_size), expected).mean() > 1.5:
            wrong.append(path.name)
    assert wrong == []


def test_unreadable_stills_name_their_cause(tmp_path):
    PICTURE.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    (tmp_path / "text.jpg").write_text("not found")
    Image.new("1", (20_000, 20_000)).save(tmp_path / "huge.png")
    for name, cause in [
        ("cut.jpg", "truncated"),
        ("text.jpg", "not a picture"),
        ("huge.png", "exceeds limit"),
        ("gone.jpg", "No such file"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_still(tmp_path / name, AS_IS)


@pytest.mark.parametrize(
    "frame",
    [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), None],
)
def test_wrong_arrays_are_refused(frame):
    with pytest.raises(InputError, match="a frame must be"):
        prepare(frame, AS_IS)
