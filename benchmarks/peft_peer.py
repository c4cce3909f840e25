"""The paper's recipe on transformers and PEFT: the peer for speed, and the reference for tests."""

from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from lifemem_local.config.settings import AdapterSettings
from lifemem_local.core.types import Lora
from lifemem_local.training.examples import Example, WaveTrainingSet
from lifemem_local.training.personal_adapter import PROJECTIONS, WEIGHT_DECAY


class PeftTrainer:
    """`tuned` sorts examples by length into batches, and computes logits only at reply tokens."""

    def __init__(
        self, directory: Path, adapter: AdapterSettings, dtype: torch.dtype, tuned: bool = False
    ) -> None:
        config = LoraConfig(
            r=adapter.rank, lora_alpha=adapter.alpha, target_modules=list(PROJECTIONS)
        )
        logging.disable_progress_bar()
        base = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)
        self.model = get_peft_model(base, config).get_base_model()
        self._adapter, self._dtype, self._tuned = adapter, dtype, tuned
        modules = [item for item in self.model.named_modules() if hasattr(item[1], "lora_A")]
        self.a = {name: module.lora_A["default"].weight for name, module in modules}
        self.b = {name: module.lora_B["default"].weight for name, module in modules}

    def load(self, lora: Lora) -> None:
        for weights, arrays in ((self.a, lora.a), (self.b, lora.b)):
            for name, weight in weights.items():
                weight.data = torch.tensor(arrays[name])

    def update(self, start: Lora, training_set: WaveTrainingSet) -> Lora:
        self.load(start)
        adapter, weights = self._adapter, [*self.a.values(), *self.b.values()]
        previous = [weight.detach().clone() for weight in weights]
        optimiser = torch.optim.AdamW(
            weights, adapter.learning_rate, weight_decay=WEIGHT_DECAY, fused=True
        )
        for batch in self._batches(training_set):
            drift = sum((w - p).square().sum() for w, p in zip(weights, previous, strict=True))
            (self.loss(batch) + adapter.stability * drift).backward()
            torch.nn.utils.clip_grad_norm_(weights, adapter.clip)
            optimiser.step()
            optimiser.zero_grad()
        a, b = ({name: w.detach().numpy() for name, w in half.items()} for half in (self.a, self.b))
        return Lora(a, b, start.scale)

    def loss(self, batch: Sequence[Example]) -> Tensor:
        def padded(rows: list[Sequence[float]], filler: int = 0) -> Tensor:
            return pad_sequence(list(map(torch.tensor, rows)), True, filler)

        inputs = {
            "input_ids": padded([e.input_tokens for e in batch]),
            "attention_mask": padded([[1] * len(e.input_tokens) for e in batch]),
            "use_cache": False,
        }
        labels = padded([(-100,) * (len(e.prompt) - 1) + e.reply for e in batch], -100)
        weights = torch.tensor([[e.weight / len(e.reply)] for e in batch]).expand_as(labels)
        replies = labels >= 0
        with torch.autocast("cpu", enabled=self._dtype == torch.bfloat16):
            if self._tuned:
                states = self.model.model(**inputs).last_hidden_state
                logits = self.model.lm_head(states[replies])
                labels, weights = labels[replies], weights[replies]
            else:
                logits = self.model(**inputs).logits.flatten(0, 1)
        losses = functional.cross_entropy(logits.float(), labels.flatten(), reduction="none")
        return losses @ weights.flatten() / len(batch)

    def _batches(self, training_set: WaveTrainingSet) -> list[list[Example]]:
        if not self._tuned:
            return list(training_set.iterate_batches(self._adapter))
        ordered, size = (
            sorted(training_set.examples, key=lambda e: len(e.input_tokens)),
            self._adapter.batch,
        )
        epoch = [ordered[index : index + size] for index in range(0, len(ordered), size)]
        return epoch * self._adapter.epochs
