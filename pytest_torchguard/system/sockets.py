"""The address of a socket that is known only by its descriptor."""

import os
from socket import SocketType


def socket_address(fd: int) -> str:
    """Where it is connected to, or else where it is bound. Empty if neither."""
    try:
        blocking = os.get_blocking(fd)
        view = SocketType(fileno=fd)
    except OSError:
        return ""
    try:
        try:
            address = view.getpeername() or view.getsockname()
        except OSError:
            address = view.getsockname()
    finally:
        view.detach()
        os.set_blocking(fd, blocking)  # under a default timeout, making the view changes the mode
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else os.fsdecode(address)
