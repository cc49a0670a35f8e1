"""Facts about sockets."""

import contextlib
import os
import socket
from collections.abc import Sequence
from socket import SocketType

from pytest_torchguard.system.source_files import RawFrame

_SOCKET_MODULE = socket.SocketIO.readinto.__code__.co_filename


def opens_a_socket(
    stack: Sequence[RawFrame], family: int = -1, type: int = -1, proto: int = -1, fileno: int | bytes | None = None
) -> bool:
    """Whether this call of `socket()` made a new one, and did not only wrap a number that was open already.

    The number can't tell: it may have been closed and reused, and only Linux gives each socket an inode.
    """
    # The socket module passes the numbers that it has just got, as in accept() and dup().
    return fileno is None or (bool(stack) and stack[0][0] == _SOCKET_MODULE)


def address_of(sock: SocketType) -> str:
    """Where it is connected to, or else where it is bound. Empty if neither."""
    for ask in SocketType.getpeername, SocketType.getsockname:
        with contextlib.suppress(OSError):
            if address := ask(sock):
                return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else os.fsdecode(address)
    return ""


def socket_address(fd: int) -> str:
    """The address of a socket that is known only by its descriptor."""
    try:
        blocking = os.get_blocking(fd)
        view = SocketType(fileno=fd)
    except OSError:
        return ""
    try:
        return address_of(view)
    finally:
        view.detach()
        os.set_blocking(fd, blocking)  # under a default timeout, making the view changes the mode
