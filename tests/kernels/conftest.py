import pytest

from pyruntime.kernels import loader


@pytest.fixture
def portable(monkeypatch):
    """Takes the code paths of sm_80 on whatever GPU is here."""
    monkeypatch.setenv("PYRUNTIME_PORTABLE", "1")
    monkeypatch.setattr(loader, "_loaded", {})
    loader._target.cache_clear()
    yield
    loader._target.cache_clear()
