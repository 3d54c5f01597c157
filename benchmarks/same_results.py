"""Whether a change leaves every recipe's weights, metrics and outputs as they were, on tiny models.

python -m benchmarks.same_results record before    # In the checkout to compare with.
python -m benchmarks.same_results record after
python -m benchmarks.same_results compare before after

Recipes' names after either command limit it to those.
"""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file

import hfrecipes
from tests import tiny

SCRATCH = {"width": 32, "depth": 1, "heads": 2}
RUN = {"data.limit": 24, "data.eval_limit": 3, "max_steps": 6, "learning_rate": 5e-3, "warmup_steps": 1}
RUN |= {"per_device_train_batch_size": 4, "disable_tqdm": True, "logging_steps": 2}
COUPLET = [poem for poem in tiny.sample_rows("poems.jsonl") if len(poem["lines"]) == 2][:1]
# The recipe, the family of its model, an input, and other settings.
CASES = [
    ("causal_lm", "llama", "The", {}),
    ("causal_lm", "gpt2", "The", {"lora": True}),
    ("wiki_ppl", "qwen2", "The", {}),
    ("mlm", "roberta", "the [MASK] hive", {}),
    ("mlm", "bert", "the [MASK] hive", {"lora": True, "objective.whole_word": True}),
    ("keywords2text", "t5", "dog, ball", {}),
    ("keywords2text", "granite", "dog, ball", {"lora": True}),
    ("poetry", "gemma2", "Rain", {"eval_data": COUPLET}),
    ("pretrain_gpt", None, "The", {}),
    ("songnet", None, "忆江南", {}),
    ("text2text", "bart", "The", {}),
    ("chat", "llama", "Hello", {"lora": True}),
    ("prefer", "llama", "Hello", {}),
    ("table2text", "t5", tiny.sample_rows("catalogue.jsonl")[0], {}),
    ("extract", "llama", "Send two boxes to Leeds.", {}),
    ("tag", "bert", "Maria flew to Lisbon.", {"data.eval_limit": 12}),
    ("embed", "bert", "Where is my parcel?", {"data.eval_limit": 12}),
    ("classify", "distilbert", "My parcel is late", {"data.eval_limit": 20}),
    ("classify", "gpt2", "My parcel is late", {"lora": True, "data.eval_limit": 20}),
    ("prune", "roberta", "My parcel is late", {}),
    ("keywords2text_reformer", None, "dog, ball", {}),
    ("electra", None, "The cook ate the table.", {}),
    ("coherence", "distilbert", "It rains. We stay.", {"lora": True}),
    ("next_sentence", "bert", "It rains. | Stay. | Go.", {}),
]


def record(folder, cases):
    for recipe, family, text, settings in cases:
        model = tiny.save_model(family, folder / family) if family else SCRATCH
        run = hfrecipes.run(recipe, "sample", model=model, output=folder / f"{recipe}-{family}", **RUN | settings)
        written = run.generate(text, seed=0, form="haiku" if recipe == "poetry" else None)
        if run.metrics.get("copying"):  # It writes text, so it can also sample.
            written += run.generate(text, seed=0, samples=2, form="couplet" if recipe == "poetry" else None)
        (run.path / "outputs.json").write_text(json.dumps([[each.output, each.status, each.note] for each in written]))


def differences(first, second, place):
    """Each place where two JSON values differ by more than rounding."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted((first.keys() | second.keys()) - {"seconds", "peak_memory_mb", "command"}):
            yield from differences(first.get(key), second.get(key), f"{place}.{key}")
    elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        for at, pair in enumerate(zip(first, second, strict=True)):
            yield from differences(*pair, f"{place}[{at}]")
    elif isinstance(first, float) and isinstance(second, float):
        if abs(first - second) > 1e-6 * max(1, abs(first)):
            yield f"{place}: {first} and {second}"
    elif first != second:
        yield f"{place}: {first!r} and {second!r}"


def read(path):
    text = path.read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()] if path.suffix == ".jsonl" else json.loads(text)


def compare(before, after, cases):
    same = True
    for recipe, family, _, _ in cases:
        runs = [folder / f"{recipe}-{family}" for folder in (before, after)]
        old, new = (load_file(run / "model" / "model.safetensors") for run in runs)
        gap = max(float((old[name] - new[name]).abs().max()) for name in old.keys() | new.keys())
        names = ["metrics.json", "outputs.json", "samples.jsonl", "log.jsonl", "scores.json", "analysis.json"]
        found = [line for name in names for line in differences(*(read(run / name) for run in runs), name)]
        print(f"{recipe} on {family or 'a new model'}: weights differ by {gap:g}", *found, sep="\n  ")
        same = same and gap < 1e-6 and not found
    return same


if __name__ == "__main__":
    folders = [Path(each) for each in sys.argv[2 : 3 if sys.argv[1] == "record" else 4]]
    recipes = sys.argv[2 + len(folders) :]
    chosen = [case for case in CASES if case[0] in recipes or not recipes]
    if sys.argv[1] == "record":
        record(*folders, chosen)
    else:
        sys.exit(not compare(*folders, chosen))
