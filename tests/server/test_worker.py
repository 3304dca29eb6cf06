"""The engine's side of the server, without its process."""

import pytest

from predictor import Drafter, PredictorArgument
from predictor.arguments import request_settings
from predictor.server.messages import Submit
from predictor.server.worker import Worker
from predictor.text.prompt import EncodedPrompt


class Script:
    """A channel that delivers these requests, and ends when the worker has nothing left to do."""

    def __init__(self, *requests):
        self._requests = list(requests)
        self.reports = []

    def receive(self, seconds):
        requests, self._requests = self._requests, []
        if seconds != 0 and not requests:
            raise EOFError
        return requests

    def send(self, report):
        self.reports.append(report)


class FailsAsTheCacheFills(Drafter):
    def propose(self, request, limit):
        if request.tokens[0] == 2 and len(request.tokens) == 33:
            raise RuntimeError("broken")
        return []


def test_a_request_that_fails_and_is_preempted_in_one_step(model):
    cache = {"block_size": 16, "total_max_length": 64, "kv_cache_memory": 64 * 512}
    arguments = PredictorArgument(
        model_name_or_path=model, num_threads=1, batch_size=2, speculate_method=FailsAsTheCacheFills, **cache
    )
    worker = Worker(arguments)
    assert worker.ready.total_blocks == 4
    settings = request_settings(arguments, {"max_length": 40, "ignore_eos": True})
    prompts = [EncodedPrompt([token] * 8, False) for token in (1, 2)]
    channel = Script(Submit(0, prompts, 1, settings, 0, [], False))
    with pytest.raises(EOFError):
        worker.run(channel)
    last = {update.key: update for report in channel.reports for update in report.updates}
    assert last[0].ending.token_count == 40
    assert "broken" in last[1].fault
    status = channel.reports[-1].status
    assert (status.waiting, status.used_blocks) == (0, 0)
