"""What `check` prints."""

import textwrap
from typing import TYPE_CHECKING

from hfrecipes.report.summary import duration

if TYPE_CHECKING:
    from hfrecipes.api.rehearsal import Check

LONGEST_EXAMPLE = 600


def check_summary(check: "Check") -> str:
    found, estimate = check.data, check.estimate
    data, tokens = found.data, found.tokens
    left_out = ", which are left out" if data["leaked_left_out"] else ""
    facts = [
        f"{found.name}: {data['rows']:,} rows read, {data['train_rows']:,} to train on and "
        f"{data['eval_rows']:,} to score.",
        *(f"Dropped {count:,}: {reason}." for reason, count in data["dropped"].items()),
        f"Tokens in an example: {tokens['median']:,} at the median, {tokens['p95']:,} at the 95th percentile and "
        f"{tokens['longest']:,} at most.",
        f"Rows cut at objective.max_length={tokens['max_length']}: {data['truncated']:,}.",
        f"Unknown tokens: {tokens['unknown_share']:.2%}.",
        f"Training rows that repeat another: {found.duplicates:,}.",
        f"Rows to score that training has too, or nearly: {data['leaked']:,}{left_out}.",
        *found.remarks,
    ]
    if total := data.get("eval_exchanges"):
        facts.append(f"Scored exchanges that training has too, or nearly: {data['leaked_exchanges']:,} of {total:,}.")
    parts = ["\n".join(facts)]
    if found.cuts:
        parts.append("The first poems:\n" + textwrap.indent("\n".join(found.cuts), "  "))
    parts.append("As the model sees them, with what is scored between ⟦ and ⟧:")
    parts += [textwrap.indent(_shortened(text), "  ") for text in found.encoded]
    parts.append(
        "A few steps, an evaluation, saving, reloading and generating all worked.\n"
        f"The run should take about {duration(estimate.seconds)}, of which {duration(estimate.training_seconds)} "
        f"are its {estimate.steps:,} steps. It needs about {estimate.memory_mb / 1024:.1f} GB of memory and "
        f"{estimate.disk_mb / 1024:.1f} GB of disk.\n{_ways(estimate.least_mb, estimate.device_mb)}"
    )
    return "\n\n".join(parts)


def _ways(least_mb: dict[str, int], device_mb: int) -> str:
    """Which way to train, leaving a fifth of the memory for larger passes."""
    full, lora, qlora = (f"{size / 1024:.1f}" for size in least_mb.values())
    roomy = next((way for way, size in least_mb.items() if size <= 0.8 * device_mb), "--qlora")
    return (
        f"Of the {device_mb / 1024:.1f} GB here, full tuning takes at least {full}, --lora {lora} and --qlora {qlora}. "
        + ("There is room to tune in full." if roomy == "full" else f"Use {roomy}.")
    )


def _shortened(text: str) -> str:
    half = LONGEST_EXAMPLE // 2
    return text if len(text) <= LONGEST_EXAMPLE else f"{text[:half]} … {text[-half:]}"
