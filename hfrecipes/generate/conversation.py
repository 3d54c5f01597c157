"""A conversation with a chat model, which keeps its history."""

from collections.abc import Callable
from dataclasses import replace

from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Generation, Generator
from hfrecipes.generate.engine import TOO_LONG
from hfrecipes.generate.listener import Listener
from hfrecipes.generate.options import GenerationOptions

_OUTGROWN = "the conversation has outgrown the model's window, so it no longer sees the start"


class Conversation:
    """`turns` is the history, with a role and a content for each. It may be edited."""

    def __init__(self, generator: Generator, options: GenerationOptions, system: str | None = None) -> None:
        if not generator.predictor.takes_turns:
            raise UserError("This run's model holds no conversation. Use `hfrecipes generate`, or train `chat`.")
        self._generator, self._options = generator, replace(options, samples=1)
        self.turns = [{"role": "system", "content": system}] if system else []

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> Generation:
        """The reply, which `on_text` gets piece by piece. The oldest turns are left out where it would not fit."""
        system = [turn for turn in self.turns[:1] if turn["role"] == "system"]
        turns = [*self.turns[len(system) :], {"role": "user", "content": text}]
        for first in (at for at, turn in enumerate(turns) if turn["role"] == "user"):
            reply = self._reply(system + turns[first:], on_text)
            if not (reply.status == "refused" and reply.note.startswith(TOO_LONG)):
                break
        if reply.status != "refused":
            if first:
                note = "; ".join(filter(None, [_OUTGROWN, reply.note]))
                reply = replace(reply, status="unsure" if reply.status == "ok" else reply.status, note=note)
            self.turns += [turns[-1], {"role": "assistant", "content": reply.output}]
        return reply

    def _reply(self, turns: list[dict[str, str]], on_text: Callable[[str], None] | None) -> Generation:
        generator, listener = self._generator, Listener(on_text)
        (request,) = generator.requests([{generator.recipe.data.input_columns[0]: turns}], self._options)
        (reply,) = next(generator.batches([replace(request, row=request.row | {"_listener": listener})], self._options))
        listener.finish(reply.output)
        return reply
