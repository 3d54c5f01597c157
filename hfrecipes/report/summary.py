"""A run's verdict in sentences and its tables, for the terminal, the report and the model card alike."""

from collections.abc import Mapping
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from hfrecipes.data.records import counted
from hfrecipes.metrics import terms
from hfrecipes.metrics.terms import describe, format_change, format_interval, format_value
from hfrecipes.runs.folder import BASELINES, MORE_ROWS, TRIVIAL, UNTRAINED, DataRecord, RunRecord, all_leaked
from hfrecipes.runs.writing import Json

CROSS_VALIDATED = "the training data, by cross-validation"
_RELATIONS = {"better": "better than", "worse": "worse than", "unclear": "not clearly apart from"}
_RELATIONS["level"] = "no better than"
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
_HEADINGS = {"tfidf": "TF-IDF", "few_shot": "few-shot", "bm25": "BM25", "zero_shot": "name"}

_SENTENCES = Environment(loader=PackageLoader("hfrecipes.report"), undefined=StrictUndefined, trim_blocks=True)
_SENTENCES.filters |= {"number": "{:,}".format, "percent": "{:.1%}".format, "all_leaked": all_leaked}
_SENTENCES.globals |= {"terms": terms, "counted": counted, "relations": _RELATIONS, "more_rows": MORE_ROWS}


@dataclass(frozen=True)
class _Rival:
    way: str
    metric: str
    score: float | None
    result: str
    """A verdict's, or `level` where a trivial way is not behind."""
    change: Json | None

    def is_as(self, other: "_Rival") -> bool:
        """Whether the run compares with both alike, row for row."""
        intervals = [each.change and each.change["interval"] for each in (self, other)]
        return bool(intervals[0]) and intervals[0] == intervals[1] and self.score == other.score


def findings(metrics: Json) -> list[str]:
    return headline(metrics) + cautions(metrics)


def headline(metrics: Json) -> list[str]:
    """The result in plain words, the best that could be had without fine-tuning, and whether the run beats that."""
    name = main_metric(metrics)
    best = metrics["tuned"] and _rival(metrics, strongest_rival(metrics), name)
    return _sentences("headline.txt", metrics, name=name, best=best, tone=tone(metrics), sign=direction(metrics, name))


def cautions(metrics: Json) -> list[str]:
    """What else bears on using the model. Advice is apart."""
    others = metrics["tuned"] and _other_rivals(metrics)
    return _sentences("cautions.txt", metrics, others=others, without_leaked=without_leaked(metrics))


def _sentences(template: str, metrics: Json, **values: object) -> list[str]:
    return _SENTENCES.get_template(template).render(values, metrics=metrics).splitlines()


def main_metric(metrics: Json) -> str:
    """The verdict's, unless that is a loss which only an untrained base was scored by."""
    verdict = metrics["verdict"]
    is_alone = verdict.get("untrained_base") and "evidence" not in verdict and verdict["result"] != "worse"
    names = [each["metric"] for each in verdict.get("rivals", []) if is_alone]
    return str(names[0] if names and verdict["metric"] not in names else verdict["metric"])


def _rival(metrics: Json, kind: str, name: str) -> _Rival:
    change = changes_by_rival(metrics).get(kind) if name == main_metric(metrics) else None
    result = change["result"] if change else "unclear"
    result = "level" if result != "worse" and _beaten_by(metrics).get(kind) == name else result
    return _Rival(rival_name(metrics, kind, name), name, rival_score(metrics, kind, name), result, change)


def _other_rivals(metrics: Json) -> list[_Rival]:
    """The teacher, the dense model, and each way against which the run does worse than the headline suggests."""
    name, best, lost = main_metric(metrics), strongest_rival(metrics), _beaten_by(metrics)
    order = ["better", "unclear", "level", "worse"]
    pairs = dict.fromkeys([*((kind, name) for kind in changes_by_rival(metrics)), *lost.items()])
    others, headlined = list[_Rival](), _rival(metrics, best, name)
    for kind, metric in pairs:
        each = _rival(metrics, kind, metric)
        if kind in _TRAINED:  # One model may be the base, the dense model and the teacher.
            is_news = not any(each.is_as(other) for other in (headlined, *others))
        elif _is_itself(metrics, kind):
            is_news = each.result == "worse"
        else:
            is_news = metric != name or order.index(each.result) > order.index(headlined.result)
        if is_news:
            others.append(each)
    return others


def is_fit_to_ship(metrics: Json) -> bool:
    """It need not clearly beat a serious rival, but must not be behind one."""
    if not metrics["tuned"] or all_leaked(metrics) or metrics.get("cut_off", {}).get("tuned", 0) > 0.5:
        return False
    sign, changes = direction(metrics, main_metric(metrics)), changes_by_rival(metrics).items()
    is_level = any(kind in TRIVIAL and each["interval"] and each["result"] == "unclear" for kind, each in changes)
    is_behind = any(kind == strongest_rival(metrics) and sign * (each["difference"] or 0) < 0 for kind, each in changes)
    is_zero = sign > 0 and metrics["tuned"].get(main_metric(metrics)) == 0
    return not (is_level or is_behind or is_zero or metrics["verdict"]["result"] == "worse" or _beaten_by(metrics))


def tone(metrics: Json) -> str:
    """The headline in a word: `better`, `worse` or `unclear`."""
    if metrics["verdict"]["result"] == "worse" or _beaten_by(metrics):
        return "worse"
    change = changes_by_rival(metrics).get(strongest_rival(metrics)) if is_fit_to_ship(metrics) else None
    return str(change["result"]) if change else "unclear"


def direction(metrics: Json, name: str) -> int:
    return 1 if metrics["verdict"].get("greater_is_better", {}).get(name, describe(name).greater_is_better) else -1


def rival_score(metrics: Json, kind: str, name: str) -> float | None:
    """Where training moves a baseline, as it does by changing an encoder, the harder one counts."""
    if kind == "base":
        return metrics["base"].get(name)
    values = [each for model in ("base", "tuned") if (each := metrics[model].get(f"{kind}_{name}")) is not None]
    return max(values, default=None)


def changes_by_rival(metrics: Json) -> dict[str, Json]:
    """The run against each other way, by the main metric. An untrained base is one only if there is no other."""
    verdict = metrics["verdict"]
    rivals = {each["against"]: each for each in verdict.get("rivals", []) if each["metric"] == main_metric(metrics)}
    is_apart = verdict.get("untrained_base") and rivals.keys() - _TRAINED and verdict["result"] != "worse"
    return rivals if is_apart else {"base": verdict} | rivals


def strongest_rival(metrics: Json) -> str:
    """The best way that needs no fine-tuning."""
    name, kinds = main_metric(metrics), [*changes_by_rival(metrics), *TRIVIAL]
    kinds = [kind for kind in kinds if not (kind in _TRAINED or _is_itself(metrics, kind))]
    scores = {kind: score for kind in kinds if (score := rival_score(metrics, kind, name)) is not None}
    return max(scores, key=lambda kind: (direction(metrics, name) * scores[kind], kind != "base"), default="base")


def _is_itself(metrics: Json, kind: str) -> bool:
    """A run that only fitted a head is the frozen model."""
    return kind == "frozen" and not metrics["train"]["steps"]


def rival_name(metrics: Json, kind: str, name: str) -> str:
    if kind == "base" and metrics["verdict"].get("untrained_base"):
        return "the untrained model"
    if kind == "baseline" and describe(name).ranked_as:  # A metric of its tokens.
        return "guessing by token frequency"
    return _explained(metrics)[0][-1] if kind == "baseline" and _explained(metrics)[0] else _WAYS[kind]


def _explained(metrics: Json) -> tuple[list[str], list[str]]:
    """What the trivial baselines are, and the sentences on those that have names."""
    parts = list(filter(None, (metrics["scoring"].get("baseline") or "").split("; ")))
    named = [part for part in parts if part.startswith((*UNTRAINED.values(), "frozen"))]
    return [part for part in parts if part not in named], named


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
            lead = direction(metrics, name) * (own - its)
            if lead < 0 or (lead == 0 and name == verdict["metric"]):
                winners[kind] = name
    return {each["against"]: each["metric"] for each in baselines if each["result"] == "worse"} | winners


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
    """The tuned model against each of the others, the headline's first. Stored runs may have `nll` for the loss."""
    verdict, first = metrics["verdict"], changes_by_rival(metrics).get(strongest_rival(metrics))
    changes = [verdict, *verdict.get("rivals", []), verdict.get("evidence")]
    changes.append(metrics.get("forgetting") and metrics["forgetting"] | {"metric": "general_knowledge"})
    rows = [["", "change", "95% interval", "result"]]
    for each in sorted(filter(None, changes), key=lambda each: each is not first):
        name = each["metric"] if describe(each["metric"]).is_shown else "loss"
        other = rival_name(metrics, each.get("against", "base"), each["metric"])
        values = format_change(name, each["difference"]), format_interval(name, each["interval"])
        rows.append([f"{name} against {other}", *values, each["result"]])
    return rows


def method_note(record: RunRecord, metrics: Json) -> str:
    own = CROSS_VALIDATED if "estimate" in metrics else "held-out data"
    return method_sentence(metrics["scoring"], record.scored_data.name if record.scored_data else own)


def table_notes(metrics: Json) -> list[str]:
    """What each column and row of the run's tables means."""
    trivial, named = _explained(metrics)
    return _sentences("notes.txt", metrics, trivial=trivial, named=named, names=[row[0] for row in run_table(metrics)])


def reference_kind(metrics: Json) -> str:
    """A sample's is `chosen`, `wanted`, or `actual` where there is no one right answer, as in a poem."""
    if "reward_accuracy" in metrics.get("tuned", {}):
        return "chosen"
    return "actual" if "copying" in metrics and "evidence" not in metrics["verdict"] else "wanted"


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
