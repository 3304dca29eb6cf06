"""Quick steps share a report. The clock is the test's own."""

import pytest

from predictor.server import outbox
from tests.server.test_worker import Script, outcomes, submit, worker_for


def sizes_of(channel):
    return [len(report.updates) for report in channel.reports]


@pytest.mark.parametrize(
    ("step_share", "sizes"), [(0, [1, 4]), (0.4, [1, 3, 1]), (0.6, [1, 2, 2]), (1.1, [1] * 5)]
)
def test_only_the_middle_of_an_answer_waits_and_each_step_keeps_its_update(
    model, monkeypatch, step_share, sizes
):
    ticks = iter(range(100))
    monkeypatch.setattr(
        outbox, "monotonic", lambda: next(ticks) * step_share * outbox.SECONDS_BETWEEN_REPORTS
    )
    channel = Script(submit(0))
    assert outcomes(worker_for(model, speculate_method="none"), channel) == {0: 5}
    assert sizes_of(channel) == sizes
    assert [len(update.tokens) for report in channel.reports for update in report.updates] == [1] * 5


def test_nothing_waits_while_a_prompt_is_read(model, monkeypatch):
    monkeypatch.setattr(outbox, "monotonic", lambda: 0)
    long = submit(1)
    long.prompts[0].token_ids.extend([2] * 200)
    channel = Script(submit(0), long)
    outcomes(worker_for(model, speculate_method="none", prefill_chunk_size=16), channel)
    assert sizes_of(channel)[:5] == [1] * 5


def test_an_answer_whose_held_tokens_are_lost_fails_even_if_it_was_just_preempted(model, monkeypatch):
    class Lossy(Script):
        losses = 1

        def send(self, report):
            if self.losses and report.status.waiting:
                self.losses = 0
                raise MemoryError
            super().send(report)

    monkeypatch.setattr(outbox, "monotonic", lambda: 0)
    cache = {"block_size": 16, "total_max_length": 64, "kv_cache_memory": 64 * 512}
    requests = [submit(key, token=key + 1) for key in range(2)]
    for request in requests:
        request.settings.max_length = 40
    ends = outcomes(worker_for(model, speculate_method="none", **cache), Lossy(*requests))
    assert ends[0] == ends[1] != 40
