"""The layouts of spans: character offsets, tokens with tags, a word a line, and fields that stand in the text."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from hfrecipes.data.columns import first_named, named, stated_columns
from hfrecipes.data.decoding import TextFile
from hfrecipes.data.records import (
    CONLL,
    Part,
    Record,
    Request,
    as_text,
    as_written,
    is_empty,
    one_text,
    parsed,
    written_list,
)
from hfrecipes.data.spans import OUTSIDE, as_list, from_fields, from_offsets, from_tags, is_tag, joined_tokens
from hfrecipes.data.spec import Row
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted

_NAMES = {
    "text": ("text", "sentence", "content", "document", "message"),
    "spans": ("spans", "entities", "annotations", "labels", "label", "ents"),
    "tokens": ("tokens", "words", "token", "word", "form"),
    "tags": ("tags", "ner_tags", "ner", "labels", "label", "tag", "ner_tag"),
}
_SENTENCE_IDS = ("sentence_id", "sentence #", "sent_id", "sentence_idx", "sentence_no", "sentence", "doc_id", "id")
_CONLL_U = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_COMMENT = re.compile(r"-DOCSTART-|# \S+ ?[=:]")
_LONGEST_SENTENCE = 1_000_000


def _columns(part: Part, request: Request) -> tuple[str, ...]:
    """The user's columns for the text, the spans, the tokens and the tags. One that it lacks has an empty name."""
    if "spans" not in request.spec.annotations or part.plain:
        return ("",) * 4
    stated = stated_columns(part, request)
    text, spans, tokens, tags = (stated.get(name) or first_named(part, *names) for name, names in _NAMES.items())
    is_list = any(isinstance(cell, list) for cell in part.filled(text))
    if "text" in stated and is_list and request.has(Since.FIELD_LAYOUTS):
        text, tokens = "", text
    return text, spans, tokens, stated.get("spans") or tags


def _holds_words(part: Part, column: str) -> bool:
    """Whether it holds tokens or tags, and not objects such as spans or Prodigy's tokens."""
    first = written_list(part.head[0].get(column)) if part.head else None
    return not is_empty(first) and isinstance(first[0] if isinstance(first, list | tuple) else first, str | int)


def offsets(part: Part, request: Request) -> Part | None:
    text, spans, tokens, tags = _columns(part, request)
    if request.for_inputs or not (text and spans) or (tokens and tags == spans and _holds_words(part, spans)):
        return None
    if tokens and request.has(Since.FIELD_LAYOUTS) and not _holds_words(part, tokens):
        part = replace(part, uses={**part.uses, "tokens": []})
    return _marked(part, request, text, spans, from_offsets)


def extracted_fields(part: Part, request: Request) -> Part | None:
    """The file of `extract`: each value that stands in the text is a span, with its field's name."""
    text, fields = _columns(part, request)[0], first_named(part, "fields", "json", "extraction")
    if request.for_inputs or not (text and any(isinstance(parsed(cell), Mapping) for cell in part.filled(fields))):
        return None
    return _marked(part, request, text, fields, from_fields)


def _marked(part: Part, request: Request, text: str, marks: str, read_spans: Callable[..., object]) -> Part:
    def make(cells: Row) -> Row:
        if is_empty(cells.get(text)):
            return {"text": None}
        written = as_written(one_text(text, cells[text], request))
        return {"text": written, "spans": read_spans(written, cells.get(marks), request)}

    return part.making(make, text=[text], spans=[marks])


def tagged_tokens(part: Part, request: Request) -> Part | None:
    text, _, tokens, tags = _columns(part, request)
    is_enough = not text if request.for_inputs else bool(tags)
    return _tagged(part, request, tokens, tags) if tokens and is_enough else None


def _tagged(part: Part, request: Request, tokens: str, tags: str) -> Part:
    seen = {tag for cell in part.filled(tags) for tag in as_list(cell)}
    # With no tag for "outside", as with parts of speech, neighbours with one tag are not one span.
    word_by_word = request.has(Since.FIELD_LAYOUTS) and not any(is_tag(tag) or tag.isdecimal() for tag in seen)

    def make(cells: Row) -> Row:
        words = as_list(cells.get(tokens))
        if request.has(Since.FIELD_LAYOUTS):
            words = [word.strip() or word for word in words]
        text, places = joined_tokens(words)
        row: Row = {"text": text if words else None, "tokens": words}
        if words and not request.for_inputs:
            row["spans"] = from_tags(places, as_list(cells.get(tags)), request, word_by_word)
        return row

    return part.making(make, text=[tokens], tokens=[tokens], spans=[] if request.for_inputs else [tags])


def _by_content(part: Part, request: Request, columns: Sequence[str]) -> Part:
    """Among columns with a value for each word, finds the words and the tags where no name or setting tells."""
    values = {column: [value for cell in part.filled(column) for value in cell] for column in columns}
    _, _, tokens, tags = _columns(part, request)
    tagged = [column for column in columns if column != tokens and _mostly(list(map(is_tag, values[column])))]
    if not tags:  # CoNLL-2003 has phrases beside its names, and GermEval the few names that lie inside others.
        names = [column for column in tagged if not {"B-NP", "I-NP"} & set(values[column])] or tagged
        last = "UPOS" if "UPOS" in columns else columns[-1]
        tags = min(names, key=lambda column: values[column].count("O"), default=last)
        if others := [column for column in [*tagged, "XPOS"] if column in columns and column != tags]:
            request.tell(f"{part.name} has more tags, which are picked as in data.columns.spans={quoted(others[0])}")
    if not tokens:  # The first that varies as words do. Lemmas, which do too, come after them.
        others = [column for column in columns if column != tags] or [tags]
        variety = {column: sum(any(map(str.isalpha, value)) for value in set(values[column])) for column in others}
        tokens = next(column for column in others if variety[column] >= 0.8 * max(variety.values()))
    return _tagged(part, request, tokens, tags)


def _mostly(flags: Sequence[bool]) -> bool:
    return sum(flags) > len(flags) / 2


def word_rows(part: Part, request: Request) -> Part | None:
    """Rows with one id are a sentence. An empty id goes on with the one above, as in Kaggle's files."""
    ids = named(part, *_SENTENCE_IDS)
    key = next((name for name in ids if 0 < len(set(map(as_text, part.filled(name)))) < len(part.head) / 1.5), "")
    text, _, tokens, _ = _columns(part, request)
    words = part.filled(tokens or text) if key and key != (tokens or text) else []
    if not _mostly([not isinstance(word, list) and " " not in as_text(word).strip() for word in words]):
        return None
    columns = [column for column in part.columns if column != key]
    if len(columns) < 2 and not request.for_inputs:
        raise UserError(f"{part.name} has a word a row, and no column of tags. Add one.")

    def records() -> Iterator[Record]:
        sentence = None
        for record in part.records():
            if record.broken or record.unwanted or is_empty(list(record.cells.values())):
                yield record
                continue
            number = as_text(record.cells.get(key)).strip()
            if sentence and number not in ("", sentence.cells[key]):
                yield sentence
                sentence = None
            sentence = sentence or Record({key: number} | {column: [] for column in columns}, record.place)
            for column in columns:
                sentence.cells[column].append(as_text(record.cells.get(column)).strip())
        if sentence:
            yield sentence

    return _by_content(replace(part, records=records, uses={"sentences": [key]}), request, columns)


def conll(text: TextFile, request: Request) -> Part | None:
    """A word a line in columns, and a blank line after each sentence."""
    reads_columns, head = request.has(Since.CONLL_COLUMNS), text.head(20_000).split("\n")[:200]
    sample = [_cells(line) for line in head if line.strip() and not _COMMENT.match(line)]
    sample = [cells for cells in sample if not (reads_columns and cells[0].startswith("#"))]
    columns = _conll_columns(sample, text) if reads_columns and sample else ["tokens", "tags"]
    tagged = sum(any(map(is_tag, cells if reads_columns else cells[-1:])) for cells in sample if len(cells) > 1)
    is_conll = text.file.suffix in CONLL or columns == _CONLL_U or tagged > 0.8 * len(sample)
    is_table = sample[:1] == [columns] and all(line.strip() for line in head[:-1])
    is_table = is_table or _mostly([cells[0].endswith((",", ";")) for cells in sample])
    if "spans" not in request.spec.annotations or (reads_columns and is_table) or not is_conll:
        return None

    # Where tags are like B-PER, the last word of a title is not one more label.
    marked = sum(any(is_tag(cell) and len(cell) > 2 for cell in cells) for cells in sample)
    needs_marks = reads_columns and marked > len(sample) - tagged

    def is_word(line: str) -> bool:
        cells = _cells(line)
        is_comment = line.startswith("#") and len(cells) != len(columns) and not is_tag(cells[-1])
        is_extra = columns == _CONLL_U and re.fullmatch(r"\d+[-.]\d+", cells[0])  # A contraction, or an unsaid word.
        return not (_COMMENT.match(line) or (reads_columns and (is_comment or is_extra or cells == columns)))

    def fitted(line: str) -> list[str]:
        cells = _cells(line)
        if columns == _CONLL_U and len(cells) > 3:
            return (cells + ["_"] * len(columns))[: len(columns)]
        if len(cells) > len(columns) == 2:  # The word has a space in it.
            return [" ".join(cells[:-1]) if reads_columns else cells[0], cells[-1]]
        return [cells[0], *[""] * (len(columns) - 2), cells[1]] if len(cells) == 2 else cells

    def records() -> Iterator[Record]:
        numbered = ((number, line) for number, line in enumerate(text.lines(), 1) if is_word(line))
        for is_blank, group in itertools.groupby(numbered, lambda pair: not pair[1].strip()):
            if not is_blank:
                lines = {number: fitted(line) for number, line in itertools.islice(group, _LONGEST_SENTENCE + 1)}
                yield _sentence(text.name, lines, columns, needs_marks=needs_marks)

    return _by_content(Part(text.name, columns, records), request, columns)


def _conll_columns(sample: list[list[str]], text: TextFile) -> list[str]:
    """CoNLL-U's names, those of a header, or else positions."""
    width, first = max(2, statistics.mode(map(len, sample))), sample[0]
    if first[0].startswith("1") and (width == len(_CONLL_U) or (width > 8 and text.file.suffix == ".conllu")):
        return _CONLL_U
    if len(first) == width and not any(map(is_tag, first)) and {*map(str.lower, first)} & {*_NAMES["tokens"]}:
        return first
    return [str(position) for position in range(1, width + 1)]


def _cells(line: str) -> list[str]:
    return line.rstrip().split("\t") if "\t" in line.strip() else re.split(" +", line.strip(" \t\n"))


def _sentence(name: str, lines: Mapping[int, list[str]], columns: Sequence[str], *, needs_marks: bool) -> Record:
    place = f"{name}, line {min(lines)}"
    if len(lines) > _LONGEST_SENTENCE:
        return Record({}, place, f"a sentence has over {_LONGEST_SENTENCE:,} lines")
    for number, cells in lines.items():
        lacks_tag = len(cells) == 1 or (needs_marks and cells[-1] not in OUTSIDE and not any(map(is_tag, cells)))
        if lacks_tag or len(cells) != len(columns):
            fault = "has no tag beside it" if lacks_tag else f"is not {len(columns)} cells, as other lines are"
            return Record({}, f"{name}, line {number}", f'"{" ".join(filter(None, cells))[:80]}" {fault}')
    return Record(dict(zip(columns, map(list, zip(*lines.values(), strict=True)), strict=True)), place)
