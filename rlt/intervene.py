"""Give a recipient one of a donor's channels, and see whose answer comes out."""

from rlt.commands import main

if __name__ == "__main__":
    main("intervene")
