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
        """All of one length, so that nobody gains or loses by padding."""
        rng = random.Random(0)
        rows = (rng.choices(range(10, self.vocabulary), k=self.length) for _ in range(self.rows * self.steps))
        return [{"input_ids": ids, "labels": ids} for ids in rows]

    @property
    def flops_a_token(self) -> float:
        """Under LoRA a frozen weight has no gradient. What is recomputed does not count."""
        attention = 2 * self.width * self.head_width * (self.heads + self.key_heads)
        weights = self.layers * (attention + 3 * self.width * self.inner) + self.width * self.vocabulary
        return (4 if self.lora else 6) * weights + 6 * self.layers * self.heads * self.head_width * self.length


JOBS = {
    "full": Job("Qwen2.5-0.5B", "qwen2", 896, 4864, 24, 14, 2, 64, tied=True, rows=8),
    "lora": Job("Qwen3-1.7B", "qwen3", 2048, 6144, 28, 16, 8, 128, tied=True, rows=4, lora=True),
    "qlora": Job(
        "Qwen3-8B", "qwen3", 4096, 12288, 36, 32, 8, 128, tied=False, rows=1, lora=True, quantized=True, steps=6
    ),
}
