"""From a request to a job: what the public class and the server both drive."""

import secrets
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from predictor.arguments import GenerationSettings, request_settings
from predictor.chat.parsing import ParsedStream
from predictor.chat.shape import Shape
from predictor.engine.entries import introduce, load_verifier
from predictor.engine.job import Job
from predictor.engine.loading import LoadedModel
from predictor.engine.preambles import Preambles
from predictor.engine.scoring import PromptScores
from predictor.errors import PredictorError
from predictor.grammar.constraint import Constraint
from predictor.ops.noise import derive
from predictor.options.declaration import given_names
from predictor.state.request import Request
from predictor.text.prompt import EncodedPrompt, Prompt
from predictor.text.references import reference_texts
from predictor.text.stream import TextStream
from predictor.verifiers.base import Verifier, check_verify_options


class Resolved(NamedTuple):
    settings: GenerationSettings
    references: tuple[str, ...]


class Pipeline(LoadedModel):
    _preambles: Preambles | None = None  # of the data file that it answers

    def resolve(self, settings: Mapping[str, Any]) -> Resolved:
        """A request's changes to the predictor's settings, checked, and all its references."""
        own = dict(settings)
        references = reference_texts(own.pop("reference", None)) + self.references
        brought = own.get("speculate_verify_strategy")
        if not isinstance(brought, Verifier | type):
            checked = request_settings(self.arguments, own)
            check_verify_options(checked, self.arguments)
            return Resolved(checked, references)
        # An object is the caller's own code already, unlike a name.
        checked = request_settings(self.arguments, own | {"speculate_verify_strategy": None})
        checked.speculate_verify_options = own.get("speculate_verify_options") or {}
        checked.speculate_verify_strategy = load_verifier(brought, checked.speculate_verify_options)
        introduce(self.info, checked.speculate_verify_strategy)
        return Resolved(checked, references)

    def job_from_text(self, prompt: Prompt, resolved: Resolved, index: int, caller: Hashable = None) -> Job:
        encoded, shape = self.chat.prepare(prompt, resolved.settings, self.limits.context)
        references = self.reference_encoder.encode(resolved.references, prompt)
        return self.job_from_tokens(encoded, resolved.settings, references, index, caller=caller, shape=shape)

    def job_from_tokens(
        self,
        prompt: EncodedPrompt,
        settings: GenerationSettings,
        references: Sequence[Sequence[int]],
        index: int,
        scope: str | None = "",
        caller: Hashable = None,
        shape: Shape | None = None,
    ) -> Job:
        """Without a seed in `settings`, the request derives one from the predictor's and `index`.

        `scope` is as in `Request`. Jobs wait in the order of their `caller`, and callers take turns.
        """
        self.limits.require_fit(prompt)
        self.limits.require_known(
            settings.logit_bias, "logit_bias names token {}, which the model lacks; leave it out"
        )
        self.strategies.require_decodable(settings)
        seed = settings.seed
        if seed is None:
            shared = self.arguments.seed
            seed = secrets.randbits(63) if shared is None else derive(shared, index) >> 1
        tokens = list(prompt.token_ids)
        request = Request(tokens, len(tokens), self.strategies.settled(settings), seed, references, scope)
        text = (self.tokenizer, settings.stop, prompt.is_continued)
        stream = ParsedStream(*text, shape) if shape and shape.is_parsed else TextStream(*text)
        context, long_rope = self.limits.context, self.engine.runner.long_rope
        constraint = self.constraint(shape, settings)
        job = Job(request, index, stream, self.end_tokens, context, long_rope, prompt, caller, constraint)
        job.preambles = self._preambles if settings.cache_prompt else None
        return job

    def job_to_score(
        self, text: object, prompt: Prompt | None, settings: GenerationSettings, top_count: int, index: int
    ) -> Job:
        """Its `scores` are of the text, as the answer to the prompt if there is one."""
        if not isinstance(text, str) or not text:
            raise PredictorError("it is empty or not a string; give some text")
        context = self.limits.context
        if prompt is None:
            bare = self.tokenizer.without_template()
            tokens, first = bare.encode_prompt(text, settings.src_length, context=context).token_ids, 1
        else:
            before = self.chat.prepare(prompt, settings, context)[0].token_ids
            tokens, first = before + self.tokenizer.encode_sequel(text), len(before)
        job = self.job_from_tokens(EncodedPrompt(tokens, was_cut=False), settings, (), index)
        job.scores = PromptScores(tokens, first, top_count)
        return job

    def constraint(self, shape: Shape | None, settings: GenerationSettings) -> Constraint | None:
        if not (shape and shape.grammar):
            return None
        ends = [token for token in settings.stop_token_ids if self.tokenizer.special_text(token)]
        return self.compiler.constraint(
            shape.grammar, [*ends, *(() if settings.ignore_eos else self.end_tokens)]
        )

    def preambles_for(self, count: int, settings: Iterable[Mapping[str, Any]]) -> Preambles | None:
        """For one call's prompts, unless cache_prompt is given. A benchmark's copies must all be read."""
        is_told = "cache_prompt" in given_names(self.arguments) or any(
            own.get("cache_prompt") is not None for own in settings
        )
        return None if is_told or count < 2 or self.arguments.benchmark else Preambles()

    def share_preambles(self) -> None:
        """For a data file, unless cache_prompt is given: what its prompts begin alike with is read once."""
        if "cache_prompt" not in given_names(self.arguments):
            self.arguments.cache_prompt = True
            self._preambles = Preambles()
