"""The engine's side of the plug-ins: asks them, and holds what they return to the rules."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from predictor.drafters.base import Drafter
from predictor.engine.job import Job
from predictor.engine.scheduler import Turn
from predictor.errors import PredictorError
from predictor.plugins import blame
from predictor.runtime.row import Row
from predictor.state.draft import NO_DRAFT, ROOT, Draft
from predictor.verifiers.base import Verdict, Verifier

LONGEST_DRAFT = 256


@dataclass
class Speculation:
    drafter: Drafter | None
    verifier: Verifier
    vocabulary: int
    longest_draft: int = LONGEST_DRAFT

    def draft(self, turns: list[Turn]) -> list[Turn]:
        """Gives each decoding turn its draft. One that may not be cut, and doesn't fit this step, waits."""
        if self.drafter is None:
            return turns
        cap = self.drafter.max_step_tokens or len(turns) * (LONGEST_DRAFT + 1)
        kept: list[Turn] = []
        spare = cap
        for turn in turns:
            if turn.is_decoding:
                job = turn.job
                if job.proposal is None:
                    # The closing token takes the last place, so no draft can overshoot the length limit.
                    job.proposal = self._propose(
                        self.drafter, job, min(self.longest_draft, job.remaining - 1, cap - 1)
                    )
                turn.draft = job.proposal
                with blame(f"verifier {type(self.verifier).__name__} failed", "mend its matches_plain"):
                    turn.may_cut = self.verifier.matches_plain(job.request.settings)
                needed = 1 if turn.may_cut else 1 + len(turn.draft)
                if needed > spare:
                    continue
                spare -= needed
            kept.append(turn)
        for turn in kept:
            if turn.may_cut:
                turn.draft = turn.draft.first(spare)
                spare -= len(turn.draft)
        return kept

    def _propose(self, drafter: Drafter, job: Job, limit: int) -> Draft:
        if limit < 1:
            return NO_DRAFT
        name = type(drafter).__name__
        with blame(f"drafter {name} failed", "it must return a Draft or a list of token ids"):
            proposal = drafter.propose(job.request, limit)
            draft = proposal if isinstance(proposal, Draft) else Draft(proposal)
        if draft and not 0 <= min(draft.tokens) <= max(draft.tokens) < self.vocabulary:
            raise PredictorError(
                f"drafter {name} proposed an unknown token; ids run from 0 to {self.vocabulary - 1}"
            )
        return (draft if self.verifier.takes_trees else draft.first_chain()).first(limit)

    def verify(self, turn: Turn, rows: Sequence[Row]) -> Verdict:
        draft = turn.draft
        if not draft:
            return Verdict((), rows[0].drawn)
        name = type(self.verifier).__name__
        with blame(f"verifier {name} failed", "it must return Verdict(path, token)"):
            nodes, closing = self.verifier.verify(draft, rows, turn.job.request)
            path, token = [operator.index(node) for node in nodes], operator.index(closing)
        steps = zip([ROOT, *path], path, strict=False)
        if not all(0 <= node < len(draft) and draft.parents[node] == parent for parent, node in steps):
            raise PredictorError(
                f"verifier {name} returned {path}, which is not a path of the draft; "
                "return node indices from the first level down, such as range(count) on a chain"
            )
        if not 0 <= token < self.vocabulary:
            raise PredictorError(
                f"verifier {name} closed with token {token}; ids run from 0 to {self.vocabulary - 1}"
            )
        return Verdict(path, token)

    def observe(self, turn: Turn, accepted: int) -> None:
        turn.job.proposal = None
        if self.drafter is not None:
            with blame(f"drafter {type(self.drafter).__name__} failed", "mend its observe method"):
                self.drafter.observe(turn.job.request, turn.draft, accepted)

    def release(self, job: Job) -> None:
        if self.drafter is not None:
            with blame(f"drafter {type(self.drafter).__name__} failed", "mend its release method"):
                self.drafter.release(job.request)
