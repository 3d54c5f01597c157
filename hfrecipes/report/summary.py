"""A run's verdict in sentences and its tables, for the terminal, the report and the model card alike."""

from collections.abc import Mapping, Sequence

from hfrecipes.data.records import counted
from hfrecipes.metrics.terms import describe, format_change, format_interval, format_value, glossary, title
from hfrecipes.runs.folder import BASELINES, MORE_ROWS, TRIVIAL, UNTRAINED, DataRecord, RunRecord, all_leaked
from hfrecipes.runs.writing import Json

_RELATIONS = {"better": "better than", "worse": "worse than", "unclear": "not clearly apart from"}
_OPENINGS = {"better": "It beats that", "worse": "It loses to that", "unclear": "Unclear whether it beats that"}
_RESULTS = {
    "accuracy of labels": "It gives the right label to {value} of {rows}.",
    "micro_f1": "It finds the right labels of {rows} with an F1 of {value} (of 1).",
    "f1": "It marks the right spans in {rows} with an F1 of {value} (of 1).",
    "field_f1": "It fills in the fields of {rows} with an F1 of {value} (of 1).",
    "faithful": "It states all the facts, and no others, for {value} of {rows}.",
    "exact_match": "It gives exactly the right answer to {value} of {rows}.",
    "call_match": "It gets {value} of the tool calls in {rows} exactly right.",
    "bleu": "Its wording matches that of {rows} with a BLEU of {value} (of 100).",
    "rouge_l": "Its wording matches that of {rows} with a ROUGE-L of {value} (of 1).",
    "set_f1": "It lists the right items for {rows} with an F1 of {value} (of 1).",
    "ndcg_at_10": "It ranks the passages for {rows} with an nDCG of {value} (of 1).",
    "perplexity": "It predicts {rows} with a perplexity of {value} (lower is better).",
    "reward_accuracy": "It has moved towards the chosen reply in {value} of {rows}.",
    "order_accuracy": "It prefers the true order of sentences {value} of the time, in {rows}.",
    "mrr": "It ranks the right answer in {rows} with an MRR of {value} (of 1).",
}
_WAYS = BASELINES | {
    "base": "the base model",
    "tfidf": "counting words (TF-IDF)",
    "frozen": "the untuned model with a fitted head",
    "few_shot": "a prompt with examples",
    "nearest": "copying the nearest training row",
    "zero_shot": "picking the nearest label name",
    "dictionary": "looking up the training spans",
    "bm25": "keyword search (BM25)",
}
_TRAINED = ("dense", "teacher")
MOSTLY_COPIED = 0.5
SETTLED = 0.02
"""A round of labels that changes a smaller share of the answers has gained about a point at most."""

_HEADINGS = {"tfidf": "TF-IDF", "few_shot": "few-shot", "bm25": "BM25", "zero_shot": "name"}


def findings(metrics: Json) -> list[str]:
    return headline(metrics) + cautions(metrics)


def headline(metrics: Json) -> list[str]:
    """The result in plain words, the best that could be had without fine-tuning, and whether the run beats that."""
    verdict, name = metrics["verdict"], metrics["verdict"]["metric"]
    if agreement := metrics.get("agreement"):
        value = f"{agreement['metric']} {format_value(agreement['metric'], agreement['value'])}"
        return [
            f"Agreement with the teacher: {value}, on {counted(agreement['rows'], 'row')} that it did not learn.",
            "How often either is right is unknown. Give rows with your own answers to find out.",
        ]
    if not metrics["tuned"]:
        return ["Its accuracy is unknown: it has no labelled row to be scored on. Label some to find out."]
    rows = counted(metrics["data"]["eval_rows"], "scored row" if all_leaked(metrics) else "held-out row")
    wording = _RESULTS.get(f"{name} of {metrics['scoring'].get('unit')}") or _RESULTS.get(name)
    wording = wording or "{title} is {value} on {rows} ({end} is better)."
    value, end = format_value(name, metrics["tuned"].get(name)), "higher" if _sign(metrics, name) > 0 else "lower"
    best, change = _strongest(metrics), _changes(metrics).get(_strongest(metrics))
    other = "The best without fine-tuning" if metrics["train"]["steps"] else "The best simpler way"
    lines = [
        wording.format(title=title(name), value=value, rows=rows, end=end),
        f"{other}, {_way(metrics, best, name)}, gets {format_value(name, _score(metrics, best, name))}.",
    ]
    if all_leaked(metrics):
        return ["No verdict: every scored row is a training row too, or nearly. Score other rows.", *lines]
    result = change["result"] if change else "unclear"
    is_level = result != "worse" and _beaten_by(metrics).get(best) == name
    opening = "It does no better than that" if is_level else _OPENINGS[result]
    if not change:
        lines.append(f"{opening}." if is_level else "It is ahead of that, with no interval to say how surely.")
    elif change["interval"]:
        interval = format_interval(name, change["interval"]).removesuffix(" points")
        lines.append(f"{opening}: {format_change(name, change['difference'])} (95% interval {interval}).")
    else:
        lines.append(f"{opening}: too few rows were scored. {MORE_ROWS[verdict.get('scored_on', 'held_out')]}")
    return ["Do not ship it as it is.", *lines] if tone(metrics) == "worse" else lines


def cautions(metrics: Json) -> list[str]:
    """What else bears on using the model. Advice is apart."""
    if not metrics["tuned"]:
        return _of_teacher(metrics)
    lines = _leaks(metrics) + _of_others(metrics) + _of_teacher(metrics) + _of_few_labels(metrics)
    if size := metrics.get("size"):
        fast = f", and is {min(size['speedup'].values()):.2f} times as fast" if "speedup" in size else ", zeros aside"
        own, its = (size[name] / 1e6 for name in ("nonzero", "dense_weights"))
        lines.append(f"It has {own:.1f} million weights to the dense model's {its:.1f}{fast}.")
    is_general = metrics["verdict"]["metric"] in ("perplexity", "rouge_l", "call_match", "reward_accuracy")
    if is_general and (general := metrics.get("forgetting", {})).get("result") == "worse":
        lines.append(f"Its general knowledge fell from {general['base']:.1%} to {general['tuned']:.1%}.")
    if (copied := metrics.get("copying", {}).get("share", 0)) > MOSTLY_COPIED:
        lines.append(f"{copied:.1%} of the words that it wrote are copied from the training text.")
    advised = [each["text"] for each in metrics.get("advice", [])]
    return lines + [each for each in metrics["verdict"]["warnings"] if each not in advised]


def _of_others(metrics: Json) -> list[str]:
    """The teacher, the dense model, and each way that the headline would pass over as beaten."""
    name, own, best, changes = metrics["verdict"]["metric"], metrics["tuned"], _strongest(metrics), _changes(metrics)
    relations = {kind: (_RELATIONS[each["result"]], name) for kind, each in changes.items()}
    lost = _beaten_by(metrics) | {kind: name for kind, each in changes.items() if each["result"] == "worse"}
    relations |= {kind: ("no better than", metric) for kind, metric in lost.items() if kind not in _TRAINED}
    is_ahead = changes.get(best, {}).get("result") != "unclear" and best not in lost
    told = [kind for kind, each in changes.items() if kind in _TRAINED or (is_ahead and each["result"] != "better")]
    told += [kind for kind in lost if lost.get(best) != lost[kind]]
    return [
        f"It is {relation} {_way(metrics, kind, metric)}. {title(metric)}: "
        + " against ".join(format_value(metric, each) for each in (own[metric], _score(metrics, kind, metric)))
        + "."
        for kind, (relation, metric) in relations.items()
        if kind in told and (kind, metric) != (best, name)
    ]


def _of_teacher(metrics: Json) -> list[str]:
    if not (answers := metrics.get("teacher")):
        return []
    kept = f"{answers['kept']:,} of the teacher's {answers['asked']:,} answers passed the recipe's checks."
    return [" ".join([kept, *(f"Dropped {count:,}: {reason}." for reason, count in answers["dropped"].items())])]


def _of_few_labels(metrics: Json) -> list[str]:
    lines = []
    if estimate := metrics.get("estimate"):
        name, trained = estimate["metric"], metrics["data"]["train_rows"]
        low, high = (format_value(name, end) for end in estimate["interval"])
        rows = f"the {estimate['rows']:,} that were drawn at random" if estimate["rows"] < trained else "them"
        lines.append(
            f"On new rows, expect {low} to {high}. It has learned all {trained:,} labelled rows, and was "
            f"cross-validated on {rows}."
        )
    if last := metrics.get("last_round"):
        name, effects = last["metric"], []
        if last["interval"]:
            gain = f"{format_change(name, last['difference'])} ({format_interval(name, last['interval'])})"
            effects.append(f"moved {name} by {gain}")
        if "changed" in last:
            effects.append(f"changed {last['changed']:.1%} of the answers")
        lines.append(f"The last {counted(last['labels'], 'label')} {' and '.join(effects) or 'cannot be judged yet'}.")
        if last.get("changed", 1) < SETTLED:
            lines[-1] += " More will gain little."
    if any(stage["name"] == "tuning" and not stage["kept"] for stage in metrics.get("stages", [])):
        lines.append("Tuning did not beat the frozen model with its fitted head, so that one was kept.")
    return lines


def stage_table(metrics: Json) -> list[list[str]]:
    name = metrics["verdict"]["metric"]
    rows = [
        [each["name"], format_value(name, each["score"]), duration(each["seconds"]), "yes" if each["kept"] else "no"]
        for each in metrics["stages"]
    ]
    return [["stage", f"{name} on the scored rows", "time", "kept"], *rows]


def is_fit_to_ship(metrics: Json) -> bool:
    mostly_cut_off = metrics.get("cut_off", {}).get("tuned", 0) > 0.5
    is_behind = metrics["verdict"]["result"] == "worse" or _beaten_by(metrics) or _level_with(metrics["verdict"])
    return bool(metrics["tuned"]) and not (is_behind or mostly_cut_off or all_leaked(metrics))


def tone(metrics: Json) -> str:
    """The verdict's colour on a page: `better`, `worse` or `unclear`."""
    if metrics["verdict"]["result"] == "worse" or _beaten_by(metrics):
        return "worse"
    change = _changes(metrics).get(_strongest(metrics)) if is_fit_to_ship(metrics) else None
    return str(change["result"]) if change else "unclear"


def _sign(metrics: Json, name: str) -> int:
    return 1 if metrics["verdict"].get("greater_is_better", {}).get(name, describe(name).greater_is_better) else -1


def _score(metrics: Json, kind: str, name: str) -> float | None:
    """Where training moves a baseline, as it does by changing an encoder, the harder one counts."""
    if kind == "base":
        return metrics["base"].get(name)
    values = [each for model in ("base", "tuned") if (each := metrics[model].get(f"{kind}_{name}")) is not None]
    return max(values, default=None)


def _changes(metrics: Json) -> dict[str, Json]:
    """The run against each other way, by the verdict's metric. An untrained base is one only if there is no other."""
    verdict = metrics["verdict"]
    rivals = {each["against"]: each for each in verdict.get("rivals", []) if each["metric"] == verdict["metric"]}
    is_apart = verdict.get("untrained_base") and rivals.keys() - _TRAINED and verdict["result"] != "worse"
    return rivals if is_apart else {"base": verdict} | rivals


def _strongest(metrics: Json) -> str:
    """The best way that needs no fine-tuning. A run that only fitted a head is the frozen model itself."""
    name, own = metrics["verdict"]["metric"], () if metrics["train"]["steps"] else ("frozen",)
    kinds = [kind for kind in (*_changes(metrics), *TRIVIAL) if kind not in (*_TRAINED, *own)]
    scores = {kind: score for kind in kinds if (score := _score(metrics, kind, name)) is not None}
    return max(scores, key=lambda kind: _sign(metrics, name) * scores[kind], default="base")


def _way(metrics: Json, kind: str, name: str) -> str:
    """A writer has two trivial baselines: the first for its tokens, and the last for its outputs."""
    if kind == "base" and metrics["verdict"].get("untrained_base"):
        return "the untrained model"
    trivial = _explained(metrics)[0] if kind == "baseline" else []
    return trivial[0 if name == "perplexity" else -1] if trivial else _WAYS[kind]


def _explained(metrics: Json) -> tuple[list[str], list[str]]:
    """What the trivial baselines are, and the sentences on those that have names."""
    parts = list(filter(None, (metrics["scoring"].get("baseline") or "").split("; ")))
    named = [part for part in parts if part.startswith((*UNTRAINED.values(), "frozen"))]
    return [part for part in parts if part not in named], named


def _level_with(verdict: Json) -> list[str]:
    """The trivial baselines that the run is not clearly apart from."""
    baselines = (each for each in verdict.get("rivals", []) if each["metric"] == verdict["metric"] and each["interval"])
    return [each["against"] for each in baselines if each["against"] in TRIVIAL and each["result"] == "unclear"]


def _beaten_by(metrics: Json) -> dict[str, str]:
    """The baselines that the run loses to, each with the metric. A trivial one need not be clearly ahead."""
    verdict, winners = metrics["verdict"], {}
    baselines = [each for each in verdict.get("rivals", []) if each["against"] in (*UNTRAINED, *TRIVIAL)]
    judged = {verdict["metric"], *(each["metric"] for each in baselines)}
    for kind in TRIVIAL:
        names = [name for name in metrics["tuned"] if f"{kind}_{name}" in metrics["base"]]
        for name in [name for name in names if name in judged] or names:
            own, its = metrics["tuned"][name], metrics["base"][f"{kind}_{name}"]
            if own is None or its is None:
                continue
            lead = _sign(metrics, name) * (own - its)
            if lead < 0 or (lead == 0 and name == verdict["metric"]):
                winners[kind] = name
    return {each["against"]: each["metric"] for each in baselines if each["result"] == "worse"} | winners


def _leaks(metrics: Json) -> list[str]:
    data, lines = metrics["data"], []
    if data.get("leaked_left_out"):
        lines.append(f"Not scored: {counted(data['leaked'], 'row')} that training has too, or nearly.")
    if data.get("leaked_exchanges"):
        leaked, scored = data["leaked_exchanges"], data["eval_exchanges"]
        lines.append(f"{leaked:,} of the {scored:,} scored exchanges are also in training, or nearly.")
    elif data["leaked"] and not (data.get("leaked_left_out") or all_leaked(metrics)):
        lines.append(f"{data['leaked']:,} of the {data['eval_rows']:,} scored rows are also training rows.")
    if clean := without_leaked(metrics):
        lines.append("Without them, {} went from {} to {}.".format(*clean))
    return lines


def without_leaked(metrics: Json) -> tuple[str, str, str] | None:
    """Where a stored run scored its leaked rows: a metric, and both models' values on the other rows."""
    clean, verdict = metrics.get("without_leaked"), metrics["verdict"]
    name = verdict.get("evidence", verdict)["metric"]
    return clean and (name, format_value(name, clean["base"][name]), format_value(name, clean["tuned"][name]))


def paired_sentence(second: str, first: str, verdict: Json) -> str:
    name, relation = verdict["metric"], _RELATIONS[verdict["result"]]
    interval = f"95% interval {format_interval(name, verdict['interval'])}"
    told = interval if verdict["interval"] else f"{verdict['units']} pieces are too few"
    return f"{second} is {relation} {first} ({name} {format_change(name, verdict['difference'])}, {told})."


def metric_table(scores: Mapping[str, Json]) -> list[list[str]]:
    """A header, then a row for each metric. Each score has a column, and so has each baseline."""
    first = next(iter(scores.values()))
    prefixes = tuple(f"{kind}_" for kind in BASELINES)
    names = list(dict.fromkeys(name for each in scores.values() for name in each if name != "scoring"))
    baselines = [kind for kind in BASELINES if any(name.startswith(f"{kind}_") for name in first)]
    rows = [
        [name]
        + [format_value(name, each.get(name)) for each in scores.values()]
        + [
            format_value(name, max(each[key] for each in scores.values() if key in each))
            if (key := f"{kind}_{name}") in first
            else ""
            for kind in baselines
        ]
        for name in names
        if describe(name).is_shown and not name.startswith(prefixes)
    ]
    return [["", *scores, *(_HEADINGS.get(kind, kind) for kind in baselines)], *rows]


def run_table(metrics: Json) -> list[list[str]]:
    scores: dict[str, Json] = {name: dict(metrics[name]) for name in ("base", "tuned") if name in metrics}
    if "verdict" not in metrics:
        return metric_table(scores)
    for name, section in (("general_knowledge", "forgetting"), ("cut_off", "cut_off")):
        for model in scores if section in metrics else ():
            scores[model][name] = metrics[section][model]
    rows, data = metric_table(scores), metrics["data"]
    if copying := metrics.get("copying"):
        rows.append(["copied", "", format_value("copied", copying["share"])])
    if size := metrics.get("size"):
        sizes = [["weights, millions", *(f"{size[name] / 1e6:.1f}" for name in ("nonzero", "dense_weights"))]]
        speeds = {"speed, one row": "alone", "speed, a batch": "batched"} if "speedup" in size else {}
        sizes += [[name, f"{size['speedup'][key]:.2f}×", "1.00×"] for name, key in speeds.items()]
        between = [""] * (rows[0].index("dense") - 3)
        rows += [[name, "", own, *between, its] for name, own, its in sizes]
    if data.get("leaked_left_out"):
        rows.append(["rows not scored, being in training", "", f"{data['leaked']:,}"])
    if data.get("leaked_exchanges"):
        rows.append(["exchanges also in training", "", f"{data['leaked_exchanges']:,} of {data['eval_exchanges']:,}"])
    elif data["leaked"] and not data.get("leaked_left_out"):
        rows.append(["rows also in training", "", f"{data['leaked']:,} of {data['eval_rows']:,}"])
    if clean := without_leaked(metrics):
        rows.append([f"{clean[0]} without them", *clean[1:]])
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]


def change_table(metrics: Json) -> list[list[str]]:
    """The tuned model against each of the others. Stored runs may have `nll` for the loss."""
    verdict = metrics["verdict"]
    changes = [verdict, *verdict.get("rivals", []), verdict.get("evidence")]
    changes.append(metrics.get("forgetting") and metrics["forgetting"] | {"metric": "general_knowledge"})
    rows = [["", "change", "95% interval", "result"]]
    for each in filter(None, changes):
        name = each["metric"] if describe(each["metric"]).is_shown else "loss"
        other = BASELINES.get(each.get("against"), "the base")
        values = format_change(name, each["difference"]), format_interval(name, each["interval"])
        rows.append([f"{name} against {other}", *values, each["result"]])
    return rows


def method_note(record: RunRecord, metrics: Json) -> str:
    own = "the training data, by cross-validation" if "estimate" in metrics else "held-out data"
    return method_sentence(metrics["scoring"], record.scored_data.name if record.scored_data else own)


def table_notes(metrics: Json) -> list[str]:
    """What each column and row of the run's tables means."""
    trivial, named = _explained(metrics)
    notes = [f"baseline: {', or '.join(trivial)}"] if trivial else []
    notes += [part.replace(" is ", ": ", 1) for part in named]
    notes += glossary(row[0] for row in run_table(metrics))
    if "verdict" in metrics:
        notes.append("95% interval: where the change would lie on other rows like these; with 0 inside, it is unclear")
    if "size" in metrics:
        notes.append("dense: the tuned model before pruning")
    if "speedup" in metrics.get("size", {}):
        notes.append("speed: of a forward pass in plain transformers, in fp32 on the machine that trained it")
    if "sparsity" in metrics.get("tuned", {}):
        notes.append("The zeros make the file smaller once it is compressed, and no faster: pruning.speedup does that.")
    return notes


def confidence_table(metrics: Json) -> list[list[str]]:
    rows = [
        [f"{each['asked']:g}", format_value("accuracy", each["answered"]), format_value("accuracy", each["right"])]
        for each in metrics["confidence"]["precisions"]
    ]
    return [["--precision", "answered", "of those, right"], *rows]


def class_table(classes: Sequence[Json]) -> list[list[str]]:
    rows = [
        [each["label"], *(format_value(name, each[name]) for name in ("precision", "recall")), f"{each['rows']:,}"]
        for each in classes
    ]
    return [["label", "precision", "recall", "rows"], *rows]


def data_phrase(data: DataRecord) -> str:
    return f"the recipe's sample, {data.name}" if data.kind == "sample" else data.name


def method_sentence(method: Json, data: str) -> str:
    told = ("data", "rows", "scored", "precision", "unit", "baseline")
    details = ", ".join(f"{name}={value}" for name, value in method.items() if name not in told and value is not None)
    rows = counted(method["rows"], "row")
    scored = f"{method['scored']:,} {method.get('unit', 'tokens')}"
    return f"Scored {scored} in {rows} of {data}, in {method['precision']}, with {details}."


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def remark(status: str, note: str, confidence: float | None = None) -> str:
    if confidence is not None:
        note = "; ".join(filter(None, [f"confidence {confidence:.1%}", note]))
    return ": ".join(filter(None, [{"ok": "", "cut_off": "cut off at --max-new-tokens"}.get(status, status), note]))
