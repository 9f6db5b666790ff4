import dataclasses

import numpy as np
import pytest

from pyruntime.backends.cuda import CudaBackend
from pyruntime.dtypes import BFLOAT16, E4M3, FLOAT32, ceil_div
from pyruntime.kernels import cublas_fp8, fp8_linear, loader
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.cublas import Cublas
from pyruntime.kernels.packed import Fp8Matrix
from pyruntime.kernels.quantize import MAX_FEATURES, quantize
from pyruntime.memory.cuda import cupy
from pyruntime.memory.device import CudaDevice
from pyruntime.reference import fp8_linear as twin
from pyruntime.reference import quantize as quantize_twin
from tests.kernels.test_linear import make_norm, normal, on_gpu
from tests.support import HALF_TYPES, TOLERANCE, assert_close, poison_pool, to_gpu

HOPPER = loader.Target(90, 132, 227 << 10, hopper=True, dependent_launch=True)
LAYERS = {
    "plain": {"rows": 208},
    "scaled": {"rows": 80, "norm": "1 + w", "scale": 0.22},
    "gated": {"rows": 2 * 136, "norm": "rms", "activation": "silu", "gated": True},
    "gelu": {"rows": 80, "norm": "layer", "bias": True, "activation": "gelu"},
}

both_modes = pytest.mark.parametrize("grouped", [False, True], ids=["by row", "by group"])
both_types = pytest.mark.parametrize("dtype", HALF_TYPES)


def make_weight(random, dtype, rows, columns, group_size):
    codes = normal(random, E4M3, rows, columns, scale=50).view(np.uint8)
    scales = random.uniform(0.5, 1.5, (rows, ceil_div(columns, group_size))) / 50 / columns**0.5
    return Fp8Matrix(codes, scales.astype(FLOAT32), group_size, dtype)


def make_layer(random, dtype, features, grouped, rows, norm=None, bias=False, **options):
    weight = make_weight(random, dtype, rows, features, 128 if grouped else features)
    bias = normal(random, dtype, rows) if bias else None
    return Linear(weight, bias, make_norm(random, dtype, features, norm), **options)


def layer_on_gpu(layer):
    codes, scales = to_gpu(layer.weight.codes), to_gpu(layer.weight.scales.T.copy()).T
    blocks = to_gpu(cublas_fp8.block_scales(layer.weight.scales))
    weight = dataclasses.replace(layer.weight, codes=codes, scales=scales, block_scales=blocks)
    return dataclasses.replace(
        layer, weight=weight, bias=to_gpu(layer.bias), norm=on_gpu(layer.norm)
    )


def activations(random, dtype, tokens, features):
    """Tokens and groups differ in size, so that a scale in the wrong place shows."""
    sizes = random.uniform(0.2, 4, (tokens, ceil_div(features, 128))).repeat(128, axis=1)
    return (normal(random, FLOAT32, tokens, features) * sizes[:, :features]).astype(dtype)


def exact_values(codes, scales):
    """For scales [groups, rows]."""
    columns = codes.shape[1]
    wide_scales = scales.T.repeat(128 if len(scales) > 1 else columns, axis=1)[:, :columns]
    return codes.view(E4M3).astype(np.float64) * wide_scales


def special_rows(dtype):
    x = np.ones((4, 256), dtype)
    x[0], x[1, 3], x[2, 3], x[3, 3] = 0, np.nan, np.inf, -60_000
    return x


def check_special_rows(codes, scales):
    with np.errstate(invalid="ignore"):
        values = exact_values(codes, scales)
    assert (values[0] == 0).all() and (scales[:, 0] > 0).all()
    assert np.isnan(values[1:3, 3]).all() and np.isnan(values[1]).sum() == 1
    assert codes.view(E4M3)[3, 3] == -448 and np.isfinite(values[3]).all()


@both_modes
class TestTwin:
    @both_types
    def test_each_value_takes_the_nearest_code(self, dtype, grouped):
        x = activations(np.random.default_rng(0), dtype, 5, 328)
        codes, scales = quantize_twin.quantize(x, None, grouped)
        exact, step = x.astype(np.float64), 128 if grouped else 328
        peaks = [np.abs(exact[:, start : start + step]).max(1) for start in range(0, 328, step)]
        assert_close(scales, np.array(peaks) / 448, 1e-7)
        finite = [np.full_like(codes, code) for code in range(256) if code & 127 != 127]
        least = np.min([np.abs(exact_values(other, scales) - exact) for other in finite], axis=0)
        assert (np.abs(exact_values(codes, scales) - exact) <= least + 1e-6 * np.abs(exact)).all()

    @both_types
    def test_zeros_and_values_that_are_not_finite(self, dtype, grouped):
        with np.errstate(invalid="ignore"):
            check_special_rows(*quantize_twin.quantize(special_rows(dtype), None, grouped))

    def test_the_layer_equals_float64(self, grouped):
        random = np.random.default_rng(0)
        layer = make_layer(random, FLOAT32, 384, grouped, 48, "rms", bias=True, scale=0.5)
        x, residual = activations(random, FLOAT32, 7, 384), normal(random, FLOAT32, 7, 48)
        weights = exact_values(layer.weight.codes, layer.weight.scales.T)
        exact = x.astype(np.float64)
        normed = exact / np.sqrt(np.square(exact).mean(1, keepdims=True) + 1e-5) * layer.norm.weight
        rounded = exact_values(*quantize_twin.quantize(x, layer.norm, grouped))
        assert_close(rounded, normed, 2**-5)
        expected = 0.5 * (rounded @ weights.T + layer.bias) + residual
        assert_close(twin.linear(x, layer, residual), expected, 1e-6)


def test_which_layers_are_served(monkeypatch):
    def serves(rows=32, columns=256, group_size=128, target=HOPPER, **options):
        weight = make_weight(np.random.default_rng(0), BFLOAT16, rows, columns, group_size)
        return fp8_linear.serves(Linear(weight, **options), target)

    monkeypatch.setattr(cublas_fp8, "has_scale_modes", lambda: True)
    assert serves() and serves(columns=592, group_size=592)
    assert not (serves(rows=40) or serves(columns=592) or serves(columns=40, group_size=40))
    assert not (serves(group_size=64) or serves(columns=MAX_FEATURES + 128))
    assert not serves(float32_output=True)
    assert not serves(target=dataclasses.replace(HOPPER, hopper=False))
    assert not fp8_linear.serves(Linear(np.empty((32, 256), BFLOAT16)), HOPPER)
    monkeypatch.setattr(cublas_fp8, "has_scale_modes", lambda: False)
    assert not serves()


def in_blocks(weight):
    scales = weight.scales[::128].repeat(128, axis=0)[: len(weight)]
    return dataclasses.replace(weight, scales=scales)


def test_scales_make_blocks_only_if_all_their_rows_agree():
    scales = np.arange(10, dtype=FLOAT32).reshape(2, 5).repeat([128, 16], axis=0)
    blocks = cublas_fp8.block_scales(np.asfortranarray(scales))
    assert blocks.flags.c_contiguous
    assert blocks.tolist() == [[0, 1, 2, 3, 4, 0, 0, 0], [5, 6, 7, 8, 9, 0, 0, 0]]
    scales[-1, -1] = 1
    assert cublas_fp8.block_scales(scales) is None


@pytest.fixture
def device():
    device = CudaDevice()
    with device.activate():
        if not loader.current_target().hopper:
            pytest.skip("activations are rounded to FP8 only on Hopper")
        yield device


@pytest.fixture
def linear(device):
    if not cublas_fp8.has_scale_modes():
        pytest.skip("FP8 scales by row or group need cuBLAS 12.9")
    return fp8_linear.Fp8Linear(Cublas(device))


@pytest.mark.gpu
@pytest.mark.usefixtures("device")
@both_modes
@both_types
class TestQuantize:
    @pytest.mark.parametrize("kind", [None, "rms", "layer", "1 + w"])
    def test_equals_its_twin(self, kind, dtype, grouped):
        random = np.random.default_rng(0)
        for features in (16, 592, 4096, 14_352, MAX_FEATURES):
            x, norm = (
                activations(random, dtype, 67, features),
                make_norm(random, dtype, features, kind),
            )
            expected = quantize_twin.quantize(x, norm, grouped)
            x, norm = to_gpu(x), on_gpu(norm)
            with poison_pool():
                codes, scales = (array.get() for array in quantize(x, norm, grouped, 72))
            values = exact_values(codes, scales)
            assert np.isfinite(values).all()
            assert_close(values[:67], exact_values(*expected), TOLERANCE[dtype] if kind else 0)

    def test_zeros_and_values_that_are_not_finite(self, dtype, grouped):
        codes, scales = quantize(to_gpu(special_rows(dtype)), None, grouped, 4)
        check_special_rows(codes.get(), scales.get())

    def test_a_token_is_rounded_alike_in_any_batch(self, dtype, grouped):
        random = np.random.default_rng(0)
        x, norm = (
            activations(random, dtype, 301, 4096),
            on_gpu(make_norm(random, dtype, 4096, "rms")),
        )
        codes, scales = quantize(to_gpu(x), norm, grouped, 304)
        own_codes, own_scales = quantize(to_gpu(x[70:71]), norm, grouped, 1)
        assert np.array_equal(codes.get()[70:71], own_codes.get())
        assert np.array_equal(scales.get()[:, 70:71], own_scales.get())


@pytest.mark.gpu
@both_modes
@both_types
class TestLayer:
    @pytest.mark.parametrize("name", LAYERS)
    def test_through_cublas_it_equals_its_twin(self, linear, name, dtype, grouped):
        random = np.random.default_rng(0)
        features = 640 if grouped else 592
        layer = make_layer(random, dtype, features, grouped, **LAYERS[name])
        gpu_layer = layer_on_gpu(layer)
        assert fp8_linear.serves(gpu_layer, loader.current_target())
        for tokens in (65, 96, 131):
            x = activations(random, dtype, tokens, features)
            widths = {"residual": layer.out_features, "delta": len(layer.weight)}
            for given in ([], ["residual"], ["out"], ["residual", "out"], ["residual", "delta"]):
                arrays = {
                    key: normal(random, dtype, tokens, widths.get(key, layer.out_features))
                    for key in given
                }
                gpu_arrays = {key: to_gpu(array) for key, array in arrays.items()}
                host, gpu, gpu_x = layer, gpu_layer, to_gpu(x)
                if "delta" in given:
                    host, gpu = layer.without_norm, gpu_layer.without_norm
                with poison_pool():
                    actual = linear(gpu_x, gpu, **gpu_arrays)
                assert actual is gpu_arrays.get("out", actual)
                assert_close(actual, twin.linear(x, host, **arrays), TOLERANCE[dtype])

    def test_cublas_in_a_captured_graph(self, device, linear, dtype, grouped):
        """Two layers share a plan that is made in the capture and dropped before the replay."""
        random, backend = np.random.default_rng(0), CudaBackend(device, dtype, max_tokens=256)
        layers = [make_layer(random, dtype, 640, grouped, **LAYERS["gated"]) for _ in range(2)]
        gpu_layers = [layer_on_gpu(layer) for layer in layers]
        x, outs = cupy.zeros((99, 640), dtype), cupy.zeros((2, 99, 136), dtype)
        linear(x[:72], gpu_layers[0])
        backend.reserve_scratch(1 << 20)
        cublas = Cublas(device)

        def step():
            unplanned = fp8_linear.Fp8Linear(cublas)
            for layer, out in zip(gpu_layers, outs, strict=True):
                unplanned(x, layer, out=out)

        with backend.scratch():
            replay = backend.capture(step)
        for _ in range(2):
            values = activations(random, dtype, 99, 640)
            x.set(values)
            replay()
            for layer, out in zip(layers, outs, strict=True):
                assert_close(out, twin.linear(values, layer), TOLERANCE[dtype])

    def test_through_cublas_batch_mates_change_nothing(self, linear, dtype, grouped):
        random = np.random.default_rng(0)
        layer = layer_on_gpu(make_layer(random, dtype, 640, grouped, **LAYERS["plain"]))
        x = activations(random, dtype, 131, 640)
        among_others = activations(random, dtype, 131, 640) * dtype.type(1000)
        among_others[69], among_others[70], among_others[71] = np.nan, x[70], np.inf
        first, second = (linear(to_gpu(batch), layer).get()[70] for batch in (x, among_others))
        assert_close(second, first, 0)


@pytest.mark.gpu
@both_types
@pytest.mark.parametrize(("rows", "features"), [(80, 256), (400, 640), (384, 1024)])
def test_scales_by_block_through_cublas_equal_the_twin(linear, dtype, rows, features):
    random = np.random.default_rng(0)
    layer = Linear(in_blocks(make_weight(random, dtype, rows, features, 128)))
    gpu_layer = layer_on_gpu(layer)
    assert gpu_layer.weight.block_scales is not None
    for tokens in (65, 136):
        x, residual = (
            activations(random, dtype, tokens, features),
            normal(random, dtype, tokens, rows),
        )
        with poison_pool():
            actual = linear(to_gpu(x), gpu_layer, to_gpu(residual))
        assert_close(actual, twin.linear(x, layer, residual), TOLERANCE[dtype])
