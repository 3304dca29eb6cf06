"""The engine's side of the plug-ins: asks them, and holds what they return to the rules."""

import operator
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from predictor.arguments import LONGEST_DRAFT, GenerationSettings, fills_blocks
from predictor.drafters._mask_blocks import MaskBlocks
from predictor.drafters.base import Drafter, Order, Step
from predictor.engine.job import Failing, Job
from predictor.engine.plugins import blame
from predictor.engine.scheduler import Turn
from predictor.errors import PredictorError
from predictor.policies.base import DraftPolicy, Pass
from predictor.runtime.row import Row
from predictor.state.draft import NO_DRAFT, ROOT, Block, Draft, first_chain, surer_than
from predictor.verifiers.base import Verdict, Verifier


class Speculation:
    def __init__(
        self,
        drafter: Drafter | None,
        blocks: MaskBlocks,
        policy: DraftPolicy,
        verifier_for: Callable[[GenerationSettings], Verifier],
        vocabulary: int,
        takes_trees: bool,
    ) -> None:
        """`takes_trees` is whether the model does."""
        self.drafter = drafter
        self.blocks = blocks  # drafts for the requests that ask for blocks, in the drafter's place
        self.policy = policy
        self.verifier_for = verifier_for
        self._takes_trees = takes_trees
        self._vocabulary = vocabulary
        self._is_isolated: dict[Job, bool] = {}  # for each job that the drafter has been started on
        self._drafter_name = f"drafter {type(drafter).__name__}"
        self._policy_name = f"policy {type(policy).__name__}"
        self._bad_draft = blame(
            f"{self._drafter_name} failed", "it must return a Draft or a list of token ids"
        )
        self._bad_size = blame(f"{self._policy_name} failed", "it must return a whole number for each draft")

    def speculates(self, settings: GenerationSettings) -> bool:
        """Whether a request with these settings is ever given a draft."""
        return fills_blocks(settings) or self._uses_drafter(settings)

    def _uses_drafter(self, settings: GenerationSettings) -> bool:
        if self.drafter is None or fills_blocks(settings):
            return False
        most = settings.speculate_max_draft_token_num
        return most is None or most >= max(settings.speculate_min_draft_token_num, 1)

    def top_count(self, job: Job) -> int:
        """How many top tokens the job's rows must list."""
        if not self.speculates(job.request.settings):
            return 1
        drafter = self.blocks if self.drafter is None else self.drafter
        return max(drafter.top_count, self._verifier(job).top_count)

    def draft(self, turns: list[Turn]) -> list[Turn]:
        """Gives each decoding turn its draft. One that may not be cut, and doesn't fit this step, waits."""
        turns = self._ask_drafter(turns)
        for turn in turns:
            if turn.emits and fills_blocks(turn.job.request.settings):
                turn.draft = self.blocks.propose(turn.job.request, turn.job.remaining - 1)
                turn.may_cut, turn.keeps_nodes = False, not isinstance(turn.draft, Block)
        return turns

    def _ask_drafter(self, turns: list[Turn]) -> list[Turn]:
        drafting = [turn for turn in turns if turn.job in self._is_isolated and turn.is_decoding]
        if self.drafter is None or not drafting:
            return turns
        started, cap = time.perf_counter(), self.drafter.max_step_tokens
        for turn in drafting:
            turn.may_cut = not self._is_isolated[turn.job]
        unasked = [turn for turn in drafting if turn.job.proposal is None]
        _together_or_each(partial(self._propose, self.drafter, cap), unasked)
        for turn in drafting:
            turn.draft = turn.job.proposal or NO_DRAFT
        self._size(turns, time.perf_counter() - started)
        turns = [turn for turn in turns if not turn.job.fault]
        return turns if cap is None else _within(cap, turns)

    def _propose(self, drafter: Drafter, cap: int | None, turns: Sequence[Turn]) -> None:
        jobs, orders = [], []
        for turn in turns:
            job = turn.job
            wanted = job.request.settings.speculate_max_draft_token_num or LONGEST_DRAFT
            # The closing token takes the last place, so no draft can overshoot the length limit.
            limit = min(wanted, job.remaining - 1, cap - 1 if cap else wanted)
            if limit > 0 and job.proposal is None:
                terms = _call(self._policy_name, self.policy, "terms", not turn.may_cut)
                takes_trees = (
                    self._takes_trees and self._verifier(job).takes_trees and self.policy.takes_trees
                )
                jobs.append(job)
                orders.append(Order(request=job.request, limit=limit, takes_trees=takes_trees, terms=terms))
        with self._bad_draft:
            proposals = drafter.propose_batch(orders) if orders else []
            for job, order, proposal in zip(jobs, orders, proposals, strict=True):
                draft = proposal if isinstance(proposal, Draft) else Draft(proposal)
                if draft and not 0 <= min(draft.tokens) <= max(draft.tokens) < self._vocabulary:
                    raise PredictorError(
                        f"{self._drafter_name} proposed an unknown token; "
                        f"ids run from 0 to {self._vocabulary - 1}"
                    )
                draft = (draft if order.takes_trees else first_chain(draft)).first(order.limit)
                job.proposal = surer_than(draft, job.request.settings.speculate_min_confidence)

    def _size(self, turns: Sequence[Turn], drafting_seconds: float) -> None:
        for turn in turns:
            if turn.draft and not turn.may_cut:
                with Failing(turn.job), self._bad_size:
                    self._cut(turn, self.policy.size(turn.draft))
        rows = sum(turn.count + (0 if turn.may_cut else len(turn.draft)) for turn in turns)

        def size_batch(flexible: Sequence[Turn]) -> None:
            with self._bad_size:
                counts = self.policy.size_batch([turn.draft for turn in flexible], rows, drafting_seconds)
                for turn, count in zip(flexible, counts, strict=True):
                    self._cut(turn, count)

        _together_or_each(size_batch, [turn for turn in turns if turn.draft and turn.may_cut])

    def _cut(self, turn: Turn, count: int) -> None:
        if not 0 <= operator.index(count) <= len(turn.draft):
            raise PredictorError(
                f"{self._policy_name} chose {count} nodes of {len(turn.draft)}; return 0 to its length"
            )
        turn.cut(count)

    def verify(self, job: Job, draft: Draft, rows: Sequence[Row]) -> tuple[Draft, Verdict]:
        """Also returns the draft that the verdict is on: for a block, the tokens that filled it."""
        if isinstance(draft, Block):
            draft = draft.filled([row.drawn for row in rows])
        if not draft:
            return draft, Verdict((), rows[0].drawn)
        verifier = self._verifier(job)
        name = _verifier_name(verifier)
        with blame(f"{name} failed", "it must return Verdict(path, token)"):
            nodes, closing = verifier.verify(draft, rows, job.request)
            path, token = [operator.index(node) for node in nodes], operator.index(closing)
        for parent, node in zip([ROOT, *path], path, strict=False):
            if not (0 <= node < len(draft) and draft.parents[node] == parent):
                raise PredictorError(
                    f"{name} returned {path}, which is not a path of the draft; "
                    "return node indices from the first level down, such as range(count) on a chain"
                )
        if not 0 <= token < self._vocabulary:
            raise PredictorError(
                f"{name} closed with token {token}; ids run from 0 to {self._vocabulary - 1}"
            )
        return draft, Verdict(path, token)

    def observe(self, job: Job, step: Step) -> None:
        job.proposal = None
        if fills_blocks(job.request.settings):
            self.blocks.observe(job.request, step)
        if self.drafter is None or not self._uses_drafter(job.request.settings):
            return
        if job not in self._is_isolated:
            verifier = self._verifier(job)
            is_isolated = not _call(_verifier_name(verifier), verifier, "matches_plain", job.request.settings)
            _call(self._drafter_name, self.drafter, "start", job.request, is_isolated)
            self._is_isolated[job] = is_isolated
        _call(self._drafter_name, self.drafter, "observe", job.request, step)

    def observe_pass(self, finished: Pass) -> None:
        _call(self._policy_name, self.policy, "observe", finished)

    def release(self, job: Job) -> None:
        self.blocks.release(job.request)
        if self.drafter is not None and self._is_isolated.pop(job, None) is not None:
            _call(self._drafter_name, self.drafter, "release", job.request)

    def save(self) -> None:
        if self.drafter is not None:
            _call(self._drafter_name, self.drafter, "save")

    def _verifier(self, job: Job) -> Verifier:
        return self.verifier_for(job.request.settings)


def _verifier_name(verifier: Verifier) -> str:
    return f"verifier {type(verifier).__name__}"


def _together_or_each(work: Callable[[Sequence[Turn]], None], turns: Sequence[Turn]) -> None:
    """If a plug-in fails on a batch, it is asked about each turn alone, to find whose fault that is."""
    if len(turns) > 1:
        with suppress(PredictorError):
            return work(turns)
    for turn in turns:
        with Failing(turn.job):
            work([turn])


def _call(name: str, plugin: object, method: str, *arguments: object) -> Any:
    try:
        return getattr(plugin, method)(*arguments)
    except Exception:
        with blame(f"{name} failed", f"mend its {method} method"):
            raise


def _within(cap: int, turns: Sequence[Turn]) -> list[Turn]:
    """The turns whose decoding rows fit a drafter's cap. Drafts that may be cut share what is left."""
    kept, spare = [], cap
    for turn in turns:
        needed = turn.is_decoding + (0 if turn.may_cut else len(turn.draft))
        if needed <= spare:
            spare -= needed
            kept.append(turn)
    for turn in kept:
        if turn.may_cut:
            turn.cut(spare)
            spare -= len(turn.draft)
    return kept
