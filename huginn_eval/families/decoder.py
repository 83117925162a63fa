"""Any transformers decoder as a loop over its layers, optionally with damped repeats of the middle ones.

Nothing here knows an architecture. The model's own forward pass runs with its layers stubbed out, which
yields each layer's arguments (masks, rotations) and applies the model's own final norm and head. We then
call the real layers one at a time. On construction the result is compared with the model's own logits.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.activations import NewGELUActivation
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from huginn_eval.depth.layers import Hidden, wide_linear
from huginn_eval.loading.sources import Source
from huginn_eval.settings import DampedLoop
from rlt.engine.looped import Activation, Channel, Inputs, Logits, Looped, Vectors
from rlt.engine.rollouts import Rollout, tensors_in
from rlt.runs.memory import require_room_to_load

MIDDLE_LAYERS = 4  # looped by default
SHAPES_KEPT = 8  # of a batch, with their masks and rotations
STREAM = Channel("carried", axes="batch positions width")
# The names that transformers gives to the projection that joins a layer's heads, and to its MLP.
JOINING = re.compile(r"(.*\.)?\w*att\w*\.(o_proj|c_proj|out_proj|dense)")
FEED_FORWARD = re.compile(r"mlp|feed_forward|ffn")


class Stream(NamedTuple):
    residual: Hidden
    bypass: Hidden | None  # within a repeat: the residual that entered it


class Decoder(Looped):
    """A step is one layer. Looped layers g run K times, as x <- (1 - 1/K) x + g(x) / K."""

    channels: Mapping[str, Channel] = {"residual": STREAM}
    step_name = "layer"

    def __init__(self, model: Any, loop: DampedLoop | None = None) -> None:
        self.model = self.module = model.requires_grad_(False).eval()
        self.max_tokens = _context(model.config)
        self.layers = _find_layers(model, model.config.get_text_config().num_hidden_layers)
        self.activations: dict[str, Activation] = _activations(self.layers, model.config.get_text_config())
        self._extra_outputs: tuple[None, ...] | None = None  # of a layer that returns a tuple
        self._arguments = lru_cache(SHAPES_KEPT)(self._arguments_for)
        self._packed: tuple[Tensor, int] | None = None  # as given to `at_positions`
        self._plan(DampedLoop())
        self._check_against_own_logits()
        if "mlp" in self.activations and not self._gives_positions(self.activations["mlp"].modules):
            del self.activations["mlp"]
        self._plan(loop or DampedLoop())

    def start(self, inputs: Inputs, seeds: Sequence[int]) -> Stream:
        self._arguments.cache_clear()  # the model's rotations or masks may have been edited since
        return Stream(self._calls(inputs)[0][0], None)

    def steps(self, inputs: Inputs) -> int:
        return len(self.order)

    def step(self, state: Stream, inputs: Inputs, k: int) -> Stream:
        x, bypass = state
        layer = self.order[k]
        if layer in self.looped[:1]:
            bypass = x
        args, kwargs = self._layer_arguments(inputs, layer)
        output = self.layers[layer](x, *args, **kwargs)
        x = output if self._extra_outputs is None else output[0]
        if layer in self.looped[-1:]:
            assert bypass is not None
            x, bypass = torch.lerp(bypass, x, 1 / self.repeats), None
        return Stream(x, bypass)

    def readout(self, state: Stream, inputs: Inputs) -> Logits:
        return self.unembed(state.residual[:, -1])

    def unembed(self, vectors: Vectors) -> Logits:
        unread = torch.zeros(len(vectors), 1, dtype=torch.long, device=vectors.device)
        with self._stubbed(lambda *_: vectors[:, None]):
            return self._last_logits(unread)

    def token_directions(self, tokens: Int[Tensor, " batch"], vectors: Vectors) -> Vectors:
        return self.model.get_output_embeddings().weight[tokens]

    def at_positions(self, positions: Int[Tensor, " batch"], length: int) -> Looped:
        packed = copy.copy(self)
        packed._packed = positions, length
        return packed

    def state_label(self, steps: int) -> str:
        return self.labels[steps - 1]

    def layer_label(self, step: int, layer: int) -> str:
        return self.labels[step]

    def _layer_arguments(self, inputs: Inputs, layer: int) -> tuple[tuple, dict]:
        if self._packed is None:
            return self._arguments(inputs.shape, inputs.device)[layer]
        positions, length = self._packed

        def of_tokens(argument: Tensor) -> Tensor | None:
            if argument.ndim == 4:  # a mask
                return None
            return argument[0, positions, None] if argument.shape[:2] == (1, length) else argument

        return tree_map_only(Tensor, of_tokens, self._arguments(torch.Size([1, length]), inputs.device)[layer])

    def _calls(self, inputs: Inputs) -> list[tuple[Tensor, tuple, dict]]:
        """What the model's own forward pass gives to each layer, if no layer does anything."""
        calls = []

        def record(hidden: Tensor, args: tuple, kwargs: dict) -> Tensor:
            calls.append((hidden, args, kwargs))
            return hidden

        with self._stubbed(record):
            self.model.base_model(input_ids=inputs, use_cache=False)
        return calls

    def _arguments_for(self, shape: torch.Size, device: torch.device) -> list[tuple[tuple, dict]]:
        """They are found without the tokens, which so reach the layers by the residual alone."""
        return [(args, kwargs) for _, args, kwargs in self._calls(torch.ones(shape, dtype=torch.long, device=device))]

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        """A loop of ours is not in the model's forward pass, so its last layer's hook adds the other repeats."""
        if self.repeats == 1:
            return self._last_logits(inputs)
        entering, calls = [], {}

        def note(layer: nn.Module, args: tuple, kwargs: dict) -> None:
            calls[layer] = args[1:], kwargs
            entering.append(args[0])

        def repeat(_layer: nn.Module, _args: tuple, output: Any) -> Any:
            x = entering[0]
            for _ in range(self.repeats):
                through = x
                for layer, (args, kwargs) in calls.items():
                    through = layer.forward(through, *args, **kwargs)
                    through = through if self._extra_outputs is None else through[0]
                x = torch.lerp(x, through, 1 / self.repeats)
            return x if self._extra_outputs is None else (x, *output[1:])

        with ExitStack() as hooks:
            for index in self.looped:
                hooks.enter_context(self.layers[index].register_forward_pre_hook(note, with_kwargs=True))
            hooks.enter_context(self.layers[self.looped[-1]].register_forward_hook(repeat))
            return self._last_logits(inputs)

    def _last_logits(self, input_ids: Inputs) -> Logits:
        head = self.model.get_output_embeddings()
        head.forward = lambda x: wide_linear(x[:, -1:], head.weight, head.bias)
        try:
            return self.model(input_ids=input_ids, use_cache=False).logits[:, 0].float()
        finally:
            del head.forward

    def _plan(self, loop: DampedLoop) -> None:
        count = len(self.layers)
        self.repeats, self.looped = loop.repeats, _looped_layers(loop, count)
        plan = [
            *((layer, "") for layer in range(self.looped.start)),
            *((layer, f"repeat.{k}.") for k in range(loop.repeats) for layer in self.looped),
            *((layer, "") for layer in range(self.looped.stop, count)),
        ]
        self.order = [layer for layer, _ in plan]
        self.labels = [f"{prefix}layer.{layer}" for layer, prefix in plan]
        self.channels = {"residual": STREAM, "bypass": STREAM} if self.looped else Decoder.channels

    @contextmanager
    def _stubbed(self, stand_in: Callable[[Tensor, tuple, dict], Tensor]) -> Iterator[None]:
        def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(hidden_states, args, kwargs)
            return hidden if self._extra_outputs is None else (hidden, *self._extra_outputs)

        for layer in self.layers:
            layer.forward = forward
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward

    def _gives_positions(self, modules: Sequence[nn.Module]) -> bool:
        """Llama 4's experts give all tokens as one list, in which a site's positions would pick features."""
        ids, outputs = torch.tensor([[1, 2, 3]], device=self.device), []
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(lambda _module, _args, one: outputs.append(one)))
            self.model.base_model(input_ids=ids, use_cache=False)
        return all(tensors_in(output)[0].shape[:-1] == ids.shape for output in outputs)

    def _check_against_own_logits(self) -> None:
        ids = torch.tensor([[1, 2, 3], [1, 2, 4]], device=self.device)
        outputs: list[Any] = []
        with self.layers[0].register_forward_hook(lambda _layer, _args, output: outputs.append(output)):
            logits = self.model(input_ids=ids, use_cache=False).logits.float()
        own = logits[:, -1]
        rounding = max(1e-4, 4 * torch.finfo(self.dtype).eps) * own.abs().max()
        if not (logits[0, :-1] - logits[1, :-1]).abs().max() <= rounding:
            raise ValueError(f"{type(self.model).__name__} is no causal decoder: a token sees later ones")
        if not isinstance(outputs[0], Tensor):
            self._extra_outputs = (None,) * (len(outputs[0]) - 1)
        ours = Rollout(self, ids).logits()
        if not (ours - own).abs().max() <= rounding:
            raise ValueError(
                f"{type(self.model).__name__} is not one residual stream through a row of layers: "
                "run layer by layer, it does not give its own logits"
            )


def inspect(source: Source, loop: DampedLoop, dtype: torch.dtype, device: torch.device) -> int | None:
    """The model's context in tokens, once its config says that it is a decoder, and that it fits."""
    model_type = source.read_json("config.json").get("model_type")
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ValueError(
            f"{source.name} has model_type {model_type!r}, which is neither a looped family of ours nor a decoder that "
            "transformers implements; code that comes with a checkpoint is never run"
        )
    config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    layers = _find_layers(skeleton, config.get_text_config().num_hidden_layers)
    if {getattr(module, "is_causal", None) for module in layers.modules()} - {None} == {False}:
        raise ValueError(f"{type(skeleton).__name__} is no causal decoder: a token sees later ones")
    _looped_layers(loop, config.get_text_config().num_hidden_layers)
    require_room_to_load(source.name, skeleton, dtype, device)
    if not source.hub_id:
        source.fetch()
    return _context(config)


@torch.inference_mode(False)  # a lens needs weights that a gradient can pass
def load(source: Source, loop: DampedLoop, dtype: torch.dtype, device: torch.device) -> Decoder:
    """Only safetensors are read."""
    inspect(source, loop, dtype, device)
    source.fetch()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, with the missing ones
        )
    except SafetensorError as error:
        raise ValueError(f"a weight file of {source.name} is cut short or not safetensors: {error}") from error
    model, report = loaded
    # transformers fills such tensors with random values and only warns.
    if faulty := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ValueError(f"{len(faulty)} tensors of {source.name} are missing or misshapen, first {faulty[0]}")
    if dtype == torch.float32:
        _use_torchs_gelu(model)
    return Decoder(model.to(device), loop)


def _use_torchs_gelu(model: nn.Module) -> None:
    """GPT-2's activation is torch's `GELU("tanh")`, which transformers spells out in eight operations."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU("tanh"))


def _activations(layers: nn.ModuleList, config: Any) -> dict[str, Activation]:
    """Those for which every layer has exactly one module of a known name."""

    def modules(pattern: re.Pattern) -> list[nn.Module]:
        found = [[one for name, one in layer.named_modules() if pattern.fullmatch(name)] for layer in layers]
        return [one[0] for one in found] if all(len(one) == 1 for one in found) else []

    heads = getattr(config, "num_attention_heads", None)
    attention = Activation(modules(JOINING), "input", axes="batch positions (heads width)", heads=heads)
    mlp = Activation(modules(FEED_FORWARD), axes="batch positions width")
    return {name: one for name, one in (("attention", attention), ("mlp", mlp)) if one.modules}


def _context(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _looped_layers(loop: DampedLoop, count: int) -> range:
    first = max(0, (count - MIDDLE_LAYERS) // 2)
    first, last = loop.layers or (first, min(first + MIDDLE_LAYERS, count) - 1)
    if last >= count:
        raise ValueError(f"loop.layers=[{first},{last}] does not exist: the layers are 0 to {count - 1}")
    return range(first, last + 1) if loop.layers or loop.repeats > 1 else range(0)


def _find_layers(model: nn.Module, count: int) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise ValueError(
        f"{type(model).__name__} is not a plain decoder: its config counts {count} layers, but it does not hold them "
        "in one row, as when a model reuses its layers in a loop of its own"
    )
