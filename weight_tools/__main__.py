"""`python -m weight_tools`."""

from weight_tools.cli import main

main()
