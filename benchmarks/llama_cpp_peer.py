"""llama.cpp on a model of the Llama family. It needs `gguf`, and `llama-cpp-python` compiled for this processor.

The file has no tokenizer, and keeps transformers' order of the rotary rows, so it serves only for timing.
"""

import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama


def write_gguf(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, source: Path, kind: str, context: int, threads: int) -> None:
        """`source` is a file of float32, and `kind` a type of llama.cpp's, such as F32 or Q8_0."""
        path = source if kind == "F32" else source.with_name(f"{kind}.gguf")
        if path != source:
            settings = llama.llama_model_quantize_default_params()
            settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if llama.llama_model_quantize(bytes(source), bytes(path), settings):
                raise RuntimeError(f"llama.cpp could not make {kind}")
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        self._context = llama.llama_init_from_model(model, options)

    def speeds(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """Returns the tokens a second in the prompt, and after it. No token is chosen, which saves it a little time."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        return self._speed([prompt]), self._speed([prompt[:1]] * (new_tokens - 1))

    def _speed(self, calls: list[list[int]]) -> float:
        start = time.perf_counter()
        for ids in calls:
            tokens = (llama.llama_token * len(ids))(*ids)
            if llama.llama_decode(self._context, llama.llama_batch_get_one(tokens, len(ids))):
                raise RuntimeError("llama.cpp could not decode")
        return sum(map(len, calls)) / (time.perf_counter() - start)
