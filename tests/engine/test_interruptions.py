"""Faults, Ctrl-C, threads and forks lose no other request's work, and leave the engine whole."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import predictor as package
from predictor import Drafter, PredictorError
from predictor.evaluation.internals import engine_of, submit
from tests.internals import block_bytes, is_idle
from tests.scripted import PROMPTS, answers, load

PACKAGE = os.path.dirname(package.__file__) + os.sep
LETTERS = {"logit_bias": dict.fromkeys(b"abcdef", 100), "seed": 0}


class Allergic(Drafter):
    def propose(self, request, limit):
        if request.tokens[0] == ord("!"):
            raise ValueError("sneeze")
        return []


def test_the_other_results_reach_the_caller(tiny_model):
    results = load(tiny_model, Allergic, batch_size=4, max_length=3, **LETTERS).generate(
        ["a"] * 9 + ["!", "b"]
    )
    assert [result.finish_reason for result in results] == ["length"] * 9 + ["error", "length"]
    assert "sneeze" in results[9].error


@pytest.mark.parametrize(
    ("part", "method"), [("scheduler", "reserve"), ("runner", "logits"), ("sampler", "rows")]
)
def test_any_exception_fails_only_the_running_requests(tiny_model, monkeypatch, part, method):
    predictor = load(tiny_model, **LETTERS)
    expected, owner = predictor.generate(PROMPTS[:2]), getattr(engine_of(predictor), part)

    def fail_once(*arguments, **keywords):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(owner, method, fail_once)
    first, second = predictor.generate(PROMPTS[:2])
    assert first.error.startswith("the engine failed with MemoryError(); lower batch_size")
    assert answers([second]) == answers(expected[1:])
    assert is_idle(predictor)


def interrupted_at(line, work):
    """Raises KeyboardInterrupt at that line of ours. Returns how many ran."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        if event == "line" and (count := count + 1) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaks_no_block(tiny_model):
    memory, prompts = 4 * block_bytes(load(tiny_model)), ["a" * 20, "a" * 18 + "b", "c" * 30]
    options = {"kv_cache_memory": memory, "cache_prompt": True, "batch_size": 2, "max_length": 4}
    predictor = load(tiny_model, "auto", speculate_draft_policy="fixed", **options, **LETTERS)
    expected, engine = answers(predictor.generate(["z" * 59, *prompts])), engine_of(predictor)
    lines = interrupted_at(0, lambda: predictor.predict(prompts))
    for line in random.Random(0).sample(range(1, lines), 250):
        interrupted_at(line, lambda: predictor.predict(prompts))
        filling = submit(predictor, "z" * 59, {})  # it needs every block
        for _ in range(30):
            engine.step()
        assert answers([filling.result]) == expected[:1], line
        assert is_idle(predictor), line
    assert answers(predictor.generate(["z" * 59, *prompts])) == expected


def test_a_stream_outlives_ctrl_c_in_another_call(tiny_model, monkeypatch):
    predictor = load(tiny_model, batch_size=2, **LETTERS)
    expected, stream = predictor.predict(["x"])[0], predictor.stream_predict("x")
    first = next(stream)
    monkeypatch.setattr(
        engine_of(predictor).runner, "logits", lambda feeds: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        predictor.predict(["y"])
    monkeypatch.undo()
    assert first + "".join(stream) == expected


def test_a_stream_gets_the_pieces_of_another_threads_last_step(tiny_model):
    """The other thread's step comes at each line of the reader in turn."""
    predictor = load(tiny_model, max_length=2, **LETTERS)
    expected, before = predictor.predict(["x"])[0], sys.gettrace()
    for moment in range(1, 12):
        stream, lines = predictor.stream_predict("x"), iter(range(moment, -99, -1))
        first = next(stream)

        def trace(frame, event, _, lines=lines):
            if event == "line" and not next(lines):
                engine_of(predictor).step()
            return trace if frame.f_code.co_filename.endswith(f"{os.sep}predictor.py") else None

        sys.settrace(trace)
        try:
            rest = "".join(stream)
        finally:
            sys.settrace(before)
        assert first + rest == expected


@pytest.fixture
def in_a_step(tiny_model):
    """A predictor, and a stream that another thread is reading and is in the middle of a step for."""
    predictor, is_inside, may_go_on = load(tiny_model, **LETTERS), threading.Event(), threading.Event()
    stream = predictor.stream_predict("x", max_length=400)
    engine_of(predictor).listeners.append(lambda *_: is_inside.set() or may_go_on.wait(0.05))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        assert is_inside.wait(30)
        yield predictor, stream, reading
        may_go_on.set()


def test_another_thread_may_close_a_stream(in_a_step):
    predictor, stream, reading = in_a_step
    stream.close()
    assert len(reading.result(30)) < 400
    assert is_idle(predictor)
    with pytest.raises(PredictorError, match="has not ended"):
        _ = stream.result


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_a_step_works(in_a_step):
    predictor, _, _ = in_a_step
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(len(predictor.predict(["y"], max_length=3)[0]))
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
