"""The error that a faulty op or rule raises."""


class RuleError(Exception):
    """An op or rule is declared in a way that cannot work, or a rule's result does not fit."""
