"""Opening an image, whatever the type of its samples."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vulkite.errors import InputError

_SIGNED, _WHITE_IS_ZERO = 2, 0  # TIFF's sample format and photometric interpretation.
_OVERSHOOT = 0.1  # Filters leave floats a little beyond black and white.
_DIMMEST = 1 / 16  # Samples that stay under this much of a range may be meant for another.


def open_image(path: Path, levels: tuple[float, float] | None = None) -> Image.Image:
    """Upright. Grey that is not in bytes comes as floats from 0 to 255, which `levels` become."""
    try:
        image = Image.open(path)
    except UnidentifiedImageError:
        advice = {
            (".heic", ".heif"): "HEIC is unsupported: convert it to JPEG or PNG.",
            (".tif", ".tiff"): "It is damaged, or a TIFF that Pillow lacks, such as one with "
            "float or 32-bit colour. Convert it to PNG, or give an array.",
        }
        for suffixes, text in advice.items():
            if path.suffix.lower() in suffixes:
                raise InputError(f"It cannot be read. {text}") from None
        raise
    with image:
        tags, upright = dict(getattr(image, "tag_v2", {})), ImageOps.exif_transpose(image)
    signed = tags.get(ExifTags.Base.SampleFormat, [1])[0] == _SIGNED
    if not (upright.mode.startswith(("I", "F")) or signed):
        return upright
    samples, bits = np.asarray(upright), tags.get(ExifTags.Base.BitsPerSample, [16])[0]
    if samples.dtype.kind != "f" and bits == 8 * samples.itemsize:  # Pillow ignores the sign.
        samples = samples.astype(f"{'i' if signed else 'u'}{samples.itemsize}")
    if np.isnan(samples).any():
        raise InputError(f"{np.isnan(samples).sum()} of its pixels are NaN, which is no shade.")
    black, white = levels or (0, _white(samples, bits, signed))
    shades = ((samples.astype(np.float64) - black) / (white - black)).clip(0, 1)
    # Pillow has already inverted bytes.
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO and bits > 8:
        shades = 1 - shades
    return Image.fromarray((255 * shades).astype(np.float32))


def _white(samples: NDArray[Any], bits: int, signed: bool) -> float:
    """Floats and 32-bit integers have no range of their own: they borrow a narrower type's."""
    low, high, floats = samples.min().item(), samples.max().item(), samples.dtype.kind == "f"
    margin, largest = _OVERSHOOT * floats, 2 ** (bits - signed) - 1
    # For each white that it may have, the least that its brightest sample should be.
    borrowed: dict[int, float] = {white: _DIMMEST * white for white in (255, 65535)}
    if floats:
        least_peaks = {1: -margin} | borrowed
    elif bits == 32:
        least_peaks = borrowed | {largest: _DIMMEST * largest}
    else:
        least_peaks = {largest: 0}
    for white, least in least_peaks.items():
        if low == high == 0 or (low >= -margin * white and least <= high <= (1 + margin) * white):
            return white
    raise InputError(
        f"Its {'float' if floats else f'{bits}-bit'} pixels run from {low:g} to {high:g}, which "
        "does not show what is black and what is white. Say so with --range BLACK,WHITE."
    )
