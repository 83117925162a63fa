"""Measure a checkpoint's accuracy by length."""

from rlt.commands import main

if __name__ == "__main__":
    main("evaluate")
