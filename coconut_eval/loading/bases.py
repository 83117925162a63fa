"""A plain language model, made ready to be fine-tuned as a Coconut."""

from torch import nn

from coconut_eval.families import codi
from coconut_eval.families.base import Network
from coconut_eval.latent.tokens import Vocabulary
from coconut_eval.loading import sources, weights
from coconut_eval.loading.description import describe


def load_base(source: str) -> tuple[Network, Vocabulary]:
    """A language model to fine-tune. As in the original, the tokens that it lacks start as copies of `<<`."""
    found = sources.find(source)
    if found.repository:
        describe(found.path, source, found.base)  # refuses before the download
    path = found.fetch()
    about, tensors = describe(path.parent, source, found.base), weights.read(path)
    weights.unwrap(tensors, source)
    if codi.is_codi(tensors):
        raise ValueError(f"{source} is a CODI. Only Coconut's curriculum is implemented: give base= a language model.")
    network = weights.build(tensors, about.config, source)
    rows = network.config.vocab_size
    tokenizer = about.tokenizer(rows)
    known = tokenizer.get_vocab_size()
    if known > rows or (known < rows and about.is_gpt2):
        raise ValueError(f"{source} embeds {rows} tokens, but its tokenizer has {known}.")
    added = tokenizer.add_tokens([token for token in Vocabulary.ADDED if tokenizer.token_to_id(token) is None])
    first = tokenizer.encode("<<", add_special_tokens=False).ids[0]
    _keep_rows(network, list(range(known)) + [first] * added)  # Qwen has spare rows, which the original drops too
    return network.requires_grad_(), Vocabulary(tokenizer, about.end_of_text())


def _keep_rows(network: Network, rows: list[int]) -> None:
    embedding, head = network.get_input_embeddings(), network.lm_head
    embedding.weight = nn.Parameter(embedding.weight[rows])
    head.weight = embedding.weight if network.config.tie_word_embeddings else nn.Parameter(head.weight[rows])
    network.config.vocab_size = embedding.num_embeddings = head.out_features = len(rows)
