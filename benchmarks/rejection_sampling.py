"""Free decoding in an exported engine after rejection sampling, against training for as long without it.

python benchmarks/rejection_sampling.py keywords|catalogue|length DATA FOLDER [key=value ...]

keywords   A t5-small that has learned CommonGen, given as --start, on new lists made from its training file's.
catalogue  table2text on the invented catalogue, with 600 more products that have no text.
length     t5-small on CommonGen, with no constraint and a checker that wants 6 to 8 words.

The outputs are written to FOLDER, to be read. A run that is already there is not trained or judged again.
"""

import argparse
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import catalogue
import sacrebleu
from table_checkers import catalogue_errors

import hfrecipes
from hfrecipes.api.request import open_recipe
from hfrecipes.language.keywords import covers
from hfrecipes.objectives import TextToText
from hfrecipes.recipe.settings import parse_pairs


@dataclass
class Case:
    recipe: str | hfrecipes.Recipe
    settings: dict
    train: list[dict]
    unlabelled: list[dict]
    test: list[dict]
    references: list[list[str]]
    passes: Callable[[str, dict], bool]


def has_six_to_eight_words(output: str, row: dict) -> bool:
    return 6 <= len(output.split()) <= 8


def commongen(data: Path, *, by_length: bool) -> Case:
    rows, dev = (
        [json.loads(line) for line in (data / "commongen" / name).open()] for name in ("train.jsonl", "dev.jsonl")
    )
    random.Random(0).shuffle(rows)
    pooled: dict[frozenset[str], list[str]] = {}
    for row in dev:
        pooled.setdefault(frozenset(row["keywords"]), []).append(row["text"])
    test = [{"keywords": list(words)} for words in dict.fromkeys(tuple(row["keywords"]) for row in dev)]
    references = [pooled[frozenset(row["keywords"])] for row in test]
    settings = {"model": "google-t5/t5-small", "num_train_epochs": 1, "learning_rate": 1e-3}
    settings |= {"per_device_train_batch_size": 32, "data.eval_limit": 100}
    if by_length:
        recipe = replace(open_recipe("keywords2text").recipe, mapper=to_pair)
        recipe = replace(recipe, objective=TextToText(metrics=["rouge_l"], checker=has_six_to_eight_words))
        inputs = [{"keywords": row["keywords"]} for row in rows[2000:2800]]
        return Case(recipe, settings, rows[:2000], inputs, test, references, has_six_to_eight_words)
    inputs = recombined([row["keywords"] for row in rows], set(pooled))
    # The rounds follow the start's own tuning. One step of warm-up, whose rate is 0, stands in for that.
    settings |= {"max_steps": 1, "warmup_steps": 1, "data.eval_size": 60, "data.eval_limit": 8, "data.limit": 8000}
    settings |= {"freeze": 0.0, "dropout": False}

    def has_all(text: str, row: dict) -> bool:
        return all(covers(text, word) for word in row["keywords"])

    return Case("keywords2text", settings, rows, inputs, test, references, has_all)


def recombined(lists: list[list[str]], barred: set[frozenset[str]]) -> list[dict]:
    """Each grows to five keywords, by those of other lists that have two of its own. Three are seldom missed."""
    rng, beside, found = random.Random(0), defaultdict(list), {}
    for words in lists:
        for pair in itertools.combinations(words, 2):
            beside[frozenset(pair)] += words
    for words in lists[:12_000]:
        grown = list(words)
        while len(grown) < 5:
            near = (word for pair in itertools.combinations(grown, 2) for word in beside[frozenset(pair)])
            if not (new := [word for word in near if word not in grown]):
                break
            grown.append(rng.choice(new))
        if len(words) < len(grown) == 5 and frozenset(grown) not in barred:
            found[frozenset(grown)] = {"keywords": rng.sample(grown, 5)}
    return list(found.values())


def to_pair(row: dict) -> dict:
    return {"source": "Write a sentence with: " + ", ".join(row["keywords"]), "target": row.get("text")}


def products() -> Case:
    (train, test), rng = catalogue.catalogue(), random.Random(1)
    more = [catalogue.product(rng.choice(train)["name"], rng, 0) for _ in range(600)]
    known = {name: {row[name] for row in train + test} - {""} for name in ("name", "kind", "material", "colour")}
    unlabelled, inputs = (
        [{name: row[name] for name in row if name != "text"} for row in rows] for rows in (more, test)
    )
    references = [[row["text"]] for row in test]
    return Case(
        "table2text",
        {},
        train,
        unlabelled,
        inputs,
        references,
        lambda text, row: not catalogue_errors(row, text, known=known),
    )


def judge(run: hfrecipes.Run, case: Case) -> None:
    if not (exports := list(run.path.glob("exports/ctranslate2*"))):
        run.export("ctranslate2", "fp32")
        exports = list(run.path.glob("exports/ctranslate2*"))
    written = run.generate(case.test, free=True, engine=exports[0], batch_size=32)
    texts, most = [each.output for each in written], max(map(len, case.references))
    streams = [[own[at] if at < len(own) else None for own in case.references] for at in range(most)]
    passed = list(map(case.passes, texts, case.test))
    print(
        f"{run.path.name}: {sum(passed)} of {len(passed)} pass ({sum(passed) / len(passed):.1%}), "
        f"BLEU {sacrebleu.corpus_bleu(texts, streams, lowercase=True, force=True).score:.2f}, "
        f"stages {[(each['name'], each['seconds']) for each in run.metrics['stages']]}",
        flush=True,
    )
    lines = (
        f"{'+' if ok else '-'} {each.input}\n    {each.output}\n" for each, ok in zip(written, passed, strict=True)
    )
    run.path.with_suffix(".txt").write_text("".join(lines), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["keywords", "catalogue", "length"])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--start", type=Path, help="a run whose model both start from")
    parser.add_argument(
        "--control", nargs="+", metavar="KEY=VALUE", help="also train with no checker, as max_steps=900"
    )
    given = parser.parse_args()
    case = products() if given.case == "catalogue" else commongen(given.data, by_length=given.case == "length")
    given.folder.mkdir(parents=True, exist_ok=True)
    inputs = given.folder / f"{given.case}-inputs.jsonl"
    inputs.write_text("".join(json.dumps(row) + "\n" for row in case.unlabelled), encoding="utf-8")

    def train(name: str, **more: object) -> hfrecipes.Run:
        if (folder := given.folder / f"{given.case}-{name}").exists():
            return hfrecipes.load(folder)
        settings = case.settings | ({"model": given.start / "model"} if given.start else {}) | more
        return hfrecipes.run(case.recipe, case.train, output=folder, disable_tqdm=True, **settings)

    if given.start and not given.start.with_suffix(".txt").exists():
        judge(hfrecipes.load(given.start), case)
    taught = train("checker", unlabelled=inputs, **{"rejection_sampling.rounds": 3} | parse_pairs(given.settings))
    print(json.dumps(taught.metrics["rejection_sampling"]))
    if not taught.path.with_suffix(".txt").exists():
        judge(taught, case)
    if given.control:
        judge(train("control", **{"data.limit": None} | parse_pairs(given.control)), case)


if __name__ == "__main__":
    main()
