"""Opens a text file in whatever encoding and compression it was saved, with every line end as LF."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, cast

import chardet

from hfrecipes.data.records import File, Record, Request, numbered
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_ROW_CHARACTERS

CHUNK = 1 << 20

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
# With less of a run's ends, English with a few accents is misread; with more, a few foreign rows among English are.
_ASCII_RUN = re.compile(rb"([\x01-\x7f]{40})[\x01-\x7f]+([\x01-\x7f]{40})")
_SAMPLE_BYTES = 65_536


def check_expansion(file: File, size: int) -> None:
    if size > FREE_EXPANSION_BYTES and size > MAX_EXPANSION * file.path.stat().st_size:
        raise UserError(
            f"{file.name} expands to more than {MAX_EXPANSION} times its size. If that is right, unpack it first."
        )


@contextmanager
def _open_bytes(file: File) -> Iterator[IO[bytes]]:
    with file.path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if compressed else stream
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise UserError(f"{file.name} is a damaged or incomplete gzip file. Download or pack it again.") from None


def _byte_chunks(file: File) -> Iterator[bytes]:
    size = 0
    with _open_bytes(file) as stream:
        while chunk := stream.read(CHUNK):
            size += len(chunk)
            check_expansion(file, size)
            yield chunk


class TextFile:
    """A file that is known to decode from end to end, and can be read any number of times.

    With `unfence`, a Markdown code fence around the content, as chat models write one, is read as blank lines.
    """

    left_out: Sequence[range] = ()
    """The numbers of lines that are no part of the text. `lines` gives them as blank, so that others keep theirs."""

    def __init__(self, file: File, request: Request, *, unfence: bool = False) -> None:
        self.file = file
        self.name = file.name
        stated = request.spec.encoding or request.reading.encodings.get(file.path)
        self.encoding, word = (stated, "") if stated else _detect(file)
        if word:
            read_as = f'{self.encoding} (as in "{word}")'
            request.warn(f"{file.name} is read as {read_as}. If that is wrong, set data.encoding.")
        _check_decodes(file, self.encoding)
        self._request = request
        with self._open() as text:
            head = text.read(4096)
        if len(_CONTROL.findall(head)) > 2 + len(head) // 20:
            raise UserError(f"{file.name} is not a text file. Save it as UTF-8 text, CSV, JSON Lines, xlsx or Parquet.")
        self._fenced = unfence and _FENCE.match(head.lstrip()) is not None

    def _clean(self, text: str) -> str:
        if "\0" in text:
            self._request.warn(f"{self.name} holds NUL characters, which are left out.")
            text = text.replace("\0", "")
        return _FENCE.sub("", text) if self._fenced else text

    @contextmanager
    def _open(self, newline: str | None = None) -> Iterator[IO[str]]:
        with (
            _open_bytes(self.file) as stream,
            io.TextIOWrapper(cast(Any, stream), self.encoding, newline=newline) as text,
        ):
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text

    def head(self, characters: int) -> str:
        with self._open() as text:
            return self._clean(text.read(characters))

    def chunks(self) -> Iterator[str]:
        if self.left_out:
            lines = (line for number, line in enumerate(self.lines(), 1) if self._has_line(number))
            yield from iter(lambda: "".join(islice(lines, 1000)), "")
            return
        with self._open() as text:
            while chunk := text.read(CHUNK):
                yield self._clean(chunk + text.readline(CHUNK) if self._fenced else chunk)

    def lines(self, *, of_cells: bool = False) -> Iterator[str]:
        """A cell that offsets point into keeps its own line breaks."""
        with self._open("" if of_cells and self._request.spec.annotations else None) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise UserError(
                        f"{self.name}, line {number} is longer than {MAX_ROW_CHARACTERS:,} characters, "
                        "the limit for a row. Split it into several."
                    )
                # Files joined with `cat` keep their byte-order marks.
                yield self._clean(line.removeprefix("\ufeff")) if self._has_line(number) else "\n"

    def _has_line(self, number: int) -> bool:
        return not (self.left_out and any(number in span for span in self.left_out))

    def records(self, cells_of: Callable[[str], Row | None]) -> Iterator[Record]:
        return numbered(f"{self.name}, line", self.lines(), cells_of)


def _detect(file: File) -> tuple[str, str]:
    """The file's encoding. If that is a code page, neither Unicode nor plain ASCII, also a word to check it by."""
    sample = b""
    for chunk in _byte_chunks(file):  # The bytes that tell encodings apart: long runs of ASCII would drown them.
        sample = _ASCII_RUN.sub(rb"\1\2", sample + (chunk[:4096] if chunk.isascii() else chunk))
        if len(sample) > _SAMPLE_BYTES and not sample.isascii():
            break
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, max_bytes=len(sample) or 1, prefer_superset=True, encoding_era=era)
    encoding = codecs.lookup(found["encoding"] or "utf-8").name
    if encoding.startswith("utf") or sample.isascii():
        return encoding, ""
    word = re.search(r"\w{0,8}[^\x00-\x7f]\w{0,8}", sample.decode(encoding, "replace"))
    return encoding, word[0] if word else ""


def has_code_page(file: File) -> bool:
    return bool(_detect(file)[1])


def _check_decodes(file: File, encoding: str) -> None:
    """Before any work, so that a stream does not fail hours into training."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _byte_chunks(file):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise UserError(
            f"{file.name}, line {line} is not valid {encoding}, or it is not a text file. "
            "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252."
        ) from None
