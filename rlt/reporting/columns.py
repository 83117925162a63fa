"""What each column of a table means. A section whose column means something else gives that in its `terms`."""

from collections.abc import Mapping

RATES = {
    "count": "How many of the cases had this result.",
    "total": "How many cases there were.",
    "rate": "The count as a share of the total.",
    "low": "The lower end of the 95% interval.",
    "high": "The upper end of the 95% interval.",
    "majority_rate": "What always giving the commonest answer would score.",
    "note": "Why a number is missing.",
    "split": "Whether the cases were used for fitting, for making choices (validation), or only for reporting (test).",
}
SWAPS = {
    "arm": "What was done to the recipient's run.",
    "length": "The length of the input, as its task counts it.",
    "step": "How many steps of the loop had run by then.",
    "remaining": "How many steps of the loop ran after the swap.",
    "differs": "How many operations, at the start of the two programs, are not shared.",
    "strength": "The size of the change, as a multiple of the vector's own size.",
    "subset": "Which pairs count: all, or only those whose two inputs the model solves unchanged (jointly_correct).",
    "outcome": "Whose answer is counted: the recipient's own, the donor's, a hybrid of both inputs, or any other.",
    "versus": "The arm that it is compared with, on the same pairs.",
    "pairs": "The number of pairs.",
    "difference": "The first arm's rate less the second's, from -1 to 1.",
    "site": (
        "The place in the model. Steps count from 1 and layers from 0. The CSV file has the site's stored name, in "
        "which recurrences count from 0 too."
    ),
    "model": "The model that was measured.",
    "follows": "Whether the answer that is counted is the one that the state points to, or the input.",
    "memory": "For how many steps after a swap the state's answer lasts, as the mean over pairs.",
    "censored": "The pairs in which it lasted to the end, so that their true memory may be longer.",
    "rank": "The number of dimensions that were swapped.",
    "smallest_rank": "The fewest dimensions that were enough, on validation pairs.",
}
PAIRS = {
    "pair": "The pair's number or name.",
    "topic": "The kind of prompt.",
    "group": "Pairs of one group are alike, and count for less in an interval.",
    "jointly_correct": "Whether the model solves both inputs when nothing is swapped.",
    "recipient": "The input whose run is changed.",
    "donor": "The input whose run gives the values that are swapped in.",
    "recipient_answer": "The correct answer to the recipient.",
    "donor_answer": "The correct answer to the donor.",
    "hybrid_answer": "The answer that needs a part of each input.",
    "recipient_output": "What the model wrote for the recipient, with nothing swapped.",
    "donor_output": "What the model wrote for the donor, with nothing swapped.",
    "recipient_correct": "Whether the model solves the recipient.",
    "donor_correct": "Whether the model solves the donor.",
    "recipient_tokens": "The number of tokens in the recipient.",
    "donor_tokens": "The number of tokens in the donor.",
    "equal_length": "Whether the two inputs have equally many tokens.",
    "origin": "Where it came from.",
    "result": "Whether a pair was made of the problem, or why not.",
    "change": "The number that was changed to make the donor.",
    "donor_steps": "The steps of the donor's solution.",
    "problem": "The problem's number.",
    "problems": "The number of problems.",
    "question": "What the model was asked.",
    "expected": "The correct answer.",
    "answer": "What the model answered.",
    "correct": "Whether that is the correct answer.",
}
PATCHING = {
    "position": (
        "The tokens that were patched: those in which the prompts differ (changed), the n-th shared one after them "
        "(+n), the shared ones beyond those (further) or before them (earlier), or the last."
    ),
    "recovery": "How far the patch moves the logits from the recipient's (0%) to the donor's (100%).",
    "heads": "The attention heads that were patched, counted from 0.",
    "purpose": "Whether these are the heads that were chosen on validation pairs, or the rest of their layer.",
}
READING = {
    "channel": "The part of the model's state that was read.",
    "lens": "How it was read.",
    "readout": "How it was read.",
    "slot": "Which of the vectors that the model feeds back to itself, counted from 1.",
    "prefixes_seen": "How many test inputs began like an input that the probe was fitted on, up to this step.",
    "answer_rank": "The median rank of the correct answer among all tokens; 1 is the best.",
    "control_rank": "The median rank of the other prompt's answer.",
    "median_rank": "The median rank of the correct token among all tokens; 1 is the best.",
    "prompts": "The number of prompts that the lens was fitted on.",
    "half_sample_disagreement": "The distance between two fits on half the prompts each, over the size of their mean.",
    "disagreement": "The distance between two fits on half the prompts each, over the size of their mean.",
    "stable": "Whether the disagreement is within the tolerance.",
}
DEPTH = {
    "pairs_read": "The pairs over which the ranks and distances are taken.",
    "draw_min": "The lowest accuracy over several random initial states.",
    "draw_max": "The highest accuracy over several random initial states.",
    "draw_sd": "The standard deviation of the accuracy over those initial states.",
    "median_redrawn_rank": "The same rank, from another initial state.",
    "kl": "The KL divergence of the final output from the output at this step, in nats.",
    "kl_floor": "The same divergence between two initial states, after equally many steps.",
    "state_change": "How far the last step moved the state, as a share of its size.",
    "state_floor": "The same distance between two initial states, after equally many steps.",
    "recurrences": "How many times the loop ran.",
    "event": "Whether the model would stop here (exits), or its answer stays the same from here on (settles).",
    "mean_exit_chance": "The mean chance that the model gives to stopping here.",
    "slots": "Whether the slots are the model's own, their mean over other problems, or noise.",
    "latents": "How many slots the model computed before it answered.",
    "unfinished": "How many answers were cut off at the limit of tokens.",
}
TRAINING = {
    "loss": "The cross-entropy, in nats for each token that is scored.",
    "training_step": "How many training steps the model had taken.",
    "validation_loss": "The same loss on validation data.",
    "accuracy": "The share of answers that are correct.",
    "accuracy_at_one_recurrence": "The same share if the loop runs only once.",
    "validation_exact": "The share of validation problems whose whole solution was written exactly.",
    "learning_rate": "The optimizer's learning rate at that step.",
    "gradient_norm": "The size of the gradient, before it is clipped.",
    "stage": "The stage of the curriculum.",
    "passed_gate": "Whether the required accuracy was reached.",
    "parameters": "The number of weights in the model.",
    "steps": "The number of training steps.",
    "examples": "The number of training examples.",
    "supervision": "Which answers the model was trained on.",
    "windows": "How many tokens the decoder, the encoder and the cross-attention see.",
    "up_to_length": "Inputs of at most this many tokens, and more than half as many.",
    "place": "The file and the line of a row that repeats another's input.",
    "counted_in": "The split in which that input counts.",
    "counted_at": "The file and the line of the row that counts.",
    "start": "The token of the text at which the split starts.",
    "tokens": "The number of tokens in the split.",
    "scored_tokens": "How many of those tokens the loss is taken over.",
}
CHECKS = {
    "check": "What must hold.",
    "checks": "The number of checks.",
    "error": "The largest deviation that was found.",
    "largest_error": "The largest deviation that any of them found.",
    "tolerance": "The largest deviation that is accepted.",
    "experiment": "The experiment that this row comes from.",
}
STUDIES = {
    "condition": "The variant of the model, task or options that was run.",
    "task": "The task that the model was trained on.",
    "command": "The command that was run.",
    "seed": "The seed of the run.",
    "training_seed": "The seed with which the model was trained.",
    "seeds": "The number of seeds in this row.",
    "run": "The run's folder.",
    "runs": "The number of runs.",
    "counts": "Each seed's count and total.",
    "below_gate": "Whether the run, or how many of the row's seeds, fell short of the required accuracy.",
    "quantity": "A number in the runs' summaries.",
    "unit": "What one step of this model is.",
    "published": "The figure of the published study.",
    "kept": "How many of the newest entries of a channel the model was allowed to keep.",
    "replaced_by": "What ran in place of the study's own model or task.",
    "as_published": "Whether the model and the task are those of the published study.",
}
COLUMNS = RATES | SWAPS | PAIRS | PATCHING | READING | DEPTH | TRAINING | CHECKS | STUDIES
OVER_SEEDS = {"mean": "mean", "min": "lowest", "max": "highest"}
SPREAD = {"rate": "rate", "recovery": "recovery", "value": "value", "steps": "number of training steps"}
# In the record of a training, these mean something else than in an experiment.
HISTORY = {"step": "How many training steps had been taken.", "length": "The longest input that it trained on by then."}


def column_meaning(name: str, own: Mapping[str, str]) -> str | None:
    if meaning := own.get(name) or COLUMNS.get(name):
        return meaning
    statistic, _, measure = name.partition("_")
    if statistic in OVER_SEEDS and measure in SPREAD:
        return f"The {OVER_SEEDS[statistic]} {SPREAD[measure]} over the seeds."
    return None
