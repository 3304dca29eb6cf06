"""A byte-level BPE vocabulary of any size: the bytes, short runs of letters, and ChatML's tokens."""

import itertools
import string

import gguf
from tokenizers.pre_tokenizers import ByteLevel

_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def add_vocabulary(writer: gguf.GGUFWriter, size: int, pre_tokenizer: str) -> None:
    letters, alphabet = string.ascii_lowercase, sorted(ByteLevel.alphabet())
    runs = (
        "".join(run)
        for length in itertools.count(1)
        for run in itertools.product("Ġ" + letters, *[letters] * length)  # Ġ is a space
    )
    words = list(itertools.islice(runs, size - len(alphabet) - len(_SPECIAL)))
    ordinary = [*alphabet, *words]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([*ordinary, *_SPECIAL])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(ordinary) + [gguf.TokenType.CONTROL] * len(_SPECIAL))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(len(ordinary))
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)
