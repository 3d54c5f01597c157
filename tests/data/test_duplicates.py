"""Near-duplicates stay on one side, and boilerplate joins nothing."""

import random
from dataclasses import replace

import pytest

from hfrecipes.data.overlap import leaked_rows, near_duplicates
from hfrecipes.data.spec import Data
from hfrecipes.data.split import regrouped, split
from hfrecipes.data.stream import RowStream
from hfrecipes.data.table import read_table
from tests import tiny

TICKETS = [row["text"] for row in tiny.sample_rows("tickets.jsonl")]
STORIES = [row["text"] for row in tiny.sample_rows("stories.jsonl")]
SIGNATURE = "\n--\nKind regards,\nMaren Holt, Front Desk\nThis message is meant only for the person to whom it is sent."
LABELS = Data(columns={"text": str, "label": str})


def clusters(texts):
    return near_duplicates(texts, len(texts)).tolist()


@pytest.mark.parametrize(
    "forms",
    [
        ("{}", "Re: {}", "{} Thanks!", "FWD: RE: {}"),
        ("{}", "{}" + SIGNATURE),
        ("{}" + SIGNATURE, "Hi team, {}\nSent from my phone"),
        ("{}", "Is there any news on this? I wrote to you last week.\n\nOn Monday, Maren wrote:\n> {}"),
    ],
    ids=["prefixes", "signature", "two signatures", "quoted"],
)
@pytest.mark.parametrize("count", [12, 480])
def test_each_text_is_one_cluster_with_its_copies_and_no_other(forms, count):
    texts = [form.format(text) for text in TICKETS[:count] for form in forms]
    assert clusters(texts) == [at - at % len(forms) for at in range(len(texts))]


def test_copies_that_each_have_a_number_of_their_own():
    texts = [text for text in TICKETS if len(text.split()) > 7][:100]
    copies = [f"Ticket {1000 + 3 * at + copy}: {text}" for at, text in enumerate(texts) for copy in range(3)]
    assert clusters(copies) == [at - at % 3 for at in range(300)]


def test_a_long_text_that_is_edited_or_quoted_with_new_line_breaks():
    words = STORIES[0].split()
    edited = " ".join("thing" if at % 25 == 7 else word for at, word in enumerate(words))
    quoted = STORIES[1][:200] + "".join("\n> " + " ".join(words[at : at + 9]) for at in range(0, len(words), 9))
    assert clusters([STORIES[0], edited, quoted, *STORIES[2:10]]) == [0, 0, 0, *range(3, 11)]


def test_clauses_of_one_word_are_compared_like_others():
    assert clusters(["Red, green, blue", "Red. Green. Blue!"]) == [0, 0]


def test_text_with_no_spaces():
    assert clusters(["房间很干净，早餐也不错。", "回复：房间很干净，早餐也不错。谢谢", "房间太吵，早餐很差。"]) == [
        0,
        0,
        2,
    ]


def test_signatures_that_a_few_dozen_rows_share_do_not_chain_them():
    rng, signatures = random.Random(0), [story[:200] for story in STORIES[:15]]
    texts = [f"{text}\n{rng.choice(signatures)}" for text in TICKETS[:150] for _ in range(3)]
    found = clusters(texts)
    assert all(found[at] == found[at - at % 3] for at in range(len(texts)))
    assert len(set(found)) > 100


@pytest.mark.parametrize(
    "texts",
    [
        ["How do I top up?", "How do I top up with a cheque?", "Why was my card declined?", "Why was my card kept?"],
        [f"The parcel with the number {at} has left the depot and is on its way to you." for at in range(300)],
        ["", "...", "a"],
        ["Lunch at 12:15, sharp", "Lunch at 12:50, outside"],
    ],
    ids=["the same few words", "a template", "no words", "clauses of one word"],
)
def test_different_texts_stay_apart(texts):
    assert clusters(texts) == list(range(len(texts)))


def turns(text):
    system = {"role": "system", "content": "Be brief."}
    return [system, {"role": "user", "content": text}, {"role": "assistant", "content": "Noted."}]


@pytest.mark.parametrize(
    ("spec", "row"),
    [
        (LABELS, lambda text: {"text": text, "label": "a"}),
        (Data(columns={"text": str}), lambda text: {"text": text}),
        (Data(columns={"source": str, "target": str}, prompt="Q: {body}"), lambda text: {"body": text, "target": "a"}),
        (Data(columns={"messages": list[dict]}), lambda text: {"messages": turns(text)}),
        (Data(columns={"lines": list}, unit="poem"), lambda text: {"lines": [text, "and so it goes"]}),
    ],
    ids=["labels", "documents", "prompt", "conversations", "poems"],
)
def test_no_copy_crosses_the_split_and_a_stored_run_keeps_its_rows(spec, row):
    table = read_table([row(form.format(text)) for text in TICKETS[:100] for form in ("{}", "Re: {}")], spec)
    places = list(table.rows["_place"])

    def originals(side):
        return {places.index(place) // 2 for place in side.rows["_place"]}

    train, held_out = split(table, spec, 0)
    assert (len(held_out.rows), originals(train) & originals(held_out)) == (20, set())
    assert len(set(regrouped(held_out, spec).rows["_group"])) == 10
    train, held_out = split(table, spec, 0, reading=4)
    assert leaked_rows([train], held_out, spec).sum() == len(originals(train) & originals(held_out)) > 10


def test_a_pair_leaks_only_with_both_of_its_texts():
    spec = Data(columns={"passage": str, "query": str})
    train = read_table([{"passage": STORIES[0], "query": TICKETS[0]}], spec)
    scored = read_table([{"passage": STORIES[0], "query": query} for query in (f"Re: {TICKETS[0]}", TICKETS[1])], spec)
    assert leaked_rows([train], scored, spec).tolist() == [True, False]


def test_a_stream_leaves_out_later_copies_of_its_held_out_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("hfrecipes.data.stream.BLOCK_ROWS", 100)
    rows = [{"text": form.format(text), "label": text} for form in ("{}", "Re: {}") for text in TICKETS[:100]]
    stream = RowStream(tiny.write_rows(tmp_path / "rows.jsonl", rows), replace(LABELS, streaming=True))
    held_out = split(stream.head(), LABELS, 0)[1]
    stream.leave_out_near_duplicates([held_out])
    served = [row["label"] for block in stream.blocks() for row in block.rows]
    assert (len(served), set(served) & set(held_out.rows["label"])) == (180, set())


def test_neither_the_size_of_a_block_nor_the_quick_bound_changes_a_cluster(monkeypatch):
    rng, texts = random.Random(0), []
    for text in [*TICKETS[:150], *STORIES[:20]]:
        words = text.split()
        start = rng.randrange(len(words) // 2 + 1)
        texts += [text, " ".join(words[start:]), " ".join(word for word in words if rng.random() < 0.9)]
    found = clusters(texts)
    assert 170 < len(set(found)) < 450
    monkeypatch.setattr("hfrecipes.data.overlap._WORDS_AT_ONCE", 256)
    assert clusters(texts) == found
    monkeypatch.setattr("hfrecipes.data.overlap._plausible", lambda pairs, *_: pairs)
    assert clusters(texts) == found
