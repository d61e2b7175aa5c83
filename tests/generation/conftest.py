import pytest
import tokenizers
import transformers

import toolchain
from tests.frontend.architectures import small_model
from tests.program import Tc

CONTEXT = 600  # more than one chunk
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
[{{ message.role }}]{% generation %}{{ message.content | tojson }}{% endgeneration %}
{% endfor %}{% if tools is not none %}[tools]{% endif %}{% if add_generation_prompt %}[assistant]{% endif %}"""


@pytest.fixture(scope="session")
def tc():
    return Tc()


@pytest.fixture(scope="session")
def tokenizer():
    """A token is a byte, so a character may take several."""
    names = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: k for k, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session")
def eager():
    return small_model("LlamaForCausalLM", {"vocab_size": 258, "bos_token_id": 0, "eos_token_id": [1, *range(40, 50)]})


@pytest.fixture(scope="session")
def source(eager, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    eager.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture(scope="session")
def path(source, device, tmp_path_factory):
    output = tmp_path_factory.mktemp("built") / "llama.tc"
    return toolchain.build(source, output, task="generate", context=CONTEXT, batch=4, device=device)


@pytest.fixture
def model(path):
    with toolchain.load(path) as loaded:
        yield loaded
