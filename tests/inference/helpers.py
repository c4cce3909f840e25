"""Random adapters and prompts, with transformers as the reference implementation."""

import json
from functools import cache

import numpy as np
import psutil

from lifemem_local.core.types import Lora
from lifemem_local.inference.server import Prompt, Request
from lifemem_local.models.tensor_layout import parse_layer_index
from lifemem_local.models.weights import load_weights
from lifemem_local.prompts import ChatTokenizer, format_system_prompt

ADAPTED = ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj")
QUESTIONS = (
    ("Are you married?\nA. Yes\nB. No", 2),
    ("How is your health in general?\nA. Good\nB. Fair\nC. Poor", 3),
    ("How is your health in general?\nA. Good\nB. Fair\nC. Very poor\nD. Other", 4),
    ("Are you in a union?\nA. Yes\nB. No", 2),
)


def make_random_lora(model, seed=0, answer_only=False, first_layer=0, rank=4):
    """The values are exact in float16, so an adapter file stores them without loss."""
    rng = np.random.default_rng(seed)
    shapes = {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in load_weights(model).items()
        if name.endswith(tuple(f"{part}.weight" for part in ADAPTED))
        and parse_layer_index(name) >= first_layer
    }

    def draw(*shape):
        return rng.normal(0, 0.12, shape).astype(np.float16).astype(np.float32)

    a = {name: draw(rank, inputs) for name, (_, inputs) in shapes.items()}
    b = {name: draw(outputs, rank) for name, (outputs, _) in shapes.items()}
    return Lora(a, b, 2.0, answer_only)


def make_prompts(model, profile="You are a woman.", questions=QUESTIONS):
    chat = ChatTokenizer(model)
    return [
        Prompt(chat.encode_prompt(format_system_prompt(profile), text), count)
        for text, count in questions
    ]


def predict_served(server, prompts, adapter=None):
    """Return all prompts' option probabilities, concatenated."""
    (predictions,) = server.predict_option_probabilities([Request(prompts, adapter)])
    return np.concatenate([prediction.probabilities for prediction in predictions])


def compute_option_probabilities(model, prompts, logits_after):
    """Like `predict_served`, with logits from `logits_after(tokens)`."""
    letters = list(ChatTokenizer(model).letters)
    weights = [np.exp(logits_after(p.tokens)[letters[: p.option_count]]) for p in prompts]
    return np.concatenate([row / row.sum() for row in weights])


@cache
def load_reference_model(directory):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(directory, dtype="float32").eval()


def compute_reference_logits(directory, tokens, lora=None, answer_tokens=1):
    import torch

    def add_update(name):
        update = torch.from_numpy(lora.scale * lora.b[name] @ lora.a[name])
        rows = slice(-answer_tokens if lora.answer_only else 0, None)

        def hook(module, inputs, output):
            output[:, rows] += inputs[0][:, rows] @ update.T

        return reference_model.get_submodule(name).register_forward_hook(hook)

    reference_model = load_reference_model(directory)
    hooks = [add_update(name) for name in (lora.a if lora else ())]
    with torch.no_grad():
        logits = reference_model(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()
    for hook in hooks:
        hook.remove()
    return logits


def predict_reference(model, prompts, lora=None, directory=None):
    directory = directory or model.path
    return compute_option_probabilities(
        model, prompts, lambda tokens: compute_reference_logits(directory, tokens, lora)
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def list_workers():
    """List this process's running llama.cpp workers, oldest first."""
    running = (p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE)
    actual = [p for p in running if "lifemem_local.inference.worker" in p.cmdline()]
    return sorted(actual, key=psutil.Process.create_time)
