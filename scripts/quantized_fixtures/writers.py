"""Each function has a library quantise a float32 `source` model, and save it in `folder`."""

import torch
from safetensors.torch import load_file, save_file

from scripts.quantized_fixtures.source import calibration_samples, save


def llmcompressor(source, folder, **recipe):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoTokenizer

    saved = save(source.bfloat16(), folder / "source")
    model, tokenizer = type(source).from_pretrained(saved), AutoTokenizer.from_pretrained(saved)
    modifier = QuantizationModifier(**{"ignore": ["lm_head"], **recipe})
    samples = torch.utils.data.DataLoader(calibration_samples())
    oneshot(model, recipe=modifier, dataset=samples, processor=tokenizer)
    model.save_pretrained(folder, save_compressed=True)


def modelopt(source, folder, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    def calibrate(model):
        for sample in calibration_samples():
            model(sample["input_ids"][None])

    model = source.bfloat16()
    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, getattr(quantization, recipe), calibrate)
    export_hf_checkpoint(model, export_dir=folder)


def auto_round(source, folder, file_format, **scheme):
    from auto_round import AutoRound

    saved = save(source.bfloat16(), folder / "source")
    # With amp, it computes in whichever type suits the processor.
    rounder = AutoRound(saved, iters=0, disable_opt_rtn=True, device_map="cpu", amp=False, **scheme)
    rounder.quantize_and_save(str(folder / "saved"), format=file_format)
    for file in next((folder / "saved").rglob("config.json")).parent.iterdir():
        file.rename(folder / file.name)


def gptqmodel(source, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, desc_act=False, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(save(source.half(), folder / "source"), config)
    samples = [{key: row.tolist() for key, row in each.items()} for each in calibration_samples()]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(folder))


def transformers_fp8(source, folder, block):
    from transformers import FineGrainedFP8Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # Only its products need a GPU, and we run none.
    FineGrainedFP8HfQuantizer.validate_environment = lambda *arguments, **options: None
    config = FineGrainedFP8Config(weight_block_size=block)
    saved = save(source.bfloat16(), folder / "source")
    type(source).from_pretrained(saved, quantization_config=config).save_pretrained(folder)


def transposed_fp8(source, folder, block):
    """As Qwen3-VL-MoE-FP8 is published, which no public writer does. The tower is left out."""
    transformers_fp8(source, folder, block)
    tensors = {
        name: tensor.mT.contiguous() if ".experts." in name else tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if ".visual." not in name
    }
    save_file(tensors, folder / "model.safetensors")
