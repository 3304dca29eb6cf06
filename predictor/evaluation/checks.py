"""The checks of `predictor check`, in order."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from predictor.arguments import GenerationSettings, PredictorArgument, request_settings
from predictor.drafters.base import Drafter
from predictor.engine.generation import Generation
from predictor.errors import PredictorError
from predictor.evaluation.finding import Finding
from predictor.evaluation.internals import SharedModels, engine_of, tokenizer_of
from predictor.evaluation.row_check import CHAIN, ROUNDING, TREE, check_rows
from predictor.evaluation.sequence_check import NEUTRAL, check_sequences
from predictor.evaluation.sides import plain_arguments
from predictor.evaluation.verifier_check import blamed, check_verifier
from predictor.options.layering import SAMPLING_SETTINGS
from predictor.predictor import Predictor
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request
from predictor.verifiers.base import Verifier
from predictor.verifiers.exact import Exact

SCRIPTED_DEPTH = 4
# Without filters a row keeps several likely tokens, however sharp the user's own settings are.
UNFILTERED: dict[str, Any] = SAMPLING_SETTINGS | {"temperature": 1.0}


class _Scripted(Drafter):
    """Knows the answer. Its drafts are right for 4, 3, 2, 1 and then 0 tokens, round and round."""

    def __init__(self, answer: Sequence[int], vocabulary: int, with_decoys: bool) -> None:
        self._answer, self._vocabulary, self._with_decoys = answer, vocabulary, with_decoys
        self._drafts = 0

    def propose(self, request: Request, limit: int) -> Draft:
        right = SCRIPTED_DEPTH - self._drafts % (SCRIPTED_DEPTH + 1)
        self._drafts += 1
        tokens: list[int] = []
        parents: list[int] = []
        parent = ROOT
        for depth, token in enumerate(self._answer[request.output_length :][:SCRIPTED_DEPTH]):
            siblings = [token + 2] * self._with_decoys + [token + (depth >= right)]
            tokens += [sibling % self._vocabulary for sibling in siblings]
            parents += [parent] * len(siblings)
            parent = len(tokens) - 1
        return Draft(tokens, parents)


class Checks:
    def __init__(self, values: Mapping[str, Any], prompt: str) -> None:
        """`values` are fields of `PredictorArgument`. The model is loaded once, for all the checks."""
        self._values, self._prompt, self._models = dict(values), prompt, SharedModels()
        self._arguments = PredictorArgument(**values)
        self.predictor = self._models.fresh(self._arguments)
        self._engine = engine_of(self.predictor)
        self._plain = self._models.fresh(plain_arguments(values))
        encoded = tokenizer_of(self._plain).encode_prompt(prompt, self._arguments.src_length)
        self._prompt_tokens = list(encoded.token_ids)

    def run(self) -> Iterator[tuple[str, Finding]]:
        runner, arguments = self._engine.runner, self._arguments
        ops = f"{runner.ops.name}, {runner.ops.threads} thread{'s' * (runner.ops.threads > 1)}"
        if runner.ops.is_batch_invariant:
            yield "ops", Finding("ok", f"custom ops, instruction set {ops}")
        else:
            yield "ops", Finding("FAIL", f"{ops}; the custom ops are not in use, so install them again")
        yield "rows of a chain", check_rows(runner, self._prompt_tokens, CHAIN)
        yield "rows of a tree", check_rows(runner, self._prompt_tokens, TREE)

        shared: dict[str, Any] = {"ignore_eos": True, "seed": arguments.seed or 0}
        greedy = shared | {"decode_strategy": "greedy_search"}
        seeded = shared | {"decode_strategy": "sampling", "temperature": arguments.temperature or 1.0}
        answers = {}
        for mode, settings in {"greedy": greedy, "seeded": seeded}.items():
            answers[mode] = plain = self._answer(self._plain, settings)
            yield f"{mode} text, scripted drafts", self._check_scripted(settings, plain)
            yield f"{mode} text, the drafter's drafts", self._check_drafter(settings, plain)

        tokens = self._prompt_tokens + answers["greedy"].token_ids[: _most_open(answers["greedy"])]
        for mode, settings in {
            "greedy": greedy,
            # Counts are held against one row, which XTC's coin would change from seed to seed.
            "sampling": seeded | {"xtc_probability": math.ceil(arguments.xtc_probability)},
            "unfiltered": seeded | UNFILTERED,
        }.items():
            own = request_settings(arguments, settings)
            request = Request(tokens, len(self._prompt_tokens), own, arguments.seed or 0)
            verifier = self._engine.speculation.verifier_for(own)
            yield (
                f"verifier {type(verifier).__name__}, {mode}",
                check_verifier(self._engine, verifier, request),
            )

        own = request_settings(arguments, seeded | UNFILTERED | NEUTRAL)
        verifier = self._engine.speculation.verifier_for(own)
        if not verifier.lossy and not _matches_plain(verifier, own):  # else the texts above were the test
            request = Request(tokens, len(self._prompt_tokens), own, arguments.seed or 0)
            yield (
                f"verifier {type(verifier).__name__}, whole sequences",
                check_sequences(self._engine, verifier, request),
            )

    def _check_scripted(self, settings: Mapping[str, Any], plain: Generation) -> Finding:
        verifier = self._matching_verifier(settings)
        model = self._engine.runner.model
        with_decoys = verifier.takes_trees and model.takes_trees
        drafter = _Scripted(plain.token_ids, model.config.vocab_size, with_decoys)
        arguments = plain_arguments(self._values)
        arguments.speculate_method, arguments.speculate_verify_strategy = drafter, verifier
        return _compare(
            self._answer(self._models.fresh(arguments), settings), plain, verifier, model.is_batch_invariant
        )

    def _check_drafter(self, settings: Mapping[str, Any], plain: Generation) -> Finding:
        if self._engine.speculation.drafter is None:
            return Finding("skip", "speculation is off")
        verifier, speculation = self._matching_verifier(settings), self._engine.speculation
        usual, own = speculation.verifier_for, request_settings(self._arguments, settings)
        settings = {
            **settings,
            "reference": plain.text,
        }  # so that a drafter that copies has something to find
        if not _matches_plain(usual(own), own):
            self._answer(self.predictor, settings)  # the user's own plug-ins must at least run together
        speculation.verifier_for = lambda _: verifier
        try:
            result = self._answer(self.predictor, settings)
        finally:
            speculation.verifier_for = usual
        return _compare(result, plain, verifier, self._engine.runner.model.is_batch_invariant)

    def _matching_verifier(self, settings: Mapping[str, Any]) -> Verifier:
        """The user's verifier where it promises the plain text, and otherwise `exact`."""
        own = request_settings(self._arguments, settings)
        verifier = self._engine.speculation.verifier_for(own)
        return verifier if _matches_plain(verifier, own) else Exact()

    def _answer(self, predictor: Predictor, settings: Mapping[str, Any]) -> Generation:
        (result,) = predictor.generate([self._prompt], **settings)
        if result.error:
            raise PredictorError(result.error)
        return result


def _matches_plain(verifier: Verifier, settings: GenerationSettings) -> bool:
    with blamed(verifier):
        return verifier.matches_plain(settings)


def _most_open(answer: Generation) -> int:
    """The position, after the first, whose token was nearest to an even chance: a bias shows best there."""
    positions = range(1, len(answer.logprobs))
    return min(positions, key=lambda position: abs(math.exp(answer.logprobs[position]) - 0.5), default=1)


def _compare(result: Generation, plain: Generation, verifier: Verifier, is_exact: bool) -> Finding:
    stats = result.stats
    counts = f"{type(verifier).__name__} accepted {stats.accepted} of {stats.drafted} drafted tokens"
    for position, (ours, theirs) in enumerate(zip(result.token_ids, plain.token_ids, strict=True)):
        if ours != theirs:
            return Finding("FAIL", f"token {position} is {ours}, and plain decoding's is {theirs}; {counts}")
    pairs = zip(result.logprobs, plain.logprobs, strict=True)
    if not all(math.isclose(*pair, rel_tol=0, abs_tol=0 if is_exact else 2 * ROUNDING) for pair in pairs):
        return Finding("FAIL", f"the tokens equal plain decoding's, but their logprobs differ; {counts}")
    if not stats.accepted:
        return Finding("skip", f"the text equals plain decoding's, but that shows nothing: {counts}")
    how = "" if is_exact else " up to rounding"
    return Finding("ok", f"{len(plain.token_ids)} tokens and logprobs equal plain decoding's{how}; {counts}")
