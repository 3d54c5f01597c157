"""Every limit on what users bring. The manual's table of limits has the same figures."""

import re
from collections.abc import Mapping

from hfrecipes.errors import UserError

MAX_ROW_CHARACTERS = 32_000_000  # A long novel has 3 million.
MAX_DOCUMENT_BYTES = 2_000_000_000  # An Arrow string has 32-bit offsets.
MAX_JSON_CHARACTERS = 256_000_000  # One JSON value is parsed whole, which takes several times its size.
MAX_NESTING = 64
MAX_EXPANSION = 200  # Text compresses 3 to 20 times; gzip's own ceiling is about 1,000.
FREE_EXPANSION_BYTES = 100_000_000
MAX_COLUMNS = 2_000
MAX_LABELS = 50_000
MAX_SPAN_LABELS = 500
MAX_FIELDS = 500
MAX_ROWS_TIMES_LABELS = 20_000_000
"""Of a logistic regression, which holds that many scores several times over."""

MAX_CONFIG_BYTES = 100_000
MAX_CONFIG_VALUES = 10_000
MAX_SWEEP_RUNS = 1_000

MAX_SAMPLES = 1_000
MAX_BEAMS = 256
MAX_NEW_TOKENS = 1_000_000
MAX_INPUT_CHARACTERS = 1_000_000
MAX_ENCODER_TOKENS = 8_192  # T5 has no limit of its own, and its attention takes the square of this in memory.
MAX_KEYWORDS = 500
MAX_WORDS = 1_000
MAX_BLANKS = 100
MAX_POEM_LINES = 1_000
MAX_SYLLABLES = 40
MAX_GGUF_TOKENS = 8_192  # llama.cpp sets memory aside for all of them when it starts.

MAX_BODY_BYTES = 1_000_000
MAX_BODY_SECONDS = 30
MAX_WAITING_INPUTS = 256
MAX_SERVED_INPUT_TOKENS = 8_192
MAX_SERVED_NEW_TOKENS = 4_096
MAX_SERVED_SAMPLES = 16

MAX_SHEET_ROWS = 1_048_576  # These two are Excel's.
MAX_SHEET_CELL_CHARACTERS = 32_767

_OF_GENERATION = {"samples": MAX_SAMPLES, "beams": MAX_BEAMS, "num_beams": MAX_BEAMS, "max_new_tokens": MAX_NEW_TOKENS}


def check_generation(options: Mapping[str, object]) -> None:
    for name, limit in _OF_GENERATION.items():
        if isinstance(value := options.get(name), int | float) and value > limit:
            raise UserError(f"{name} is {value:,}, and the limit is {limit:,}. Ask for fewer.")


def check_template(text: str) -> None:
    lines = text.splitlines()
    if len(lines) > MAX_POEM_LINES or len(text) > MAX_INPUT_CHARACTERS:
        limits = f"{MAX_POEM_LINES:,} lines and {MAX_INPUT_CHARACTERS:,} characters"
        raise UserError(f"The template or start is past the limit of {limits}. Write the poem in parts.")
    for number, line in enumerate(lines, 1):
        # A ci is written without line breaks, and a blank is one character of it.
        if (blanks := max(clause.count("_") for clause in re.split("[，。？！；、]", line))) > MAX_BLANKS:
            raise UserError(f"Line {number} of the template has {blanks:,} blanks, and the limit is {MAX_BLANKS}.")
