"""Subword text that needs no download: the Python source of PyTorch and the standard library."""

import random
import sysconfig
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor


def read_corpus(vocab_size: int) -> Tensor:
    """Whole files in a shuffled order, as the tokens of a BPE that is trained on them."""
    library = Path(sysconfig.get_path("stdlib"))
    files = [x for x in library.rglob("*.py") if "site-packages" not in x.parts]
    files = sorted([*files, *Path(torch.__file__).parent.rglob("*.py")])
    random.Random(0).shuffle(files)
    texts, tokenizer = [x.read_text("utf-8", "replace") for x in files], ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size, show_progress=False)
    return torch.cat(
        [torch.tensor(x.ids, dtype=torch.int64) for x in tokenizer.encode_batch(texts)]
    )
