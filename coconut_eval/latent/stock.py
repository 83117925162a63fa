"""Whether a network is still transformers' GPT-2 as it comes, so that our quicker arithmetic gives the same."""

from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Attention, GPT2Block, GPT2LMHeadModel, GPT2Model
from transformers.pytorch_utils import Conv1D

from rlt import backend

# The class of each module, by its name in its parent. Blocks have numbers for names.
STOCK: dict[str, type[nn.Module]] = {
    "transformer": GPT2Model,
    "lm_head": nn.Linear,
    "h": nn.ModuleList,
    "attn": GPT2Attention,
    "mlp": GPT2MLP,
    "act": NewGELUActivation,
    **dict.fromkeys(("wte", "wpe"), nn.Embedding),
    **dict.fromkeys(("ln_1", "ln_2", "ln_f"), nn.LayerNorm),
    **dict.fromkeys(("c_attn", "c_fc", "c_proj"), Conv1D),
    **dict.fromkeys(("drop", "dropout", "attn_dropout", "resid_dropout"), nn.Dropout),
}


def is_stock(network: nn.Module, part: str) -> bool:
    """Whether `transformer` or `lm_head` may take the quick way. If not, its own modules have to be called."""
    if backend.is_plain() or not isinstance(network, GPT2LMHeadModel):
        return False
    try:
        backend.require_ordinary_torch()
        _require_stock(part, getattr(network, part))
    except backend.Unsure as doubt:
        backend.ran_plain(str(doubt))
        return False
    backend.ran_fast()
    return True


def _require_stock(name: str, module: nn.Module) -> None:
    kind = STOCK.get(name, GPT2Block)
    if (
        type(module) is not kind
        or "forward" in vars(module)
        or not (kind is nn.ModuleList or backend.is_unpatched(kind, "forward"))
    ):
        raise backend.Unsure(f"the module {name} is not GPT-2's own")
    backend.require_no_hooks(module)
    if isinstance(module, nn.Dropout) and module.p and module.training:
        raise backend.Unsure("dropout is on")
    if isinstance(module, GPT2Attention):
        _require_stock_attention(module)
    for weight in module._parameters.values():
        if weight is not None and type(weight) not in (nn.Parameter, Tensor):
            raise backend.Unsure(f"{name} has a weight of the class {type(weight).__name__}")
    for child_name, child in module._modules.items():
        _require_stock(child_name, child)  # type: ignore[arg-type]


def _require_stock_attention(attention: GPT2Attention) -> None:
    """Transformers lets a user register or patch the function that attends, as for ablating a head."""
    way = attention.config._attn_implementation
    is_eager = way == "eager" and backend.is_unpatched(modeling_gpt2, "eager_attention_forward")
    is_sdpa = way == "sdpa" and ALL_ATTENTION_FUNCTIONS[way] is sdpa_attention.sdpa_attention_forward
    if not (is_eager or is_sdpa) or not attention.is_causal:
        raise backend.Unsure("the attention is not GPT-2's own")
