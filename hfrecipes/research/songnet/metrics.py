"""SongNet's metrics of format, rhyme and variety. A poem is a list of lines, each with its closing mark."""

from collections.abc import Sequence

from hfrecipes.research.songnet.patterns import rhyming_lines, shape

Poems = Sequence[Sequence[str]]


def format_f1(outputs: Poems, references: Poems) -> dict[str, float]:
    """A hit is a line with the length and marks of the reference's line of that number. Stopping early costs recall."""
    counts = [
        (sum(shape(a) == shape(b) for a, b in zip(output, reference, strict=False)), len(output), len(reference))
        for output, reference in zip(outputs, references, strict=True)
    ]
    return _f1("format", counts)


def rhyme_f1(outputs: Poems, references: Poems) -> dict[str, float]:
    """A hit is a line number that rhymes in both the output and the reference."""
    pairs = [
        (rhyming_lines(output), rhyming_lines(reference)) for output, reference in zip(outputs, references, strict=True)
    ]
    return _f1("rhyme", [(len(found & wanted), len(found), len(wanted)) for found, wanted in pairs])


def distinct(outputs: Poems) -> dict[str, float]:
    """Different characters, and adjacent pairs within a poem, over their totals."""
    texts = ["".join(lines) for lines in outputs]
    values = {}
    for size in (1, 2):
        grams = [[text[at : at + size] for at in range(len(text) - size + 1)] for text in texts]
        pooled = [gram for poem in grams for gram in poem]
        values[f"macro_distinct_{size}"] = _mean([_share(len(set(poem)), len(poem)) for poem in grams])
        values[f"micro_distinct_{size}"] = _share(len(set(pooled)), len(pooled))
    return values


def _f1(name: str, counts: Sequence[tuple[int, int, int]]) -> dict[str, float]:
    """From each poem's hits, and its sizes in the output and in the reference."""
    precision = _mean([_share(hits, found) for hits, found, _ in counts])
    recall = _mean([_share(hits, wanted) for hits, _, wanted in counts])
    hits, found, wanted = (sum(column) for column in zip(*counts, strict=True))
    return {
        f"{name}_macro_f1": _share(2 * precision * recall, precision + recall),
        f"{name}_micro_f1": _share(2 * hits, found + wanted),
    }


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _mean(values: Sequence[float]) -> float:
    return _share(sum(values), len(values))
