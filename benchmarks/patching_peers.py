"""Patching one site in TransformerLens and in nnsight.

`prepare` runs both prompts, and gives a function from a site to what patching it does to each pair's margin.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast


class Cell(NamedTuple):
    """A layer's output at some positions, or one of its heads at all."""

    layer: int
    positions: Sequence[int] = ()
    head: int | None = None


def save_tokenizer(folder: Path, config: Any) -> None:
    """The peers load one, though they are given token numbers."""
    end = f"w{config.eos_token_id}"
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, unk_token=end))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token=end, eos_token=end).save_pretrained(folder)


def margin(logits: Tensor, answers: Tensor) -> Tensor:
    """The donor's token over the recipient's, for each pair."""
    return logits[:, -1].gather(1, answers).diff()[:, 0]


def write(value: Tensor, donor: Tensor, cell: Cell, heads: int) -> Tensor:
    """In place. Positions are written one by one, since a list of them would be sent to the device each time."""
    for position in cell.positions:
        value[:, position] = donor[:, position]
    if cell.head is not None:
        by_head = (*value.shape[:2], heads, -1)
        value.view(by_head)[:, :, cell.head] = donor.view(by_head)[:, :, cell.head]
    return value


class TransformerLens:
    NAME = "TransformerLens"

    def __init__(self, folder: str, device: str) -> None:
        from transformer_lens import TransformerBridge

        self.model = TransformerBridge.boot_transformers(folder, device=device)

    def prepare(self, recipients: Tensor, donors: Tensor, answers: Tensor, by_head: bool) -> Callable[[Cell], Tensor]:
        model, kind = self.model, "attn.o.hook_in" if by_head else "hook_out"
        names = [f"blocks.{layer}.{kind}" for layer in range(model.cfg.n_layers)]
        _, cache = model.run_with_cache(donors, names_filter=names)
        start = margin(model(recipients), answers)

        def shift(cell: Cell) -> Tensor:
            def change(value: Tensor, hook: object) -> Tensor:
                return write(value, cache[names[cell.layer]], cell, model.cfg.n_heads)

            return margin(model.run_with_hooks(recipients, fwd_hooks=[(names[cell.layer], change)]), answers) - start

        return shift


class NNsight:
    NAME = "nnsight"

    def __init__(self, folder: str, device: str) -> None:
        from nnsight import TransformersModel

        self.model = TransformersModel(folder, task="text-generation", device=device, dispatch=True)
        self.heads = self.model.config.num_attention_heads
        is_gpt2 = self.model.config.model_type == "gpt2"
        self.blocks = list(self.model.transformer.h if is_gpt2 else self.model.model.layers)
        self.joining = [block.attn.c_proj if is_gpt2 else block.self_attn.o_proj for block in self.blocks]

    def prepare(self, recipients: Tensor, donors: Tensor, answers: Tensor, by_head: bool) -> Callable[[Cell], Tensor]:
        model, cache = self.model, []

        def value(layer: int) -> Tensor:
            return self.joining[layer].input if by_head else self.blocks[layer].output

        with model.trace(input_ids=donors):
            for layer in range(len(self.blocks)):
                cache.append(value(layer))
        with model.trace(input_ids=recipients):
            start = margin(model.output.logits, answers).save()

        def shift(cell: Cell) -> Tensor:
            with model.trace(input_ids=recipients):
                write(value(cell.layer), cache[cell.layer], cell, self.heads)
                found = margin(model.output.logits, answers).save()
            return found - start

        return shift
