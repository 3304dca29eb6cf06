"""Runs the server as Ray Serve replicas behind Serve's proxy. Importing this module does not import Ray."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.cluster.arguments import RayServeArgument, refuse_single_process_options
from predictor.cluster.connection import brief, connected
from predictor.cluster.placement import Placement, place
from predictor.errors import PredictorError
from predictor.server.address import listen, url_of
from predictor.server.arguments import ServerArgument

APPLICATION = "predictor"
SECONDS_TO_FINISH = 3600  # for the open requests, after SIGTERM
_ANY_NUMBER = 2**30  # Serve would queue, without a limit, what a replica must refuse with 429

logger = logging.getLogger("predictor")


def serve_replicas(
    arguments: PredictorArgument,
    server: ServerArgument,
    ray_options: RayServeArgument,
    say: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
) -> int:
    """Serves until a KeyboardInterrupt, which the command also raises on SIGTERM. Returns the exit code."""
    replicas, address = ray_options.ray_replicas or 1, ray_options.ray_address
    refuse_single_process_options(arguments, "ray_replicas")
    if address and not server.port:
        raise PredictorError("port 0 cannot pick a free port on a cluster's head; give another --port")
    port = server.port if address else _free_port(server.host, server.port)
    with connected(address, replicas, "ray.serve"), contextlib.ExitStack() as stack:
        from ray import serve

        placement = place(arguments, replicas, address is None)
        if serve.status().proxies:  # its host and port would stand, and its other applications end with ours
            raise PredictorError(
                f"Ray Serve already runs on the cluster at {address}; end it with `serve shutdown`, "
                "or use another cluster"
            )
        if address:  # a private cluster just ends
            stack.callback(serve.shutdown)
        say(_deploy(placement, replicas, server, port))
        with contextlib.suppress(KeyboardInterrupt):
            say(f"Listening on {url_of(server.host, port)}")
            _watch(replicas)
        with contextlib.suppress(KeyboardInterrupt):
            serve.delete(APPLICATION, _blocking=False)
            say("Finishing the open requests; a second signal drops them")
            while APPLICATION in serve.status().applications:
                time.sleep(0.1)
    return 0


def _free_port(host: str, port: int) -> int:
    """Serve's proxy would share a port that another proxy holds, and would not say which one 0 gave it."""
    with listen(host, port) as listener:
        return int(listener.getsockname()[1])


def _deploy(placement: Placement, replicas: int, server: ServerArgument, port: int) -> str:
    """Waits for every replica's model, and gives the start-up line."""
    import ray
    from ray import serve

    from predictor.server.replica import Replica

    logs = {"log_level": "WARNING", "enable_access_log": False}
    deployment: Any = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas,
        ray_actor_options=placement.resources,
        max_ongoing_requests=_ANY_NUMBER,
        max_constructor_retry_count=1,
        health_check_period_s=0.5,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=SECONDS_TO_FINISH,
        logging_config=logs,
    )
    try:
        serve.start("HeadOnly", {"host": server.host, "port": port}, logging_config=logs)
        serve.run(deployment.bind(placement, server), name=APPLICATION)
    except RuntimeError as error:
        failed = serve.status().applications.get(APPLICATION)
        cause = "".join(each.message for each in failed.deployments.values()) if failed else ""
        ours = re.findall(r"PredictorError: (.*)", cause)  # Serve hands on a traceback's text only
        line = ours[-1] if ours else f"Ray Serve did not start: {brief(cause or error)}"
        raise PredictorError(line) from error
    return str(ray.get(ray.remote(num_cpus=0, max_calls=1)(_description).remote()))


def _description() -> object:
    """Runs in a process that then ends: calling a replica starts a router thread, which outlives Ray."""
    from ray import serve

    handle: Any = serve.get_app_handle(APPLICATION)
    return handle.description.remote().result()


def _watch(replicas: int) -> None:
    """Serve replaces a lost replica by itself. This tells the user."""
    from ray import serve

    before = replicas
    while True:
        time.sleep(1)
        application = serve.status().applications.get(APPLICATION)
        if application is None:
            raise PredictorError("the application was removed from Ray Serve; start the server again")
        states: list[Any] = [deployment.replica_states for deployment in application.deployments.values()]
        running = sum(state.get("RUNNING", 0) for state in states)
        if running != before:
            logger.warning("%d of %d replicas are running", running, replicas)
        before = running
