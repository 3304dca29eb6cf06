"""From the options to a model with its tokenizer and engine."""

from predictor.arguments import (
    PredictorArgument,
    reference_files,
    with_model_defaults,
    written_files,
)
from predictor.chat.path import Chat
from predictor.engine import strategy_report
from predictor.engine.entries import introduce
from predictor.engine.loop import Engine
from predictor.engine.scheduler import Scheduler
from predictor.engine.strategies import DraftModels, Strategies
from predictor.engine.trace import Tracer
from predictor.files.reading import read_text
from predictor.files.writing import refuse_shared_files
from predictor.grammar.definition import answer_grammar
from predictor.model_loader.base import Model
from predictor.model_loader.loading import load_target
from predictor.model_loader.opening import open_model
from predictor.ops.interface import Ops
from predictor.ops.loading import load_ops
from predictor.options.declaration import given_names
from predictor.runtime.model_info import ModelInfo, Tokenizer
from predictor.runtime.runner import runners_on_one_cache
from predictor.runtime.sampler import Sampler
from predictor.text.prompt import ModelLimits
from predictor.text.references import ReferenceEncoder, reference_texts


class LoadedModel:
    def __init__(
        self,
        arguments: PredictorArgument,
        model: Model | None = None,
        ops: Ops | None = None,
        drafts: DraftModels | None = None,
    ) -> None:
        """`model` is weights that are already loaded, as `arguments` would load them, and brings its ops.

        Otherwise `ops` stands in for those that `device` and `num_threads` would choose. `drafts` holds the
        draft models that are loaded for those weights, and gains any that is loaded here.
        """
        files = reference_files(arguments)
        refuse_shared_files(written_files(arguments), files)
        ops = model.ops if model else ops or load_ops(arguments.num_threads, device=arguments.device)
        self.references = reference_texts([read_text(path, "reference", 16) for path in files.values()])
        self.opened = open_model(arguments)
        self.checkpoint, self.tokenizer, adapter, self.end_tokens, own = self.opened
        self.arguments = arguments = with_model_defaults(arguments, own)
        taken = own.keys() - given_names(arguments)
        self._from_model = [name for name in own if name in taken and getattr(arguments, name) == own[name]]
        self.strategies = Strategies(arguments, ops.is_batch_invariant)
        grammar = answer_grammar(arguments)
        checkpoint = self.checkpoint
        model = model or load_target(checkpoint, ops, arguments.dtype, arguments.quant_type, adapter)
        if model.is_batch_invariant != ops.is_batch_invariant:
            self.strategies = Strategies(arguments, model.is_batch_invariant)
        vocabulary, context = model.config.vocab_size, model.config.context_length
        self.wanted_context = min(arguments.total_max_length or context, context)
        prefill_chunk_size = arguments.prefill_chunk_size or ops.prefill_chunk_size
        self.strategies.load_drafter(checkpoint, model, self.tokenizer, {} if drafts is None else drafts)
        runner, *_ = runners = runners_on_one_cache(
            [model, *self.strategies.draft_models],
            self.wanted_context,
            arguments.batch_size,
            arguments.block_size,
            arguments.kv_cache_memory,
            in_int8=bool(arguments.cachekv_int8_type),
            prefill_chunk_size=prefill_chunk_size,
            head=self.strategies.head,
        )
        speculation = self.strategies.speculation(runners, self.tokenizer, self.end_tokens, checkpoint.config)
        self.engine = Engine(
            runner,
            Sampler(ops, vocabulary, self.end_tokens, spell=self.tokenizer.spelt_bytes),
            Scheduler(runner.cache, arguments.batch_size, prefill_chunk_size, speculation.needs_whole_cache),
            speculation,
        )
        self.info = ModelInfo(
            tokenizer=Tokenizer(self.tokenizer),
            vocab_size=vocabulary,
            hidden_size=model.config.hidden_size,
            num_layers=model.config.num_layers,
            context_length=runner.context,
            end_token_ids=self.end_tokens,
        )
        introduce(self.info, speculation.drafter, speculation.policy, self.strategies.verifier)
        self.strategies.require_decodable(arguments)
        mend = "raise kv_cache_memory, " if runner.context < self.wanted_context else ""
        self.limits = ModelLimits(runner.context, vocabulary, mend)
        self.reference_encoder = ReferenceEncoder(self.tokenizer, vocabulary)
        self.chat = Chat(self.tokenizer)
        self.compiler = self.chat.compiler(vocabulary, self.end_tokens)
        if grammar:  # so that a bad one fails once, and not in each request
            self.compiler.constraint([grammar])
        if arguments.trace or arguments.verbose:
            speculation.explains = True
            self.engine.listeners.append(
                Tracer(self.tokenizer, arguments.trace, arguments.verbose, self.strategies)
            )

    def describe(self) -> str:
        runner = self.engine.runner
        limited = " (limited by kv_cache_memory)" if runner.context < self.wanted_context else ""
        cache = ", 8-bit KV cache" if self.arguments.cachekv_int8_type else ""
        line = (
            f"{self.checkpoint.name}: {runner.model.storage}{cache}, context {runner.context}{limited}, "
            f"{runner.ops.describe()}; "
        )
        if own := [f"{name} {getattr(self.arguments, name)}" for name in self._from_model]:
            line += f"the model's own {', '.join(own)}; "
        return line + strategy_report.describe(self.strategies)
