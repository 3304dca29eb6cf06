"""The server's speed targets. Each figure is the median ratio of sides that alternate in one run.

python -m benchmarks.server.speed
"""

import argparse
import logging
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import count

from benchmarks.server.process import ServerProcess
from predictor import PredictorArgument, create_predictor

TOPICS = ["rivers", "bread", "chess", "volcanoes", "bicycles", "bees", "glass", "maps", "clocks", "tea"]
FLOOD_CONNECTIONS = 8
FLOOD_BODY = b'{"content": "%b"}' % (b"The quick brown fox jumps over the lazy dog. " * 40)
SALT = {"cache_salt": "speed"}  # without a scope, only a whole prompt would be reused
PLAIN = {"speculate_max_draft_token_num": 0}


def prompt(number):
    return f"Tell me about {TOPICS[number % len(TOPICS)]}."


def flood(port, has_begun, should_stop, calls):
    def call_on(_):
        connection = HTTPConnection("127.0.0.1", port)
        while not should_stop.is_set():
            connection.request("POST", "/tokenize", FLOOD_BODY)
            response = connection.getresponse()
            response.read()
            if response.status != 200:
                raise RuntimeError(f"/tokenize answered {response.status}")
            with calls.get_lock():
                calls.value += 1
            has_begun.set()

    with ThreadPoolExecutor(FLOOD_CONNECTIONS) as pool:
        list(pool.map(call_on, range(FLOOD_CONNECTIONS)))


class Sides:
    """Each method returns a speed: tokens a second with the prompt's time included, or prompts a second."""

    def __init__(self, server, predictor, tokens, prefix):
        self._server, self._predictor, self._tokens, self._prefix = server, predictor, tokens, prefix
        self._fresh = count(3)
        self.flood_rates = []

    def api(self, number, **settings):
        started = time.perf_counter()
        fixed = {"max_length": self._tokens, "temperature": 0, "ignore_eos": True}
        for _ in self._predictor.stream_predict(prompt(number), **fixed, **settings):
            pass
        return self._tokens / (time.perf_counter() - started)

    def stream(self, number, cache_prompt=False, **settings):
        started = time.perf_counter()
        *_, last = self._server.client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": prompt(number)}],
            max_tokens=self._tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "cache_prompt": cache_prompt, **settings},
        )
        return last.usage.completion_tokens / (time.perf_counter() - started)

    def eight_streams(self, number):
        started = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: self.stream(n, cache_prompt=True), range(number, number + 8)))
        return 8 * self._tokens / (time.perf_counter() - started)

    def flooded_stream(self, number):
        with self._flooded():
            return self.stream(number)

    def first_tokens(self):
        """With a prefix that the cache lacks, then with the same one before a different ending."""
        words = self._server.json("/tokenize", {"content": " ".join(TOPICS * self._prefix)})["tokens"]
        prefix, speeds = [next(self._fresh), *words[: self._prefix - 1]], []
        for ending in (words[:8], words[3:11]):
            started = time.perf_counter()
            self._server.json("/v1/completions", {"prompt": prefix + ending, "max_tokens": 1} | SALT)
            speeds.append(1 / (time.perf_counter() - started))
        return speeds

    @contextmanager
    def _flooded(self):
        """From another process, so that the flood does not share the timed client's GIL."""
        spawn = multiprocessing.get_context("spawn")
        has_begun, should_stop, calls = spawn.Event(), spawn.Event(), spawn.Value("q")
        process = spawn.Process(target=flood, args=(self._server.port, has_begun, should_stop, calls))
        process.start()
        try:
            has_begun.wait(60)
            started, before = time.perf_counter(), calls.value
            yield
            self.flood_rates.append((calls.value - before) / (time.perf_counter() - started))
        finally:
            should_stop.set()
            process.join()
        if process.exitcode:
            raise RuntimeError("the flood failed")


def measure(sides, rounds):
    """For each target: its name, the least ratio that meets it, and each round's two speeds."""

    def pairs(side, base, repeats=1):
        speeds = []
        for number in range(rounds * repeats):
            order = (side, base) if number % 2 else (base, side)
            speed = {run: run(number) for run in order}
            speeds.append((speed[side], speed[base]))
        return speeds

    def plain_stream(number):
        return sides.stream(number, cache_prompt=True, **PLAIN)

    for warm_up in (sides.api, sides.stream, sides.eight_streams):  # the policy learns what rows cost
        warm_up(0)
    yield "one stream / Python API", 0.95, pairs(sides.stream, sides.api, repeats=2)
    plain = pairs(lambda n: sides.stream(n, **PLAIN), lambda n: sides.api(n, **PLAIN))
    yield "one plain stream / plain Python API", 0.95, plain
    yield "one stream under a /tokenize flood / Python API", 0.4, pairs(sides.flooded_stream, sides.api)
    yield "eight streams / one plain stream", 3.5, pairs(sides.eight_streams, plain_stream)
    yield "first token, cached prefix / uncached", 10, [sides.first_tokens()[::-1] for _ in range(rounds)]


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quant_type", default="")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    parser.add_argument("--prefix", type=int, default=1000, help="tokens")
    options = parser.parse_args(words)
    # Without a memory, an answer that was given before is no easier to draft.
    shared = {"num_threads": options.threads, "draft_memory": "none", "quant_type": options.quant_type}
    flags = [word for name, value in shared.items() for word in (f"--{name}", value)]
    logging.disable(logging.INFO)  # importing Paddle would have the client log each request
    are_met = []
    with ServerProcess(options.model, "--batch_size", 8, *flags) as server:
        predictor = create_predictor(PredictorArgument(model_name_or_path=options.model, **shared))
        print(predictor.describe())
        sides = Sides(server.ready(), predictor, options.tokens, options.prefix)
        for name, target, speeds in measure(sides, options.rounds):
            ratios = sorted(side / base for side, base in speeds)
            ratio = statistics.median(ratios)
            side, base = map(statistics.median, zip(*speeds, strict=True))
            are_met.append(ratio >= target)
            print(
                f"{'ok' if are_met[-1] else 'MISS':<4}  {name}: {ratio:.2f}x, target {target}x "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f}; {side:.1f} and {base:.1f} a second)",
                flush=True,
            )
    print(f"The flood made {statistics.median(sides.flood_rates):.0f} calls a second")
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
