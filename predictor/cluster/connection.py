"""Joins the user's Ray cluster, or starts a private one that contacts nothing beyond loopback.

Ray has no switch for its API server, and some variables here are undocumented, so the `ray` extra pins one
minor version.
"""

from __future__ import annotations

import contextlib
import importlib
import ipaddress
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

from predictor.errors import PredictorError
from predictor.installation import extra_command

_LONGEST_TEMP_FOLDER = 24  # Ray's socket paths add up to 83 bytes, and the system allows 107

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # Even without log_to_driver, Ray prints workers' deaths to standard output, among the answers.
    "RAY_DEDUP_LOGS": "1",
    "RAY_DEDUP_LOGS_SKIP_REGEX": "^",
    "RAY_DEDUP_LOGS_ALLOW_REGEX": "",
}
# Ray's threads outlive the connection, and a call from one would start a cluster that is open to the network.
_NO_AUTOMATIC_START = {"RAY_ENABLE_AUTO_CONNECT": "0"}
# Despite the name it holds on Linux too: Ray takes 127.0.0.1 for its address, and listens there alone.
# Otherwise it finds its address by opening a socket towards a public DNS server.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Each of these would open Serve's replicas to every interface.
_PLAIN_SERVE = dict.fromkeys(
    ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_ENABLE_DIRECT_INGRESS", "RAY_SERVE_THROUGHPUT_OPTIMIZED"), "0"
)
# Serve kills a proxy that misses three of these checks as it starts, which at 5 s a busy machine does.
_PATIENT_SERVE = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}


@contextlib.contextmanager
def connected(address: str | None, workers: int, library: str) -> Iterator[None]:
    """Inside, Ray and its `library` are ready, and Ray's errors are one line. A process connects once."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_exported(_QUIET | _NO_AUTOMATIC_START | _environment(address)))
        stack.enter_context(warnings.catch_warnings())
        _import_ray(library)
        warnings.simplefilter("ignore")  # after the import, which adds filters
        import ray

        for name in ("ray", "ray.data", "ray.serve"):  # Serve resets levels and handlers, but not filters
            logging.getLogger(name).setLevel(logging.CRITICAL)
            logging.getLogger(name).addFilter(lambda _: False)
        folder = None if address else stack.enter_context(_temp_folder())
        stack.callback(_shut_down, _descendants())
        try:
            with _own_sigterm(), _muted_stderr():
                _join(address) if address else _start(workers, folder)
        except PredictorError:
            raise
        except Exception as error:
            failed = f"cannot join the Ray cluster at {address}" if address else "cannot start Ray"
            raise PredictorError(f"{failed}: {brief(error)}") from error
        try:
            yield
        except ray.exceptions.RayError as error:
            raise PredictorError(
                f"Ray gave up on a worker: {brief(error)}; check the workers' memory and installation"
            ) from error


def brief(error: Exception | str) -> str:
    """Ray's messages hold whole tracebacks, which end with the cause."""
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[-1 if "  File " in text else 0].strip(" .")[:300]


def _environment(address: str | None) -> dict[str, str]:
    if address is None:
        # Whoever can reach Ray's ports can run code, so other users of this machine must not.
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        return _LOOPBACK | _PLAIN_SERVE | _PATIENT_SERVE | token
    return _LOOPBACK if _is_loopback(_host_and_port(address)[0]) else {}


@contextlib.contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    kept = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(kept)


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _import_ray(library: str) -> None:
    """Ray reads its variables as it is imported, so an earlier import has missed ours."""
    was_imported = "ray" in sys.modules
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise PredictorError(
            f"{library} cannot be imported ({brief(error)}); run {extra_command('ray')}"
        ) from None
    if was_imported:
        raise PredictorError(
            "Ray was imported before predictor could set it up; run predictor in a process of its own"
        )


def _temp_folder() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_TEMP_FOLDER:
        parent = "/tmp"
    return tempfile.TemporaryDirectory(prefix="predictor-", dir=parent, ignore_cleanup_errors=True)


@contextlib.contextmanager
def _own_sigterm() -> Iterator[None]:
    """`ray.init` takes SIGTERM over, with a handler that exits. Ours is put back, and gets that signal."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, handler)
    except SystemExit:
        signal.raise_signal(signal.SIGTERM)
        raise


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    """Ray's C++ announces its log level there, whatever the level is."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _descendants() -> set[Any]:
    return set(importlib.import_module("psutil").Process().children(recursive=True))  # Ray brings psutil


def _shut_down(earlier: set[Any]) -> None:
    """On a busy machine Ray kills its node before the node has stopped its agents, which then linger."""
    import ray

    started = _descendants() - earlier
    try:
        ray.shutdown(wait_for_processes=True)
    finally:
        for process in started:
            with contextlib.suppress(importlib.import_module("psutil").Error):
                process.kill()


@contextlib.contextmanager
def _without_api_server() -> Iterator[None]:
    """Even without a dashboard or usage statistics, it asks cloud metadata addresses and reports to Ray."""
    from ray._private.node import Node

    start = Node.start_api_server  # raises if Ray no longer has it, rather than leave on what must be off
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = start  # type: ignore[method-assign]


def _start(workers: int, folder: str | None) -> None:
    import ray

    with _without_api_server():
        ray.init(
            "local",  # whatever RAY_ADDRESS says
            num_cpus=workers,
            resources={"TPU": 0},  # a detected TPU is looked up at a metadata address too
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            _system_config={"enable_metrics_collection": False},
        )


def _join(address: str) -> None:
    import ray

    try:  # Ray itself would retry for minutes
        socket.create_connection(_host_and_port(address), timeout=10).close()
    except OSError as error:
        raise PredictorError(
            f"no Ray cluster answers at {address} ({error.strerror or error}); "
            "start it, or leave out ray_address"
        ) from None
    ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
