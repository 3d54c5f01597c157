"""`report.html`: the verdict first, and then the evidence."""

from collections.abc import Mapping, Sequence
from typing import Any

from hfrecipes import summary
from hfrecipes.report.charts import Series, curve, figure, loss_series
from hfrecipes.report.markup import Html, document, join, marked, table, tag
from hfrecipes.runfolder import RunFolder, RunRecord, to_json, write_atomically

Metrics = Mapping[str, Any]


def write_report(folder: RunFolder) -> None:
    record, metrics, log = folder.read_record(), folder.read_metrics(), folder.read_lines("log.jsonl")
    finished = "verdict" in metrics
    analysis = folder.read_optional("analysis.json") if finished else {}
    name, model = folder.path.resolve().name, record.settings.get("model.name", "random weights")
    page = document(
        name,
        tag("h1", name),
        tag("p", f"{record.recipe}, from {model}, on {summary.data_phrase(record.data)}", class_="soft"),
        _verdict(record, metrics, log),
        _section("Scores", _scores(record, metrics)),
        _section("Training", _curves(log, metrics)),
        _section("Replayed checkpoints", _replays(log)),
        _section("Outputs", join(map(_sample, folder.read_lines("samples.jsonl") if finished else []))),
        _section("Labels given, by true label", _confusion(analysis.get("confusion"))),
        _section("The worst rows", _worst(analysis.get("worst"))),
        _section("Data", _data(metrics.get("data"))),
        _section("To repeat it", _repeat(record, metrics)),
    )
    write_atomically(folder.report, page)


def _section(title: str, content: Html | None) -> Html | None:
    return tag("section", tag("h2", title), content) if content else None


def _verdict(record: RunRecord, metrics: Metrics, log: Sequence[Metrics]) -> Html:
    if record.status == "done":
        lines, kind = summary.findings(metrics), metrics["verdict"]["result"]
    else:
        step = f"Its log ends at step {log[-1]['step']:,}." if log else None
        opening = "The run failed, so there is no verdict." if record.status == "failed" else "The run was stopped."
        lines, kind = [each for each in (opening, record.error, step) if each], record.status
    return tag("div", *(tag("p", line) for line in lines), class_=f"verdict {kind}")


def _scores(record: RunRecord, metrics: Metrics) -> Html | None:
    if "base" not in metrics:
        return None
    rows = summary.metric_table({name: metrics[name] for name in ("base", "tuned") if name in metrics})
    notes = [summary.method_sentence(metrics["scoring"], summary.scored_phrase(record)), *summary.table_notes(metrics)]
    return join([table(rows), tag("p", " ".join(notes), class_="soft")])


def _curves(log: Sequence[Metrics], metrics: Metrics) -> Html | None:
    rate = figure("Learning rate", [Series("rate", curve(log, "learning_rate"))])
    return tag("div", figure("Loss", loss_series(log, metrics)), rate, class_="pair") if log else None


def _replays(log: Sequence[Metrics]) -> Html | None:
    entries = [entry for entry in log if "replay" in entry]
    names = dict.fromkeys(entry["replay"] for entry in entries)
    keys = dict.fromkeys(key for entry in entries for key in entry if key.startswith("eval_"))
    shown = (key for key in keys if not key.removeprefix("eval_").startswith(("nll", *summary.RIVALS)))
    figures = [
        figure(key.removeprefix("eval_"), [Series(name, curve(log, key, name), dots=True) for name in names])
        for key in shown
    ]
    return tag("div", *figures, class_="pair") if figures else None


def _sample(sample: Metrics) -> Html:
    def output(name: str, written: Metrics) -> Html:
        said = summary.remark(written["status"], written["note"])
        text = marked(written["output"], written["marks"])
        return tag(
            "div", tag("div", name, class_="soft"), tag("div", text, class_="output"), tag("div", said, class_="soft")
        )

    outputs = tag("div", output("Base", sample["base"]), output("Tuned", sample), class_="pair")
    return tag("div", tag("p", sample["input"] or "(no input)"), outputs, class_="sample")


def _confusion(confusion: Metrics | None) -> Html | None:
    if not confusion:
        return None
    rows = [tag("tr", tag("th", "true ↓ given →"), *(tag("th", label) for label in confusion["labels"]))]
    for true, (label, counts) in enumerate(zip(confusion["labels"], confusion["counts"], strict=True)):
        hues = ["31,146,84" if said == true else "207,59,59" for said in range(len(counts))]
        shades = (
            f"background: rgba({hue},{0.6 * count / max(1, sum(counts)):.2f})"
            for hue, count in zip(hues, counts, strict=True)
        )
        rows.append(
            tag(
                "tr",
                tag("th", label),
                *(tag("td", f"{count:,}", style=shade) for count, shade in zip(counts, shades, strict=True)),
            )
        )
    return tag("div", tag("table", *rows, class_="numbers"), class_="scroll")


def _worst(rows: Sequence[Metrics] | None) -> Html | None:
    lines = (
        tag(
            "p",
            row["text"],
            " ",
            tag("span", f"loss {summary.format_value('loss', row['loss'])}, {row['place']}", class_="soft"),
        )
        for row in rows or []
    )
    return join(lines)


def _data(counts: Metrics | None) -> Html | None:
    if not counts:
        return None
    rows = {"Read": counts["rows"], "Trained on": counts["train_rows"], "Scored": counts["eval_rows"]}
    rows |= {f"Left out: {reason}": count for reason, count in counts["dropped"].items()}
    rows |= {"Cut to the window": counts["truncated"], "Scored, and also in training": counts["leaked"]}
    return table([["", "rows"], *([name, f"{count:,}"] for name, count in rows.items())])


def _repeat(record: RunRecord, metrics: Metrics) -> Html:
    hardware, facts = record.hardware, [f"Started {record.started}."]
    if effort := metrics.get("train"):
        facts.append(
            f"{effort['steps']:,} steps and {effort['tokens']:,} tokens took {summary.duration(effort['seconds'])} in "
            f"{effort['precision']} on the {hardware['device'].upper()} ({hardware['name']})."
        )
    facts.append(", ".join(f"{name} {version}" for name, version in record.versions.items()) + ".")
    settings = [["setting", "value"], *([key, to_json(value)] for key, value in record.settings.items())]
    details = tag("details", tag("summary", "Every setting"), table(settings, numbers=False))
    return join([tag("pre", f"hfrecipes {record.command}"), tag("p", " ".join(facts), class_="soft"), details])
