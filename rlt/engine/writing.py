"""Carry out one write on the tensors of a site."""

from collections.abc import Sequence

from torch import Tensor

from rlt.causal.controls import matched_noise
from rlt.engine.arms import Noise, Site, Write
from rlt.engine.layouts import Layout, Picks, put, take
from rlt.engine.looped import Looped


def layout_of(model: Looped, name: str) -> Layout:
    if layout := model.channels.get(name) or model.activations.get(name):
        return layout
    activations = f", and the activations {', '.join(model.activations)}" if model.activations else ""
    raise ValueError(f"the model has no channel {name!r}; it has {', '.join(model.channels)}{activations}")


def picks_of(model: Looped, site: Site, tensors: Sequence[Tensor]) -> dict[int, Picks]:
    narrowing = dict(site.narrowing)
    if site.name in model.activations:
        narrowing.pop("layers", None)  # each layer has a module, and a tensor, of its own
    return layout_of(model, site.name).picks(tensors, narrowing, site.name)


def written(
    model: Looped, tensors: Sequence[Tensor], write: Write, given: Sequence[Tensor] | None, seeds: Sequence[int]
) -> list[Tensor]:
    """The tensors after the write. `given` holds the source's, unless that follows from the site's own value."""
    site, changed = write.site, list(tensors)
    picked = picks_of(model, site, tensors)
    if given is not None and len(given) not in (1, len(picked)):
        raise ValueError(f"{site.name} has {len(picked)} tensors there, and its source has {len(given)}")
    for order, (number, picks) in enumerate(picked.items()):
        own = source = take(tensors[number], picks)
        if given is not None:
            source = _fitted(given[order % len(given)], own, write)
        elif isinstance(write.source, Noise):
            which = site.layers[0] if site.layers and site.name in model.activations else number
            source = matched_noise(own, seeds, write.source.seed, *write.source.address_of(site.name, which))
        changed[number] = put(tensors[number], picks, write.apply(own, source))
    return changed


def aligns(model: Looped, write: Write) -> bool:
    """Whether a write means something when the donor's prompt has another length."""
    site = write.site
    if write.source != "donor" or write.operation == "scale" or not layout_of(model, site.name).has("positions"):
        return True
    is_cache = site.name in model.with_role("appended")  # its keys may hold their positions
    return not is_cache and site.positions is not None and max(site.positions) < 0


def _fitted(source: Tensor, own: Tensor, write: Write) -> Tensor:
    """The source in the site's shape. Only a number, one vector, or a given tensor's axes of size 1 are spread."""
    if isinstance(write.source, str) and source.ndim:
        fits = source.shape[1:] == own.shape[1:] and (write.source == "mean" or len(source) == len(own))
    else:
        sizes = zip(reversed(source.shape), reversed(own.shape), strict=False)
        fits = source.ndim in (0, 1, own.ndim) and all(size in (1, wanted) for size, wanted in sizes)
    if not fits:
        shapes = f"the shape {list(own.shape)} there, and its source has {list(source.shape)}"
        raise ValueError(f"{write.site.name} has {shapes}")
    return source.to(own).expand_as(own)
