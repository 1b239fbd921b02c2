"""Quantize a PyTorch model to int8 with torchao, and run it."""

import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

# ExecuTorch ships the same quantizer, in executorch.backends.xnnpack.quantizer.xnnpack_quantizer.
from torchao.testing.pt2e._xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)

import vulkite


def quantize(module, samples):
    quantizer = XNNPACKQuantizer().set_global(
        get_symmetric_quantization_config(is_per_channel=True)
    )
    observed = prepare_pt2e(torch.export.export(module, (samples[0],)).module(), quantizer)
    for sample in samples:
        observed(sample)
    return torch.export.export(convert_pt2e(observed), (samples[0],))


if __name__ == "__main__":
    import timm

    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    samples = [torch.randn(1, 3, 224, 224) for _ in range(4)]  # Use your own typical inputs.
    model = vulkite.compile(quantize(module, samples))
    print({step.dtype for step in model.steps}, model(samples[0]).shape)
