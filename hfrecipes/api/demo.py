"""A local page for trying a run's model beside its base."""

import logging
import os
from typing import Any

from hfrecipes.api.generating import open_generator
from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Conversation, Generator
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.invocation import install_command
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.report.summary import remark
from hfrecipes.runs.folder import RunFolder

logger = logging.getLogger("hfrecipes")


def serve(resolved: ResolvedRecipe, folder: RunFolder, port: int | None) -> None:
    """On loopback alone, with no public link and no analytics, whatever Gradio's environment variables say."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    try:
        import gradio
    except ImportError as error:
        raise UserError(f"The demo needs Gradio: {install_command('demo')}") from error
    page = _page(gradio, resolved, folder)
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # No web fonts.
    try:
        _, address, _ = page.launch(
            server_name="127.0.0.1", server_port=port, share=False, ssr_mode=False, mcp_server=False, quiet=True,
            prevent_thread_lock=True, theme=theme, footer_links=[],
        )  # fmt: skip
    except OSError as error:
        raise UserError(f"Port {port or 7860} is taken. Choose another with --port.") from error
    logger.info(f"The demo is at {address} until you press Ctrl-C.")
    page.block_thread()


def _page(gradio: Any, resolved: ResolvedRecipe, folder: RunFolder) -> Any:
    generators = {"Tuned": open_generator(resolved)}
    if base := _base(resolved):
        generators = {"Base": base} | generators
    if generators["Tuned"].predictor.takes_turns:
        return _chat_page(gradio, generators, folder.path.resolve().name)
    data, spec = resolved.recipe.data, generators["Tuned"].spec
    columns = [name for name in data.typed_columns if name != "text_pair" or getattr(spec.config, "takes_pairs", False)]
    options, samples = generators["Tuned"].predictor.verse_options, folder.read_lines("samples.jsonl")
    first = samples[0]["input"] if samples and len(columns) == 1 and not data.prompt else ""

    def answer(*values: str) -> dict[Any, str]:
        given = dict(zip([*columns, *options], values, strict=True))
        cells = {name: given[name] for name in columns if given[name].strip()}
        chosen: Settings = {name: given[name] for name in options if given[name].strip()}
        answers = (_answer(generator, cells, GenerationOptions(**chosen)) for generator in generators.values())
        return dict(zip(outputs, answers, strict=True))

    # Text boxes show text as it is, where Markdown or a title would render it.
    with gradio.Blocks(title="hfrecipes demo", analytics_enabled=False) as page:
        gradio.Textbox(folder.path.resolve().name, label="Run", interactive=False, max_lines=1)
        inputs = [gradio.Textbox(first, label=name, max_lines=12) for name in columns]
        inputs += [gradio.Textbox(label=name, placeholder=hint, max_lines=16) for name, hint in options.items()]
        button = gradio.Button("Generate", variant="primary")
        with gradio.Row():
            outputs = [
                gradio.Textbox(label=name, lines=4, max_lines=30, interactive=False, min_width=280)
                for name in generators
            ]
        gradio.on([button.click, *(box.submit for box in inputs)], answer, inputs, outputs)
    return page


def _chat_page(gradio: Any, generators: dict[str, Generator], name: str) -> Any:
    """Each model has a history of its own, in the visitor's page."""

    def answer(text: str, histories: dict[str, list[dict[str, str]]]) -> list[object]:
        shown = []
        for label, generator in generators.items():
            conversation = Conversation(generator, GenerationOptions())
            conversation.turns = histories.setdefault(label, [])
            try:
                reply = conversation.say(text)
                said = remark(reply.status, reply.note)
            except UserError as error:
                said = str(error)
            lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in conversation.turns]
            shown.append("\n\n".join(filter(None, [*lines, said and f"[{said}]"])))
        return ["", histories, *shown]

    with gradio.Blocks(title="hfrecipes demo", analytics_enabled=False) as page:
        gradio.Textbox(name, label="Run", interactive=False, max_lines=1)
        with gradio.Row():
            boxes = [
                gradio.Textbox(label=label, lines=8, max_lines=20, interactive=False, min_width=280)
                for label in generators
            ]
        message, state = gradio.Textbox(label="message", max_lines=12), gradio.State({})
        with gradio.Row():
            send, again = gradio.Button("Generate", variant="primary"), gradio.Button("New conversation")
        gradio.on([send.click, message.submit], answer, [message, state], [message, state, *boxes])
        again.click(lambda: [{}, *[""] * len(boxes)], None, [state, *boxes])
    return page


def _base(resolved: ResolvedRecipe) -> Generator | None:
    """None where the run started from random weights, or from a model that is gone."""
    model = resolved.base
    try:
        return open_generator(resolved.with_model(model.name)) if isinstance(model, Pretrained) else None
    except UserError as error:
        logger.warning(f"The base model is left out: {error}")
        return None


def _answer(generator: Generator, cells: dict[str, str], options: GenerationOptions) -> str:
    try:
        found = next(generator.batches(generator.requests([cells] if cells else [], options), options))[0]
    except UserError as error:
        return f"[{error}]"
    said = remark(found.status, found.note, found.confidence)
    return "\n\n".join(filter(None, [found.output, said and f"[{said}]"]))
