"""From a still or an array to the uint8 frame that an engine takes."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array

Picture = Image.Image | Array

MAX_PIXELS = 178_000_000  # where Pillow stops opening files
# Told by content, not by name. Pillow's other readers include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")


def read_still(path: Path, preprocessing: Preprocessing) -> Array:
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            # JPEG can decode at 1/2 to 1/8 size. Twice the size needed keeps the result the same.
            side = 2 * max(preprocessing.resize_hw)
            image.draft(None, (side, side))
            return prepare(image, preprocessing)
    except UnidentifiedImageError as error:
        raise InputError(f"not a picture in a known format ({', '.join(_FORMATS)})") from error
    except InputError:
        raise
    except Exception as error:  # damaged files make Pillow's decoders fail in many ways
        raise InputError(first_line(error)) from error


def prepare(picture: Picture, preprocessing: Preprocessing) -> Array:
    """Resize and crop as the model's own evaluation does."""
    if isinstance(picture, Image.Image):
        _check_area(*picture.size)
        image = _as_displayed(picture)
    elif not isinstance(picture, np.ndarray):
        raise InputError(
            f"a frame must be a Pillow image or an array, not {type(picture).__name__}"
        )
    elif picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
        raise InputError(
            "a frame must be uint8 RGB, shaped (height, width, 3); "
            f"got {picture.dtype} shaped {picture.shape}"
        )
    else:
        _check_area(picture.shape[1], picture.shape[0])
        image = Image.fromarray(picture)
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    box = _crop_box(image.width, image.height, preprocessing)
    return np.asarray(image.resize(preprocessing.size_hw[::-1], resample, box))


def _check_area(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"a frame may have up to {MAX_PIXELS // 10**6} megapixels, and is {width} x {height}"
        )


def _as_displayed(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with white behind what is transparent."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or it would make a copy
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range; save them as 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255.
        grey = np.asarray(image).clip(0, 65535)
        clear = grey == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, grey >> 8).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _crop_box(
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
