"""What a report says of each arm, channel and outcome, and the words by which figures name them.

These meanings hold in any report. A section whose names mean something else gives its own `arms` and `terms`.
"""

from collections.abc import Mapping

ARM_COLUMNS = ("arm", "versus", "lens", "readout", "channel")  # each value in these is explained beside its table
OWN_ARM = "An arm or a channel that the run's options or its model define. That run's own report says what it is."

OUTCOMES = {
    "recipient": "the recipient's answer",
    "donor": "the donor's answer",
    "hybrid": "a hybrid answer",
    "donor_register": "the answer with the donor's register",
    "donor_table": "the answer with the donor's table",
    "other": "another answer",
}
OUTCOME_LABELS = {
    "recipient": "recipient's answer",
    "donor": "donor's answer",
    "hybrid": "hybrid answer",
    "donor_register": "donor's register only",
    "donor_table": "donor's table only",
    "other": "another answer",
}
WORDS = {
    "identity": "nothing swapped (control)",
    "all_channels": "all channels (control)",
    "donor_replay": "donor's own run (control)",
    "decoder_kv": "decoder cache",
    "encoder_kv": "encoder cache",
    "output_state_and_kv": "output state and decoder cache",
    "all_encoder": "encoder memory and cache",
    "same_register": "donor with the same register",
    "question_kv": "question, while thinking",
    "answer_question": "question, while answering",
    "feedback_and_answer_question": "feedback and question, while answering",
    "add_random": "add a random direction",
    "remove_random": "move as far, at random",
    "shuffled": "probe on shuffled labels",
    "shuffled_probe": "probe on shuffled labels",
    "direct": "direct readout",
    "logit": "logit lens",
    "coda": "coda lens",
    "readout": "model's own readout",
    "jacobian": "Jacobian lens",
    "native_jacobian": "native Jacobian lens",
    "task_jacobian": "task Jacobian lens",
    "learned": "learned subspace",
}

ROLES = {
    "carried": "carried: each step rewrites it",
    "appended": "appended: each step adds an entry to it",
    "reread": "reread: each step reads it, and none changes it",
}
CHANNELS = {
    ("output_state", "carried"): "the vector handed on from one token to the next",
    ("decoder_kv", "appended"): "the decoder's keys and values of earlier tokens",
    ("encoder_memory", "appended"): "the encoded tokens, which the decoder attends to",
    ("encoder_kv", "appended"): "the encoder's keys and values of earlier tokens",
    ("state", "carried"): "a hidden vector for each token of the prompt",
    ("injection", "reread"): "the encoded prompt, fed into every step",
    ("feedback", "carried"): "the slot: a vector fed back in place of a word",
    ("question", "reread"): "the keys and values of the question",
    ("later", "appended"): "the keys and values of earlier slots",
    ("residual", "carried"): "the residual stream, a vector for each token",
}

SOURCES = {
    "donor": "the donor's",
    "same_register": "that of a donor with other tokens but the same register, which should change nothing",
    "mean": "its mean over other inputs, which removes what it holds",
    "noise": "noise of the same size, which removes what it holds",
    "zero": "zeros",
}
ARMS = {
    "identity": "A control. The recipient's own values are written back, so its own answer must come out.",
    "all_channels": "A control. Every channel is replaced by the donor's, so the donor's run must be reproduced.",
    "donor_replay": "A control. The donor's own run, with nothing changed.",
    "output_state": "The output state, which is the vector that the model hands on from one token to the next.",
    "decoder_kv": "The decoder cache, which holds the decoder's keys and values of earlier tokens.",
    "output_state_and_kv": "The output state together with the decoder cache.",
    "encoder_memory": "The encoder memory, which holds the encoded tokens that the decoder attends to.",
    "encoder_kv": "The encoder cache, which holds the encoder's keys and values of earlier tokens.",
    "all_encoder": "The encoder memory together with the encoder cache: all that the encoder keeps of earlier tokens.",
    "encoder_state": "The encoder's output for the latest token.",
    "state": "The state that the loop carries is replaced by the donor's, once. The input stays the recipient's.",
    "injection": (
        "The injection, which is the input as it is fed into each step, is the donor's from this step on. The state "
        "stays the recipient's."
    ),
    "input": "All that the model rereads is the donor's from this step on. The state stays the recipient's.",
    "both": "The mean over the arms above.",
    "reset": "The state is put back to what it was before the first step.",
    "noise": "Noise is added to the state, once.",
    "attenuation": "The recipient's own injection is multiplied by the strength, from this step on.",
    "feedback": "Every slot is the donor's. The question stays the recipient's.",
    "question_kv": "The slots after the first are computed while the model reads the donor's question.",
    "answer_question": "The slots stay the recipient's, and the answer is written after the donor's question.",
    "feedback_and_answer_question": "A control. Both the slots and the question are the donor's.",
    "add": "The direction in which the lens reads the donor's answer is added to the state.",
    "add_random": "A control. The state is moved just as far as by add, in a random direction.",
    "remove": "The direction in which the lens reads the recipient's answer is projected out of the state.",
    "remove_random": "A control. The state is moved just as far as by remove, in a random direction.",
    "embedding": "The slot is moved from the unembedding of the recipient's sum toward that of the donor's.",
    "final_answer": "The slot is moved, by the native Jacobian lens, straight toward the hybrid answer.",
    "full": "The whole vector is the donor's.",
    "learned": "Only a subspace of the vector is the donor's. It was learned on calibration pairs.",
    "random": "A control. The same change, in random directions.",
    "probe": "A logistic regression that was fitted to read the label from this channel.",
    "shuffled": "A control. The same probe, fitted on shuffled labels.",
    "shuffled_probe": "A control. The same probe, fitted on shuffled labels.",
    "direct": "The model's own output layer, applied to the vector as it is.",
    "logit": "The logit lens: the model's own output layer, applied to the state as it is.",
    "coda": "The coda lens: the state passes through the layers after the loop, and then the output layer.",
    "readout": "What the model would answer if its loop stopped here.",
    "jacobian": "The Jacobian lens: the mean linear effect of the state on the final output, then the output layer.",
    "native": "The Jacobian lens that was fitted on problems like those that the model trained on.",
    "task": "The Jacobian lens that was fitted on problems of this experiment.",
    "native_jacobian": "By the Jacobian lens that was fitted on problems like those that the model trained on.",
    "task_jacobian": "By the Jacobian lens that was fitted on problems of this experiment.",
}


def words(name: str) -> str:
    """An arm, a channel or a lens, as a figure or a sentence names it."""
    if name.startswith("only "):
        return f"only {words(name.removeprefix('only '))}"
    return ": ".join(WORDS.get(part, part.replace("_", " ")) for part in name.split(": "))


def titled(name: str) -> str:
    """The words, with the name by which tables and options know the same thing."""
    return name if words(name) == name else f"{words(name)} [{name}]"


def outcome_label(outcome: str) -> str:
    return OUTCOME_LABELS.get(outcome, outcome.replace("_", " "))


def channel_meaning(name: str, role: str) -> str:
    """In two lines, where the channel is one of ours."""
    return "\n".join(filter(None, [CHANNELS.get((name, role)), f"({ROLES[role]})"]))


def arm_meaning(name: str, own: Mapping[str, str]) -> str | None:
    if meaning := own.get(name) or ARMS.get(name):
        return meaning
    if name.startswith("only "):
        return f"The channel {name.removeprefix('only ')} is replaced by the donor's, and no other."
    channel, _, source = name.rpartition(": ")
    if channel and source in SOURCES:
        return f"The {words(channel)} is replaced by {SOURCES[source]}."
    return None


def counted(number: float, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: list[str], last: str = "and") -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)
