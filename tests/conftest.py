"""Set-up that all tests share."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_folder(tmp_path_factory):
    """No test reads or fills the user's own cache of machine code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSTINATO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
