"""Swaps PEFT LoRA adapters in a model that is serving, with no rebuild.

python samples/lora.py [--device cuda] [ADAPTER_FOLDER ...]

The adapters must have the same base model, rank, alpha and target modules. With none, two random ones are made for
a small random model. Needs the `hf` extra and `peft`.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

import toolchain


def random_adapters(folder: Path) -> list[Path]:
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    for name in ("first", "second"):
        base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
        peft.get_peft_model(base, lora).save_pretrained(folder / name)
    return [folder / "first", folder / "second"]


def with_adapter(folder: Path, device: str) -> torch.nn.Module:
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).eval()


def adapter_weights(folder: Path) -> dict[str, torch.Tensor]:
    """PEFT saves an adapter without its name, which is `default` in the model's `state_dict`."""
    saved = load_file(folder / "adapter_model.safetensors")
    return {name.replace(".weight", ".default.weight"): x.float() for name, x in saved.items() if ".lora_" in name}


def serve(adapters: Sequence[Path], device: str, artifact: Path) -> list[float]:
    """Returns, for each adapter, how far the logits are from PEFT's own."""
    module, ids = with_adapter(adapters[0], device), torch.arange(16, device=device)[None]

    def logits(input_ids: torch.Tensor) -> torch.Tensor:
        return module(input_ids=input_ids, use_cache=False).logits

    errors = []
    with toolchain.load(toolchain.build((logits, (ids,)), artifact, replaceable=True)) as model, torch.no_grad():
        for adapter in reversed(adapters):
            weights, start = adapter_weights(adapter), time.perf_counter()
            model.load_weights(weights)  # other threads may be calling the model meanwhile
            milliseconds = 1e3 * (time.perf_counter() - start)
            errors.append(float((model(ids) - with_adapter(adapter, device)(input_ids=ids).logits).abs().max()))
            print(
                f"{adapter.name}: {len(weights)} tensors in {milliseconds:.1f} ms, {errors[-1]:.1e} from PEFT's logits"
            )
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapters", nargs="*", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        serve(options.adapters or random_adapters(Path(scratch)), options.device, Path(scratch, "model.tc"))
