import numpy as np
import pytest

from pyruntime import helix_post_process, register_torch_ops
from pyruntime.memory.cuda import cupy
from tests.support import assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_inputs(device):
    import torch

    generator = torch.Generator().manual_seed(0)
    o, stats = (
        torch.randn(3, 5, 64, generator=generator),
        torch.rand(3, 5, 4, 2, generator=generator),
    )
    weights = (stats[..., 0].double() + stats[..., 1].double().log()).softmax(0)
    expected = (o.bfloat16().view(3, 5, 4, 16) * weights[..., None]).sum(0).flatten(1)
    return o.to(device, torch.bfloat16), stats.to(device), expected.numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_the_operator_passes_opcheck_and_compiles_whole(device):
    import torch

    register_torch_ops()
    register_torch_ops()
    o, stats, expected = make_inputs(device)
    torch.library.opcheck(torch.ops.pyruntime.helix_post_process.default, (o, stats, 0.5))

    @torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    def doubled(o, stats):
        return 4 * torch.ops.pyruntime.helix_post_process(o, stats, 0.5).float()

    assert_close(doubled(o, stats).cpu().numpy(), 2 * expected, 5e-3)


@pytest.mark.gpu
def test_the_merge_waits_for_a_torch_producer_on_a_side_stream():
    import torch

    o, stats, expected = make_inputs("cuda")
    late = torch.zeros_like(o)
    helix_post_process(late, stats)  # compiling would outlast the delay
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(100_000_000)
        late.copy_(o)
        assert_close(helix_post_process(late, stats).get().astype(np.float32), expected, 5e-3)
