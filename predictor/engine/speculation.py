"""The engine's side of the plug-ins: asks them, and holds what they return to the rules."""

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from predictor.arguments import LONGEST_DRAFT, GenerationSettings
from predictor.drafters._source import Chunk, Source
from predictor.drafters.base import Drafter, Order, Step
from predictor.engine.explaining import account_of
from predictor.engine.job import Job, fail_on_error
from predictor.engine.plugins import blame
from predictor.engine.scheduler import ScheduledRequest
from predictor.errors import PredictorError
from predictor.grammar.constraint import Constraint
from predictor.grammar.drafts import fitted
from predictor.policies.base import DraftPolicy, Pass
from predictor.runtime.hidden_states import HiddenStates
from predictor.runtime.row import Row
from predictor.state.draft import NO_DRAFT, ROOT, Draft, as_draft, first_chain, surer_than
from predictor.verifiers.base import Explanation, Verdict, Verifier


class _Started(NamedTuple):
    drafter: Drafter
    is_isolated: bool


class Speculation:
    def __init__(
        self,
        drafter: Drafter | None,
        decoding_sources: Mapping[str, Source],
        policy: DraftPolicy,
        verifier_for: Callable[[GenerationSettings], Verifier],
        vocabulary: int,
        takes_trees: bool,
    ) -> None:
        """`decoding_sources` are by decode_strategy, as in DecodingEntry. `takes_trees` is the model's."""
        self.drafter = drafter
        self.policy = policy
        self.verifier_for = verifier_for
        self.explains = False
        """Whether each step leaves its job an `account`."""
        self._decoding_sources = decoding_sources
        self._takes_trees = takes_trees
        self._vocabulary = vocabulary
        self._started: dict[Job, _Started] = {}
        self._drafter_name = f"drafter {type(drafter).__name__}"
        self._policy_name = _name(policy)
        self._bad_draft = blame(
            f"{self._drafter_name} failed", "it must return a Draft or a list of token ids"
        )
        self._bad_size = blame(f"{self._policy_name} failed", "it must return a whole number for each draft")

    def speculates(self, settings: GenerationSettings) -> bool:
        """Whether a request with these settings is ever given a draft."""
        return self._drafter_for(settings) is not None

    def _drafter_for(self, settings: GenerationSettings) -> Drafter | None:
        most = settings.speculate_max_draft_token_num
        is_wanted = most is None or most >= max(settings.speculate_min_draft_token_num, 1)
        return self._decoding_sources.get(settings.decode_strategy, self.drafter if is_wanted else None)

    def top_count(self, job: Job) -> int:
        """How many top tokens the job's rows must list."""
        drafter = self._drafter_for(job.request.settings)
        return 1 if drafter is None else max(drafter.top_count, self._verifier(job).top_count)

    def needs_whole_cache(self, job: Job) -> bool:
        """Whether it is isolated, so that a head may not have rested during any of its text."""
        with suppress(PredictorError):  # `observe` meets it again, and ends the job
            return self._drafter_for(job.request.settings) is self.drafter and self._is_isolated(job)
        return False

    def _is_isolated(self, job: Job) -> bool:
        return not _call(self._verifier(job), "matches_plain", job.request.settings)

    def read(self, scheduled: Sequence[ScheduledRequest], hidden: Sequence[HiddenStates]) -> None:
        """After a pass, whose feeds had these hidden states if any: the drafter reads along."""
        if not isinstance(source := self.drafter, Source):
            return
        chunks = {
            job: Chunk(
                job.request,
                job.cached,
                job.cached + one.count,
                hidden[index] if hidden else None,
                bool(hidden) and self.needs_whole_cache(job),
            )
            for index, one in enumerate(scheduled)
            if not one.is_decoding and self._drafter_for((job := one.job).request.settings) is source
        }
        if chunks:
            with fail_on_error(*chunks):
                _call(source, "read", list(chunks.values()))

    def draft(self, scheduled: list[ScheduledRequest]) -> list[ScheduledRequest]:
        """Gives each that emits its draft. One that is isolated, and doesn't fit this step, waits."""
        scheduled = self._ask_drafter(scheduled)
        for one in scheduled:
            request = one.job.request
            if one.emits and (source := self._decoding_sources.get(request.settings.decode_strategy)):
                one.draft, one.is_isolated = as_draft(source.propose(request, one.job.draft_room)), True
        return scheduled

    def _ask_drafter(self, scheduled: list[ScheduledRequest]) -> list[ScheduledRequest]:
        started = (one for one in scheduled if one.job in self._started and one.is_decoding)
        drafting = [one for one in started if self._started[one.job].drafter is self.drafter]
        if self.drafter is None or not drafting:
            return scheduled
        began, cap = time.perf_counter(), self.drafter.max_step_tokens
        for one in drafting:
            one.is_isolated = self._started[one.job].is_isolated
        unasked = [one for one in drafting if one.job.proposal is None]
        _together_or_each(partial(self._propose, self.drafter, cap), unasked)
        for one in drafting:
            one.draft = one.job.proposal or NO_DRAFT
        self._size(scheduled, time.perf_counter() - began)
        scheduled = [one for one in scheduled if not one.job.fault]
        return scheduled if cap is None else _within(cap, scheduled)

    def _propose(self, drafter: Drafter, cap: int | None, scheduled: Sequence[ScheduledRequest]) -> None:
        jobs, orders = [], []
        for one in scheduled:
            job = one.job
            wanted = job.request.settings.speculate_max_draft_token_num or LONGEST_DRAFT
            limit = min(wanted, job.draft_room, cap - 1 if cap else wanted)
            if limit > 0 and job.proposal is None:
                terms = _call(self.policy, "terms", one.is_isolated)
                takes_trees = (
                    self._takes_trees and self._verifier(job).takes_trees and self.policy.takes_trees
                )
                jobs.append(job)
                orders.append(Order(request=job.request, limit=limit, takes_trees=takes_trees, terms=terms))
        with self._bad_draft:
            proposals = drafter.propose_batch(orders) if orders else []
            for job, order, proposal in zip(jobs, orders, proposals, strict=True):
                draft = as_draft(proposal)
                if draft and not 0 <= min(draft.tokens) <= max(draft.tokens) < self._vocabulary:
                    raise PredictorError(
                        f"{self._drafter_name} proposed an unknown token; "
                        f"ids run from 0 to {self._vocabulary - 1}"
                    )
                draft = (draft if order.takes_trees else first_chain(draft)).first(order.limit)
                if job.constraint:
                    draft = fitted(
                        draft, job.constraint, order.limit, order.takes_trees, order.terms.least_chance
                    )
                job.proposal = surer_than(draft, job.request.settings.speculate_min_confidence)

    def _size(self, scheduled: Sequence[ScheduledRequest], drafting_seconds: float) -> None:
        for one in scheduled:
            if one.draft and one.is_isolated:
                with fail_on_error(one.job), self._bad_size:
                    self._cut(one, self.policy.size(one.draft))
        rows = sum(one.count + (len(one.draft) if one.is_isolated else 0) for one in scheduled)

        def size_batch(flexible: Sequence[ScheduledRequest]) -> None:
            with self._bad_size:
                counts = self.policy.size_batch([one.draft for one in flexible], rows, drafting_seconds)
                for one, count in zip(flexible, counts, strict=True):
                    self._cut(one, count)

        _together_or_each(size_batch, [one for one in scheduled if one.draft and not one.is_isolated])

    def _cut(self, one: ScheduledRequest, count: int) -> None:
        if not 0 <= operator.index(count) <= len(one.draft):
            raise PredictorError(
                f"{self._policy_name} chose {count} nodes of {len(one.draft)}; return 0 to its length"
            )
        one.cut(count)

    def verify(self, job: Job, draft: Draft, rows: Sequence[Row]) -> tuple[Draft, Verdict]:
        """Also returns the draft that the verdict is on."""
        fed, draft = draft, draft.filled(rows)
        verifier = self._verifier(job)
        is_asked = bool(draft) or (verifier.sees_empty_drafts and self.speculates(job.request.settings))
        verdict = self._ask_verifier(verifier, job, draft, rows) if is_asked else Verdict((), rows[0].drawn)
        if is_asked and job.constraint:
            verdict = _grammatical(verdict, draft, rows, job.constraint)
        if self.explains:
            with blame(f"{_name(verifier)} failed", "mend its explain_verdict method"):
                is_lossy = is_asked and verifier.lossy and not verifier.matches_plain(job.request.settings)
                told = (
                    verifier.explain_verdict(draft, rows, job.request, verdict) if is_asked else Explanation()
                )
                job.account = account_of(
                    draft, rows if draft is fed or not draft else None, verdict, told, is_lossy
                )
        return draft, verdict

    def _ask_verifier(self, verifier: Verifier, job: Job, draft: Draft, rows: Sequence[Row]) -> Verdict:
        name = _name(verifier)
        with blame(f"{name} failed", "it must return Verdict(path, token)"):
            nodes, bonus = verifier.verify(draft, rows, job.request)
            path, token = [operator.index(node) for node in nodes], operator.index(bonus)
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
        return Verdict(path, token)

    def observe(self, job: Job, step: Step) -> None:
        job.proposal, request = None, job.request
        if (drafter := self._drafter_for(request.settings)) is None:
            return
        if job not in self._started:
            is_isolated = self._is_isolated(job)
            _call(drafter, "start", request, is_isolated)
            self._started[job] = _Started(drafter, is_isolated)
            job.lookahead = drafter.lookahead(request) if is_isolated and isinstance(drafter, Source) else 0
        _call(drafter, "observe", request, step)

    def observe_pass(self, finished: Pass) -> None:
        _call(self.policy, "observe", finished)

    def release(self, job: Job) -> None:
        if started := self._started.pop(job, None):
            _call(started.drafter, "release", job.request)

    def save(self) -> None:
        if self.drafter is not None:
            _call(self.drafter, "save")

    def _verifier(self, job: Job) -> Verifier:
        if job.verifier is None:
            job.verifier = self.verifier_for(job.request.settings)
        return job.verifier


def _grammatical(verdict: Verdict, draft: Draft, rows: Sequence[Row], constraint: Constraint) -> Verdict:
    """Whatever a verifier returns, its first forbidden token gives way to that row's draw."""
    tokens = [*(draft.tokens[node] for node in verdict.path), verdict.token]
    if (count := constraint.allowed_count(tokens)) == len(tokens):
        return verdict
    path = verdict.path[:count]
    drawn = rows[[ROOT, *path][-1] + 1].drawn
    if constraint.allowed_count([*tokens[:count], drawn]) > count:
        return Verdict(path, drawn)
    return Verdict(path[:-1], tokens[count - 1])  # of a block of masks, only the first row has the right mask


def _name(plugin: object) -> str:
    role = (
        "drafter"
        if isinstance(plugin, Drafter)
        else "policy"
        if isinstance(plugin, DraftPolicy)
        else "verifier"
    )
    return f"{role} {type(plugin).__name__}"


def _together_or_each(
    work: Callable[[Sequence[ScheduledRequest]], None], scheduled: Sequence[ScheduledRequest]
) -> None:
    """If a plug-in fails on a batch, it is asked about each request alone, to find whose fault that is."""
    if len(scheduled) > 1:
        with suppress(PredictorError):
            return work(scheduled)
    for one in scheduled:
        with fail_on_error(one.job):
            work([one])


def _call(plugin: object, method: str, *arguments: object) -> Any:
    try:
        return getattr(plugin, method)(*arguments)
    except Exception:
        with blame(f"{_name(plugin)} failed", f"mend its {method} method"):
            raise


def _within(cap: int, scheduled: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
    """Those whose decoding rows fit a drafter's cap. Those that are not isolated share what is left."""
    kept, spare = [], cap
    for one in scheduled:
        needed = one.is_decoding + (len(one.draft) if one.is_isolated else 0)
        if needed <= spare:
            spare -= needed
            kept.append(one)
    for one in kept:
        if not one.is_isolated:
            one.cut(spare)
            spare -= len(one.draft)
    return kept
