"""The fused op that `nn.TransformerEncoderLayer` calls in `eval()` mode without gradients.

`torch.export` steers around it, but Dynamo captures it, and it has no decomposition.
"""

from typing import Any

import torch
import torch.nn.functional as F

_KEY_PADDING = 1  # A mask of this type is [batch, keys]. The others broadcast over the scores.


def encoder_layer(x: torch.Tensor, width: int, heads: int, *args: Any) -> torch.Tensor:
    """Takes the arguments of `torch._transformer_encoder_layer_fwd`."""
    in_projection, out_projection, (use_gelu, norm_first, eps) = args[:2], args[2:4], args[4:7]
    norm1, norm2, linear1, linear2, (mask, mask_type) = zip(args[7::2], args[8::2])

    def attend(x: torch.Tensor) -> torch.Tensor:
        q, k, v = F.linear(x, *in_projection).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * (width // heads) ** -0.5
        if mask is not None:  # As in torch's kernel, any value but zero hides a key.
            hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
            scores = scores.masked_fill(hidden.bool(), -torch.inf)
        return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), *out_projection)

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        hidden = F.linear(x, *linear1)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *linear2)

    for block, (gain, bias) in (attend, norm1), (feed_forward, norm2):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, bias, eps)
    return x
