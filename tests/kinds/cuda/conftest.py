from pathlib import Path

import pytest
from kinds.cuda.standin.build import build_driver, torch_is_a_cuda_build


def require_cuda_build():
    if not torch_is_a_cuda_build():
        pytest.skip("needs a CUDA build of torch")


@pytest.fixture(scope="session")
def simulated_driver(tmp_path_factory):
    require_cuda_build()
    return build_driver(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def simulated(suite, simulated_driver):
    for name, value in simulated_driver.items():
        suite.setenv(name, value)
    return suite


@pytest.fixture(params=[pytest.param("simulated", marks=pytest.mark.cuda), pytest.param("gpu", marks=pytest.mark.gpu)])
def on_cuda(request):
    """A suite that runs on the simulated driver or, with `-m gpu`, on real hardware."""
    if request.param == "simulated":
        return request.getfixturevalue("simulated")
    if "gpu" not in request.config.getoption("markexpr"):
        pytest.skip("runs on real hardware, with -m gpu")
    require_cuda_build()
    if not Path("/dev/nvidiactl").exists():
        pytest.skip("needs an NVIDIA GPU")
    return request.getfixturevalue("suite")
