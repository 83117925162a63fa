"""What a run records of its model, its task and its arms, so that its report can say what they are."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlt.engine.looped import Looped
from rlt.mechanism.settings import RoleArm
from rlt.options import Arm
from rlt.reporting import glossary
from rlt.reporting.opening import Described, Loop
from rlt.runs.trials import Trial
from rlt.settings import Narrowed

OURS = ("rlt", "coconut_eval", "huginn_eval", "torch", "transformers")  # whose docstrings are for programmers
FAMILIES = {
    "RLT": "a recurrent looped transformer (RLT), whose decoder runs once for each token and attends to an encoder",
    "GRU": "a GRU, a recurrent network without attention",
    "Transformer": "a transformer that feeds nothing back",
    "Huginn": "a Huginn, a transformer that repeats its middle layers and feeds the prompt into each repeat",
    "Ouro": "an Ouro, a transformer that repeats all its layers and is given the prompt only once",
}
LOOPS = {
    "tokens": "Its loop runs over tokens: each step reads the next one.",
    "slots": (
        "It thinks before it answers: each step of its loop feeds one hidden vector back in place of a word. Such a "
        "vector is called a slot, or a latent."
    ),
    "depth": "Its loop runs over depth: each step, one {step}, works on the whole prompt again.",
}


@dataclass(frozen=True)
class OwnArm(Trial):
    kind = "own_arm"
    arm: str
    meaning: str


def model(name: str, looped: Looped) -> list[Trial]:
    """A user's own class is described by the first paragraph of its docstring."""
    parameters = sum(weight.numel() for weight in looped.module.parameters())
    kind = type(looped.module).__name__
    family = FAMILIES.get(kind, f"built on the class {kind}") if _is_ours(type(looped.module)) else None
    sentences = [f"The model \u201c{name}\u201d has {parameters:,} parameters."]
    sentences += [f"It is {family}."] if family and kind != "ModuleDict" else []
    for own in dict.fromkeys([type(looped), type(looped.module)]):
        sentences += [] if _is_ours(own) else _paragraphs(own)[:1]
    sentences.append(LOOPS[looped.over].format(step=looped.step_name))
    roles: dict[str, str] = {channel: declared.role for channel, declared in looped.channels.items()}
    return [Described("The model", " ".join(sentences)), Loop(roles, looped.over, looped.step_name)]


def task(name: str, kind: type) -> Described:
    """By the docstring of its class."""
    return Described("The task", " ".join([f"The task is \u201c{name}\u201d.", *_paragraphs(kind)]))


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in OURS


def _paragraphs(kind: type) -> list[str]:
    text = re.sub(r"`([^`]*)`", "\u201c\\1\u201d", inspect.cleandoc(kind.__doc__ or ""))
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n") if paragraph]


def arm_meaning(arm: Arm | RoleArm) -> str:
    if isinstance(arm, Arm):
        names = glossary.listed([glossary.words(name) for name in arm.channels])
        verb = "is" if len(arm.channels) == 1 else "are each"
        return f"The {names}{_narrowing(arm)} {verb} replaced by {glossary.SOURCES[arm.source]}."
    changes = {
        "the state is replaced by the donor's": arm.state == "donor",
        "the state is put back to its initial value": arm.state == "initial",
        "the injection is the donor's from then on": arm.injection == "donor",
        "all that is reread is the donor's from then on": arm.input == "donor",
        f"the injection is multiplied by {arm.strength:g}": arm.strength != 1,
        f"noise of {arm.noise:g} times its size is added to the state": arm.noise > 0,
    }
    made = glossary.listed([change for change, is_made in changes.items() if is_made]) or "nothing is changed"
    return f"{made.capitalize()}{_narrowing(arm)}."


def _narrowing(arm: Narrowed) -> str:
    chosen: dict[str, Sequence | None] = {axis: getattr(arm, axis) for axis in Narrowed.model_fields}
    parts = [f"{axis} {', '.join(map(str, values))}" for axis, values in chosen.items() if values]
    return f" (only {'; '.join(parts)})" if parts else ""
