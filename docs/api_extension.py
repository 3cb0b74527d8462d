"""Prepare the docstrings for the API reference."""

import re
from typing import Any

import griffe

import prim

EXAMPLE = re.compile(r"^>>>.*(\n.+)*", re.MULTILINE)


class Reference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if (
            not obj.is_module
            and obj.parent
            and obj.parent.is_module
            and not hasattr(prim, obj.name)
        ):
            obj.docstring = None  # leaves out the helpers that ops share with their rules
        if obj.docstring:  # Markdown would read `>>>` as three nested quotes
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
