"""Where the server listens."""

import ipaddress
import os
import socket

from predictor.errors import PredictorError

BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise PredictorError(f"host {host!r:.80} is unknown; give an address of this machine") from None
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise PredictorError(
            f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}; "
            "give another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def is_loopback(host: str) -> bool:
    try:
        address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][-1][0]
    except (OSError, UnicodeError):  # a replica on another machine may not know the head's name
        return False
    return ipaddress.ip_address(address).is_loopback


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
