"""Train an RLT or a control from scratch, and test it by length."""

from rlt.commands import main

if __name__ == "__main__":
    main("train")
