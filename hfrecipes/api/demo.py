"""A local page for trying a run's model, beside its base where that can do the task."""

import html
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from sklearn.metrics.pairwise import cosine_similarity

from hfrecipes.api.generating import open_generator
from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Conversation, Generation, Generator, predict_batch
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Predictor
from hfrecipes.invocation import install_command
from hfrecipes.metrics.classification import Calibration
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.report.rendering import render, with_calls
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.dataset import without_gaps

logger = logging.getLogger("hfrecipes")

_BUTTONS = {"filled": "Fill in", "label": "Classify", "labels": "Classify", "spans": "Tag", "fields": "Extract"}
_BUTTONS |= {"passages": "Search", "text": "Score"}
_MOST_FACT_BOXES, _MOST_PASSAGES = 12, 50
_EMPTY = "type something first, or click an example."


def launch(resolved: ResolvedRecipe, folder: RunFolder, port: int | None) -> Any:
    """On loopback alone, with no public link and no analytics, whatever Gradio's environment variables say."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    try:
        import gradio
    except ImportError as error:
        raise UserError(f"The demo needs Gradio: {install_command('demo')}") from error
    generators = _generators(resolved)
    with gradio.Blocks(title="hfrecipes demo", analytics_enabled=False) as page:
        run = {"title": folder.path.resolve().name, "record": folder.read_record(), "metrics": folder.read_metrics()}
        gradio.HTML(render("demo.html", **run))
        (_chat if generators["Tuned"].predictor.takes_turns else _form)(gradio, generators, folder)
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # No web fonts.
    try:
        page.launch(
            server_name="127.0.0.1", server_port=port, share=False, ssr_mode=False, mcp_server=False, quiet=True,
            prevent_thread_lock=True, theme=theme, css=render("demo.css"), footer_links=[],
        )  # fmt: skip
    except OSError as error:
        raise UserError(f"Port {port or 7860} is taken. Choose another with --port.") from error
    logger.info(f"The demo is at {page.local_url} until you press Ctrl-C.")
    return page


def _generators(resolved: ResolvedRecipe) -> dict[str, Generator]:
    """No base where the run started from random weights, or gave the model its labels, fields or columns."""
    tuned, base = open_generator(resolved), resolved.base
    if not isinstance(base, Pretrained) or tuned.predictor.output_fields or tuned.predictor.trained_columns.used:
        return {"Tuned": tuned}
    try:
        if resolved.open_base().config.id2label == tuned.spec.config.id2label:
            return {"Tuned": tuned, "Base": open_generator(resolved.with_model(base.name))}
    except UserError as error:
        logger.warning(f"The base model is left out: {error}")
    return {"Tuned": tuned}


def _form(gradio: Any, generators: dict[str, Generator], folder: RunFolder) -> None:
    tuned, samples = generators["Tuned"], folder.read_lines("samples.jsonl")
    data, predictor, config = tuned.recipe.data, tuned.predictor, tuned.spec.config
    used, held_out = predictor.trained_columns.used, folder.read_lines(folder.held_out.name)[:_MOST_PASSAGES]
    unasked = (data.facts,) if getattr(config, "takes_pairs", False) else (data.facts, "text_pair")
    columns = [name for name in data.typed_columns if name not in unasked]
    columns += used if columns or 0 < len(used) <= _MOST_FACT_BOXES else data.typed_columns
    examples = [[each["input"]] for each in samples]
    if not samples or data.prompt or columns != [data.input_columns[0]]:
        rows = (row | dict(row.get(data.facts or "") or ()) for row in held_out)
        examples = [[row.get(name) or "" for name in columns] for row in rows]

    def answer(given: dict[Any, Any]) -> Iterator[dict[Any, object]]:
        cells = {name: given[box] if given[box].strip() else None for name, box in boxes.items()}
        chosen = {name: given[box] for name, box in options.items() if given[box]}
        passages = chosen.pop("passages", "")
        for name, generator in generators.items():
            value, said = _answer(generator, cells, GenerationOptions(**chosen), passages)
            yield {outputs[name]: value, remarks[name]: render("demo.html", said=said)}

    with gradio.Row():
        boxes = {name: gradio.Textbox(label=name, max_lines=12, min_width=220) for name in columns}
    with gradio.Row(visible=bool(predictor.verse_options)):
        options = {name: gradio.Textbox(label=name, placeholder=hint) for name, hint in predictor.verse_options.items()}
    if predictor.gives_vectors:
        texts = "\n".join(dict.fromkeys(" ".join(row.get("passage", "").split()) for row in held_out))
        options["passages"] = gradio.Textbox(texts, label="passages, one a line", lines=4, max_lines=6)
    if predictor.gives_confidence:
        calibration = Calibration.of(vars(config)) or Calibration(1.0, [])
        least = next((each for each in map(calibration.least_confidence, (0.95, 0.9, 0.8)) if each <= 1), 0.5)
        options["min_confidence"] = gradio.Slider(0, 1, least, step=0.001, label="Unsure below this confidence")
    triggers = [box.release if name == "min_confidence" else box.submit for name, box in options.items()]
    if examples := [each for each in examples if any(each)][:3]:
        triggers.append(gradio.Examples(examples, list(boxes.values())).load_input_event.then)
    button = gradio.Button("Write" if predictor.writes_text else _BUTTONS[_kind(predictor)], variant="primary")
    outputs, remarks = _side_by_side(gradio, generators)
    for trigger in (button.click, *(box.submit for box in boxes.values()), *triggers):
        inputs = {*boxes.values(), *options.values()}
        trigger(answer, inputs, [*outputs.values(), *remarks.values()], concurrency_id="model")


def _side_by_side(gradio: Any, generators: dict[str, Generator]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For each model, the component of its output, and one for a remark on that."""
    predictor, outputs, remarks = generators["Tuned"].predictor, {}, {}
    component = {
        "label": gradio.Label,
        "labels": gradio.Label,
        "passages": partial(gradio.Label, num_top_classes=5, show_heading=False),
        "spans": gradio.HighlightedText,
        "fields": partial(gradio.JSON, open=True),
        "chat": partial(gradio.Chatbot, render_markdown=False, latex_delimiters=[], buttons=[], max_height="64vw"),
    }.get(_kind(predictor), partial(gradio.Textbox, lines=4))
    with gradio.Row():
        for name in generators:
            with gradio.Column(min_width=300):
                outputs[name], remarks[name] = component(label=name), gradio.HTML()
    return outputs, remarks


def _kind(predictor: Predictor) -> str:
    if predictor.shown_as == "label" and not predictor.gives_confidence:  # A number.
        return "text"
    return "chat" if predictor.takes_turns else "fields" if predictor.output_fields else predictor.shown_as


def _refused(reason: str) -> Generation:
    return Generation("", "", "refused", reason)


def _answer(generator: Generator, cells: Json, options: GenerationOptions, passages: str) -> tuple[Any, Generation]:
    """The value of the output's component, and what the model said."""
    predictor, kind, is_empty = generator.predictor, _kind(generator.predictor), not any(cells.values())
    if kind == "label":
        options = replace(options, samples=min(5, generator.spec.config.num_labels))
    try:
        if is_empty and not predictor.implied_inputs(options):
            raise UserError(_EMPTY)
        said, *others = generator.answers([] if is_empty else [cells], options)
    except UserError as error:
        said = _refused(str(error))
    if said.status == "refused":
        return None, said
    if kind == "label":
        return {each.output: each.confidence for each in (said, *others)}, said
    if kind == "spans":
        return {"text": said.input, "entities": [s | {"entity": s["label"]} for s in json.loads(said.output)]}, said
    if kind == "passages":
        if not (rows := [{"query": text, "_side": "passage"} for text in passages.splitlines() if text.strip()]):
            return None, _refused("give some passages to search.")
        vectors = [json.loads(each[0].output) for each in predict_batch(predictor, generator.engine, rows, options)]
        cosines = cosine_similarity([json.loads(said.output)], vectors)[0].tolist()
        return dict(zip((row["query"] for row in rows), cosines, strict=True)), replace(said, note="Ranked by cosine.")
    # Gradio's Label opens a file whose name ends in .json.
    shown = {"fields": dict(said.fields), "labels": f"{said.output or 'no label'} "}
    return shown.get(kind, said.output), said


def _chat(gradio: Any, generators: dict[str, Generator], folder: RunFolder) -> None:
    """Each model has a history of its own, for each visitor. The tools on offer are the first held-out row's."""
    tuned, rows = generators["Tuned"], folder.read_lines(folder.held_out.name)[:3]
    held_out = [tuned.predictor.turns(tuned.recipe.map(without_gaps(row))) for row in rows]
    offer = [turn for turns in held_out[:1] for turn in turns if turn.get("tools")]

    def shown(turns: list[dict[str, str]]) -> list[dict[str, str]]:  # It renders HTML.
        said = turns[len(offer) :]
        return [turn | {"content": html.escape(with_calls(turn["content"]), quote=False)} for turn in said]

    def answer(text: str, histories: dict[str, Conversation]) -> Iterator[dict[Any, object]]:
        own = {name: histories.get(name) or Conversation(generators[name], GenerationOptions()) for name in chats}
        histories.update(own)
        for conversation in own.values():
            conversation.turns = conversation.turns or list(offer)
        yield {chats[name]: shown([*own[name].turns, {"role": "user", "content": text}]) for name in own}
        for name, conversation in own.items():
            try:
                said = conversation.say(text) if text.strip() else _refused(_EMPTY)
            except UserError as error:
                said = _refused(str(error))
            if histories.get(name) is not conversation:  # A new one has begun.
                return
            back = {unsent: text} if (name, said.status) == ("Tuned", "refused") else {}
            yield {chats[name]: shown(conversation.turns), remarks[name]: render("demo.html", said=said), **back}

    def clear(histories: dict[str, Conversation]) -> list[None]:
        histories.clear()
        return [None] * len(outputs)

    chats, remarks = _side_by_side(gradio, {"Tuned": tuned} if offer else generators)  # A base may know no calls.
    message, state = gradio.Textbox(label="message", max_lines=12), gradio.State({})
    sent, unsent = gradio.Textbox("", visible=False), gradio.Textbox("", visible=False)
    outputs = [*chats.values(), *remarks.values()]
    with gradio.Row():
        send, again = gradio.Button("Send", variant="primary"), gradio.Button("New conversation")
    if openings := [[turn["content"] for turn in turns if turn["role"] == "user"][:1] for turns in held_out]:
        gradio.Examples(openings, message)
    # Only the browser changes the box, so nothing that is typed during a reply is lost.
    taken = gradio.on([send.click, message.submit], None, message, [message, sent], js="text => ['', text]")
    reply = taken.then(answer, [sent, state], [unsent, *outputs], trigger_mode="multiple", show_progress="minimal")
    reply.then(None, [unsent, message], [unsent, message], js="(unsent, typed) => ['', unsent + typed]")
    gradio.on([again.click, *(chat.clear for chat in chats.values())], clear, state, outputs, cancels=reply)
