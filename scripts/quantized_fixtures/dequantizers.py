"""A layer's float32 weight, from its stored tensors, by the code of its format's own library.

`tensors` go by the last word of their names, and their 16-bit scales have been made float32.
`config` is the quantization_config.
"""

import re

import torch


def compressed_tensors(module, tensors, config):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize

    (group,) = (
        each
        for each in config["config_groups"].values()
        for target in each["targets"]
        if target == "Linear" or re.match(target.removeprefix("re:"), module)
    )
    scheme = QuantizationScheme.model_validate(group)
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    if "fp4" not in group["format"]:
        return compressor.decompress(tensors, scheme)["weight"]
    # Here `decompress` would round its result to bfloat16.
    rows, pairs = tensors["weight_packed"].shape
    return dequantize(
        unpack_fp4_from_uint8(tensors["weight_packed"], rows, 2 * pairs, torch.float32),
        compressor._decompress_scale(tensors["weight_scale"], torch.float32),
        args=scheme.weights,
        global_scale=tensors.get("weight_global_scale"),
    )


def modelopt(module, tensors, config):
    from modelopt.torch.export.quant_utils import QUANTIZATION_FP8, from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales = tensors["weight"], tensors["weight_scale"]
    if config["quant_algo"] == "FP8":
        return from_quantized_weight(codes, scales, QUANTIZATION_FP8, torch.float32)
    packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
    return packed.dequantize(
        scale=scales, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
    )


def fp8(module, tensors, config):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"])


def awq(module, tensors, config):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    stored = (tensors[word] for word in ("qweight", "qzeros", "scales"))
    return dequantize_gemm(*stored, 4, config["group_size"]).T


def gptq(module, tensors, config):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    columns, (groups, rows) = len(tensors["g_idx"]), tensors["scales"].shape
    layer = TorchLinear(4, columns // groups, config["sym"], False, columns, rows)
    for word in ("qweight", "qzeros", "scales", "g_idx"):
        setattr(layer, word, tensors[word].clone())
    if config.get("checkpoint_format") != "gptq_v2":
        convert_gptq_v1_to_v2_format_module(layer, bits=4, pack_dtype=torch.int32)
    layer.post_init()
    return layer.dequantize_weight().T


BY_METHOD = {
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "fp8": fp8,
    "awq": awq,
    "gptq": gptq,
}
