"""Benchmarks and calibration. Every figure is measured beside another, in alternating rounds."""
