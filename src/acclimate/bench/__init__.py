"""Benchmarks: run methods side by side on labelled data, and measure error, time and memory."""
