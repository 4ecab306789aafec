"""Errors that are caused by the user's settings or machine, and not by a bug."""


class SettingsError(ValueError):
    """The compiler's settings are wrong, or this machine lacks a tool that they need."""


class MissingToolError(SettingsError, RuntimeError):
    """A program that the compiler runs, such as a C++ compiler, is not installed."""
