"""Watch the mechanism form: swap each channel in every model that a training has kept."""

from rlt.commands import main

if __name__ == "__main__":
    main("forming")
