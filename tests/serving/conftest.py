import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """`seal` makes a full collection, which need not scan all that other tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()
