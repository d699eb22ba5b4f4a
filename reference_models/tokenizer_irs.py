"""A tiny tokenizer with its IRs. Run it as `python tokenizer_irs.py FOLDER` where openvino-tokenizers can convert."""

import importlib
import sys
from pathlib import Path

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "


def write(folder: Path) -> None:
    """One token for each byte, and a few for words."""
    import openvino as ov
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("h", "e"), ("z", "o"), ("zo", "o"), ("y", "a"), ("ya", "k")]
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    both = importlib.import_module("openvino_tokenizers").convert_tokenizer(tokenizer, with_detokenizer=True)
    for model, name in zip(both, ("tokenizer", "detokenizer"), strict=True):
        ov.save_model(model, folder / f"openvino_{name}.xml")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
