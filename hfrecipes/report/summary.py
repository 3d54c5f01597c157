"""A run's verdict in sentences and its tables, for the terminal, the report and the model card alike."""

from collections.abc import Iterable, Mapping, Sequence

from hfrecipes.data.records import counted
from hfrecipes.metrics.terms import describe, format_change, format_interval, format_value, glossary, title
from hfrecipes.runs.folder import BASELINES, MORE_ROWS, TRIVIAL, UNTRAINED, DataRecord, RunRecord, all_leaked
from hfrecipes.runs.writing import Json

_RELATIONS = {"better": "better than", "worse": "worse than", "unclear": "not clearly apart from"}
_OPENINGS = {
    "better": "Better than the base model.",
    "worse": "Worse than the base model.",
    "unclear": "Unclear whether it beats the base model.",
}
_GENERAL = {"better": "It has gained.", "worse": "It has lost some.", "unclear": "No clear change."}
MOSTLY_COPIED = 0.5
SETTLED = 0.02
"""A round of labels that changes a smaller share of the answers has gained about a point at most."""

_HEADINGS = {"tfidf": "TF-IDF", "few_shot": "few-shot", "bm25": "BM25", "zero_shot": "name"}


def findings(metrics: Json) -> list[str]:
    """The verdict, how the run stands to its baselines, and what to beware of. Advice is apart."""
    verdict = metrics["verdict"]
    if agreement := metrics.get("agreement"):
        value = f"{agreement['metric']} {format_value(agreement['metric'], agreement['value'])}"
        return [
            f"Agreement with the teacher: {value}, on {counted(agreement['rows'], 'row')} that it did not learn. "
            "How often either is right is unknown. Give rows with your own answers to find out.",
            *_of_teacher(metrics),
        ]
    if not metrics["tuned"]:
        return ["Its accuracy is unknown: it has no labelled row to be scored on. Label some to find out."]
    opening, values = _OPENINGS[verdict["result"]], _values(metrics, verdict["metric"])
    winners = _beaten_by(metrics)
    if all_leaked(metrics):
        lines = [f"No verdict: every scored row is a training row too, or nearly. {values} Score other rows."]
    elif winners:
        lines = [f"{_loss_sentence(metrics, winners)} Do not ship it as it is.", opening]
    elif level := _level_with(verdict):
        names = _joined([BASELINES[kind] for kind in level])
        lines = [f"Unclear whether it beats {names}. {_values(metrics, verdict['metric'], level)}", opening]
        winners = dict.fromkeys(level, verdict["metric"])
    else:
        lines = [f"{opening} {values}"]
    if verdict["interval"] is None and verdict["difference"] is not None:
        lines[-1] += f" Too few rows were scored to tell. {MORE_ROWS[verdict.get('scored_on', 'held_out')]}"
    by_result: dict[str, list[str]] = {}
    for each in verdict.get("rivals", []):
        if each["metric"] == verdict["metric"] and each["interval"] and each["against"] not in winners:
            by_result.setdefault(each["result"], []).append(BASELINES[each["against"]])
    if by_result:
        lines.append(f"It is {'; '.join(f'{_RELATIONS[key]} {_joined(names)}' for key, names in by_result.items())}.")
    lines += _of_teacher(metrics) + _of_few_labels(metrics)
    if size := metrics.get("size"):
        fast = f", and is {min(size['speedup'].values()):.2f} times as fast" if "speedup" in size else ", zeros aside"
        own, its = (size[name] / 1e6 for name in ("nonzero", "dense_weights"))
        lines.append(f"It has {own:.1f} million weights to the dense model's {its:.1f}{fast}.")
    if (evidence := verdict.get("evidence")) and evidence["interval"]:
        lines.append(f"{_values(metrics, evidence['metric'])} That is {_RELATIONS[evidence['result']]} the base.")
    if general := metrics.get("forgetting"):
        known = f"General knowledge {general['tuned']:.1%} (base {general['base']:.1%})."
        lines.append(f"{known} {_GENERAL[general['result']]}")
    if (copied := metrics.get("copying", {}).get("share", 0)) > MOSTLY_COPIED:
        lines.append(f"{copied:.1%} of the words that it wrote are copied from the training text.")
    advised = [each["text"] for each in metrics.get("advice", [])]
    return lines + _leaks(metrics) + [each for each in verdict["warnings"] if each not in advised]


def _of_teacher(metrics: Json) -> list[str]:
    if not (answers := metrics.get("teacher")):
        return []
    name, lines = metrics["verdict"]["metric"], []
    if (its := metrics.get("base", {}).get(f"teacher_{name}")) is not None:
        lines.append(f"The teacher's {name} on the same rows is {format_value(name, its)}.")
    lines.append(f"{answers['kept']:,} of the teacher's {answers['asked']:,} answers passed the recipe's checks.")
    return [" ".join(lines + [f"Dropped {count:,}: {reason}." for reason, count in answers["dropped"].items()])]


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
        lines.append(f"The last {counted(last['labels'], 'label')} {_joined(effects or ['cannot be judged yet'])}.")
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
    result = metrics["verdict"]["result"]
    if result == "worse" or _beaten_by(metrics):
        return "worse"
    return str(result) if is_fit_to_ship(metrics) else "unclear"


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
            upward = verdict.get("greater_is_better", {}).get(name, describe(name).greater_is_better)
            lead = own - its if upward else its - own
            if lead < 0 or (lead == 0 and name == verdict["metric"]):
                winners[kind] = name
    return {each["against"]: each["metric"] for each in baselines if each["result"] == "worse"} | winners


def _loss_sentence(metrics: Json, winners: dict[str, str]) -> str:
    clear = {each["against"] for each in metrics["verdict"].get("rivals", []) if each["result"] == "worse"}
    lost = [BASELINES[kind] for kind in winners if kind in clear]
    level = [BASELINES[kind] for kind in winners if kind not in clear]
    sentences = []
    if lost:
        sentences.append(f"It loses to {' and to '.join(lost)}, with no fine-tuning.")
    if level:
        sentences.append(f"It does no better than {_joined(level)}.")
    names = dict.fromkeys([*winners.values(), metrics["verdict"]["metric"]])
    return " ".join(sentences + [_values(metrics, name, winners) for name in names])


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _values(metrics: Json, name: str, more_baselines: Iterable[str] = ()) -> str:
    base = metrics["base"]
    keys = {"base": name} | {BASELINES[kind]: f"{kind}_{name}" for kind in (*more_baselines, *UNTRAINED)}
    others = "; ".join(f"{said} {format_value(name, base[key])}" for said, key in keys.items() if key in base)
    return f"{title(name)} {format_value(name, metrics['tuned'].get(name))} ({others})."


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
    parts = (metrics["scoring"].get("baseline") or "").split("; ")
    named = [part for part in parts if part.startswith((*UNTRAINED.values(), "frozen"))]
    trivial = ", or ".join(part for part in parts if part not in named)
    notes = [f"baseline: {trivial}"] if trivial else []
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
