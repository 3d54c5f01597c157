"""Finds rows that are the same or nearly so, within a table or between tables, in time that grows linearly."""

import hashlib
import itertools
import json
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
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
_WORDS_AT_ONCE = 2**16
"""As many as stay in the processor's cache. Arrays with a place for every word would cost page faults too."""
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD_OR_BREAK = re.compile(rf"([{_UNSPACED}]|[^\W{_UNSPACED}]+)|[\n.,:;!?()\[\]|—。，、：；！？]+")
_MIX = np.uint64(0x9E3779B97F4A7C15)
_COPIED, _QUOTED_WORDS = 0.7, 20


# Two texts are near-duplicates if most of the shorter one stands in the longer one, as in a reply that quotes it. A
# clause that many texts have is a greeting, a signature or a template, and counts for nothing.
#
# A signature that only a dozen texts have looks like a text with a dozen copies. So there are up to three rounds: the
# rarest clauses go first, and commoner ones count only where they do not chain too many texts together.


@dataclass(frozen=True)
class _Words:
    """A block of whole texts."""

    hashes: NDArray[np.uint32]
    """Their words in a row, with a 0 after each clause."""
    texts: NDArray[np.int32]
    """The number of the text that each word belongs to."""
    rounds: NDArray[np.uint8]
    """The first round in which each word counts."""

    def where(self, mask: NDArray[np.bool_]) -> "_Words":
        return _Words(self.hashes[mask], self.texts[mask], self.rounds[mask])

    def ngrams(self, size: int) -> NDArray[np.uint64]:
        """A hash of the words from each place on, up to the end of the clause. It is 0 at a break."""
        ngrams, in_clause = np.zeros(len(self.hashes), np.uint64), np.ones(len(self.hashes), bool)
        padded = np.append(self.hashes, np.zeros(size, np.uint32))
        for step in range(size):
            following = padded[step : step + len(ngrams)]
            in_clause &= following != 0
            ngrams ^= following * in_clause
            ngrams *= _MIX
        return ngrams

    def clauses(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """Each clause's hash, and its length with the break."""
        starts = np.flatnonzero(np.roll(self.hashes == 0, 1))
        return np.add.reduceat(self.ngrams(2), starts), np.diff(starts, append=len(self.hashes))


def near_duplicates(texts: Iterable[str], count: int) -> NDArray[np.int64]:
    """For each of `count` texts, the position of the first one that it equals or is nearly the same as."""
    blocks, first_equal = _read(texts, count)
    distinct = int(np.count_nonzero(first_equal == np.arange(count)))
    largest = min(MOST_COPIES, max(8, distinct // 5))
    limits = sorted({4, 8, largest})
    _set_rounds(blocks, limits)
    trigrams = _sorted_trigrams(blocks, count)
    cluster = np.arange(count, dtype=np.int32)
    for round_, most in enumerate(limits):
        pairs = _candidates(*_rare_trigrams(trigrams, count, round_, most), cluster)
        links = _near_pairs(_plausible(pairs, blocks, count, round_), blocks, count, round_)
        joined = _joined(cluster, links)
        cluster = _joined(cluster, links[:, np.bincount(joined)[joined[links[0]]] <= largest])
    return np.unique(cluster, return_index=True)[1][cluster[first_equal]]


def _joined(cluster: NDArray[np.int32], links: NDArray[np.int32]) -> NDArray[np.int32]:
    """Each text's cluster, once those of the (2, pairs) linked texts are one. They are numbered without gaps."""
    size = cluster.max() + 1
    graph = sparse.coo_array((np.ones(links.shape[1], bool), tuple(cluster[links])), shape=(size, size))
    return np.asarray(connected_components(graph, directed=False)[1])[cluster]


def _read(texts: Iterable[str], count: int) -> tuple[list[_Words], NDArray[np.int64]]:
    """The words of each text that is new, and for every text the first that is equal up to case and spacing."""
    reach = min(5000, max(200, _CHARACTERS // (2 * count)))
    blocks, hashes, lengths, keys = [], array("I"), array("i"), array("q")
    for text in texts:
        keys.append(hash(" ".join(text.casefold().split(maxsplit=100_000))))
        ends = text if len(text) <= 2 * reach else f"{text[:reach]}\n{text[-reach:]}"
        words = _WORD_OR_BREAK.findall(f"{ends.casefold()}\n")
        hashes.extend(map(zlib.crc32, map(str.encode, words)))
        lengths.append(len(words))
        if len(hashes) >= _WORDS_AT_ONCE or len(keys) == count:
            numbers = np.arange(len(keys) - len(lengths), len(keys), dtype=np.int32)
            blocks.append(_Words(np.array(hashes), np.repeat(numbers, lengths), np.zeros(len(hashes), np.uint8)))
            del hashes[:], lengths[:]
    _, starts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    first_equal = starts[inverse]
    for at, block in enumerate(blocks):
        blocks[at] = block.where(first_equal[block.texts] == block.texts)
    return blocks, first_equal


def _set_rounds(blocks: Sequence[_Words], limits: Sequence[int]) -> None:
    """A word counts from the first round whose limit admits as many occurrences as its clause has."""
    hashes, lengths = zip(*(block.clauses() for block in blocks), strict=True)
    _, clause, counts = np.unique(np.concatenate(hashes), return_inverse=True, return_counts=True)
    rounds, start = np.searchsorted(limits, counts).astype(np.uint8), 0
    for block, own_lengths in zip(blocks, lengths, strict=True):
        block.rounds[:] = np.repeat(rounds[clause[start : start + len(own_lengths)]], own_lengths)
        start += len(own_lengths)


def _sorted_trigrams(blocks: Sequence[_Words], count: int) -> list[NDArray[np.uint64]]:
    """A key for each trigram of each text, sorted, in parts of about a block's size that share no trigram.

    From its highest bit down, a key has the trigram's hash, the text's number, and two bits for the first round.
    """
    low_bits, runs = count.bit_length() + 2, list[NDArray[np.uint64]]()
    for block in blocks:
        keys = block.ngrams(3) & np.uint64(2**64 - 2**low_bits)
        keys |= block.texts.astype(np.uint64) << np.uint64(2) | block.rounds
        runs.append(np.sort(keys[block.hashes != 0]))
    bounds = np.array([2**64 * at // len(runs) >> low_bits << low_bits for at in range(len(runs))], np.uint64)
    cuts = [np.append(np.searchsorted(run, bounds), len(run)) for run in runs]
    parts = []
    for at in range(len(runs)):
        part = np.sort(np.concatenate([run[cut[at] : cut[at + 1]] for run, cut in zip(runs, cuts, strict=True)]))
        parts.append(part[_changes(part >> 2)])
    return parts


def _rare_trigrams(
    parts: Sequence[NDArray[np.uint64]], count: int, round_: int, most: int
) -> tuple[sparse.csr_array, NDArray[np.int32]]:
    """Of the trigrams that at most `most` texts have: (shared ones, texts), and how many each text has in all."""
    text_bits, rare_counts, owners, sizes = count.bit_length(), np.zeros(count, np.int32), [], []
    for part in parts:
        keys = part[part & 3 <= round_] >> 2
        texts = (keys & 2**text_bits - 1).astype(np.int32)
        frequency = np.diff(np.flatnonzero(_changes(keys >> text_bits)), append=len(keys))
        is_shared = (frequency > 1) & (frequency <= most)
        np.add.at(rare_counts, texts[np.repeat(frequency <= most, frequency)], np.int32(1))
        owners.append(texts[np.repeat(is_shared, frequency)])
        sizes.append(frequency[is_shared])
    return _sets(np.concatenate(owners), np.concatenate(sizes), count), rare_counts


def _candidates(
    shared: sparse.csr_array, rare_counts: NDArray[np.int32], cluster: NDArray[np.int32]
) -> NDArray[np.int32]:
    """(2, pairs) of texts in different clusters, of which the second has a third of the first one's rare trigrams."""
    by_text, pairs = shared.T.tocsr(), []
    # Their product, by sorting. scipy's adds into a row with a place for every text, and so misses the cache.
    meetings = by_text @ np.diff(shared.indptr)
    starts = np.flatnonzero(_changes(np.cumsum(meetings) // _WORDS_AT_ONCE))
    for start, end in itertools.pairwise([*starts, len(cluster)]):
        keys = np.repeat(np.arange(start, end) << 32, meetings[start:end])
        keys |= shared[by_text.indices[by_text.indptr[start] : by_text.indptr[end]]].indices
        keys.sort()
        firsts = np.flatnonzero(_changes(keys))
        keys, common = keys[firsts], np.diff(firsts, append=len(keys))
        one, other = np.divmod(keys[3 * common >= rare_counts[keys >> 32]], 2**32)
        is_first = np.where(rare_counts[one] == rare_counts[other], one < other, rare_counts[one] < rare_counts[other])
        pairs.append(np.stack([one, other], dtype=np.int32)[:, is_first & (cluster[one] != cluster[other])])
    return np.hstack(pairs)


def _plausible(pairs: NDArray[np.int32], blocks: Sequence[_Words], count: int, round_: int) -> NDArray[np.int32]:
    """Less those that share too little for `_are_near`, as most do among many texts.

    Each bigram sets one of its text's 64 bits, so a bit that the other text lacks is a bigram that it lacks.
    """
    bits, lengths = np.zeros(count, np.uint64), np.zeros(count, np.int32)
    for block in blocks:
        starts, in_round = np.flatnonzero(_changes(block.texts)), (block.rounds <= round_) & (block.hashes != 0)
        bits[block.texts[starts]] = np.bitwise_or.reduceat(in_round << (block.ngrams(2) >> 58), starts)
        lengths[block.texts[starts]] = np.add.reduceat(in_round, starts)
    kept = []
    for part in np.array_split(pairs, pairs.size // _WORDS_AT_ONCE + 1, axis=1):
        own = bits[part]
        most_shared = (lengths[part] - np.bitwise_count(own & ~own[::-1])).min(0)
        kept.append(part[:, most_shared >= np.minimum(_COPIED * np.bitwise_count(own).min(0), _QUOTED_WORDS)])
    return np.hstack(kept)


def _near_pairs(pairs: NDArray[np.int32], blocks: Sequence[_Words], count: int, round_: int) -> NDArray[np.int32]:
    """Those that are near-duplicates when they are compared in full."""
    is_paired = np.zeros(count, bool)
    is_paired[pairs] = True
    blocks = [block.where(is_paired[block.texts] & (block.rounds <= round_)) for block in blocks]
    bigrams = _hash_sets(blocks, count, lambda block: block.ngrams(2))
    in_clauses = _hash_sets(blocks, count, lambda block: block.ngrams(2) + np.repeat(*block.clauses()))
    words = np.diff(bigrams.indptr)[pairs].sum()
    parts = np.array_split(pairs, words // _WORDS_AT_ONCE + 1, axis=1)
    return np.hstack([part[:, _are_near(part, bigrams, in_clauses)] for part in parts])


def _hash_sets(
    blocks: Sequence[_Words], count: int, hashes_of: Callable[[_Words], NDArray[np.uint64]]
) -> sparse.csr_array:
    """(texts, hashes), with a 1 where one of a text's words has the hash. 30 bits of it do to compare two texts."""
    members, sizes = [], np.zeros(count, np.int32)
    for block in blocks:
        keys = block.texts.astype(np.uint64) << 30 | hashes_of(block) >> 34
        keys = np.sort(keys[block.hashes != 0])
        keys = keys[_changes(keys)]
        members.append((keys & 2**30 - 1).astype(np.int32))
        np.add.at(sizes, keys >> 30, np.int32(1))
    return _sets(np.concatenate(members), sizes, 2**30)


def _sets(members: NDArray[np.int32], sizes: NDArray[np.integer], columns: int) -> sparse.csr_array:
    """A row for each size, with a 1 for each of so many of the members."""
    starts = np.append(0, np.cumsum(sizes)).astype(np.int32)
    return sparse.csr_array((np.ones(len(members), np.int16), members, starts), shape=(len(sizes), columns))


def _changes(values: NDArray[np.integer]) -> NDArray[np.bool_]:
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
    is_copied = (verbatim >= _COPIED * shorter) & (verbatim >= np.minimum(0.6 * longer, 6))
    is_edited = (shared >= 0.85 * shorter) & (shared >= 9)
    is_quoted = (shared >= 0.5 * shorter) & (shared >= _QUOTED_WORDS)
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
    said = (each for each in cell if isinstance(each, str) or each["role"] != "system")
    return "\n".join(each if isinstance(each, str) else each["content"] for each in said)


def row_keys(tables: Sequence[Table], spec: Data) -> NDArray[np.int64]:
    """A number for each row, which near-duplicates share. A text under another label or title is no new text."""
    names, answers = (*spec.required, "text_pair", "prompt"), ("label", *spec.annotations)
    count, keys = sum(len(table.rows) for table in tables), []
    for name in dict.fromkeys(names):
        if name in answers or not all(name in table.rows.column_names for table in tables):
            continue
        cells = itertools.chain(*(table.column(name) for table in tables))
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
        return (_exchanges(turns) for table in tables for turns in table.column(column))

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
    names = [name for name in table.rows.column_names if not name.startswith("_") and name != "prompt"]
    for row in table:
        cells = {name: row[name] for name in names if row[name] is not None}
        digest.update(json.dumps(cells, sort_keys=True).encode())
    return digest.hexdigest()[:32]
