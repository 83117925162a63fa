"""The names of sites, as a report writes them.

A report numbers steps from 1, so that "recurrence 3" ends where "after 3 recurrences" is. The names that tables store
count them from 0: `recurrence.2.1` is "recurrence 3, layer 1". Layers and heads count from 0 in both, as in options.
"""

import re

AS_STORED = ("token", "slot", "layer")  # tokens and slots are stored from 1, and a decoder's steps are its layers
OUTSIDE_THE_LOOP = ("prelude", "coda", "start", "question", "answer")


def renumbered(site: str, step_name: str) -> str:
    """In words if the site names a step, and otherwise as it is stored."""
    steps = "|".join(map(re.escape, {step_name, "recurrence", "repeat", *AS_STORED}))
    if not (found := re.fullmatch(rf"(.*? )?({steps})\.(\d+)(?:\.(?:layer\.)?(\d+))?", site)):
        return site
    activation, step, number, layer = found.groups()
    place = f"{activation or ''}{step} {int(number) + (step not in AS_STORED)}"
    return f"{place}, layer {layer}" if layer else place


def site_in_words(site: str, step_name: str) -> str:
    if found := re.fullmatch(r"last(?:-(\d+))?(: .*)?", site, re.DOTALL):
        back, token = found.groups()
        return (f"{back} before the last token" if back else "the last token") + (token or "")
    name, _, layer = site.rpartition(".")
    if name and (name.rpartition(" ")[2] in OUTSIDE_THE_LOOP or (step_name == "token" and name != "token")):
        return f"{name.replace('_', ' ')}, layer {layer}"
    return renumbered(site, step_name).replace("_", " ")
