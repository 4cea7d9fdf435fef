"""Keeps a deployed vision model accurate while its images drift."""
