"""Refuses a `data.*` or `objective.*` setting that the recipe, the data or the model would leave without effect."""

import zipfile
from pathlib import Path

from transformers import GenerationConfig

from hfrecipes.api.division import Division
from hfrecipes.api.sources import LoadedData
from hfrecipes.data.records import File
from hfrecipes.data.spec import PROMPT_COLUMNS
from hfrecipes.errors import UserError
from hfrecipes.generate.options import task_generation_config
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe, Scratch
from hfrecipes.tasks.objective import objective_of

_READERS = {
    "data.sheet": ({"workbook"}, "a workbook"),
    "data.separator": ({"delimited", "plain"}, "a CSV or TSV file"),
    "data.quoted": ({"delimited", "plain"}, "a CSV or TSV file"),
    "data.cut_at": ({"plain"}, "a plain text file"),
    "data.encoding": ({"delimited", "plain", "json"}, "a file of text"),
}
_FORMATS = {".csv": "delimited", ".tsv": "delimited", ".json": "json", ".jsonl": "json", ".parquet": "rows"}
_WITHOUT_TUNING = ("seed", "use_cpu", "disable_tqdm", "per_device_eval_batch_size", "minutes")
_EVALUATING = ("minutes", "eval_strategy", "eval_steps", "eval_on_start", "early_stopping_patience")
_CHOOSE_A_MODEL = ("encoder", "sentence_encoder", "tone_encoder", "multilingual_encoder", "pair_encoder", "small_model")


def _refuse(given: Settings, key: str, reason: str) -> None:
    if given.get(key) is not None:
        raise UserError(f"{key} has no effect: {reason}. Leave it out.")


def refuse_idle_for_recipe(given: Settings, recipe: Recipe) -> None:
    """`given` is what the user set. A preset may hold more than a run uses."""
    data, objective = recipe.data, objective_of(recipe)
    if not (recipe.mapper or data.columns.keys() & PROMPT_COLUMNS):
        _refuse(given, "data.prompt", f"it stands in for a source, and this recipe reads {', '.join(data.columns)}")
    if "label" not in data.columns:
        if "spans" not in data.annotations or data.label_format:
            _refuse(given, "data.labels", "this recipe has no labels")
        if list not in data.columns.values():
            _refuse(given, "data.list_separator", "this recipe reads no list")
    if not data.columns.keys() & {"label", "spans", "fields"} or data.streaming:
        _refuse(given, "data.partly_labelled", "it is for rows of labels, spans or fields that are not streamed")
    if not data.mix:
        _refuse(given, "data.mix_share", "it is the share of the rows of data.mix=FILE")
    for name in _CHOOSE_A_MODEL:
        if any(key.startswith("model.") for key in given):
            _refuse(given, f"objective.{name}", "it stands in for the recipe's model, and you have named one")
    for name, reason in objective.idle_settings(recipe).items():
        _refuse(given, f"objective.{name}", reason)
    if recipe.lora:
        _refuse(given, "objective.small_model", "LoRA keeps the recipe's model")
    by_characters = isinstance(recipe.model, Scratch) and recipe.model.vocabulary == "characters"
    if by_characters and given.get("objective.whole_word"):
        _refuse(given, "objective.whole_word", "model.vocabulary=characters knows no words")
    if not getattr(objective, "constrained", True):
        _refuse(given, "objective.candidates", "objective.constrained=false compares none")
    generation = getattr(objective, "generation", {})
    kept = task_generation_config(GenerationConfig(), [0], 0, generation)
    for name, value in generation.items():
        if getattr(kept, name) != value:
            _refuse(given, f"objective.generation.{name}", "do_sample and num_beams ask for another kind of search")


def tuning_settings(given: Settings) -> list[str]:
    """Those that only tuning would honour. A head is fitted in fp32, as `bf16=false` asks."""
    keys = [key for key in given if "." not in key or key in ("data.eval_size", "data.mix")]
    return [key for key in keys if key not in _WITHOUT_TUNING and (key, given[key]) != ("bf16", False)]


def refuse_idle_without_tuning(given: Settings, recipe: Recipe) -> None:
    reason = "objective.tune=false only fits a head on the frozen model"
    for key in tuning_settings(given):
        _refuse(given, key, reason)
    if recipe.lora or recipe.pruning or recipe.teacher or recipe.data.streaming or recipe.objective.loss:
        raise UserError(f"LoRA, pruning, a teacher, a stream and a loss are for tuning, and {reason}. Leave one out.")


def needs_held_out_rows(recipe: Recipe) -> str | None:
    """What of the recipe does not go with tuning by cross-validation."""
    parts = {name: recipe.training.get(name) for name in _EVALUATING}
    parts |= {"pruning": recipe.pruning, "a teacher": recipe.teacher}
    parts |= {"data.mix": recipe.data.mix, "data.streaming": recipe.data.streaming}
    return next((name for name, value in parts.items() if value and value != "no"), None)


def refuse_idle_in_folds(given: Settings, recipe: Recipe, rows: Division) -> None:
    _refuse(given, "load_best_model_at_end", "objective.cross_validate holds out no row to pick a checkpoint by")
    if name := "--eval-data" if rows.eval_source else needs_held_out_rows(recipe):
        raise UserError(f"objective.cross_validate tunes on every row, and does not go with {name}. Leave one out.")
    if not len(rows.train.rows) or len(set(rows.train.column("_group"))) < 2:
        raise UserError(f"{rows.train.name} has too few different labelled rows to cross-validate on. Label more.")


def refuse_idle_for_data(given: Settings, rows: Division, *, is_own: bool) -> None:
    """The training data `is_own` if the user named it."""
    sources = [each for each in (rows.source, rows.eval_source, rows.test_source) if each]
    if rows.eval_source or not rows.held_out:
        _refuse(given, "data.eval_size", "you gave the rows to score, which only data.eval_limit caps")
    if not rows.held_out and rows.sampled is None:
        _refuse(given, "data.group_by", "you gave the rows to score, so none are held out")
    if is_own:
        for key in ("data.sample", "data.hub", "data.public"):
            _refuse(given, key, "it is for a run with no --data")
    if given.get("data.limit") or all(source.table.kind != "hub" for source in sources):
        _refuse(given, "data.hub_rows", "it caps a Hub data set where data.limit does not")
    formats = set().union(*map(_possible_formats, sources))
    for key, (readers, described) in _READERS.items():
        if not formats & readers:
            _refuse(given, key, f"it is for {described}, which {sources[0].table.name} is not")


def _possible_formats(source: LoadedData) -> set[str]:
    if source.is_sample or source.table.kind != "file" or not source.location:
        return {"rows"}
    path = Path(source.location)
    if not path.is_file():  # A folder or a glob.
        return {"workbook", "delimited", "plain", "json"}
    return {"workbook" if zipfile.is_zipfile(path) else _FORMATS.get(File(path, path.name).suffix, "plain")}


def refuse_idle_for_model(given: Settings, spec: ModelSpec) -> None:
    if not spec.new_head:
        for key in ("objective.head", "objective.pooling"):
            _refuse(given, key, f"it is for a new head, and {spec.name} keeps its own")
    if given.get("objective.chat_template") and (spec.is_encoder_decoder or not spec.tokenizer.chat_template):
        _refuse(given, "objective.chat_template", f"{spec.name} is no chat model")
    if spec.config.model_type in ("coherence", "next_sentence"):
        _refuse(given, "objective.dropout", f"it is for a new predictor, and {spec.name} keeps its own")
