"""Reads facts from descriptions by rules that were written for each table. It shares nothing with the package."""

import re

_KIN = r"(?:family|families|kids?|child(?:ren)?)"
_RATED = r"(?:customer |customers |consumer |user )?(?:satisfaction |service |approval )?(?:rat(?:ed|ings?)|reviews?)"
_PRICED = r"(?:pric(?:e[ds]?|ing)|costs?)"


def _graded(words: str, noun: str) -> str:
    return rf"\b(?:{words})[ -](?:end |range )?{noun}|{noun}(?: range)?(?: (?:of|is|as|are|it|in the|fairly|very))* (?:{words})\b(?![ -](?:{_RATED}|{_PRICED}))"  # noqa: E501


# Values that people use for one another are one meaning: "cheap" is "less than £20".
E2E = {
    "eatType": {"coffee shop": r"coffee|caf[eé]", "pub": r"\bpub\b"},
    "food": {
        **{name: name.lower() for name in ("Chinese", "French", "Indian", "Italian", "Japanese")},
        "English": "english|british",
        "Fast food": "fast[ -]food",
    },
    "area": {"riverside": r"river|waterfront", "city centre": r"cent(?:re|er|ral)|downtown"},
    "priceRange": {
        "cheap": rf"cheap|inexpensive|(?:less than|under|below) £?20|{_graded('low', _PRICED)}",
        "moderate": rf"20 ?(?:-|to|and) ?£?25|{_graded('moderate|moderately|average|mid|medium|reasonably', _PRICED)}",
        "high": rf"(?<!in)expensive|(?:more than|over|above) £?30|{_graded('high|higher|highly', _PRICED)}",
    },
    "customer rating": {
        "low": rf"\b(?:1|one)[ -](?:out|star)|{_graded('low|lowly|poor|poorly', _RATED)}",
        "average": rf"\b(?:3|three)[ -](?:out|star)|{_graded('average|averagely|moderate|moderately', _RATED)}",
        "high": rf"(?<!out of )(?<!out )\b(?:5|five)[ -](?:out|star)|{_graded('high|highly|excellent|great', _RATED)}",
    },
    "familyFriendly": {
        "no": rf"(?:\bnot|n't|\bnon|\bno)[ -](?:\w+ ){{0,3}}{_KIN}|adults?\b|unfriendly",
        "yes": _KIN,
    },
}
_SAME = {"less than £20": "cheap", "£20-25": "moderate", "more than £30": "high"}
_SAME |= {"1 out of 5": "low", "3 out of 5": "average", "5 out of 5": "high"}


def e2e_errors(row: dict[str, str], text: str, names: set[str]) -> list[str]:
    """`names` has every `name` and `near`. "restaurant" is no fact, since the writers say it of any place."""
    errors, text = [], text.lower()
    for column in ("near", "name"):
        if row.get(column) and row[column].lower().removeprefix("the ") not in text:
            errors.append(f"missing {column}")
        text = text.replace(row[column].lower().removeprefix("the "), "#") if row.get(column) else text
    errors += [f"added {name}" for name in names if re.search(rf"\b{re.escape(name.lower())}\b", text)]
    errors += ["added near"] * (not row.get("near") and bool(re.search(r"\b(?:near|next to|close to) #", text)))
    for column, patterns in E2E.items():
        rest = re.sub(patterns["no"], "", text) if column == "familyFriendly" else text
        said = {value for value, pattern in patterns.items() if re.search(pattern, rest if value == "yes" else text)}
        wanted = {_SAME.get(row.get(column, ""), row.get(column, ""))} - {"", "restaurant"}
        errors += [f"missing {column}"] * bool(wanted - said) + [f"added {column}"] * bool(said - wanted)
    return errors


CATALOGUE = {
    "dishwasher": {"no": r"by hand|hand wash|not dishwasher|out of the dishwasher", "yes": r"dishwasher"},
    "stock": {
        "low": r"a few|running low|nearly sold",
        "none": r"(?<!nearly )sold out|out of stock|back soon",
        "full": r"\bin stock|ready to ship|ships today",
    },
    "gift_box": {"yes": r"gift|boxed"},
}


def catalogue_errors(row: dict[str, str], text: str, known: dict[str, set[str]]) -> list[str]:
    """`known` has all values of the columns that are quoted."""
    errors, text = [], text.lower()
    for column, values in known.items():
        said = {value for value in values if re.search(rf"\b{re.escape(value.lower())}\b", text)}
        wanted = {row[column]} - {""}
        errors += [f"missing {column}"] * bool(wanted - said) + [f"added {column}"] * bool(said - wanted)
    for column, pattern in (("price", r"£ ?(\d*\.?\d+)"), ("capacity_ml", r"(\d*\.?\d+) ?ml")):
        stated, asked = set(map(float, re.findall(pattern, text))), {float(row[column])} if row[column] else set()
        errors += [f"missing {column}"] * bool(asked - stated) + [f"added {column}"] * bool(stated - asked)
        text = re.sub(pattern, "", text)
    errors += ["added a number"] * bool(re.search(r"\d", text))
    for column, patterns in CATALOGUE.items():
        rest = re.sub(patterns.get("no", "$^"), "", text)
        said = {value for value, pattern in patterns.items() if re.search(pattern, rest if value == "yes" else text)}
        wanted = {row[column]} & patterns.keys()
        errors += [f"missing {column}"] * bool(wanted - said) + [f"added {column}"] * bool(said - wanted)
    return errors
