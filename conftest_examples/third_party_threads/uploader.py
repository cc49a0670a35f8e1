import functools
import queue
import threading


@functools.cache
def _outbox():
    outbox = queue.Queue()
    threading.Thread(target=lambda: list(iter(outbox.get, None)), name="uploader-1", daemon=True).start()
    return outbox


def log(value):
    _outbox().put(value)
    return value
