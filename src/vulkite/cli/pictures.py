"""Running an image-to-image model at a picture's own size."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vulkite.api.model import Model
from vulkite.api.tiling import run_tiled
from vulkite.cli.images import open_image
from vulkite.cli.inputs import Preparation, reading
from vulkite.errors import UsageError


def transformed(model: Model, path: Path, preparation: Preparation, tile: int) -> Image.Image:
    """The output is taken to be normalised as the input is. Transparency is carried over."""
    if len(model.inputs) != 1 or len(model.inputs[0].shape) != 4:
        raise UsageError("--picture needs a model with one image input.")
    with reading():
        image = open_image(path, preparation.levels)
    port = model.inputs[0]
    x = replace(preparation, crop=None).array(
        image, port.name, port.dtype, (*port.shape[:2], *image.size[::-1])
    )

    def to_bytes(y: NDArray[Any]) -> NDArray[Any]:
        if (channels := y.shape[1]) not in (1, 3, 4):
            raise UsageError(f"--picture needs an output of 1, 3 or 4 channels, not {channels}.")
        if preparation.bgr and channels > 1:
            y = y[:, [2, 1, 0, 3][:channels]]
        if y.dtype.kind == "f":
            if channels == x.shape[1]:
                y = y * np.reshape(preparation.std, (-1, 1, 1)) + np.reshape(
                    preparation.mean, (-1, 1, 1)
                )
            y = np.rint(np.nan_to_num(y) * 255)
        return y.clip(0, 255).astype(np.uint8)

    planes = run_tiled(model, x, tile, finish=to_bytes)[0]
    picture = Image.merge(
        {1: "L", 3: "RGB", 4: "RGBA"}[len(planes)], [*map(Image.fromarray, planes)]
    )
    if image.has_transparency_data and len(planes) < 4:
        picture.putalpha(
            image.convert("RGBA").getchannel("A").resize(picture.size, Image.Resampling.BICUBIC)
        )
    return picture
