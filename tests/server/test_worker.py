"""The engine's side of the server, without its process."""

import pytest

from predictor import Drafter, PredictorArgument
from predictor.arguments import request_settings
from predictor.engine.pipeline import Pipeline
from predictor.runtime.runner import ModelRunner
from predictor.server import worker as worker_module
from predictor.server.channel import Unframer, Unreadable, framed
from predictor.server.messages import Cancel, Submit
from predictor.server.worker import Worker
from predictor.text.prompt import EncodedPrompt
from tests.tiny_model import write_sliding_model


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
    worker = Worker(Pipeline(arguments))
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


def test_the_blocks_of_sliding_layers_are_counted_apart(tmp_path):
    model, used = write_sliding_model(tmp_path), []
    arguments = PredictorArgument(model_name_or_path=model, num_threads=1, kv_cache_memory=48 * 64 * 256)
    worker = Worker(Pipeline(arguments))
    assert (worker.ready.total_blocks, worker.ready.window_blocks, worker.ready.context) == (35, 13, 35 * 64)
    settings = request_settings(arguments, {"max_length": 3, "ignore_eos": True})
    channel = Script(Submit(0, [EncodedPrompt([1] * 1000, False)], 1, settings, 0, [], False))
    channel.send = lambda report: used.append((report.status.used_blocks, report.status.used_window_blocks))
    with pytest.raises(EOFError):
        worker.run(channel)
    assert used[-2:] == [(16, 2), (0, 0)]


def run_out_of_memory(*_):
    raise MemoryError


class TooLarge:
    def __reduce__(self):
        return run_out_of_memory, ()


def worker_for(model, **options):
    return Worker(
        Pipeline(PredictorArgument(model_name_or_path=model, num_threads=1, batch_size=2, **options))
    )


def submit(key, token=1, choices=1, prediction=()):
    settings = request_settings(PredictorArgument(), {"max_length": 5, "ignore_eos": True})
    return Submit(key, [EncodedPrompt([token] * 8, False)], choices, settings, 0, prediction, False)


def outcomes(worker, channel):
    """For each key, its fault, or else how many tokens it got."""
    with pytest.raises(EOFError):
        worker.run(channel)
    status = channel.reports[-1].status
    assert (status.slots, status.waiting, status.used_blocks) == ({}, 0, 0)
    last = {update.key: update for report in channel.reports for update in report.updates}
    return {key: update.fault or update.ending.token_count for key, update in last.items()}


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_message_that_cannot_be_read_costs_only_itself(step):
    data = framed(Cancel([1])) + framed(TooLarge(), range(3, 5)) + framed(Cancel([2]))
    unframer = Unframer()
    first, lost, last = (m for at in range(0, len(data), step) for m in unframer.feed(data[at : at + step]))
    assert (first, lost.keys, type(lost.error), last) == (Cancel([1]), range(3, 5), MemoryError, Cancel([2]))


def test_an_error_outside_a_step_fails_only_its_request(model, monkeypatch):
    monkeypatch.setattr(worker_module, "Prediction", run_out_of_memory)
    requests = (
        submit(0),
        submit(1, choices=2, prediction=[[1]]),
        Unreadable(range(3, 4), MemoryError()),
        submit(4),
    )
    ends = outcomes(worker_for(model), Script(*requests))
    assert (ends[0], ends[4]) == (5, 5)
    assert all("MemoryError" in ends[key] for key in (1, 2, 3))


def test_a_lost_report_fails_only_the_requests_in_it(model):
    class Lossy(Script):
        losses = 1

        def send(self, report):
            if self.losses and any(update.ending for update in report.updates):
                self.losses = 0
                raise MemoryError
            super().send(report)

    worker = worker_for(model, speculate_method="none")
    ends = outcomes(worker, Lossy(*(submit(key, token=key + 1) for key in range(3))))
    assert ends[0] == ends[1] != 5 == ends[2]


class Recording(Drafter):
    def __init__(self):
        self.references = []

    def start(self, request, is_isolated):
        self.references += request.references

    def propose(self, request, limit):
        return []

    def save(self):
        raise MemoryError


def test_a_shared_error_shows_no_request_anothers_text(model, monkeypatch):
    def fail(_, feeds):
        raise ValueError(f"no logits for {feeds[0].tokens[:2]}")

    monkeypatch.setattr(ModelRunner, "logits", fail)
    worker = worker_for(model)
    shared = outcomes(worker, Script(submit(0, token=42), submit(1)))
    assert ["42" in fault for fault in shared.values()] == [False, False]
    assert "[42, 42]" in outcomes(worker, Script(submit(2, token=42)))[2]


def test_a_failed_save_ends_nothing(model):
    worker_for(model, speculate_method=Recording).save()


def test_choices_get_the_very_same_prediction(model):
    drafter = Recording()
    outcomes(worker_for(model, speculate_method=drafter), Script(submit(0, choices=2, prediction=[[1, 2]])))
    first, second = drafter.references
    assert first is second
