"""Building the simulated driver, for the tests and the benchmark."""

import importlib.util
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent / "standin.c"


def torch_is_a_cuda_build():
    spec = importlib.util.find_spec("torch")
    return bool(spec) and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists()


def build_driver(folder):
    """Returns the environment variables that make a process use it."""
    library = folder / "libstandin.so"
    shared = ["cc", "-O1", "-shared", "-fPIC", "-pthread"]
    subprocess.run([*shared, "-Wl,-soname,libstandin.so", "-o", library, SOURCE, "-ldl"], check=True)
    # Empty libraries under the driver's names. dlsym also searches what they depend on.
    for name in "libcuda.so.1", "libnvidia-ml.so.1":
        links = [f"-Wl,-soname,{name}", "-Wl,--no-as-needed", library, "-Wl,-rpath,$ORIGIN"]
        subprocess.run([*shared, "-x", "c", "/dev/null", "-x", "none", "-o", folder / name, *links], check=True)
    return {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": str(folder)}
