"""Turns the speculation flags into a drafter, a policy and a verifier."""

import copy
import functools
import importlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from predictor.arguments import (
    DRAFT_SETTINGS,
    LONGEST_DRAFT,
    GenerationSettings,
    PredictorArgument,
    fills_blocks,
)
from predictor.drafters._entry import UNCUT_LENGTH, DrafterEntry, Setup
from predictor.drafters._mask_blocks import MaskBlocks
from predictor.drafters.base import Drafter
from predictor.engine.plugins import blame, load_plugin
from predictor.engine.speculation import Speculation
from predictor.errors import PredictorError
from predictor.options.built_in import built_in_names
from predictor.policies.base import DraftPolicy, PolicyEntry
from predictor.runtime.runner import ModelRunner
from predictor.text.tokenizer import Tokenizer
from predictor.verifiers._block_confidence import BlockConfidence
from predictor.verifiers.base import Verifier, VerifierEntry


class Strategies:
    """Made before the model loads, so that a mistake in a plug-in's name or options shows at once."""

    def __init__(self, arguments: PredictorArgument, is_bit_exact: bool) -> None:
        self._arguments = arguments
        self._is_bit_exact = is_bit_exact
        # Where rounding could change the text, speculation is on only if some flag asks for it.
        is_asked = arguments.draft_model_name_or_path or arguments.reference
        self._method = arguments.speculate_method or ("auto" if is_bit_exact or is_asked else "none")
        self._drafter_entry = _drafter_entry(self._method)
        self._policy_choice = arguments.speculate_draft_policy or self._drafter_entry.policy
        self._policy_entry = _policy_entry(self._policy_choice)
        self._verifier_choice = self._choose_verifier(arguments)
        self._verifier_entry = _verifier_entry(self._verifier_choice, arguments.speculate_verify_options)
        self._refuse_misfits()
        self._policy = self._policy_entry.create(arguments)
        self._verifier = self._verifier_entry.create(arguments)

    def speculation(
        self,
        runner: ModelRunner,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        config: Mapping[str, Any],
    ) -> Speculation:
        """`config` is the target's config.json."""
        setup = Setup(
            arguments=self._arguments,
            runner=runner,
            tokenizer=tokenizer,
            end_tokens=end_tokens,
            policy_cuts=self._policy_entry.cuts,
            verifier_takes_random_drafts=self._verifier.takes_random_drafts,
        )
        drafter, vocabulary = self._drafter_entry.create(setup), runner.model.config.vocab_size
        blocks = MaskBlocks(config, self._arguments.mask_token_id, vocabulary, runner.context)
        return Speculation(
            drafter, blocks, self._policy, self._verifier_for, vocabulary, runner.model.takes_trees
        )

    def settled(self, settings: GenerationSettings) -> GenerationSettings:
        """With what the request's verifier fills in."""
        entry: VerifierEntry | None = built_in_entry("verifiers", self._choose_verifier(settings))
        if entry and entry.fill_in:
            settings = copy.copy(settings)
            vars(settings).update(entry.fill_in(settings, self._usual_length()))
        return settings

    @property
    def changes_text(self) -> bool:
        """Whether, at the predictor's own settings, the text depends on the drafts."""
        drafts = self._method != "none" or fills_blocks(self._arguments)
        with blame(f"verifier {name_of(self._verifier)} failed", "mend its matches_plain method"):
            return drafts and not self._verifier.matches_plain(self._arguments)

    def describe(self) -> str:
        arguments = self._arguments
        verified = f"verified by {name_of(self._verifier_choice)} ({self._effect()})"
        if self._verifier_choice is BlockConfidence:
            return f"blocks of masks, kept by their confidence and not verified ({self._effect()})"
        if fills_blocks(arguments):
            return f"blocks of masks {verified}"
        if self._method == "none":
            return "no speculation"
        line = name_of(self._method)
        if arguments.draft_model_name_or_path:
            line += f" with {arguments.draft_model_name_or_path}"
        if self._policy_entry.cuts:
            line += f", sized by {name_of(self._policy_choice)},"
        caveat = self._verifier_entry.caveat and self._verifier_entry.caveat(arguments, self._longest_draft())
        return f"{line} {verified}; {caveat}" if caveat else f"{line} {verified}"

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
            *self._policy_entry.options,
            *self._verifier_entry.options,
        ]
        return {
            "speculate_verify_strategy": name_of(self._verifier_choice),
            "speculate_method": name_of(self._method),
            "speculate_draft_policy": name_of(self._policy_choice),
            "speculate_verify_options": json.dumps(
                arguments.speculate_verify_options, sort_keys=True, default=repr
            ),
            **{name: getattr(self.settled(arguments), name) for name in names},
        }

    def _effect(self) -> str:
        if self.changes_text:
            return "lossy: it may change the text" if self._verifier.lossy else "lossless in distribution"
        return "lossless: the text of plain decoding" if self._is_bit_exact else "lossless up to rounding"

    def _longest_draft(self) -> int:
        given = self.settled(self._arguments).speculate_max_draft_token_num
        return self._usual_length() if given is None else given

    def _usual_length(self) -> int:
        return self._drafter_entry.usual_length or (
            LONGEST_DRAFT if self._policy_entry.cuts else UNCUT_LENGTH
        )

    def _choose_verifier(self, settings: GenerationSettings) -> Any:
        if settings.speculate_verify_strategy is not None:
            return settings.speculate_verify_strategy
        return BlockConfidence if fills_blocks(settings) else self._drafter_entry.verifier(settings)

    def _verifier_for(self, settings: GenerationSettings) -> Verifier:
        """A request that names no built-in strategy has the predictor's own plug-in."""
        choice = self._choose_verifier(settings)
        if choice is BlockConfidence:
            return BlockConfidence()
        entry: VerifierEntry | None = built_in_entry("verifiers", choice)
        return entry.create(settings) if entry else self._verifier

    def _refuse_misfits(self) -> None:
        arguments, entry, method = self._arguments, self._drafter_entry, name_of(self._method)
        entry.refuse_misfits(arguments)
        has_model = arguments.draft_model_name_or_path is not None
        if arguments.draft_model_quant_type and not has_model:
            raise PredictorError("draft_model_quant_type needs a draft model; give draft_model_name_or_path")
        if has_model and not entry.takes_draft_model:
            raise PredictorError(
                f"{method} takes no draft_model_name_or_path; use speculate_method auto or draft_model"
            )
        if arguments.draft_memory not in (None, "none") and not entry.keeps_memory:
            raise PredictorError(f"{method} keeps no draft_memory; use speculate_method auto")
        if self._policy_entry.reads_margins and not entry.gives_margins:
            raise PredictorError(f"{method} has no margins; use speculate_draft_policy fixed or cost")


def name_of(choice: object) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def built_in_entry(folder: str, choice: object) -> Any:
    """The `ENTRY` of the strategy's file, or None if the choice is a plug-in."""
    return _import_entry(folder, choice) if choice in built_in_names(folder) else None


@functools.cache
def _import_entry(folder: str, name: str) -> Any:
    return importlib.import_module(f"predictor.{folder}.{name}").ENTRY


def _drafter_entry(choice: object) -> DrafterEntry:
    entry: DrafterEntry | None = built_in_entry("drafters", choice)
    if entry:
        return entry
    drafter: Drafter = load_plugin(choice, Drafter, "speculate_method", "drafters", {})
    cap = drafter.max_step_tokens
    if not (cap is None or (isinstance(cap, int) and cap >= 1)):
        raise PredictorError(
            f"drafter {name_of(choice)} has max_step_tokens {cap!r}; make it 1 or more, or None"
        )
    _check_top_count(drafter)
    return DrafterEntry(lambda _: drafter)


def _policy_entry(choice: object) -> PolicyEntry:
    entry: PolicyEntry | None = built_in_entry("policies", choice)
    return entry or PolicyEntry(
        lambda _: load_plugin(choice, DraftPolicy, "speculate_draft_policy", "policies", {})
    )


def _verifier_entry(choice: object, options: Mapping[str, Any]) -> VerifierEntry:
    entry: VerifierEntry | None = built_in_entry("verifiers", choice)
    if entry and options:
        own = f" (it has {' and '.join(entry.options)})" if entry.options else ""
        raise PredictorError(
            f"{choice} takes no speculate_verify_options, but got {', '.join(map(repr, options))}; "
            f"leave them out{own}"
        )
    if entry:
        return entry
    verifier: Verifier = load_plugin(choice, Verifier, "speculate_verify_strategy", "verifiers", options)
    _check_top_count(verifier)
    return VerifierEntry(lambda _: verifier)


def _check_top_count(plugin: Drafter | Verifier) -> None:
    if not (isinstance(plugin.top_count, int) and plugin.top_count >= 1):
        raise PredictorError(f"{name_of(plugin)} has top_count {plugin.top_count!r}; make it 1 or more")
