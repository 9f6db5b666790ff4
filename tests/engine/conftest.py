import pytest


@pytest.fixture(scope="module", autouse=True)
def shared_cache(tmp_path_factory):
    """A cache that starts empty, so that these tests build what they use, and only once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYRUNTIME_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
