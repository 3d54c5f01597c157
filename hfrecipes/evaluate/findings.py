"""Works out from the two scores whether the run helped, and what a careful reader would ask next."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from hfrecipes.data.spec import Data, Row
from hfrecipes.evaluate.advice import Evidence, advise
from hfrecipes.evaluate.baselines import unigram_sums
from hfrecipes.evaluate.bootstrap import Verdict, compare, compare_stats
from hfrecipes.evaluate.classes import class_analysis
from hfrecipes.evaluate.forgetting import forgetting
from hfrecipes.evaluate.logits import primary_stats, training_folds
from hfrecipes.evaluate.scores import Score, Splits, example_scores
from hfrecipes.generate.batches import describe_input
from hfrecipes.losses.base import safe_exp
from hfrecipes.metrics.classification import wilson_interval
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.metrics.terms import describe
from hfrecipes.metrics.text import RUN, copied_share
from hfrecipes.recipe.settings import Settings
from hfrecipes.runs.folder import BASELINES, MORE_ROWS, RunFolder, all_leaked
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.dataset import Examples, without_gaps
from hfrecipes.tasks.objective import objective_of

UNIGRAM_TOKENS = 2_000_000
WORST_ROWS = 8
SMALL = 30
"""With fewer units than this, a bootstrap's interval is too narrow."""


def write_findings(
    folder: RunFolder,
    splits: Splits,
    base: Score,
    tuned: Score,
    steps: int,
    best_step: int | None,
    command: Callable[[Settings], str],
) -> None:
    """`command` gives the words that repeat the run with other settings."""
    if not len(splits.scored):
        unknown = Verdict(splits.scored.task.evaluator.names[0], math.nan, None, "unclear", 0)
        rest: Json = {"rivals": [], "scored_on": splits.scored_on, "warnings": []}
        folder.update_metrics(tuned={}, verdict=dataclasses.asdict(unknown) | rest)
        return
    predictor, base = splits.scored.task, _with_unigram_baseline(splits, base)
    evaluator, verdict, warnings = splits.scored.task.evaluator, _verdict(splits.scored, base, tuned), []
    if evaluator.own:  # A report is written without the recipe.
        verdict["greater_is_better"] = {metric.name: metric.greater_is_better for metric in evaluator.own}
    if splits.scored.spec.new_head or splits.scored.spec.has_own_vocabulary:
        verdict["untrained_base"] = True
    if all_leaked(folder.read_metrics()):
        verdict["result"] = "unclear"
    if predictor.must_stop and tuned.cut_off > len(tuned.outputs) / 2:
        warnings.append("Not ready to use: most outputs ran to the limit of tokens without stopping.")
    if best_step and splits.validation is splits.scored:  # A resumed run keeps the rows that it started with.
        warnings.append("The scored rows also picked the checkpoint, which flatters it. A new run scores others.")
    general = forgetting(base, tuned, splits.scored.seed)
    advice = advise(Evidence(splits, tuned, folder.read_lines("log.jsonl"), steps, best_step, general))
    warnings += [each.text for each in advice]
    if verdict["interval"] and verdict["units"] < SMALL:
        warnings.append(f"Few rows were scored, so the interval is rough. {MORE_ROWS[splits.scored_on]}")
    sections: Json = {"base": base.metrics, "tuned": tuned.metrics, "scoring": base.method}
    sections["advice"] = [dataclasses.asdict(each) | {"command": command(each.settings)} for each in advice]
    if splits.scored_on == "cross_validation":
        sections["estimate"] = _estimate(splits, tuned)
    if general:
        sections["forgetting"] = general
    if predictor.must_stop:
        sections["cut_off"] = {"base": base.cut_off / len(base.outputs), "tuned": tuned.cut_off / len(tuned.outputs)}
    is_apart = splits.validation is not splits.scored
    sections["verdict"] = verdict | {"scored_on": splits.scored_on, "validated_apart": is_apart, "warnings": warnings}
    if predictor.writes_text and tuned.outputs:
        objective = objective_of(splits.train.recipe)
        texts = (str(row.get("target") or objective.corpus_text(row)) for row in splits.train.mapped_rows())
        sections["copying"] = {"share": copied_share(tuned.outputs, texts), "run": RUN, "outputs": len(tuned.outputs)}
    folder.update_metrics(**sections)
    logged = {f"eval_{name}": value for name, value in tuned.metrics.items()}
    if steps:
        folder.append_log({"step": best_step or steps, "export": True, **logged})
    pairs = zip(tuned.samples, base.samples, strict=True)
    folder.write_lines("samples.jsonl", [{**ours, "base": theirs} for ours, theirs in pairs])
    folder.write_json("scores.json", dataclasses.asdict(example_scores(splits.scored, tuned)))
    analysis = {"errors": tuned.errors, "worst": [] if tuned.errors else _worst_rows(splits.scored, tuned)}
    folder.write_json("analysis.json", analysis | class_analysis(splits.scored, tuned))


def _verdict(scored: Examples, base: Score, tuned: Score) -> Json:
    evaluator, documents, seed = scored.task.evaluator, scored.documents(), scored.seed

    def against(metric: str, other: list[float]) -> Json:
        name = next((name for name in evaluator.names if describe(name).summed_as == metric), metric)
        return dataclasses.asdict(compare(name, other, tuned.sums[metric], base.sums["count"], documents, seed))

    def of_outputs(other: MetricStats, own: MetricStats) -> Json:
        if other.metric != own.metric:
            own = evaluator.stats(other.metric, evaluator.cases(scored.mapped_rows()), tuned.outputs)
        return dataclasses.asdict(compare_stats(other, own, seed))

    # Where training moves a baseline, as it does by changing an encoder, the harder one counts.
    baselines = [
        {"against": kind, **against(metric, max(base.sums[key], tuned.sums.get(key, base.sums[key]), key=sum))}
        for metric in tuned.sums
        for kind in BASELINES
        if (key := f"{kind}_{metric}") in base.sums
    ]
    verdict = against(evaluator.summed_metric, base.sums[evaluator.summed_metric])
    if not ((before := base.stats()) and (own := tuned.stats())):
        return verdict | {"rivals": baselines}
    writers = [{"against": kind, **of_outputs(other, own)} for kind in BASELINES if (other := base.stats(kind))]
    if evaluator.primary:  # The user may give up accuracy for it.
        baselines = []
    return of_outputs(before, own) | {"rivals": writers + baselines, "evidence": verdict}


def _estimate(splits: Splits, tuned: Score) -> Json:
    """The primary metric with its own 95% interval, for which near-duplicates count once.

    Rows that score each other's models err together (Bates et al., 2021): where all do, the variance about doubles.
    A fold's model also lacks some labels, with which its mistakes would fall, at best in proportion.
    """
    stats = tuned.stats() or primary_stats(tuned, splits.scored)
    variance = 1 + len(splits.scored) / len(splits.train)
    if tuned.stats() or stats.sign < 0:
        ends = np.percentile(stats.resampled(splits.scored.seed), [2.5, 97.5])
        interval = (stats.value + (ends - stats.value) * math.sqrt(variance)).tolist()
        interval = np.clip(interval, 0, 1).tolist() if describe(stats.metric).format == "share" else interval
    else:
        units = len(set(stats.documents)) / variance
        interval = list(wilson_interval(stats.value * units, units))
    if describe(stats.metric).format == "share" and stats.sign > 0:
        interval[1] += (1 - interval[1]) * float(np.mean(training_folds(splits)))
    return {"metric": stats.metric, "value": stats.value, "interval": interval, "rows": len(splits.scored)}


def _with_unigram_baseline(splits: Splits, base: Score) -> Score:
    if "nll" not in base.sums:
        return base

    def labels(examples: Examples, count: int) -> Iterator[list[int]]:
        return map(examples.predicted_tokens, examples.spread(count))

    read = math.ceil(len(splits.train) * min(1, UNIGRAM_TOKENS / splits.train.stats.tokens))
    sums = unigram_sums(
        labels(splits.train, read), labels(splits.scored, len(splits.scored)), len(splits.train.spec.tokenizer)
    )
    nll, accuracy = (sum(sums[name]) / sum(base.sums["count"]) for name in ("nll", "accuracy"))
    metrics = {"baseline_perplexity": safe_exp(nll), "baseline_accuracy": accuracy, "baseline_nll": nll}
    name = "; ".join(filter(None, ["each token at its frequency in training", base.method.get("baseline")]))
    return dataclasses.replace(
        base,
        metrics=base.metrics | metrics,
        sums=base.sums | {"baseline_nll": sums["nll"]},
        method=base.method | {"baseline": name},
    )


def _worst_rows(scored: Examples, tuned: Score) -> list[Json]:
    """By their loss. Of a classifier's, only those that it got wrong."""
    evaluator, rows, data = scored.task.evaluator, scored.row_numbers(), scored.recipe.data
    metric = "loss" if "loss" in tuned.sums else evaluator.names[0]
    sums, counts = (np.bincount(rows, tuned.sums[name]) for name in (metric, "count"))
    answers: dict[int, str | None] = dict.fromkeys(rows if len(set(rows)) > 1 else [])
    if evaluator.has_labels and len(tuned.details.get("predicted", ())) == len(rows):
        names = scored.spec.config.id2label if evaluator.has_classes else {}
        pairs = zip(rows, tuned.details["predicted"], tuned.details["label"], strict=True)
        answers = {row: names.get(said, f"{said:.4f}") for row, said, true in pairs if said != true}
    found = []
    for number in sorted(answers, key=lambda row: -sums[row] / counts[row])[:WORST_ROWS]:
        row, loss = without_gaps(scored.table.rows[number]), float(sums[number] / counts[number])
        texts = {"input": describe_input(row, data)[:2000], "reference": _written_answer(row, data)[:2000]}
        found.append({"place": row["_place"], "loss": loss, **texts, "output": answers[number]})
    return found


def _written_answer(row: Row, data: Data) -> str:
    """The first column that is no input: a text, a poem's lines, or a conversation's last turn."""
    for value in (row.get(name) for name in data.columns if name not in data.input_columns):
        if isinstance(value, str):
            return value
        if isinstance(value, list) and value:
            return str(value[-1].get("content") or "") if isinstance(value[-1], dict) else "\n".join(map(str, value))
    return ""
