"""From a still or an array to the uint8 frame that an engine takes."""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array
from acclimate.runtime.sources.bit_depth import file_to_8_bits, grey_to_8_bits

Picture = Image.Image | Array

MAX_PIXELS = 178_000_000  # where Pillow stops opening files
# Told by content, not by name. Pillow's other readers include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")


def read_still(path: Path, preprocessing: Preprocessing) -> Array:
    # JPEG can decode at 1/2 to 1/8 size. Twice the size needed keeps the result the same.
    with open_still(path, 2 * max(preprocessing.resize_hw)) as image:
        return prepare(image, preprocessing)


@contextmanager
def open_still(path: Path, short_side: int | None = None) -> Iterator[Image.Image]:
    """At full resolution, unless `short_side` is enough. Its pixels are decoded on first use."""
    Image.init()
    try:
        check_is_file(path)
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if short_side:
                image.draft(None, (short_side, short_side))
            yield file_to_8_bits(image, path)
    except UnidentifiedImageError as error:
        raise InputError(f"not a picture in a known format ({', '.join(_FORMATS)})") from error
    except InputError:
        raise
    except Exception as error:  # damaged files make Pillow's decoders fail in many ways
        raise InputError(first_line(error)) from error


def prepare(picture: Picture, preprocessing: Preprocessing) -> Array:
    """Resize and crop as the model's own evaluation does."""
    return resize_and_crop(to_rgb_image(picture), preprocessing)


def to_rgb_image(picture: Picture) -> Image.Image:
    """As a viewer would show it."""
    if isinstance(picture, Image.Image):
        check_area(*picture.size)
        return _as_displayed(picture)
    if not isinstance(picture, np.ndarray):
        raise InputError(
            f"a frame must be a Pillow image or an array, not {type(picture).__name__}"
        )
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
        raise InputError(
            "a frame must be uint8 RGB, shaped (height, width, 3); "
            f"got {picture.dtype} shaped {picture.shape}"
        )
    check_area(picture.shape[1], picture.shape[0])
    return Image.fromarray(picture)


def resize_and_crop(image: Image.Image, preprocessing: Preprocessing) -> Array:
    return resize(image, crop_box(image.width, image.height, preprocessing), preprocessing)


def resize(
    image: Image.Image, box: tuple[float, float, float, float], preprocessing: Preprocessing
) -> Array:
    """The part inside `box`, at the model's input size."""
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(image.resize(preprocessing.size_hw[::-1], resample, box))


def check_is_file(path: Path) -> None:
    """Opening a named pipe would wait for ever."""
    try:
        mode = Path(path).stat().st_mode
    except OSError as error:
        raise InputError(first_line(error)) from error
    if not stat.S_ISREG(mode):
        raise InputError("not a regular file")


def check_area(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"a frame must have from one pixel to {MAX_PIXELS // 10**6} megapixels, "
            f"and is {width} x {height}"
        )


def _as_displayed(image: Image.Image) -> Image.Image:
    """Upright 8-bit sRGB, with white behind what is transparent."""
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range; save them as 8 or 16 bits")
    if image.mode.startswith("I"):
        image = grey_to_8_bits(image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or it would make a copy
        image = ImageOps.exif_transpose(image)
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, mode)):
        return transform.apply(image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile changes nothing, or is damaged: viewers then ignore it too."""
    # Tried on colours, as sRGB goes by many names and a name proves nothing.
    colours = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * len(mode)))
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).mean() > 0.5 else None


def crop_box(
    width: int, height: int, preprocessing: Preprocessing
) -> tuple[float, float, float, float]:
    """The crop in the picture's own pixels, rounded as torchvision does, so only it is resized."""
    new_height, new_width = preprocessing.resize_hw
    if preprocessing.keep_aspect:
        new_height, new_width = (
            max(new_height, new_width * height // width),
            max(new_width, new_height * width // height),
        )
    crop_height, crop_width = preprocessing.size_hw
    left, top = round((new_width - crop_width) / 2), round((new_height - crop_height) / 2)
    return (
        left * width / new_width,
        top * height / new_height,
        (left + crop_width) * width / new_width,
        (top + crop_height) * height / new_height,
    )
