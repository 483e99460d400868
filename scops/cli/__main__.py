"""`python -m scops.cli`, for where the `scops` script is not installed."""

from scops.cli import main

if __name__ == "__main__":
    main()
