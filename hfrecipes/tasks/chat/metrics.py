"""Judges an assistant's replies: by their words, and by the tools that they call."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from hfrecipes.data.conversations import split_reasoning
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.metrics.stats import Measured
from hfrecipes.modeling.conversation import uses_tools
from hfrecipes.modeling.prompts import Shot
from hfrecipes.modeling.tool_calls import as_output, calls_of, from_output
from hfrecipes.tasks.evaluator import SHOWN_MISTAKES, Case, Errors
from hfrecipes.tasks.writing import WritingEvaluator

Messages = list[dict[str, Any]]

_OF_CALLS = ("tool_match", "call_match")


def messages_of(row: Row) -> Messages:
    if not isinstance(messages := row.get("messages"), list) or not all(isinstance(turn, dict) for turn in messages):
        raise UserError(
            f"The objective reads `messages`, a list of dicts with a role and a content, and "
            f"{row.get('_place', 'the input')} has none. Declare it as list[dict], or have the mapper return it."
        )
    return messages


def learned_replies(messages: Messages) -> Iterator[tuple[int, Shot]]:
    """Each with its place, and the turn before it."""
    for at, (before, turn) in enumerate(itertools.pairwise(messages), 1):
        if turn["role"] == "assistant" and turn.get("weight", True):
            yield at, Shot(before["content"], as_output(split_reasoning(turn["content"])[1].strip(), calls_of(turn)))


def _calls(output: str) -> list[tuple[str, str]]:
    """In an order of their own, and with 5.0 as 5."""
    whole = json.JSONDecoder(parse_float=lambda text: int(number) if (number := float(text)).is_integer() else number)
    given = (
        (name, {key: each for key, each in own.items() if each is not None}) for name, own in from_output(output)[1]
    )
    return sorted((name, json.dumps(whole.decode(json.dumps(own)), sort_keys=True)) for name, own in given)


def _matches(case: Case, output: str) -> dict[str, bool] | None:
    """None unless the turn calls tools, or answers a user who has offered some."""
    history, true, said = case.row["messages"], _calls(case.references[0]), _calls(output)
    if not (true or (uses_tools(history) and history[-1]["role"] == "user")):
        return None
    return {"tool_match": [name for name, _ in said] == [name for name, _ in true], "call_match": said == true}


@dataclass(frozen=True, kw_only=True)
class ReplyEvaluator(WritingEvaluator):
    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """The last reply of each conversation that is learned. With tools, every one."""
        cases = []
        for row in rows:
            replies = list(learned_replies(messages := messages_of(row)))
            for at, (asked, reply) in replies if uses_tools(messages) else replies[-1:]:
                cases.append(Case(row | {"messages": messages[:at]}, asked, [reply], whole_row=row))
        return cases

    def shots(self, row: Row) -> Iterator[Shot]:
        return (shot for _, shot in learned_replies(messages_of(row)))

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        return "call_match" if any(_calls(case.references[0]) for case in cases) else super().default_primary(cases)

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[str]) -> Mapping[str, Measured]:
        """The words are compared only where the right reply calls nothing."""
        matches, measured = list(map(_matches, cases, outputs)), {}
        for name in _OF_CALLS:
            if any(matches) or name in names:
                measured[name] = [(match[name], 1) if match else (0, 0) for match in matches]
        spoken = [replace(case, references=[]) if _calls(case.references[0]) else case for case in cases]
        of_words = [name for name in names if name not in _OF_CALLS]
        if not any(case.references for case in spoken):
            of_words = [name for name in of_words if name == self.primary]
        return {**measured, **super().measure(of_words, spoken, outputs)}

    def countable(self) -> list[str]:
        return [*super().countable(), *_OF_CALLS]

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> Errors | None:
        by_tool, mistakes = defaultdict[str, list[dict[str, bool]]](list), []
        for at, (case, output) in enumerate(zip(cases, outputs, strict=True)):
            if found := _matches(case, output):
                by_tool[", ".join(name for name, _ in _calls(case.references[0])) or "(none)"].append(found)
                mistakes += [] if found["call_match"] else [at]
        if not by_tool:
            return super().errors(cases, outputs)
        table = [
            [tool, f"{len(own):,}", *(f"{fmean(each[name] for each in own):.1%}" for name in _OF_CALLS)]
            for tool, own in sorted(by_tool.items(), key=lambda pair: fmean(each["call_match"] for each in pair[1]))
        ]
        header = ["tool", "turns", "right tool", "and arguments"]
        note = f"{len(mistakes):,} of the {sum(map(len, by_tool.values())):,} turns have a mistake."
        return Errors("Each tool, the weakest first", [header, *table[:40]], note, mistakes[:SHOWN_MISTAKES])
