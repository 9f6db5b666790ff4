"""A tiny gpt-oss as it is published, with seeded random bytes for its experts."""

import torch

from tests.clear_routing import save_clearly_routed
from tests.quantized.files import changed_copy
from tests.tiny import save_tiny

_KEPT_AS_FLOATS = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


def save_mxfp4(folder, clear_routing=False):
    """Returns transformers' model, which still has other experts."""
    model = (save_clearly_routed if clear_routing else save_tiny)(
        "gpt-oss", folder / "floats", intermediate_size=96
    )
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            grid = (len(stack), stack.shape[2], stack.shape[1] // 32)
            tensors[name] = None
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), generator=generator).byte()
            tensors[f"{name}_scales"] = torch.randint(120, 124, grid, generator=generator).byte()
            if clear_routing and name.endswith("down_proj"):
                tensors[f"{name}_blocks"][:, : len(stack)] = 0
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": _KEPT_AS_FLOATS}
    changed_copy(folder / "floats", folder, tensors, **settings)
    return model
