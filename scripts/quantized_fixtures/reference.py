"""transformers' float32 logits, on the weights of a written checkpoint."""

import json

import torch
from safetensors.torch import load_file

from scripts.quantized_fixtures.dequantizers import BY_METHOD
from scripts.quantized_fixtures.source import TOKENS

# Applied to both the stored names and transformers' own.
_RENAMES = {
    "block_sparse_moe": "mlp",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer": "router",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
_STACK_WORDS = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}


def reference_logits(model, folder):
    """`model` is the source, which every dequantised weight must be near to."""
    stored = _Stored(folder)
    biases = [each for each in model.named_buffers() if "e_score" in each[0]]
    for name, parameter in [*model.named_parameters(), *biases]:
        if ".visual." not in name:
            weight = stored.parameter(_renamed(name), len(parameter))
            assert (weight.dtype, weight.shape) == (torch.float32, parameter.shape), name
            assert (weight - parameter).norm() < 0.25 * parameter.norm(), name
            parameter.data.copy_(weight)
    return model(torch.tensor([TOKENS])).logits[0].detach().numpy()


class _Stored:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self._model_type, self._config = config["model_type"], config["quantization_config"]
        self._tensors = {
            _renamed(name): tensor.float() if tensor.element_size() == 2 else tensor
            for name, tensor in load_file(folder / "model.safetensors").items()
        }

    def parameter(self, name, length):
        if name in self._tensors and self._tensors[name].dtype == torch.float32:
            return self._tensors[name]
        if name.endswith(".weight"):
            module = name.removesuffix(".weight")
            by_name = ((key.rpartition("."), each) for key, each in self._tensors.items())
            return self._dequantize(module, {w: each for (m, _, w), each in by_name if m == module})
        of_expert = self._from_stack if name in self._tensors else self._from_projections
        stack = torch.stack([of_expert(name, expert) for expert in range(length)])
        return stack.mT if self._model_type == "gpt_oss" and stack.ndim == 3 else stack

    def _from_stack(self, name, expert):
        tensors, transposed = {}, self._model_type in ("gpt_oss", "qwen3_vl_moe")
        for ending, word in _STACK_WORDS.items():
            if (tensor := self._tensors.get(name + ending)) is not None:
                own = tensor[expert] if tensor.ndim else tensor
                tensors[word] = own.t().contiguous() if transposed else own
        return self._dequantize(name, tensors)

    def _from_projections(self, name, expert):
        module, stack = name.rsplit(".", 1)
        word = "bias" if stack.endswith("_bias") else "weight"
        names = ["gate", "up"] if stack.startswith("gate_up") else ["down"]
        parts = [self.parameter(f"{module}.{expert}.{each}_proj.{word}", 0) for each in names]
        # gpt-oss's gate and up rows alternate.
        return torch.stack(parts, dim=int(self._model_type == "gpt_oss")).flatten(0, 1)

    def _dequantize(self, module, tensors):
        return BY_METHOD[self._config["quant_method"]](module, tensors, self._config)


def _renamed(name):
    for piece, other in _RENAMES.items():
        name = name.replace(piece, other)
    return name
