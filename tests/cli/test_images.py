"""Images whose samples are not bytes."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.cli.test_cli import PHOTO, save_identity

SHADES = np.asarray(PHOTO.convert("L")) / 255


def seen(command, name, *options):
    command("run", "same.onnx", name, "-o", "out", *options)
    return np.load(f"out/{name}.npy")[0]


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("<f4", white) for white in (1, 255, 65535)),
        *(("<i4", white) for white in (255, 65535, 2**31 - 1)),
        ("<u4", 255),
        ("<u4", 2**32 - 1),
        ("<u2", 65535),
        (">u2", 65535),
        (">f4", 1),
        ("<i2", 32767),
        (">i2", 32767),
        ("i1", 127),
    ],
)
def test_a_tiff_keeps_its_shades(command, dtype, white, compression):
    save_identity()
    samples = (SHADES * white).astype(dtype)
    tifffile.imwrite("a.tif", samples, byteorder=samples.dtype.byteorder, compression=compression)
    np.testing.assert_allclose(seen(command, "a.tif"), [samples / white] * 3, atol=1e-6)


@pytest.mark.parametrize("name", ["a.png", "a.pgm"])
def test_sixteen_bits_keep_their_digits(command, name):
    save_identity((1, 1, "H", "W"))
    Image.fromarray(samples := (SHADES * 5000).astype(np.uint16)).save(name)
    np.testing.assert_allclose(seen(command, name), [samples / 65535], atol=1e-6)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_white_as_zero(command, dtype, white):
    save_identity((1, 1, "H", "W"))
    samples = (SHADES * white).astype(dtype)
    tifffile.imwrite("a.tif", samples, photometric="miniswhite")
    np.testing.assert_allclose(seen(command, "a.tif"), [1 - samples / white], atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("f4", -1, 1), ("f4", 0, 8), ("i2", -1024, 3071), ("i4", 0, 4095)],
)
def test_an_unclear_range_must_be_given(command, dtype, black, white):
    save_identity((1, 1, "H", "W"))
    tifffile.imwrite("a.tif", samples := (black + SHADES * (white - black)).astype(dtype))
    printed = command("run", "same.onnx", "a.tif", status=1)
    assert f"from {samples.min():g} to {samples.max():g}" in printed
    assert "--range" in printed
    expected = (samples.astype(float) - black) / (white - black)
    actual = seen(command, "a.tif", "--range", f"{black},{white}")
    np.testing.assert_allclose(actual, [expected], atol=1e-6)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.float32([[0.5, np.nan]]), "1 of its pixels are NaN"),
        (np.float32([[0.5, np.inf]]), "to inf"),
        (np.ones((5, 5, 3), "f"), "float or 32-bit colour"),
    ],
)
def test_what_cannot_be_an_image_says_why(command, samples, cause):
    save_identity()
    tifffile.imwrite("a.tif", samples, photometric="rgb" if samples.ndim == 3 else None)
    assert cause in command("run", "same.onnx", "a.tif", status=1)


def test_a_float_tiff_as_a_picture_and_resized(command):
    tifffile.imwrite("a.tif", SHADES.astype("f"))
    save_identity()
    command("run", "same.onnx", "a.tif", "--picture", "-o", "out")
    assert np.array_equal(Image.open("out/a.tif.png"), PHOTO.convert("L").convert("RGB"))
    save_identity((1, 3, 8, 8))
    small = np.asarray(PHOTO.convert("L").resize((8, 8))) / 255
    np.testing.assert_allclose(seen(command, "a.tif"), [small] * 3, atol=1 / 255)


def test_a_dark_16_bit_image_keeps_its_types_range(command):
    save_identity((1, 1, "H", "W"))
    Image.fromarray(samples := (SHADES * 200).astype(np.uint16)).save("a.png")
    np.testing.assert_allclose(seen(command, "a.png"), [samples / 65535], atol=1e-6)
