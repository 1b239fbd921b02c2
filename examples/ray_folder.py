"""Classify a folder of images on every GPU of a Ray cluster. This needs `ray[data]`.

python examples/ray_folder.py classifier.vulkite PHOTOS
"""

import os
import sys

import numpy as np
import ray

import vulkite

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Classify:
    """One actor. The model arrives pickled, and opens a device on its first call."""

    def __init__(self, model):
        self.model = model
        # Vulkan lists every GPU of the machine, whichever one Ray has granted.
        gpus = [n for n, device in enumerate(vulkite.devices()) if device.kind == "discrete"]
        if gpus and ray.get_gpu_ids():
            os.environ["VULKITE_DEVICE"] = str(gpus[int(ray.get_gpu_ids()[0]) % len(gpus)])

    def __call__(self, batch):
        images = ((batch["image"] / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2)
        scores = self.model.map(image[None] for image in images)
        return {"path": batch["path"], "class": [each.argmax() for each in scores]}


if __name__ == "__main__":
    model = vulkite.compile(sys.argv[1])
    ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    photos = ray.data.read_images(
        sys.argv[2], size=model.inputs[0].shape[2:], mode="RGB", include_paths=True
    )
    results = photos.map_batches(
        Classify,
        fn_constructor_args=(model,),
        batch_size=64,
        num_gpus=min(gpus, 1),
        compute=ray.data.ActorPoolStrategy(size=max(gpus, 1)),
    )
    for row in results.iter_rows():
        print(row["path"], row["class"])
