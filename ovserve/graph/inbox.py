"""MediaPipe's input policies, which all follow from one rule.

A group of inputs fires at its earliest queued timestamp, once the bound of every empty input in
the group is past it.
"""

from collections.abc import Sequence

from ovserve.graph.plan import NodePlan
from ovserve.graph.streams import Inlet
from ovserve.graph.timestamps import DONE


class Inbox:
    """The inputs of a node, as one group."""

    def __init__(self, plan: NodePlan, inlets: list[Inlet]) -> None:
        self.inlets = inlets
        self.horizon = DONE
        """No later call has a timestamp before this. It is known once `peek` has run."""
        self._closes_early = plan.closes_early

    def peek(self) -> int | None:
        """The timestamp of the next call, if that call can be made now."""
        first = bound = DONE
        for inlet in self.inlets:
            if inlet.queue:
                if inlet.queue[0][0] < first:
                    first = inlet.queue[0][0]
            elif inlet.source.bound < bound:
                bound = inlet.source.bound
        if first < bound:
            self.horizon = first
            return first
        self.horizon = bound
        return None

    def take(self, timestamp: int) -> None:
        """Moves the packets that `peek` found to their ports."""
        for inlet in self.inlets:
            queue = inlet.queue
            if queue and queue[0][0] == timestamp:
                if len(queue) == inlet.limit:
                    inlet.source.writer.relieve()
                inlet.value = inlet.latest = queue.popleft()[1]
            else:
                inlet.value = None

    def finished(self) -> bool:
        return (any if self._closes_early else all)(inlet.done for inlet in self.inlets)


class GroupedInbox(Inbox):
    """Inputs in several groups, which do not wait for each other."""

    def __init__(self, plan: NodePlan, inlets: list[Inlet]) -> None:
        super().__init__(plan, inlets)
        self._groups = [Inbox(plan, [inlets[at] for at in group]) for group in plan.groups]
        # A back edge's bound follows this node's own, and so would hold it still for ever.
        self._leading = [g for g in self._groups if not all(i.back_edge for i in g.inlets)]
        for group in self._groups:
            if len(group.inlets) == 1 and group not in self._leading:
                group.inlets[0].watches_bound = False
        self._together = plan.groups_fire_together
        self._firing: Sequence[Inbox] = ()

    def peek(self) -> int | None:
        earliest = None
        for group in self._groups:
            timestamp = group.peek()
            if timestamp is None:
                if group.horizon == DONE:
                    self._groups = [other for other in self._groups if other is not group]
                continue
            if earliest is None or timestamp < earliest:
                earliest, self._firing = timestamp, (group,)
            elif timestamp == earliest and self._together:
                self._firing = (*self._firing, group)
        self.horizon = DONE
        for group in self._leading:
            if group.horizon < self.horizon:
                self.horizon = group.horizon
        return earliest

    def take(self, timestamp: int) -> None:
        for inlet in self.inlets:
            inlet.value = None
        for group in self._firing:
            group.take(timestamp)


def make_inbox(plan: NodePlan, inlets: list[Inlet]) -> Inbox:
    return (GroupedInbox if len(plan.groups) > 1 else Inbox)(plan, inlets)
