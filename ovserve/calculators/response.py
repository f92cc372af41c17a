"""The stages from events to replies. Both read the same events, and one of them answers."""

from collections.abc import Iterable, Iterator

from ovserve import api
from ovserve.graph import Calculator, Input, Output, Packet
from ovserve.types import Event, Finish, Prompt, Reply, RequestError, Status


class PreparePartialResponseCalculator(Calculator):
    """Answers a streamed request, event by event."""

    prompt = Input(Prompt)
    event = Input(Event)
    reply = Output(Reply)

    writer: api.StreamWriter | None = None
    finishes: tuple[Finish, ...] = ()

    def process(self) -> Iterator[Packet]:
        if self.writer is None:
            if not _is_streamed(self.prompt.latest):
                self.event.close()
                return
            self.writer = api.stream_writer(self.prompt.latest)
        if event := self.event.value:
            if isinstance(event, Finish):
                self.finishes += (event,)
            for reply in self.writer.write(event):
                yield self.reply(reply)

    def close(self) -> Iterator[Packet]:
        if self.writer and not self.aborted:
            _check_whole(self.prompt.latest, self.finishes)
            yield from map(self.reply, self.writer.close())


class PrepareCompleteResponseCalculator(Calculator):
    """Answers any other request: with its events folded, or with the prompt itself."""

    prompt = Input(Prompt)
    event = Input(Event)
    reply = Output(Reply)

    events: list[Event]

    def open(self) -> None:
        self.events = []

    def process(self) -> None:
        if _is_streamed(self.prompt.latest):
            self.event.close()
        elif event := self.event.value:
            self.events.append(event)

    def close(self) -> Iterator[Packet]:
        prompt = self.prompt.latest
        if self.aborted or prompt is None or _is_streamed(prompt):
            return
        if prompt.request.task == "generate":
            _check_whole(prompt, self.events)
            yield self.reply(api.complete(prompt, self.events))
        else:
            yield self.reply(api.prepared(prompt))


def _is_streamed(prompt: Prompt) -> bool:
    return prompt.request.stream and prompt.request.task == "generate"


def _check_whole(prompt: Prompt, events: Iterable[Event]) -> None:
    """An answer that a node has cut off must not pass for a finished one."""
    finished = {event.choice for event in events if isinstance(event, Finish)}
    if len(finished) < len(prompt.inputs) * prompt.request.n:
        raise RequestError(
            "The answer was cut short: the graph's events ended without a Finish.",
            status=Status.INTERNAL,
        )
