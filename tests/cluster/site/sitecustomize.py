"""Loaded by every Python process of a run: stops and records any use of an address beyond loopback."""

import os
import sys

LOOPBACK = ("127.0.0.1", "::1", "localhost")


def note(line):
    with open(os.environ["SOCKET_LOG"], "a", encoding="utf-8") as file:
        print(line, file=file)


def watch(event, values):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(values[1], tuple):
        host = values[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = values[0]
    else:
        return
    note("loopback" if host in LOOPBACK else f"{event} {host!r} in {sys.argv[0]}")
    if host not in LOOPBACK:
        raise OSError("only loopback may be used")


sys.addaudithook(watch)
# The command's own coverage has begun by now. Ray's dozens of processes would start slowly under it, and
# most are killed before they can save any.
os.environ.pop("COVERAGE_PROCESS_CONFIG", None)
