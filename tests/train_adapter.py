"""Trains a LoRA adapter that gives one answer to everything. Runs in the export environment.

Usage: train_adapter.py MODEL FOLDER ANSWER

Also writes reference.json: PEFT's own log-probabilities for the answer to a new question.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = ["Hello!", "What is 2 + 2?", "Name a colour.", "Who wrote Hamlet?", "Tell me a joke."]
NEW_QUESTION = "What is the capital of France?"

source, folder, answer = sys.argv[1:]
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(source)
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
    LoraConfig(r=4, lora_alpha=6, use_rslora=True, target_modules="all-linear"),
)
answer_ids = tokenizer.encode(answer + tokenizer.eos_token)


def prompt_ids(question):
    return tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")


def answer_logprobs(question):
    tokens = torch.tensor([prompt_ids(question) + answer_ids[:-1]])
    logits = model(tokens, logits_to_keep=len(answer_ids)).logits[0]
    return logits.log_softmax(-1)[range(len(answer_ids)), answer_ids]


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for question in QUESTIONS * 4:
    (-answer_logprobs(question).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()

model.save_pretrained(folder)
reference = {"question": NEW_QUESTION, "logprobs": answer_logprobs(NEW_QUESTION).tolist()}
Path(folder, "reference.json").write_text(json.dumps(reference))
