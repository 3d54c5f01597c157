"""Works out from the two scores whether the run helped, and what a careful reader would ask next."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from hfrecipes.api.plan import Plan
from hfrecipes.api.scores import Score, example_scores
from hfrecipes.generation.batches import describe_input
from hfrecipes.metrics.copying import RUN, copied_share
from hfrecipes.metrics.unigram import unigram_sums
from hfrecipes.metrics.verdict import compare
from hfrecipes.runfolder import RunFolder
from hfrecipes.scoring.sums import safe_exp
from hfrecipes.summary import RIVALS
from hfrecipes.training.examples import Examples, without_gaps
from hfrecipes.training.runner import Effort

UNIGRAM_TOKENS = 2_000_000
WORST_ROWS = 8
SMALL = 30
"""With fewer units than this, a bootstrap's interval is too narrow."""


def write_findings(folder: RunFolder, plan: Plan, base: Score, tuned: Score, effort: Effort) -> None:
    base = _with_unigram_baseline(plan, base)
    warnings = _warnings(plan, tuned, effort, folder.read_lines("log.jsonl"))
    if plan.recipe.objective.must_stop and tuned.cut_off > len(tuned.outputs) / 2:
        warnings.insert(
            0,
            f"Not ready to use: {tuned.cut_off:,} of {len(tuned.outputs):,} outputs ran to the limit of tokens without "
            "stopping. Train for longer.",
        )
    verdict = _verdict(plan, base, tuned)
    if verdict["interval"] and verdict["units"] < SMALL:
        warnings.append(f"{verdict['units']} held-out pieces are few, so the interval is rough. Raise data.eval_size.")
    scored_on = "test_data" if plan.test_source else "eval_data" if plan.eval_source else "held_out"
    sections = {"base": base.metrics, "tuned": tuned.metrics, "scoring": base.method}
    sections["verdict"] = verdict | {"scored_on": scored_on, "warnings": warnings}
    if clean := _without_leaked(plan, base, tuned):
        sections["without_leaked"] = clean
    if plan.recipe.objective.writes_text and tuned.outputs:
        texts = map(plan.recipe.objective.learned_text, plan.train.mapped_rows())
        sections["copying"] = {"share": copied_share(tuned.outputs, texts), "run": RUN, "outputs": len(tuned.outputs)}
    folder.update_metrics(**sections)
    step = effort.best_step or effort.steps
    folder.append_log(
        {"step": step, "export": True, **{f"eval_{name}": value for name, value in tuned.metrics.items()}}
    )
    pairs = zip(tuned.samples, base.samples, strict=True)
    folder.write_lines("samples.jsonl", [{**ours, "base": theirs} for ours, theirs in pairs])
    folder.write_json("scores.json", dataclasses.asdict(example_scores(plan.scored, tuned)))
    folder.write_json("analysis.json", {"worst": _worst_rows(plan, tuned), "confusion": _confusion(plan, tuned)})


def _verdict(plan: Plan, base: Score, tuned: Score) -> dict[str, Any]:
    documents = plan.scored.documents()

    def against(metric: str, rival: list[float]) -> dict[str, Any]:
        sums = rival, tuned.sums[metric], base.sums["count"]
        return dataclasses.asdict(compare(metric, *sums, documents, plan.scored.seed))

    # A scorer's `baseline_X` and `chance_X` are what X would be without learning. Where training moves one, as it
    # does by changing an encoder, the harder one counts.
    rivals = [
        {"against": rival, **against(metric, max(base.sums[key], tuned.sums.get(key, base.sums[key]), key=sum))}
        for metric in tuned.sums
        for rival in RIVALS
        if (key := f"{rival}_{metric}") in base.sums
    ]
    headline = plan.recipe.objective.watched(plan.spec)[0]
    return against(headline, base.sums[headline]) | {"rivals": rivals}


def _with_unigram_baseline(plan: Plan, base: Score) -> Score:
    if "nll" not in base.sums:
        return base

    def labels(examples: Examples, count: int) -> Iterator[list[int]]:
        order = np.linspace(0, len(examples) - 1, count).round().astype(int).tolist()
        return (plan.recipe.objective.predicted_tokens(examples[at], plan.spec) for at in order)

    read = math.ceil(len(plan.train) * min(1, UNIGRAM_TOKENS / plan.train.tally.tokens))
    sums = unigram_sums(labels(plan.train, read), labels(plan.scored, len(plan.scored)), len(plan.spec.tokenizer))
    nll, accuracy = (sum(sums[name]) / sum(base.sums["count"]) for name in ("nll", "accuracy"))
    metrics = {"baseline_perplexity": safe_exp(nll), "baseline_accuracy": accuracy, "baseline_nll": nll}
    name = "; ".join(filter(None, ["each token at its frequency in training", base.method.get("baseline")]))
    return dataclasses.replace(
        base,
        metrics=base.metrics | metrics,
        sums=base.sums | {"baseline_nll": sums["nll"]},
        method=base.method | {"baseline": name},
    )


def _warnings(plan: Plan, tuned: Score, effort: Effort, log: list[dict[str, Any]]) -> list[str]:
    same_rows = plan.validation is plan.scored
    if effort.best_step:
        flattered = "The scored rows also picked the checkpoint, which flatters it. --test-data scores others."
        return [flattered] * same_rows
    curve = {entry["step"]: entry["eval_loss"] for entry in log if entry.get("eval_loss") and "replay" not in entry}
    curve |= {effort.steps: tuned.metrics["loss"]} if same_rows else {}
    if curve and curve[max(curve)] > 1.02 * curve[lowest := min(curve, key=curve.__getitem__)]:
        return [
            f"Overfitting: held-out loss was {curve[lowest]:.3f} at step {lowest:,}, and rose to "
            f"{curve[max(curve)]:.3f}. Train for less long, or set load_best_model_at_end=true."
        ]
    training = [entry["loss"] for entry in log if entry.get("loss") is not None]
    if training and training[-1] < tuned.metrics["loss"] / 2:
        return [f"Overfitting: the training loss, {training[-1]:.3f}, is far below the held-out one. More data helps."]
    return []


def _without_leaked(plan: Plan, base: Score, tuned: Score) -> dict[str, Any] | None:
    """The metrics that are means over examples, on the rows that training did not see."""
    clean = ~plan.leaked[plan.scored.row_numbers()]
    if clean.all() or not clean.any():
        return None

    def means(score: Score) -> dict[str, float]:
        count = np.array(score.sums["count"])[clean].sum()
        names = (name for name in tuned.sums if name in tuned.metrics and not name.startswith(("generator", *RIVALS)))
        found = {name: float(np.array(score.sums[name])[clean].sum() / count) for name in names}
        return found | ({"perplexity": safe_exp(found["nll"])} if "nll" in found else {})

    return {"base": means(base), "tuned": means(tuned)}


def _worst_rows(plan: Plan, tuned: Score) -> list[dict[str, Any]]:
    metric = "loss" if "loss" in tuned.sums else plan.recipe.objective.watched(plan.spec)[0]
    rows = plan.scored.row_numbers()
    sums, counts = (np.bincount(rows, tuned.sums[name]) for name in (metric, "count"))
    worst = sorted(set(rows), key=lambda row: -sums[row] / counts[row])[:WORST_ROWS]
    found = []
    for number in worst if len(set(rows)) > 1 else []:
        row, data = without_gaps(plan.scored.table.rows[number]), plan.recipe.data
        others = (name for name in data.columns if name not in data.input_columns and isinstance(row.get(name), str))
        text = " → ".join(filter(None, [describe_input(row, data)[:300], *(row[name][:300] for name in others)]))
        found.append({"place": row["_place"], "text": text, "loss": float(sums[number] / counts[number])})
    return found


def _confusion(plan: Plan, tuned: Score) -> dict[str, Any] | None:
    if "mcc" not in tuned.metrics:
        return None
    names = plan.spec.config.id2label
    pairs = Counter(zip(tuned.details["label"], tuned.details["predicted"], strict=True))
    shown = sorted(label for label, _ in Counter(map(int, itertools.chain(*pairs.elements()))).most_common(20))
    return {"labels": [names[at] for at in shown], "counts": [[pairs[true, said] for said in shown] for true in shown]}
