"""Read a page with unmodified RapidOCR: python examples/read_page.py PAGE.png"""

import sys

from rapidocr import RapidOCR

import vulkite

with vulkite.patch_onnxruntime():
    print(*RapidOCR()(sys.argv[1]).txts or (), sep="\n")
