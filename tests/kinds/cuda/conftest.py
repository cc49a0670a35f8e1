import importlib.util
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent / "standin/standin.c"


def require_cuda_build():
    spec = importlib.util.find_spec("torch")
    if not (spec and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists()):
        pytest.skip("needs a CUDA build of torch")


@pytest.fixture(scope="session")
def simulated_driver(tmp_path_factory):
    require_cuda_build()
    folder = tmp_path_factory.mktemp("standin")
    library = folder / "libstandin.so"
    shared = ["cc", "-O1", "-shared", "-fPIC", "-pthread"]
    subprocess.run([*shared, "-Wl,-soname,libstandin.so", "-o", library, SOURCE, "-ldl"], check=True)
    # Empty libraries under the driver's names. dlsym also searches what they depend on.
    for name in "libcuda.so.1", "libnvidia-ml.so.1":
        links = [f"-Wl,-soname,{name}", "-Wl,--no-as-needed", library, "-Wl,-rpath,$ORIGIN"]
        subprocess.run([*shared, "-x", "c", "/dev/null", "-x", "none", "-o", folder / name, *links], check=True)
    return library


@pytest.fixture
def simulated(suite, simulated_driver):
    suite.setenv("LD_PRELOAD", str(simulated_driver))
    suite.setenv("LD_LIBRARY_PATH", str(simulated_driver.parent))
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
