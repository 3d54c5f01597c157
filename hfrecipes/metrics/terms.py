"""What each built-in metric means, which way is better, and how its figures are written."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from hfrecipes.runs.folder import BASELINES

PREFIXES = tuple(f"{kind}_" for kind in ("free", *BASELINES))
"""Before a metric's name: with the constraint off, or for a baseline."""


@dataclass(frozen=True)
class Description:
    meaning: str = ""
    format: Literal["number", "share", "large"] = "number"
    title: str | None = None
    greater_is_better: bool = True
    aggregation: Literal["ratio", "exp", "bleu", "mean_of_ratios"] = "ratio"
    """How its value follows from the sums of its per-row counts."""
    is_summed: bool = False
    """Whether every loss that reports it also gives its sum for each example."""
    summed_as: str | None = None
    """The name of its sums, where it is not the metric's own."""
    ranked_as: str | None = None
    """The mean that stands in for it where models or checkpoints are ranked."""
    is_shown: bool = True
    fewest_words: int = 0
    """It says nothing of shorter texts. BLEU counts runs of up to four words."""


_lower = partial(Description, greater_is_better=False)

BUILT_IN = {
    "loss": _lower("the error that training lowers", is_summed=True),
    "perplexity": _lower(
        "among how many tokens it is in doubt, on average; lower is better",
        "large",
        aggregation="exp",
        summed_as="nll",
        ranked_as="loss",
    ),
    "accuracy": Description("how often its first choice is right", "share", is_summed=True),
    "agreement": Description("answers that equal those of the model itself", "share"),
    "top5_accuracy": Description("how often one of its first five is", "share"),
    "bits_per_byte": _lower("its doubt for each byte of text; lower is better"),
    "word_perplexity": _lower("its doubt for each word; lower is better", "large"),
    "coverage": Description("the share of the keywords that it used", "share"),
    "all_covered": Description("outputs that use every keyword", "share"),
    "bleu": Description(
        "runs of words shared with the held-out texts, from 0 to 100",
        "large",
        title="BLEU",
        aggregation="bleu",
        fewest_words=4,
    ),
    "rouge_l": Description("words shared in order with the held-out text, from 0 to 1", title="ROUGE-L"),
    "exact_match": Description("outputs equal to the held-out answer", "share"),
    "set_f1": Description("comma-separated items shared with the held-out text, from 0 to 1", title="Set F1"),
    "faithful": Description(
        "outputs that state every fact of their row and no other, as the run itself reads them", "share"
    ),
    "facts_missing": _lower("outputs that lack a fact", "share"),
    "facts_invented": _lower("outputs that add one", "share"),
    "form_valid": Description("poems that keep their form in every way", "share"),
    "syllable_accuracy": Description("lines of the right length", "share"),
    "rhyme_accuracy": Description("lines that rhyme where they must", "share"),
    "metre_accuracy": Description("lines with their stresses on the beat", "share"),
    "distinct_1": Description("different words over all words"),
    "distinct_2": Description("different pairs of words over all pairs"),
    "f1": Description("the balance of finding each label and being right about it, from 0 to 1"),
    "micro_f1": Description(
        "the balance of finding the labels and being right about them, from 0 to 1", title="Micro-F1"
    ),
    "macro_f1": Description(
        "the same with every label counting alike, however rare", title="Macro-F1", aggregation="mean_of_ratios"
    ),
    "field_f1": Description(
        "the balance of finding the fields and getting their values exactly right, from 0 to 1", title="Field F1"
    ),
    "valid": Description("outputs that the schema accepts", "share"),
    "ndcg_at_10": Description("how high the right passages stand in its first ten, from 0 to 1", title="nDCG at 10"),
    "tool_match": Description("turns in which it calls the right tools, or rightly none", "share"),
    "call_match": Description("turns in which the arguments are exactly right too", "share"),
    "mcc": Description("agreement with the labels, where guessing gives 0 and no mistake 1"),
    "pearson": Description("how closely its numbers follow the labels, from -1 to 1"),
    "spearman": Description("the same for their order"),
    "reward_accuracy": Description("pairs in which it has moved towards the chosen reply", "share"),
    "reward_margin": Description("how far it has moved, on average"),
    "sparsity": Description("weights that are zero", "share"),
    "precision": Description("how much of what it marks is right", "share"),
    "recall": Description("how much of what it should mark it finds", "share"),
    "discriminator_accuracy": Description("tokens that it rightly calls replaced or original", "share"),
    "discriminator_precision": Description("how many of the tokens that it suspects were replaced", "share"),
    "discriminator_recall": Description("how many of the replaced tokens it finds", "share"),
    "discriminator_auc": Description("how often a replaced token looks more suspect to it than an original one"),
    "discriminator_loss": _lower("its error in telling replaced tokens from original ones"),
    "generator_loss": _lower("the error of the model that replaces them"),
    "generator_accuracy": Description("how often that model guesses the original", "share"),
    "mrr": Description("1 over the right answer's rank, on average", title="MRR"),
    "recall_at_10": Description("how often the right answer is among its first ten", "share"),
    "order_accuracy": Description("how often it prefers the true order of sentences to another", "share"),
    "hard_accuracy": Description("accuracy against the true sentence's two neighbours", "share"),
    "easy_accuracy": Description("accuracy against two distant sentences of the same text", "share"),
    "general_knowledge": Description("right answers to general questions that it was not trained on", "share"),
    "cut_off": _lower("outputs that reached the limit of tokens without stopping", "share"),
    "copied": _lower("its words that stand in the training text, in long runs or as whole texts", "share"),
    "nll": _lower(is_shown=False, ranked_as="loss"),
    "format_macro_f1": Description("lines of the right length, from 0 to 1"),
    "rhyme_macro_f1": Description("lines that rhyme where they must, from 0 to 1"),
    "macro_distinct_1": Description("how varied its words are, from 0 to 1"),
    "macro_distinct_2": Description("how varied its words are, from 0 to 1"),
    "format_micro_f1": Description("lines of the right length, from 0 to 1"),
    "rhyme_micro_f1": Description("lines that rhyme where they must, from 0 to 1"),
    "micro_distinct_1": Description("how varied its words are, from 0 to 1"),
    "micro_distinct_2": Description("how varied its words are, from 0 to 1"),
    "integrity": _lower("how unlikely its lines are to end where they do; lower is better", "large"),
}


def describe(name: str) -> Description:
    """`recall:LABEL` is described as `recall` is. A user's metric gets the defaults."""
    name = name.partition(":")[0]
    for prefix in PREFIXES:
        name = name.removeprefix(prefix)
    return BUILT_IN.get(name, Description())


def title(name: str) -> str:
    name, _, label = name.partition(":")
    words = describe(name).title or name.replace("_", " ").capitalize()
    return f"{words} of {label}" if label else words


def glossary(names: Iterable[str]) -> list[str]:
    """A line for each of these rows of a table that needs one."""
    lines = {}
    for name in names:
        if name.startswith("free_"):
            lines["free_…"] = "the same with the constraint off"
        elif meaning := describe(name).meaning:
            lines[name] = meaning
    return [f"{name}: {meaning}" for name, meaning in lines.items()]


def format_value(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    kind = describe(name).format
    if kind == "share":
        return f"{value:.1%}"
    if kind == "large":
        return f"{value:,.2f}" if abs(value) < 1e7 else f"{value:.2e}"
    return f"{value:.3f}"


def format_change(name: str, difference: float | None) -> str:
    if difference is None:
        return "n/a"
    amount = format_value(name, abs(difference)).replace("%", " points")
    return f"{'-' if difference < 0 else '+'}{amount}"


def format_interval(name: str, interval: Iterable[float] | None) -> str:
    if interval is None:
        return "too few rows"
    low, high = (format_change(name, end) for end in interval)
    return f"{low.removesuffix(' points')} to {high}"
