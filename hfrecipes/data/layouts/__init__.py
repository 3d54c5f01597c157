"""The table of layouts. Each is a function from a folder's files, a text or records to the recipe's columns."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hfrecipes.data.decoding import TextFile
from hfrecipes.data.layouts import chats, labels, search, spans, tools
from hfrecipes.data.records import Part, Request
from hfrecipes.data.versions import Since


@dataclass(frozen=True)
class Layout:
    name: str
    read: Callable[[Any, Request], Part | None]
    """None where the data is not in this layout."""
    fills: str
    """It is tried for a recipe that has one of these columns, unless an earlier layout has filled that."""
    example: str
    since: int = Since.FIELD_LAYOUTS
    reads: type = Part

    def suits(self, request: Request) -> bool:
        return request.has(self.since) and not request.spec.columns.keys().isdisjoint(self.fills.split())


_CHATS = "messages source prompt"

# In order: a layout takes what those above it have made of the data.
LAYOUTS = (
    Layout("a folder for each class", labels.class_folders, "label", "late/1.txt, lost/2.txt", reads=list),
    Layout("BEIR", search.beir, "passage", "corpus.jsonl, queries.jsonl, qrels/train.tsv", reads=list),
    Layout("fastText", labels.fasttext, "label", "__label__late Not here yet", since=1, reads=TextFile),
    Layout("CoNLL", spans.conll, "spans", "Ann B-who", since=1, reads=TextFile),
    Layout("a sheet from audit", tools.audit_sheet, "label", "text,label,suggested,label_next"),
    Layout("spaCy's pairs", tools.spacy_pairs, "spans label", '["Ann left", {"entities": [[0, 3, "who"]]}]'),
    Layout("Label Studio", tools.label_studio, "spans label", '{"data": {…}, "annotations": [{"result": […]}]}'),
    Layout("a word a row", spans.word_rows, "spans", "sentence_id,word,tag"),
    Layout("offsets", spans.offsets, "spans", '{"text": "Ann left", "spans": [[0, 3, "who"]]}', since=1),
    Layout("tokens with tags", spans.tagged_tokens, "spans", '{"tokens": ["Ann"], "tags": ["B-who"]}', since=1),
    Layout("extracted fields", spans.extracted_fields, "spans", '{"text": "Ann left", "fields": {"who": "Ann"}}'),
    Layout("repeated label columns", labels.repeated_columns, "label", "text,labels,labels"),
    Layout("a subject and a body", labels.several_texts, "text", "subject,body,label"),
    Layout("a score for each label", labels.scored_labels, "label", '{"text": "Hi", "cats": {"late": 1, "lost": 0}}'),
    Layout("labels by position", labels.multi_hot, "label", '{"text": "Hi", "labels": [0, 1, 0]}'),
    Layout("Prodigy's choices", tools.prodigy_choices, "label", '{"text": "Hi", "accept": ["late"]}'),
    Layout("a column for each label", labels.flag_columns, "label", "text,late,lost", since=1),
    Layout("several labels", labels.listed_labels, "label", '{"text": "Hi", "label": ["a", "b"]}', Since.WHOLE_COLUMNS),
    Layout("pairs marked as matches", search.marked_pairs, "passage", "query,passage,label"),
    Layout("lists of passages", search.passage_lists, "passage", '{"query": "When?", "pos": ["At 9"], "neg": ["No"]}'),
    Layout("OpenAI's preferences", chats.openai_preferences, "chosen", "input,preferred_output,non_preferred_output"),
    Layout("transcripts", chats.transcripts, _CHATS, r'{"chosen": "Human: Hi\n\nAssistant: Hello", "rejected": …}'),
    Layout("turns", chats.listed_turns, _CHATS, '{"messages": [{"role": …, "content": …}]}', Since.CONVERSATIONS),
    Layout("a prompt and its reply", chats.prompt_and_reply, _CHATS, "prompt,completion", Since.CONVERSATIONS),
    Layout("marked rows", tools.marked_rows, f"text passage {_CHATS}", "answer: reject", Since.CONVERSATIONS),
)


def laid_out(given: Any, request: Request) -> Any:
    """What the layouts that fit make of a list of files, a `TextFile` or a `Part`. With none, it is as given."""
    kind, taken = type(given), getattr(given, "layouts", ())
    for layout in LAYOUTS:
        if not (type(given) is kind is layout.reads and layout.suits(request)):
            continue
        is_filled = isinstance(given, Part) and layout.fills in given.uses
        if not is_filled and (part := layout.read(given, request)):
            taken = (*taken, layout.name)
            given = replace(part, layouts=taken)
    return given


def nearest_layout(part: Part, request: Request) -> str:
    """A line for a refusal: of the recipe's layouts, the one whose example shares most names with the file."""
    names = set(re.findall(r"[a-z]+", f"{part.columns} {part.head[:1]}"[:2000].lower()))
    own = [layout for layout in LAYOUTS if layout.suits(request) and layout.reads is Part and "{" in layout.example]
    if not own or request.for_inputs:
        return ""
    nearest = max(own, key=lambda layout: (len(names & set(re.findall(r"[a-z]+", layout.example))), -layout.since))
    return f"\nThe nearest layout that can be read is {nearest.name}: {nearest.example}"
