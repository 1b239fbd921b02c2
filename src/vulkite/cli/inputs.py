"""Reading arrays and images as a model's inputs."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vulkite.errors import InputError, UsageError
from vulkite.sizes import Shape

_ARRAYS = (".npy", ".npz")
_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Preparation:
    """How an image becomes numbers. `mean` and `std` are in RGB order."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    crop: float | None = None

    @classmethod
    def from_options(
        cls, mean: str | None, std: str | None, imagenet: bool, bgr: bool, crop: float | None
    ) -> Self:
        means, stds = ("0.485,0.456,0.406", "0.229,0.224,0.225") if imagenet else ("0", "1")
        deviations = _numbers("--std", std or stds)
        if 0 in deviations:
            raise UsageError("--std cannot be 0.")
        return cls(_numbers("--mean", mean or means), deviations, bgr, crop)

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
        resized = self._resized(to_8_bits(image).convert(_CHANNELS[channels]), (width, height))
        pixels = np.asarray(resized).reshape(1, height, width, channels)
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
        return tuple(float(part) for part in text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        raise UsageError(f"{option} takes numbers such as 0.5,0.5,0.5, not {text!r}.") from None


def to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit grey to white."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))


def files_in(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the images and arrays in it."""
    readable = {*Image.registered_extensions(), *_ARRAYS} - {".pdf"}
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        inside = (p for p in path.iterdir() if p.is_file() and not p.name.startswith("."))
        if not (found := sorted(p for p in inside if p.suffix.lower() in readable)):
            raise UsageError(f"{path} holds no images or arrays.")
        files += found
    return files


def open_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image)


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (InputError, UsageError):
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        Image.DecompressionBombError,
    ) as error:
        raise InputError(
            f"It cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from error


def read_sample(
    paths: Sequence[Path], inputs: Sequence[Any], preparation: Preparation
) -> dict[str, NDArray[Any]]:
    """One file for each of `inputs`, which have a name, dtype and shape, or one .npz for all."""
    feeds = {}
    for path, wanted in zip(paths, inputs):
        with reading():
            if path.suffix.lower() not in _ARRAYS:
                feeds[wanted.name] = preparation.array(
                    open_image(path), wanted.name, wanted.dtype, wanted.shape
                )
            elif isinstance(loaded := np.load(path), np.ndarray):
                feeds[wanted.name] = loaded
            else:
                with loaded:
                    only = len(loaded) == len(inputs) == 1
                    feeds.update({wanted.name if only else key: loaded[key] for key in loaded})
    for wanted in inputs:
        # NumPy saves doubles unless told otherwise.
        if wanted.name in feeds and feeds[wanted.name].dtype.kind == wanted.dtype.kind == "f":
            feeds[wanted.name] = feeds[wanted.name].astype(wanted.dtype, copy=False)
    return feeds


def samples_in(paths: Sequence[Path], input_count: int) -> list[list[Path]]:
    files = files_in(paths)
    each = 1 if all(path.suffix.lower() == ".npz" for path in files) else max(input_count, 1)
    if len(files) % each:
        raise UsageError(
            f"The model has {each} inputs: give a file for each, or one .npz with all."
        )
    return [files[at : at + each] for at in range(0, len(files), each)]
