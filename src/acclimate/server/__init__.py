"""The HTTP server: many named streams on one copy of a model. docs/server.md describes it."""
