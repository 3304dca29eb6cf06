"""Plain and speculative decoding on a workload."""

from typing import Any

from benchmarks import targets, workloads
from benchmarks.arena import GGML_PEERS, LLAMA_CPP, OURS, Arena, Prompt, Side
from benchmarks.targets import Target
from benchmarks.worker import NotRunError
from predictor.evaluation.text_metrics import is_loop

MAX_TOKENS = {"spec_bench": 192, "edits": 256, "no_repeats": 192}
NO_REPEATS = {"temperature": 1.5, "top_p": 1, "top_k": 0}  # hot enough that nothing can be foreseen
TUNING_TOKENS = 16


def _prompts(arena: Arena, workload: str) -> list[Prompt]:
    options = arena.options
    if workload == "no_repeats":
        return arena.chat_prompts(workloads.open_ended(options.prompts), **NO_REPEATS)
    if path := getattr(options, f"{workload}_file"):
        texts = workloads.from_file(path, options.prompts)
    elif workload == "edits":
        texts = workloads.edits(options.prompts)
    else:
        raise NotRunError("it needs prompts; give --spec_bench_file")
    return arena.chat_prompts(texts, temperature=options.temperature, top_p=options.top_p)


def _tuned(arena: Arena, peer: str) -> dict[str, Any]:
    """For llama.cpp and its fork, whether flash attention is faster, by a short race on other text."""
    if peer in GGML_PEERS and peer not in arena.tuned:
        sides = [
            Side(peer, f"tuning, flash attention {on}", {"flash_attention": on, "context": 512})
            for on in (True, False)
        ]
        prompt = arena.bare_prompt(256)
        times = []
        for side in sides:
            arena.call(side, "start", options=side.options)
            arena.call(side, "hold", prompt=prompt)
        for _ in range(3):
            times.append([arena.call(side, "advance", tokens=TUNING_TOKENS) for side in sides])
        best = [min(column) for column in zip(*times, strict=True)]
        arena.tuned[peer] = {"flash_attention": best[0] <= best[1]}
    return arena.tuned.get(peer, {})


def _peer_sides(arena: Arena, context: int, compared: bool) -> list[Side]:
    sides = []
    for peer in arena.options.peers:
        if peer == "ctranslate2":  # a peer for prefill only
            continue
        try:
            if not compared:
                raise NotRunError("peers run greedy, one request at a time")
            arena.worker(peer)
            options = _tuned(arena, peer) | {"context": context}
        except NotRunError as error:
            arena.report.not_run(peer, error)
            continue
        sides.append(Side(peer, "plain", options))
        sides += [Side(peer, f"lookup {n}", options | {"lookup": n}) for n in arena.options.lookup]
    return sides


def _kind(side: Side) -> str:
    if "draft=useless" in side.label:
        return "useless"
    method = side.label.split(",")[0]
    return f"{method} with a draft model" if "draft_model_name_or_path" in side.options else method


def _equal_answers(side: Side, plain: Side) -> int:
    """For us the log-probabilities count too, to the bit."""

    def outcomes(own: Side) -> list[Any]:
        logprobs = [each for run in own.runs for each in run.get("logprobs", [None])]
        return list(zip(own.answers, logprobs, strict=True))

    return sum(ours == theirs for ours, theirs in zip(outcomes(side), outcomes(plain), strict=True))


def measure_workload(arena: Arena, workload: str) -> None:
    options, report = arena.options, arena.report
    prompts, size = _prompts(arena, workload), options.batch_size
    max_tokens = options.max_tokens or MAX_TOKENS[workload]
    # A batch is prefilled in one pass, so that all the time after it is decoding.
    batching = {"batch_size": size, "prefill_chunk_size": 2**20} if size > 1 else {}
    plain = Side(OURS, "plain", batching)
    sides = [plain, *(Side(OURS, m, batching | arena.method_options(m)) for m in options.methods)]
    is_greedy = workload != "no_repeats" and not options.temperature
    sides += _peer_sides(arena, max(len(p["ids"]) for p in prompts) + max_tokens, is_greedy and size == 1)
    rounds = [prompts[start : start + size] for start in range(0, len(prompts), size)]
    arena.race(arena.start(sides), rounds, max_tokens)

    plains = {side.engine: side for side in sides if side.label == "plain"}
    for side in sides:
        notes = [f"{sum(map(len, side.answers))} tokens", f"{sum(map(is_loop, side.answers))} loops"]
        if side.engine == OURS:
            notes.append(f"{side.tokens_per_step:.2f} tokens a step")
        elif side.label != "plain" and side.engine in plains:
            notes.append(f"{_equal_answers(side, plains[side.engine])}/{len(prompts)} equal its plain")
        elif "flash_attention" in side.options:
            notes.append(f"flash attention {side.options['flash_attention']}")
        report.figure(f"{side.name}, tokens/s", side.speed, ".1f", note=", ".join(notes))
    if LLAMA_CPP in plains:
        target = targets.plain_over_llama_cpp(arena.model, arena.target_format)
        report.figure("plain over llama_cpp", plain.speed / plains[LLAMA_CPP].speed, target=target)
    peers = [side for side in sides if side.engine != OURS]
    for side in sides[1 : len(sides) - len(peers)]:
        _report_method(arena, workload, side, plain, max(peers, key=lambda peer: peer.speed, default=None))


def _report_method(arena: Arena, workload: str, side: Side, plain: Side, fastest: Side | None) -> None:
    report, key = arena.report, (arena.model, arena.target_format, _kind(side), workload)
    target = targets.over_own_plain(key, arena.options.temperature, arena.options.batch_size)
    report.figure(f"{side.label} over our plain", side.speed / plain.speed, target=target)
    if fastest is not None:
        target = targets.over_fastest_peer(key, arena.worker(OURS).about["kernels"])
        ratio = side.speed / fastest.speed
        report.figure(f"{side.label} over the fastest peer", ratio, target=target, note=fastest.name)
    equal = _equal_answers(side, plain)
    report.figure(f"{side.label}, answers equal to plain", equal, ".0f", Target(len(plain.answers)))
    target = None if "draft_model_name_or_path" in side.options else targets.DRAFTING_SHARE
    share = side.total("drafting_s") / side.total("decode_s")
    report.figure(f"{side.label}, time spent drafting", share, ".1%", target)


def measure_reference(arena: Arena) -> None:
    """Tokens a step with the plain answer as the reference, whole and edited, against having none."""
    prompts, max_tokens = _prompts(arena, "spec_bench"), arena.options.max_tokens or MAX_TOKENS["spec_bench"]
    for method in arena.options.methods:
        options = arena.method_options(method)
        without = Side(OURS, f"{method}, no reference", options)
        arena.race(arena.start([without]), [[prompt] for prompt in prompts], max_tokens)
        arena.report.figure(f"{without.label}, tokens a step", without.tokens_per_step)
        for kind, change in (("correct", str), ("edited", workloads.lightly_edited)):
            side = Side(OURS, f"{method}, {kind} reference", options)
            rounds = [
                [prompt | {"settings": prompt["settings"] | {"reference": change(run["texts"][0])}}]
                for prompt, run in zip(prompts, without.runs, strict=True)
            ]
            arena.race(arena.start([side]), rounds, max_tokens)
            gain = side.tokens_per_step / without.tokens_per_step
            arena.report.figure(f"{side.label} over none", gain, target=targets.REFERENCE)
