"""The same as `scops infer`."""

from scops.cli import main

if __name__ == "__main__":
    main(command="infer")
