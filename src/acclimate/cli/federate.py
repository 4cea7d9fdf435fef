"""`acclimate federate`."""

import typer

app = typer.Typer(no_args_is_help=True, help="Improve one CLIP model across sites, without sharing images.")
