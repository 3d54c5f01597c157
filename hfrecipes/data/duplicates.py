"""Finds texts that are nearly the same, in time that grows linearly with their number.

Two texts are near-duplicates if most of the shorter one stands in the longer one, as in a reply that quotes it.
A clause that many texts have is a greeting, a signature or a template, and counts for nothing.
"""

import re
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

MOST_COPIES = 64
"""What more texts than this share is boilerplate. It also bounds the comparisons for each text."""
_CHARACTERS = 200_000_000
"""About the most that is read. Beyond its share of them, a text is known by its start and its end."""
_TEXTS_AT_ONCE = 2000
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD_OR_BREAK = re.compile(rf"([{_UNSPACED}]|[^\W{_UNSPACED}]+)|[\n.,:;!?()\[\]|—。，、：；！？]+")
_MIX = np.uint64(0x9E3779B97F4A7C15)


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
        ngrams, in_clause = np.zeros(len(self.hashes), np.uint64), np.ones(len(self.hashes), bool)
        for step in range(size):
            following = np.roll(self.hashes, -step)
            in_clause &= following != 0
            following[~in_clause] = 0
            ngrams ^= following
            ngrams *= _MIX
        return ngrams

    def clauses(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """Each clause's hash, and its length with the break."""
        starts = np.flatnonzero(np.roll(self.hashes, 1) == 0)
        return np.add.reduceat(self.ngrams(2), starts), np.diff(starts, append=len(self.hashes))


def near_duplicates(texts: Iterable[str], count: int) -> NDArray[np.int64]:
    """For each of `count` texts, the position of the first one that it equals or is nearly the same as."""
    words, first_equal = _read(texts, count)
    distinct = int(np.count_nonzero(first_equal == np.arange(count)))
    largest = min(MOST_COPIES, max(8, distinct // 5))
    links = np.empty((2, 0), np.int32)
    # A signature that only a dozen texts have looks like a text with a dozen copies. So the rarest clauses go first,
    # and commoner ones count only where they do not chain too many texts together.
    for most in sorted({4, 8, largest}):
        added = _links(_without_boilerplate(words, most), count, most)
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


def _without_boilerplate(words: _Words, most: int) -> _Words:
    hashes, lengths = words.clauses()
    _, clause, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return words.where(np.repeat(counts[clause] <= most, lengths))


def _links(words: _Words, count: int, most: int) -> NDArray[np.int32]:
    """(2, pairs of near-duplicates). Only texts that share many of their rare trigrams are compared in full."""
    trigrams = _occurrences(words, words.ngrams(3), count)
    frequency = np.diff(trigrams.indptr)
    rare_counts = trigrams @ (frequency <= most).astype(np.int32)
    shared = trigrams[:, (frequency > 1) & (frequency <= most)]
    del trigrams, frequency
    by_text, by_trigram = shared.tocsr(), shared.T
    bigrams = _occurrences(words, words.ngrams(2), count).tocsr()
    in_clauses = _occurrences(words, words.ngrams(2) ^ np.repeat(*words.clauses()), count).tocsr()
    links = []
    for start in range(0, count, _TEXTS_AT_ONCE):
        common = (by_text[start : start + _TEXTS_AT_ONCE] @ by_trigram).tocoo()
        one, other = common.row + start, common.col
        likely = (one < other) & (3 * common.data >= np.minimum(rare_counts[one], rare_counts[other]))
        pairs = np.stack([one[likely], other[likely]])
        links.append(pairs[:, _are_near(pairs, bigrams, in_clauses)])
    return np.hstack(links)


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
