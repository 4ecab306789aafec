"""Forecasts the rest of a step, and decides what each link runs."""
