"""Holds part of a table out for evaluation, so that no source lands on both sides, and applies the limits."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from hfrecipes.data import plain, store
from hfrecipes.data.overlap import near_duplicates, prose, source_column
from hfrecipes.data.plain import PASSAGE_BYTES
from hfrecipes.data.records import READING_VERSION, counted, logger
from hfrecipes.data.spec import Data, Row
from hfrecipes.data.table import Table
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError

# A tokenizer needs about a hundred times a text's size in memory, so a cut document trains in pieces of this size.
TRAINING_PIECE_BYTES = 1_000_000
RARE_GROUPS = 30
FEWEST_TO_SCORE = 5

_Span = tuple[int, int, int]
"""A document's row, and the first byte and the end of a piece of it."""


def split(
    table: Table, spec: Data, seed: int, labels: Sequence[str] | None = None, reading: int = READING_VERSION
) -> tuple[Table, Table]:
    """The training rows and the held-out rows, each in file order. With `labels`, rare ones get a fair share."""
    groups = _shuffled_groups(table, seed)
    if table.running_text and not spec.group_by and (longest := _document_to_cut(table, spec, groups)) is not None:
        return _split_document(table, longest, spec, seed)
    if not groups.any():
        shared = f"the same {spec.group_by}" if spec.group_by else f"the same {table.rows.column_names[0]}"
        found = "only 1 row" if len(groups) == 1 else f"{len(groups):,} rows that all have {shared}"
        raise _too_small(table, f"has {found}")
    if reading >= Since.UNFLATTERED and (merged := _with_near_duplicates(table, spec, groups)).any():
        groups = merged  # At least two are left.
    wanted = max(1, round(len(groups) * spec.eval_size)) if spec.eval_size < 1 else int(spec.eval_size)
    if spec.eval_size >= 1 and wanted >= len(groups):
        raise UserError(
            f"data.eval_size={wanted} leaves none of the {len(groups):,} rows of {table.name} to train on. "
            "Lower it, or give a share, as in data.eval_size=0.1"
        )
    wanted = min(wanted, spec.eval_limit or wanted, len(groups) - 1)
    held_out = _take_groups(groups if labels is None else _fair_order(groups, labels, wanted / len(groups)), wanted)
    train = select(table, np.flatnonzero(~held_out))
    return _limit_by_rows(train, spec.limit, seed), select(table, np.flatnonzero(held_out))


def regrouped(table: Table, spec: Data) -> Table:
    """The table with one `_group` for near-duplicates, so that a bootstrap counts them once."""
    groups = _shuffled_groups(table, 0)
    merged = _with_near_duplicates(table, spec, groups)
    if merged.max() == groups.max():
        return table
    rows, first_rows = table.rows.with_format("arrow")[:], np.unique(merged, return_index=True)[1]
    names = rows["_group"].take(first_rows[merged])
    return replace(table, rows=Dataset(rows.set_column(rows.column_names.index("_group"), "_group", names)))


def limit_rows(table: Table, count: int | None, seed: int, *, whole_groups: bool) -> Table:
    """A seeded subset of at most `count` rows, in file order. In a lone document, `count` counts passages."""
    if count is None:
        return table
    if table.running_text and len(table.rows) == 1:
        text = _text(table, 0)
        if not whole_groups:
            return _limit_by_passages(table, [len(text)], count, seed) or table
        if len(text) <= count * PASSAGE_BYTES:
            return table
        logger.warning(
            "%s: using its first %s of about %d bytes.", table.name, counted(count, "passage"), PASSAGE_BYTES
        )
        return _from_spans(table, [(0, 0, plain.nearest_break(text, count * PASSAGE_BYTES, PASSAGE_BYTES // 2))])
    if not whole_groups or len(table.rows) <= count:
        return _limit_by_rows(table, count, seed)
    return select(table, np.flatnonzero(_take_groups(_shuffled_groups(table, seed), count)))


def size_of(table: Table) -> float:
    """In rows, or in passages of running text."""
    return sum(_lengths(table)) / PASSAGE_BYTES if table.running_text else len(table.rows)


def mixed_count(table: Table, share: float) -> int:
    """How many rows or passages make up `share` of the whole when they are added to these."""
    return max(1, round(size_of(table) * share / (1 - share)))


def with_mixed(table: Table, general: Table, count: int, seed: int) -> Table:
    """The table, and after it `count` of the general rows. Too few of them are repeated."""
    if general.running_text:
        general = _from_spans(general, _cut(general, _lengths(general), PASSAGE_BYTES))
    laps, rest = divmod(count, total := len(general.rows))
    if count > total:
        logger.warning(f"data.mix_share asks for {count:,} rows, and {general.name} has {total:,}, so they repeat.")
    added = select(general, np.concatenate([np.tile(np.arange(total), laps), _sample(total, rest, seed)]))
    rows = concatenate_datasets([table.rows, added.rows])
    return replace(table, rows=rows, fingerprint=store.digest(table.fingerprint, added.fingerprint))


def _too_small(table: Table, found: str) -> UserError:
    return UserError(f"{table.name} {found}, so nothing can be held out. Add data, or give a file with --eval-data.")


def _shuffled_groups(table: Table, seed: int) -> np.ndarray:
    """Each row's group as its rank in a seeded order, which does not depend on the order of the rows."""
    names = table.column("_group")
    hashes = (int.from_bytes(hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest()) for name in names)
    return np.unique(np.fromiter(hashes, np.uint64, len(table.rows)), return_inverse=True)[1]


def _with_near_duplicates(table: Table, spec: Data, groups: np.ndarray) -> np.ndarray:
    """The groups, where those with nearly the same text are one, which has the first rank among them."""
    column = source_column(table.rows.column_names, spec)
    if column is None or not groups.any():
        return groups
    is_first = np.zeros(len(groups), bool)
    is_first[np.unique(groups, return_index=True)[1]] = True
    ranks = groups[is_first]
    cluster = near_duplicates(map(prose, itertools.compress(table.column(column), is_first)), len(ranks))
    lowest, merged = ranks.copy(), np.empty_like(ranks)
    np.minimum.at(lowest, cluster, ranks)
    merged[ranks] = lowest[cluster]
    return np.unique(merged, return_inverse=True)[1][groups]


def _fair_order(groups: np.ndarray, labels: Sequence[str], share: float) -> np.ndarray:
    """The groups reordered, with each rare label's spread evenly, so that any first few hold that label's share.

    A rare label's last group comes last, and stays in training. With enough rows, its first is always held out.
    """
    _, first_rows = np.unique(groups, return_index=True)
    label = np.unique(np.array(labels)[first_rows], return_inverse=True)[1]
    sizes, place = np.bincount(label), (np.arange(len(label)) + 0.5) / len(label)
    for rare in np.flatnonzero(sizes < RARE_GROUPS):
        own, size = np.flatnonzero(label == rare), sizes[rare]
        place[own] = (np.arange(size) + 0.5) / size
        if size >= FEWEST_TO_SCORE:
            place[own[0]] = min(place[own[0]], share / 2)
        place[own[-1]] = 1
    return np.argsort(np.argsort(place, kind="stable"))[groups]


def _take_groups(groups: np.ndarray, count: int) -> np.ndarray:
    """A mask of the first groups that fit in `count` rows, or of the smallest group where none fits."""
    sizes = np.bincount(groups)
    taken = np.zeros(len(sizes), bool)
    for group, size in enumerate(sizes):
        if size <= count:
            taken[group] = True
            count -= size
        if not count:
            break
    if not taken.any():
        taken[sizes.argmin()] = True
    return taken[groups]


def _sample(total: int, count: int, seed: int) -> np.ndarray:
    # A prefix of one permutation, so that a higher limit keeps the rows of a lower one.
    return np.sort(np.random.default_rng(seed % 2**64).permutation(total)[:count])


def _limit_by_rows(table: Table, count: int | None, seed: int) -> Table:
    total = len(table.rows)
    return table if count is None or total <= count else select(table, _sample(total, count, seed))


def select(table: Table, indices: np.ndarray) -> Table:
    chosen = hashlib.sha256(indices.astype("<i8").tobytes()).hexdigest()
    rows = table.rows.select(indices, new_fingerprint=store.digest(table.rows._fingerprint, chosen))
    return replace(table, rows=rows, fingerprint=store.digest(table.fingerprint, chosen))


def _text(table: Table, row: int) -> memoryview:
    """A document's bytes where they lie in the mapped file. Asking Arrow for the cell would copy them."""
    cells = table.rows.with_format("arrow")[row].column(0).chunk(0)
    _, offsets, content = cells.buffers()
    start, end = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + 2]
    return memoryview(content).cast("B")[start:end]


def _lengths(table: Table) -> list[int]:
    return [len(_text(table, row)) for row in range(len(table.rows))]


def _document_to_cut(table: Table, spec: Data, groups: np.ndarray) -> int | None:
    """The longest document, where there are too few for whole ones to make up the share."""
    if len(groups) * spec.eval_size >= 1 if spec.eval_size < 1 else len(groups) > 1:
        return None
    lengths = _lengths(table)
    longest = max(range(len(groups)), key=lambda row: (lengths[row], row))
    has_copy = np.count_nonzero(groups == groups[longest]) > 1
    # Where the share is most of a document anyway, as among a few short rows, a whole one is held out.
    is_most_of_it = len(groups) > 1 and sum(lengths) * spec.eval_size > lengths[longest] / 2
    return None if has_copy or is_most_of_it else longest


def _split_document(table: Table, row: int, spec: Data, seed: int) -> tuple[Table, Table]:
    text, ends = _text(table, row), _lengths(table)
    wanted = round(sum(ends) * spec.eval_size) if spec.eval_size < 1 else int(spec.eval_size) * PASSAGE_BYTES
    if spec.eval_limit:
        wanted = min(wanted, spec.eval_limit * PASSAGE_BYTES)
    if spec.eval_size >= 1 and wanted >= len(text):
        raise UserError(
            f"{table.name} is one document, too short to hold out {spec.eval_size:g} passages of {PASSAGE_BYTES:,} "
            "bytes. Give a share, as in data.eval_size=0.1"
        )
    wanted = max(wanted, min(32, len(text) // 2))  # A word or two would give no score.
    end = plain.nearest_break(text, len(text) - wanted, min(wanted, len(text) - wanted) * 3 // 4)
    if len(text) < 32 or not (plain.has_text(text[:end]) and plain.has_text(text[end:])):
        raise _too_small(table, f"has only {counted(len(text), 'byte')} of text")
    ends[row] = end
    train = _limit_by_passages(table, ends, spec.limit, seed) if spec.limit else None
    train = train or _from_spans(table, _cut(table, ends, TRAINING_PIECE_BYTES))
    return train, _from_spans(table, [(row, end, len(text))])


def _cut(table: Table, ends: Sequence[int], size: int) -> list[_Span]:
    """Each document up to its end, in pieces of about `size` bytes."""
    return [(row, *bounds) for row, end in enumerate(ends) for bounds in plain.cut(_text(table, row)[:end], size)]


def _limit_by_passages(table: Table, ends: Sequence[int], count: int, seed: int) -> Table | None:
    """A seeded choice of passages, or None where the limit leaves all of them."""
    pieces = _cut(table, ends, PASSAGE_BYTES)
    if len(pieces) <= count:
        return None
    logger.info("%s: using %d of %d passages of about %d bytes.", table.name, count, len(pieces), PASSAGE_BYTES)
    return _from_spans(table, [pieces[index] for index in _sample(len(pieces), count, seed)])


def _from_spans(table: Table, spans: Sequence[_Span]) -> Table:
    def pieces() -> Iterator[Row]:
        column = table.rows.column_names[0]
        others = table.rows.remove_columns(column)
        documents = {index: (others[index], _text(table, index)) for index in {span[0] for span in spans}}
        for index, start, end in spans:
            row, text = documents[index]
            if end - start < len(text):
                row = row | {"_place": f"{row['_place']}, from byte {start:,}", "_group": f"{row['_group']}:{start}"}
            yield row | {column: text[start:end]}

    key = store.digest(table.rows._fingerprint, spans)
    rows, _ = store.load(key) or store.write(pieces(), pa.schema(list(table.rows.features.arrow_schema)), key)
    return replace(table, rows=rows, fingerprint=store.digest(table.fingerprint, spans))
