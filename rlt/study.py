"""Train and test many models, and give one report."""

from rlt.commands import main

if __name__ == "__main__":
    main("study")
