"""A loaded model with its tokenizer and engine: what the public class and the server both drive."""

import secrets
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from predictor.arguments import (
    GenerationSettings,
    PredictorArgument,
    fills_blocks,
    reference_files,
    request_settings,
    with_model_defaults,
)
from predictor.engine.job import Job
from predictor.engine.loop import Engine
from predictor.engine.scheduler import Scheduler
from predictor.engine.strategies import Strategies
from predictor.engine.trace import Tracer
from predictor.errors import PredictorError
from predictor.files.reading import read_text
from predictor.files.writing import refuse_shared_files
from predictor.models.base import Model
from predictor.models.loading import load_target
from predictor.models.opening import open_model
from predictor.ops.interface import Ops
from predictor.ops.loading import load_ops
from predictor.ops.noise import derive
from predictor.options.declaration import given_names
from predictor.runtime.runner import ModelRunner
from predictor.runtime.sampler import Sampler
from predictor.state.request import Request
from predictor.text.prompt import ModelLimits
from predictor.text.references import ReferenceEncoder, reference_texts
from predictor.text.stream import TextStream
from predictor.text.tokenizer import EncodedPrompt, Prompt


class Resolved(NamedTuple):
    settings: GenerationSettings
    references: tuple[str, ...]


class Pipeline:
    def __init__(
        self, arguments: PredictorArgument, model: Model | None = None, ops: Ops | None = None
    ) -> None:
        """`model` is weights that are already loaded, as `arguments` would load them, and brings its ops.

        Otherwise `ops` stands in for those that `device` and `num_threads` would choose.
        """
        memory = None if arguments.draft_memory == "none" else arguments.draft_memory
        files = reference_files(arguments)
        refuse_shared_files({"trace": arguments.trace, "draft_memory": memory}, files)
        ops = model.ops if model else ops or load_ops(arguments.num_threads, device=arguments.device)
        self.references = reference_texts([read_text(path, "reference", 16) for path in files.values()])
        self.checkpoint, self.tokenizer, adapter, self.end_tokens, own = open_model(arguments)
        self.arguments = arguments = with_model_defaults(arguments, own)
        taken = own.keys() - given_names(arguments)
        self._from_model = [name for name in own if name in taken and getattr(arguments, name) == own[name]]
        self.strategies = Strategies(arguments, ops.bit_exact)
        checkpoint = self.checkpoint
        model = model or load_target(checkpoint, ops, arguments.dtype, arguments.quant_type, adapter)
        if model.bit_exact != ops.bit_exact:
            self.strategies = Strategies(arguments, model.bit_exact)
        vocabulary, context = model.config.vocab_size, model.config.context_length
        self.wanted_context = min(arguments.total_max_length or context, context)
        runner = ModelRunner(
            model, self.wanted_context, arguments.batch_size, arguments.block_size, arguments.kv_cache_memory
        )
        self.engine = Engine(
            runner,
            Sampler(ops, vocabulary, self.end_tokens),
            Scheduler(
                runner.cache, arguments.batch_size, arguments.prefill_chunk_size or ops.prefill_chunk_size
            ),
            self.strategies.speculation(runner, self.tokenizer, self.end_tokens, checkpoint.config),
        )
        self._refuse_misfit_blocks(arguments)
        mend = "raise kv_cache_memory, " if runner.context < self.wanted_context else ""
        self.limits = ModelLimits(runner.context, vocabulary, mend)
        self._reference_encoder = ReferenceEncoder(self.tokenizer, vocabulary)
        if arguments.trace or arguments.verbose:
            self.engine.listeners.append(Tracer(self.tokenizer, arguments.trace, arguments.verbose))

    def resolve(self, settings: Mapping[str, Any]) -> Resolved:
        """A request's changes to the predictor's settings, checked, and all its references."""
        own = dict(settings)
        references = reference_texts(own.pop("reference", None)) + self.references
        return Resolved(request_settings(self.arguments, own), references)

    def job_from_text(self, prompt: Prompt, resolved: Resolved, index: int, caller: Hashable = None) -> Job:
        encoded = self.tokenizer.encode_prompt(
            prompt, resolved.settings.src_length, context=self.limits.context
        )
        references = self._reference_encoder.encode(resolved.references, prompt)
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
        self._refuse_misfit_blocks(settings)
        seed = settings.seed
        if seed is None:
            shared = self.arguments.seed
            seed = secrets.randbits(63) if shared is None else derive(shared, index) >> 1
        tokens = list(prompt.token_ids)
        request = Request(tokens, len(tokens), self.strategies.settled(settings), seed, references, scope)
        stream = TextStream(self.tokenizer, settings.stop, prompt.is_continued)
        return Job(request, index, stream, self.end_tokens, self.limits.context, prompt, caller)

    def _refuse_misfit_blocks(self, settings: GenerationSettings) -> None:
        if not fills_blocks(settings):
            return
        if not self.engine.runner.model.takes_trees:
            raise PredictorError(
                "decode_strategy block_confidence needs our own decoder, which lacks this model's family; "
                "use sampling or greedy_search"
            )
        self.engine.speculation.blocks.require_mask_token()

    def describe(self) -> str:
        runner = self.engine.runner
        limited = " (limited by kv_cache_memory)" if runner.context < self.wanted_context else ""
        line = (
            f"{self.checkpoint.name}: {runner.model.storage}, context {runner.context}{limited}, "
            f"{runner.ops.describe()}; "
        )
        if own := [f"{name} {getattr(self.arguments, name)}" for name in self._from_model]:
            line += f"the model's own {', '.join(own)}; "
        return line + self.strategies.describe()
