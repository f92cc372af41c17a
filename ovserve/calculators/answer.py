"""The stages from a prompt to events."""

from collections.abc import AsyncIterator, Iterator
from contextlib import closing

from ovserve.chat.answer import Answer
from ovserve.chat.model import ChatModel
from ovserve.engine.interface import Engine, Generation
from ovserve.graph import Calculator, Input, Output, Packet, SideInput
from ovserve.text.streaming import ChoiceStreamer
from ovserve.types import Event, Prompt, TextPiece, TokenBatch


class GenerateCalculator(Calculator):
    """Gives the prompt's jobs to the engine. A choice's index on STOP ends that choice."""

    prompt = Input(Prompt)
    stop = Input(int, optional=True)
    engine = SideInput(Engine)
    tokens = Output(TokenBatch)

    # STOP arrives while the call for PROMPT is still yielding tokens.
    input_handler = "ImmediateInputStreamHandler"
    max_in_flight = 2

    generation: Generation

    async def process(self) -> AsyncIterator[Packet]:
        prompt, stopped_choice = self.prompt.value, self.stop.value
        if stopped_choice is not None:
            self.generation.stop(stopped_choice)
        elif prompt.request.task == "generate":
            self.generation = self.engine.value.submit(prompt.jobs)
            with closing(self.generation):
                async for batch in self.generation:
                    yield self.tokens(batch)


class TextStreamerCalculator(Calculator):
    """Decodes tokens as they come, and watches for stop strings."""

    prompt = Input(Prompt)
    tokens = Input(TokenBatch)
    model = SideInput(ChatModel)
    text = Output(TextPiece)
    stop = Output(int, optional=True)

    unfinished: dict[int, ChoiceStreamer]

    def process(self) -> Iterator[Packet]:
        if prompt := self.prompt.value:
            model = self.model.value
            markers = model.format.marker_ids if prompt.request.messages else frozenset()
            self.unfinished = {
                choice: ChoiceStreamer(
                    model.tokenizer, prompt.request, job, markers, prompt.turn_ends
                )
                for job in prompt.jobs
                for choice in range(job.choice, job.choice + job.sequences)
            }
        batch = self.tokens.value
        if batch is None or batch.choice not in self.unfinished:
            return
        piece = self.unfinished[batch.choice].feed(batch)
        yield self.text(piece)
        if piece.finish:
            del self.unfinished[batch.choice]
            if not self.unfinished:
                self.tokens.close()
            elif not batch.finish:
                yield self.stop(batch.choice)


class ParseOutputCalculator(Calculator):
    """Splits the model's text into answer, reasoning and tool calls."""

    prompt = Input(Prompt)
    text = Input(TextPiece)
    model = SideInput(ChatModel)
    event = Output(Event)

    answer: Answer

    def process(self) -> Iterator[Packet]:
        if prompt := self.prompt.value:
            model = self.model.value
            self.answer = Answer(model.format, prompt, piece=model.tokenizer.piece)
        if piece := self.text.value:
            for event in self.answer.feed(piece):
                yield self.event(event)
