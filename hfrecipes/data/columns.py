"""Finds the recipe's columns among the user's: by setting, by name, or by one of the usual names."""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hfrecipes.data.records import Part, Request, as_text, is_nested, listing
from hfrecipes.data.spec import PROMPT_COLUMNS, Data
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted

_USUAL_NAMES = {
    "text": "texts sentence sentences content contents body document article passage paragraph review comment tweet "
    "story message description 文本 内容 正文 句子",
    "keywords": "keyword concepts concept_set tags terms keyphrases words mr 关键词 关键字",
    "facts": "mr attributes",
    "fields": "json output outputs target extraction answer",
    "query": "question anchor queries",
    "passage": "positive context document answer text",
    "negatives": "negative hard_negatives hard_negative",
    "title": "name heading theme topic 标题 题目",
    "lines": "text poem verses paragraphs content body 正文 内容",
    "tune": "title rhythmic cipai 词牌 词牌名 标题",
    "source": "src input inputs prompt question instruction mr",
    "target": "tgt output outputs completion answer response summary ref reference",
    "label": "labels class category sentiment score gold_label is_duplicate quality target 标签 类别",
    "messages": "conversation conversations dialogue dialog chat turns",
    "prompt": "instruction question query",
}
_OF_WORDS, _OF_TAGS = {"word", "words", "token", "tokens"}, {"tag", "tags", "label", "labels", "nertags", "ner"}
_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("#1 String", "#2 String"),
)
LABEL_HISTORY = ("label_round", "label_reason")
"""In which round `audit` asked for a row's label, and why. A table keeps them, with an underscore before."""
_ROW_NUMBER = re.compile(r"(?:^|[\W_])(?i:id|idx|index|uuid)$|[a-z]I[dD]$|^(?:Unnamed: |column )\d+$")


def name_key(name: str) -> str:
    """A column's name without the case, spacing and underscores that people vary."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


def is_row_number(column: str) -> bool:
    return bool(_ROW_NUMBER.search(column))


def header_key(column: str) -> str:
    """A repeated header is numbered "text (2)", and is as good a match as the first."""
    return name_key(re.sub(r" \(\d+\)$", "", column))


def usual_names(name: str, spec: Data) -> set[str]:
    names = _USUAL_NAMES.get(name, "").split()
    if name == "text":
        names += [first for first, _ in _PAIRS] if "text_pair" in spec.columns else ["text_a"]
        if spec.unit == "poem":
            names += ["lines", "poem", "verses", "paragraphs", "lyrics"]
        if "fields" in spec.annotations:
            names += ["input", "source"]
        elif "keywords" in spec.columns or spec.facts:
            names += ["target", "ref", "reference", "output", "completion", "lines", "paragraphs"]
    elif name == "text_pair":
        names += [second for _, second in _PAIRS]
    return {name_key(usual) for usual in names}


def known_columns(header: Sequence[str], request: Request) -> set[str]:
    """The recipe's columns that this row would name if it were the header."""
    keys = {name_key(cell) for cell in header if len(cell) < 200}
    spec, found = request.spec, set()
    if "spans" in spec.annotations and request.has(Since.FIELD_LAYOUTS) and keys & _OF_WORDS and keys & _OF_TAGS:
        return set(spec.columns)
    for name in spec.columns:
        theirs = spec.names.get(name, name)
        if keys & {name_key(name), *usual_names(name, spec), name_key(name if theirs.isdecimal() else theirs)}:
            found.add(name)
        elif spec.columns[name] == list[dict] and keys & usual_names("source", spec):
            found.add(name)  # A prompt stands for a conversation, and a conversation for a prompt and its reply.
        elif name in (*PROMPT_COLUMNS, "target") and keys & {"messages", *usual_names("messages", spec)}:
            found.add(name)
    return found


def find_column(wanted: str, columns: Sequence[str]) -> str:
    """The column with that name, else the one at that position from 1. The name is empty where there is none."""
    found = [wanted] if wanted in columns else [column for column in columns if name_key(column) == name_key(wanted)]
    if not found and re.fullmatch(r"\d{1,9}", wanted) and 1 <= int(wanted) <= len(columns):
        return columns[int(wanted) - 1]
    return found[0] if found else ""


def named(part: Part, *names: str) -> list[str]:
    """The columns that have one of these names, in the names' order."""
    return [column for name in names for column in part.columns if header_key(column) == name_key(name)]


def first_named(part: Part, *names: str) -> str:
    """The name is empty where there is none."""
    return next(iter(named(part, *names)), "")


def matched_columns(part: Part, request: Request, but: str = "") -> dict[str, str]:
    """The user's name for each of the recipe's columns that the file has, and that no layout has filled."""
    spec = request.spec
    wanted, free = [name for name in spec.columns if name not in part.uses], part.free
    if part.plain:
        return {name: name for name in wanted if name in part.columns}
    unused = replace(part, columns=[column for column in part.columns if column in free or name_key(column) in wanted])
    guessed, chosen = [name for name in wanted if name != but], stated_columns(part, request)
    _add_matches(chosen, {name: {name_key(name)} for name in guessed}, unused, request)
    pair = [find_column(name, part.columns) for name in ("question", "sentence")]  # QNLI
    if "text_pair" in spec.columns and not {*chosen, *part.uses} & {"text", "text_pair"} and pair[0] and pair[1]:
        chosen.update(text=pair[0], text_pair=pair[1])
    # An input that lacks the column which the user named for training may hold anything under a usual name.
    unnamed = [name for name in guessed if spec.names.get(name, "1").isdecimal()]
    _add_matches(chosen, {name: usual_names(name, spec) for name in unnamed}, unused, request)
    if spec.prompt:
        chosen = {name: theirs for name, theirs in chosen.items() if name not in PROMPT_COLUMNS or name in spec.names}
    if spec.declared_labels and "label" in guessed and "label" not in chosen:
        chosen |= _column_of_labels(unused, request, chosen)
    if _takes_lone_column(part, request) and not (chosen or part.uses):
        chosen[request.needed[0]] = part.columns[0]
        if "label" in spec.columns and request.needed == ("text",):  # `audit` will put more columns beside it.
            request.chosen["data.columns.text"] = part.columns[0]
    return {name: chosen[name] for name in wanted if name in chosen}


def missing_columns(part: Part, request: Request, chosen: Mapping[str, str]) -> str | None:
    """The refusal of a file that lacks some. It advises a setting only where other columns could stand in."""
    spec = request.spec
    missing = [name for name in request.needed if name not in (*chosen, *part.uses, spec.facts)]
    if not missing or part.plain:
        return None
    stated = {name: theirs for name, theirs in spec.names.items() if not theirs.isdecimal()}
    lacked = " or ".join(f'{name} ("{stated[name]}" in training)' if name in stated else name for name in missing)
    message = f"{part.name} has no column for {lacked}. Its columns are: {listing(part.columns)}."
    spare = [column for column in part.free if column not in chosen.values()]
    if all(spec.columns[name] is str for name in missing) and missing != ["label"]:
        spare = [name for name in spare if not any(map(is_nested, part.filled(name)))]
    if len(spare) >= len(missing) or request.for_inputs:
        message += f"\nSay which to use, as in {' '.join(f'data.columns.{name}=NAME' for name in missing)}"
        message += ", or give a prompt column and a completion column" if spec.is_conversation else ""
    if missing == ["label"] and request.reading.keeps_unlabelled:
        message += "\nIf no row has a label yet, name the labels, as in --labels a,b,c"
    return message


def _column_of_labels(part: Part, request: Request, chosen: Mapping[str, str]) -> dict[str, str]:
    """Under any name, the column whose filled cells are mostly the declared labels."""
    names = {name_key(name) for name, _ in request.spec.declared_labels}
    for column in (column for column in part.columns if column not in chosen.values() and not is_row_number(column)):
        cells = (as_text(record.cells.get(column)).strip() for record in part.records())
        filled = list(itertools.islice(filter(None, cells), 100))
        if sum(name_key(cell) in names for cell in filled) > len(filled) / 2:
            return {"label": column}
    return {}


def _takes_lone_column(part: Part, request: Request) -> bool:
    """Whatever its name. An input does so only where the training file may have, and never with an id."""
    spec = request.spec
    if not len(part.columns) == len(request.needed) == 1 or spec.facts in spec.required:
        return False
    if request.for_inputs:
        return request.needed == tuple(spec.columns) and not (spec.names or is_row_number(part.columns[0]))
    return True


def account_for_columns(part: Part, request: Request, uses: Mapping[str, Sequence[str]]) -> None:
    """Say where each column went. `uses` has the user's columns for each of the recipe's, and for each setting."""
    if tuple(part.columns) in request.described:
        return
    request.described.add(tuple(part.columns))
    used = set(itertools.chain(*uses.values()))
    uses = {name: uses[name] for name in (*request.spec.columns, *uses) if name in uses and not name.startswith("_")}
    renamed = {name: columns for name, columns in uses.items() if list(map(name_key, columns)) != [name_key(name)]}
    sources = {name: " and ".join(f'"{listing([column])}"' for column in columns) for name, columns in renamed.items()}
    read = ", ".join(f"{name} from {sources[name]}" if name in renamed else name for name in uses)
    said = f"{part.name} ({'; '.join(part.layouts)})" if part.layouts else part.name
    unused = [] if request.for_inputs else [column for column in part.columns if column not in used]
    if unused:
        request.tell(f"{said}: reading {read}. Not used: {listing(unused, 50)}.")
    elif renamed or not (request.for_inputs or (part.plain and not part.layouts)):
        request.tell(f"{said}: reading {read}.")
    for name in request.spec.optional:
        candidates = [column for column in unused if not is_row_number(column)]
        if name == "text_pair":
            candidates = with_sentences(part, candidates)
        if name not in uses and candidates and not (part.plain or request.spec.annotations):
            request.warn(
                f"{part.name} has no {name} column, so none is used. "
                f"If it is one of {listing(candidates, 6)}, set data.columns.{name}=NAME."
            )


def with_sentences(part: Part, columns: list[str]) -> list[str]:
    return [
        name for name in columns if any(len(as_text(cells.get(name))[:200].split()) > 3 for cells in part.head[:20])
    ]


def stated_columns(part: Part, request: Request) -> dict[str, str]:
    chosen = {}
    for name, theirs in request.spec.names.items():
        column = find_column(theirs, part.columns)
        if request.for_inputs and theirs.isdecimal() and (find_column(name, part.columns) or is_row_number(column)):
            continue  # A position was set for the training file, and says nothing about this one.
        if column:
            chosen[name] = column
        elif not (request.for_inputs or name in part.uses):  # For a layout, it may name several.
            raise part.lacks(f"{theirs!r} (data.columns.{name})", " Positions count from 1.")
    return chosen


def _add_matches(chosen: dict[str, str], accepted: dict[str, set[str]], part: Part, request: Request) -> None:
    for name in sorted(accepted, key=lambda name: name not in request.needed):
        if name in chosen:
            continue
        free = [column for column in part.columns if column not in chosen.values()]
        matches = [column for column in free if header_key(column) in accepted[name]]
        if len(matches) == 1:
            chosen[name] = matches[0]
        elif matches and (name in request.needed or not request.for_inputs):
            raise UserError(
                f"{part.name}: {name} could be any of the columns {listing(matches)}. "
                f"Say which, as in data.columns.{name}={quoted(matches[0])}"
            )
