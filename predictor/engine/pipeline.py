"""From a request to a job: what the public class and the server both drive."""

import secrets
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from predictor.arguments import GenerationSettings, request_settings
from predictor.engine.entries import introduce, load_verifier
from predictor.engine.job import Job
from predictor.engine.loading import LoadedModel
from predictor.ops.noise import derive
from predictor.state.request import Request
from predictor.text.references import reference_texts
from predictor.text.stream import TextStream
from predictor.text.tokenizer import EncodedPrompt, Prompt
from predictor.verifiers.base import Verifier, check_verify_options


class Resolved(NamedTuple):
    settings: GenerationSettings
    references: tuple[str, ...]


class Pipeline(LoadedModel):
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
        encoded = self.tokenizer.encode_prompt(
            prompt, resolved.settings.src_length, context=self.limits.context
        )
        references = self.reference_encoder.encode(resolved.references, prompt)
        return self.job_from_tokens(encoded, resolved.settings, references, index, caller=caller)

    def job_from_tokens(
        self,
        prompt: EncodedPrompt,
        settings: GenerationSettings,
        references: Sequence[Sequence[int]],
        index: int,
        scope: str | None = "",
        caller: Hashable = None,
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
        stream = TextStream(self.tokenizer, settings.stop, prompt.is_continued)
        long_rope = self.engine.runner.long_rope
        return Job(request, index, stream, self.end_tokens, self.limits.context, long_rope, prompt, caller)
