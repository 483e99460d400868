"""The same as `scops train`."""

from scops.cli import main

if __name__ == "__main__":
    main(command="train")
