import pytest


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from transformers import AutoTokenizer

    from byte_tokenizer import write_tokenizer

    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), 260)
    return AutoTokenizer.from_pretrained(folder)
