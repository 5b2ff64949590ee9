"""Every kernel that these tests run in Triton's interpreter must also compile for a real card."""

import pytest
from support import no_gpu


@pytest.fixture(scope="session", autouse=True)
def kernels_compile_for_sm90(tmp_path_factory):
    yield
    if no_gpu.LAUNCHED:
        no_gpu.assert_compile_for_sm90(list(no_gpu.LAUNCHED), tmp_path_factory.mktemp("triton"))
