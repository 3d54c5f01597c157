"""A number as a spreadsheet's format shows it, with a point for the decimals and commas for the thousands."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

# Quoted and escaped text, a currency, what only pads or colours, the digits, and any other character.
_PIECE = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].|\[[A-Za-z]\w*\]'
    r"|(?P<digits>[#0?][#0?,]*(?:\.[#0?]+)?)|(?P<other>.)"
)


def formatted(value: float, number_format: str) -> str:
    """Fractions, exponents, conditions and the like give the plain number."""
    plain = f"{value:.15g}" if isinstance(value, float) else str(value)
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    pieces = list(_PIECE.finditer(sections[1 if has_own_sign else 0]))
    digits, others = [each["digits"] for each in pieces if each["digits"]], {each["other"] for each in pieces}
    if len(digits) != 1 or digits[0].endswith(",") or others & set("Ee/[@") or not abs(value) < 1e15:
        return plain
    whole, _, fraction = digits[0].partition(".")
    number = abs(Decimal(plain)) * (100 if "%" in others else 1)
    number = number.quantize(Decimal(1).scaleb(-len(fraction)), ROUND_HALF_UP, Context(prec=50 + len(fraction)))
    integer, _, decimals = f"{number:f}".partition(".")
    text = f"{int(integer):,}" if "," in whole else integer.zfill(whole.count("0"))
    if decimals := decimals.rstrip("0").ljust(fraction.count("0"), "0"):
        text += f".{decimals}"
    shown = "".join(text if each["digits"] else each[each.lastgroup] if each.lastgroup else "" for each in pieces)
    return ("-" if value < 0 and number and not has_own_sign else "") + shown.strip()
