"""An invented kitchenware catalogue, put together at random from model-written phrases. It makes the bundled sample.

python benchmarks/catalogue.py > recipes/samples/catalogue.jsonl
"""

import json
import random

STARTS = "Ald Bram Cal Dun Elm Fen Gar Hol Ives Kel Lang Mar Nor Orm Pen Quen Ros Sel Thorn Ul Ver Wex Yar Zen"
ENDS = "by dale ford ham hurst ley mere ock ton wick worth stow combe field brook den"
KINDS = {"mug": 300, "teapot": 900, "jug": 1000, "bowl": 600, "tumbler": 350, "platter": 0, "butter dish": 0}
MATERIALS = ["stoneware", "porcelain", "enamel", "recycled glass", "bone china", "terracotta"]
COLOURS = ["cream", "sage green", "navy", "mustard", "charcoal", "coral", "pale blue", "plum"]
OPENINGS = [
    "The {name} is {a} {looks}.",
    "Meet the {name}, {a} {looks}.",
    "Our {name} {kind} is made of {material}{shade}.",
    "Bring the {name} to your table: {a} {looks} for every day.",
    "Made of {material}{shade}, the {name} {kind} looks at home on any shelf.",
]
PHRASES = {
    "capacity_ml": ["It holds {} ml.", "There is room for {} ml.", "Its capacity is {} ml."],
    "price": ["It costs £{:.2f}.", "Yours for £{:.2f}.", "The price is £{:.2f}."],
    "dishwasher yes": ["It is dishwasher safe.", "It can go in the dishwasher.", "Just put it in the dishwasher."],
    "dishwasher no": ["Wash it by hand.", "It is not dishwasher safe.", "Keep it out of the dishwasher."],
    "stock full": ["It is in stock.", "It is ready to ship.", "Order now and it ships today."],
    "stock low": ["Only a few are left.", "We are running low.", "It has nearly sold out."],
    "stock none": ["It is sold out for now.", "It is out of stock.", "It will be back soon."],
    "gift_box yes": ["It comes in a gift box.", "It arrives boxed and ready to give.", "A gift box is included."],
}


def product(name: str, rng: random.Random, careless: float) -> dict[str, str]:
    """A share `careless` of the texts leave a fact out, and as many get one wrong, as a shop's do."""
    kind = rng.choice(list(KINDS))
    row = {
        "sku": f"K{rng.randrange(10**4, 10**5)}",
        "name": name,
        "kind": kind,
        "material": rng.choice(MATERIALS),
        "colour": rng.choice([*COLOURS, "", ""]),
        "capacity_ml": str(KINDS[kind] + 5 * rng.randint(-25, 40)) if KINDS[kind] and rng.random() < 0.85 else "",
        "price": f"{rng.randint(6, 89) + rng.choice([0, 0.25, 0.5, 0.75, 0.95, 0.99]):g}"
        if rng.random() < 0.85
        else "",
        "dishwasher": rng.choice(["yes", "yes", "no", "no", ""]),
        "stock": rng.choice(["full", "low", "none", "", ""]),
        "gift_box": rng.choice(["yes", "no", "no"]),
    }
    told = row | ({"dishwasher": "no" if row["dishwasher"] == "yes" else "yes"} if rng.random() < careless else {})
    looks = " ".join(filter(None, [row["colour"], row["material"], kind]))
    words = {
        "looks": looks,
        "a": "an" if looks[0] in "aeiou" else "a",
        "shade": row["colour"] and f" in {row['colour']}",
    }
    sentences = [rng.choice(PHRASES["capacity_ml"]).format(row["capacity_ml"])] * bool(row["capacity_ml"])
    sentences += [
        rng.choice(PHRASES[key]) for each in ("dishwasher", "gift_box") if (key := f"{each} {told[each]}") in PHRASES
    ]
    sentences += [rng.choice(PHRASES["price"]).format(float(row["price"] or 0))] * bool(row["price"])
    sentences += [rng.choice(PHRASES[key])] if (key := f"stock {row['stock']}") in PHRASES else []
    if sentences and rng.random() < careless:
        sentences.pop(rng.randrange(len(sentences)))
    return row | {"text": " ".join([rng.choice(OPENINGS).format(**row, **words), *sentences])}


def catalogue() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """260 rows to train on, and 120 with other names."""
    rng, names = random.Random(0), [start + end for start in STARTS.split() for end in ENDS.split()]
    rng.shuffle(names)
    return [product(name, rng, 0.05) for name in names[:260]], [product(name, rng, 0) for name in names[260:380]]


if __name__ == "__main__":
    for each in catalogue()[0]:
        print(json.dumps(each, ensure_ascii=False))
