"""In the middle of a passage, give a language model a channel from another, and measure the rise in its loss."""

from rlt.commands import main

if __name__ == "__main__":
    main("swap_text")
