"""Classify a photo with a pretrained MobileNetV2: python examples/classify.py [PHOTO]"""

import sys
import timeit

import skimage.data
import timm
from PIL import Image, ImageOps

import vulkite

photo = Image.open(sys.argv[1]) if sys.argv[1:] else Image.fromarray(skimage.data.chelsea())
module = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
x = prepare(ImageOps.exif_transpose(photo).convert("RGB"))[None]

model = vulkite.compile(module, (x,), precision="fp16")
chances, classes = model(x)[0].softmax(0).topk(5)

labels = timm.data.ImageNetInfo()
for chance, index in zip(chances.tolist(), classes.tolist()):
    print(f"{chance:6.1%}  {labels.index_to_description(index)}")
calls, seconds = timeit.Timer(lambda: model(x)).autorange()
print(f"{1e3 * seconds / calls:.2f} ms a photo on {model.device.name}")
