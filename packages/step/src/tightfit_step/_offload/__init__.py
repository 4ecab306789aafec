"""Keeps weights, gradients and optimizer state off the device, and brings them as they are used."""
