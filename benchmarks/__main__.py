"""`python -m benchmarks [GROUP ...]`: the product beside its baselines, as a Markdown table. Run nothing beside it."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean

from benchmarks.timing import matmul_rate, measure_group, onednn_rate

GROUPS = ("training", "text", "inference", "mechanism", "patching", "commands", "coconut", "finetuning", "huginn")
ON_REQUEST = (
    "experiments",
    "gpu",
)
HEADLINES = ("training step", "GPU training step")
COLUMNS = ("Case", "Size", "Seconds", "Baseline", "Times as fast", "Share of matmul", "Peak GB")


def line(row: dict, limit: float, group_peak: int) -> str:
    """A row without a process of its own gets a bound: the peak of its whole group, baselines included."""
    cells = (
        *(row["case"], row["size"], f"{row['seconds']:.3g}", row.get("baseline") or ""),
        f"{row['baseline_seconds'] / row['seconds']:.3g}" if row.get("baseline_seconds") else "",
        f"{row['flops'] / row['seconds'] / limit:.0%}" if row.get("flops") else "",
        f"{row['peak'] / 1e9:.2f}" if "peak" in row else f"< {group_peak / 1e9 + 0.05:.1f}",
    )
    return f"| {' | '.join(cells)} |"


def main(groups: list[str]) -> None:
    if unknown := set(groups) - {*GROUPS, *ON_REQUEST}:
        sys.exit(f"error: there is no group {unknown.pop()!r}; choose from {', '.join(GROUPS + ON_REQUEST)}")
    limit, measured = matmul_rate(), []
    print(f"Large float32 `torch.matmul`: {limit / 1e9:.0f} GFLOP/s. Through oneDNN: {onednn_rate() / 1e9:.0f}.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for group in groups:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            rows, peak = fresh.submit(measure_group, group).result()
        print("\n".join(line(row, limit, peak) for row in rows), flush=True)
        measured += rows
    for case in HEADLINES:
        if ratios := [row["baseline_seconds"] / row["seconds"] for row in measured if row["case"] == case]:
            print(f"\nGeometric mean of the {len(ratios)} `{case}` rows: {geometric_mean(ratios):.3g} times.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(GROUPS))
