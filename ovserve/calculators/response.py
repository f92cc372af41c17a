"""The stages from events to replies. Both read the same events, and one of them answers."""

from collections.abc import Iterator

from ovserve import api
from ovserve.graph import Calculator, Input, Output, Packet
from ovserve.types import Event, Prompt, Reply, RequestError, Status, Usage


class _ResponseCalculator(Calculator):
    prompt = Input(Prompt)
    event = Input(Event)
    reply = Output(Reply)

    owes_answer = False

    def close(self) -> None:
        if self.owes_answer and not self.aborted:
            raise RequestError(
                f"The answer was cut short: no Usage event reached the node {self.name!r}.",
                status=Status.INTERNAL,
            )


class PreparePartialResponseCalculator(_ResponseCalculator):
    """Answers a streamed request, event by event."""

    writer: api.StreamWriter

    def process(self) -> Iterator[Packet]:
        if prompt := self.prompt.value:
            if not _is_streamed(prompt):
                self.event.close()
                return
            self.writer = api.stream_writer(prompt)
            self.owes_answer = True
        if event := self.event.value:
            for reply in self.writer.write(event):
                yield self.reply(reply)
            if isinstance(event, Usage):
                self.owes_answer = False


class PrepareCompleteResponseCalculator(_ResponseCalculator):
    """Answers any other request: with its events folded, or with the prompt itself."""

    events: list[Event]

    def process(self) -> Iterator[Packet]:
        if prompt := self.prompt.value:
            if prompt.request.task != "generate":
                yield self.reply(api.prepared(prompt))
            if prompt.request.task != "generate" or _is_streamed(prompt):
                self.event.close()
                return
            self.events = []
            self.owes_answer = True
        if event := self.event.value:
            self.events.append(event)
            if isinstance(event, Usage):
                self.owes_answer = False
                yield self.reply(api.complete(self.prompt.latest, self.events))


def _is_streamed(prompt: Prompt) -> bool:
    return prompt.request.stream and prompt.request.task == "generate"
