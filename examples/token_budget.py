"""Batch texts of very different lengths under a budget of tokens, with a real tokenizer.

pip install tokenizers
python examples/token_budget.py
"""

from pydoc_data.topics import topics

from tokenizers import Tokenizer

import shmloader as sl
from shmloader.torch import TorchLoader

tokenizer = Tokenizer.from_pretrained("distilbert/distilbert-base-uncased")
tokenizer.enable_truncation(256)
paragraphs = [paragraph for text in topics.values() for paragraph in text.split("\n\n")]  # Python's manual

source = sl.from_sequence(paragraphs).map(lambda text: {"input_ids": tokenizer.encode(text).ids})
buckets = sl.Buckets("input_ids", max_tokens=2048)
pad = sl.Pad(tokenizer.token_to_id("[PAD]"), mask="attention_mask")

texts = tokens = cells = largest = 0
with TorchLoader(source, shuffle=True, buckets=buckets, pad=pad) as loader:
    for batch in loader:  # ready for model(**batch)
        mask = batch["attention_mask"]
        texts, tokens, cells = texts + len(mask), tokens + int(mask.sum()), cells + mask.numel()
        largest = max(largest, batch["input_ids"].numel())
print(
    f"{texts} of {len(paragraphs)} texts, at most {largest} tokens a batch, {1 - tokens / cells:.1%} padding"
)
