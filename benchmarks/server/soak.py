"""Many clients at once mix streams, seeds, scopes, bad input and disconnects.

Other flags go to the server.

python -m benchmarks.server.soak --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from benchmarks.server.leaks import WatchedServer, stays_level
from benchmarks.server.process import events_of
from predictor.drafters.auto import MOST_SCOPES

# The context bounds the KV cache, so that it is full, and has stopped growing, before memory is compared.
FLAGS = ("--batch_size", 8, "--total_max_length", 256, "--block_size", 16)
STRETCHES = 10  # memory is read after each but the first, which warms up
WORDS = "the cat sat on a mat and one two three héllo 世界 def return".split()  # noqa: SIM905
# The engine keeps each token's bytes from its first use. New tokens without end would pass for a leak.
FEW_TOKENS = {"logit_bias": dict.fromkeys(range(100, 164), 100)}
BAD = [
    (b'{"prompt": "cut', 400),
    (b"[" * 5000, 400),
    ({"prompt": "a", "temperature": -1}, 400),
    ({"prompt": "a", "grammar": "root ::= x"}, 400),
    ({"prompt": "a", "speculate_verify_strategy": "mine.py:Mine"}, 400),
    ({"prompt": [10**9]}, 400),
    ({"prompt": "a b " * 5000}, 400),
    (b" " * (9 << 20), 413),
]


def repeatable_request(rng):
    """A route and a body that is seeded or greedy."""
    opening = rng.choice(["", "Repeat after me, word for word: ", "Here is a list of words. "])
    text = opening + " ".join(rng.choices(WORDS, k=rng.randint(1, 16)))
    path = rng.choice(["/completion", "/v1/completions", "/v1/chat/completions"])
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    body["max_tokens"] = rng.randint(1, 24)
    body |= rng.choice([{"temperature": 0}, {"seed": rng.randrange(1000)}])
    for extra in (
        {"n": 2},
        {"stop": ["e "]},
        {"frequency_penalty": 0.5},
        {"speculative.n_max": rng.choice([0, 2, 8])},
        {"speculate_verify_strategy": rng.choice(["top1", "topp_window", "rejection"])},
        {"prediction": {"type": "content", "content": text}},
    ):
        if rng.random() < 0.2:
            body |= extra
    return path, body


def texts_of(data, is_streamed):
    """Each choice's text, from the reply of any route. An error's message stands in for them."""
    replies = events_of(data) if is_streamed else json.loads(data)
    texts = {}
    for reply in replies if isinstance(replies, list) else [replies]:
        if "error" in reply:
            return reply["error"]["message"]
        for choice in reply.get("choices", [reply]):
            holder = choice.get("message") or choice.get("delta") or choice
            piece = holder.get("content") or holder.get("text") or ""
            texts[choice["index"]] = texts.get(choice["index"], "") + piece
    return texts


def act(server, known, salts, rng):
    """One client's request. Returns what kind it was, and whether it went as it should."""
    kind = rng.choices(["whole", "stream", "unseeded", "bad", "disconnect"], [30, 30, 10, 15, 15])[0]
    path, body, solo = rng.choice(known)
    scope = {"cache_salt": rng.choice(salts), "cache_prompt": rng.random() < 0.9}
    body = body | scope
    if kind == "bad":
        body, status = rng.choice(BAD)
        return kind, server.fetch("/completion", body).status == status
    if kind == "disconnect":
        is_streamed = rng.random() < 0.5
        endless = body | FEW_TOKENS | {"max_tokens": 200, "ignore_eos": True, "stream": is_streamed}
        with closing(server.send(path, endless)) as connection:
            if is_streamed:
                with connection.getresponse() as response:
                    return kind, response.status == 200 and response.readline().startswith(b"data: ")
            time.sleep(rng.random() / 20)
        return kind, True
    if kind == "unseeded":
        # Different text each time, so that whatever is remembered of requests has the chance to pile up.
        fresh = {"prompt": " ".join(rng.choices(WORDS, k=16)), "max_tokens": 16} | FEW_TOKENS
        return kind, server.fetch("/v1/completions", fresh | scope).status == 200
    response = server.fetch(path, body | {"stream": kind == "stream"})
    return kind, response.status == 200 and texts_of(response.data, kind == "stream") == solo


def level(server, stretch):
    """Brings the caches to the same state before each reading, since their filling would pass for a leak.

    Like requests in new scopes push out the cached text and the draft memories, which must free all they had.
    """
    for number in range(MOST_SCOPES):
        salt = f"level {stretch} {number}"
        server.json("/completion", {"prompt": [1] * 64, "n_predict": 1, "temperature": 0, "cache_salt": salt})
    return server.settled()


def soak(server, clients, requests):
    """Each clause, with whether it held and what was seen."""
    rng, known = random.Random(0), []
    for _ in range(max(requests // 20, 10)):
        path, body = repeatable_request(rng)
        solo = json.dumps(server.json(path, body | {"cache_prompt": False}))
        known.append((path, body, texts_of(solo, is_streamed=False)))
    outcomes, sizes = Counter(), []
    with ThreadPoolExecutor(clients) as pool:
        for stretch in range(STRETCHES):
            salts = [None, None, *(f"{stretch} {number}" for number in range(4))]
            rngs = map(random.Random, range(stretch, requests, STRETCHES))
            outcomes.update(pool.map(partial(act, server, known, salts), rngs))
            server.settled()
            metrics = level(server, stretch)
            sizes.append(server.sizes())

    def tally(*kinds):
        right, wrong = (sum(outcomes[kind, went] for kind in kinds) for went in (True, False))
        return right > 0 and not wrong, f"{right} of {right + wrong}"

    failures = sum(count for name, count in metrics.items() if name.startswith("responses_total:5"))
    failures += server.log.count("Traceback") + server.log.count(" failed: ")  # also those within a stream
    blocks = metrics["kv_cache_used_blocks"]
    return {
        "no 5xx": (not failures, f"{failures:.0f} failures"),
        "no leaked block": (not blocks, f"{blocks:.0f} of {metrics['kv_cache_blocks']:.0f} in use"),
        **{
            f"no growth in {name} memory": stays_level(
                [size[name] for size in sizes[1:]], requests / STRETCHES
            )
            for name in sizes[0]
        },
        "seeded and greedy answers equal their solo runs": tally("whole", "stream"),
        "bad input is refused": tally("bad"),
        "unseeded and abandoned requests are served": tally("unseeded", "disconnect"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2000)
    options, flags = parser.parse_known_args()
    with WatchedServer(options.model, *FLAGS, *flags) as server:
        clauses = soak(server.ready(), options.clients, options.requests)
        metrics = server.metrics()
    for clause, (held, seen) in clauses.items():
        print(f"{'ok' if held else 'FAIL':<4}  {clause}: {seen}")
    totals = (f"{metrics[f'{name}_tokens_total']:.0f} {name}" for name in ("prompt", "cached", "generated"))
    print(f"Tokens: {', '.join(totals)}")
    return 0 if all(held for held, _ in clauses.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
