"""Opens a text file in whatever encoding and compression it was saved, with every line end as LF."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import charset_normalizer

from hfrecipes.data.records import MAX_ROW_CHARACTERS, File, Request
from hfrecipes.errors import UserError

CHUNK = 1 << 20
# Text compresses 3 to 20 times; gzip's own ceiling is about 1,000.
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 100_000_000

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_MARKS = {  # UTF-32 first: its little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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

    def __init__(self, file: File, request: Request, *, unfence: bool = False) -> None:
        self.file = file
        self.name = file.name
        self.encoding = _find_encoding(file, request)
        self._request = request
        with self._open() as text:
            head = text.read(4096)
        if len(_CONTROL.findall(head)) > 2 + len(head) // 20:
            raise _not_text(file)
        self._fenced = unfence and _FENCE.match(head.lstrip()) is not None

    def _clean(self, text: str) -> str:
        if "\0" in text:
            self._request.warn(f"{self.name} holds NUL characters, which are left out.")
            text = text.replace("\0", "")
        return _FENCE.sub("", text) if self._fenced else text

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        with _open_bytes(self.file) as stream, io.TextIOWrapper(cast(Any, stream), self.encoding) as text:
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text

    def head(self, characters: int) -> str:
        with self._open() as text:
            return self._clean(text.read(characters))

    def chunks(self) -> Iterator[str]:
        with self._open() as text:
            while chunk := text.read(CHUNK):
                yield self._clean(chunk + text.readline(CHUNK) if self._fenced else chunk)

    def lines(self) -> Iterator[str]:
        with self._open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise UserError(
                        f"{self.name}, line {number} is longer than {MAX_ROW_CHARACTERS:,} characters, "
                        "the limit for a row. Split it into several."
                    )
                # Files joined with `cat` keep their byte-order marks.
                yield self._clean(line.removeprefix("\ufeff"))


def _not_text(file: File) -> UserError:
    return UserError(f"{file.name} is not a text file. Save it as UTF-8 text, CSV, JSON Lines, xlsx or Parquet.")


def _find_encoding(file: File, request: Request) -> str:
    head = next(_byte_chunks(file), b"")
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    stated = marked or request.spec.encoding
    encoding = stated or _wide_encoding(head) or "utf-8"
    line = _first_undecodable_line(file, encoding)
    if line and not stated and b"\0" in head[:4096]:
        raise _not_text(file)
    example = ""
    if line and not stated and encoding == "utf-8":
        sample = _non_ascii_sample(file)
        guess = _legacy_encoding(sample)
        if guess and not _first_undecodable_line(file, guess):
            encoding, line = guess, None
            word = re.search(r"\w{0,8}[^\x00-\x7f]\w{0,8}", sample.decode(guess, "ignore"))
            example = f' (as in "{word[0]}")' if word else ""
    if line:
        raise UserError(
            f"{file.name}, line {line} is not valid {encoding}. "
            "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252."
        )
    if not stated and encoding != "utf-8":
        request.warn(f"{file.name} is not UTF-8; read as {encoding}{example}. If that is wrong, set data.encoding.")
    return encoding


def _first_undecodable_line(file: File, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _byte_chunks(file):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 without a mark shows as zero bytes on one side of each pair."""
    head = head[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if min(even, odd) >= max(even, odd) / 2:
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    # A few stray NULs in UTF-8 look the same, but leave most line ends without the zero that UTF-16 gives them.
    line_ends = head.decode(encoding, "ignore").count("\n")
    is_wide = max(even, odd) > len(head) / 4 or (line_ends > 1 and line_ends > head.count(b"\n") / 2)
    return encoding if is_wide else None


def _non_ascii_sample(file: File) -> bytes:
    sample = b""
    for chunk in _byte_chunks(file):
        if not chunk.isascii():
            sample += b"\n".join(line for line in chunk.splitlines() if not line.isascii()) + b"\n"
        if len(sample) > 65_536:
            break
    return sample[: sample.rfind(b"\n", 0, 65_536) + 1] or sample


def _legacy_encoding(sample: bytes) -> str | None:
    """The likeliest older encoding, or None for UTF-8 with some damage, which any other encoding would garble."""
    as_utf8 = sample.decode("utf-8", "replace")
    damaged = as_utf8.count("\ufffd")
    if len(re.findall(r"[^\x00-\x7f]", as_utf8)) - damaged >= damaged:
        return None
    # Statistical detectors are unreliable on a few accents, so the two commonest cases are settled by their shape:
    # Western accents stand alone among ASCII letters, and Chinese uses GB2312's 3,755 common characters.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    if runs.count(1) > len(runs) * 0.6 and sum(runs) < len(sample) * 0.3:
        return "cp1252"
    best = charset_normalizer.from_bytes(sample).best()
    if best and best.coherence > 0.2 and best.language in ("Korean", "Japanese", "Russian", "Greek"):
        return best.encoding
    wide = re.findall(r"[^\x00-\x7f]", sample.decode("gb18030", "replace"))
    first_bytes = [character.encode("gb2312", "replace")[0] for character in wide]
    if sum(byte in (0xA1, 0xA3) or 0xB0 <= byte <= 0xD7 for byte in first_bytes) >= len(wide) * 0.7:
        return "gb18030"
    if max(runs) <= 3:
        return "cp1252"
    return best.encoding if best else None
