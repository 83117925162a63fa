"""What the loop needs to know about the language model that a Coconut or a CODI was trained from."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

Network = Any  # one of transformers' causal language models, whose modules its annotations do not name
Config = Mapping[str, Any]  # as in a config.json


class Base:
    model_type: str
    embedding: str  # the key of the input embedding
    blocks: str  # the name of the list of blocks
    joining: str  # in a block, the module whose input is what the heads gathered
    fields: tuple[str, ...]  # all that a config may say about the arithmetic; no other field is read

    def unsupported(self, config: Config) -> str | None:
        """A mechanism that the config asks for, and that the loop would leave out."""
        raise NotImplementedError

    def skeleton(self, tensors: Mapping[str, Tensor], config: Config, name: str) -> Network:
        """The network for these tensors, with its weights on the meta device, and without dropout."""
        raise NotImplementedError

    def forward(
        self,
        network: Network,
        inputs: Float[Tensor, "batch time width"],
        cache: Any,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Float[Tensor, "batch time width"]:
        """Transformers' own pass up to the final norm, which adds the inputs to `cache`.

        The cache goes by position, since its keyword differs between releases.
        """
        raise NotImplementedError

    def blocks_of(self, network: Network) -> list[nn.Module]:
        return list(network.get_submodule(self.blocks))

    def architecture(self, network: Network) -> dict[str, Any]:
        """The config from which `skeleton` builds this network again."""
        config = network.config.to_dict()
        return {key: config[key] for key in ("model_type", *self.fields) if key in config}
