"""From the options to a model with its tokenizer and engine."""

from predictor.arguments import (
    GenerationSettings,
    PredictorArgument,
    fills_blocks,
    reference_files,
    with_model_defaults,
)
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
from predictor.options.declaration import given_names
from predictor.runtime.runner import ModelRunner
from predictor.runtime.sampler import Sampler
from predictor.text.prompt import ModelLimits
from predictor.text.references import ReferenceEncoder, reference_texts


class LoadedModel:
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
        self.reference_encoder = ReferenceEncoder(self.tokenizer, vocabulary)
        if arguments.trace or arguments.verbose:
            self.engine.listeners.append(Tracer(self.tokenizer, arguments.trace, arguments.verbose))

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
