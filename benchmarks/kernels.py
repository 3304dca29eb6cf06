"""Measurements of the pass itself: prefill, long context, rows, batches and accuracy."""

import contextlib
import hashlib
import json
import statistics

from benchmarks import targets, workloads
from benchmarks.arena import GGML_PEERS, LLAMA_CPP, OURS, Arena, Side
from benchmarks.targets import Target
from benchmarks.worker import NotRunError
from predictor.evaluation.sides import in_turn

BARE = {"chat_template": "none"}
WINDOW = 512
TOKENS_A_TURN = 16


def _llama_cpp_sides(
    arena: Arena, context: int, ubatches: tuple[int, ...] = (512,), peers: tuple[str, ...] = (LLAMA_CPP,)
) -> list[Side]:
    return [
        Side(
            peer,
            f"flash attention {flash}, ubatch {ubatch}",
            {"flash_attention": flash == "on", "ubatch": ubatch, "context": context},
        )
        for flash in arena.options.flash_attention
        for ubatch in ubatches
        for peer in peers
        if peer in arena.options.peers
    ]


def measure_prefill(arena: Arena) -> None:
    length = arena.options.prefill_tokens
    rounds = [[arena.bare_prompt(length)]]
    sides = [Side(OURS, "", BARE), *_llama_cpp_sides(arena, length + 1, (512, 128), GGML_PEERS)]
    sides += [Side(peer, "", {}) for peer in arena.options.peers if peer not in GGML_PEERS]
    arena.race(arena.start(sides), rounds, 1, ignore_eos=True)  # warms up, and picks each engine's settings
    best = {side.engine: side for side in sorted(sides, key=lambda side: -side.total("first_s"))}
    sides = [side for side in sides if side is best[side.engine]]
    arena.race(sides, rounds * arena.options.repeats, 1, ignore_eos=True)
    speeds = [length / statistics.median(run["first_s"] for run in side.runs[1:]) for side in sides]
    for side, speed in zip(sides, speeds, strict=True):
        about = arena.worker(side.engine).about["description"]
        arena.report.figure(f"{side.name}, tokens/s", speed, ".0f", note=about * (side.engine != OURS))
    for side, speed in zip(sides[1:], speeds[1:], strict=True):
        target = (
            targets.prefill_over_llama_cpp(arena.model, arena.target_format)
            if side.engine == LLAMA_CPP
            else None
        )
        if (side.engine, arena.format) == ("ctranslate2", "int8"):
            target = targets.INT8_PREFILL_OVER_CTRANSLATE2
        arena.report.figure(f"{length} tokens, over {side.engine}", speeds[0] / speed, target=target)


def _measure_plain(arena: Arena, length: int) -> None:
    """Each side prefills once, and then they take turns at a few tokens each."""
    prompt, turns = arena.bare_prompt(length), 2 * arena.options.repeats
    sides = arena.start([Side(OURS, "", BARE), *_llama_cpp_sides(arena, length + turns * TOKENS_A_TURN + 1)])
    for side in list(sides):
        with arena.dropping(side, sides):
            arena.call(side, "hold", prompt=prompt)
    for index in range(turns):
        for side in [sides[turn] for turn in in_turn(len(sides), index)]:
            with arena.dropping(side, sides):
                side.runs.append({"decode_s": arena.call(side, "advance", tokens=TOKENS_A_TURN)})
                arena.report.record(side.name, side.runs[-1])
    speeds = [turns * TOKENS_A_TURN / side.total("decode_s") for side in sides]
    for side, speed in zip(sides, speeds, strict=True):
        arena.report.figure(f"{side.name}, tokens/s", speed, ".1f")
    if len(sides) > 1:
        target = targets.plain_over_llama_cpp(arena.model, arena.target_format)
        arena.report.figure(
            f"after {length} tokens, over llama_cpp", speeds[0] / max(speeds[1:]), ".2f", target
        )


def measure_short_context(arena: Arena) -> None:
    _measure_plain(arena, 128)


def measure_long_context(arena: Arena) -> None:
    _measure_plain(arena, arena.options.context_tokens)


def measure_rows(arena: Arena) -> None:
    report, format = arena.report, arena.target_format
    has_targets = arena.model == "1.7B" and format in targets.BANDWIDTH_SHARE
    run = arena.worker(OURS).call("row_costs")
    report.record(OURS, run)
    seconds = {int(rows): value for rows, value in run["seconds"].items()}
    size, bandwidth = run["bytes_per_pass"], run["bandwidth"]
    report.figure("read bandwidth, GB/s", bandwidth / 1e9, ".1f")
    target = Target(targets.BANDWIDTH_SHARE[format]) if has_targets else None
    report.figure(
        "share of it in one row", size / seconds[1] / bandwidth, ".0%", target, f"{seconds[1] * 1e3:.1f} ms"
    )
    for rows in list(seconds)[1:]:
        bound = targets.ROW_COSTS.get(rows, {}).get(format) if has_targets else None
        note = f"{seconds[rows] * 1e3:.1f} ms"
        target = Target(bound, at_most=True) if bound else None
        report.figure(f"cost of {rows} rows", seconds[rows] / seconds[1], target=target, note=note)


def measure_batch(arena: Arena) -> None:
    prompts, max_tokens = arena.chat_prompts(workloads.open_ended(8)), arena.options.max_tokens or 48
    one, eight = Side(OURS, "one", {}), Side(OURS, "eight", {"batch_size": 8, "prefill_chunk_size": 2**20})
    arena.start([one, eight])
    for index in range(arena.options.repeats):
        arena.race([one], [[prompts[index % 8]]], max_tokens, ignore_eos=True)
        arena.race([eight], [prompts], max_tokens, ignore_eos=True)
    for side in (one, eight):
        arena.report.figure(f"batch of {side.label}, tokens/s", side.speed, ".1f")
    target = targets.BATCH_OF_EIGHT if arena.format in ("bf16", "int8") else None
    arena.report.figure("eight over one", eight.speed / one.speed, target=target)


def measure_divergence(arena: Arena) -> None:
    report, ids = arena.report, arena.bare_prompt(arena.options.kl_tokens)["ids"]
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]
    shared = arena.shared_file(arena.format)
    digest = hashlib.sha256(
        json.dumps([arena.checkpoint.fingerprint(), shared, windows]).encode()
    ).hexdigest()
    path = arena.options.cache_folder.absolute() / f"{arena.model}-float32-{digest[:16]}.npy"
    if not path.exists():
        with contextlib.closing(arena.new_worker(OURS, "float32")) as reference:
            reference.call("save_logits", windows=windows, path=str(path))
    arguments = {"windows": windows, "reference_file": str(path)}
    ours = arena.worker(OURS).call("divergence", **arguments)
    bits = round(arena.worker(OURS).about["bits_per_weight"], 3)
    report.figure("ours, mean KL", ours, ".2e", note=f"{sum(len(w) - 1 for w in windows)} positions")
    sides, theirs = arena.start(_llama_cpp_sides(arena, WINDOW)), []
    for side in sides:
        try:
            theirs.append(arena.call(side, "divergence", **arguments))
            report.figure(f"{side.name}, mean KL", theirs[-1], ".2e")
        except NotRunError as error:
            report.not_run(side.name, error)
    target = None
    if theirs:
        report.figure("KL over llama_cpp's lowest", ours / min(theirs), target=targets.DIVERGENCE)
        theirs_bits = round(arena.worker(LLAMA_CPP).about["bits_per_weight"], 3)
        target = Target(theirs_bits * (targets.MEMORY_OVER_FILE if shared else 1), at_most=True)
    report.figure("bits a weight", bits, ".3f", target)
