import pytest

from pyruntime import Executor
from tests.generating import BACKENDS, SMALL


@pytest.fixture(scope="module", params=BACKENDS)
def executor(request, tiny):
    """The tiny Llama on each back end."""
    dtype = "float32" if request.param == "cpu" else "bfloat16"
    with Executor(tiny("llama")[0], request.param, dtype, **SMALL) as executor:
        yield executor


@pytest.fixture
def model(tiny):
    return tiny("llama")[1]
