"""Exports an EAGLE3 head of random weights for a model. Runs in the export environment.

Usage: random_eagle_head.py MODEL_FOLDER HEAD_FOLDER
"""

import shutil
import sys
from pathlib import Path

import torch
from optimum.exporters.openvino import export_from_model
from optimum.exporters.openvino.model_patcher import LlamaEagle3ForCausalLM
from transformers import AutoConfig, AutoTokenizer

model_folder, head_folder = map(Path, sys.argv[1:])
torch.manual_seed(0)
config = AutoConfig.from_pretrained(model_folder)
config.architectures = ["LlamaForCausalLMEagle3"]
config.num_hidden_layers = 1
config.draft_vocab_size = 32
head = LlamaEagle3ForCausalLM(config).float().eval()
# Each of its tokens stands for this one, so that even a random head is sometimes right.
(token,) = AutoTokenizer.from_pretrained(model_folder).encode(" red")
head.model.d2t = token - torch.arange(config.draft_vocab_size)
head.__module__ = "transformers"  # by which the exporter tells a model's library
export_from_model(head, head_folder, task="text-generation-with-past")
for file in model_folder.glob("*tokenizer*"):
    shutil.copy(file, head_folder)
