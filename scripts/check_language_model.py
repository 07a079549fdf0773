"""Compare `runtime tokenize`, `eval`, `generate` and `train` with transformers on SmolLM2-135M, in f32 on the CPU.

Usage: check_language_model.py [--runtime PATH]
It needs torch and transformers, and exits with 1 if any check fails. Its text is Python's own language reference.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

BASE = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = f"{BASE}-Instruct"
BOUND = 1e-4
IGNORED = -100
SEQ_LEN = 256
PROMPT = "The three most important things to know about weaving are"
AWKWARD = "  Naïve café, 东京 and 🧵!\n\n\tx = 1234567  <|endoftext|> it's  \n"
CONVERSATIONS = [
    ["What is a loom?", "A frame for weaving.", "And the warp?", "The threads that run along it. "],
    ["Say yes.", "Yes"],
    [" 东京? ", "\nTokyo 🗼"],
]
# The model's template does not mark the assistant's text. This one renders the same text, and does.
MARKED_TEMPLATE = (
    "{{ '<|im_start|>system\\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\\n' }}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
)

# Whether a check passed, and what it found.
Finding = tuple[bool, str]
# A sequence's ids, and the label of each.
Example = tuple[list[int], list[int]]


@dataclass
class Runtime:
    """The command, and the folder that it runs in."""

    path: str
    folder: Path

    def run(self, *arguments: str) -> str:
        command = [self.path, *arguments, *([] if arguments[0] == "tokenize" else ["--device", "cpu"])]
        return subprocess.run(command, check=True, cwd=self.folder, stdout=subprocess.PIPE, text=True).stdout

    def evaluate(self, model: str, data: str, *flags: str) -> tuple[float, int]:
        result = json.loads(self.run("eval", "--model", model, "--data", data, "--json", *flags))
        return result["loss"], result["tokens"]

    def put(self, name: str, text: str) -> str:
        (self.folder / name).write_text(text, encoding="utf-8")
        return name


def load(source: str) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), AutoTokenizer.from_pretrained(source)


def document_ids(tokenizer: Any, text: str) -> list[int]:
    return [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id]


def cut(ids: list[int]) -> list[Example]:
    """Cuts one document into sequences. The label of a sequence's last token is the next sequence's first token."""
    inputs, labels = ids[:-1], ids[1:]
    return [(inputs[at : at + SEQ_LEN], labels[at : at + SEQ_LEN]) for at in range(0, len(inputs), SEQ_LEN)]


def compare_loss(name: str, ours: tuple[float, int], model: Any, examples: list[Example]) -> Finding:
    total = 0.0
    for ids, labels in examples:
        logits = model(torch.tensor([ids])).logits[0].double()
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum").item()
    count = sum(label != IGNORED for _, labels in examples for label in labels)
    loss, tokens = ours
    error = abs(loss - total / count)
    text = f"{name}: loss {loss:.6f} over {tokens} targets, {error:.1e} from transformers' over {count}"
    return error <= BOUND and tokens == count, text


def check_base(runtime: Runtime, held_out: str) -> Iterator[Finding]:
    model, tokenizer = load(BASE)
    texts = [AWKWARD, "".join(topics.values())]
    files = [runtime.put(f"{index}.txt", text) for index, text in enumerate(texts)]
    runtime.run("tokenize", "--model", BASE, "--data", *files, "--out", "ids")
    ours = memoryview((runtime.folder / "ids.bin").read_bytes()).cast("H").tolist()
    # For this model, transformers 5's AutoTokenizer leaves out a step of tokenizer.json that splits off digits.
    as_saved = PreTrainedTokenizerFast.from_pretrained(BASE)
    theirs = [token for text in texts for token in document_ids(as_saved, text)]
    rebuilt = sum(len(document_ids(tokenizer, text)) for text in texts)
    yield ours == theirs, f"tokenize: {len(ours)} ids; {len(theirs)} by tokenizer.json, {rebuilt} by AutoTokenizer"

    loss = runtime.evaluate(BASE, runtime.put("held.txt", held_out), "--seq-len", str(SEQ_LEN))
    yield compare_loss("eval", loss, model, cut(document_ids(tokenizer, held_out)))

    prompt = tokenizer(PROMPT, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]
    written = runtime.run("generate", "--model", BASE, "--prompt", PROMPT, "--max-tokens", "30")
    new_tokens = len(expected) - prompt.input_ids.shape[1]
    yield written == tokenizer.decode(expected) + "\n", f"generate: {new_tokens} tokens, {written!r}"


def check_chat(runtime: Runtime) -> Iterator[Finding]:
    """Checks chat templates and loss masks: a wrong mask changes the count of targets, and a wrong token the loss."""
    model, tokenizer = load(INSTRUCT)
    lines = []
    examples = []
    for contents in CONVERSATIONS:
        messages = [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(contents)]
        lines.append(json.dumps({"messages": messages}))
        ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        marked = tokenizer.apply_chat_template(
            messages, chat_template=MARKED_TEMPLATE, return_dict=True, return_assistant_tokens_mask=True
        )
        assert marked["input_ids"] == ids
        labels = [token if counts else IGNORED for token, counts in zip(ids, marked["assistant_masks"], strict=True)]
        examples.append((ids[:-1], labels[1:]))
    data = runtime.put("chat.jsonl", "\n".join(lines))
    yield compare_loss("chat, the model's template", runtime.evaluate(INSTRUCT, data), model, examples)
    loss = runtime.evaluate(INSTRUCT, data, "--chat-template", runtime.put("marked.jinja", MARKED_TEMPLATE))
    yield compare_loss("chat, a template with marks", loss, model, examples)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    written = runtime.run(
        "generate", "--model", INSTRUCT, "--chat", "--prompt", question[0]["content"], "--max-tokens=30"
    )
    yield written == tokenizer.decode(answer, skip_special_tokens=True) + "\n", f"generate --chat: {written!r}"


def check_training(runtime: Runtime, notes: str, held_out: str) -> Iterator[Finding]:
    """Runs the README's command with held-out data, which does not affect training, and then checks the export."""
    data = ["--data", runtime.put("notes.txt", notes), "--eval-data", runtime.put("held.txt", held_out)]
    print(runtime.run("train", "--model", BASE, *data, "--save", "out"), end="")
    with (runtime.folder / "out" / "eval.csv").open() as file:
        before, *_, after = (float(row["loss"]) for row in csv.DictReader(file))
    yield after < before, f"train: the held-out loss goes from {before:.4f} to {after:.4f}"
    model, tokenizer = load(str(runtime.folder / "out"))
    loss = runtime.evaluate("out", "held.txt", "--seq-len", str(SEQ_LEN))
    yield abs(loss[0] - after) <= BOUND, f"export: {abs(loss[0] - after):.1e} from the run's last held-out loss"
    yield compare_loss("export", loss, model, cut(document_ids(tokenizer, held_out)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", default="runtime")
    path = parser.parse_args().runtime
    torch.set_grad_enabled(False)
    text = topics["specialnames"]
    notes = text[:16_000]
    held_out = text[16_000:19_000]
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        runtime = Runtime(str(Path(path).resolve()) if "/" in path else path, Path(scratch))
        for check in check_base(runtime, held_out), check_chat(runtime), check_training(runtime, notes, held_out):
            for holds, finding in check:
                print("ok    " if holds else "FAILED", finding, flush=True)
                passed &= holds
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
