"""Each function has a library quantise the source model, and save it in `folder`."""

import torch

from scripts.quantized_fixtures.source import calibration_samples, make_source, save_source


def llmcompressor(folder, **recipe):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(save_source(folder / "source"))
    modifier = QuantizationModifier(**{"ignore": ["lm_head"], **recipe})
    oneshot(model, recipe=modifier, dataset=torch.utils.data.DataLoader(calibration_samples()))
    model.save_pretrained(folder, save_compressed=True)


def modelopt(folder, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    def calibrate(model):
        for sample in calibration_samples():
            model(sample["input_ids"][None])

    model = make_source()
    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, getattr(quantization, recipe), calibrate)
    export_hf_checkpoint(model, export_dir=folder)


def auto_round(folder, file_format, **scheme):
    from auto_round import AutoRound

    source = save_source(folder / "source")
    rounder = AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **scheme)
    rounder.quantize_and_save(str(folder / "saved"), format=file_format)
    for file in next((folder / "saved").rglob("config.json")).parent.iterdir():
        file.rename(folder / file.name)


def gptqmodel(folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, desc_act=False, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(save_source(folder / "source", torch.float16), config)
    samples = [{key: row.tolist() for key, row in each.items()} for each in calibration_samples()]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(folder))
