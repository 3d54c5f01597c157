"""Each metric's name in plain words, its meaning, and how its figures are written."""

from collections.abc import Iterable

_SHARES: tuple[str, ...] = ("accuracy", "coverage", "covered", "valid", "match", "sparsity", "precision")
_SHARES += ("recall", "recall_at_10", "general_knowledge", "cut_off", "copied", "faithful", "missing", "invented")
_TITLES = {"bleu": "BLEU", "rouge_l": "ROUGE-L", "set_f1": "Set F1", "mrr": "MRR", "ndcg_at_10": "nDCG at 10"}
_TITLES |= {"field_f1": "Field F1", "micro_f1": "Micro-F1"}

_MEANINGS = {
    "loss": "the error that training lowers",
    "perplexity": "among how many tokens it is in doubt, on average; lower is better",
    "accuracy": "how often its first choice is right",
    "top5_accuracy": "how often one of its first five is",
    "bits_per_byte": "its doubt for each byte of text; lower is better",
    "word_perplexity": "its doubt for each word; lower is better",
    "coverage": "the share of the keywords that it used",
    "all_covered": "outputs that use every keyword",
    "bleu": "runs of words shared with the held-out texts, from 0 to 100",
    "rouge_l": "words shared in order with the held-out text, from 0 to 1",
    "exact_match": "outputs equal to the held-out answer",
    "set_f1": "comma-separated items shared with the held-out text, from 0 to 1",
    "faithful": "outputs that state every fact of their row and no other, as the run itself reads them",
    "facts_missing": "outputs that lack a fact",
    "facts_invented": "outputs that add one",
    "form_valid": "poems that keep their form in every way",
    "syllable_accuracy": "lines of the right length",
    "rhyme_accuracy": "lines that rhyme where they must",
    "metre_accuracy": "lines with their stresses on the beat",
    "distinct_1": "different words over all words",
    "distinct_2": "different pairs of words over all pairs",
    "f1": "the balance of finding each label and being right about it, from 0 to 1",
    "micro_f1": "the balance of finding the labels and being right about them, from 0 to 1",
    "macro_f1": "the same with every label counting alike, however rare",
    "field_f1": "the balance of finding the fields and getting their values exactly right, from 0 to 1",
    "valid": "outputs that the schema accepts",
    "ndcg_at_10": "how high the right passages stand in its first ten, from 0 to 1",
    "tool_match": "turns in which it calls the right tools, or rightly none",
    "call_match": "turns in which the arguments are exactly right too",
    "mcc": "agreement with the labels, where guessing gives 0 and no mistake 1",
    "pearson": "how closely its numbers follow the labels, from -1 to 1",
    "spearman": "the same for their order",
    "reward_accuracy": "pairs in which it has moved towards the chosen reply",
    "reward_margin": "how far it has moved, on average",
    "sparsity": "weights that are zero",
    "precision": "how much of what it marks is right",
    "recall": "how much of what it should mark it finds",
    "auc": "how often a replaced token looks more suspect to it than an original one",
    "discriminator_loss": "its error in telling replaced tokens from original ones",
    "generator_loss": "the error of the model that replaces them",
    "generator_accuracy": "how often that model guesses the original",
    "mrr": "1 over the right answer's rank, on average",
    "recall_at_10": "how often the right answer is among its first ten",
    "order_accuracy": "how often it prefers the true order of sentences to another",
    "hard_accuracy": "accuracy against sentences of the same text",
    "easy_accuracy": "accuracy against sentences of other texts",
    "general_knowledge": "right answers to general questions that it was not trained on",
    "cut_off": "outputs that reached the limit of tokens without stopping",
    "copied": "its words that stand in the training text, in long runs or as whole texts",
}
_FAMILIES = {
    "format": "lines of the right length, from 0 to 1",
    "rhyme": "lines that rhyme where they must, from 0 to 1",
    "distinct": "how varied its words are, from 0 to 1",
    "integrity": "how unlikely its lines are to end where they do; lower is better",
}


def title(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def glossary(names: Iterable[str]) -> list[str]:
    """A line for each of these rows of a table that needs one."""
    lines = {}
    for name in names:
        if name.startswith("free_"):
            lines["free_…"] = "the same with the constraint off"
        elif meaning := _MEANINGS.get(name) or next((said for word, said in _FAMILIES.items() if word in name), None):
            lines[name] = meaning
    return [f"{name}: {meaning}" for name, meaning in lines.items()]


def format_value(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if name.endswith(_SHARES):
        return f"{value:.1%}"
    if name.endswith(("perplexity", "bleu", "integrity")):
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
