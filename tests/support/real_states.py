"""The LM heads of trained models, and their hidden states over prose, code and other languages."""

import inspect
import pydoc_data.topics
import textwrap

import pytest
import torch

MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", marks=pytest.mark.slow),
]
TEXTS = [
    "The old lighthouse keeper had not spoken to anyone in eleven days when the boat appeared. It"
    " came out of the fog a little after dawn, low in the water, and he watched it from the gallery"
    " with a cup of tea going cold in his hand. Nobody came to the island in November. He went down"
    " the hundred and twelve steps, put on his oilskin, and walked to the landing.",
    pydoc_data.topics.topics["objects"],
    inspect.getsource(textwrap.dedent),
    "Der alte Leuchtturmwärter hatte seit elf Tagen mit niemandem gesprochen, als das Boot"
    " auftauchte. Le vieux gardien du phare n'avait parlé à personne depuis onze jours. El viejo"
    " farero bajó los ciento doce escalones y caminó hasta el embarcadero.",
    "Старый смотритель маяка одиннадцать дней не разговаривал. 那条小船在黎明后不久从雾中驶出。",
]


@torch.no_grad()
def load(name):
    transformers = pytest.importorskip("transformers")
    with torch.device("cpu"):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except OSError as error:
            pytest.skip(f"the model cannot be downloaded: {error}")
        texts = (torch.tensor([tokenizer.encode(text)[:128]]) for text in TEXTS)
        states = torch.cat([model.base_model(ids).last_hidden_state[0] for ids in texts])
    return model.get_output_embeddings().weight.bfloat16(), states
