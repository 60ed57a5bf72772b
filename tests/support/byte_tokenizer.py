"""A tokenizer for the made-up models, with which grammars work."""

import tokenizers
import transformers


def write_tokenizer(folder, size):
    """A token for each byte, an end token, and fillers up to the model's vocabulary."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    pieces += [f"<{n}>" for n in range(len(pieces), size)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
