"""The peak memory of a run that streams a corpus, and of reading all of it, at two sizes.

python benchmarks/streaming_memory.py [--megabytes 100 1000]

Each process trains a tiny model for 20 steps, and then reads every block of the corpus as a long run would.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from preparation import write_corpus

SCRIPT = """
import sys, torch, hfrecipes
from hfrecipes.data.stream import RowStream
from hfrecipes.modeling.hardware import peak_memory_mb
settings = {"data.streaming": True, "data.eval_limit": 2, "max_steps": 20, "disable_tqdm": True}
size = {"width": 32, "depth": 1, "context": 64}
hfrecipes.run("pretrain_gpt", sys.argv[1], model=size, output=sys.argv[2], **settings)
trained = peak_memory_mb(torch.device("cpu"))
rows = sum(len(block.rows) for block in RowStream(sys.argv[1], hfrecipes.Data(columns={"text": str})).blocks())
print(f"{trained:,} MB after training, {peak_memory_mb(torch.device('cpu')):,} MB after all {rows:,} rows")
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder) / "corpus.txt", megabytes)
            print(f"{megabytes:,} MB of text: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", SCRIPT, path, Path(folder) / "run"], check=True)
