"""`python -m acclimate` is the `acclimate` command."""

from acclimate.cli import main

main()
