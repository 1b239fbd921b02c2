"""Reading arrays and images as a model's inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vulkite.cli.images import open_image
from vulkite.errors import InputError, UsageError
from vulkite.sizes import Shape

ARRAYS = (".npy", ".npz")
_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Preparation:
    """How an image becomes numbers. `mean` and `std` are in RGB order."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    crop: float | None = None
    levels: tuple[float, float] | None = None  # Black and white, in an image that is not bytes.

    @classmethod
    def from_options(
        cls,
        mean: str | None,
        std: str | None,
        imagenet: bool,
        bgr: bool,
        crop: float | None,
        levels: str | None,
    ) -> Self:
        means, stds = ("0.485,0.456,0.406", "0.229,0.224,0.225") if imagenet else ("0", "1")
        deviations = _numbers("--std", std or stds)
        if 0 in deviations:
            raise UsageError("--std cannot be 0.")
        ends = _numbers("--range", levels) if levels else None
        if ends and not (len(ends) == 2 and ends[0] != ends[1]):
            raise UsageError(f"--range takes black and white, such as 0,4095, not {levels!r}.")
        return cls(
            _numbers("--mean", mean or means),
            deviations,
            bgr,
            crop,
            (ends[0], ends[1]) if ends else None,
        )

    def array(
        self, image: Image.Image, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> NDArray[Any]:
        """A batch of one, channels first or last as the input's shape says."""
        last = len(shape) == 4 and shape[1] not in _CHANNELS and shape[3] in _CHANNELS
        if len(shape) != 4 or not (last or shape[1] in _CHANNELS):
            raise InputError(
                f"Input {name!r} is {list(shape)}, which is not the shape of an image."
            )
        channels, *area = (shape[3], *shape[1:3]) if last else shape[1:]
        assert isinstance(channels, int)
        height, width = (n if isinstance(n, int) else own for n, own in zip(area, image.size[::-1]))
        if image.mode == "F":  # Converting it would round it to bytes.
            grey = np.asarray(self._resized(image, (width, height))).clip(0, 255)
            pixels = np.dstack([grey, grey, grey, np.full_like(grey, 255)][:channels])
            pixels = pixels if dtype.kind == "f" else pixels.round()
        else:
            pixels = np.asarray(self._resized(image.convert(_CHANNELS[channels]), (width, height)))
        pixels = pixels.reshape(1, height, width, channels)
        if dtype.kind == "f":
            if not {len(self.mean), len(self.std)} <= {1, channels}:
                raise UsageError(f"--mean and --std take 1 or {channels} values for this model.")
            pixels = (pixels / 255 - self.mean) / self.std
        elif dtype == np.int8:
            raise InputError(
                f"Input {name!r} is int8, so it needs an array that is already quantized."
            )
        if self.bgr and channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
        return (pixels if last else pixels.transpose(0, 3, 1, 2)).astype(dtype)

    def _resized(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        if self.crop is None:
            return image.resize(size, Image.Resampling.BICUBIC)
        return ImageOps.fit(image, size, Image.Resampling.BICUBIC, bleed=(1 - self.crop) / 2)


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(float(part) for part in text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        numbers = ()
    if not (numbers and np.isfinite(numbers).all()):
        raise UsageError(f"{option} takes numbers with commas between them, not {text!r}.")
    return numbers


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (InputError, UsageError):
        raise
    except Exception as error:  # Decoders' errors have no common base.
        raise InputError(
            f"It cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from error


def read_sample(
    paths: Sequence[Path], inputs: Sequence[Any], preparation: Preparation
) -> dict[str, NDArray[Any]]:
    """One file for each of `inputs`, which have a name, dtype and shape, or one .npz for all."""
    feeds: dict[str, NDArray[Any]] = {}
    for path, wanted in zip(paths, inputs):
        with reading():
            if path.suffix.lower() not in ARRAYS:
                image = open_image(path, preparation.levels)
                arrays = {
                    wanted.name: preparation.array(image, wanted.name, wanted.dtype, wanted.shape)
                }
            elif isinstance(loaded := np.load(path), np.ndarray):
                arrays = {wanted.name: loaded}
            else:
                with loaded:
                    only = len(loaded) == len(inputs) == 1
                    arrays = {
                        wanted.name if only else key: np.asarray(loaded[key]) for key in loaded
                    }
        if twice := feeds.keys() & arrays.keys():
            raise InputError(f"Input {min(twice)!r} is given twice. Give a .npz by itself.")
        feeds |= arrays
    for wanted in inputs:
        # NumPy saves doubles unless told otherwise.
        if wanted.name in feeds and feeds[wanted.name].dtype.kind == wanted.dtype.kind == "f":
            feeds[wanted.name] = feeds[wanted.name].astype(wanted.dtype, copy=False)
    return feeds
