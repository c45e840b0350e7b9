"""Brings 16-bit stills to 8 bits. Cameras often store 10 or 12 bits in them, unscaled."""

import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from acclimate.graph.structure import Array

_FULL = 65535
_Tag = ExifTags.Base

# Pillow knows 16-bit white-is-zero TIFF in only one byte order.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


def grey_to_8_bits(image: Image.Image, header: bytes = b"") -> Image.Image:
    """Pillow's own conversion clips at 255. `header` is the start of the image's file."""
    grey = np.asarray(image).clip(0, None)
    scaled = _scaled(grey, _white(image, header, int(grey.max())))
    # Pillow inverts only up to 8 bits.
    if getattr(image, "tag_v2", {}).get(_Tag.PhotometricInterpretation) == 0:
        scaled = 255 - scaled
    scaled[grey == image.info.get("transparency", -1)] = 255
    return _with_info(scaled, image)


def file_to_8_bits(image: Image.Image, path: Path) -> Image.Image:
    """`image` as just opened from `path`. One of 8 bits is returned as it is."""
    if image.format not in ("PNG", "TIFF", "PPM", "JPEG2000"):
        return image
    with path.open("rb") as file:
        header = file.read(4096)
    if image.mode.startswith("I"):
        return grey_to_8_bits(image, header)
    if image.mode not in ("RGB", "RGBA") or not _has_16_bits(image, header):
        return image
    orientation = image.getexif().get(_Tag.Orientation, 1)  # loading a TIFF removes it
    at_least = (int(np.asarray(image)[..., :3].max()) - 1) << 8  # Pillow may have rounded up
    if _white(image, header, at_least) == _FULL:
        return image
    # Pillow keeps only the high byte of a colour, which here holds little of the picture.
    import av

    decoder = av.CodecContext.create(image.format.lower(), "r")
    assert isinstance(decoder, av.VideoCodecContext)
    frame, *_ = decoder.decode(av.Packet(path.read_bytes())) + decoder.decode(None)
    samples = frame.to_ndarray(format="rgb48le" if image.mode == "RGB" else "rgba64le")
    white = _white(image, header, int(samples[..., :3].max()))
    result = _with_info(_scaled(samples, white), image)
    result.getexif()[_Tag.Orientation] = orientation
    return result


def _white(image: Image.Image, header: bytes, brightest: int) -> int:
    """The value of white: what the file states, or else the least of 10, 12 and 16 bits to fit."""
    candidates = [*_stated_whites(image, header), 1023, 4095]
    return next((white for white in candidates if brightest <= white), _FULL)


def _stated_whites(image: Image.Image, header: bytes) -> list[int]:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        stated = int(np.max(image.tag_v2.get(_Tag.MaxSampleValue, 0)))
        # Some writers give the brightest pixel there, which says nothing of the range.
        if 255 <= stated <= _FULL and stated & (stated + 1) == 0:
            return [stated]
        if image.tag_v2.get(_Tag.BitsPerSample) == (12,):
            return [4095]
    is_scaled = (
        # A colour space is defined over the whole range.
        any(image.info.get(key) is not None for key in ("icc_profile", "gamma", "srgb"))
        # These formats state their depth, and the samples are scaled up from it.
        or image.format == "JPEG2000"
        or (image.format == "PNG" and b"sBIT" in header.partition(b"IDAT")[0])
        or (image.format == "PPM" and _maxval(header) != _FULL)
    )
    return [_FULL] if is_scaled else []


def _has_16_bits(image: Image.Image, header: bytes) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(_Tag.BitsPerSample, ())
    if image.format == "PNG":
        return header[24] == 16
    return image.format == "PPM" and _maxval(header) == _FULL


def _maxval(header: bytes) -> int | None:
    """Of a PGM or PPM file, where it follows the type, the width and the height."""
    words = re.sub(rb"#.*", b"", header).split()
    return int(words[3]) if len(words) > 3 else None


def _scaled(samples: Array, white: int) -> Array:
    return (np.minimum(samples, np.uint16(white)) >> (white.bit_length() - 8)).astype(np.uint8)


def _with_info(pixels: Array, original: Image.Image) -> Image.Image:
    image = Image.fromarray(pixels)
    image.info = {key: value for key, value in original.info.items() if key != "transparency"}
    return image
