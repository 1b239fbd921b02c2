"""Draw what DETR finds in a photo: python examples/detect.py PHOTO RESULT.png"""

import sys

from PIL import Image, ImageDraw, ImageOps
from transformers import AutoImageProcessor, DetrForObjectDetection

import vulkite

NAME = "facebook/detr-resnet-50"

photo = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
processor = AutoImageProcessor.from_pretrained(
    NAME, size={"shortest_edge": 480, "longest_edge": 800}
)
module = DetrForObjectDetection.from_pretrained(NAME).eval()
x = processor(photo, return_tensors="pt").pixel_values

result = vulkite.compile(module, (x,), precision="fp16")(x)

[found] = processor.post_process_object_detection(result, 0.9, [photo.size[::-1]])
draw = ImageDraw.Draw(photo)
for score, label, box in zip(found["scores"], found["labels"].tolist(), found["boxes"].tolist()):
    caption = f"{module.config.id2label[label]} {score:.0%}"
    draw.rectangle(box, outline="red", width=3)
    draw.text((box[0] + 5, box[1] + 5), caption, fill="red")
    print(caption)
photo.save(sys.argv[2])
