"""`python -m scops.cli`, for where the `scops` script is not installed."""

from scops.cli import main

main()
