"""`python -m benchmarks.typed_lives MODEL ...`: how well each model reads a hand-made agent's life.

Each yes/no question of typed_lives.toml is scored by the words "Yes" and "No", with the profile
and all events in the prompt, no adapter and no calibration.
"""

import argparse
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from lifemem_local.config.settings import ModelSettings
from lifemem_local.core.progress import Progress
from lifemem_local.inference.process import WorkerProcess
from lifemem_local.inference.server import Server
from lifemem_local.models.language_model import load_language_model
from lifemem_local.prompts import ChatTokenizer, format_system_prompt

LIVES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["life"]
LABELS = np.array(
    [label == "yes" for life in LIVES for label in ("yes", "no") for _ in life[label]]
)


def predict_yes(name: str) -> tuple[np.ndarray, float]:
    """Return each question's probability of "Yes", and the worker's CPU seconds."""
    model = load_language_model(name, Progress())
    tokenizer = ChatTokenizer(model)
    with TemporaryDirectory() as directory:
        server = Server(model, ModelSettings(name), Path(directory), Progress())
        worker = WorkerProcess(
            {"model_path": str(server.ensure_base_file()), "max_tokens": 512}, ()
        )
        server.close()
    words = [tokenizer.encode_reply(word)[0] for word in ("Yes", "No")]
    probabilities = []
    for life in LIVES:
        system = format_system_prompt(life["profile"], life["events"])
        prompts = [
            tokenizer.encode_prompt(system, f"{question}\nAnswer Yes or No.")
            for question in life["yes"] + life["no"]
        ]
        request = {"prompts": prompts, "candidates": [words] * len(prompts)}
        scores = worker.call("score_tokens", (request | {"adapter": None, "scale": 0}).copy)
        probabilities += [yes for (yes, _), _ in scores]
    seconds = sum(psutil.Process(worker.start().pid).cpu_times()[:2])
    worker.stop()
    return np.array(probabilities), seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.typed_lives")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    print("| Model | Correct | AUC | Answers Yes | CPU seconds |\n|---|---|---|---|---|")
    for name in parser.parse_args().models:
        yes, seconds = predict_yes(name)
        auc = (np.sign(yes[LABELS, None] - yes[~LABELS]).mean() + 1) / 2
        correct = f"{((yes > 0.5) == LABELS).sum()} of {len(LABELS)}"
        print(
            f"| {name} | {correct} | {auc:.2f} | {(yes > 0.5).sum()} | {seconds:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
