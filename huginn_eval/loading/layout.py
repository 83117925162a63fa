"""Which released tensor holds which of a model's own, and whether some files have exactly those."""

from collections.abc import Collection

from huginn_eval.depth.model import DepthModel
from rlt.runs.tensor_files import Shapes

Layout = dict[str, dict[str, list[int]]]  # for each released name, the shape of each part, in the order of its rows

HEAD = "lm_head.weight"
REDUNDANT = {HEAD, "freqs_cis"}  # a copy of the embedding, in a model that ties the two; a table that we compute


def released_name(model: DepthModel, key: str) -> str:
    return key if key.startswith(model.UNPREFIXED) else model.PREFIX + key


def layout_of(model: DepthModel, found: Collection[str] = ()) -> Layout:
    """The released one; or that with nothing stacked, which transformers can also save, if `found` is in that."""
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    plain: Layout = {released_name(model, key): {key: shape} for key, shape in shapes.items()}
    stacked = dict(plain)
    for ending, parts in model.STACKED.items():
        for block in [key.removesuffix(parts[0]) for key in shapes if key.endswith(f".{parts[0]}")]:
            for part in parts:
                del stacked[released_name(model, block + part)]
            stacked[released_name(model, block + ending)] = {block + part: shapes[block + part] for part in parts}
    return max(stacked, plain, key=lambda layout: len(layout.keys() & set(found)))


def released_shapes(layout: Layout) -> Shapes:
    def stacked(shapes: list[list[int]]) -> list[int]:
        return [sum(shape[0] for shape in shapes), *shapes[0][1:]]

    return {name: stacked(list(parts.values())) for name, parts in layout.items()}


def check_names(model: DepthModel, found: Collection[str], source: str) -> Layout:
    layout, family = layout_of(model, found), model.architecture.FAMILY
    missing, extra = sorted(layout.keys() - set(found)), sorted(set(found) - layout.keys() - REDUNDANT)
    for part, look_alike in model.BETRAYED_BY.items():
        if sign := next((key for key in extra if part in key), None):
            raise ValueError(f"{source} looks like {family} but has {sign}, as in {look_alike}. It is not implemented.")
    faults = [f"lacks {len(missing)} of {family}'s tensors, first {missing[0]}"] if missing else []
    faults += [f"has {len(extra)} tensors that {family} does not use, first {extra[0]}"] if extra else []
    if faults:
        raise ValueError(f"{source} {', and '.join(faults)}")
    return layout


def check_shapes(model: DepthModel, found: Shapes, source: str) -> Layout:
    layout = check_names(model, found, source)
    for name, shape in released_shapes(layout).items():
        if found[name] != shape:
            raise ValueError(f"{name} of {source} has shape {found[name]}; its config says {shape}")
    return layout
