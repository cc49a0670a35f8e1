"""What to do about each sort of finding. Each text names the call that releases it."""

from __future__ import annotations

import glob
import json
import re

from pytest_torchguard.model import Finding, Frame
from pytest_torchguard.policy.rules import CHECK_NAMES

_FIXES = {
    "dataloader": "Drop the iterator or run it to its end. With persistent_workers, drop the loader.",
    "pool": "Use `with Pool(...) as pool:`, or call pool.terminate() and pool.join().",
    "executor": "Use `with ... as executor:`, or call executor.shutdown().",
    "manager": "Use `with Manager() as manager:`, or call manager.shutdown().",
    "popen": "Use `with Popen(...) as process:`, or call process.communicate(), which closes its pipes.",
    "mp_process": "Call process.join(), after process.terminate() if it won't end.",
    "process": "Stop it and wait for it: process.terminate(), then process.wait().",
    "zombie": "Wait for it: process.wait(), or os.waitpid(pid, 0).",
    "orphan": (
        "It outlived the process that started it. Stop it with os.kill(pid, SIGTERM), or start its "
        "parent with start_new_session=True and stop them all with os.killpg()."
    ),
    "thread": "Tell it to stop, then call thread.join(). If an object started it, close that object.",
    "timer": "Call timer.cancel().",
    "summary_writer": "Call writer.close(), or use `with SummaryWriter(...) as writer:`.",
    "queue": "Call queue.close() and queue.join_thread(), and drop the queue.",
    "log_handler": "Call logger.removeHandler(handler) and handler.close().",
    "event_loop": "Call loop.close(), or use asyncio.run().",
    "file": "Use `with open(...) as file:`, or call file.close().",
    "raw_descriptor": "Call os.close(fd). tempfile.mkstemp() returns such a descriptor too.",
    "socket": "Use `with socket(...) as sock:`, or call sock.close().",
    "pipe": "Close both ends: connection.close(), or os.close(fd).",
    "descriptor": "Call close() on the object that opened it, or drop that object.",
    "shared_file": "Call close() on what opened it. If it is a tensor sent to a queue, receive it.",
    "shared_tensor": "Drop the tensors, or keep tensor.clone(). A batch from a worker lives in shared memory.",
    "shared_memory": "Call block.close(), and block.unlink() where it was created.",
    "semaphore": "Drop the Lock, Event, Queue or Semaphore. Its name goes with the object.",
    "mapping": "Use `with mmap(...) as mapping:`, or call mapping.close().",
    "unread_batch": "Run the iterator to its end, or use the file_descriptor sharing strategy.",
    "process_group": "Call torch.distributed.destroy_process_group(), in a `finally` or a fixture's teardown.",
    "device_memory": "Drop the tensor, or keep tensor.item() or tensor.detach().cpu() in its place.",
    "context": "Keep the test off the GPU (pinning memory counts), or remove cpu_only=True.",
    "device": "Use `with torch.cuda.device(...):`, which puts it back.",
    "stream": "Use `with torch.cuda.stream(...):`, which puts it back.",
    "capture": "Use `with torch.cuda.graph(graph):`, or call graph.capture_end() in a `finally`.",
    "sticky_error": "Rerun with CUDA_LAUNCH_BLOCKING=1 to find the kernel. If it is meant, use a subprocess.",
    "sharing_strategy": "Put it back with torch.multiprocessing.set_sharing_strategy(previous).",
    "start_method": "Use multiprocessing.get_context(method), which changes nothing for other tests.",
    "default_dtype": "Put it back with torch.set_default_dtype(previous).",
    "default_device": "Use `with torch.device(...):`, which puts it back.",
    "grad_mode": "Use `with torch.no_grad():` or `with torch.set_grad_enabled(...):`.",
    "deterministic": "Put it back with torch.use_deterministic_algorithms(previous).",
    "num_threads": "Put it back with torch.set_num_threads(previous).",
    "fd_limit": "Put it back with resource.setrlimit(RLIMIT_NOFILE, previous).",
    "unfinished_save": "Wait for the save to end: join its thread or process, or call writer.write_end_of_file().",
    "broken_save": "Save under a temporary name, then os.replace() it into place.",
    "overlapping_saves": (
        "Save from one rank or thread only, or give each its own temporary name and os.replace() it."
    ),
    "worker_died": (
        "Leave a loader's workers to the loader: drop it to stop them. If a copy of a wrapper stops them, "
        "do not copy it. If nothing did, look for a crash or an OOM kill."
    ),
    "worker_gone": (
        "The worker exited while its batch was still queued. Do not read batches in a finalizer: "
        "drop the iterator, or finish it in a close() that you call."
    ),
    "ignored_error": "Catch the error where it is raised, or clean up in a close() that you call.",
}


def fix_for(finding: Finding) -> str:
    details = dict(finding.details)
    fix = finding.fix or _FIXES.get(finding.subject, "")
    if "reference cycle" in details.get("only warns", ""):
        return f"Break the cycle, or let go of it by hand. {fix}"
    if finding.holder and finding.holder.startswith("the test's `self`"):
        return f"Delete the attribute in teardown_method. {fix}"
    if finding.holder and "(...)" in finding.holder:
        return f"Call {finding.holder.partition('(...)')[0]}.cache_clear(), or use a fixture and no cache. {fix}"
    return fix


def library_frame(finding: Finding) -> Frame | None:
    """Where a library did the creating that the origin line asked for."""
    for frame in finding.stack:
        if frame == finding.origin:
            break
        if frame.file.startswith("site-packages/") and frame.file.split("/")[1] not in ("torch", "_pytest"):
            return frame
    return None


def rule_for(finding: Finding) -> str:
    """The narrowest rule that is sure to match this finding again."""
    names = set(finding.names)
    if len(names) == 1 and finding.kind in (*CHECK_NAMES, "exit", "teardown"):
        return f"{finding.kind}:{names.pop()}"
    if frame := library_frame(finding):
        _, package, *inside = frame.file.split("/")
        return f"{finding.kind}@*/{package}{'/*' if inside else ''}"
    if finding.kind == "thread":
        globs = {re.sub(r"\d+", "*", glob.escape(name)) for name in names}
        if len(globs) == 1 and re.fullmatch(r"(?!Thread-\*)[^\s#]+", only := globs.pop()) and only.isprintable():
            return f"thread:{only}"
    return finding.kind


def acceptance_for(finding: Finding) -> str:
    rule = rule_for(finding)
    if finding.owner.type == "test" or (finding.owner.type == "fixture" and finding.kind != "exit"):
        return f'@torchguard(allow={json.dumps(rule, ensure_ascii=False)}, reason="...")'
    return f"torchguard_allow = {rule}"
