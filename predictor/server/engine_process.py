"""The life of the engine's process."""

import ctypes
import logging
import signal
import socket
import sys
from contextlib import suppress

from predictor.engine.pipeline import Pipeline
from predictor.errors import PredictorError
from predictor.server.channel import Channel
from predictor.server.messages import LoadFailed
from predictor.server.worker import Worker

_PR_SET_PDEATHSIG = 1

logger = logging.getLogger("predictor")


def main(descriptor: int) -> None:
    """Serves the socket until the HTTP process closes it."""
    # A service manager signals every process at once, and the running requests must still be finished.
    # Blocked rather than ignored, since importing Paddle installs handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    if sys.platform == "linux":  # the socket's end alone would go unseen during a download or a long pass
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("predictor: warning: %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False

    channel = Channel(socket.socket(fileno=descriptor))
    with suppress(EOFError, ConnectionError):
        (arguments,) = channel.receive(None)
        try:
            worker = Worker(Pipeline(arguments))
        except PredictorError as error:
            channel.send(LoadFailed(str(error)))
            return
        channel.send(worker.ready)
        try:
            worker.run(channel)
        except (EOFError, ConnectionError):
            worker.save()
