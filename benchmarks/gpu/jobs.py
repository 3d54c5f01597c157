"""The jobs of the GPU benchmark: random weights in the shapes of published models, on random tokens."""

import random
from dataclasses import dataclass, replace

import transformers as tf


@dataclass(frozen=True)
class Job:
    shape: str
    family: str
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    tied: bool
    rows: int
    """In a step, each of `length` tokens."""
    lora: bool = False
    quantized: bool = False
    """Its activations are then recomputed too."""
    vocabulary: int = 151_936
    length: int = 2048
    steps: int = 10
    is_uneven: bool = False
    """Its rows then have 20 tokens or more, and `length` on average, as a chat's do."""

    @property
    def config(self) -> tf.PreTrainedConfig:
        sizes = {"hidden_size": self.width, "intermediate_size": self.inner, "num_hidden_layers": self.layers}
        heads = {"num_attention_heads": self.heads, "num_key_value_heads": self.key_heads, "head_dim": self.head_width}
        return tf.AutoConfig.for_model(
            self.family, **sizes, **heads, vocab_size=self.vocabulary, tie_word_embeddings=self.tied
        )

    def tiny(self) -> "Job":
        sizes = {"width": 64, "inner": 128, "layers": 2, "heads": 2, "key_heads": 1, "head_width": 32}
        return replace(self, shape="tiny", **sizes, vocabulary=640, length=64, rows=2, steps=4)

    def examples(self) -> list[dict[str, list[int]]]:
        """Unless they are uneven, nobody gains or loses by padding."""
        rng, lengths = random.Random(0), [self.length] * (self.rows * self.steps)
        if self.is_uneven:
            lengths = [20 + round(rng.expovariate(1 / (length - 20))) for length in lengths]
        rows = (rng.choices(range(10, self.vocabulary), k=length) for length in lengths)
        return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in rows]

    @property
    def flops_a_token(self) -> float:
        """Under LoRA a frozen weight has no gradient. What is recomputed does not count."""
        attention = 2 * self.width * self.head_width * (self.heads + self.key_heads)
        weights = self.layers * (attention + 3 * self.width * self.inner) + self.width * self.vocabulary
        return (4 if self.lora else 6) * weights + 6 * self.layers * self.heads * self.head_width * self.length


_UNEVEN = {"is_uneven": True, "vocabulary": 49_152, "length": 150, "steps": 20}
JOBS = {
    "full": Job("Qwen2.5-0.5B", "qwen2", 896, 4864, 24, 14, 2, 64, tied=True, rows=8),
    "lora": Job("Qwen3-1.7B", "qwen3", 2048, 6144, 28, 16, 8, 128, tied=True, rows=4, lora=True),
    "qlora": Job(
        "Qwen3-8B", "qwen3", 4096, 12288, 36, 32, 8, 128, tied=False, rows=1, lora=True, quantized=True, steps=6
    ),
    "uneven": Job("SmolLM2-135M", "llama", 576, 1536, 30, 9, 3, 64, tied=True, rows=16, **_UNEVEN),
}
