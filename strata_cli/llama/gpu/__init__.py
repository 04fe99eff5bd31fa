"""Strata's expert engine for GPUs: choosing it, opening it, checking it and calibrating it."""
