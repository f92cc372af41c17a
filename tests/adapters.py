"""LoRA adapters for tests and benchmarks: random ones in a moment, or a trained one."""

import json
import subprocess
from pathlib import Path

import numpy as np

TRAINED_ANSWER = "Purple walrus, seventeen spoons."


def random_adapter(model, folder, *, seed=0, rank=8, strength=1.0, layers=None, **peft_config):
    """A PEFT folder for the attention layers of a Llama-style `model` folder.

    At `strength` 1 it changes the model's text and leaves it readable.
    """
    config = json.loads((model / "config.json").read_text())
    hidden = config["hidden_size"]
    key_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    widths = {"q_proj": hidden, "k_proj": key_width, "v_proj": key_width, "o_proj": hidden}
    random = np.random.default_rng(seed)
    tensors = {}
    for layer in range(config["num_hidden_layers"]) if layers is None else layers:
        for module, width in widths.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            tensors[f"{name}.lora_A.weight"] = random.normal(0, hidden**-0.5, (rank, hidden))
            tensors[f"{name}.lora_B.weight"] = random.normal(0, strength / 10, (width, rank))

    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(tensors, folder / "adapter_model.safetensors")
    peft = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": [*widths]}
    (folder / "adapter_config.json").write_text(json.dumps(peft | peft_config, indent=2))
    return folder


def save_tensors(tensors, path):
    """In the safetensors format, as 32-bit floats."""
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        start = len(data)
        data += tensor.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def trained_adapter(source, folder):
    """Trains the hub model `source` with PEFT to give `TRAINED_ANSWER` to every question."""
    from ovserve.store.environment import export_python

    script = Path(__file__).with_name("train_adapter.py")
    subprocess.run([export_python(), script, source, folder, TRAINED_ANSWER], check=True)
    return folder
