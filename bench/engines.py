"""Each engine as a function from a host array to a host array."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np


def vulkite(files, x, precision):
    import vulkite

    path = files.with_suffix(".int8.onnx" if precision == "int8" else ".onnx")
    return vulkite.compile(path, precision=None if precision == "fp32" else "fp16")


def convert_for_ncnn(source, x):
    """From a TorchScript or ONNX file, to files beside it."""
    import pnnx

    shape = str(list(x.shape)).replace(" ", "") + "i64" * (x.dtype.kind == "i")
    command = [Path(pnnx.__file__).with_name("pnnx"), source, f"inputshape={shape}", "fp16=0"]
    command += [f"ncnn{kind}={source.with_suffix(f'.ncnn.{kind}')}" for kind in ("param", "bin")]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, capture_output=True, cwd=source.parent, check=False, timeout=60)


def ncnn(files, x, precision):
    import ncnn

    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_bf16_storage = False
    for option in "packed", "storage", "arithmetic":
        setattr(net.opt, f"use_fp16_{option}", precision == "fp16")
    net.set_vulkan_device(0)
    if net.load_param(f"{files}.ncnn.param") or net.load_model(f"{files}.ncnn.bin"):
        raise RuntimeError("ncnn cannot load the model")

    def one(image):
        image = image.astype(np.int32) if image.dtype.kind == "i" else image
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return lambda x: one(x[0])[None] if len(x) == 1 else np.stack([*map(one, x)])


def ort_webgpu(files, x, precision):
    import onnx
    import onnxruntime
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(files.with_suffix(".onnx"))
    if precision == "fp16":
        model = convert_float_to_float16(model, keep_io_types=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["WebGpuExecutionProvider"]
    )
    if "WebGpuExecutionProvider" not in session.get_providers():
        raise RuntimeError("this needs the onnxruntime-webgpu wheel")
    return lambda x: session.run(None, {"x": x})[0]


def inductor(files, x, precision):
    """`torch.compile` with freezing, channels last, replayed as a CUDA graph."""
    import torch

    from bench import models

    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    module = models.build(files.name.rpartition("-")[0], len(x))[0].cuda().half()
    module = module.to(memory_format=torch.channels_last)
    compiled = torch.compile(
        lambda x: module(x.half().contiguous(memory_format=torch.channels_last)).float()
    )
    resident, graph = torch.from_numpy(x).cuda(), torch.cuda.CUDAGraph()
    for _ in range(3):
        compiled(resident)
    with torch.cuda.graph(graph):
        result = compiled(resident)

    def call(x, keep_alive=compiled):
        resident.copy_(torch.from_numpy(x))
        graph.replay()
        return result.cpu().numpy()

    return call


ENGINES = {"vulkite": vulkite, "ncnn": ncnn, "ort": ort_webgpu, "inductor": inductor}
