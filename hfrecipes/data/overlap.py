"""Finds rows that are the same or nearly so, within a table or between tables, in time that grows linearly."""

import hashlib
import itertools
import json
import re
import zlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hfrecipes.data.conversations import Turns
from hfrecipes.data.spec import PROMPT_COLUMNS, Data
from hfrecipes.data.table import Table

MOST_COPIES = 64
"""What more texts than this share is boilerplate. It also bounds the comparisons for each text."""
_CHARACTERS = 200_000_000
"""About the most that is read. Beyond its share of them, a text is known by its start and its end."""
_WORDS_AT_ONCE = 2**15
"""As many as stay in the processor's cache."""
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD_OR_BREAK = re.compile(rf"([{_UNSPACED}]|[^\W{_UNSPACED}]+)|[\n.,:;!?()\[\]|—。，、：；！？]+")
_MIX = np.uint64(0x9E3779B97F4A7C15)


# Finds texts that are nearly the same, in time that grows linearly with their number.
# Two texts are near-duplicates if most of the shorter one stands in the longer one, as in a reply that quotes it. A
# clause that many texts have is a greeting, a signature or a template, and counts for nothing.


@dataclass(frozen=True)
class _Words:
    hashes: NDArray[np.uint32]
    """The words of all texts in a row, with a 0 after each clause."""
    texts: NDArray[np.int32]
    """The number of the text that each belongs to."""

    def where(self, mask: NDArray[np.bool_]) -> "_Words":
        return _Words(self.hashes[mask], self.texts[mask])

    def ngrams(self, size: int) -> NDArray[np.uint64]:
        """A hash of the words from each place on, up to the end of the clause. It is 0 at a break."""
        ngrams = np.zeros(len(self.hashes), np.uint64)
        for start in range(0, len(ngrams), _WORDS_AT_ONCE):
            block = ngrams[start : start + _WORDS_AT_ONCE]
            words = np.pad(self.hashes[start : start + len(block) + size], (0, size))
            in_clause = np.ones(len(block), bool)
            for step in range(size):
                following = words[step : step + len(block)]
                in_clause &= following != 0
                block ^= following * in_clause
                block *= _MIX
        return ngrams

    def clauses(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """Each clause's hash, and its length with the break."""
        starts = np.flatnonzero(np.roll(self.hashes == 0, 1))
        return np.add.reduceat(self.ngrams(2), starts), np.diff(starts, append=len(self.hashes))


def near_duplicates(texts: Iterable[str], count: int) -> NDArray[np.int64]:
    """For each of `count` texts, the position of the first one that it equals or is nearly the same as."""
    words, first_equal = _read(texts, count)
    distinct = int(np.count_nonzero(first_equal == np.arange(count)))
    largest = min(MOST_COPIES, max(8, distinct // 5))
    links, clause_counts = np.empty((2, 0), np.int32), _clause_counts(words)
    # A signature that only a dozen texts have looks like a text with a dozen copies. So the rarest clauses go first,
    # and commoner ones count only where they do not chain too many texts together.
    for most in sorted({4, 8, largest}):
        added = _links(words.where(clause_counts <= most), count, most)
        cluster = _clusters(np.hstack([links, added]), count)
        links = np.hstack([links, added[:, np.bincount(cluster)[cluster[added[0]]] <= largest]])
    cluster = _clusters(links, count)
    return np.unique(cluster, return_index=True)[1][cluster[first_equal]]


def _clusters(links: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    graph = sparse.coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1])


def _read(texts: Iterable[str], count: int) -> tuple[_Words, NDArray[np.int64]]:
    """The words of each text that is new, and for every text the first that is equal up to case and spacing."""
    reach = min(5000, max(200, _CHARACTERS // (2 * count)))
    hashes, lengths, keys = array("I"), array("i"), array("q")
    for text in texts:
        keys.append(hash(" ".join(text.casefold().split(maxsplit=100_000))))
        ends = text if len(text) <= 2 * reach else f"{text[:reach]}\n{text[-reach:]}"
        words = _WORD_OR_BREAK.findall(f"{ends.casefold()}\n")
        hashes.extend(map(zlib.crc32, map(str.encode, words)))
        lengths.append(len(words))
    _, starts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    numbers, first_equal = np.arange(count, dtype=np.int32), starts[inverse]
    all_words = _Words(np.frombuffer(hashes, np.uint32), np.repeat(numbers, lengths))
    return all_words.where(np.repeat(first_equal == numbers, lengths)), first_equal


def _clause_counts(words: _Words) -> NDArray[np.uint8]:
    """For each word, how often its clause occurs, up to one more than `MOST_COPIES`."""
    hashes, lengths = words.clauses()
    _, clause, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return np.repeat(np.minimum(counts, MOST_COPIES + 1).astype(np.uint8)[clause], lengths)


def _links(words: _Words, count: int, most: int) -> NDArray[np.int32]:
    """(2, pairs of near-duplicates). Only texts that share many of their rare trigrams are compared in full."""
    pairs = _candidates(words, count, most)
    is_paired = np.zeros(count, bool)
    for part in pairs:
        is_paired[part] = True
    words = words.where(is_paired[words.texts])
    if not len(words.hashes):
        return np.empty((2, 0), np.int32)
    ngrams = words.ngrams(2)
    bigrams = _occurrences(words, ngrams, count).tocsr()
    in_clauses = _occurrences(words, ngrams ^ np.repeat(*words.clauses()), count).tocsr()
    return np.hstack([part[:, _are_near(part, bigrams, in_clauses)] for part in pairs])


def _candidates(words: _Words, count: int, most: int) -> list[NDArray[np.int32]]:
    trigrams = _occurrences(words, words.ngrams(3), count)
    frequency = np.diff(trigrams.indptr)
    rare_counts = trigrams @ (frequency <= most).astype(np.int32)
    shared = trigrams[:, (frequency > 1) & (frequency <= most)]
    del trigrams, frequency
    by_text, by_trigram, pairs = shared.tocsr(), shared.T, []
    # Each product clears a row as long as `count`, so a fixed number of texts at a time would take quadratic time.
    at_once = max(2000, count // 50)
    for start in range(0, count, at_once):
        common = (by_text[start : start + at_once] @ by_trigram).tocoo()
        one, other = common.row + start, common.col
        likely = (one < other) & (3 * common.data >= np.minimum(rare_counts[one], rare_counts[other]))
        pairs.append(np.stack([one[likely], other[likely]]))
    return pairs


def _occurrences(words: _Words, hashes: NDArray[np.uint64], count: int) -> sparse.csc_array:
    """(texts, distinct hashes), with a 1 where one of the text's words has the hash."""
    is_word, text_bits = words.hashes != 0, np.uint64(2 ** count.bit_length() - 1)
    keys = hashes[is_word]
    del hashes
    keys &= ~text_bits  # The text's number takes a hash's low bits, so that one sort in place orders both.
    keys |= words.texts[is_word].astype(np.uint32)
    keys.sort()
    keys = keys[_changes(keys)]
    texts = (keys & text_bits).astype(np.int32)
    keys |= text_bits
    starts = np.append(np.flatnonzero(_changes(keys)), len(keys)).astype(np.int32)
    return sparse.csc_array((np.ones(len(texts), np.int16), texts, starts), shape=(count, len(starts) - 1))


def _changes(values: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Whether each value differs from the one before it."""
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes


def _are_near(pairs: NDArray[np.int32], bigrams: sparse.csr_array, in_clauses: sparse.csr_array) -> NDArray[np.bool_]:
    """Both matrices have an entry for each word of a text: with the next word, or with its whole clause.

    People who write about one subject use the same few words by chance, so a short text has to be shared verbatim.
    """
    shared, verbatim = (np.diff(each[pairs[0]].multiply(each[pairs[1]]).indptr) for each in (bigrams, in_clauses))
    shorter, longer = np.sort(bigrams.indptr[pairs + 1] - bigrams.indptr[pairs], axis=0)
    is_copied = (verbatim >= 0.7 * shorter) & (verbatim >= np.minimum(0.6 * longer, 6))
    is_edited = (shared >= 0.85 * shorter) & (shared >= 9)
    is_quoted = (shared >= 0.5 * shorter) & (shared >= 20)
    return np.asarray(is_copied | is_edited | is_quoted)


def source_column(columns: Sequence[str], spec: Data) -> str | None:
    """The column whose near-duplicates stay on one side of a split. Keywords, facts and `group_by` have none."""
    if spec.group_by:
        return None
    if spec.prompt and spec.columns.keys() & PROMPT_COLUMNS:
        return "prompt"
    first = next(name for name in spec.columns if name in columns)
    return first if _is_prose(first, spec) else None


def _is_prose(column: str, spec: Data) -> bool:
    kind = spec.columns.get(column, str)
    return spec.unit == "poem" if kind is list else kind not in (dict, object)


def prose(cell: Any) -> str:
    """A text, a poem's lines or a conversation's turns as one text."""
    if not isinstance(cell, list):
        return cell or ""
    return "\n".join(each if isinstance(each, str) else each["content"] for each in cell if not _is_system(each))


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn["role"] == "system"


def cells_of(table: Table, column: str) -> Iterable[Any]:
    at_once = 32 if table.running_text else 1000  # A document may have a megabyte.
    for batch in table.rows.select_columns(column).with_format("arrow").iter(at_once):
        yield from batch.column(0).to_pylist()


def row_keys(tables: Sequence[Table], spec: Data) -> NDArray[np.int64]:
    """A number for each row, which near-duplicates share. A text under another label or title is no new text."""
    names, answers = (*spec.required, "text_pair", "prompt"), ("label", *spec.annotations)
    count, keys = sum(len(table.rows) for table in tables), []
    for name in dict.fromkeys(names):
        if name in answers or not all(name in table.rows.column_names for table in tables):
            continue
        cells = itertools.chain(*(cells_of(table, name) for table in tables))
        if _is_prose(name, spec):
            keys.append(near_duplicates(map(prose, cells), count))
        else:
            keys.append(np.fromiter((hash(" ".join(str(cell).casefold().split())) for cell in cells), np.int64, count))
    return _joint(keys) if keys else np.arange(count)


def _joint(keys: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Equal where all of the keys are."""
    joint = np.zeros(len(keys[0]), np.int64)
    for each in keys:
        joint = np.unique(joint * len(joint) + np.unique(each, return_inverse=True)[1], return_inverse=True)[1]
    return joint


def leaked_rows(seen: Sequence[Table], scored: Table, spec: Data) -> NDArray[np.bool_]:
    """Which of the scored rows the others have too, or nearly.

    A conversation is leaked with its last exchange, which gives the verdict, or with most of them.
    """
    if exchanges := leaked_exchanges(seen, scored, spec):
        return np.array([any(row[-1:]) or sum(row) > len(row) / 2 for row in exchanges])
    own, others = np.split(row_keys([scored, *seen], spec), [len(scored.rows)])
    return np.isin(own, others)


def leaked_exchanges(seen: Sequence[Table], scored: Table, spec: Data) -> list[list[bool]]:
    """For each scored conversation, which of its exchanges the others have too, or nearly. Empty for other data."""
    column = next((name for name, kind in spec.columns.items() if kind == list[dict]), None)
    if column is None or not all(column in table.rows.column_names for table in (scored, *seen)):
        return []

    def conversations(tables: Sequence[Table]) -> Iterable[list[tuple[str, str]]]:
        return (_exchanges(turns) for table in tables for turns in cells_of(table, column))

    lengths = [len(each) for each in conversations([scored])]
    count = sum(lengths) + sum(map(len, conversations(seen)))
    if not count:
        return []
    sides = [
        near_duplicates((exchange[side] for each in conversations([scored, *seen]) for exchange in each), count)
        for side in range(2)
    ]
    own, others = np.split(_joint(sides), [sum(lengths)])
    return [row.tolist() for row in np.split(np.isin(own, others), np.cumsum(lengths)[:-1])]


def _exchanges(turns: Turns | None) -> list[tuple[str, str]]:
    """Each learned reply with the turn before it."""
    pairs = itertools.pairwise(turns or ())
    return [(asked["content"], reply["content"]) for asked, reply in pairs if reply["role"] == "assistant"]


def content_fingerprint(table: Table) -> str:
    """The same for the same rows in the same order, whatever file or settings they came by."""
    digest = hashlib.sha256()
    for row in table.rows:
        cells = {
            name: value
            for name, value in row.items()
            if value is not None and not name.startswith("_") and name != "prompt"
        }
        digest.update(json.dumps(cells, sort_keys=True).encode())
    return digest.hexdigest()[:32]
