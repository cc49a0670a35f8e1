"""What starts once for a process and is meant to stay. None of it is ever a finding."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple


class Singleton(NamedTuple):
    reason: str
    #: Globs on `module:function` of the code that creates it.
    made_by: tuple[str, ...] = ()
    #: Globs on its command line, or on what its descriptor points to.
    seen_as: tuple[str, ...] = ()
    #: Whether it counts even as an orphan. Any other is ours only while it is our child.
    outlives_its_parent: bool = False


#: NVIDIA's under Linux, any under WSL2, and AMD's two under ROCm.
GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg", "/dev/kfd", "/dev/dri/*")
SINGLETONS = (
    Singleton(
        "multiprocessing's resource tracker unlinks what the process leaves",
        made_by=("*resource_tracker:ensure_running", "*resource_tracker:_ensure_running*"),
        seen_as=("*.resource_tracker import main*",),
    ),
    Singleton(
        "the fork server starts every forkserver child",
        made_by=("*.forkserver:ensure_running",),
        seen_as=("*.forkserver import main*",),
    ),
    Singleton("the resource sharer passes descriptors on", made_by=("*.resource_sharer:_start",)),
    Singleton("multiprocessing keeps its heap arenas for reuse", made_by=("multiprocess*.heap:*",)),
    Singleton(
        "torch_shm_manager removes file_system tensors after a crash",
        seen_as=("*torch_shm_manager*", "*/torch-shm-dir-*/manager.sock"),
        outlives_its_parent=True,
    ),
    Singleton(
        "inductor keeps a pool of compile workers",
        made_by=("torch._inductor.async_compile:*", "torch._inductor.compile_worker.*", "*.codecache:*_pool"),
    ),
    Singleton("torch keeps one SIGCHLD handler for all loaders", made_by=("torch.*.signal_handling:_set_SIGCHLD*",)),
    Singleton("torch keeps addr2line running to name C++ frames", seen_as=("*addr2line -C -f -e *",)),
    Singleton("a GPU's driver keeps its devices open", seen_as=GPU_DEVICES),
    Singleton("the CUDA driver lets other processes share its memory", seen_as=("\0cuda-uvmfd-*", "/dev/shm/cuda.*")),
    Singleton("NCCL listens for its monitoring tool", seen_as=("127.0.0.1:28028", "::1:28028")),
    Singleton("native libraries keep a source of randomness open", seen_as=("/dev/urandom", "/dev/random")),
    Singleton(
        "macOS's frameworks keep their own files open",
        seen_as=("/System/Library/*", "/private/var/db/*", "*/com.apple.metal*", "/var/run/mDNSResponder"),
    ),
    Singleton("Windows starts a host process for each console", seen_as=("*conhost.exe*",)),
    Singleton("tqdm keeps one monitor thread and one lock", made_by=("tqdm._monitor:*", "tqdm.std:create_mp_lock")),
    Singleton("matplotlib keeps a bounded cache of open fonts", made_by=("matplotlib.font_manager:_get_font",)),
    Singleton("fsspec keeps one I/O thread and its loop", made_by=("fsspec.asyn:get_loop",)),
    Singleton("zarr keeps one I/O thread and its loop", made_by=("zarr.core.sync:_get_loop",)),
    Singleton("trio keeps an idle worker thread for 10 s", made_by=("trio._core._thread_cache:__init__",)),
    Singleton("asyncio keeps the default loop that it made", made_by=("asyncio.events:get_event_loop",)),
    Singleton(
        "pytest and its plugins manage their own",
        made_by=(
            "_pytest.capture:*",
            "_pytest.logging:*",
            "pytest_timeout:*",
            "pytest_asyncio.plugin:_provide_clean_event_loop",
            "coverage.sqlitedb:*",
        ),
    ),
)


def matches_any(text: str, globs: Iterable[str]) -> bool:
    # Compiling every pattern would add several milliseconds to each run, so look for its longest part first.
    return any(max(glob.split("*"), key=len) in text and fnmatchcase(text, glob) for glob in globs)


def makes_singleton(place: str) -> bool:
    return matches_any(place, (glob for singleton in SINGLETONS for glob in singleton.made_by))


def is_singleton(name: str, *, orphan: bool = False) -> bool:
    singletons = (singleton for singleton in SINGLETONS if singleton.outlives_its_parent or not orphan)
    return matches_any(name, (glob for singleton in singletons for glob in singleton.seen_as))
