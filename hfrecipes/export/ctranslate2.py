"""CTranslate2, for models that write text."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from hfrecipes.errors import UserError
from hfrecipes.export.base import (
    INT8_STEPS,
    INT8_WEIGHT_STEPS,
    ExportEngine,
    Format,
    architecture,
    copy_settings,
    next_seed,
)
from hfrecipes.export.smoothing import smooth_weights
from hfrecipes.generate.engine import end_ids
from hfrecipes.generate.fast.loops import StopCondition
from hfrecipes.modeling.spec import ModelSpec

# Those of its converter's families that transformers itself has.
_FAMILIES = (
    "bart", "bloom", "codegen", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neox", "gptj",
    "llama", "m2m_100", "marian", "mbart", "mistral", "mpt", "mt5", "opt", "pegasus", "phi", "phi3", "qwen2", "qwen3",
    "t5", "umt5",
)  # fmt: skip
_WRITERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
_LARGE_BATCH, _MAX_WORKERS = 16, 4
_PREFILL_STEP, _LONG_PROMPT = 8, 128


class CTranslate2Engine(ExportEngine):
    title = "CTranslate2"

    @cached_property
    def _runners(self) -> dict[int, Any]:
        return {}

    def _runner(self, workers: int) -> Any:
        import ctranslate2

        if workers not in self._runners:
            ctranslate2.set_random_seed(next_seed())  # It is read once, when a thread first samples.
            kind = ctranslate2.Translator if self.spec.is_encoder_decoder else ctranslate2.Generator
            threads = torch.get_num_threads()
            self._runners[workers] = kind(str(self.folder), inter_threads=workers, intra_threads=threads // workers)
            torch.set_num_threads(threads)  # CTranslate2 has lowered it, through the OpenMP library that they share.
        return self._runners[workers]

    def generate(
        self, prompts: Sequence[list[int]], config: GenerationConfig, stops: Sequence[StopCondition | None] = ()
    ) -> list[list[int]]:
        config = self._search(config, ["forced_bos_token_id", "suppress_tokens"])
        spell = self._tokenizer.convert_ids_to_tokens
        options = {
            "beam_size": config.num_beams,
            "num_hypotheses": config.num_return_sequences,
            "length_penalty": config.length_penalty,
            # It would stop once as many outputs as beams have ended. transformers goes on, and finds longer ones.
            "patience": 1 if config.early_stopping is True else 2,
            "no_repeat_ngram_size": config.no_repeat_ngram_size or 0,
            "end_token": end_ids(config),
            "return_end_token": True,
            "suppress_sequences": [spell([token]) for token in config.suppress_tokens or ()],
        }
        if config.do_sample:
            options |= {"sampling_topk": config.top_k or 0, "sampling_topp": config.top_p}
            options |= {"sampling_temperature": config.temperature}
        # Workers that each take a part of the batch are twice as fast as threads that share every product.
        # Which one takes which part is chance, so a seed would not repeat their samples.
        workers = 1 if config.do_sample or len(prompts) < _LARGE_BATCH else min(torch.get_num_threads(), _MAX_WORKERS)
        runner, size = self._runner(workers), math.ceil(len(prompts) / workers)
        tokens, budget = [spell(ids) for ids in prompts], config.max_new_tokens
        if not self.spec.is_encoder_decoder:
            return _continue(runner, tokens, size, max_length=budget, include_prompt_in_result=False, **options)
        prefix = None if config.forced_bos_token_id is None else [spell([config.forced_bos_token_id])] * len(prompts)
        options |= {"max_input_length": 0, "max_decoding_length": budget, "min_decoding_length": 0}
        results = runner.translate_batch(tokens, prefix, max_batch_size=size, **options)
        generated = (self._tokenizer.convert_tokens_to_ids(each) for result in results for each in result.hypotheses)
        return [[token for token in ids if token is not None] for ids in generated]


def _continue(runner: Any, prompts: list[list[str]], size: int, **options: Any) -> list[list[int]]:
    """CTranslate2 reads as many tokens at once as a batch's shortest prompt has, and the rest one by one.

    The two ways round otherwise in int8. So prompts go in groups, each with a stub that fixes where the way changes.
    """
    is_rounded = runner.compute_type != "float32"
    groups: dict[int, list[int]] = {}
    for at, prompt in enumerate(prompts):
        # Beside a prompt of one token, the others would come back as their own outputs.
        groups.setdefault(_prefill(len(prompt)) if is_rounded else min(len(prompt), 2), []).append(at)
    pending: dict[int, Any] = {}
    for prefill, group in groups.items():
        for first in range(0, len(group), size):
            numbers = group[first : first + size]
            batch = [prompts[at] for at in numbers]
            if is_rounded and min(map(len, batch)) > prefill:
                batch.append(batch[0][:prefill])
            pending |= dict(zip(numbers, runner.generate_batch(batch, asynchronous=True, **options), strict=False))
    return [ids for at in range(len(prompts)) for ids in pending[at].result().sequences_ids]


def _prefill(tokens: int) -> int:
    """A long prompt is read whole, since its stub would cost more than a shared batch saves."""
    return tokens - tokens % _PREFILL_STEP if _PREFILL_STEP <= tokens <= _LONG_PROMPT else tokens


class CTranslate2(Format):
    name = "ctranslate2"
    sizes = ("fp32", "int8")
    packages = ("ctranslate2",)
    engine = CTranslate2Engine

    def unfit(self, spec: ModelSpec) -> str | None:
        if not architecture(spec).endswith(_WRITERS):
            return "it is for models that write text"
        return None if spec.config.model_type in _FAMILIES else f"it has no converter for {spec.config.model_type}"

    def write(self, spec: ModelSpec, size: str, folder: Path, *, chat: bool) -> None:
        from ctranslate2.converters import TransformersConverter

        class Converter(TransformersConverter):
            def load_model(self, *given: Any, **options: Any) -> Any:
                model = super().load_model(*given, **options).float()
                if spec.config.model_type in ("bart", "mbart", "pegasus"):  # Only older configs have it.
                    model.config.normalize_before = spec.config.model_type != "bart"
                if size == "int8":
                    smooth_weights(model, spec)
                return model

            def _load(self) -> Any:
                converted = super()._load()
                if size == "int8":
                    _quantize(converted)
                return converted

            def load_tokenizer(self, *given: Any, **options: Any) -> Any:
                """CTranslate2 wants a name for every embedding, and for the start and the unknown token."""
                tokenizer = super().load_tokenizer(*given, **options)
                tokenizer.add_tokens([f"[PAD{index}]" for index in range(len(tokenizer), spec.config.vocab_size)])
                tokenizer.bos_token = tokenizer.bos_token or tokenizer.eos_token
                tokenizer.unk_token = tokenizer.unk_token or tokenizer.eos_token
                return tokenizer

        try:
            Converter(spec.location).convert(str(folder), force=True)
        except (ValueError, NotImplementedError, AttributeError, KeyError) as error:
            raise UserError(f"CTranslate2's converter fails on this model ({error}). Choose another --to.") from error
        copy_settings(spec, folder)


@torch.no_grad()
def _quantize(converted: Any) -> None:
    """What a converter has loaded, in place. Its own rounding takes all eight bits."""
    from ctranslate2.specs.model_spec import visit_spec

    head = converted.decoder.projection.weight

    def round_weight(layer: Any, name: str, weight: Any) -> None:
        if name.endswith("/weight") and hasattr(layer, "weight_scale"):
            is_lookup = "/embeddings" in name and weight.data_ptr() != head.data_ptr()
            steps = INT8_STEPS if is_lookup else INT8_WEIGHT_STEPS
            layer.weight_scale = steps / weight.abs().amax(1).clamp(min=1e-12)
            layer.weight = (weight * layer.weight_scale[:, None]).round().to(torch.int8)

    visit_spec(converted, round_weight)
