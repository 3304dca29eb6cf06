"""Turns the speculation flags into a drafter, a policy and a verifier."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from predictor.arguments import (
    LONGEST_DRAFT,
    GenerationSettings,
    PredictorArgument,
)
from predictor.checkpoints.base import Checkpoint
from predictor.drafters._entry import UNCUT_LENGTH, Setup
from predictor.drafters.draft_model import IS_A_HEAD
from predictor.drafters.head.file import is_head
from predictor.drafters.head.published import PublishedHead
from predictor.engine.drafter_loading import NOTHING_TO_QUANTIZE, load_drafter
from predictor.engine.entries import (
    decoding_entry,
    drafter_entry,
    name_of,
    policy_entry,
    verifier_entry,
)
from predictor.engine.plugins import blame
from predictor.engine.speculation import Speculation
from predictor.errors import PredictorError
from predictor.model_loader.base import Model
from predictor.options.built_in import built_in_entry, built_in_names
from predictor.runtime.runner import ModelRunner
from predictor.text.tokenizer import Tokenizer
from predictor.verifiers.base import Verifier, VerifierEntry

# Of one target, by path, quant_type and whether a head was needed.
DraftModels = dict[tuple[str | None, str, bool], Model | PublishedHead | None]


class Strategies:
    """Made before the model loads, so that a mistake in a plug-in's name or options shows at once."""

    def __init__(self, arguments: PredictorArgument, is_batch_invariant: bool) -> None:
        self._declines_own_head = arguments.draft_model_name_or_path == "none"
        if self._declines_own_head:
            arguments = copy.copy(arguments)
            arguments.draft_model_name_or_path = None
        self.arguments = arguments
        self.is_batch_invariant = is_batch_invariant
        # Where rounding could change the text, speculation is on only if some flag asks for it.
        is_asked = (
            arguments.draft_model_name_or_path or arguments.draft_model_quant_type or arguments.reference
        )
        self.method = arguments.speculate_method or ("auto" if is_batch_invariant or is_asked else "none")
        self._drafter_entry = drafter_entry(self.method, arguments.speculate_drafter_options)
        self.policy_choice = arguments.speculate_draft_policy or self._drafter_entry.policy
        self.policy_entry = policy_entry(self.policy_choice, arguments.speculate_policy_options)
        self.verifier_choice = self._choose_verifier(arguments)
        self.verifier_entry = verifier_entry(self.verifier_choice, arguments.speculate_verify_options)
        self.refusals: dict[str, str] = {}
        """After `speculation`: why the model can't take a decode_strategy, for those that it can't."""
        self.draft_models: list[Model] = []
        self.head: PublishedHead | None = None
        self._refuse_misfits()
        self._policy = self.policy_entry.create(arguments)
        self.verifier = self.verifier_entry.create(arguments)

    def load_drafter(
        self, checkpoint: Checkpoint, target: Model, tokenizer: Tokenizer, loaded: DraftModels
    ) -> None:
        """Any draft model or head that needs a part of the cache. One that `loaded` lacks is added to it."""
        name, entry = self.arguments.draft_model_name_or_path, self._drafter_entry
        if self.method == "none" or (is_head(name) if name else not self._takes_own_head):
            return
        key = (name, self.arguments.draft_model_quant_type, entry.needs_head)
        if key not in loaded:
            loaded[key] = load_drafter(self.arguments, entry.needs_head, checkpoint, target, tokenizer)
        if not isinstance(drafter := loaded[key], PublishedHead):
            self.draft_models = [drafter] if drafter else []
        elif entry.takes_head:
            self.head = drafter
        else:
            raise PredictorError(IS_A_HEAD)

    def speculation(
        self,
        runners: Sequence[ModelRunner],
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        config: Mapping[str, Any],
    ) -> Speculation:
        """`runners` are for the target and `draft_models`, and `config` is the target's config.json."""
        setup = Setup(
            arguments=self.arguments,
            runner=runners[0],
            draft_runner=next(iter(runners[1:]), None),
            head=self.head,
            tokenizer=tokenizer,
            end_tokens=end_tokens,
            policy_cuts=self.policy_entry.cuts,
            verifier_takes_random_drafts=self.verifier.takes_random_drafts,
        )
        drafter, model, sources = self._drafter_entry.create(setup), setup.runner.model, {}
        for name in built_in_names("decoding"):
            try:
                sources[name] = built_in_entry("decoding", name).create(setup, config)
            except PredictorError as error:
                self.refusals[name] = str(error)
        return Speculation(
            drafter, sources, self._policy, self._verifier_for, model.config.vocab_size, model.takes_trees
        )

    def require_decodable(self, settings: GenerationSettings) -> None:
        if refusal := self.refusals.get(settings.decode_strategy):
            raise PredictorError(refusal)

    def settled(self, settings: GenerationSettings) -> GenerationSettings:
        """With what the request's verifier fills in."""
        entry: VerifierEntry | None = built_in_entry("verifiers", self._choose_verifier(settings))
        if entry and entry.fill_in:
            settings = copy.copy(settings)
            vars(settings).update(entry.fill_in(settings, self.usual_length))
        return settings

    @property
    def is_isolated(self) -> bool:
        """Whether, at the predictor's own settings, the text depends on the drafts."""
        drafts = self.method != "none" or decoding_entry(self.arguments) is not None
        with blame(f"verifier {name_of(self.verifier)} failed", "mend its matches_plain method"):
            return drafts and not self.verifier.matches_plain(self.arguments)

    @property
    def usual_length(self) -> int:
        """Of a draft, for a request that sets none."""
        return self._drafter_entry.usual_length or (LONGEST_DRAFT if self.policy_entry.cuts else UNCUT_LENGTH)

    @property
    def _takes_own_head(self) -> bool:
        return self._drafter_entry.takes_head and not self._declines_own_head

    def _choose_verifier(self, settings: GenerationSettings) -> Any:
        if settings.speculate_verify_strategy is not None:
            return settings.speculate_verify_strategy
        decoding = decoding_entry(settings)
        return decoding.verifier if decoding else self._drafter_entry.verifier(settings)

    def _verifier_for(self, settings: GenerationSettings) -> Verifier:
        """A request that neither names nor brings one has the predictor's own plug-in."""
        choice = self._choose_verifier(settings)
        if (decoding := decoding_entry(settings)) and choice is decoding.verifier:
            own: Verifier = choice()
            return own
        entry: VerifierEntry | None = built_in_entry("verifiers", choice)
        return entry.create(settings) if entry else choice if isinstance(choice, Verifier) else self.verifier

    def _refuse_misfits(self) -> None:
        arguments, entry, method = self.arguments, self._drafter_entry, name_of(self.method)
        entry.refuse_misfits(arguments)
        has_model = arguments.draft_model_name_or_path is not None
        if entry.needs_head and self._declines_own_head:
            raise PredictorError(
                f"{method} needs a head, and draft_model_name_or_path is none; name one, or leave it out"
            )
        if arguments.draft_model_quant_type and not (has_model or self._takes_own_head or method == "none"):
            raise PredictorError(NOTHING_TO_QUANTIZE)
        if has_model and not entry.takes_draft_model:
            raise PredictorError(
                f"{method} takes no draft_model_name_or_path; use speculate_method auto or draft_model"
            )
        if arguments.draft_memory not in (None, "none") and not entry.keeps_memory:
            raise PredictorError(f"{method} keeps no draft_memory; use speculate_method auto")
        if self.policy_entry.reads_margins and not entry.gives_margins:
            raise PredictorError(f"{method} has no margins; use speculate_draft_policy fixed or cost")
