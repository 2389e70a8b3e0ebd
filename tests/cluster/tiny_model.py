"""Writes a tiny language model, its tokenizer and some text into the working directory."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, unk_token="0"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="1").save_pretrained("model")
shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LlamaForCausalLM(LlamaConfig(vocab_size=64, num_attention_heads=2, **shape)).save_pretrained(
    "model"
)
texts = (" ".join(str(2 + (start + n) % 60) for n in range(16)) for start in range(128))
Path("data").mkdir()
Path("data/train.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
