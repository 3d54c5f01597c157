"""Times verse decoding against free decoding of the same number of tokens.

    python benchmarks/verse_speed.py

The processor's limit is 1.5 times free decoding, and the search's is 3 times four free beams. Word tables are built
once for a tokenizer; that time is printed apart.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.generate.verse.plan import VerseRequest
from hfrecipes.generate.verse.processor import VerseProcessor, refusal, token_budget
from hfrecipes.generate.verse.search import search


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.manual_seed(0)
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


class Bench:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        model.generation_config.eos_token_id = None  # so that free decoding runs for all of its steps

    def inputs(self, form: str, batch: int) -> dict[str, torch.Tensor]:
        prompts = [f"Title: Evening\nForm: {form}\n\n"] * batch
        return dict(self.tokenizer(prompts, return_tensors="pt").to(self.model.device))

    def generate(self, form: str, batch: int, **settings: Any) -> int:
        """Returns the number of steps."""
        inputs = self.inputs(form, batch)
        output = self.model.generate(**inputs, pad_token_id=self.tokenizer.eos_token_id, **settings)
        return output.shape[1] - inputs["input_ids"].shape[1]

    def free(self, form: str, batch: int, steps: int, **settings: Any) -> float:
        return timed(partial(self.generate, form, batch, max_new_tokens=steps, **settings))[0]

    def processor(self, form: str, batch: int, **settings: Any) -> None:
        budget = token_budget(self.tokenizer, form)
        processors = [VerseProcessor(self.tokenizer, [form] * batch, budget)]
        work = partial(self.generate, form, batch, max_new_tokens=budget, logits_processor=processors, **settings)
        seconds, steps = timed(partial(work, eos_token_id=self.tokenizer.eos_token_id))
        self.report(f"processor, {settings}", form, batch, seconds, self.free(form, batch, steps, **settings))

    def search(self, form: str, batch: int) -> None:
        config = GenerationConfig(do_sample=True, max_new_tokens=token_budget(self.tokenizer, form))
        requests = [VerseRequest(form)] * batch
        seconds, poems = timed(partial(search, self.model, self.tokenizer, self.inputs(form, batch), requests, config))
        beams = self.free(form, batch, max(map(len, poems)), num_beams=4, do_sample=False)
        self.report("search, against 4 beams", form, batch, seconds, beams)

    def report(self, name: str, form: str, batch: int, seconds: float, free: float) -> None:
        vocabulary = self.model.config.vocab_size
        print(
            f"{name:32} {form:9} {batch:5} {vocabulary:10} {seconds:7.1f} {free:6.1f} {seconds / free:6.2f}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="bfloat16", help="float32 is faster on a CPU without native bf16")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    bench = Bench(model, tokenizer)
    print(f"word tables {timed(partial(refusal, tokenizer, 'couplet', 100))[0]:.1f} s")
    bench.free("couplet", 1, 4)

    print(f"{'':32} {'form':9} batch vocabulary seconds   free  ratio")
    bench.processor("quatrain", 1, do_sample=True)
    bench.processor("quatrain", 1, num_beams=4)
    bench.search("quatrain", 1)
    bench.search("quatrain", 8)
    # The added rows cost the head, the mask and the sampler what a larger tokenizer's would.
    model.resize_token_embeddings(max(150_000, model.config.vocab_size), mean_resizing=False)
    bench.processor("couplet", 64, do_sample=False)


if __name__ == "__main__":
    main()
