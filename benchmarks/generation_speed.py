"""Times a run and each of its exports against a batched loop of plain transformers in fp32, on the same inputs.

python benchmarks/generation_speed.py RUN FILE [--rows 128] [--max-new-tokens 32]

The run is one of keywords2text, text2text, chat or classify. Loading is not timed.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from hfrecipes.cli.process import tune_allocator

tune_allocator()  # As the command does, before torch is imported. Every contestant has it.

import torch  # noqa: E402
import transformers as tf  # noqa: E402

import hfrecipes  # noqa: E402
from hfrecipes.api.request import resolve  # noqa: E402
from hfrecipes.data.inputs import read_inputs  # noqa: E402
from hfrecipes.runs.exports import current_exports  # noqa: E402
from hfrecipes.runs.folder import RunFolder  # noqa: E402

BATCH = 32
Writer = Callable[[Sequence[dict]], list[str]]


def plain_loop(folder: Path, mapped: Callable[[dict], dict], **settings: int) -> Writer:
    config = tf.AutoConfig.from_pretrained(folder)
    model = getattr(tf, config.architectures[0]).from_pretrained(folder, dtype=torch.float32)
    is_causal = model.can_generate() and not config.is_encoder_decoder
    tokenizer = tf.AutoTokenizer.from_pretrained(folder, padding_side="left" if is_causal else "right")

    @torch.inference_mode()
    def one_batch(rows: list[dict]) -> list[str]:
        padded = {"padding": True, "return_tensors": "pt"}
        if not model.can_generate():
            logits = model(**tokenizer([row["text"] for row in rows], truncation=True, **padded)).logits
            return [config.id2label[index] for index in logits.argmax(1).tolist()]
        if is_causal:
            chats = [row["messages"][:-1] if len(row["messages"]) > 1 else row["messages"] for row in rows]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True, **padded)
        else:
            inputs = tokenizer([row["source"] for row in rows], **padded)
        written = model.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] * is_causal :]
        texts = tokenizer.batch_decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]

    return lambda rows: [
        text
        for first in range(0, len(rows), BATCH)
        for text in one_batch(list(map(mapped, rows[first : first + BATCH])))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=128, help="how many different inputs")
    parser.add_argument("--max-new-tokens", type=int)
    given = parser.parse_args()
    tf.logging.set_verbosity_error()
    recipe, run = resolve(given.run, {}).recipe, hfrecipes.load(given.run)
    inputs = (
        {name: each.row[name] for name in recipe.data.input_columns if name in each.row}
        for each in read_inputs(given.file, recipe.data)
    )
    rows = list(itertools.islice({repr(row): row for row in inputs}.values(), given.rows))
    settings = {"max_new_tokens": given.max_new_tokens} if given.max_new_tokens else {}
    free = {"free": True} if getattr(recipe.objective, "constraint", None) else {}

    def ours(rows: Sequence[dict], **options: object) -> list[str]:
        return [each.output for each in run.generate(rows, batch_size=BATCH, **settings, **options)]

    contestants = {"plain": plain_loop(given.run / "model", recipe.map, **settings), "hfrecipes": partial(ours, **free)}
    contestants |= {"hfrecipes, guaranteed": ours} if free else {}
    for export in current_exports(RunFolder(given.run)):
        contestants[export.name] = partial(ours, engine=export.name, **free)
    print(f"{len(rows)} inputs{'':14}seconds   speed    same")
    results = []
    for name, write in contestants.items():
        write(rows[:BATCH])
        start = time.perf_counter()
        outputs = write(rows)
        results.append((outputs, seconds := time.perf_counter() - start))
        same = sum(one == other for one, other in zip(outputs, results[0][0], strict=True)) / len(rows)
        print(f"{name:22} {seconds:8.1f} {results[0][1] / seconds:6.2f}× {same:7.1%}", flush=True)


if __name__ == "__main__":
    main()
