"""Downloads DistilGPT2 into the folder given, which exists only once it is whole."""

import sys
import tempfile
from pathlib import Path

import transformers

MODEL = "distilbert/distilgpt2"


def main(folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch) / folder.name
        for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
            kind.from_pretrained(MODEL).save_pretrained(partial)
        partial.rename(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
