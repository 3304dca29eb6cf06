"""python -m benchmarks.extraction: JSON under a schema, beside our plain decoding and llama-server."""

import argparse
import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from collections import Counter, defaultdict

import jsonschema

from benchmarks.records import extractions
from benchmarks.server.process import wait_until
from predictor import PredictorArgument
from predictor.engine import speculation
from predictor.evaluation.internals import SharedModels, tokenizer_of
from predictor.grammar.constraint import Constraint

LONGEST = 256
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def llama_server(program, gguf, threads):
    """Gives a function from a prompt's tokens and a schema to the text, the tokens and the decoding time."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", threads, "-c", 2048, "-np", 1]

    def post(body):
        with _LOOPBACK.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            return json.load(reply)

    def is_up():
        if process.poll() is not None:
            raise RuntimeError(f"{program} ended")
        with contextlib.suppress(OSError):
            return post({"prompt": "a", "n_predict": 1})

    def answer(tokens, schema):
        reply = post({"prompt": tokens, "json_schema": schema, "temperature": 0, "n_predict": LONGEST})
        return reply["content"], reply["timings"]["predicted_n"], reply["timings"]["predicted_ms"] / 1000

    with subprocess.Popen(
        [program, *map(str, flags)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(is_up)
            yield answer
        finally:
            process.terminate()


def time_calls(owner, names, seconds):
    for name in names:

        def timed(*arguments, _call=getattr(owner, name), _name=name):  # noqa: B008
            started = time.perf_counter()
            try:
                return _call(*arguments)
            finally:
                seconds[_name] += time.perf_counter() - started

        setattr(owner, name, timed)


def compare(sides, llama, options):
    totals, grammar_seconds = defaultdict(Counter), Counter()
    time_calls(Constraint, ["masks", "commit", "allowed_count"], grammar_seconds)
    time_calls(speculation, ["fitted"], grammar_seconds)
    for prompt, schema in extractions(options.schemas, 1, options.seed):
        texts = set()
        for name, predictor in sides.items():
            grammar_seconds.clear()
            started = time.perf_counter()
            (result,) = predictor.generate([prompt], json_schema=schema)
            texts.add(result.text)
            totals[name].update(
                tokens=len(result.token_ids) - 1, seconds=result.stats.decode_s, steps=result.stats.steps - 1
            )
            totals[name].update(
                masks=grammar_seconds.total() - grammar_seconds["fitted"],
                fitting=grammar_seconds["fitted"],
                whole=time.perf_counter() - started,
            )
        assert len(texts) == 1, texts
        if llama:
            started = time.perf_counter()
            _, count, seconds = llama(tokenizer_of(predictor).encode_prompt(prompt).token_ids, schema)
            totals["llama.cpp"].update(
                tokens=count - 1, seconds=seconds, steps=count - 1, whole=time.perf_counter() - started
            )
    best = totals["default"]["tokens"] / totals["default"]["seconds"]
    for name, own in totals.items():
        rate, share = own["tokens"] / own["seconds"], own["masks"] / own["seconds"]
        fitting = own["fitting"] / own["seconds"]
        print(
            f"{name}: {rate:.1f} tokens/s, of which the default is {best / rate:.2f} times; "
            f"{own['tokens'] / own['steps']:.2f} tokens a step; "
            f"{own['whole'] / options.schemas:.2f} s an answer, "
            f"with prefill"
            + (f"; masks take {share:.1%} of decoding, and fitting drafts {fitting:.1%}" if share else "")
        )


def validate(predictor, options):
    prompts, schemas = zip(*extractions(options.schemas, options.validate, options.seed + 1), strict=True)
    each = [{"json_schema": schema, "temperature": index % 2} for index, schema in enumerate(schemas)]
    endings = Counter()
    for result, schema in zip(predictor.generate(prompts, each), schemas, strict=True):
        if result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())
        endings[result.finish_reason] += 1
    print(f"Every answer that ended by stop is valid: {dict(endings)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quant_type", default="")
    parser.add_argument("--gguf", help="the same model, for llama-server")
    parser.add_argument("--llama_server", default="llama-server")
    parser.add_argument("--schemas", type=int, default=25, help="one text of each is timed")
    parser.add_argument(
        "--validate", type=int, default=0, help="then so many of each are validated, half sampled"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    options, models = parser.parse_args(), SharedModels()
    shared = {
        "model_name_or_path": options.model,
        "quant_type": options.quant_type,
        "num_threads": options.threads,
    }
    shared |= {"temperature": 0, "max_length": LONGEST, "seed": 0}
    sides = {
        name: models.fresh(PredictorArgument(**shared, speculate_method=method))
        for name, method in (("plain", "none"), ("default", None))
    }
    peer = (
        llama_server(options.llama_server, options.gguf, options.threads)
        if options.gguf
        else contextlib.nullcontext()
    )
    with peer as llama:
        compare(sides, llama, options)
    if options.validate:
        validate(models.fresh(PredictorArgument(**shared, batch_size=4)), options)


if __name__ == "__main__":
    main()
