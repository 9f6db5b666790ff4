import pytest

from pyruntime.memory.device import CudaDevice, HostDevice


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    device = HostDevice() if request.param == "host" else CudaDevice()
    with device.activate():
        yield device
