"""Narrows a failing piece down to the guilty nodes, within a bounded number of builds, and enters the rulings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Set

from edged.graph.partition.flow import Piece
from edged.graph.partition.split import halves
from edged.jobs.compilation.drawings import Drafter, Drawing
from edged.jobs.compilation.journal import FAULTS, Journal
from edged.store.ledger import Outcome
from edged.text import counted, shape_text

MOST_TRIALS = 64
# A build of one node is quick, and settles that node for good.
MOST_TRIALS_OF_ONE = 256
_MOST_SUSPECTS = 3

Trial = Callable[[Drawing], Outcome | None]


def fault_text(outcome: Outcome) -> str:
    return f"TensorRT's builder crashed on it: {outcome.detail}" if outcome.kind == "crashed" else outcome.detail


class Inquiry:
    """Each call of `narrow` adds at least one ruling, so partitioning again always gets further."""

    def __init__(self, drafter: Drafter, journal: Journal, riders: Set[int], trial: Trial) -> None:
        self._drafter, self._journal, self._riders, self._trial = drafter, journal, riders, trial
        self._placer, self._flow = drafter.placer, drafter.placer.flow

    def narrow(self, piece: Piece, fault: Outcome, suspects: Collection[str] = ()) -> None:
        flow = self._flow
        named = [index for index in piece.members if flow.names[index] in suspects][:_MOST_SUSPECTS]
        # Once two of a kind are guilty, the others are likely to be.
        guilty = [flow.nodes[flow.positions[name]].op_type for name in self._excluded()]
        alike = [index for index in piece.members if guilty.count(flow.nodes[index].op_type) > 1]
        convictions = [self._try_alone(index) for index in dict.fromkeys([*named, *alike]) if len(piece.members) > 1]
        if not any(convictions):
            self._halve(piece, fault)

    def _excluded(self) -> list[str]:
        return [name for name in self._journal.rulings("exclude") if name in self._flow.positions]

    def _try_alone(self, index: int) -> bool:
        piece = self._flow.piece([index], self._riders)
        if not self._placer.can_stand_alone(piece) or self._journal.trials_made() >= MOST_TRIALS_OF_ONE:
            return False
        if fault := self._fault(self._drafter.draw(piece)):
            self._convict(piece, fault)
        return bool(fault)

    def _halve(self, piece: Piece, fault: Outcome) -> None:
        parts = halves(self._placer, piece, self._riders, [1] * len(piece.members))
        if parts is None or self._journal.trials_made() >= MOST_TRIALS:
            self._convict(piece, fault)
            return
        faults = [(part, found) for part in parts if (found := self._fault(self._drafter.draw(part)))]
        for part, found in faults:
            self._halve(part, found)
        if not faults:
            # No node is guilty: TensorRT fails only on the two sides together.
            self._journal.rule("cut", [self._flow.names[parts[1].members[0]]], fault_text(fault))

    def _fault(self, drawing: Drawing) -> Outcome | None:
        outcome = self._trial(drawing)
        return outcome if outcome and outcome.kind in FAULTS else None

    def _convict(self, piece: Piece, fault: Outcome) -> None:
        """The precision and the profile are heard first, since the fault may be theirs."""
        names = [self._flow.names[index] for index in piece.members]
        drawing, reason = self._drafter.draw(piece), fault_text(fault)
        if self._journal.trials_made() < MOST_TRIALS_OF_ONE:
            everything = [self._flow.names[index] for index in piece.nodes]
            if drawing.settings.precision == "fp16" and not self._trial(self._drafter.draw(piece, "seen", everything)):
                self._journal.rule("fp32", everything, reason)
                return
            typical = self._drafter.draw(piece, "typical")
            if typical.settings != drawing.settings and not self._trial(typical):
                reason = f"{_blame_on_profile(drawing)}. {reason}"
        if len(names) > 1:
            reason = f"it is one of {counted(len(names), 'node')} that fail together. {reason}"
        self._journal.rule("exclude", names, reason)


def _blame_on_profile(drawing: Drawing) -> str:
    spans = (drawing.settings.profile | drawing.settings.value_ranges).items()
    name, span = next((name, span) for name, span in spans if span.min != span.max)
    return (
        f"the shape profile is at fault: this builds for one shape, but not with {name!r} ranging from "
        f"{shape_text(span.min)} to {shape_text(span.max)}; fix or narrow the model's shapes with --shape"
    )
