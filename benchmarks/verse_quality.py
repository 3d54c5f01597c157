"""Compares poems written in a form with the same model's free poems: validity, perplexity, variety and subject.

    python benchmarks/verse_quality.py --model runs/poetry/model --cmudict cmudict.dict

Validity is also judged on the CMU dictionary, by a checker in this file that shares no code with the package.
"""

import argparse
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hfrecipes.generate.engine import decode
from hfrecipes.generate.verse.plan import VerseRequest
from hfrecipes.generate.verse.processor import token_budget
from hfrecipes.generate.verse.search import search
from hfrecipes.metrics.text import Output, text_metric
from hfrecipes.modeling.hardware import best_device
from hfrecipes.research.songnet.metrics import load_judge

TITLES = [
    "The Harbour at Dusk", "Winter Morning", "To an Old Friend", "The Orchard", "A Letter Never Sent",
    "The Lighthouse", "After the Storm", "My Father's Hands", "The Empty House", "Midsummer",
    "The Night Train", "On Growing Old", "The River in Flood", "First Snow", "A Wedding Song",
    "The Blackbird", "Leaving Home", "The Mountain Road", "Candlelight", "The Last Harvest",
    "The Old Dog", "A Soldier Comes Home", "Rain on the Roof", "The Baker", "Moonrise",
    "The Desert", "To My Daughter", "The Clock", "Autumn Leaves", "The Fisherman",
    "Jealousy", "The Church Bell", "A City at Noon", "The Spider", "Wine",
    "The Prisoner", "Music", "The Rose", "At the Grave", "Horses",
    "The Mirror", "A Dream", "Money", "The Forest Fire", "Bees",
    "The King", "My Books", "The Bridge", "Stars", "The Dance",
]  # fmt: skip
IAMBIC, ANAPAESTIC = ["-/" * 5], ["--/" * 3, "-/-" * 3]
# The syllables that each line may have, the rhyme scheme, and the ways in which the beats may fall.
SHAPES: dict[str, tuple[list[set[int]], str, list[str]]] = {
    "sonnet": ([{10}] * 14, "ABABCDCDEFEFGG", IAMBIC),
    "quatrain": ([{10}] * 4, "ABAB", IAMBIC),
    "couplet": ([{10}] * 2, "AA", IAMBIC),
    "limerick": ([{8, 9}, {8, 9}, {5, 6}, {5, 6}, {8, 9}], "AABBA", ANAPAESTIC),
    "haiku": ([{5}, {7}, {5}], "ABC", []),
}
MATCHER = "sentence-transformers/all-mpnet-base-v2"


class CmuChecker:
    """Tries every combination of listed pronunciations. A word that is not listed fails the poem."""

    def __init__(self, path: Path) -> None:
        self.listed: dict[str, list[list[str]]] = defaultdict(list)
        for row in path.read_text(encoding="utf-8").splitlines():
            word, *phones = row.split("#")[0].split()
            self.listed[word.split("(")[0]].append(phones)

    def fault(self, poem: str, form: str) -> str | None:
        lengths, scheme, metres = SHAPES[form]
        rows = [re.findall(r"\w+(?:'\w+)*", row.lower().replace("’", "'")) for row in poem.splitlines()]
        lines = [row for row in rows if row]
        if len(lines) != len(lengths):
            return f"{len(lines)} lines"
        endings = [self._endings(line, allowed, metres) for line, allowed in zip(lines, lengths, strict=True)]
        for line, sounds in zip(lines, endings, strict=True):
            if not sounds:
                return f"does not scan: {' '.join(line)}"
        for letter in sorted(set(scheme)):
            group = [index for index, other in enumerate(scheme) if other == letter]
            last_words = [lines[index][-1] for index in group]
            shared = set.intersection(*(endings[index] for index in group)) - {""}
            if len(group) > 1 and (not shared or len(set(last_words)) < len(group)):
                return f"no rhyme: {' '.join(last_words)}"
        return None

    def _endings(self, line: Sequence[str], lengths: set[int], metres: list[str]) -> set[str]:
        """The rhyming sounds of each way to say the line that has the right length and metre."""
        patterns = [{self._stress(phones) for phones in self.listed[word]} for word in line[:-1]]
        found = set()
        for phones in self.listed[line[-1]]:
            for choice in itertools.product(*patterns):
                beats = "".join(choice) + self._stress(phones)
                scans = any(not {("1", "-"), ("0", "/")} & set(zip(beats, metre, strict=False)) for metre in metres)
                if len(beats) in lengths and (scans or not metres):
                    stressed = [index for index, phone in enumerate(phones) if phone[-1] in "12"]
                    found.add(re.sub(r"\d", "", " ".join(phones[stressed[-1] :])) if stressed else "")
        return found

    @staticmethod
    def _stress(phones: Sequence[str]) -> str:
        digits = "".join(phone[-1] for phone in phones if phone[-1].isdigit())
        return "x" if len(digits) == 1 else digits


def write(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    jobs: Sequence[tuple[str, str]],
    sampling: dict[str, float],
    constrained: bool,
) -> list[str]:
    poems = []
    for form, group in itertools.groupby(jobs, key=lambda job: job[1]):
        titles = [title for title, _ in group]
        prompts = [f"Title: {title}\nForm: {form}\n\n" for title in titles]
        config = GenerationConfig(do_sample=True, max_new_tokens=token_budget(tokenizer, form), **sampling)
        config.pad_token_id, config.eos_token_id = tokenizer.pad_token_id, model.generation_config.eos_token_id
        for first in range(0, len(prompts), 10):
            inputs = tokenizer(prompts[first : first + 10], return_tensors="pt", padding=True).to(model.device)
            if constrained:
                asked = [VerseRequest(form)] * len(inputs["input_ids"])
                rows = search(model, tokenizer, inputs, asked, config, titles[first : first + 10])
            else:
                rows = decode(model, tokenizer, inputs, config)
            poems += [poem.strip() for poem in tokenizer.batch_decode(rows, skip_special_tokens=True)]
    return poems


@torch.no_grad()
def perplexity(judge: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, poems: Sequence[str]) -> float:
    """Over all tokens of all poems, each poem read alone after a start token."""
    total, count = 0.0, 0
    for poem in filter(None, poems):
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer(poem)["input_ids"]])
        total += torch.nn.functional.cross_entropy(judge(ids[None]).logits[0, :-1], ids[1:], reduction="sum").item()
        count += len(ids) - 1
    return math.exp(total / count)


@torch.no_grad()
def title_match(poems: Sequence[str], titles: Sequence[str]) -> float:
    """The chance that a poem is nearer to its own title than to each of 9 others, drawn at random."""
    tokenizer, encoder = AutoTokenizer.from_pretrained(MATCHER), AutoModel.from_pretrained(MATCHER)

    def vectors(texts: Sequence[str]) -> torch.Tensor:
        means = [encoder(**tokenizer(text, return_tensors="pt", truncation=True))[0][0].mean(0) for text in texts]
        return torch.nn.functional.normalize(torch.stack(means))

    known = sorted(set(titles))
    alike = vectors(poems) @ vectors(known).T
    beaten = [int((row < row[known.index(title)]).sum()) for row, title in zip(alike, titles, strict=True)]
    return sum(math.comb(count, 9) for count in beaten) / math.comb(len(known) - 1, 9) / len(poems)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a tuned causal model, as a transformers folder")
    parser.add_argument("--cmudict", required=True, type=Path, help="the file cmudict.dict")
    parser.add_argument("--poems", type=int, default=50)
    parser.add_argument("--titles", type=Path, help="a file with one title a line, in place of the built-in ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--temperature", type=float, default=0.9)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--output", type=Path, help="a file to write the poems to")
    parser.add_argument(
        "--stored", type=Path, help="a JSON file that keeps the poems, to judge them again or elsewhere"
    )
    parser.add_argument("--no-judge", action="store_true", help="leave the perplexity out")
    args = parser.parse_args()

    titles = args.titles.read_text(encoding="utf-8").splitlines() if args.titles else TITLES
    forms = list(SHAPES)
    jobs = [(titles[index % len(titles)], forms[index % len(forms)]) for index in range(args.poems)]
    jobs.sort(key=lambda job: forms.index(job[1]))
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    stored = json.loads(args.stored.read_text()) if args.stored and args.stored.exists() else {}
    if not stored:
        tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model = AutoModelForCausalLM.from_pretrained(args.model).to(best_device(), torch.float32)
        for name in ("constrained", "free"):
            torch.manual_seed(args.seed)
            stored[name] = write(model, tokenizer, jobs, sampling, constrained=name == "constrained")
        if args.stored:
            args.stored.write_text(json.dumps(stored))
    judge = None if args.no_judge else load_judge("openai-community/gpt2")
    checker = CmuChecker(args.cmudict)

    print(f"{len(jobs)} poems, {sampling}\n{'':12} valid  by cmudict  perplexity  distinct-2  words  title")
    perplexities, pages = {}, []
    for name, poems in stored.items():
        faults = [checker.fault(poem, form) for poem, (_, form) in zip(poems, jobs, strict=True)]
        perplexities[name] = perplexity(*judge, poems) if judge else math.nan
        scored = [Output(poem, (), [form]) for poem, (_, form) in zip(poems, jobs, strict=True)]
        distinct = text_metric("distinct_2", scored)
        print(
            f"{name:12} {text_metric('form_valid', scored):5.2f}"
            f" {faults.count(None) / len(poems):11.2f} {perplexities[name]:11.1f} {distinct:11.3f}"
            f" {sum(len(poem.split()) for poem in poems):6} {title_match(poems, [job[0] for job in jobs]):6.2f}",
            flush=True,
        )
        for (title, form), poem, fault in zip(jobs, poems, faults, strict=True):
            pages.append(f"# {title} ({form}, {name}{f'; {fault}' if fault else ''})\n{poem}\n")
            if fault and name == "constrained":
                print(f"  {title} ({form}): {fault}", flush=True)
        if args.output:
            args.output.write_text("\n".join(pages), encoding="utf-8")
    print(f"perplexity ratio {perplexities['constrained'] / perplexities['free']:.2f}")


if __name__ == "__main__":
    main()
