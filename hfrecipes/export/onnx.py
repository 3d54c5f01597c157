"""ONNX, for classifiers, taggers and embedding models."""

import inspect
import logging
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from hfrecipes.compute.batch import Batch
from hfrecipes.compute.packing import padding_allowance, plan_passes
from hfrecipes.errors import UserError
from hfrecipes.export.base import ExportEngine, Format, architecture, copy_settings
from hfrecipes.export.smoothing import smooth_inputs
from hfrecipes.modeling.embedding import read_embedding
from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.spec import ModelSpec

FILE = "model.onnx"
_TOKENS_A_PASS = 2048
_USAGE = """\
# ONNX export

```python
import onnxruntime
from transformers import AutoTokenizer

inputs = AutoTokenizer.from_pretrained(".")(["It has not arrived."], padding=True, return_tensors="np")
session = onnxruntime.InferenceSession("model.onnx")
(outputs,) = session.run(None, {{each.name: inputs[each.name] for each in session.get_inputs()}})
```

`outputs` has {outputs}.

This code is right for texts of up to {tokens}. `hfrecipes generate --engine` reads a longer text in
pieces and merges their answers, as its manual says under Long texts.
"""


class OnnxEngine(ExportEngine):
    title = "ONNX Runtime"

    @property
    def gives(self) -> Literal["logits", "hidden_states"]:  # type: ignore[override]
        return "logits" if self._session.get_outputs()[0].name == "logits" else "hidden_states"

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        return onnxruntime.InferenceSession(self.folder / FILE, options, providers=["CPUExecutionProvider"])

    def token_states(self, batch: Batch) -> Iterator[tuple[list[int], Tensor]]:
        """The model's one output. Rows of like length go together, so that little is padding."""
        lengths = batch["attention_mask"].sum(1).tolist()
        batch = {"token_type_ids": torch.zeros_like(batch["input_ids"])} | batch
        names = [each.name for each in self._session.get_inputs()]
        passes = plan_passes(lengths, _TOKENS_A_PASS, padding_allowance(self.device))
        if self._session.get_modelmeta().producer_name == "onnx.quantize":  # A stored one, with a scale for each pass.
            passes = [[at] for at in range(len(lengths))]
        for rows in passes:
            longest = max(lengths[at] for at in rows)
            (output,) = self._session.run(None, {name: batch[name][rows, :longest].numpy() for name in names})
            yield rows, torch.from_numpy(output)

    def class_logits(self, batch: Batch) -> Tensor:
        found = {row: each for rows, output in self.token_states(batch) for row, each in zip(rows, output, strict=True)}
        return pad_sequence([found[at] for at in range(len(found))], batch_first=True)


class Onnx(Format):
    name = "onnx"
    sizes = ("fp32", "int8")
    packages = ("onnx", "onnxruntime", "onnxscript")
    engine = OnnxEngine

    def unfit(self, spec: ModelSpec) -> str | None:
        return None if _auto_class(spec) else "it is written for classifiers, taggers and embedding models"

    def write(self, spec: ModelSpec, size: str, folder: Path, *, chat: bool) -> None:
        copy_settings(spec, folder)
        if (pooling := Path(spec.location, "1_Pooling")).is_dir():
            shutil.copytree(pooling, folder / pooling.name)
            shutil.copyfile(pooling / "config.json", folder / "pooling_config.json")
        (folder / "README.md").write_text(_usage(spec), encoding="utf-8")
        program = _trace(spec, smoothed=size == "int8")
        if size == "int8":
            from hfrecipes.export.onnx_int8 import quantize

            quantize(program.model)
        program.save(folder / FILE)


def _usage(spec: ModelSpec) -> str:
    if _auto_class(spec) is AutoModel:
        outputs = "a vector for each token, to pool as `1_Pooling/config.json` says"
        tokens = read_embedding(spec).max_length
    else:
        outputs = "the logits of `id2label` in `config.json`"
        tokens = getattr(spec.config, "pieces", {}).get("whole", spec.positions)
    length = f"{tokens:,} tokens" if tokens else "the length that it was trained on"
    return _USAGE.format(outputs=outputs, tokens=length)


def _auto_class(spec: ModelSpec) -> Any:
    if Path(spec.location, "modules.json").is_file():
        return AutoModel
    if architecture(spec).endswith("ForSequenceClassification"):
        return AutoModelForSequenceClassification
    return AutoModelForTokenClassification if architecture(spec).endswith("ForTokenClassification") else None


def _trace(spec: ModelSpec, *, smoothed: bool) -> Any:
    model, is_bare = load_model(_auto_class(spec), spec, torch.float32), _auto_class(spec) is AutoModel
    if is_bare and hasattr(model, "pooler"):
        model.pooler = None
    model.config.use_cache = False
    if smoothed:
        smooth_inputs(model, spec)
    encoded = spec.tokenizer(["A short text.", "Another, which is longer."], padding=True, return_tensors="pt")
    # DistilBERT's tokenizer gives token types, which the model does not take.
    inputs = {name: value for name, value in encoded.items() if name in inspect.signature(model.forward).parameters}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the operators of torchvision that it lacks.
    try:
        program: Any = torch.onnx.export(
            model,
            kwargs=inputs,
            dynamic_shapes={name: {0: "batch", 1: "tokens"} for name in inputs},
            output_names=["last_hidden_state" if is_bare else "logits"],
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot write this model as ONNX ({cause}). Use model/ itself.") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    return program
