"""Turns the speculation flags into a drafter, a policy and a verifier."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from predictor.arguments import DRAFT_SETTINGS, GenerationSettings, PredictorArgument
from predictor.checkpoints.base import Checkpoint
from predictor.drafters.assistant import Assistant
from predictor.drafters.auto import Auto
from predictor.drafters.base import Drafter
from predictor.drafters.draft_head import DraftHead
from predictor.drafters.draft_model import DraftModel
from predictor.drafters.head_advisor import HeadAdvisor, load_head
from predictor.drafters.head_file import is_head
from predictor.drafters.inference_with_reference import InferenceWithReference
from predictor.drafters.mask_blocks import MaskBlocks
from predictor.drafters.memory_file import MemoryFile
from predictor.drafters.pairing import load_draft_model
from predictor.engine.speculation import LONGEST_DRAFT, Speculation
from predictor.errors import PredictorError
from predictor.plugins import load_plugin
from predictor.policies.base import DraftPolicy
from predictor.policies.cost import Cost
from predictor.policies.fixed import Fixed
from predictor.policies.margin import Margin
from predictor.runtime.runner import ModelRunner
from predictor.text.tokenizer import Tokenizer
from predictor.verifiers.base import Verifier
from predictor.verifiers.block_confidence import BlockConfidence
from predictor.verifiers.exact import Exact
from predictor.verifiers.rejection import Rejection
from predictor.verifiers.top1 import Top1
from predictor.verifiers.topp_window import TopPWindow

STEP_TOKENS_VARIABLE = "INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"
FIXED_DRAFT_LENGTH = 5  # when nothing else sizes the drafts of auto or draft_model
MODEL_METHODS = ("auto", "draft_model", "draft_head")  # those that take draft_model_name_or_path


@dataclass
class Target:
    """What a built-in drafter needs to know about the loaded model."""

    runner: ModelRunner
    tokenizer: Tokenizer
    end_tokens: Collection[int]
    checkpoint: Checkpoint


class Strategies:
    """Made before the model loads, so that a mistake in a plug-in's name or options shows at once."""

    def __init__(self, arguments: PredictorArgument, is_bit_exact: bool) -> None:
        self._arguments = arguments
        self._is_bit_exact = is_bit_exact
        # Where rounding could change the text, speculation is on only if some flag asks for it.
        is_asked = arguments.draft_model_name_or_path or arguments.reference
        self.method = arguments.speculate_method or ("auto" if is_bit_exact or is_asked else "none")
        self.policy_choice = arguments.speculate_draft_policy or (
            "cost" if self.method in MODEL_METHODS else "fixed"
        )
        self._prefers_top1 = os.environ.get("SPECULATE_VERIFY_USE_TOPK") == "1"
        self.verifier_choice = self._verifier_choice(arguments)
        helper = arguments.draft_model_name_or_path
        self._has_head = helper is not None and self.method != "none" and is_head(helper)
        self._refuse_misfits()
        self._own_drafter = None
        if not _is_built_in(self.method, DRAFTERS):
            self._own_drafter = _load(self.method, Drafter, "speculate_method", "drafters", DRAFTERS, {})
        self.policy = self._create(
            self.policy_choice, DraftPolicy, "speculate_draft_policy", "policies", POLICIES, {}
        )
        self.verifier = self._create(
            self.verifier_choice,
            Verifier,
            "speculate_verify_strategy",
            "verifiers",
            VERIFIERS,
            arguments.speculate_verify_options,
        )
        cap = self._own_drafter and self._own_drafter.max_step_tokens
        if not (cap is None or (isinstance(cap, int) and cap >= 1)):
            raise PredictorError(
                f"drafter {name_of(self.method)} has max_step_tokens {cap!r}; make it 1 or more, or None"
            )
        for plugin in filter(None, (self.verifier, self._own_drafter)):
            if not (isinstance(plugin.top_count, int) and plugin.top_count >= 1):
                raise PredictorError(
                    f"{name_of(plugin)} has top_count {plugin.top_count!r}; make it 1 or more"
                )

    def speculation(self, target: Target) -> Speculation:
        drafter = self._own_drafter or DRAFTERS[self.method](self, target)
        model = target.runner.model
        blocks = MaskBlocks(
            target.checkpoint.config,
            self._arguments.mask_token_id,
            model.config.vocab_size,
            target.runner.context,
        )
        return Speculation(
            drafter, blocks, self.policy, self._verifier_for, model.config.vocab_size, model.takes_trees
        )

    @property
    def changes_text(self) -> bool:
        """Whether, at the predictor's own settings, the text depends on the drafts."""
        drafts = self.method != "none" or self._arguments.fills_blocks
        return drafts and not self.verifier.matches_plain(self._arguments)

    def describe(self) -> str:
        arguments, verifier = self._arguments, self.verifier
        if self.method == "none" and not arguments.fills_blocks:
            return "no speculation"
        if self.changes_text:
            effect = "lossy: it may change the text" if verifier.lossy else "lossless in distribution"
        else:
            effect = (
                "lossless: the text of plain decoding" if self._is_bit_exact else "lossless up to rounding"
            )
        if arguments.fills_blocks:
            if isinstance(verifier, BlockConfidence):
                return f"blocks of masks, kept by their confidence and not verified ({effect})"
            return f"blocks of masks verified by {name_of(self.verifier_choice)} ({effect})"
        line = name_of(self.method)
        if arguments.draft_model_name_or_path:
            line += f" with {arguments.draft_model_name_or_path}"
        if self.policy_choice != "fixed":
            line += f", sized by {name_of(self.policy_choice)},"
        line += f" verified by {name_of(self.verifier_choice)} ({effect})"
        usual = 1 if self.method == "inference_with_reference" else self._usual_limit(LONGEST_DRAFT)
        longest = (
            usual
            if arguments.speculate_max_draft_token_num is None
            else arguments.speculate_max_draft_token_num
        )
        if isinstance(verifier, TopPWindow) and longest <= verifier.window:
            line += f"; the window can't fire: it needs speculate_max_draft_token_num > {verifier.window}"
        return line

    def answer_identity(self) -> dict[str, Any]:
        """The choices here that decide the text."""
        arguments = self._arguments
        if not self.changes_text:
            return {"speculate_verify_strategy": "exact"}
        names = [
            "mask_token_id",
            "speculate_max_ngram_size",
            "draft_model_name_or_path",
            "draft_model_quant_type",
            *DRAFT_SETTINGS,
        ]
        if isinstance(self.policy, Margin):
            names.append("speculate_margin")
        if isinstance(self.verifier, TopPWindow):
            names += ["speculate_verify_window", "speculate_max_candidate_len"]
        return {
            "speculate_verify_strategy": name_of(self.verifier_choice),
            "speculate_method": name_of(self.method),
            "speculate_draft_policy": name_of(self.policy_choice),
            "speculate_verify_options": json.dumps(
                arguments.speculate_verify_options, sort_keys=True, default=repr
            ),
            **{name: getattr(arguments, name) for name in names},
        }

    def _verifier_choice(self, settings: GenerationSettings) -> Any:
        if settings.speculate_verify_strategy is not None:
            return settings.speculate_verify_strategy
        if settings.fills_blocks:
            return BlockConfidence
        if self.method != "inference_with_reference":
            return "exact"
        return "top1" if settings.greedy or self._prefers_top1 else "topp_window"

    def _verifier_for(self, settings: GenerationSettings) -> Verifier:
        """A request that names no built-in strategy has the predictor's own plug-in."""
        choice = self._verifier_choice(settings)
        if choice is BlockConfidence:
            return BlockConfidence()
        return VERIFIERS[choice](settings) if _is_built_in(choice, VERIFIERS) else self.verifier

    def _refuse_misfits(self) -> None:
        arguments, method = self._arguments, name_of(self.method)
        has_model = arguments.draft_model_name_or_path is not None
        if method in ("draft_model", "draft_head") and not has_model:
            needed = method.removeprefix("draft_")
            raise PredictorError(f"speculate_method {method} needs a {needed}; give draft_model_name_or_path")
        if self._has_head and method == "draft_model":
            raise PredictorError(
                "draft_model_name_or_path is a head; use speculate_method draft_head or auto"
            )
        if self._has_head and arguments.draft_model_quant_type:
            raise PredictorError("a draft head always runs in 8 bits; leave out draft_model_quant_type")
        if arguments.draft_model_quant_type and not has_model:
            raise PredictorError("draft_model_quant_type needs a draft model; give draft_model_name_or_path")
        if has_model and method not in (*MODEL_METHODS, "none"):
            raise PredictorError(
                f"{method} takes no draft_model_name_or_path; use speculate_method auto or draft_model"
            )
        if arguments.draft_memory not in (None, "none") and method not in ("auto", "none"):
            raise PredictorError(f"{method} keeps no draft_memory; use speculate_method auto")
        if method == "inference_with_reference" and self.policy_choice == "margin":
            raise PredictorError(
                "inference_with_reference has no margins; use speculate_draft_policy fixed or cost"
            )

    def _create(
        self,
        choice: Any,
        base: Any,
        flag: str,
        kind: str,
        built_in: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> Any:
        if not _is_built_in(choice, built_in):
            return _load(choice, base, flag, kind, built_in, options)
        if options:
            raise PredictorError(
                f"{choice} takes no speculate_verify_options, but got {', '.join(map(repr, options))}; "
                "leave them out (topp_window has speculate_verify_window and speculate_max_candidate_len)"
            )
        return built_in[choice](self._arguments)

    def _usual_limit(self, most: int) -> int:
        return FIXED_DRAFT_LENGTH if isinstance(self.policy, Fixed) else most

    def _assistant(self, target: Target) -> Assistant:
        arguments = self._arguments
        model = load_draft_model(arguments, target.tokenizer, target.runner.ops)
        draws_at_random = self.method == "draft_model" and self.verifier.takes_random_drafts
        return Assistant(model, target.runner, arguments.batch_size, target.end_tokens, draws_at_random)

    def auto(self, target: Target) -> Drafter:
        path, file = self._arguments.draft_memory, None
        if path not in (None, "none"):
            file = MemoryFile(
                str(path), target.tokenizer.fingerprint(), target.runner.model.config.vocab_size
            )
        helper: Assistant | HeadAdvisor | None = None
        if name := self._arguments.draft_model_name_or_path:
            helper = load_head(name, target.runner) if self._has_head else self._assistant(target)
        return Auto(self._usual_limit(63), helper, remembers=path != "none", file=file)

    def draft_model(self, target: Target) -> Drafter:
        return DraftModel(self._assistant(target), self._usual_limit(16))

    def draft_head(self, target: Target) -> Drafter:
        head = load_head(str(self._arguments.draft_model_name_or_path), target.runner)
        return DraftHead(head, head.block if isinstance(self.policy, Fixed) else 32)

    def inference_with_reference(self, target: Target) -> Drafter:
        step_tokens = os.environ.get(STEP_TOKENS_VARIABLE) or "128"
        if not step_tokens.isdecimal() or int(step_tokens) < 1:
            raise PredictorError(
                f"{STEP_TOKENS_VARIABLE} is {step_tokens!r}; set it to a whole number above 0"
            )
        return InferenceWithReference(self._arguments.speculate_max_ngram_size or 1, int(step_tokens))


DRAFTERS: dict[str, Callable[[Strategies, Target], Drafter | None]] = {
    "none": lambda _strategies, _target: None,
    "auto": Strategies.auto,
    "inference_with_reference": Strategies.inference_with_reference,
    "draft_model": Strategies.draft_model,
    "draft_head": Strategies.draft_head,
}
POLICIES: dict[str, Callable[[PredictorArgument], DraftPolicy]] = {
    "cost": lambda _: Cost(),
    "fixed": lambda _: Fixed(),
    "margin": lambda arguments: Margin(arguments.speculate_margin),
}
VERIFIERS: dict[str, Callable[[GenerationSettings], Verifier]] = {
    "exact": lambda _: Exact(),
    "top1": lambda _: Top1(),
    "topp_window": lambda settings: TopPWindow(
        settings.speculate_verify_window, settings.speculate_max_candidate_len
    ),
    "rejection": lambda _: Rejection(),
}


def name_of(choice: object) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def _is_built_in(choice: object, built_in: Collection[str]) -> bool:
    return isinstance(choice, str) and choice in built_in


def _load(
    choice: Any, base: Any, flag: str, kind: str, built_in: Collection[str], options: Mapping[str, Any]
) -> Any:
    return load_plugin(choice, base, flag, f"predictor.{kind}", built_in, options)
